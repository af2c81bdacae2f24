"""From a traced function and its arguments to CUDA source, and to the bytes of its parameter."""

import struct
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from charrnn.backends.cuda import tracing
from charrnn.errors import CharRNNError, format_option

_ELEMENT_TYPES = {
    "float32": "float",
    "int64": "long long",
    "uint64": "unsigned long long",
    "uint32": "unsigned",
    "bool": "bool",
    "uint8": "unsigned char",
}
_GRID_BARRIER = """
#ifndef SYNC_GRID
#include <cooperative_groups.h>
#define SYNC_GRID cooperative_groups::this_grid().sync
extern __shared__ float shared_memory[];
#endif
"""
MAX_ARRAY_SIZE = 2**31 - 2**24  # indices have 32 bits, and a loop steps past the end


class Source(NamedTuple):
    """A generated kernel."""

    name: str
    text: str
    written: frozenset[int]  # the indices of the leaves that it stores to
    is_cooperative: bool  # its blocks wait for each other, so all must be resident at once


class _Leaf(NamedTuple):
    cpp_type: str


def flatten(argument: Any, leaves: list[Any]) -> Any:
    """Append the arrays, ints and floats in `argument` to `leaves`, and return its structure.

    Any other object, such as a cell or a rule, is a compile-time constant and stays in the result.
    """
    if isinstance(argument, tuple):
        return type(argument), *(flatten(member, leaves) for member in argument)
    if type(argument) in (int, float):
        leaves.append(argument)
        return _Leaf(type(argument).__name__)
    if hasattr(argument, "dtype"):
        leaves.append(argument)
        return _Leaf(f"Array<{_ELEMENT_TYPES[argument.dtype.name]}>")
    return argument


@cache
def generate_source(function: Callable[..., None], structure: Any) -> Source:
    """Trace `function` on arguments with this `structure`, which `flatten` returned."""
    fields: list[str] = []

    def make_traced(part: Any, indices: Iterator[int]) -> Any:
        if isinstance(part, _Leaf):
            fields.append(f"{part.cpp_type} a{(index := next(indices))};")
            is_array = part.cpp_type.startswith("Array")
            return (tracing.Array if is_array else tracing.Value)(f"arguments.a{index}")
        if not isinstance(part, tuple):
            return part
        members = [make_traced(member, indices) for member in part[1:]]
        return getattr(part[0], "_make", tuple)(members)

    tracing.start_trace()
    function(*make_traced(structure, count()))
    name = function.__name__.strip("_") + "_kernel"
    body = "\n".join(tracing.trace.lines)
    is_cooperative = "SYNC_GRID" in body
    header = _GRID_BARRIER if is_cooperative else ""
    text = (
        f"{header}{tracing.PRELUDE}struct Arguments {{ {' '.join(fields)} }};\n"
        f'extern "C" __global__ void __launch_bounds__({tracing.BLOCK}) '
        f"{name}(const Arguments arguments) {{\n{body}\n}}\n"
    )
    written = (n for n in range(len(fields)) if f"arguments.a{n}" in tracing.trace.written)
    return Source(name, text, frozenset(written), is_cooperative)


def pack_arguments(leaves: list[Any]) -> np.ndarray:
    """Return the struct `Arguments`, as the array of one item that CuPy passes by value."""
    layout = "@"
    words: list[Any] = []
    for leaf in leaves:
        if type(leaf) in (int, float):
            layout += type(leaf).__name__[0]
            words.append(leaf)
            continue
        shape = (*leaf.shape, 1)[:2]
        strides = (*(stride // leaf.itemsize for stride in leaf.strides), 0)[:2]
        if shape[0] * strides[0] > MAX_ARRAY_SIZE:
            raise CharRNNError(
                f"an array of shape {leaf.shape} is too large for the GPU's 32-bit indices; "
                f"lower {format_option('batch_size')} or {format_option('hidden')}"
            )
        layout += "P4i"
        words += [leaf.data.ptr, *shape, *strides]
    data = bytearray(struct.pack(layout + "0P", *words))
    return np.frombuffer(data, f"V{len(data)}")
