"""Builds a language model's context table from its training text."""

from typing import NamedTuple

import numpy as np

from charrnn.arrays import Bools, Ints
from charrnn.data.contexts import MAX_SYMBOLS, ContextTable, count_contexts
from charrnn.data.dataset import Dataset
from charrnn.data.window import build_window
from charrnn.errors import InputError, format_option
from charrnn.model.metadata import ModelMetadata

# Of a longer text, evenly spaced blocks of this total length are counted. That bounds the time and
# the memory of counting.
MAX_COUNTED_CHARACTERS = 1 << 22
BLOCK_LENGTH = 1 << 12


class CountedWindow(NamedTuple):
    """A `LabelledWindow` that also says what the context table has counted. All are (T, B)."""

    inputs: Ints
    targets: Ints
    resets: Bools
    labels: Ints  # arbitrary if the model has none
    counted_ids: Ints  # the target where the table has counted this position, and otherwise -1

    def shard(self, rows: slice) -> "CountedWindow":
        """Return the batch rows `rows`, as views."""
        return CountedWindow._make(array[:, rows] for array in self)


def get_block_stride(dataset: Dataset) -> int:
    """Return n such that every nth block of the corpus is counted."""
    return -(-len(dataset.corpus) // MAX_COUNTED_CHARACTERS)


def is_counted(corpus_indices: Ints, block_stride: int) -> Bools:
    """Return whether the table counts the training characters at `corpus_indices`."""
    return corpus_indices // BLOCK_LENGTH % block_stride == 0


def build_context_table(dataset: Dataset, metadata: ModelMetadata) -> ContextTable:
    """Count the training spans of `dataset`, up to the order in `metadata`."""
    corpus_length = len(dataset.corpus)
    block_starts = np.arange(0, corpus_length, BLOCK_LENGTH * get_block_stride(dataset))
    indices = (block_starts[:, None] + np.arange(BLOCK_LENGTH)).ravel()
    starts, lengths = dataset.training_spans
    # Mark where each span starts and stops among `indices`, to select those inside the spans.
    first_positions, stop_positions = np.searchsorted(indices, [starts, starts + lengths])
    start_counts = np.bincount(first_positions, minlength=len(indices) + 1)
    stop_counts = np.bincount(stop_positions, minlength=len(indices) + 1)
    is_training = (start_counts - stop_counts).cumsum()[:-1] > 0
    indices = indices[is_training]
    is_start = (start_counts[:-1] > 0)[is_training] | (np.diff(indices, prepend=-2) != 1)
    vocabulary = metadata.vocabulary
    if len(vocabulary) > MAX_SYMBOLS:
        raise InputError(
            f"{len(vocabulary):,} symbols are over the n-gram table's limit of {MAX_SYMBOLS:,}; "
            f"set {format_option('ngram_order', 0)}"
        )
    ids = vocabulary.encode(dataset.corpus.alphabet)[dataset.corpus.codes[indices]]
    window = build_window(ids, vocabulary.start_id, is_start, vocabulary)
    return count_contexts(*window, metadata.architecture.ngram_order)
