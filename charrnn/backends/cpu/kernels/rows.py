"""Row-wise operations: level-1 BLAS emitters, and the gather, scatter and reduction kernels."""

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import FLOPS_PER_ELEMENT_ACCESS
from charrnn.backends.cpu.codegen.flow import Variable, emit_vector_loop
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import Array, Value
from charrnn.backends.cpu.runtime.work_stealing import Chunk, get_chunk_bounds, parallel_kernel

_SUM_BLOCK = 256  # elements summed in float32, before the partial sums are added in float64


@register_emitter()
def copy_row(out: Array, row: Array) -> None:
    for j, mask in emit_vector_loop(out.shape[0]):
        out.store(row.load(j, mask=mask), j, mask=mask)


@register_emitter()
def clear_row(out: Array) -> None:
    for j, mask in emit_vector_loop(out.shape[0]):
        out.store(0.0, j, mask=mask)


@register_emitter()
def add_row(out: Array, row: Array) -> None:
    for j, mask in emit_vector_loop(out.shape[0]):
        out.store(out.load(j, mask=mask) + row.load(j, mask=mask), j, mask=mask)


@register_emitter()
def add_scaled_row(out: Array, row: Array, factor: Value) -> None:
    """Compute `out += factor * row` (axpy)."""
    for j, mask in emit_vector_loop(out.shape[0]):
        out.store(row.load(j, mask=mask) * factor + out.load(j, mask=mask), j, mask=mask)


@register_emitter("float32")
def _sum_squares(row: Array) -> Value:
    total = Variable.from_float(row.builder)
    for j, mask in emit_vector_loop(row.shape[0]):
        x = row.load(j, mask=mask)
        total.store(x * x + total.load())
    return total.load().reduce_lanes(Value.__add__)


def gather_rows(out: Floats, rows: Floats, indices: Ints | None = None) -> Floats:
    """Set `out` (N, D) to `rows[indices]` for `indices` (N,), or to `rows` if it is None."""
    indices = np.arange(len(out)) if indices is None else indices
    _gather_rows(2 * FLOPS_PER_ELEMENT_ACCESS * out.size, out, rows, indices)
    return out


@parallel_kernel
def _gather_rows(chunk: Chunk, out: Floats, rows: Floats, indices: Ints) -> None:
    start, stop = get_chunk_bounds(chunk, len(out))
    for n in range(start, stop):
        copy_row(out[n], rows[indices[n]])


def scatter_add_rows(out: Floats, rows: Floats, indices: Ints | None, accumulate: bool) -> None:
    """Compute `out[indices[n]] += rows[n]` for `out` (M, D), `rows` (N, D) and `indices` (N,).

    If `indices` is None, all rows are added to `out[0]`. Unless `accumulate`, `out` starts at 0.
    """
    indices = np.zeros(len(rows), np.int64) if indices is None else indices
    _scatter_add_rows(out, rows, indices, int(accumulate))


@kernel
def _scatter_add_rows(out: Floats, rows: Floats, indices: Ints, accumulate: int) -> None:
    for n in range(0 if accumulate else len(out)):
        clear_row(out[n])
    for n in range(len(rows)):
        add_row(out[indices[n]], rows[n])


def sum_row_squares(out: Floats, rows: Floats) -> Floats:
    """Set `out` (N,) to the squared L2 norm of each of `rows` (N, D)."""
    _sum_row_squares(FLOPS_PER_ELEMENT_ACCESS * rows.size, out, rows)
    return out


@parallel_kernel
def _sum_row_squares(chunk: Chunk, out: Floats, rows: Floats) -> None:
    start, stop = get_chunk_bounds(chunk, len(rows))
    for n in range(start, stop):
        total = 0.0
        for column in range(0, rows.shape[1], _SUM_BLOCK):
            total += _sum_squares(rows[n, column : column + _SUM_BLOCK])
        out[n] = total
