"""The training batches of a language model.

Each of the B rows is an infinite stream, and step s reads its columns s * T to (s + 1) * T. A row's
recurrent state therefore carries over from one batch to the next.
"""

import heapq
from functools import lru_cache
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.arrays import Ints
from charrnn.config.schema import TrainingConfig
from charrnn.data.dataset import Dataset
from charrnn.data.spans import Spans
from charrnn.data.vocabulary import Vocabulary
from charrnn.data.window import PADDING, Window, build_window
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.base import Batches, count_text_rows, get_row_label_ids
from charrnn.tasks.generate.context_counts import CountedWindow, get_block_stride, is_counted
from charrnn.tasks.generate.labelled import LabelledWindow

# Sampling and line scoring start from a zero state, which is rare in running text. So training also
# resets the state at the start of a random line, about once in this many characters.
STATE_RESET_INTERVAL = 2000
_BLOCK_SIZE = 1 << 15  # characters prepared at once, to amortize NumPy's overhead on small batches


class TextBatches(Batches):
    """Batches of the training spans of `dataset`, restricted to the batch rows `rows`.

    In an epoch of `epoch_length` columns, each character is a target exactly once. Running text is
    cut into one contiguous stripe for each row. Records are assigned to rows once, and are shuffled
    within their row in every epoch.
    """

    def __init__(
        self,
        dataset: Dataset,
        vocabulary: Vocabulary,
        training_config: TrainingConfig,
        rows: slice = slice(None),
    ) -> None:
        self._text_row_count = count_text_rows(training_config)
        self._rows = np.arange(self._text_row_count)[rows]
        self._seq_length = training_config.seq_length
        self._seed = training_config.seed
        self._codes = dataset.corpus.codes
        self._spans = dataset.training_spans
        self._vocabulary = vocabulary
        self._ids_by_code = vocabulary.encode(dataset.corpus.alphabet)
        self._unknown_rates = _compute_unknown_rates(dataset, vocabulary)
        line_count = dataset.corpus.counts[self._ids_by_code == vocabulary.start_id].sum()
        self._reset_rate = min(0.25, len(self._codes) / STATE_RESET_INTERVAL / max(line_count, 1))
        self._has_records = dataset.text_format.has_records
        if self._has_records:
            lengths = self._spans.lengths
            self._record_rows = _assign_records_to_rows(lengths, self._text_row_count, self._seed)
            row_lengths = np.bincount(self._record_rows, lengths, self._text_row_count)
            self._row_lengths = row_lengths.astype(int)
            self.epoch_length = int(self._row_lengths.max())
        else:
            self.epoch_length = -(-self._spans.total_length // self._text_row_count)
        self._get_layout = lru_cache(1)(self._compute_layout)
        self._get_block = lru_cache(1)(self._build_block)
        batch_characters = max(1, len(self._rows)) * self._seq_length
        self._batches_per_block = max(1, _BLOCK_SIZE // batch_characters)

    def get_batch(self, step: int) -> Any:
        block_index, batch_index = divmod(step, self._batches_per_block)
        block = self._get_block(block_index)
        columns = slice(batch_index * self._seq_length, (batch_index + 1) * self._seq_length)
        return block._make(array[columns] for array in block)

    def _build_block(self, block_index: int) -> Any:
        """Return consecutive batches as one long window, which may cross epochs."""
        column_count = self._batches_per_block * self._seq_length
        start = block_index * column_count
        stop = start + column_count
        windows = []
        for epoch in range(start // self.epoch_length, -(-stop // self.epoch_length)):
            epoch_start = epoch * self.epoch_length
            columns = np.arange(
                max(start - epoch_start, 0), min(stop - epoch_start, self.epoch_length)
            )
            windows.append(self._build_columns(epoch, columns))
        return windows[0]._make(map(np.concatenate, zip(*windows, strict=True)))

    def _build_columns(self, epoch: int, columns: Ints) -> Any:
        """Return the window at the consecutive `columns` (T,) of `epoch`."""
        # In running text, a row continues into the next stripe after an epoch, and keeps its state.
        stripes = (self._rows + (0 if self._has_records else epoch)) % self._text_row_count
        positions = columns[:, None] + stripes * self.epoch_length
        span_positions, (starts, lengths) = self._get_layout(epoch if self._has_records else 0)
        span_indices = np.searchsorted(span_positions, positions, "right") - 1
        offsets = positions - span_positions[span_indices]
        is_text = offsets < lengths[span_indices]
        corpus_indices = np.where(is_text, starts[span_indices] + offsets, 0)

        # The extra first time step holds the symbol before each row's first target.
        ids = self._get_symbol_ids(np.vstack([corpus_indices[:1] - 1, corpus_indices]), epoch)
        is_line_start = ids[:-1] == self._vocabulary.start_id
        resets = (offsets == 0) | ~is_text
        resets[is_line_start] |= (
            self._draw_uniform(corpus_indices[is_line_start], "restart", epoch) < self._reset_rate
        )
        window = build_window(ids[1:], ids[0], resets, self._vocabulary)
        window.targets[~is_text] = PADDING
        return self._extend_window(window, corpus_indices)

    def _extend_window(self, window: Window, corpus_indices: Ints) -> Any:
        """Return `window` with any further fields that the network needs at `corpus_indices`."""
        return window

    def _get_symbol_ids(self, corpus_indices: Ints, epoch: int) -> Ints:
        """Return the ids at `corpus_indices`, with a random few replaced by the unknown symbol."""
        codes = self._codes[corpus_indices]
        draws = self._draw_uniform(corpus_indices, "unknown", epoch)
        return np.where(draws < self._unknown_rates[codes], 0, self._ids_by_code[codes])

    def _draw_uniform(self, corpus_indices: Ints, purpose: str, epoch: int) -> np.ndarray:
        key = np.uint64(rng.derive_key(self._seed, purpose, epoch))
        return rng.draw_uniform(key, corpus_indices.astype("u8"))

    def _compute_layout(self, epoch: int) -> tuple[Ints, Spans]:
        """Return each span's position in the concatenated rows, and the spans in `epoch` order."""
        starts, lengths = self._spans
        if not self._has_records:
            return np.cumsum(lengths) - lengths, self._spans
        generator = np.random.default_rng(rng.derive_key(self._seed, "order", epoch))
        order = generator.permutation(len(starts))
        order = order[np.argsort(self._record_rows[order], kind="stable")]
        row_padding = self.epoch_length - self._row_lengths
        preceding_padding = (np.cumsum(row_padding) - row_padding)[self._record_rows[order]]
        preceding_text = np.cumsum(lengths[order]) - lengths[order]
        return preceding_text + preceding_padding, Spans(starts[order], lengths[order])


class LabelledBatches(TextBatches):
    """`TextBatches` in which each character has the label id of its table row."""

    def __init__(self, dataset: Dataset, metadata: ModelMetadata, rows: slice) -> None:
        super().__init__(dataset, metadata.vocabulary, metadata.training_config, rows)
        self._label_ids = repeat_row_labels(dataset, metadata)

    def _extend_window(self, window: Window, corpus_indices: Ints) -> LabelledWindow:
        return LabelledWindow(*window, self._label_ids[corpus_indices].astype(np.int64))


class CountedBatches(TextBatches):
    """`TextBatches` for a model whose context table was counted from `dataset`."""

    def __init__(self, dataset: Dataset, metadata: ModelMetadata, rows: slice) -> None:
        super().__init__(dataset, metadata.vocabulary, metadata.training_config, rows)
        self._label_ids = repeat_row_labels(dataset, metadata) if metadata.labels.names else None
        self._block_stride = get_block_stride(dataset)

    def _extend_window(self, window: Window, corpus_indices: Ints) -> CountedWindow:
        labels = corpus_indices if self._label_ids is None else self._label_ids[corpus_indices]
        counted_ids = np.where(is_counted(corpus_indices, self._block_stride), window.targets, -1)
        return CountedWindow(*window, labels.astype(np.int64, copy=False), counted_ids)


def repeat_row_labels(dataset: Dataset, metadata: ModelMetadata) -> np.ndarray:
    """Return the label id of each character in the corpus."""
    label_ids = get_row_label_ids(dataset, metadata).astype(np.int16)
    return np.repeat(label_ids, dataset.table.row_spans.lengths)


def _assign_records_to_rows(lengths: Ints, row_count: int, seed: int) -> Ints:
    """Return a batch row for each record, so that the rows have nearly equal total `lengths`.

    Records are taken longest first, and each goes to the row that is then shortest.
    """
    order = np.random.default_rng(rng.derive_key(seed, "rows")).permutation(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    row_heap = [(0, row) for row in range(row_count)]
    assigned_rows = []
    for length in lengths[order].tolist():
        row_length, row = row_heap[0]
        heapq.heapreplace(row_heap, (row_length + length, row))
        assigned_rows.append(row)
    record_rows = np.empty_like(lengths)
    record_rows[order] = assigned_rows
    return record_rows


def _compute_unknown_rates(dataset: Dataset, vocabulary: Vocabulary) -> np.ndarray:
    """Return the probability that each corpus code is replaced by the unknown symbol in training.

    The replacements train that symbol. Unseen characters occur about as often as those seen once
    (the Good-Turing estimate). Every character has the same expected number of replacements, so
    the rarest have the highest rates.
    """
    counts = dataset.corpus.counts
    if vocabulary.unknown_id is None:
        return np.zeros(len(counts))
    replacement_count = max(np.count_nonzero(counts == 1) / 2, 1e-4 * counts.sum())
    rates = np.minimum(replacement_count / len(counts) / counts, 0.5)
    return np.where(vocabulary.encode(dataset.corpus.alphabet) == vocabulary.end_id, 0, rates)
