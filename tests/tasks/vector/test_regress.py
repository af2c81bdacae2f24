"""Regression: accuracy, scale invariance, input errors, output formats and fine-tuning."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import charrnn
from tests.support.files import write_file
from tests.support.tasks import SMALL_FLAGS, SMALL_OPTIONS, WORDS, write_table
from tests.support.vector_tasks import make_vector_pairs, train_vector_model

TEST_PAIRS = make_vector_pairs("number", WORDS[1000:1200])


def test_metrics_match_their_definitions():
    model = train_vector_model("number")
    texts, targets = zip(*TEST_PAIRS, strict=True)
    errors = np.array(model.predict(texts)) - targets
    metrics = model.evaluate(TEST_PAIRS)
    assert metrics == pytest.approx(
        {
            "examples": 200,
            "rmse": np.mean(errors**2) ** 0.5,
            "mae": abs(errors).mean(),
            "r2": 1 - np.mean(errors**2) / np.var(targets),
        }
    )
    assert metrics["r2"] > 0.8
    assert model.evaluate(TEST_PAIRS[:1])["r2"] is None
    assert math.isnan(model.predict([" "])[0])


def test_targets_of_any_scale_train_alike():
    def predict_unscaled(offset, factor):
        pairs = [(text, offset + factor * target) for text, target in TEST_PAIRS]
        model = charrnn.train(pairs=pairs, task="regress", **SMALL_OPTIONS, steps=10, val_frac=0.2)
        return (np.array(model.predict(WORDS[:20])) - offset) / factor

    expected = predict_unscaled(0, 1)
    for offset, factor in [(1.7e9, 1), (0, 1e-200), (-1e200, 1e199)]:
        assert_allclose(predict_unscaled(offset, factor), expected, atol=0.01)


def test_outlier_is_not_a_divergence(caplog):
    pairs = [*make_vector_pairs("number", WORDS[:600]), ("outlier", 1e6)]
    charrnn.train(pairs=pairs, task="regress", **SMALL_OPTIONS, epochs=1, batch_size=2, val_frac=0)
    assert "diverged" not in caplog.text


def test_commands_write_numbers_without_probabilities(run_command, run_failing_command):
    model = train_vector_model("number")
    model.save("m")
    expected = model.predict(["toast"])[0]
    path = write_file("texts.txt", "toast\n\n")
    assert run_command("predict", "m", path).out == f"{expected}\n\n"
    output = run_command("predict", "m", path, "--append", "--format", "jsonl").out
    row = json.loads(output.splitlines()[0])
    assert (row["prediction"], row["probability"]) == (expected, None)
    message = run_failing_command("predict", "m", path, "--top", 2, status=2)
    assert "--top needs probabilities" in message
    table_path = write_table("rows.tsv", [("toast", expected), ("toast", 9)])
    lines = run_command("eval", "m", table_path, "--errors").out.splitlines()
    assert lines[1:] == [f'2,"toast","9","{expected}",']


def test_header_is_inferred_and_missing_targets_are_skipped(run_command):
    path = write_file("a.csv", "smiles,logS\nCC,1.5\nCO,NA\nCN,-2e1\nCCC,\n")
    stderr = run_command("train", path, "--task", "regress", "--steps", 2, *SMALL_FLAGS).err
    assert "skipped 2 rows" in stderr
    metadata = charrnn.load("model.safetensors").metadata
    assert metadata.columns.target_column == "logS"
    assert metadata.target_scale.mean == pytest.approx(-9.25)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\t1\nb\t1,5\n", "line 2: the target '1,5' is not a finite number"),
        ("a\t1\nb\t1e999\n", "line 2: the target '1e999'"),
        ("a\t12%\nb\t1\nc\t2\n", "line 1: the target '12%'"),
        ("a\t3\nb\t3.0\n", "at least two distinct targets"),
        ("a\t3\na\t4\n", "at least 2 distinct texts"),
    ],
)
def test_unusable_targets_are_named(run_failing_command, content, message):
    assert message in run_failing_command(
        "train", write_file("a.tsv", content), "--task", "regress"
    )


def test_classify_refuses_a_quantity_but_accepts_class_ids(run_command, run_failing_command):
    flags = "--task", "classify", "--steps", 1, "--val-frac", 0.1, *SMALL_FLAGS
    for factor in (0.37, 1013):
        path = write_table("a.tsv", [(word, factor * n) for n, word in enumerate(WORDS[:40])])
        assert "use --task regress" in run_failing_command("train", path, *flags)
    path = write_table("a.tsv", [(word, 1013 * (n % 30)) for n, word in enumerate(WORDS[:90])])
    run_command("train", path, *flags)


def test_fine_tuning_retains_the_quantity_or_learns_another():
    base = train_vector_model("number")
    options = {"init_from": base, "steps": 60, "val_frac": 0.1, "threads": 1}
    digit_pairs = [(str(7919 * n), 5) for n in range(100)]
    tuned = charrnn.train(pairs=digit_pairs, **options)
    assert tuned.evaluate(digit_pairs)["rmse"] < base.evaluate(digit_pairs)["rmse"] / 4
    assert tuned.evaluate(TEST_PAIRS)["r2"] > 0.7

    price_pairs = [(text, 1000 * target) for text, target in TEST_PAIRS]
    tuned = charrnn.train(pairs=price_pairs[:150], **options)
    assert tuned.info()["rehearsal"] == 0
    assert tuned.evaluate(price_pairs[150:])["r2"] > 0.7
