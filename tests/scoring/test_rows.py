"""Per-segment scores and their locations, CSV output, ignore patterns and score thresholds."""

import csv
import io
import math
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import charrnn
from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data import sources
from charrnn.data.records import RecordParser
from charrnn.model.model import Model
from charrnn.scoring.segmentation import Segmenter
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, write_file
from tests.support.processes import run_subprocess, start_subprocess

INPUT_LINES = ['  "The  king,\tsaid he ', "", "cafe\u0301 =1+1\r", " ", "-x '@y"]
IGNORE_PATTERN = r"^\S+ \S+ |^DEBUG.*"
TIMEOUT_SECONDS = 120


def evaluate_rows(cli, model_path, input_path, per, *flags):
    return cli("eval", model_path, input_path, "--per", per, "--format", "json", *flags).rows


def test_word_rows_have_source_locations_and_sum_to_line_rows(
    run_command, prose_model, words_model
):
    path = write_file("stimuli", "\n".join(INPUT_LINES))
    for model_path in (prose_model, words_model):
        word_rows = evaluate_rows(run_command, model_path, path, "word")
        line_rows = evaluate_rows(run_command, model_path, path, "line")
        assert [row["text"] for row in word_rows] == " ".join(INPUT_LINES).split()
        for row in word_rows:
            assert INPUT_LINES[row["line"] - 1][row["offset"] :].startswith(row["text"])
        for line_row in (row for row in line_rows if row["text"].strip()):
            location = "stimuli", line_row["line"]
            rows = [row for row in word_rows if (row["file"], row["line"]) == location]
            assert sum(row["total"] for row in rows) == pytest.approx(line_row["total"], abs=1e-3)
            assert sum(row["chars"] for row in rows) == line_row["chars"]


def test_word_score_includes_trailing_whitespace(run_command, prose_model):
    nats = oracle.compute_nats(Model.load(prose_model), "the old king\n")
    expected = [nats[span].sum() / math.log(2) for span in (slice(4), slice(4, 8), slice(8, 13))]
    rows = evaluate_rows(
        run_command, prose_model, write_file("two", "Before it\nthe old king"), "word"
    )[2:]
    assert [row["total"] for row in rows] == pytest.approx(expected, abs=2e-4)


def test_csv_matches_json_rows_and_escapes_formulas(run_command, prose_model):
    path = write_file("=stimuli", "\n".join(INPUT_LINES))
    for per in ("char", "word", "line", "file"):
        output = run_command("eval", prose_model, path, "--per", per, "--format", "csv").raw
        csv_rows = list(csv.DictReader(io.StringIO(output.decode("utf-8-sig"), newline="")))
        json_rows = evaluate_rows(run_command, prose_model, path, per)
        for csv_row, json_row in zip(csv_rows, json_rows, strict=True):
            assert not any(re.match(r"\s*[-=+@]|\t", cell) for cell in csv_row.values())
            assert (csv_row["file"], float(csv_row["total"])) == ("'=stimuli", json_row["total"])
            unescaped_text = re.sub(r"^'(?='*(\t|\s*[-=+@]))", "", csv_row.get("text", ""))
            assert unescaped_text == json_row.get("text", "").removesuffix("\r")


def test_csv_has_byte_order_mark_only_when_stdout_is_a_file(run_command, prose_model):
    arguments = "eval", prose_model, write_file("a", "é"), "--format", "csv"
    with open("out.csv", "wb") as file:
        run_subprocess(*arguments, stdout=file)
    piped_output = run_subprocess(*arguments).raw
    assert piped_output.startswith(b"chars,unknown,")
    assert Path("out.csv").read_bytes() == b"\xef\xbb\xbf" + piped_output


