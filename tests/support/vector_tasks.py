"""Synthetic datasets and small models for regression and multi-label classification."""

from functools import cache

import charrnn
from tests.support.tasks import SMALL_OPTIONS, WORDS

VECTOR_VARIANTS = {"number": {"task": "regress"}, "label set": {"task": "classify"}}


def count_vowels(word):
    return sum(map(word.count, "aeiou"))


def list_labels(word, letters="ast"):
    """Return a label for each of `letters` that `word` contains."""
    return [f"has-{letter}" for letter in letters if letter in word]


def make_vector_pairs(variant, words):
    make_target = count_vowels if variant == "number" else list_labels
    return [(word, make_target(word)) for word in words]


@cache
def train_vector_model(variant):
    """Return a cached model that has learned its task from the first 1,000 of WORDS."""
    pairs = make_vector_pairs(variant, WORDS[:1000])
    return charrnn.train(pairs=pairs, **VECTOR_VARIANTS[variant], **SMALL_OPTIONS, steps=120)
