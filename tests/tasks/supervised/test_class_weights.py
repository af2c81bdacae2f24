"""Balanced class weights, and balanced accuracy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import charrnn
from tests.support.tasks import SMALL_OPTIONS, WORDS

# A quarter of the words with an "s" are rare, so the most probable label is always the common one.
PAIRS = [
    (word, "rare" if "s" in word and index % 4 == 0 else "common")
    for index, word in enumerate(WORDS[:1400])
]
OPTIONS = {"steps": 30, "val_frac": 0.2, "threads": 1}


def test_balanced_weights_divide_by_the_prior_before_and_after_fine_tuning():
    def train_model(**options):
        return charrnn.train(
            pairs=PAIRS[:800], task="classify", **SMALL_OPTIONS | OPTIONS, **options
        )

    plain, balanced = train_model(), train_model(class_weight="balanced")
    plain_metrics, metrics = plain.evaluate(PAIRS[1000:]), balanced.evaluate(PAIRS[1000:])
    assert metrics["balanced_accuracy"] > plain_metrics["balanced_accuracy"] + 0.1
    recalls = [row["recall"] for row in metrics["labels"]]
    assert metrics["balanced_accuracy"] == pytest.approx(np.mean(recalls))

    tuned = [
        charrnn.train(pairs=PAIRS[800:1000], init_from=base, **OPTIONS)
        for base in (plain, balanced)
    ]
    for plain_model, balanced_model in [(plain, balanced), tuned]:
        expected = plain_model.predict_proba(WORDS[-20:]) / plain_model.metadata.labels.counts
        expected /= expected.sum(axis=1, keepdims=True)
        assert_allclose(balanced_model.predict_proba(WORDS[-20:]), expected, atol=1e-3)


def test_class_weight_needs_a_classifier():
    with pytest.raises(charrnn.SettingError, match="class_weight= needs task='classify'"):
        charrnn.train(pairs=PAIRS, task="regress", class_weight="balanced")
