"""Synthetic datasets and small models for the supervised tasks."""

from functools import cache
from itertools import cycle

import numpy as np

import charrnn
from tests.support.files import SHAKESPEARE_TEXT, write_file

WORDS = sorted(
    {
        word
        for word in SHAKESPEARE_TEXT[:200_000].lower().split()
        if word.isalpha() and len(word) < 10
    }
)
np.random.default_rng(0).shuffle(WORDS)
# The training options of each variant of a task.
TASK_VARIANTS = {
    "classify": {"task": "classify"},
    "tag": {"task": "tag"},
    "forward tag": {"task": "tag", "direction": "forward"},
    "translate": {"task": "translate"},
    "plain translate": {"task": "translate", "attention": "none", "direction": "forward"},
}
SUPERVISED_TASKS = "classify", "tag", "translate"
SMALL_OPTIONS = {"layers": 1, "hidden": 24, "embedding": 16, "threads": 1}
SMALL_FLAGS = ["--layers", 1, "--hidden", 24, "--embedding", 16, "--threads", 1]
SURNAME_SUFFIXES = {"north": ("sen", "vik"), "south": ("ini", "ello"), "east": ("enko", "owka")}


def make_pairs(variant, words=WORDS):
    """Return a (text, target) pair for each of `words`, for the task that `variant` names.

    A variant that names neither tagging nor translation gets class labels.
    """
    if "tag" in variant:  # each edit depends on the next letter
        return [(word, word.replace("th", "T-h").replace("ee", "ée")) for word in words]
    if "translate" in variant:
        return [(word, word[1:] + word[0] + "ay") for word in words]
    return [
        (word.upper(), "loud") if index % 3 else (word, "soft") for index, word in enumerate(words)
    ]


def make_surname_pairs(words, suffixes_by_label=SURNAME_SUFFIXES):
    """Return a (surname, label) pair for each of `words`. The suffix determines the label."""
    return [
        (word.title() + suffixes_by_label[label][len(word) % 2], label)
        for word, label in zip(words, cycle(suffixes_by_label))
    ]


def assign_random_labels(texts, label_count):
    """Pair each of `texts` with one of `label_count` labels, chosen uniformly."""
    labels = np.random.default_rng(0).integers(label_count, size=len(texts))
    return list(zip(texts, map(str, labels), strict=True))


def write_table(path, pairs):
    """Write `pairs` as a tab-separated file, and return its path."""
    return write_file(path, "".join(f"{text}\t{target}\n" for text, target in pairs))


def compute_accuracy(model, pairs):
    return model.evaluate(pairs)["accuracy"]


@cache
def train_small_model(variant, **overrides):
    """Return a cached model that is trained for too few steps to be accurate."""
    options = {"layers": 2, "hidden": 12, "embedding": 8, "steps": 30} | overrides
    return charrnn.train(pairs=make_pairs(variant)[:600], **TASK_VARIANTS[variant], **options)


@cache
def train_accurate_model(variant):
    """Return a cached model that has learned its task from the first 2,000 of WORDS."""
    pairs = make_pairs(variant)[:2000]
    options = {"hidden": 48, "layers": 1, "epochs": 20, "threads": 1}
    return charrnn.train(pairs=pairs, **TASK_VARIANTS[variant], **options)


@cache
def train_surname_model():
    """Return a cached classifier of the surnames made from the first 1,200 of WORDS."""
    pairs = make_surname_pairs(WORDS[:1200])
    return charrnn.train(pairs=pairs, task="classify", **SMALL_OPTIONS, epochs=4)
