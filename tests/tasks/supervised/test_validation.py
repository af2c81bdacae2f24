"""Tests of validation, cross-validation and calibration."""

import math

import numpy as np
import pytest

import charrnn
from charrnn.tasks.supervised.calibration import compute_unproducible_loss
from charrnn.tasks.supervised.validation import HeldOutLogits
from tests.support.files import SHAKESPEARE_TEXT
from tests.support.tasks import (
    SMALL_FLAGS,
    SMALL_OPTIONS,
    SUPERVISED_TASKS,
    WORDS,
    assign_random_labels,
    make_pairs,
    make_surname_pairs,
    write_table,
)

LINES = list(dict.fromkeys(filter(None, map(str.strip, SHAKESPEARE_TEXT[:120_000].splitlines()))))


@pytest.mark.parametrize("row_count", [150, 1200])
def test_validation_loss_on_random_labels_is_at_chance(row_count):
    pairs = assign_random_labels([line[:20] for line in LINES], 40)
    model = charrnn.train(pairs=pairs[:row_count], task="classify", **SMALL_OPTIONS, epochs=3)
    reported_loss = model.info()["val_loss"]
    test_loss = model.evaluate(pairs[1500:2500])["nats"]
    assert reported_loss > math.log(40) - 0.1
    assert reported_loss == pytest.approx(test_loss, abs=0.5)


@pytest.mark.parametrize("task", SUPERVISED_TASKS)
def test_small_dataset_is_cross_validated_without_holding_out_rows(run_command, task):
    pairs = assign_random_labels(WORDS, 2) if task == "classify" else make_pairs(task)
    table_path = write_table("rows.tsv", pairs[:150])
    result = run_command(
        "train", table_path, "--task", task, *SMALL_FLAGS, "--steps", 60, "-o", "m"
    )
    assert ", 0 held out" in result.err and "Cross-validation on 150 rows" in result.err
    model = charrnn.load("m")
    test_pairs = pairs[1000:1500]
    predictions_per_row = {
        "classify": 1,
        "tag": np.mean([len(text) + 1 for text, _ in pairs]),
        "translate": np.mean([len(target) + 1 for _, target in pairs]),
    }[task]
    test_loss = model.evaluate(test_pairs)["nats"] / predictions_per_row
    assert model.info()["val_loss"] == pytest.approx(test_loss, rel=0.35, abs=0.02)


def test_time_budget_shortens_folds_instead_of_skipping_them():
    options = {"task": "tag", "hidden": 128, "layers": 2, "time": 1.5}
    model = charrnn.train(pairs=[(line.lower(), line) for line in LINES[:900]], **options)
    assert model.info()["val_frac"] == 0 and model.info()["val_loss"] > 0


def test_validation_labels_do_not_leak_into_model():
    def train_model(validation_pairs):
        options = {"task": "classify", "steps": 5, "val": validation_pairs}
        return charrnn.train(
            pairs=make_surname_pairs(WORDS[:200]), **options, **SMALL_OPTIONS
        )._model

    pairs = make_surname_pairs(WORDS[200:260])
    model = train_model(pairs)
    relabelled_model = train_model([(text, "west") for text, _ in pairs])
    assert model.metadata.labels == relabelled_model.metadata.labels
    assert np.array_equal(
        model.statistics["ngrams.labels"], relabelled_model.statistics["ngrams.labels"]
    )
    unproducible_loss = compute_unproducible_loss(relabelled_model.metadata.labels.counts)
    assert relabelled_model.metadata.val_loss == pytest.approx(unproducible_loss)


def test_calibration_is_not_fitted_to_scored_rows():
    # The logits predict the even rows correctly and the odd rows incorrectly.
    logits = np.tile(np.float32([[3], [0]]), (400, 1, 1))
    rows = np.arange(400)
    held_out = HeldOutLogits(logits, rows % 2, rows, np.zeros(400, np.float32))
    assert held_out.compute_loss(np.ones(1, np.float32), 10.0) > 2 * math.log(2)
