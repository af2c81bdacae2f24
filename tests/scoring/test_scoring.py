"""The batched scorer against the float64 oracle, score statistics, and dynamic evaluation."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from charrnn.backends import open_backend
from charrnn.data.vocabulary import to_code_points
from charrnn.model.model import Model
from charrnn.scoring import prefixes
from charrnn.scoring import scorer as scorer_module
from charrnn.scoring.adaptive import AdaptiveScorer
from charrnn.scoring.aggregation import StatisticsAccumulator, compute_score_statistics
from charrnn.scoring.scorer import Scorer
from charrnn.scoring.scores import Scores
from tests.support import oracle
from tests.support.devices import DEVICES
from tests.support.files import SHAKESPEARE_TEXT, write_file

LN2 = math.log(2)
TEXT = SHAKESPEARE_TEXT[4000:16000]


def score_chunks(model, chunks, scorer_class=Scorer, device="cpu"):
    """Return the loss in nats of each character of `chunks`, scored as one stream."""
    with open_backend(device, 2) as backend:
        scorer = scorer_class(model, backend)
        return np.concatenate(
            [
                scorer.score(to_code_points(chunk), np.zeros(len(chunk), bool)).nats
                for chunk in chunks
            ]
        )


@pytest.mark.parametrize("device", DEVICES)
def test_striped_and_chunked_scores_match_sequential_oracle(prose_model, device):
    model = Model.load(prose_model)
    expected = oracle.compute_nats(model, TEXT)
    for boundaries in ([], [1, 2, 77, 5000, 5000]):
        chunks = [TEXT[start:stop] for start, stop in pairwise([0, *boundaries, None])]
        nats = score_chunks(model, chunks, device=device)
        assert_allclose(nats, expected, atol=1e-4)
        assert nats.mean(dtype=float) == pytest.approx(expected.mean(), abs=1e-6)


def test_scores_match_oracle_when_state_does_not_decay(prose_model, monkeypatch):
    monkeypatch.setattr(scorer_module, "MIN_STRIPE_LENGTH", 100)
    model = Model.load(prose_model)
    hidden_size = model.metadata.architecture.hidden
    bias = model.parameters.tensors["rnn.bias_hh_l0"]
    bias[:5] = -7  # five units get an input gate near 0
    bias[hidden_size : hidden_size + 5] = 60  # and a forget gate of 1
    assert_allclose(
        score_chunks(model, [TEXT[:2000]]), oracle.compute_nats(model, TEXT[:2000]), atol=2e-4
    )


@pytest.mark.parametrize("max_state_bytes", [20_000, 1 << 30])
def test_prefix_sharing_gives_identical_scores(
    prose_model, words_model, max_state_bytes, monkeypatch
):
    monkeypatch.setattr(prefixes, "LEVEL_OVERHEAD_FLOPS", 1)
    monkeypatch.setattr(prefixes, "MAX_STATE_BYTES", max_state_bytes)
    monkeypatch.setattr(prefixes, "MAX_BATCH_SIZE", 7)
    random = np.random.default_rng(0)
    stems = ["".join(random.choice([*"teé"], length)) for length in random.integers(1, 9, 300)]
    for model_path, terminator in ((prose_model, ""), (words_model, "\0")):
        model = Model.load(model_path)
        texts = [stem + terminator for stem in stems]
        points = to_code_points("".join(texts))
        offsets = np.cumsum([0, *map(len, texts)])
        is_start = np.isin(np.arange(len(points)), offsets)
        batch_spans = slice(offsets[200] + 1), slice(offsets[200] + 1, None)
        text_spans = [slice(start, stop) for start, stop in pairwise(offsets)]
        with open_backend("cpu", 2) as backend:
            scorer = Scorer(model, backend, 3)
            batched = [scorer.score(points[span], is_start[span]) for span in batch_spans]
            separate = [scorer.score(points[span], is_start[span]) for span in text_spans]
            remainder = prefixes.score_prefixes(
                scorer.workers,
                scorer.build_window(points, is_start),
                Scores.allocate(len(points), 0),
                scorer.network.make_zero_state(1),
            )
        assert 0 < len(remainder.indices) < len(points) - 2 * len(texts)
        for field in Scores._fields:
            assert_array_equal(
                np.concatenate([getattr(scores, field) for scores in batched]),
                np.concatenate([getattr(scores, field) for scores in separate]),
            )


def test_summary_counts_all_characters_and_penalizes_unknown_ones(run_command, prose_model):
    texts = ["To bé 春", "or 😀 not"]
    paths = write_file("a", texts[0]), write_file("b", texts[1])
    summary = run_command("eval", prose_model, *paths, "--format", "json").rows[0]
    unknown_penalty = 8 * (2 + 3 + 4) * LN2  # 8 bits per UTF-8 byte
    nats = (
        sum(oracle.compute_nats(Model.load(prose_model), text).sum() for text in texts)
        + unknown_penalty
    )
    assert summary == pytest.approx(
        {
            "chars": 15,
            "unknown": 3,
            "nats_per_char": nats / 15,
            "bits_per_char": nats / 15 / LN2,
            "bits_per_byte": nats / 21 / LN2,
            "perplexity": math.exp(nats / 15),
        },
        rel=1e-5,
    )


def test_summary_counts_one_end_symbol_per_record(run_command, words_model):
    summary = run_command(
        "eval", words_model, write_file("a", "the  \n\nking"), "--format", "json"
    ).rows[0]
    nats = sum(
        oracle.compute_nats(Model.load(words_model), word, end=True).sum()
        for word in ("the", "king")
    )
    assert (summary["chars"], summary["nats_per_char"]) == pytest.approx((9, nats / 9), rel=1e-5)


def test_per_line_echoes_raw_lines_and_scores_normalized_lines(
    run_command, prose_model, words_model
):
    lines = ["the", "", "king \r", "a\rb\x0c\u2028", "e\u0301", "\tlast"]
    path = write_file("lines", "\ufeff" + "\n".join(lines))
    for model_path, terminator, normalized_lines in (
        (prose_model, "\n", ["the", "", "king "]),
        (words_model, "", ["the", "", "king"]),
    ):
        result = run_command("eval", model_path, path, "--per", "line", "--by", "total")
        assert "lone carriage return" in result.err
        rows = [row.split("\t", 1) for row in result.out.split("\n")[:-1]]
        assert [line for _, line in rows] == lines
        for (score, _), line in zip(rows, normalized_lines, strict=False):
            nats = oracle.compute_nats(
                Model.load(model_path), line + terminator, end=not terminator
            )
            assert float(score) == pytest.approx(nats.sum() / LN2, abs=2e-4)


def test_line_scores_are_independent_of_line_order(run_command, prose_model):
    def evaluate_lines(lines):
        path = write_file("lines", "\n".join(lines) + "\n")
        rows = run_command("eval", prose_model, path, "--per", "line", "--format", "json").rows
        assert [row.pop("line") for row in rows] == [*range(1, len(lines) + 1)]
        return rows

    lines = SHAKESPEARE_TEXT[:100_000].splitlines()
    assert evaluate_lines(lines) == evaluate_lines(lines[::-1])[::-1]


def test_peak_locates_anomaly_and_thresholds_filter_rows(run_command, prose_model):
    normal_text = "and the king is to the state of the heart, " * 4
    path = write_file("lines", f"{normal_text}\n{normal_text}QXZJQVKX {normal_text}\n")
    normal, anomaly = run_command(
        "eval", prose_model, path, "--per", "line", "--format", "json"
    ).rows
    assert anomaly["peak_at"] == len(normal_text)
    assert anomaly["peak"] > 2 * normal["peak"]
    arguments = "eval", prose_model, path, "--per", "line", "--by", "peak"
    assert (
        run_command(*arguments, "--above", 7).out == f"{anomaly['peak']:.4f}\t{anomaly['text']}\n"
    )
    assert run_command(*arguments, "--below", 7, "--format", "json").rows == [normal]


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=30), min_size=1, max_size=5),
    st.integers(1, 12),
)
def test_batched_and_accumulated_statistics_match_definitions(losses_by_text, chunk_size):
    nats = np.concatenate(losses_by_text, dtype=np.float32, casting="unsafe")
    statistics = compute_score_statistics(
        nats, nats == 9, np.array([len(losses) for losses in losses_by_text])
    )
    for index, losses in enumerate(losses_by_text):
        window_means = [
            np.mean(losses[offset : offset + 8]) for offset in range(max(1, len(losses) - 7))
        ]
        expected = (
            len(losses),
            losses.count(9),
            sum(losses) / LN2,
            np.mean(losses) / LN2,
            max(window_means) / LN2,
            np.argmax(window_means),
        )
        accumulator = StatisticsAccumulator()
        for offset in range(0, len(losses), chunk_size):
            chunk = np.float32(losses[offset : offset + chunk_size])
            accumulator.add_chunk(chunk, chunk == 9)
        assert [column[index] for column in statistics] == pytest.approx(expected)
        assert [column[0] for column in accumulator.get_statistics()] == pytest.approx(expected)


def test_per_file_rows_match_file_summaries(run_command, prose_model):
    # The first file is longer than one scoring block.
    paths = [
        write_file("t/a", SHAKESPEARE_TEXT[:700_000]),
        write_file("t/b\tc", ""),
        write_file("t/d", "x"),
    ]
    rows = run_command("eval", prose_model, "t", "--per", "file", "--format", "json").rows
    assert [(row["file"], row["chars"]) for row in rows] == [
        ("t/a", 700_000),
        ("t/b\tc", 0),
        ("t/d", 1),
    ]
    for index in (0, 2):
        summary = run_command("eval", prose_model, paths[index], "--format", "json").rows[0]
        assert rows[index]["mean"] == pytest.approx(summary["bits_per_char"], abs=1e-4)
    assert run_command("eval", prose_model, paths[1], "--per", "file").out == "0.0000\tt/b\\tc\n"


def test_per_char_rows_list_top_alternatives(run_command, prose_model, words_model):
    model = Model.load(prose_model)
    path = write_file("text", "the\n")
    symbols = model.metadata.vocabulary.symbols
    distributions = np.exp(
        oracle.compute_sequence_log_probabilities(model, map(symbols.index, "the\n"))
    )
    rows = run_command("eval", prose_model, path, "--per", "char", "--format", "json").rows
    for row, character, probabilities in zip(rows, "the\n", distributions, strict=False):
        expected_bits = -np.log2(probabilities[symbols.index(character)])
        assert row["total"] == pytest.approx(expected_bits, abs=2e-4)
        top_ids = np.argsort(-probabilities)[:5]
        expected = {symbols[symbol_id]: probabilities[symbol_id] for symbol_id in top_ids}
        actual = {entry["text"]: entry["probability"] for entry in row["alternatives"]}
        assert actual == pytest.approx(expected, abs=1e-5)
    for model_path, terminator in ((prose_model, "\\n"), (words_model, "<end>")):
        stdout = run_command("eval", model_path, path, "--per", "char").out
        assert stdout.split()[1::2] == [*"the", terminator]


def test_byte_model_scores_and_echoes_arbitrary_bytes(run_command, bytes_model):
    path = write_file("raw", b"\xef\xbb\xbf\xff\0\r\nb")
    summary = run_command("eval", bytes_model, path, "--format", "json").rows[0]
    assert (summary["chars"], summary["unknown"]) == (8, 0)
    assert summary["bits_per_byte"] == pytest.approx(summary["bits_per_char"])
    rows = run_command("eval", bytes_model, path, "--per", "line").raw.split(b"\n")[:-1]
    assert [row.split(b"\t")[1] for row in rows] == [b"\xef\xbb\xbf\xff\0\r", b"b"]


def test_empty_input_has_no_summary_and_no_rows(run_command, run_failing_command, prose_model):
    assert "empty" in run_failing_command("eval", prose_model, write_file("none", ""))
    assert run_command("eval", prose_model, "none", "--per", "line") == (0, b"", "")
    assert "--per" in run_failing_command("eval", prose_model, "none", "--above", 3, status=2)


def test_dynamic_evaluation_lowers_loss_without_modifying_model_file(run_command, prose_model):
    original_bytes = prose_model.read_bytes()
    path = write_file("text", "Zork quoth: xyzzy, plugh!\n" * 200)
    arguments = "eval", prose_model, path, "--per", "line", "--format", "json"
    static_rows = run_command(*arguments).rows
    adapted_rows = run_command(*arguments, "--adapt").rows
    assert adapted_rows[0] == static_rows[0]
    assert adapted_rows[-1]["mean"] < 0.7 * static_rows[-1]["mean"]
    assert prose_model.read_bytes() == original_bytes


def test_dynamic_evaluation_is_causal_and_independent_of_chunking(prose_model):
    model = Model.load(prose_model)
    text = TEXT[:600]
    expected = score_chunks(model, [text], AdaptiveScorer)
    for offset in (1, 48, 333):
        chunked_nats = score_chunks(model, [text[:offset], "", text[offset:]], AdaptiveScorer)
        assert_allclose(chunked_nats, expected, atol=1e-5)
        altered_nats = score_chunks(model, [text[:offset] + "x" * 99], AdaptiveScorer)
        assert_allclose(altered_nats[:offset], expected[:offset], atol=1e-6)
    assert np.abs(expected - score_chunks(model, [text])).max() > 0.01
