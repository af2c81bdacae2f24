"""Working memory that is allocated once and reused at every step."""

import math
from collections.abc import Callable

from charrnn.arrays import FLOATS_PER_CACHE_LINE, Floats, allocate_aligned_zeros


class Buffers:
    """Named arrays. Requesting a name again returns the same memory, without clearing it.

    `allocate_zeros(size)` is called when a name is new or needs more elements than before.
    """

    def __init__(self, allocate_zeros: Callable[[int], Floats] = allocate_aligned_zeros) -> None:
        self._allocate_zeros = allocate_zeros
        self._allocations: dict[str, Floats] = {}
        self._views: dict[str, Floats] = {}

    def get_array(self, name: str, *shape: int) -> Floats:
        """Return the buffer `name` as a contiguous array of `shape`."""
        view = self._views.get(name)
        if view is not None and view.shape == shape:
            return view
        size = math.prod(shape)
        if name not in self._allocations or len(self._allocations[name]) < size:
            self._allocations[name] = self._allocate_zeros(size)
        self._views[name] = self._allocations[name][:size].reshape(shape)
        return self._views[name]

    def get_matrix(self, name: str, row_count: int, column_count: int) -> Floats:
        """Return the buffer `name` as a matrix whose row stride is an odd number of cache lines.

        With a power-of-two stride, rows would map to the same cache sets and evict each other.
        """
        stride = (-(-column_count // FLOATS_PER_CACHE_LINE) | 1) * FLOATS_PER_CACHE_LINE
        return self.get_array(name, row_count, stride)[:, :column_count]
