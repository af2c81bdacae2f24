"""Indirect calls between kernels, so that a large callee is compiled once instead of inlined.

The callee receives a block of argument words, exactly as `jit.py` passes one from Python.
"""

from typing import Any

from llvmlite import ir

from charrnn.backends.cpu.codegen.array_layout import DATA, SHAPE, STRIDES
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import INT64, Array, Value, allocate_stack_slot

MAX_ARGUMENT_WORDS = 12


@register_emitter()
def call_kernel(address: Value, arguments: Any) -> None:
    """Call the kernel at `address` with `arguments`, a nested tuple of arrays and ints."""
    _emit_indirect_call(address, _store_on_stack(address.builder, _marshal_argument(arguments)))


@register_emitter()
def store_arguments(words: Array, arguments: Any) -> None:
    """Marshal `arguments` into `words` (MAX_ARGUMENT_WORDS,), for `call_with_words`.

    The words point into the caller's stack frame, so they are valid only until it returns.
    """
    for index, word in enumerate(_marshal_argument(arguments)):
        words.builder.store(word, words.get_word_address(INT64(index)))


@register_emitter()
def call_with_words(address: Value, leading_arguments: Any, words: Array) -> None:
    """Call the kernel at `address` with `words`, whose first few `leading_arguments` replace."""
    builder = address.builder
    leading_words = _marshal_argument(leading_arguments)
    trailing_words = [
        builder.load(words.get_word_address(INT64(index)))
        for index in range(len(leading_words), MAX_ARGUMENT_WORDS)
    ]
    _emit_indirect_call(address, _store_on_stack(builder, leading_words + trailing_words))


@register_emitter()
def call_with_block(address: Value, block_address: Value) -> None:
    """Call the kernel at `address` with the argument words at `block_address`."""
    _emit_indirect_call(address, block_address.llvm)


def _emit_indirect_call(address: Value, block_address: ir.Value) -> None:
    entry_type = ir.FunctionType(ir.DoubleType(), [INT64] * 2).as_pointer()
    null_gil_flag = INT64(0)
    address.builder.call(address.cast("inttoptr", entry_type).llvm, [block_address, null_gil_flag])


def _marshal_argument(argument: Any) -> list[ir.Value]:
    """Return the words of `argument`. An array gets a minimal NumPy array object on the stack."""
    if isinstance(argument, list):
        return [word for member in argument for word in _marshal_argument(member)]
    if isinstance(argument, Value):
        return [argument.llvm]
    builder = argument.builder
    fields = [INT64(0)] * (STRIDES + 1)
    fields[DATA] = builder.ptrtoint(argument.data, INT64)
    fields[SHAPE] = _store_on_stack(builder, _marshal_argument(argument.shape))
    fields[STRIDES] = _store_on_stack(builder, _marshal_argument(argument.strides))
    return [_store_on_stack(builder, fields)]


def _store_on_stack(builder: ir.IRBuilder, words: list[ir.Value]) -> ir.Value:
    """Copy `words` to a new stack slot, and return its address as an integer."""
    slot = allocate_stack_slot(builder, ir.ArrayType(INT64, len(words)))
    for index, word in enumerate(words):
        builder.store(word, builder.gep(slot, [INT64(0), INT64(index)]))
    return builder.ptrtoint(slot, INT64)