@given(
    st.text("ab \n%", max_size=30),
    st.sampled_from(
        [("none", None), ("line", None), ("paragraph", None), ("file", None), ("none", "%\n")]
    ),
    st.sampled_from([None, "b+"]),
    st.integers(1, 9),
)
def test_segments_cover_model_input_and_have_source_locations(
    text, record_format, ignore_pattern, chunk_size
):
    text_format = TextFormat(*record_format, ignore=ignore_pattern)
    lines = text.splitlines(keepends=True)
    segmenter = Segmenter(text_format, InputConfig())
    expected_input = "".join(RecordParser(text_format).parse_chunks([text]))
    split_functions = [segmenter.split_characters]
    if text_format.has_records:
        split_functions.append(segmenter.split_records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "CHUNK_SIZE", chunk_size)
        for split_source in split_functions:
            batches = list(split_source(sources.InMemoryText.from_text(text)))
            if (
                split_source == segmenter.split_characters
                or not ignore_pattern
                or record_format == ("line", None)
            ):
                assert "".join(segments.model_input for segments in batches) == expected_input
            for segments in batches:
                assert segments.lengths.sum() == len(segments.model_input)
                for line_number, offset, segment_text in zip(
                    segments.line_numbers, segments.offsets, segments.texts, strict=True
                ):
                    source_suffix = "".join(lines[line_number - 1 :])[offset:]
                    assert segment_text == "\0" or source_suffix.startswith(segment_text)


def test_per_record_scores_paragraphs_and_requires_record_model(
    run_command, run_failing_command, prose_path, prose_model
):
    charrnn.train(prose_path, records="paragraph", hidden=16, steps=5, output="m")
    rows = evaluate_rows(run_command, "m", write_file("text", "\nOne\ntwo \n\n\nThree"), "record")
    assert [(row["text"], row["line"], row["chars"]) for row in rows] == [
        ("One\ntwo", 2, 8),
        ("Three", 6, 6),
    ]
    nats = oracle.compute_nats(Model.load("m"), "One\ntwo", end=True).sum()
    assert rows[0]["total"] == pytest.approx(nats / math.log(2), abs=2e-4)
    assert (
        run_command("eval", "m", "text", "--per", "record")
        .out.split("\n")[0]
        .endswith("\tOne\\ntwo")
    )
    assert "running text" in run_failing_command(
        "eval", prose_model, "text", "--per", "record", status=2
    )


def test_row_selection_errors_name_keywords_in_python(prose_model):
    model = charrnn.load(prose_model)
    with pytest.raises(ValueError, match=r"^per='record' requires"):
        model.rows("text", per="record")
    with pytest.raises(ValueError, match=r"^rarest= .* per='line'"):
        model.rows("text", per="word", rarest=0.1)


@pytest.fixture(scope="module")
def log_lines():
    generator = random.Random(0)
    names = sorted(set(SHAKESPEARE_TEXT[:9000].split()))
    return [
        f"2024-05-{index // 99:02} {index:06} user {generator.choice(names)} signed in"
        for index in range(2000)
    ]


@pytest.fixture(scope="module")
def log_model(tmp_path_factory, log_lines):
    """Return the path of a model trained on `log_lines`, with the timestamps ignored."""
    path = write_file(
        tmp_path_factory.mktemp("log") / "app.log", "\n".join(log_lines) + "\nDEBUG\n"
    )
    model_path = path.with_name("m")
    charrnn.train(
        path, config="logs", ignore=IGNORE_PATTERN, hidden=24, steps=100, output=model_path
    )
    return model_path


def test_ignored_text_is_printed_but_not_trained_on_or_scored(run_command, log_lines, log_model):
    stripped_text = "".join(line.split(" ", 2)[2] + "\n" for line in log_lines)
    reference_model = charrnn.train(text=stripped_text, config="logs", hidden=24, steps=100)
    lines = ["1999-01-01 X user Q!Z#X%J&K signed in", "DEBUG\xff"]
    anomaly_row, debug_row = evaluate_rows(
        run_command, log_model, write_file("new", "\n".join(lines)), "line"
    )
    (expected,) = reference_model.rows(["user Q!Z#X%J&K signed in"])
    assert (anomaly_row["text"], anomaly_row["total"]) == (lines[0], round(expected.total, 4))
    assert anomaly_row["peak_at"] == expected.peak_at + len("1999-01-01 X ")
    assert (debug_row["chars"], debug_row["total"]) == (0, 0)

    word_rows = evaluate_rows(run_command, log_model, "new", "word")
    assert [row["offset"] for row in word_rows] == [13, 18, 28, 35]
    assert sum(row["total"] for row in word_rows) == pytest.approx(anomaly_row["total"], abs=1e-3)
    summary = run_command("eval", log_model, "new", "--format", "json").rows[0]
    assert summary["chars"] == anomaly_row["chars"]
    fine_tuned_model = charrnn.train(text="\n".join(log_lines[:50]), init_from=log_model, steps=2)
    assert fine_tuned_model.info()["ignore"] == IGNORE_PATTERN


