"""Flushes denormals, which appear late in training and cost many x86 CPUs 100 cycles each."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from charrnn.backends.cpu.codegen import host
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import (
    BYTE_POINTER,
    INT32,
    INT64,
    Value,
    allocate_stack_slot,
    emit_call,
)

_FTZ_DAZ_BITS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero flags


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormals as zero on this thread, inside the block. Only x86 is affected."""
    previous_mode = _swap_float_mode(-1, _FTZ_DAZ_BITS)
    try:
        yield
    finally:
        _swap_float_mode(0, int(previous_mode))


@register_emitter("int64")
def _swap_control_register(keep_mask: Value, set_mask: Value) -> Value:
    if not host.IS_X86:
        return set_mask
    builder = keep_mask.builder
    slot = allocate_stack_slot(builder, INT32)
    address = builder.bitcast(slot, BYTE_POINTER)
    emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
    previous_mode = builder.zext(builder.load(slot), INT64)
    new_mode = builder.or_(builder.and_(previous_mode, keep_mask.llvm), set_mask.llvm)
    builder.store(builder.trunc(new_mode, INT32), slot)
    emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)
    return keep_mask.wrap(previous_mode)


@kernel
def _swap_float_mode(keep_mask: int, set_mask: int) -> float:
    """Set this thread's MXCSR to `previous & keep_mask | set_mask`, and return `previous`."""
    return float(_swap_control_register(keep_mask, set_mask))
