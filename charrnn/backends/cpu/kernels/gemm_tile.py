"""The GEMM micro-kernel, which accumulates one tile of the result in registers."""

from typing import NamedTuple

from charrnn.arrays import FLOATS_PER_CACHE_LINE
from charrnn.backends.cpu.codegen.flow import Variable, emit_edge_branches, emit_loop
from charrnn.backends.cpu.codegen.host import LANES, REGISTER_COUNT
from charrnn.backends.cpu.codegen.vectors import (
    FLOAT_VECTOR,
    INT64,
    INT_VECTOR,
    Array,
    Value,
    make_prefix_mask,
)
from charrnn.backends.cpu.kernels.formats import NumberFormat

# Accumulators fill three quarters of the registers: 6 rows by 2 vectors of 16, or 6 by 4 of 32.
TILE_ROWS = 6
PANEL_VECTORS = REGISTER_COUNT // 8
PANEL_WIDTH = PANEL_VECTORS * LANES  # columns
# A multiply-add has a latency of four cycles and a throughput of two per cycle, so it takes eight
# independent accumulators. A tile with few rows therefore spans PANELS_PER_TILE[rows] panels.
PANELS_PER_TILE = tuple(max(1, 8 // PANEL_VECTORS // max(rows, 1)) for rows in range(TILE_ROWS + 1))
# Words per iteration of the inner loop. Unrolling amortizes the loop counter and the prefetches.
UNROLL_FACTOR = 8 // PANEL_VECTORS

_MIN_TALL_TILE_ROWS = 5  # only tall tiles prefetch, and have variants narrower than a panel
_PREFETCH_ROW_DISTANCE = 2 * TILE_ROWS
_PANEL_ROW_BYTES = 4 * PANEL_WIDTH


class _RowResult(NamedTuple):
    vectors: list[Value]
    scale: Value | float  # of the left operand's row


def emit_micro_kernel(
    number_format: NumberFormat,
    out: Array,
    addend: Array,
    left: Array,
    panels: Array,
    tile: list[Value],
    prefetch_target: list[Value],
) -> None:
    """Emit one tile of `out = addend + left @ panels`, specialized for every tile shape.

    out: (M, N).
    addend: (M, N), which may be `out`, or (1, N) to broadcast.
    left: (M, words), in `number_format`.
    panels: (panel count, words, PANEL_WIDTH), as in `PackedMatrix`.
    tile: (row, row_count, panel, first_word, depth). The tile covers `row_count` rows from `row`
        and `PANELS_PER_TILE[row_count]` panels from `panel`, and sums `depth` words from
        `first_word`.
    prefetch_target: (panel, word, bytes per loop iteration), the part of `panels` to prefetch.
    """
    row, row_count, panel, _, _ = tile
    builder = row.builder
    # The last panel may be mostly padding, which a tall tile skips.
    remaining_columns = out.shape[1] - panel * PANEL_WIDTH
    vector_count = ((remaining_columns + LANES - 1) // LANES).clamp_max(PANEL_VECTORS)
    for height in range(1, TILE_ROWS + 1):
        is_tall = height >= _MIN_TALL_TILE_ROWS
        max_width = PANELS_PER_TILE[height] * PANEL_VECTORS
        for width in range(1, PANEL_VECTORS + 1) if is_tall else [max_width]:
            matches_shape = row_count.compare("==", height)
            if is_tall:
                matches_shape = builder.and_(matches_shape, vector_count.compare("==", width))
            with builder.if_then(matches_shape):
                for r in range(height):
                    out_row = out.view_from(row + r, panel * PANEL_WIDTH)
                    for lane in range(0, width * LANES, FLOATS_PER_CACHE_LINE):
                        out_row.prefetch(0, lane)
                results = _accumulate_tile(
                    number_format, left, panels, height, width, tile, prefetch_target
                )
                _store_tile(out, addend, row, panel * PANEL_WIDTH, results)


def _accumulate_tile(
    number_format: NumberFormat,
    left: Array,
    panels: Array,
    height: int,
    width: int,
    tile: list[Value],
    prefetch_target: list[Value],
) -> list[_RowResult]:
    """Emit the loop over K for a tile of `height` rows by `width` vectors.

    Each element is summed in order of K, so its value does not depend on the tile's shape.
    """
    row, _, panel, first_word, depth = tile
    left_rows = [left.view_from(row + r, first_word) for r in range(height)]
    # A tile that extends past the last panel repeats it, and those results are never stored.
    tile_panels = [
        panels.view_from((panel + p).clamp_max(panels.shape[0] - 1), first_word, 0)
        for p in range(PANELS_PER_TILE[height])
    ]
    # (panel, lane) of each vector in a row of the tile
    columns = [(v // PANEL_VECTORS, v % PANEL_VECTORS * LANES) for v in range(width)]
    scale_index = panels.shape[1] - number_format.metadata_words - first_word
    accumulator_type = INT_VECTOR if number_format.metadata_words else FLOAT_VECTOR
    initial_values = [row.wrap(accumulator_type(None))] * width
    if number_format.zero_point:  # only the first block along K includes the compensation
        compensations = (tile_panels[p].load(0, scale_index + 1, lane) for p, lane in columns)
        initial_values = [
            compensation.as_int32().where(first_word.compare("==", 0), 0)
            for compensation in compensations
        ]
    accumulators = [list(map(Variable, initial_values)) for _ in range(height)]
    left_offset = Variable(row.wrap(INT64(0)))  # in bytes, along K

    def accumulate_word(panel_views: list[Array], k: int) -> None:
        right_vectors = [panel_views[p].load(0, 0, k * PANEL_WIDTH + lane) for p, lane in columns]
        for left_row, row_accumulators in zip(left_rows, accumulators, strict=True):
            left_word = left_row.add_offset(left_offset.load()).load_scalar(0, 0).broadcast()
            for right, accumulator in zip(right_vectors, row_accumulators, strict=True):
                accumulator.store(number_format.multiply_add(left_word, right, accumulator.load()))
        left_offset.store((left_offset.load() + left.strides[1]).pin_to_register())

    # In a transposed left operand, each word is on a different cache line. An iteration prefetches
    # only one of its UNROLL_FACTOR words, so adjacent tiles use different offsets to cover all.
    upcoming_left = left.view_from(
        row + _PREFETCH_ROW_DISTANCE, first_word + (row // TILE_ROWS & UNROLL_FACTOR - 1)
    )
    prefetch_panel, prefetch_word, prefetch_stride = prefetch_target
    upcoming_panel = panels.view_from(prefetch_panel, prefetch_word, 0)
    iteration_count = depth // UNROLL_FACTOR
    for n in emit_loop(iteration_count):
        if height >= _MIN_TALL_TILE_ROWS:  # a shorter tile is already limited by memory bandwidth
            upcoming_left.add_offset(left_offset.load()).prefetch(n & 7, 0, level=2)
            upcoming_panel.add_offset(n * prefetch_stride).prefetch(0, 0, 0, level=2)
        views = [view.add_offset(n * (UNROLL_FACTOR * _PANEL_ROW_BYTES)) for view in tile_panels]
        for k in range(UNROLL_FACTOR):
            accumulate_word(views, k)
    for n in emit_loop(depth - iteration_count * UNROLL_FACTOR):
        views = [
            view.add_offset((iteration_count * UNROLL_FACTOR + n) * _PANEL_ROW_BYTES)
            for view in tile_panels
        ]
        accumulate_word(views, 0)

    if not number_format.metadata_words:
        return [
            _RowResult([accumulator.load() for accumulator in row_accumulators], 1.0)
            for row_accumulators in accumulators
        ]
    column_scales = [tile_panels[p].load(0, scale_index, lane) for p, lane in columns]
    results = []
    for left_row, row_accumulators in zip(left_rows, accumulators, strict=True):
        vectors = [
            accumulator.load().cast("sitofp", FLOAT_VECTOR) * scale
            for accumulator, scale in zip(row_accumulators, column_scales, strict=True)
        ]
        results.append(_RowResult(vectors, left_row.load_scalar(0, scale_index).broadcast()))
    return results


def _store_tile(
    out: Array, addend: Array, row: Value, column: Value, results: list[_RowResult]
) -> None:
    """Emit the epilogue: scale `results`, add `addend`, and store at (`row`, `column`) of `out`."""
    lanes = range(0, len(results[0].vectors) * LANES, LANES)
    remaining_columns = out.shape[1] - column
    for is_partial in emit_edge_branches(remaining_columns, lanes.stop):
        masks = [
            make_prefix_mask(remaining_columns - lane) if is_partial else None for lane in lanes
        ]
        for r, (vectors, scale) in enumerate(results):
            addend_row = addend.view_from((row + r).clamp_max(addend.shape[0] - 1), column)
            out_row = out.view_from(row + r, column)
            for lane, mask, vector in zip(lanes, masks, vectors, strict=True):
                result = vector * scale + addend_row.load(0, lane, mask=mask)
                out_row.store(result, 0, lane, mask=mask)
