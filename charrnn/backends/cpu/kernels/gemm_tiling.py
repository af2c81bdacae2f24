"""The GEMM macro-kernel: the cache-blocked loops around the micro-kernel."""

from functools import cache, partial

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.cpu.codegen.jit import Kernel
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.kernels.formats import NumberFormat
from charrnn.backends.cpu.kernels.gemm_tile import (
    PANELS_PER_TILE,
    TILE_ROWS,
    UNROLL_FACTOR,
    emit_micro_kernel,
)
from charrnn.backends.cpu.runtime.work_stealing import SINGLE_CHUNK, Chunk, get_chunk_bounds

# DEPTH_BLOCK words of one panel, and of ROW_BLOCK rows of the left operand, fit in the L2 cache.
DEPTH_BLOCK = 256
TILES_PER_BLOCK = 16
ROW_BLOCK = TILES_PER_BLOCK * TILE_ROWS


@cache
def load_macro_kernel(number_format: NumberFormat) -> int:
    """Return the address of the macro-kernel for operands in `number_format`."""
    run_micro_kernel = register_emitter()(partial(emit_micro_kernel, number_format))
    metadata_words = number_format.metadata_words

    def run_macro_kernel(
        chunk: Chunk, out: Floats, addend: Floats, left: Floats, panels: Floats, iteration: int
    ) -> None:
        """Compute one chunk of `out = addend + left @ panels`, with the micro-kernel's shapes.

        If `iteration` is odd, the panels are visited in reverse, so that a repeated GEMM starts
        with the weights that are still cached. The result is the same.
        """
        word_count = left.shape[1] - metadata_words
        # Balance the tile heights, since short tiles are slower: 16 rows become 6 + 5 + 5.
        tile_count = (len(left) + TILE_ROWS - 1) // TILE_ROWS
        min_height, taller_tile_count = divmod(len(left), max(tile_count, 1))
        block_count = (tile_count + TILES_PER_BLOCK - 1) // TILES_PER_BLOCK
        group_size = PANELS_PER_TILE[min_height]
        group_count = (len(panels) + group_size - 1) // group_size
        # The chunks partition the (row block, panel group) pairs.
        start_pair, stop_pair = get_chunk_bounds(chunk, block_count * group_count)
        for block in range(start_pair // group_count, (stop_pair + group_count - 1) // group_count):
            start_tile, stop_tile = get_chunk_bounds((block, block_count), tile_count)
            block_tiles = stop_tile - start_tile
            first_panel = max(start_pair - block * group_count, 0) * group_size
            last_panel = (min(stop_pair - block * group_count, group_count) - 1) * group_size
            first_panel, last_panel, step = (
                (last_panel, first_panel, -group_size)
                if iteration & 1
                else (first_panel, last_panel, group_size)
            )
            # Together, the block's tiles prefetch one depth block of a panel.
            prefetch_stride = UNROLL_FACTOR * panels.strides[1] // block_tiles
            # With fewer rows, more of K stays cached, so more is summed before the next panel.
            words_per_pass = TILES_PER_BLOCK // block_tiles * DEPTH_BLOCK
            for start_word in range(0, word_count, words_per_pass):
                stop_word = min(start_word + words_per_pass, word_count)
                for panel in range(first_panel, last_panel + step, step):
                    for word in range(start_word, stop_word, DEPTH_BLOCK):
                        depth = min(DEPTH_BLOCK, stop_word - word)
                        partial_sums = out if word else addend
                        if word + depth < stop_word:
                            next_panel, next_word = panel, word + depth
                        elif panel != last_panel:
                            next_panel, next_word = panel + step, start_word
                        else:
                            next_panel, next_word = first_panel, stop_word % word_count
                        for n in range(start_tile, stop_tile):
                            row = n * min_height + min(n, taller_tile_count)
                            height = min_height + (n < taller_tile_count)
                            tile = row, height, panel, word, depth
                            prefetch_word = next_word + (n - start_tile) * depth // block_tiles
                            prefetch_target = next_panel, prefetch_word, prefetch_stride
                            run_micro_kernel(out, partial_sums, left, panels, tile, prefetch_target)

    matrix = np.empty((0, 0), np.float32)
    macro_kernel = Kernel(run_macro_kernel, number_format.name)
    return macro_kernel.get_address(SINGLE_CHUNK, matrix, matrix, matrix, matrix[None], 0)
