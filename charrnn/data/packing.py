"""Sequence packing: batches of whole texts, for tasks that read a text from start to end.

Texts are concatenated into rows of equal length, so every batch has the same shape. `pack_rows`
assigns texts to rows, a `Placement` gives their positions, and `build_packed_batch` fills the
arrays.

A batch has T time steps and B rows. Each row has up to K texts, each in a numbered slot. An offset
is a flat index into a (T, B) array: `t * B + b`.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.data.spans import concatenate_ranges
from charrnn.data.window import PADDING


class PackedBatch(NamedTuple):
    """A batch of packed texts. Arrays are time-major, so a row of the batch is an array column."""

    inputs: Ints  # (T, B): symbol ids
    bigrams: Ints  # (T, B): id of each character's bigram with the previous character
    start_mask: Bools  # (T, B): True at a slot's first step
    end_mask: Bools  # (T, B): True at its text's last step
    slots: Ints  # (T, B): k * B + b, at the first step of slot k
    start_offsets: Ints  # (K, B): offset of each slot's first step
    last_offsets: Ints  # (K, B): offset of its text's last step
    lengths: Ints  # (K, B): 0 for an empty slot
    decoder_inputs: Ints  # (T, B): each step's previous target
    step_start_offsets: Ints  # (T, B): start offset of each decoder step's text
    step_lengths: Ints  # (T, B): length of that text
    targets: Ints  # (T, B) or (K, B)
    target_values: Floats  # (K, B, outputs): each slot's target, if that is a vector
    target_weights: Floats  # (K, B): 1 for such a slot, and 0 for an empty one

    @property
    def character_count(self) -> int:
        return int(self.lengths.sum())

    def shard(self, rows: slice) -> Self:
        """Return a batch of only `rows`."""
        shard = type(self)._make(array[:, rows] for array in self)
        row_count = shard.inputs.shape[1]
        return shard.remap_offsets(self.inputs.shape[1], row_count, np.arange(row_count))

    def remap_offsets(self, old_batch_size: int, new_batch_size: int, rows: Ints) -> Self:
        """Convert flat indices for `old_batch_size` to `rows` of a batch of `new_batch_size`."""

        def remap_array(offsets: Ints) -> Ints:
            return offsets // old_batch_size * new_batch_size + rows

        return self._replace(
            slots=remap_array(self.slots),
            start_offsets=remap_array(self.start_offsets),
            last_offsets=remap_array(self.last_offsets),
            step_start_offsets=remap_array(self.step_start_offsets),
        )


class Placement(NamedTuple):
    """The position of each of N texts in a batch."""

    rows: Ints  # (N,)
    steps: Ints  # (N,): the first time step
    slots: Ints  # (N,): the slot within the row
    shape: tuple[int, int, int]  # T, K and B

    @classmethod
    def create_unpacked(cls, sizes: Ints) -> "Placement":
        """Put each text in a separate row. `sizes` (N,) are their lengths in time steps."""
        zeros = np.zeros_like(sizes)
        return cls(np.arange(len(sizes)), zeros, zeros, (int(sizes.max()), 1, len(sizes)))

    def compute_offsets(self, lengths: Ints) -> Ints:
        """Return the offsets of the first `lengths` (N,) steps of the texts, concatenated."""
        return concatenate_ranges(self.steps, lengths) * self.shape[2] + np.repeat(
            self.rows, lengths
        )

    def scatter_by_step(self, offsets: Ints, values: Ints | int, fill: int = 0) -> Ints:
        """Return a (T, B) array with `values` at `offsets` and `fill` elsewhere."""
        return _scatter_values((self.shape[0], self.shape[2]), offsets, values, fill)

    def scatter_by_slot(self, values: Ints, fill: int = 0) -> Ints:
        """Return a (K, B) array with `values` (N,) in the texts' slots and `fill` elsewhere."""
        return _scatter_values(self.shape[1:], self.slots * self.shape[2] + self.rows, values, fill)


def _scatter_values(shape: tuple[int, ...], offsets: Ints, values: Ints | int, fill: int) -> Ints:
    array = np.full(shape, fill)
    array.ravel()[offsets] = values
    return array


