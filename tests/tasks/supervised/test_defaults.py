"""Tests of accuracy and memory use on difficult datasets."""

import tracemalloc

import numpy as np
import pytest

import charrnn
from charrnn.tasks.supervised.calibration import compute_unproducible_loss
from tests.support.tasks import (
    SMALL_OPTIONS,
    SUPERVISED_TASKS,
    WORDS,
    compute_accuracy,
    make_pairs,
    make_surname_pairs,
    train_accurate_model,
)


def test_few_shot_classifier_beats_nearest_neighbour_baseline():
    generator = np.random.default_rng(0)
    topics = np.reshape(WORDS[:240], (40, 6))

    def make_row(label):
        words = [*generator.choice(topics[label], 3), *generator.choice(WORDS[300:340], 3)]
        return " ".join(generator.permutation(words)), str(label)

    def predict_nearest_neighbour(text):
        words = set(text.split())
        return max(training_pairs, key=lambda pair: len(words & set(pair[0].split())))[1]

    training_pairs = [make_row(index % 40) for index in range(160)]
    test_pairs = [make_row(index % 40) for index in range(400)]
    model = charrnn.train(pairs=training_pairs, task="classify", **SMALL_OPTIONS, epochs=5)
    baseline = np.mean([predict_nearest_neighbour(text) == label for text, label in test_pairs])
    assert compute_accuracy(model, test_pairs) > max(baseline, 0.85)


def test_tagger_learns_500_distinct_replacements():
    generator = np.random.default_rng(0)
    sources = [chr(0x4E00 + index) for index in range(600)]
    conversion = {
        ord(character): chr(0x6000 + index) for index, character in enumerate(sources[:500])
    }
    texts = ["".join(generator.choice(sources, 8)) for _ in range(900)]
    pairs = [(text, text.translate(conversion)) for text in texts]
    model = charrnn.train(pairs=pairs[:800], task="tag", **SMALL_OPTIONS, steps=20)
    assert len(model.info()["labels"]) == 501 and compute_accuracy(model, pairs[800:]) > 0.97


@pytest.mark.parametrize("task", SUPERVISED_TASKS)
def test_unproducible_target_counts_as_error_in_every_metric(task):
    model = train_accurate_model(task)
    text, target = make_pairs(task)[2000]
    assert compute_accuracy(model, [(text, target)]) == 1
    metrics = model.evaluate([(text, target + "☃")])
    assert metrics["accuracy"] == 0
    assert metrics["nats"] >= compute_unproducible_loss(model.metadata.labels.counts) - 1e-4 > 5
    assert metrics.get("symbol_accuracy", 0) < 1 and metrics.get("symbol_error_rate", 1) > 0


@pytest.mark.parametrize("mark", [" ", "-"])
def test_segmenter_does_not_duplicate_existing_separator(mark):
    generator = np.random.default_rng(0)
    rows = [generator.choice(["甲乙", "丙丁", "戊己", "庚辛"], 4) for _ in range(450)]
    pairs = [("".join(words), mark.join(words)) for words in rows]
    model = charrnn.train(pairs=pairs, task="tag", **SMALL_OPTIONS, steps=80)
    assert model.predict([f"甲乙{mark}丙丁戊己"]) == [f"甲乙{mark}丙丁{mark}戊己"]


def test_tagger_doubles_characters_that_training_targets_double():
    pairs = [(word, word.replace("t", "tt")) for word in WORDS[:500]]
    assert charrnn.train(pairs=pairs, task="tag", **SMALL_OPTIONS, steps=80).predict(["tap"]) == [
        "ttap"
    ]


def test_memory_does_not_grow_with_rows_times_labels():
    words = WORDS[:2000]
    pairs = [
        (f"{word} {WORDS[index * stride % 997]}", word)
        for index, word in enumerate(words)
        for stride in (1, 2)
    ]
    charrnn.train(
        pairs=make_surname_pairs(WORDS[:30]), task="classify", **SMALL_OPTIONS, steps=1
    )  # compiles
    tracemalloc.start()
    try:
        model = charrnn.train(pairs=pairs, task="classify", **SMALL_OPTIONS, steps=2)
        accuracy = compute_accuracy(model, pairs)
        model.predict([text for text, _ in pairs] * 2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 120e6 and accuracy > 0.8
