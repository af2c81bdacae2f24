"""Compiles a Python kernel to a self-contained object file. No other module imports Numba."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from itertools import count
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, compiler, config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable

from charrnn.backends.cpu.codegen import gil_handoff, host, registry
from charrnn.backends.cpu.codegen.array_layout import DATA, SHAPE, STRIDES
from charrnn.backends.cpu.codegen.vectors import INT64, Array, Value

_SCALAR_TYPES = {"q": types.int64, "d": types.float64}
# Kernels are already vectorized and unrolled. LLVM's default pipeline takes three times as long as
# these passes, and produces no faster code.
_CLEANUP_PASSES = ("instruction_combine", "simplify_cfg")
_PASSES = (
    "always_inliner",
    "global_dead_code_eliminate",
    "sroa",
    *_CLEANUP_PASSES,
    "loop_rotate",
    *_CLEANUP_PASSES,
)
# Numba settings that affect code generation. A user who sets them intends them for other functions.
_NUMBA_CONFIG = {
    "OPT": type(config.OPT)(3),
    "LOOP_VECTORIZE": 1,
    "SLP_VECTORIZE": 0,
    "BOUNDSCHECK": None,
    "DISABLE_JIT": 0,
    "DEBUG_JIT": 0,
    "DEBUGINFO_DEFAULT": 0,
    "ENABLE_PROFILING": 0,
    "EXTEND_VARIABLE_LIFETIMES": 0,
    "JIT_COVERAGE": 0,
    # Numba compiles its runtime and builtins itself, so it too must avoid `host._BROKEN_CPUS`.
    "CPU_NAME": host.CPU,
}


@contextmanager
def _override_numba_config() -> Iterator[None]:
    with global_compiler_lock:
        config.reload_config()  # a later reload by the compiler would undo the overrides
        previous = {name: getattr(config, name) for name in _NUMBA_CONFIG if hasattr(config, name)}
        vars(config).update(_NUMBA_CONFIG)
        try:
            yield
        finally:
            vars(config).update(previous)


class _IrOnlyLibrary:
    """A replacement for Numba's code library that only collects IR.

    Numba's library optimizes and compiles each function separately, and again in every caller.
    """

    def __init__(self, name: str) -> None:
        self._library = cpu_target.target_context.codegen().create_library(name)
        self.modules: dict[Any, binding.ModuleRef] = {}  # of the function and all its callees

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)

    def add_ir_module(self, module: ir.Module) -> None:
        # Callers go first, because the linker drops a Numba function that is not yet referenced.
        parsed_module = binding.parse_assembly(cgutils.normalize_ir_text(str(module)))
        self.modules = {self: parsed_module} | self.modules

    def add_linking_library(self, other: Any) -> None:
        if isinstance(other, _IrOnlyLibrary):
            self.modules |= other.modules
        else:
            self.modules[other] = other._get_module_for_linking()


@cache
def _lower_function(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Return Numba's compile result for `function`, which holds unoptimized IR."""
    flags = compiler.Flags()
    flags.error_model = "numpy"
    flags.nrt = False  # kernels never allocate, so they need no runtime and no reference counts
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _IrOnlyLibrary(function.__name__)
    return compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, library)


@_override_numba_config()
def compile_object(function: Callable[..., Any], signature: Any, name: str) -> bytes:
    """Return an object file whose symbol `name` calls `function` on a block of argument words.

    `signature` describes the argument types, as `jit._flatten_arguments` returns them.
    """
    while registry.pending_helpers:
        _install_helper(registry.pending_helpers.pop())
    while registry.pending_emitters:
        _install_emitter(*registry.pending_emitters.pop())

    argument_types = _to_numba_type(signature)
    lowered = _lower_function(function, tuple(argument_types))
    module = binding.parse_assembly("")
    for dependency in lowered.library.modules.values():
        module.link_in(dependency, preserve=True)
    entry_module = binding.parse_assembly(str(_build_entry_module(lowered, argument_types, name)))
    _check_function_type(lowered.fndesc, module, entry_module)
    module.link_in(entry_module)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
            if symbol.is_function:
                symbol.add_function_attribute("alwaysinline")
    machine = host.create_target_machine()
    _optimize_module(module, machine)
    # A run that loads the kernel from the cache does not import Numba, so it lacks Numba's symbols.
    for symbol in (*module.functions, *module.global_variables):
        if symbol.is_declaration and not symbol.name.startswith("llvm."):
            raise TypeError(f"the kernel references the external symbol {symbol.name}")
    return machine.emit_object(module)


def _optimize_module(module: binding.ModuleRef, machine: binding.TargetMachine) -> None:
    pass_builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    pass_manager = binding.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(pass_manager, f"add_{name}_pass")()
    pass_manager.run(module, pass_builder)


def _check_function_type(
    descriptor: Any, module: binding.ModuleRef, entry_module: binding.ModuleRef
) -> None:
    """Raise a TypeError for the type mismatches that LLVM's linker accepts silently."""
    if descriptor.restype not in (types.float64, types.none):
        raise TypeError(f"a kernel must return float64 or None, got {descriptor.restype}")
    defined_types, declared_types = (
        [str(argument.type) for argument in source.get_function(descriptor.mangled_name).arguments]
        for source in (module, entry_module)
    )
    if defined_types != declared_types:
        raise TypeError("unsupported calling convention: the argument types do not match")


