"""Offsets of the fields that kernels read from NumPy's array object (`PyArrayObject`)."""

import ctypes
import sys

import numpy as np

from charrnn.errors import CharRNNError

# In 8-byte words. The fields follow Python's object header, which free-threaded builds enlarge.
DATA, RANK, SHAPE, STRIDES = (object.__basicsize__ // 8 + field for field in range(4))


def require_known_layout() -> None:
    """Raise an error if the offsets are wrong, since a kernel would then read invalid memory."""
    if not (sys.maxsize > 2**32 and sys.byteorder == "little" and _are_offsets_valid()):
        raise CharRNNError(
            f"NumPy {np.__version__} on this Python has an unsupported array memory layout; "
            "use a 64-bit CPython, and upgrade charrnn or install an older NumPy"
        )


def _are_offsets_valid() -> bool:
    array = np.empty((5, 7, 9), np.float32)[1:, ::2]
    fields = (ctypes.c_int64 * (STRIDES + 1)).from_address(id(array))
    # Validate the adjacent fields before dereferencing the shape and stride pointers.
    if fields[DATA] != array.ctypes.data or fields[RANK] & 0xFFFFFFFF != array.ndim:
        return False
    shape = (ctypes.c_int64 * 3).from_address(fields[SHAPE])
    strides = (ctypes.c_int64 * 3).from_address(fields[STRIDES])
    return (tuple(shape), tuple(strides)) == (array.shape, array.strides)
