"""Rehearsal against catastrophic forgetting: some rows of each batch are base model samples.

The base model's training text is unavailable, so its samples substitute for it (pseudo-rehearsal;
Robins, 1995). They are generated on demand, and never reused.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count, repeat
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Ints
from charrnn.backends import open_backend
from charrnn.config.schema import InputConfig, SamplingConfig
from charrnn.data.dataset import Dataset
from charrnn.data.vocabulary import CodePoints, to_code_points
from charrnn.data.window import PADDING, Window, build_window
from charrnn.decoding.request import DEFAULT_LENGTH
from charrnn.decoding.sampler import Sampler
from charrnn.model.model import Model
from charrnn.tasks.base import get_row_label_ids
from charrnn.tasks.generate.batches import TextBatches, repeat_row_labels
from charrnn.tasks.generate.labelled import LabelledWindow

_SAMPLE_BLOCK_SIZE = 1 << 14  # characters sampled at once
# Rehearsed running text has no loss for this many characters after a state reset. So the model
# learns how to start from the new text alone, and an unprompted sample is in the new style.
_MASKED_PREFIX_LENGTH = 50


def generate_samples(model: Model, seed: int, device: str) -> Iterator[str]:
    """Yield samples of `model` indefinitely. A finished record includes its end mark."""
    return (text for text, _ in _generate_labelled_samples(model, seed, device))


def _generate_labelled_samples(model: Model, seed: int, device: str) -> Iterator[tuple[str, int]]:
    """Yield (sample, label id) indefinitely. The id is 0 if `model` has no labels."""
    max_length = 2 * model.metadata.longest_record or DEFAULT_LENGTH
    sample_count = int(np.clip(_SAMPLE_BLOCK_SIZE // max_length, 16, 256))
    with open_backend(device, 1) as backend:
        for batch_index in count():
            key = rng.derive_key(seed, "samples", batch_index)
            sampling_config = SamplingConfig(
                max_length, sample_count, seed=key, precision="float32"
            )
            sampler = Sampler(model, sampling_config, InputConfig(), backend)
            for samples in sampler.iter_samples():
                label_ids = sampler.labels if model.metadata.labels.names else repeat(0)
                for (text, _, is_finished), label_id in zip(samples, label_ids, strict=False):
                    yield (text + sampler.records.end_mark if is_finished else text), label_id


def concatenate_texts(texts: Iterator[str], length: int) -> tuple[CodePoints, Bools]:
    """Return the first `length` characters of the next `texts`, and a mask of the texts' starts."""
    concatenated = ""
    is_start = np.zeros(length, bool)
    while len(concatenated) < length:
        is_start[len(concatenated)] = True
        concatenated += next(texts)
    return to_code_points(concatenated[:length]), is_start


class RehearsalBatches(TextBatches):
    """`TextBatches` whose last rows are samples of `base_model`, generated on `device`.

    `base_model` has the initial weights of the fine-tuning run, and that run's metadata.
    """

    def __init__(self, dataset: Dataset, base_model: Model, rows: slice, device: str) -> None:
        metadata = base_model.metadata
        training_config = metadata.training_config
        super().__init__(dataset, metadata.vocabulary, training_config, rows)
        self._base_model = base_model
        self._device = device
        self._rehearsal_row_count = training_config.batch_size - self._text_row_count
        # The rehearsal rows that are in `rows`, counted from the first rehearsal row.
        shard_rows = np.arange(training_config.batch_size)[rows]
        self._rehearsal_rows = shard_rows[len(self._rows) :] - self._text_row_count
        batch_characters = self._rehearsal_row_count * self._seq_length
        self._batches_per_sample_block = max(1, _SAMPLE_BLOCK_SIZE // batch_characters)
        self._get_sample_block = lru_cache(1)(self._generate_sample_block)
        if (labels := metadata.labels).names:
            self._label_ids = repeat_row_labels(dataset, metadata)
            # Sample the labels at their frequencies before fine-tuning.
            new_counts = np.bincount(get_row_label_ids(dataset, metadata), None, len(labels.names))
            base_counts = tuple((labels.counts - new_counts).clip(0).tolist())
            base_metadata = replace(metadata, labels=replace(labels, counts=base_counts))
            self._base_model = replace(base_model, metadata=base_metadata)

    def _extend_window(self, window: Window, corpus_indices: Ints) -> Any:
        if not self._base_model.metadata.labels.names:
            return window
        return LabelledWindow(*window, self._label_ids[corpus_indices].astype(np.int64))

    def get_batch(self, step: int) -> Any:
        block_index, batch_index = divmod(step, self._batches_per_sample_block)
        columns = slice(batch_index * self._seq_length, (batch_index + 1) * self._seq_length)
        text_window = super().get_batch(step)
        # The zip drops the samples' labels if `text_window` has no such field.
        field_pairs = zip(text_window, self._get_sample_block(block_index), strict=False)
        return text_window._make(
            np.hstack([text_field, sample_field[columns]])
            for text_field, sample_field in field_pairs
        )

    def _generate_sample_block(self, block_index: int) -> LabelledWindow:
        """Return the rehearsal rows of consecutive batches as one long window."""
        key = rng.derive_key(self._seed, "rehearsal", block_index)
        sample_label_ids: list[int] = []

        def generate_texts() -> Iterator[str]:
            for text, label_id in _generate_labelled_samples(self._base_model, key, self._device):
                if text:
                    sample_label_ids.append(label_id)
                yield text

        texts = generate_texts()
        column_count = self._batches_per_sample_block * self._seq_length
        rows = [concatenate_texts(texts, column_count) for _ in range(self._rehearsal_row_count)]
        code_points, is_start = (np.stack(field, axis=1) for field in zip(*rows, strict=True))
        window = build_window(self._vocabulary.encode(code_points), 0, is_start, self._vocabulary)
        if not self._has_records:
            columns = np.arange(column_count)[:, None]
            offsets_in_sample = columns - np.maximum.accumulate(columns * is_start)
            window.targets[offsets_in_sample < _MASKED_PREFIX_LENGTH] = PADDING
        sample_indices = np.cumsum(is_start.T).reshape(is_start.T.shape).T - 1
        label_ids = np.array(sample_label_ids)[sample_indices]
        return LabelledWindow._make(
            array[:, self._rehearsal_rows] for array in (*window, label_ids)
        )
