"""The `sample` command: its distribution, determinism, stop conditions and exclusion."""

from collections import Counter

import numpy as np
import pytest

import charrnn
from charrnn.cells import CELLS
from charrnn.decoding.generator import Generator
from charrnn.errors import format_flag
from charrnn.model.model import Model
from tests.support import oracle
from tests.support.devices import DEVICES
from tests.support.files import SHAKESPEARE_TEXT, write_file


def compute_filtered_distribution(
    log_probabilities, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0
):
    """Apply a reference implementation of the sampling filters to `log_probabilities` (V,)."""
    weights = np.exp(log_probabilities / temperature)
    weights[0] = 0  # the unknown symbol
    order = np.argsort(-weights)
    weights[order[top_k or len(order) :]] = 0
    preceding_mass = np.cumsum(weights[order]) - weights[order]
    weights[order[preceding_mass >= top_p * weights.sum()]] = 0
    weights[weights < min_p * weights.max()] = 0
    return weights / weights.sum()


@pytest.fixture(scope="module")
def overfitted_paths(tmp_path_factory):
    """Return the paths of a short text and of a model that has memorized it."""
    directory = tmp_path_factory.mktemp("overfitted")
    text_path = write_file(directory / "text", SHAKESPEARE_TEXT[3000:5000])
    model_path = directory / "m"
    charrnn.train(text_path, epochs=40, dropout=0, output=model_path)
    return text_path, model_path


@pytest.mark.parametrize("cell", CELLS)
def test_greedy_decoding_matches_oracle(run_command, prose_path, cell):
    run_command(
        "train", prose_path, "--cell", cell, "--layers", 3, "--hidden", 29, "--steps", 80, "-q"
    )
    flags = "--prime", "My lord", "--temperature", 0, "--length", 40
    (text,) = {
        run_command("sample", "model.safetensors", *flags, "--device", device).out
        for device in DEVICES
    }
    model = Model.load("model.safetensors")
    ids = [model.metadata.vocabulary.symbols.index(character) for character in text[:-1]]
    assert text.startswith("My lord")
    assert len(text) == 48
    assert oracle.compute_sequence_log_probabilities(model, ids).argmax(1)[7:-1].tolist() == ids[7:]


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3},
        {"top_k": 4},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("device", DEVICES)
