"""Synthetic sentences and small word taggers."""

from functools import cache

import numpy as np

import charrnn
from tests.support.tasks import WORDS

SMALL_OPTIONS = {"task": "tag", "hidden": 12, "embedding": 8, "threads": 1}
ACCURATE_OPTIONS = SMALL_OPTIONS | {
    "hidden": 16,
    "steps": 200,
    "learning_rate": 0.03,
    "dropout": 0.1,
}


def make_sentences(count, seed=0):
    """Return (words, BIO tags) pairs. A name's label depends on the word before it."""
    generator = np.random.default_rng(seed)
    sentences = []
    for _ in range(count):
        words = [WORDS[index] for index in generator.integers(200, size=generator.integers(1, 4))]
        preposition, label = [("at", "CITY"), ("with", "PERSON")][generator.integers(2)]
        name_indices = generator.integers(len(WORDS), size=generator.integers(1, 3))
        names = [WORDS[index].title() for index in name_indices]
        tags = ["O"] * (len(words) + 1) + [f"B-{label}", f"I-{label}"][: len(names)] + ["O"]
        sentences.append(([*words, preposition, *names, "."], tags))
    return sentences


def format_conll(sentences, separator="\t"):
    """Return `sentences`, each of which is a sequence of columns, as CoNLL."""
    return "".join(
        "".join(separator.join(fields) + "\n" for fields in zip(*columns, strict=True)) + "\n"
        for columns in sentences
    )


@cache
def train_word_tagger():
    """Return a cached model that has learned `make_sentences`."""
    return charrnn.train(pairs=make_sentences(400), **ACCURATE_OPTIONS)


@cache
def train_inaccurate_tagger(**overrides):
    """Return a cached model whose most probable tags are often invalid BIO."""
    model = charrnn.train(pairs=make_sentences(60), **SMALL_OPTIONS, steps=1, **overrides)
    weights = model._model.parameters.flat
    weights += np.random.default_rng(0).normal(0, 0.5, len(weights))
    model._model._weight_cache.clear()
    return model
