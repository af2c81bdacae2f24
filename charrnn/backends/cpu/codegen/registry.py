"""Decorators that make functions callable from kernels, without importing Numba.

The functions are queued here, and `compiler.py` installs them before it compiles a kernel.
"""

from collections.abc import Callable
from typing import Any

from charrnn import rng

pending_helpers: list[Callable[..., Any]] = [rng.draw_bits, rng.draw_uniform]
pending_emitters: list[tuple[Callable[..., Any], str]] = []  # (emitter, return type)


def register_helper[F: Callable[..., Any]](function: F) -> F:
    """Register `function` as ordinary Numba code that is inlined into the kernels that call it."""
    pending_helpers.append(function)
    return function


def register_emitter(
    return_type: str = "void",
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator for a function that emits IR from `Value`s and `Array`s.

    `return_type` is the name of a Numba type. See `vectors.py`.
    """

    def register(emitter: Callable[..., Any]) -> Callable[..., Any]:
        pending_emitters.append((emitter, return_type))
        return emitter

    return register
