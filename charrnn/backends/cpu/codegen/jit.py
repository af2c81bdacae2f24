"""Kernels: compiled by Numba on first use, cached on disk as object code, and called by ctypes.

Numba's cache requires importing Numba, which costs 0.4 s and 70 MB and would dominate a short
command. Only `compiler.py` imports it, and only on a cache miss.

A kernel receives its arguments as a block of 8-byte words. An int or a float is one word, an array
is the address of its Python object, and tuples are flattened.
"""

import ctypes
import gc
import struct
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
from llvmlite import binding

from charrnn import forking
from charrnn.backends.base import compile_times
from charrnn.backends.cpu.codegen import array_layout, gil_handoff, host, kernel_cache
from charrnn.errors import CharRNNError

_SCALAR_TYPE_CODES = {int: "q", float: "d"}
_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p, ctypes.c_void_p)
_engines: list[Any] = []  # the execution engines own the loaded code, so they are never freed


class CallLog(NamedTuple):
    """The kernel calls that `replay.py` has recorded."""

    calls: list[tuple[int, bytes]]  # (kernel address, argument words)
    arguments: list[Any]  # references that keep the words' addresses valid


class _Recorder(threading.local):
    log: CallLog | None = None  # set only during a recording


recorder = _Recorder()


class Specialization(NamedTuple):
    """A kernel's loaded machine code for one signature."""

    address: int
    entry: Callable[..., float]
    word_layout: struct.Struct


class Kernel:
    """A compiled function that runs without the GIL, checks no bounds and cannot raise.

    It takes arrays, ints, floats and tuples of them, and returns a float or None. Arrays may have
    any strides, but an axis that is accessed as vectors must be contiguous.

    If `function` is a closure, `variant` must list the names and traced functions that it depends
    on. They become part of the cache key.
    """

    def __init__(self, function: Callable[..., Any], *variant: Any) -> None:
        self._function = function
        self._variant = variant
        self._specializations: dict[Any, Specialization] = {}

    def __call__(self, *arguments: Any) -> float:
        specialization, words = self.bind_arguments(arguments)
        if recorder.log:
            recorder.log.calls.append((specialization.address, words))
        return specialization.entry(words, gil_handoff.FLAG_ADDRESS)

    def get_address(self, *example_arguments: Any) -> int:
        """Return the entry point for the types of `example_arguments`. See `linking.py`."""
        return self.bind_arguments(example_arguments)[0].address

    def bind_arguments(self, arguments: tuple[Any, ...]) -> tuple[Specialization, bytes]:
        """Return the specialization for the types of `arguments`, and their packed words."""
        words: list[Any] = []
        signature = _flatten_arguments(arguments, words)
        if (specialization := self._specializations.get(signature)) is None:
            with forking.fork_lock:
                if signature not in self._specializations:
                    address = _load_kernel(self._function, self._variant, signature)
                    word_layout = struct.Struct(_make_struct_format(signature))
                    self._specializations[signature] = Specialization(
                        address, _ENTRY_TYPE(address), word_layout
                    )
            specialization = self._specializations[signature]
        if recorder.log:
            recorder.log.arguments.append(arguments)
        return specialization, specialization.word_layout.pack(*words)


def kernel[F: Callable[..., Any]](function: F, *variant: Any) -> F:
    """Return `Kernel(function, *variant)`, typed as `function` so that its calls are checked."""
    return cast(F, Kernel(function, *variant))


def _flatten_arguments(arguments: tuple[Any, ...], words: list[Any]) -> tuple[Any, ...]:
    """Append `arguments` to `words`, and return their signature.

    A signature is the tuple's class followed by each member's type code: "q" or "d" for a scalar,
    the dtype character and the rank for an array ("f2"), or a nested signature.
    """
    signature: list[Any] = [type(arguments)]
    for value in arguments:
        if type(value) is np.ndarray:
            words.append(id(value))
            signature.append(value.dtype.char + str(value.ndim))
        elif isinstance(value, tuple):
            signature.append(_flatten_arguments(value, words))
        else:
            words.append(value)
            signature.append(_SCALAR_TYPE_CODES[type(value)])
    return tuple(signature)


def _make_struct_format(type_code: Any) -> str:
    if isinstance(type_code, tuple):
        return "".join(map(_make_struct_format, type_code[1:]))
    return type_code if len(type_code) == 1 else "Q"


def _load_kernel(function: Callable[..., Any], variant: tuple[Any, ...], signature: Any) -> int:
    """Return the kernel's entry point, compiling it on a cache miss."""
    if not _engines:
        array_layout.require_known_layout()
    name = kernel_cache.compute_key(function, *variant, str(signature))
    object_code = kernel_cache.read_kernel(name)
    if object_code is None:
        kernel_cache.log_once("compiling kernels for this processor; later runs use the cache")
        start_time = time.monotonic()
        object_code = _compile_kernel(function, signature, name)
        compile_times.append(time.monotonic() - start_time)
        kernel_cache.write_kernel(name, object_code)
    return _link_object(object_code, name)


def _link_object(object_code: bytes, name: str) -> int:
    """Load `object_code` into this process, and return the address of its symbol `name`."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), host.create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    _engines.append((engine, object_code))
    return engine.get_function_address(name)


def _compile_kernel(function: Callable[..., Any], signature: Any, name: str) -> bytes:
    was_gc_enabled = gc.isenabled()
    gc.disable()  # the compiler allocates millions of objects, and collection adds 25% to its time
    try:
        from charrnn.backends.cpu.codegen.compiler import compile_object

        _check_calling_convention(compile_object)
        return compile_object(function, signature, name)
    except MemoryError:
        raise
    except Exception as error:  # the compiler uses Numba's internals, which any release may change
        raise CharRNNError(
            f"the installed Numba cannot compile the kernel {function.__name__} "
            f"({type(error).__name__}: {error!s:.400}); upgrade charrnn, or install an older Numba"
        ) from error
    finally:
        if was_gc_enabled:
            gc.enable()


@cache
def _check_calling_convention(compile_object: Callable[..., bytes]) -> None:
    """Run a probe kernel with an argument of every type, before any kernel is cached."""
    matrix = np.arange(35, dtype=np.float32).reshape(5, 7)[1:, ::3]
    arguments = matrix, (3, 0.25, (np.array([7, 2**40]),))
    words: list[Any] = []
    signature = _flatten_arguments(arguments, words)
    object_code = compile_object(_compute_probe_checksum, signature, "probe")
    entry = _ENTRY_TYPE(_link_object(object_code, "probe"))
    actual = entry(struct.pack(_make_struct_format(signature), *words), None)
    expected = _compute_probe_checksum(*arguments)
    if actual != expected:
        raise TypeError(
            f"unsupported calling convention: a probe returned {actual}, expected {expected}"
        )


def _compute_probe_checksum(matrix: Any, nested: Any) -> float:
    row, fraction, (integers,) = nested
    shape_checksum = 1000 * matrix.shape[0] + 100 * matrix.shape[1]
    return float(shape_checksum + np.float64(matrix[row, 2]) + integers[1]) + fraction
