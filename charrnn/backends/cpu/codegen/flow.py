"""Control flow and mutable variables for emitters. See `vectors.py`.

The loops are generators: a Python `for` statement over one emits its body inside an IR loop.
"""

from collections.abc import Iterator

from llvmlite import ir

from charrnn.backends.cpu.codegen.host import IS_ARM, IS_X86, LANES
from charrnn.backends.cpu.codegen.vectors import (
    INT32,
    INT64,
    Value,
    allocate_stack_slot,
    emit_call,
    make_prefix_mask,
)


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to registers."""

    def __init__(self, initial: Value) -> None:
        self.builder = initial.builder
        self.slot = allocate_stack_slot(initial.builder, initial.llvm.type)
        self.store(initial)

    @classmethod
    def from_float(
        cls, builder: ir.IRBuilder, initial: float = 0.0, lanes: int = LANES
    ) -> "Variable":
        """Return a float32 vector variable with `initial` in all of its `lanes`."""
        return cls(Value(builder, ir.VectorType(ir.FloatType(), lanes)([initial] * lanes)))

    def load(self) -> Value:
        return Value(self.builder, self.builder.load(self.slot))

    def store(self, value: Value) -> None:
        self.builder.store(value.llvm, self.slot)


def emit_loop(count: Value) -> Iterator[Value]:
    """Emit `for index in range(count)` around the caller's loop body, and yield the index."""
    builder = count.builder
    preheader = builder.block
    header, body, exit_block = map(builder.append_basic_block, ("header", "body", "exit"))
    builder.branch(header)
    builder.position_at_end(header)
    index = count.wrap(builder.phi(INT64))
    builder.cbranch(index.compare("<", count), body, exit_block)
    builder.position_at_end(body)
    yield index
    index.llvm.add_incoming(INT64(0), preheader)
    index.llvm.add_incoming((index + 1).llvm, builder.block)
    builder.branch(header)
    builder.position_at_end(exit_block)


def emit_vector_loop(count: Value, lanes: int = LANES) -> Iterator[tuple[Value, ir.Value]]:
    """Emit a loop over `count` elements in vectors of `lanes`, and yield (offset, mask).

    The caller's body is emitted twice: for the full vectors with a mask of None, and for the
    remainder with a prefix mask.
    """
    vector_count = count // lanes
    for vector_index in emit_loop(vector_count):
        yield vector_index * lanes, None
    remainder = count - vector_count * lanes
    with count.builder.if_then(remainder.compare(">", 0)):
        yield vector_count * lanes, make_prefix_mask(remainder, lanes)


def emit_edge_branches(available: Value, required: int | Value) -> Iterator[bool]:
    """Emit the caller's body in both branches of `available < required`, yielding its value."""
    with available.builder.if_else(available.compare("<", required)) as branches:
        for branch, is_partial in zip(branches, (True, False), strict=True):
            with branch:
                yield is_partial


def emit_pause(builder: ir.IRBuilder) -> None:
    """Emit a spin-wait hint, which frees the core's execution units for some tens of cycles."""
    if IS_X86:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        emit_call(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))  # a full barrier