def test_invalid_or_ineffective_ignore_pattern_is_reported(
    run_command, run_failing_command, prose_path
):
    stderr = run_command("train", prose_path, "--ignore", "%", "--steps", 1, "--hidden", 8).err
    assert "matches nothing" in stderr
    assert "leaves" in run_failing_command(
        "train", prose_path, "--ignore", ".+|\n", "--records", "line", "-o", "b"
    )
    assert "regular expression" in run_failing_command(
        "train", prose_path, "--ignore", "(", status=2
    )
    assert "table" in run_failing_command(
        "train", prose_path, "--ignore", "a", "--column", 1, "-o", "b", status=2
    )


@pytest.mark.parametrize("statistic", ["mean", "total", "peak"])
def test_rarest_selects_that_fraction_of_validation_lines(
    run_command, log_lines, log_model, statistic
):
    path = write_file("validation", "\n".join(log_lines[1500:]))
    all_rows = evaluate_rows(run_command, log_model, path, "line")
    scores = sorted((row[statistic] for row in all_rows), reverse=True)
    for fraction, expected_count in (("2%", 10), (0.05, 25)):
        rows = evaluate_rows(
            run_command, log_model, path, "line", "--by", statistic, "--rarest", fraction
        )
        expected = sorted(score for score in scores if score > scores[expected_count] + 3e-4)
        assert sorted(row[statistic] for row in rows) == expected
        assert expected_count / 2 < len(rows) <= expected_count
    result = run_command(
        "eval", log_model, path, "--per", "line", "--by", statistic, "--rarest", "0.1%"
    )
    assert not result.out
    assert "only 500 lines" in result.err


def test_rarest_supports_running_text_and_rejects_invalid_use(
    run_command, run_failing_command, prose_path
):
    path = write_file("validation", SHAKESPEARE_TEXT[70_000:75_000].rpartition("\n")[0] + "\n")
    run_command("train", prose_path, "--val", path, "--steps", 200, "--hidden", 16, "-o", "m")
    rows = evaluate_rows(run_command, "m", path, "line", "--by", "total", "--rarest", "10%")
    assert 0.09 < len(rows) / path.read_text().count("\n") <= 0.1
    assert "--per line" in run_failing_command(
        "eval", "m", path, "--per", "word", "--rarest", 0.1, status=2
    )
    assert "0.1%" in run_failing_command(
        "eval", "m", path, "--per", "line", "--rarest", "few", status=2
    )
    run_command("train", prose_path, "--val-frac", 0, "--steps", 1, "--hidden", 8, "-o", "none")
    assert "--above" in run_failing_command(
        "eval", "none", path, "--per", "line", "--rarest", 0.1, status=2
    )


def test_adapt_saves_adapted_model_to_output(run_command, run_failing_command, prose_model):
    model = charrnn.load(prose_model)
    text = "Zork quoth: xyzzy, plugh!\n" * 100
    run_command("eval", prose_model, write_file("text", text), "--adapt", "-o", "adapted")
    summary = charrnn.load("adapted").score(text)
    assert summary == model.adapted(text).score(text)
    assert summary.bits_per_char < 0.8 * model.score(text).bits_per_char
    assert "--force" in run_failing_command("eval", "adapted", "text", "--adapt", "-o", "adapted")
    assert "input" in run_failing_command(
        "eval", "adapted", "text", "--adapt", "-o", "text", "--force"
    )
    assert "--adapt" in run_failing_command("eval", "adapted", "text", "-o", "other", status=2)
    run_command("eval", "adapted", "text", "--adapt", "-o", "adapted", "--force")
    assert charrnn.load("adapted").score(text).bits_per_char < summary.bits_per_char


def test_adapt_saves_adapted_model_on_sigterm(run_command, prose_model):
    arguments = "eval", prose_model, "--per", "line", "--adapt", "-o", "adapted"
    with start_subprocess(*arguments) as process, ThreadPoolExecutor(1) as executor:
        try:
            process.stdin.write(b"xyzzy plugh\n")
            process.stdin.flush()
            executor.submit(process.stdout.readline).result(TIMEOUT_SECONDS)
            process.send_signal(signal.SIGTERM)
            assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        finally:
            process.kill()
    original, adapted = (
        charrnn.load(path).score("xyzzy plugh\n") for path in (prose_model, "adapted")
    )
    assert adapted.bits_per_char < original.bits_per_char
