"""A classifier's index-gram model, and the input model that fine-tuning samples from."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from charrnn.data import ngrams
from charrnn.data.ngrams import count_ngrams
from charrnn.tasks.supervised import ngram_model
from charrnn.tasks.supervised.input_model import count_inputs, sample_inputs
from charrnn.tasks.supervised.ngram_model import FeatureSet, NgramTrainer
from charrnn.tasks.supervised.row_filter import build_filter, match_filter
from tests.support.files import SHAKESPEARE_TEXT
from tests.support.ngrams import compute_key

LINES = list(dict.fromkeys(filter(str.strip, SHAKESPEARE_TEXT[:4000].splitlines())))
LABELS = np.arange(len(LINES)) % 13
QUERIES = [*SHAKESPEARE_TEXT[4000:4500].splitlines(), "", "☃", "É𝄞"]


def list_ngrams(text):
    return {text[start : start + size] for start in range(len(text)) for size in range(1, 7)}


@pytest.mark.parametrize("features", FeatureSet)
def test_compiled_kernels_match_the_numpy_reference(features):
    compiled, reference = (
        NgramTrainer(13, features, device).fit(LINES, LABELS) for device in ("cpu", "numpy")
    )
    row_lengths = set(np.diff(compiled.matrix.offsets).tolist())
    assert {1, 13} <= row_lengths  # both sparse and dense rows
    assert_allclose(compiled.compute_logits(QUERIES), reference.compute_logits(QUERIES), atol=2e-3)
    assert np.mean(compiled.compute_logits(LINES).argmax(1) == LABELS) > 0.95


def test_distillation_preserves_base_predictions_on_both_back_ends():
    base = NgramTrainer(13, FeatureSet.FOLDED, "cpu").fit(LINES, LABELS)
    numbers = [str(7919 * index) for index in range(30)]
    compiled, reference = (
        NgramTrainer(14, FeatureSet.FOLDED, device, 0, base.matrix, LINES, 60)
        .fit(numbers, np.full(30, 13))
        .compute_logits([*LINES, "791979"])
        for device in ("cpu", "numpy")
    )
    assert_allclose(compiled, reference, atol=2e-3)
    assert compiled.argmax(1).tolist() == [*base.compute_logits(LINES).argmax(1).tolist(), 13]


def test_logits_match_dense_reference():
    model = NgramTrainer(13, FeatureSet.FOLDED, "cpu").fit(LINES, LABELS)
    keys, scales, offsets, labels, weights, bias = model.matrix
    dense = np.zeros((len(keys), 13))
    dense[np.repeat(np.arange(len(keys)), np.diff(offsets)), labels] = weights
    for text in ("To be, or NOT to be", "☃"):
        text_keys = list(map(compute_key, list_ngrams(f"\0 {text.lower()} \0")))
        x = scales * np.isin(keys, text_keys)
        expected = bias + x @ dense / np.linalg.norm(x)
        assert_allclose(model.compute_logits([text])[0], expected, atol=1e-4)


def test_count_weights_are_naive_bayes_log_ratios():
    model = NgramTrainer(2, FeatureSet.FOLDED, "cpu").fit(
        ["ab", "ac", "ad", "b"], np.arange(4) // 3
    )
    row = np.searchsorted(model.matrix.keys, compute_key("a"))
    weights = model.count_weights[model.matrix.offsets[row] : model.matrix.offsets[row + 1]]
    assert_allclose(weights, [0.1 * np.log1p(3 / 0.75 / 0.3), 0], rtol=1e-6)
    assert model.compute_count_logits(["a", "b"]).argmax(1).tolist() == [0, 1]


def test_counts_are_of_shared_ngrams_and_do_not_depend_on_the_block_size(monkeypatch):
    texts = ["abc", "abd", "xbd"]
    labels = np.array([0, 0, 1])
    expected = [("a", 0, 2), ("ab", 0, 2), ("b", 0, 2), ("b", 1, 1)]
    expected += [(ngram, label, 1) for ngram in ("d", "bd") for label in (0, 1)]
    rows = sorted([compute_key(ngram), label, count] for ngram, label, count in expected)
    assert count_ngrams(texts, labels).tolist() == rows
    single_block_counts = count_ngrams(LINES, LABELS)
    monkeypatch.setattr(ngrams, "_BLOCK_CHARACTERS", 100)
    assert_array_equal(count_ngrams(LINES, LABELS), single_block_counts)
    assert 0 < len(count_ngrams(LINES, LABELS, max_entries=500)) <= 500


def test_row_length_is_bounded_with_many_labels(monkeypatch):
    monkeypatch.setattr(ngram_model, "MAX_ROW_LENGTH", 5)
    monkeypatch.setattr(ngram_model, "MAX_DENSE_LABELS", 5)
    model = NgramTrainer(13, FeatureSet.FOLDED, "cpu").fit(LINES, LABELS)
    assert np.diff(model.matrix.offsets).max() == 5
    assert np.mean(model.compute_logits(LINES).argmax(1) == LABELS) > 0.9


def test_input_model_samples_texts_of_the_requested_label():
    words = sorted({word for word in SHAKESPEARE_TEXT[:20_000].lower().split() if word.isalpha()})
    numbers = [str(7919 * index) for index in range(300)]
    counts = count_inputs(words + numbers, np.repeat([0, 1], [len(words), 300]), None)
    alphabet = "".join(sorted(set("".join(words + numbers))))
    samples = sample_inputs(counts, alphabet, np.repeat([0, 1], 500), np.random.default_rng(0))
    assert "".join(samples[:500]).isalpha() and "".join(samples[500:]).isdigit()
    assert len(set(samples)) > 700
    mean_length = np.mean(list(map(len, samples[:500])))
    assert mean_length == pytest.approx(np.mean(list(map(len, words))), rel=0.25)
    known_text = " ".join(words)
    trigrams = [text[index : index + 3] for text in samples[:500] for index in range(len(text) - 2)]
    assert np.mean([trigram in known_text for trigram in trigrams]) > 0.75


def test_row_filter_includes_base_filter_and_has_few_false_positives():
    base_texts, new_texts, unseen_texts = (
        [f"{name} {index}" for index in range(1000)] for name in "abc"
    )
    words = build_filter(new_texts, build_filter(base_texts[:50], None))
    assert match_filter(words, new_texts + [text.upper() for text in base_texts[:50]]).all()
    assert 0.1 < match_filter(build_filter(base_texts, None), unseen_texts).mean() < 0.25
