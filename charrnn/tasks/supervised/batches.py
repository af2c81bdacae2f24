"""Training batches of whole examples, for the supervised tasks."""

import math
from functools import lru_cache
from typing import Protocol

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Floats, Ints
from charrnn.data.corpus import Corpus
from charrnn.data.dataset import Dataset
from charrnn.data.packing import (
    PackedBatch,
    Placement,
    build_packed_batch,
    concatenate_batches,
    pack_rows,
)
from charrnn.data.spans import Spans
from charrnn.data.vocabulary import BigramVocabulary
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata

# The probability that a frequent symbol is masked in an example. A rare symbol's is higher.
BASE_MASK_PROBABILITY = 0.01
_ENCODING_BLOCK_SIZE = 1 << 20  # characters


class UnknownTokenMask:
    """Selects the characters that one training step replaces by the unknown symbol.

    This trains the model for characters outside its vocabulary. Within an example, either all
    occurrences of a symbol are masked or none.
    """

    def __init__(self, probabilities: Floats, key: int) -> None:
        """Take each symbol's mask probability (V,), and the step's random `key`."""
        self._probabilities = probabilities
        self._key = np.uint64(key)

    def __call__(self, examples: Spans, lengths: Ints, symbol_ids: Ints) -> Bools:
        """Return which of `symbol_ids` are masked. `examples[i]` has the next `lengths[i]` ids."""
        counters = np.repeat(examples.starts, lengths) * len(self._probabilities) + symbol_ids
        samples = rng.draw_uniform(self._key, counters.astype(np.uint64))
        return samples < self._probabilities[symbol_ids]


class ExampleSource(Protocol):
    """The members of `SupervisedTask` that `ExampleBatches` uses."""

    @property
    def normalized_dataset(self) -> Dataset: ...

    def list_examples(self, sequence_length: int) -> tuple[Spans, Ints]: ...

    def add_targets(
        self,
        batch: PackedBatch,
        placement: Placement,
        example_spans: Spans,
        unknown_mask: UnknownTokenMask,
    ) -> PackedBatch: ...