def pack_rows(sizes: Ints, row_length: int, seed: int) -> tuple[Ints, Ints]:
    """Assign examples of `sizes` steps, none over `row_length`, to rows of `row_length` steps.

    A row takes examples in random order while they fit, and then the longest ones that still fit.
    Return `order` and `bounds`: row r has the examples `order[bounds[r]:bounds[r + 1]]`.
    """
    shuffled = np.random.default_rng(seed).permutation(len(sizes)).tolist()
    example_sizes = sizes.tolist()
    pending_by_size: dict[int, list[int]] = defaultdict(list)
    for example in reversed(shuffled):
        pending_by_size[example_sizes[example]].append(example)
    pending_sizes = sorted(pending_by_size)
    is_packed = bytearray(len(sizes))
    order: list[int] = []
    bounds = [0]
    free_steps = row_length

    def pack_example(size: int) -> int:
        """Append the next pending example of `size` steps to the row, and return `size`."""
        order.append(pending_by_size[size].pop())
        is_packed[order[-1]] = True
        if not pending_by_size[size]:
            pending_sizes.remove(size)
        return size

    for example in shuffled:
        while not is_packed[example]:
            if example_sizes[example] <= free_steps:
                free_steps -= pack_example(example_sizes[example])
            elif fitting_count := bisect.bisect_right(pending_sizes, free_steps):
                free_steps -= pack_example(pending_sizes[fitting_count - 1])
            else:
                bounds.append(len(order))
                free_steps = row_length
    return np.array(order), np.array([*bounds, len(order)])


def build_packed_batch(
    placement: Placement, lengths: Ints, ids: Ints, bigrams: Ints | int
) -> PackedBatch:
    """Return a batch, without targets, of texts of `lengths` (N,) at `placement`.

    `ids` and `bigrams` are the concatenated symbol ids and bigram ids of the texts.
    """
    batch_size = placement.shape[2]
    offsets = placement.compute_offsets(lengths)
    start_offsets = placement.steps * batch_size + placement.rows
    last_offsets = start_offsets + (lengths - 1) * batch_size
    empty = np.zeros((0, batch_size), np.int64)
    return PackedBatch(
        inputs=placement.scatter_by_step(offsets, ids),
        bigrams=placement.scatter_by_step(offsets, bigrams),
        start_mask=placement.scatter_by_step(start_offsets, 1) > 0,
        end_mask=placement.scatter_by_step(last_offsets, 1) > 0,
        slots=placement.scatter_by_step(
            start_offsets, placement.slots * batch_size + placement.rows
        ),
        start_offsets=placement.scatter_by_slot(start_offsets),
        last_offsets=placement.scatter_by_slot(last_offsets),
        lengths=placement.scatter_by_slot(lengths),
        decoder_inputs=empty,
        step_start_offsets=empty,
        step_lengths=empty,
        targets=empty,
        target_values=empty.astype(np.float32),
        target_weights=empty.astype(np.float32),
    )


def add_decoder_targets(
    batch: PackedBatch, placement: Placement, lengths: Ints, token_ids: Ints
) -> PackedBatch:
    """Return `batch` with decoder inputs and targets, from the concatenated `token_ids`.

    `lengths` (N,) are the targets' token counts. Each target ends in token 0, which is also the
    start token, so rolling `token_ids` by one gives the teacher-forced inputs.
    """
    offsets = placement.compute_offsets(lengths)
    slot_indices = (placement.slots, placement.rows)
    return batch._replace(
        decoder_inputs=placement.scatter_by_step(offsets, np.roll(token_ids, 1)),
        step_start_offsets=placement.scatter_by_step(
            offsets, np.repeat(batch.start_offsets[slot_indices], lengths)
        ),
        step_lengths=placement.scatter_by_step(
            offsets, np.repeat(batch.lengths[slot_indices], lengths)
        ),
        targets=placement.scatter_by_step(offsets, token_ids, PADDING),
    )


def concatenate_batches(batches: Sequence[PackedBatch]) -> PackedBatch:
    """Concatenate `batches` of equal T along B, padding those with fewer slots."""
    batch_sizes = [batch.inputs.shape[1] for batch in batches]
    padded_batches = []
    for batch, batch_size, stop in zip(batches, batch_sizes, np.cumsum(batch_sizes), strict=True):
        arrays = []
        for name, array in batch._asdict().items():
            padding_length = max(len(getattr(other, name)) for other in batches) - len(array)
            fill = PADDING if name == "targets" else 0
            padding = np.full((padding_length, *array.shape[1:]), fill, array.dtype)
            arrays.append(np.vstack([array, padding]))
        rows = np.arange(stop - batch_size, stop)
        padded = PackedBatch._make(arrays)
        padded_batches.append(padded.remap_offsets(max(batch_size, 1), sum(batch_sizes), rows))
    return PackedBatch._make(map(np.hstack, zip(*padded_batches, strict=True)))