def test_samples_follow_filtered_distribution(run_command, prose_model, filters, device):
    sample_count = 40_000
    flags = ["--prime", "to ", "--no-echo", "--length", 1, "-n", sample_count, "-0", "--seed", 1]
    for name, value in (filters | {"device": device, "precision": "float32"}).items():
        flags += format_flag(name), value
    counts_by_symbol = Counter(run_command("sample", prose_model, *flags).out.split("\0")[:-1])

    model = Model.load(prose_model)
    symbols = model.metadata.vocabulary.symbols
    prompt_ids = map(symbols.index, "to ")
    log_probabilities = oracle.compute_sequence_log_probabilities(model, prompt_ids)[-1]
    expected = sample_count * compute_filtered_distribution(log_probabilities, **filters)
    observed = np.array([counts_by_symbol[symbol] for symbol in symbols])
    assert observed.sum() == sample_count
    assert not observed[expected == 0].any()
    assert (np.abs(observed - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_record_frequencies_match_model_probabilities(run_command, words_model):
    sample_count = 60_000
    result = run_command("sample", words_model, "-n", sample_count, "--seed", 3)
    model = Model.load(words_model)
    for word, observed in Counter(result.out.split()).most_common(12):
        expected = sample_count * np.exp(-oracle.compute_nats(model, word, end=True).sum())
        assert abs(observed - expected) < 4.5 * np.sqrt(expected)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_seeded_records_match_cpu_backend(run_command, words_model, device):
    """Equal records imply the frequencies that the test above checks on the CPU back end."""
    arguments = "sample", words_model, "-n", 5000, "--seed", 3, "--precision", "float32"
    expected = run_command(*arguments).out.splitlines()
    actual = run_command(*arguments, "--device", device).out.splitlines()
    # A rounding difference changes a symbol only if the random draw is at a boundary.
    assert sum(left != right for left, right in zip(actual, expected, strict=True)) <= 5


def test_seeded_output_is_independent_of_thread_and_sample_count(
    run_command, prose_model, words_model
):
    for model_path in (prose_model, words_model):
        arguments = "sample", model_path, "-0"
        output = run_command(*arguments, "-n", 900, "--seed", 5).out
        assert output == run_command(*arguments, "-n", 900, "--seed", 5, "--threads", 1).out
        assert output.startswith(run_command(*arguments, "--seed", 5).out)
        assert not output.startswith(run_command(*arguments, "-n", 20, "--seed", 6).out)
    assert run_command("sample", prose_model).out != run_command("sample", prose_model).out


def test_prefix_sharing_matches_unbatched_sampling(
    run_command, prose_model, words_model, monkeypatch
):
    def sample_both_models():
        flags = ["-n", 250, "--seed", 3, "--prime", "t", "--temperature", 0.4, "--length", 20]
        return [run_command("sample", path, *flags).out for path in (prose_model, words_model)]

    monkeypatch.setattr("charrnn.decoding.generator.PREFIX_TREE_OVERHEAD_FLOPS", 1)
    batched_outputs = sample_both_models()
    monkeypatch.setattr(Generator, "get_max_batch_size", lambda *_: 1)
    assert batched_outputs == sample_both_models()
    assert len(set(batched_outputs[1].split())) > 20


def test_running_text_has_default_length_and_blank_line_separator(run_command, prose_model):
    arguments = "sample", prose_model, "-n", 2, "--seed", 1
    first, second, _ = run_command(*arguments, "--null").out.split("\0")
    assert len(first) == len(second) == 500
    assert run_command(*arguments) == (0, f"{first}\n\n{second}\n".encode(), "")
    assert run_command("sample", prose_model, "--length", 0, "--prime", "a").out == "a\n"


def test_stop_strings_match_across_chunk_boundaries(run_command, prose_model):
    arguments = "sample", prose_model, "--seed", 2, "--length", 3000, "-n", 3
    texts = run_command(*arguments, "-0").out.split("\0")[:-1]
    stops = [texts[0][1018:1030], texts[1][2040:2052]]  # chunks end at multiples of 1,024
    rows = run_command(*arguments, "--stop", stops[0], "--stop", stops[1], "--format", "jsonl").rows
    assert [row["text"] for row in rows] == [texts[0][:1018], texts[1][:2040], texts[2]]
    assert [row["finished"] for row in rows] == [True, True, False]


@pytest.mark.parametrize("flags", [[], ["--prime", "thé"], ["--length", 3, "--temperature", 0.5]])
def test_bits_per_char_matches_eval(run_command, prose_model, words_model, flags):
    for model_path in (prose_model, words_model):
        result = run_command(
            "sample", model_path, "-n", 3, "--seed", 1, "--format", "jsonl", *flags
        )
        for row in result.rows:
            text_path = write_file("one.txt", row["text"])
            expected = run_command("eval", model_path, text_path, "--format", "json").rows[0]
            assert row["bits_per_char"] == pytest.approx(expected["bits_per_char"], abs=1e-3)


def test_unique_and_exclude_return_exact_count(run_command, words_path, words_model):
    arguments = "sample", words_model, "-n", 2000, "--temperature", 0.6, "--seed", 1
    training_words = set(words_path.read_text().split())
    unfiltered_words = set(run_command(*arguments).out.split())
    assert len(unfiltered_words) < 2000
    assert training_words & unfiltered_words
    # The file has a byte order mark, trailing spaces and CRLF line endings.
    exclude_path = write_file("excluded.txt", "\ufeff" + " \r\n".join(training_words))
    new_words = run_command(*arguments, "--unique", "--exclude", exclude_path).out.splitlines()
    assert len(new_words) == len(set(new_words) - training_words) == 2000


@pytest.mark.parametrize("flags", [[], ["--bytes"]])
def test_exclude_matches_printed_text_case_insensitively(run_command, flags):
    names = [
        prefix + suffix for prefix in ("é", "ma", "lu", "jo") for suffix in ("la", "ne", "ra", "mi")
    ]
    text_path = write_file("table", "".join(f"FR\t{name}\n" for name in names * 20))
    run_command("train", text_path, "--records", "line", "--steps", 100, "-o", "m", *flags)
    write_file("excluded", "\n".join(names[:12]).upper())
    arguments = "sample", "m", "--prime", "FR\t", "--no-echo", "-n", 200, "--seed", 1
    encoded_names = [name.encode() for name in names]
    assert set(run_command(*arguments).raw.split()) >= set(encoded_names)
    printed_lines = set(run_command(*arguments, "--exclude", "excluded").raw.splitlines())
    assert printed_lines & set(encoded_names) == set(encoded_names[12:])


@pytest.mark.parametrize(
    ("flags", "expected_length"),
    [
        ([], 500),
        (["--prime", "the "], 504),
        (["--stop", "e.", "--no-echo", "--prime", "a"], None),
        (["--length", 70], 70),
    ],
)
def test_running_text_contains_no_excluded_line_or_span(
    run_command, overfitted_paths, flags, expected_length
):
    text_path, model_path = overfitted_paths
    text = text_path.read_text()
    folded_text = text.casefold()
    excluded_lines = {line.strip() for line in folded_text.splitlines()} - {""}

    def count_copies(samples):
        """Return the numbers of lines and of 30-character spans that occur in the text."""
        line_count = 0
        span_count = 0
        for sample in map(str.casefold, samples):
            line_count += sum(line.strip() in excluded_lines for line in sample.splitlines())
            span_count += sum(
                sample[start : start + 30] in folded_text for start in range(len(sample) - 29)
            )
        return line_count, span_count

    arguments = "sample", model_path, "-0", "--seed", 1, *flags
    assert min(count_copies(run_command(*arguments, "-n", 40).out.split("\0"))) > 0
    arguments += "--exclude", write_file("upper", text.upper())
    *samples, _ = run_command(*arguments, "-n", 40).out.split("\0")
    assert len(samples) == 40
    assert count_copies(samples) == (0, 0)
    if expected_length:
        assert set(map(len, samples)) == {expected_length}
    assert run_command(*arguments, "-n", 2).out.split("\0")[:2] == samples[:2]


@pytest.mark.parametrize("flags", [["--temperature", 0], ["--length", 1]])
def test_unique_reports_count_when_samples_are_exhausted(run_command, words_model, flags):
    result = run_command("sample", words_model, "-n", 100, "--unique", *flags, status=1)
    assert f"found only {len(result.out.split())} of 100" in result.err


def test_records_are_truncated_only_by_explicit_length(run_command, words_model):
    max_length = 2 * Model.load(words_model).metadata.longest_record
    flags = "-n", 300, "--temperature", 5, "--seed", 1, "--format", "jsonl"
    complete = run_command("sample", words_model, *flags)
    assert len(complete.rows) == 300
    assert all(row["finished"] and row["text"] for row in complete.rows)
    assert complete.err == ""
    truncated = run_command("sample", words_model, *flags, "--length", max_length)
    truncated_count = sum(not row["finished"] for row in truncated.rows)
    assert f"truncated {truncated_count} of the records" in truncated.err


@pytest.mark.parametrize(
    ("flags", "separator"), [(["--records", "paragraph"], "\n\n"), (["--separator", "§§"], "§§")]
)
def test_records_are_printed_with_their_separator(run_command, flags, separator):
    record = f"one\ntwo{separator}"
    run_command("train", write_file("pairs.txt", record * 60), *flags, "--steps", 80, "-q")
    assert run_command("sample", "model.safetensors", "-n", 2, "--temperature", 0).out == record * 2


def test_prompt_file_is_normalized_and_may_end_within_a_character(run_command, prose_model):
    arguments = "sample", prose_model, "--seed", 1
    expected = run_command(*arguments, "--prime", "café\nto")
    assert "'é'" in expected.err
    assert expected.out.startswith("café\nto")
    prompt_path = write_file("prompt", "\ufeffcafe\u0301\r\nto春".encode()[:-1])
    assert run_command(*arguments, "--prime-file", prompt_path) == expected
    assert run_command(*arguments, "--prime-file", prompt_path, "--no-echo").out == expected.out[7:]


@pytest.mark.parametrize("flags", [["-n", 2], ["--format", "jsonl"], ["--unique"]])
def test_unlimited_length_requires_stop_string(run_failing_command, prose_model, flags):
    assert "--stop" in run_failing_command("sample", prose_model, "--length", -1, *flags, status=2)