def _build_entry_module(lowered: Any, argument_types: Any, name: str) -> ir.Module:
    """Build `double name(words, gil_flag)`, which unpacks `words` and calls the lowered function.

    `gil_flag` is null when the caller is another kernel.
    """
    context = lowered.target_context
    descriptor = lowered.fndesc
    module = context.create_module(name)
    entry = ir.Function(module, ir.FunctionType(ir.DoubleType(), [INT64.as_pointer()] * 2), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    words, gil_flag = entry.args
    with builder.if_then(cgutils.is_not_null(builder, gil_flag)):
        builder.store_atomic(INT64(0), gil_flag, "monotonic", 8)
    argument_tuple = _load_argument(context, builder, argument_types, words, count())
    arguments = cgutils.unpack_tuple(builder, argument_tuple)
    callee = context.declare_function(module, descriptor)
    _, result = context.call_conv.call_function(
        builder, callee, descriptor.restype, argument_types, arguments
    )
    with builder.if_then(cgutils.is_not_null(builder, gil_flag)):
        gil_handoff.emit_acquire(builder, gil_flag)
    builder.ret(result if descriptor.restype == types.float64 else ir.DoubleType()(0))
    return module


def _install_helper(function: Callable[..., Any]) -> None:
    """Give Numba the typing and lowering rules for a call to the helper `function`."""

    def specialize(argument_types: Any) -> Any:
        return _lower_function(function, tuple(map(types.unliteral, argument_types)))

    def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        lowered = specialize(signature.args)
        context.add_linking_libs([lowered.library])
        return context.call_internal(builder, lowered.fndesc, lowered.signature, arguments)

    type_callable(function)(
        lambda _: wraps(function)(lambda *argument_types: specialize(argument_types).signature)
    )
    lower_builtin(function, types.VarArg(types.Any))(lower_call)


def _install_emitter(emitter: Callable[..., Any], return_type: str) -> None:
    """Give Numba the typing and lowering rules that expand a call to `emitter` inline."""

    def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def wrap_argument(numba_type: Any, llvm: ir.Value) -> Any:
            if isinstance(numba_type, types.BaseTuple):
                return list(map(wrap_argument, numba_type, cgutils.unpack_tuple(builder, llvm)))
            if isinstance(numba_type, types.Array):
                struct = context.make_array(numba_type)(context, builder, llvm)
                shape, strides = (
                    cgutils.unpack_tuple(builder, field) for field in (struct.shape, struct.strides)
                )
                return Array(builder, struct.data, str(numba_type.dtype), shape, strides)
            return Value(builder, llvm)

        result = emitter(*map(wrap_argument, signature.args, arguments))
        return context.get_dummy_value() if result is None else result.llvm

    type_callable(emitter)(lambda _: wraps(emitter)(lambda *_: getattr(types, return_type)))
    lower_builtin(emitter, types.VarArg(types.Any))(lower_call)


def _to_numba_type(type_code: Any) -> Any:
    if isinstance(type_code, tuple):
        tuple_class, *members = type_code
        return types.BaseTuple.from_types(list(map(_to_numba_type, members)), tuple_class)
    if type_code in _SCALAR_TYPES:
        return _SCALAR_TYPES[type_code]
    return types.Array(numba.from_dtype(np.dtype(type_code[0])), int(type_code[1:]), "A")


def _load_argument(
    context: Any, builder: ir.IRBuilder, numba_type: Any, words: ir.Value, indices: Iterator[int]
) -> ir.Value:
    """Emit the loads that build a value of `numba_type` from `words`, at the next `indices`."""

    def load_word(block: ir.Value, index: int, llvm_type: ir.Type = INT64) -> ir.Value:
        address = builder.gep(block, [INT64(index)])
        return builder.load(builder.bitcast(address, llvm_type.as_pointer()))

    if isinstance(numba_type, types.BaseTuple):
        members = [
            _load_argument(context, builder, member, words, indices) for member in numba_type
        ]
        return context.make_tuple(builder, numba_type, members)
    if not isinstance(numba_type, types.Array):
        return load_word(words, next(indices), context.get_value_type(numba_type))

    fields = load_word(words, next(indices), INT64.as_pointer())
    shape = load_word(fields, SHAPE, INT64.as_pointer())
    strides = load_word(fields, STRIDES, INT64.as_pointer())
    array = context.make_array(numba_type)(context, builder)
    element_type = context.get_data_type(numba_type.dtype)
    context.populate_array(
        array,
        data=load_word(fields, DATA, element_type.as_pointer()),
        shape=[load_word(shape, axis) for axis in range(numba_type.ndim)],
        strides=[load_word(strides, axis) for axis in range(numba_type.ndim)],
        itemsize=context.get_abi_sizeof(element_type),
        meminfo=None,
    )
    return array._getvalue()
