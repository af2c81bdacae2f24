"""Atomic operations on int64 arrays, and spin-wait primitives, for kernels."""

import ctypes
import sys

from llvmlite import ir

from charrnn.backends.cpu.codegen.flow import emit_pause
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import INT32, Array, Value

# Two system calls release the core: a yield leaves the thread runnable, and a sleep blocks it.
if sys.platform == "win32":
    _yield_function = ctypes.windll.kernel32.SwitchToThread
    _sleep_function = ctypes.windll.kernel32.Sleep
    _SLEEP_DURATION = 0  # milliseconds
else:
    _yield_function = ctypes.CDLL(None).sched_yield
    _sleep_function = ctypes.CDLL(None).usleep
    _SLEEP_DURATION = 20  # microseconds
YIELD_ADDRESS = ctypes.cast(_yield_function, ctypes.c_void_p).value or 0
SLEEP_ADDRESS = ctypes.cast(_sleep_function, ctypes.c_void_p).value or 0


@register_emitter("int64")
def load_acquire(words: Array, index: Value) -> Value:
    """Return `words[index]`. Writes that preceded its `store_release` are visible afterwards."""
    return index.wrap(index.builder.load_atomic(words.get_word_address(index.llvm), "acquire", 8))


@register_emitter()
def store_release(words: Array, index: Value, value: Value) -> None:
    index.builder.store_atomic(value.llvm, words.get_word_address(index.llvm), "release", 8)


@register_emitter()
def atomic_add(words: Array, index: Value, value: Value) -> None:
    index.builder.atomic_rmw("add", words.get_word_address(index.llvm), value.llvm, "acq_rel")


@register_emitter("int64")
def fetch_and(words: Array, index: Value, mask: Value) -> Value:
    """Compute `words[index] &= mask` atomically, and return the previous value."""
    address = words.get_word_address(index.llvm)
    return index.wrap(index.builder.atomic_rmw("and", address, mask.llvm, "acq_rel"))


@register_emitter()
def pause_cpu(spin_count: Value) -> None:
    """Execute a spin-wait hint. `spin_count` only supplies the IR builder."""
    emit_pause(spin_count.builder)


@register_emitter()
def yield_cpu(function_address: Value) -> None:
    """Call `function_address`, which is `YIELD_ADDRESS` or `SLEEP_ADDRESS`.

    The addresses differ between processes, so they cannot be constants in cached code.
    """
    function_type = ir.FunctionType(ir.VoidType(), [INT32]).as_pointer()
    function = function_address.cast("inttoptr", function_type)
    function.builder.call(function.llvm, [INT32(_SLEEP_DURATION)])
