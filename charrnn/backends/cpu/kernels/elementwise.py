"""Compiles a scalar function to one fused, vectorized pass over whole arrays."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from charrnn.arrays import FLOATS_PER_CACHE_LINE, Floats
from charrnn.backends.base import FLOPS_PER_ELEMENT_ACCESS, ElementwiseFunction
from charrnn.backends.cpu.codegen.flow import emit_vector_loop
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import Array, Value
from charrnn.backends.cpu.runtime.work_stealing import Chunk, get_chunk_bounds, parallel_kernel

_NO_CONSTANTS = np.empty((1, 0), np.float32)


def apply_elementwise(
    function: ElementwiseFunction, arrays: Sequence[Floats], constants: Floats | None = None
) -> None:
    """Call `function(*elements, *constants)` at each index, and store its results in `arrays`.

    `arrays` are contiguous and of equal size, and the results overwrite the leading ones.
    `constants` is (count,), or (rows, count) to give each row of a matrix its own values.
    """
    flat_arrays = tuple(array.reshape(-1) for array in arrays)
    constants = _NO_CONSTANTS if constants is None else np.atleast_2d(constants)
    if flat_arrays[0].size:
        flops = FLOPS_PER_ELEMENT_ACCESS * len(flat_arrays) * flat_arrays[0].size
        _build_kernel(function, constants.shape[1])(flops, flat_arrays, constants)


@cache
def _build_kernel(function: ElementwiseFunction, constant_count: int) -> Callable[..., None]:
    @register_emitter()
    def map_range(arrays: list[Array], constants: Array, start: Value, stop: Value) -> None:
        vectors = [constants.load_scalar(n).broadcast() for n in range(constant_count)]
        for j, mask in emit_vector_loop(stop - start):
            results = function(*(array.load(start + j, mask=mask) for array in arrays), *vectors)
            for array, result in zip(arrays, results, strict=False):
                array.store(result, start + j, mask=mask)

    def map_chunk(chunk: Chunk, arrays: tuple[Floats, ...], constants: Floats) -> None:
        size = len(arrays[0])
        width = size // len(constants)
        # Chunks consist of whole cache lines, to prevent false sharing.
        start_line, stop_line = get_chunk_bounds(chunk, -(-size // FLOATS_PER_CACHE_LINE))
        start = start_line * FLOATS_PER_CACHE_LINE
        stop = min(stop_line * FLOATS_PER_CACHE_LINE, size)
        for row in range(start // width, -(-stop // width)):
            map_range(arrays, constants[row], max(start, row * width), min(stop, (row + 1) * width))

    return parallel_kernel(map_chunk, function, constant_count)
