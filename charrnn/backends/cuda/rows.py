"""Kernels that map or reduce a matrix's elements and rows."""

from typing import Any

from charrnn import rng
from charrnn.backends.base import ElementwiseFunction
from charrnn.backends.cuda.tracing import (
    LANE,
    Array,
    Value,
    Variable,
    compute,
    grid_stride_range,
    lane_stride_range,
    reduce_lanes,
    select,
    trace_range,
    warp_stride_range,
    when,
)

# Atomic additions happen in any order, and floats would then differ from run to run. Integers do
# not, so scattered sums are kept in 64 bits, in fixed point: to 1e-12, and up to 8 million.
FIXED_POINT_SCALE = 2.0**40


def gather_rows(out: Array, rows: Array, indices: Array) -> None:
    """Compute out = rows[indices], or out = rows if `indices` is empty."""
    for index in grid_stride_range(out.rows * out.columns):
        n, j = divmod(index, out.columns)
        out[n, j] = rows[indices.get(indices.rows > 0, n, n), j]


def broadcast_row(out: Array, row: Array) -> None:
    for index in grid_stride_range(out.rows * out.columns):
        n, j = divmod(index, out.columns)
        out[n, j] = row[j]


def add_exactly(sums: Array, index: Any, value: Value) -> None:
    """Atomically add the float `value` to the fixed-point `sums[index]`."""
    scaled = compute("llrintf({})", value * FIXED_POINT_SCALE)
    sums.add_atomically(index, scaled.cast("unsigned long long"))


def scatter_add(sums: Array, rows: Array, indices: Array, part_size: Value) -> None:
    """Add the kth `part_size` rows to the fixed-point sums[indices[k]].

    If `indices` is empty, all rows are added to row 0.
    """
    for index in grid_stride_range((rows.rows + part_size - 1) // part_size * rows.columns):
        part, j = divmod(index, rows.columns)
        total = Variable(0.0)
        for n in trace_range(part * part_size, (part + 1) * part_size):
            total.add(rows.get(n < rows.rows, (n, j), 0.0))
        add_exactly(sums, (indices.get(indices.rows > 0, part, 0), j), total)


def take_sums(out: Array, sums: Array, accumulate: Value) -> None:
    """Convert the fixed-point `sums` into `out`, and zero them for their next use."""
    for index in grid_stride_range(out.rows * out.columns):
        position = divmod(index, out.columns)
        total = sums[position].cast("long long").cast("float") * (1 / FIXED_POINT_SCALE)
        out[position] = out.get(accumulate, position, 0.0) + total
        sums[position] = 0


def sum_columns(out: Array, rows: Array, width: Value, is_squared: Value) -> None:
    """Set out[n, k] to the sum of the kth `width` elements of row n, or of their squares."""
    for index in warp_stride_range(rows.rows * out.columns):
        n, k = divmod(index, out.columns)
        lane_sum = Variable(0.0)
        for j in lane_stride_range(width):
            x = rows.get(k * width + j < rows.columns, (n, k * width + j), 0.0)
            lane_sum.add(select(is_squared, x * x, x))
        total = reduce_lanes(lane_sum)
        with when(LANE.equals(0)):
            out[n, k] = total


def apply_elementwise(
    function: ElementwiseFunction, arrays: tuple[Array, ...], constants: Array, columns: range
) -> None:
    """Apply `function` to the flat `arrays`. `columns` ranges over those of `constants`."""
    width = arrays[0].rows // constants.rows
    for n in grid_stride_range(arrays[0].rows):
        row = n // width
        results = function(*(array[n] for array in arrays), *(constants[row, j] for j in columns))
        for array, result in zip(arrays, results, strict=False):
            array[n] = result


def apply_dropout(
    values: Array, threshold: Value, scale: Value, key: Array, first_row: Value, batch_size: Value
) -> None:
    """Zero the `values` whose 24 random bits are below `threshold`, and `scale` the others."""
    for index in grid_stride_range(values.rows * values.columns):
        n, j = divmod(index, values.columns)
        t, b = divmod(n, batch_size)
        row_key = rng.draw_bits(key[0], (t.cast("unsigned long long") << 32) + first_row + b)
        bits = rng.draw_unit_bits(row_key.cast("unsigned"), j.cast("unsigned"))
        values[n, j] = select(bits.cast("int") >= threshold, values[n, j] * scale, 0.0)
