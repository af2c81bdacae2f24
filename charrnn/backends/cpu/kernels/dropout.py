"""Dropout without a stored mask: the backward pass regenerates it from the same key."""

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, Keys
from charrnn.backends.base import FLOPS_PER_ELEMENT_ACCESS
from charrnn.backends.cpu.codegen.flow import emit_vector_loop
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import INT32, Array, Value, make_lane_indices
from charrnn.backends.cpu.runtime.work_stealing import Chunk, get_chunk_bounds, parallel_kernel


def apply_dropout(values: Floats, rate: float, key: Keys, first_row: int, batch_size: int) -> None:
    """Apply inverted dropout with probability `rate` to `values` (T * batch_size, H), in place.

    The mask depends on `key` (1,), the time step and the row's index in the whole batch, where
    these rows start at `first_row`.
    """
    flops = 2 * FLOPS_PER_ELEMENT_ACCESS * values.size
    _apply_dropout(flops, values, rate, key, first_row, batch_size)


@register_emitter()
def _mask_row(row: Array, row_key: Value, threshold: Value, scale: Value) -> None:
    for j, mask in emit_vector_loop(row.shape[0]):
        unit_indices = make_lane_indices(row.builder) + j.cast("trunc", INT32)
        is_kept = rng.draw_unit_bits(row_key, unit_indices).compare(">=", threshold)
        row.store((row.load(j, mask=mask) * scale).where(is_kept, 0.0), j, mask=mask)


@parallel_kernel
def _apply_dropout(
    chunk: Chunk, values: Floats, rate: float, key: Keys, first_row: int, batch_size: int
) -> None:
    threshold = np.int32(rate * 2**24)
    scale = np.float32(1 / (1 - rate))
    start, stop = get_chunk_bounds(chunk, len(values))
    for n in range(start, stop):
        t, b = divmod(n, batch_size)
        row_key = np.int32(rng.draw_bits(key[0], np.uint64((t << 32) + first_row + b)))
        _mask_row(values[n], row_key, threshold, scale)
