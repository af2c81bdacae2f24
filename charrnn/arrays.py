"""Type aliases and helpers for the arrays that cross module boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Keys = NDArray[np.uint64]

FLOATS_PER_CACHE_LINE = 16  # float32 values in a 64-byte cache line


def allocate_aligned_zeros(size: int) -> Floats:
    """Allocate `size` zeros aligned to a cache line, so that no SIMD load straddles two lines."""
    buffer = np.zeros(size + FLOATS_PER_CACHE_LINE, np.float32)
    offset = -buffer.ctypes.data // 4 % FLOATS_PER_CACHE_LINE
    return buffer[offset : offset + size]


def to_host(array: Any) -> NDArray[Any]:
    """Return a host `array` unchanged, or copy a GPU's, which waits for its pending kernels."""
    return array if isinstance(array, np.ndarray) else array.get()
