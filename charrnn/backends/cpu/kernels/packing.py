"""Packs a GEMM's right operand into panels, in a number format."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from charrnn.arrays import Floats
from charrnn.backends.base import FLOPS_PER_ELEMENT_ACCESS
from charrnn.backends.buffers import Buffers
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.kernels import quantization
from charrnn.backends.cpu.kernels.formats import NumberFormat
from charrnn.backends.cpu.kernels.gemm_tile import PANEL_WIDTH
from charrnn.backends.cpu.runtime.work_stealing import Chunk, get_chunk_bounds, parallel_kernel


class PackedMatrix(NamedTuple):
    """A (K, N) matrix as panels of PANEL_WIDTH columns, which the micro-kernel reads sequentially.

    The last panel is padded, and the results for its padding are never stored.
    """

    panels: Floats  # (ceil(N / PANEL_WIDTH), words, PANEL_WIDTH)
    number_format: NumberFormat


def pack_matrix(
    matrix: Floats, number_format: NumberFormat, buffers: Buffers, buffer_name: str
) -> PackedMatrix:
    """Pack `matrix` (K, N), which may be a transposed view, into the buffer `buffer_name`."""
    depth, width = matrix.shape
    panel_count = -(-width // PANEL_WIDTH)
    panels = buffers.get_array(
        buffer_name, panel_count, number_format.count_words(depth), PANEL_WIDTH
    )
    packing_kernel = _build_kernel(number_format, matrix.strides[1] != matrix.itemsize)
    packing_kernel(2 * FLOPS_PER_ELEMENT_ACCESS * matrix.size, panels, matrix.T)
    return PackedMatrix(panels, number_format)


@cache
def _build_kernel(number_format: NumberFormat, is_transposed: bool) -> Callable[..., None]:
    if is_transposed:
        emitter = partial(quantization.quantize_and_transpose, number_format)
    else:
        emitter = partial(quantization.quantize_columns, number_format, 0)
    quantize = register_emitter()(emitter)

    def pack_panels(chunk: Chunk, panels: Floats, columns: Floats) -> None:
        start, stop = get_chunk_bounds(chunk, len(panels))
        quantize(panels[start:stop], columns[start * PANEL_WIDTH :])

    return parallel_kernel(pack_panels, number_format.name, is_transposed)
