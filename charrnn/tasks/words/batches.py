"""A word tagger's batches: whole sentences packed into rows, as characters and as words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from charrnn import rng
from charrnn.arrays import Ints
from charrnn.data.packing import Placement
from charrnn.data.spans import Spans
from charrnn.data.window import PADDING
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.supervised.batches import ExampleBatches, ExampleSource, UnknownTokenMask
from charrnn.tasks.words.features import FEATURE_COUNT, MAX_WORD_LENGTH, EncodedWords
from charrnn.tasks.words.network import WordBatch

# A feature that occurs n times is replaced by the unknown one with a probability of
# BASE_FEATURE_MASK_PROBABILITY + RARE_FEATURE_MASK_PROBABILITY / n, so the network also learns to
# tag a word from its characters and its context.
BASE_FEATURE_MASK_PROBABILITY = 0.35
RARE_FEATURE_MASK_PROBABILITY = 0.5


class EncodedCorpus(NamedTuple):
    """The N tokens of a dataset, as indices of its distinct `words`."""

    words: EncodedWords
    word_indices: Ints  # (N,)
    target_ids: Ints  # (N,): PADDING for a tag that the model does not have


def build_word_batch(
    words: EncodedWords, rows: Ints, shape: tuple[int, int, int]
) -> tuple[WordBatch, Placement]:
    """Return a batch of `words` without sentences or targets, and the words' placement in it.

    `rows` (W,) is each word's row, in ascending order. `shape` is T, S and B.
    """
    batch_size = shape[2]
    row_starts = np.searchsorted(rows, rows)
    character_offsets = np.cumsum(words.lengths) - words.lengths
    first_steps = character_offsets - character_offsets[row_starts]
    placement = Placement(rows, first_steps, np.arange(len(rows)) - row_starts, shape)
    first_offsets = first_steps * batch_size + rows
    last_offsets = first_offsets + (words.lengths - 1) * batch_size
    symbol_ids = words.symbol_ids[np.arange(MAX_WORD_LENGTH) < words.lengths[:, None]]
    empty: Any = np.zeros((0, batch_size), np.int64)
    batch = WordBatch(
        inputs=placement.scatter_by_step(placement.compute_offsets(words.lengths), symbol_ids),
        word_start_mask=placement.scatter_by_step(first_offsets, 1) > 0,
        word_end_mask=placement.scatter_by_step(last_offsets, 1) > 0,
        first_offsets=placement.scatter_by_slot(first_offsets),
        last_offsets=placement.scatter_by_slot(last_offsets),
        lengths=placement.scatter_by_slot(words.lengths),
        feature_ids=np.vstack([placement.scatter_by_slot(ids) for ids in words.feature_ids.T]),
        sentence_start_mask=empty,
        sentence_end_mask=empty,
        targets=empty,
    )
    return batch, placement


class SentenceRows(ExampleBatches):
    """The rows that one dataset contributes to each batch. Its examples are spans of tokens."""

    def __init__(
        self,
        source: ExampleSource,
        corpus: EncodedCorpus,
        metadata: ModelMetadata,
        batch_size: int,
        local_rows: Ints,
    ) -> None:
        super().__init__(source, metadata, batch_size, local_rows)
        self._corpus = corpus
        self.row_count = len(local_rows)
        word_counts = self._example_spans.lengths[self._example_order]
        self.max_word_count = int(np.add.reduceat(word_counts, self._row_bounds[:-1]).max())
        feature_counts = np.bincount(corpus.words.feature_ids[corpus.word_indices].ravel())
        self._feature_mask_probabilities = (
            BASE_FEATURE_MASK_PROBABILITY + RARE_FEATURE_MASK_PROBABILITY / feature_counts.clip(1)
        )

    def get_words(self, step: int) -> tuple[EncodedWords, Ints, Ints, Ints]:
        """Return the W words of training step `step`, with some symbols and features masked.

        The other results are each word's row (W,) and target (W,), and the sentences' lengths.
        """
        spans, placement = self._locate_examples(self._select_rows(step))
        positions, _ = spans.get_all_indices()
        word_indices = self._corpus.word_indices[positions]
        symbol_ids, lengths, feature_ids = (array[word_indices] for array in self._corpus.words)

        key = rng.derive_key(self._seed, "unknown", step)
        is_character = np.arange(MAX_WORD_LENGTH) < lengths[:, None]
        unknown_mask = UnknownTokenMask(self._symbol_mask_probabilities, key)
        # Id 0 means unknown, for symbols and for features.
        symbol_ids[is_character] *= ~unknown_mask(
            Spans(positions, lengths), lengths, symbol_ids[is_character]
        )
        counters = positions[:, None] * FEATURE_COUNT + np.arange(FEATURE_COUNT)
        samples = rng.draw_uniform(np.uint64(key ^ 1), counters.astype(np.uint64))
        feature_ids *= samples >= self._feature_mask_probabilities[feature_ids]

        words = EncodedWords(symbol_ids, lengths, feature_ids)
        rows = np.repeat(placement.rows, spans.lengths)
        return words, rows, self._corpus.target_ids[positions], spans.lengths


class WordBatches:
    """Batches with the rows of each of `parts`: the new examples, and then any for rehearsal."""

    def __init__(self, parts: Sequence[SentenceRows], sequence_length: int) -> None:
        self.epoch_length = parts[0].epoch_length
        self._parts = parts
        *self._first_rows, batch_size = np.cumsum([0, *(part.row_count for part in parts)]).tolist()
        self._shape = sequence_length, max(part.max_word_count for part in parts), batch_size

    def get_batch(self, step: int) -> WordBatch:
        word_parts, row_parts, target_parts, length_parts = zip(
            *(part.get_words(step) for part in self._parts), strict=True
        )
        words = EncodedWords._make(map(np.concatenate, zip(*word_parts, strict=True)))
        rows = np.concatenate(list(map(np.add, row_parts, self._first_rows)))
        batch, placement = build_word_batch(words, rows, self._shape)
        is_sentence_end = np.zeros(len(rows), np.int64)
        is_sentence_end[np.cumsum(np.concatenate(length_parts)) - 1] = 1
        return batch._replace(
            sentence_start_mask=placement.scatter_by_slot(np.roll(is_sentence_end, 1)) > 0,
            sentence_end_mask=placement.scatter_by_slot(is_sentence_end) > 0,
            targets=placement.scatter_by_slot(np.concatenate(target_parts), PADDING),
        )
