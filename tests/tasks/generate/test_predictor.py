"""Completion and blank filling with a language model."""

import itertools
import math
import random

import numpy as np
import pytest

import charrnn
from charrnn.model.model import Model
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, write_file


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Return the path of a model whose vocabulary is small enough for exhaustive search."""
    generator = random.Random(0)
    model_path = tmp_path_factory.mktemp("tiny") / "m"
    words = ["ab", "ba", "a", "abb", "b"]
    text = "".join(generator.choice(words) + generator.choice("  \n") for _ in range(1500))
    charrnn.train(text=text, hidden=16, steps=60, output=model_path)
    return model_path


def compute_probability(model, text, start=0):
    """Return the oracle's probability of `text[start:]`, given `text[:start]`."""
    return math.exp(-oracle.compute_nats(model, text)[start:].sum())


def assert_top_k_matches(predictions, expected_probabilities, top_k):
    best_texts = sorted(expected_probabilities, key=expected_probabilities.get, reverse=True)
    expected_texts = best_texts[:top_k]
    assert [prediction.text for prediction in predictions] == expected_texts
    assert [prediction.probability for prediction in predictions] == pytest.approx(
        [expected_probabilities[text] for text in expected_texts], rel=1e-3
    )


@pytest.mark.parametrize(("prompt", "min_length"), [("b a", 0), ("ab ", 1)])
def test_wide_beam_completion_matches_exhaustive_search(tiny_model, prompt, min_length):
    model = Model.load(tiny_model)
    texts = [
        prompt + "".join(suffix)
        for length in range(min_length, 6)
        for suffix in itertools.product("ab", repeat=length)
    ]
    expected = {
        text: sum(compute_probability(model, text + end, len(prompt)) for end in " \n")
        for text in texts
    }
    assert_top_k_matches(charrnn.load(tiny_model).complete(prompt, 4, beam=200), expected, 4)


@pytest.mark.parametrize("line", ["_b a__ b_", "a_", "ab"])
def test_wide_beam_blank_filling_matches_exhaustive_search(tiny_model, line):
    model = Model.load(tiny_model)
    template = line.replace("_", "{}")
    texts = [template.format(*fills) for fills in itertools.product("ab ", repeat=line.count("_"))]
    joint_probabilities = {text: compute_probability(model, text + "\n") for text in texts}
    total = sum(joint_probabilities.values())
    expected = {text: probability / total for text, probability in joint_probabilities.items()}
    (predictions,) = charrnn.load(tiny_model).top([line], 3, blank="_", beam=1000)
    assert_top_k_matches(predictions, expected, 3)


def test_record_completion_probability_includes_end_symbol(words_model):
    model = Model.load(words_model)
    for text, probability in charrnn.load(words_model).complete("th"):
        nats = oracle.compute_nats(model, text, end=True)[2:].sum()
        assert probability == pytest.approx(math.exp(-nats), rel=1e-3)


def test_predict_command_matches_unbatched_predictions(run_command, prose_model):
    model = charrnn.load(prose_model)
    lines = ["the k", "", "é_ wi_h th_", *SHAKESPEARE_TEXT[:999].split("\n")]
    arguments = "predict", prose_model, write_file("lines", "\n".join(lines) + "\n")
    for flags, options in (
        ([], {}),
        (["--until", "line"], {"until": "line"}),
        (["--blank", "_"], {"blank": "_"}),
    ):
        rows = run_command(*arguments, "--top", 2, "--format", "jsonl", *flags).rows
        assert [row["input"] for row in rows] == lines
        assert not rows[1]["answers"]
        for row in rows[:6]:
            (expected,) = model.top([row["input"]], 2, **options)
            assert [tuple(prediction.values()) for prediction in row["answers"]] == [
                (text, pytest.approx(probability, rel=1e-5)) for text, probability in expected
            ]
    filled_lines = run_command(*arguments, "--blank", "_").out.split("\n")
    assert filled_lines[2] == model.fill(lines[2])


def test_long_line_is_filled_as_accurately_as_its_chunks(prose_model):
    model = charrnn.load(prose_model)
    text = " ".join(SHAKESPEARE_TEXT[2000:3500].split())
    masked = "".join("_" if index % 13 == 5 else character for index, character in enumerate(text))
    filled_by_chunk = "".join(
        model.fill(masked[start : start + 65]) for start in range(0, len(text), 65)
    )
    line_accuracy, chunk_accuracy = (
        np.equal(list(filled), list(text))[5::13].mean()
        for filled in (model.fill(masked), filled_by_chunk)
    )
    assert line_accuracy >= chunk_accuracy - 0.02
    assert line_accuracy > 0.5


def test_byte_model_fills_blanks(bytes_model):
    assert charrnn.load(bytes_model).fill("a\x1b[_J") == "a\x1b[2J"


def test_predict_rejects_invalid_options_and_long_lines(run_failing_command, prose_model):
    arguments = "predict", prose_model, write_file("line", "a\n")
    assert "one character" in run_failing_command(*arguments, "--blank", "__", status=2)
    conflicting_flags = "--blank", "_", "--until", "word"
    assert "not both" in run_failing_command(*arguments, *conflicting_flags, status=2)
    assert "limit" in run_failing_command("predict", prose_model, write_file("long", "a" * 100_001))