class ExampleBatches:
    """Packs a task's examples into rows once, and shuffles the rows in each epoch."""

    def __init__(
        self, source: ExampleSource, metadata: ModelMetadata, batch_size: int, local_rows: Ints
    ) -> None:
        """Prepare batches of `batch_size` rows, of which this rank builds `local_rows`."""
        self._source = source
        self._seed = metadata.training_config.seed
        self._sequence_length = metadata.training_config.seq_length
        self._batch_size = batch_size
        self._local_rows = local_rows

        self._example_spans, self._example_sizes = source.list_examples(self._sequence_length)
        if (required_length := self._example_sizes.max()) > self._sequence_length:
            raise SettingError(
                f"{format_option('seq_length')} must be at least {required_length} to hold the "
                f"longest example, got {self._sequence_length}"
            )
        self._example_order, self._row_bounds = pack_rows(
            self._example_sizes, self._sequence_length, rng.derive_key(self._seed, "rows")
        )
        self._packed_row_count = len(self._row_bounds) - 1
        self._slot_count = int(np.diff(self._row_bounds).max())
        self.epoch_length = math.ceil(self._packed_row_count * self._sequence_length / batch_size)

        corpus = source.normalized_dataset.corpus
        vocabulary = metadata.vocabulary
        self._alphabet_ids = vocabulary.encode(corpus.alphabet)
        self._symbol_mask_probabilities = np.zeros(len(vocabulary), np.float32)
        self._symbol_mask_probabilities[self._alphabet_ids] = (
            BASE_MASK_PROBABILITY + 0.5 / corpus.counts
        )
        self._symbol_mask_probabilities[vocabulary.end_id] = 0
        self._bigram_ids = _encode_bigrams(corpus, BigramVocabulary(metadata.bigrams))
        self._bigram_mask_probabilities = 2 / (2 + np.bincount(self._bigram_ids))
        self._get_row_order = lru_cache(2)(self._shuffle_rows)

    def get_batch(self, step: int) -> PackedBatch:
        """Return this rank's rows of the batch for training step `step`."""
        spans, placement = self._locate_examples(self._select_rows(step))
        key = rng.derive_key(self._seed, "unknown", step)
        unknown_mask = UnknownTokenMask(self._symbol_mask_probabilities, key)
        positions, _ = spans.get_all_indices()
        symbol_ids = self._alphabet_ids[self._source.normalized_dataset.corpus.codes[positions]]
        bigram_ids = self._bigram_ids[positions]

        # A bigram is masked if either of its symbols is, and otherwise more often the rarer it is.
        is_symbol_masked = unknown_mask(spans, spans.lengths, symbol_ids)
        is_previous_masked = np.roll(is_symbol_masked, 1)
        is_previous_masked[np.cumsum(spans.lengths) - spans.lengths] = False
        samples = rng.draw_uniform(np.uint64(key ^ 1), positions.astype(np.uint64))
        is_dropped = samples < self._bigram_mask_probabilities[bigram_ids]
        is_bigram_masked = is_symbol_masked | is_previous_masked | is_dropped
        # Id 0 means unknown in both vocabularies.
        batch = build_packed_batch(
            placement, spans.lengths, symbol_ids * ~is_symbol_masked, bigram_ids * ~is_bigram_masked
        )
        return self._source.add_targets(batch, placement, spans, unknown_mask)

    def _select_rows(self, step: int) -> Ints:
        """Return the indices of the packed rows that this rank reads at `step`."""
        stream_indices = step * self._batch_size + self._local_rows
        epochs, indices = np.divmod(stream_indices, self._packed_row_count)
        entries = zip(epochs.tolist(), indices.tolist(), strict=True)
        return np.array([self._get_row_order(epoch)[index] for epoch, index in entries], np.int64)

    def _locate_examples(self, packed_rows: Ints) -> tuple[Spans, Placement]:
        """Return the corpus spans and the batch positions of the examples in `packed_rows`."""
        starts = self._row_bounds[packed_rows]
        row_spans = Spans(starts, self._row_bounds[packed_rows + 1] - starts)
        order_indices, is_row_start = row_spans.get_all_indices()
        example_indices = self._example_order[order_indices]
        batch_rows = np.cumsum(is_row_start) - 1
        sizes = self._example_sizes[example_indices]
        offsets = np.cumsum(sizes) - sizes
        first_steps = offsets - offsets[is_row_start][batch_rows]
        slots = order_indices - order_indices[is_row_start][batch_rows]
        shape = self._sequence_length, self._slot_count, len(packed_rows)
        placement = Placement(batch_rows, first_steps, slots, shape)
        return self._example_spans.select(example_indices), placement

    def _shuffle_rows(self, epoch: int) -> Ints:
        generator = np.random.default_rng(rng.derive_key(self._seed, "order", epoch))
        return generator.permutation(self._packed_row_count)


class MixedBatches:
    """Batches whose first rows hold new examples, and whose other rows hold rehearsal examples."""

    def __init__(self, new_batches: ExampleBatches, rehearsal_batches: ExampleBatches) -> None:
        self.epoch_length = new_batches.epoch_length
        self._parts = new_batches, rehearsal_batches

    def get_batch(self, step: int) -> PackedBatch:
        return concatenate_batches([part.get_batch(step) for part in self._parts])


def _encode_bigrams(corpus: Corpus, bigram_vocabulary: BigramVocabulary) -> Ints:
    """Return the id of the bigram that ends at each position of `corpus`."""
    blocks = []
    for start in range(0, len(corpus), _ENCODING_BLOCK_SIZE):
        stop = min(start + _ENCODING_BLOCK_SIZE, len(corpus))
        code_points = corpus.get_code_points(np.arange(start - 1, stop))
        blocks.append(bigram_vocabulary.encode(code_points)[1:].astype(np.int32))
    return np.concatenate(blocks)
