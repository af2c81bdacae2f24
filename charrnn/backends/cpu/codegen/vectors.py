"""Explicit SIMD code, written with overloaded arithmetic operators.

An emitter (see `registry.register_emitter`) runs at compile time. Its arguments are `Value`s and
`Array`s, which append an LLVM instruction for every operation. Calling a cell's equations on them
therefore compiles the equations to float32 vectors of the host's register width, without relying on
the auto-vectorizer.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from charrnn.backends.cpu.codegen.host import LANES

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)
# Adding this to a float32 leaves the nearest integer in the low bits of the mantissa.
ROUNDING_BIAS = 1.5 * 2**23

# tanh(x) / x as a ratio of quartics in x², highest power first: a minimax fit on [0, 9].
_TANH_NUMERATOR = (1.34198259e-08, 2.06612653e-05, 0.00349899624, 0.133839804, 1.0)
_TANH_DENOMINATOR = (7.80473098e-07, 0.000329103864, 0.025890207, 0.467173019, 1.0)
_EXP_TAYLOR_SERIES = tuple(1 / math.factorial(power) for power in range(7, -1, -1))


def _make_operator(
    float_opcode: str, int_opcode: str, is_reflected: bool = False
) -> Callable[..., Value]:
    def emit_operation(self: Value, other: Any) -> Value:
        left, right = self.coerce_operands(other)
        if is_reflected:
            left, right = right, left
        if not self.is_float:
            return self.wrap(getattr(self.builder, int_opcode)(left, right))
        # "contract" permits fused multiply-add. It allows no reassociation, and NaN propagates.
        return self.wrap(getattr(self.builder, float_opcode)(left, right, flags=("contract",)))

    return emit_operation


class Value:
    """A scalar or vector SSA value in the function being emitted."""

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value) -> None:
        self.builder = builder
        self.llvm = llvm
        self.lanes = getattr(llvm.type, "count", 0)  # 0 for a scalar
        self.is_float = not isinstance(getattr(llvm.type, "element", llvm.type), ir.IntType)

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__ = _make_operator("fsub", "sub")
    __rsub__ = _make_operator("fsub", "sub", is_reflected=True)
    __truediv__ = _make_operator("fdiv", "")
    __rtruediv__ = _make_operator("fdiv", "", is_reflected=True)
    __floordiv__ = _make_operator("", "udiv")
    __xor__ = _make_operator("", "xor")
    __and__ = _make_operator("", "and_")
    __lshift__ = _make_operator("", "shl")
    __rshift__ = _make_operator("", "lshr")

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return self._call_intrinsic("fabs")

    def __getitem__(self, lane: int) -> Value:
        return self.wrap(self.builder.extract_element(self.llvm, INT32(lane)))

    def __pow__(self, exponent: int) -> Value:
        """Raise to an integer `exponent` by repeated multiplication."""
        factors = [self] * abs(operator.index(exponent))
        product = math.prod(factors, start=self.wrap(self.coerce(1)))
        return product if exponent >= 0 else 1 / product

    def wrap(self, llvm: ir.Value) -> Value:
        """Return `llvm` as a `Value` with the same builder."""
        return Value(self.builder, llvm)

    def coerce(self, other: Any) -> ir.Value:
        """Convert `other`, a constant or a `Value`, to this value's type and lane count."""
        if not isinstance(other, Value):
            return self.llvm.type([other] * self.lanes if self.lanes else other)
        return other.broadcast(self.lanes).llvm

    def coerce_operands(self, other: Any) -> tuple[ir.Value, ir.Value]:
        """Return this value and `other`, broadcast to a common type."""
        broadcast_self = self.broadcast(getattr(other, "lanes", 0))
        return broadcast_self.llvm, broadcast_self.coerce(other)

    def broadcast(self, lanes: int = LANES) -> Value:
        """Splat a scalar to a vector of `lanes`. A vector is returned unchanged."""
        if self.lanes or not lanes:
            return self
        undefined = ir.VectorType(self.llvm.type, lanes)(ir.Undefined)
        vector = self.builder.insert_element(undefined, self.llvm, INT32(0))
        zero_indices = ir.VectorType(INT32, lanes)(None)
        return self.wrap(self.builder.shuffle_vector(vector, undefined, zero_indices))

    def compare(self, predicate: str, other: Any) -> ir.Value:
        """Return the mask of an ordered or signed comparison, with a `predicate` such as "<"."""
        emit_comparison = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return emit_comparison(predicate, *self.coerce_operands(other))

    def where(self, condition: ir.Value, otherwise: Any) -> Value:
        """Select this value where `condition` is true, and `otherwise` elsewhere."""
        return self.wrap(self.builder.select(condition, self.llvm, self.coerce(otherwise)))

    # An ordered comparison with NaN is false, so both clamps propagate a NaN in `self`.
    def clamp_max(self, limit: Any) -> Value:
        return self.wrap(self.coerce(limit)).where(self.compare(">", limit), self)

    def clamp_min(self, limit: Any) -> Value:
        return self.wrap(self.coerce(limit)).where(self.compare("<", limit), self)

    def cast(self, opcode: str, target_type: ir.Type) -> Value:
        return self.wrap(getattr(self.builder, opcode)(self.llvm, target_type))

    def as_int32(self) -> Value:
        """Bitcast a vector of 32-bit words to int32."""
        return self.cast("bitcast", ir.VectorType(INT32, self.lanes))

    def split_words(self, fields_per_word: int) -> Value:
        """Bitcast each 32-bit word to `fields_per_word` narrower integers."""
        field_type = ir.IntType(32 // fields_per_word)
        return self.cast("bitcast", ir.VectorType(field_type, fields_per_word * self.lanes))

    def pack_words(self, fields_per_word: int) -> Value:
        """Truncate the integers, and pack `fields_per_word` adjacent ones into each 32-bit word."""
        fields = self.cast("trunc", ir.VectorType(ir.IntType(32 // fields_per_word), self.lanes))
        return fields.cast("bitcast", ir.VectorType(INT32, self.lanes // fields_per_word))

    def pin_to_register(self) -> Value:
        """Pass the value through empty inline assembly, so that LLVM cannot rewrite its formula."""
        signature = ir.FunctionType(self.llvm.type, [self.llvm.type])
        constraints = "=v,0" if self.lanes else "=r,0"
        result = self.builder.asm(signature, "", constraints, [self.llvm], side_effect=False)
        return self.wrap(result)

    def reduce_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a vector to a scalar, by applying `combine` to its two halves recursively."""
        if self.lanes == 1:
            return self[0]
        half = self.lanes // 2

        def extract_half(start: int) -> Value:
            indices = ir.VectorType(INT32, half)(list(range(start, start + half)))
            return self.wrap(self.builder.shuffle_vector(self.llvm, self.llvm, indices))

        return combine(extract_half(0), extract_half(half)).reduce_lanes(combine)

    def sqrt(self) -> Value:
        return self._call_intrinsic("sqrt")

    def _call_intrinsic(self, name: str) -> Value:
        suffix = f"v{self.lanes}f32" if self.lanes else "f32"
        return self.wrap(
            emit_call(self.builder, f"llvm.{name}.{suffix}", self.llvm.type, self.llvm)
        )

    def tanh(self) -> Value:
        """Approximate tanh to within 4e-7. The result is always in [-1, 1]."""
        x = self.clamp_max(9.0).clamp_min(-9.0)
        square = x * x
        numerator = x * square.evaluate_polynomial(_TANH_NUMERATOR)
        ratio = numerator / square.evaluate_polynomial(_TANH_DENOMINATOR)
        return ratio.clamp_max(1.0).clamp_min(-1.0)

    def exp(self) -> Value:
        """Clamp x to [-80, 88], and compute exp(x) by range reduction as 2ⁿ exp(r)."""
        x = self.clamp_min(-80.0).clamp_max(88.0)
        biased = x * (1 / math.log(2)) + ROUNDING_BIAS
        n = biased - ROUNDING_BIAS
        ln2_high = 355 / 512  # has so few significant bits that n * ln2_high is exact
        r = x - n * ln2_high - n * (math.log(2) - ln2_high)
        power_of_two = ((biased.as_int32() + 127) << 23).cast("bitcast", self.llvm.type)
        return r.evaluate_polynomial(_EXP_TAYLOR_SERIES) * power_of_two

    def evaluate_polynomial(self, coefficients: tuple[float, ...]) -> Value:
        """Apply Horner's rule to `coefficients`, highest power first."""
        result = self * coefficients[0] + coefficients[1]
        for coefficient in coefficients[2:]:
            result = result * self + coefficient
        return result


class Array:
    """A NumPy array in the function being emitted. Vector accesses run along its last axis."""

    def __init__(
        self, builder: ir.IRBuilder, data: ir.Value, dtype: str, shape: Any, strides: Any
    ) -> None:
        self.builder = builder
        self.data = data
        self.dtype = dtype  # NumPy's name for the element type, since LLVM pointers may be opaque
        self.shape = [Value(builder, size) for size in shape]
        self.strides = [Value(builder, stride) for stride in strides]
        self.lanes = LANES
        self.vector_type = FLOAT_VECTOR

    def with_lanes(self, lanes: int) -> Array:
        """Return a view that loads and stores vectors of `lanes` elements."""
        view = copy.copy(self)
        view.lanes = lanes
        view.vector_type = ir.VectorType(ir.FloatType(), lanes)
        return view

    def transpose(self) -> Array:
        view = copy.copy(self)
        view.shape = self.shape[::-1]
        view.strides = self.strides[::-1]
        return view

    def view_from(self, *index: Any) -> Array:
        """Return a view that starts at `index`, with its base address pinned to a register."""
        view = copy.copy(self)
        address = Value(self.builder, self.get_address(index, ir.FloatType()))
        view.data = address.pin_to_register().llvm
        return view

    def add_offset(self, byte_count: Value) -> Array:
        """Return a view whose base address is `byte_count` bytes higher."""
        view = copy.copy(self)
        base = self.builder.bitcast(self.data, BYTE_POINTER)
        view.data = self.builder.gep(base, [byte_count.llvm])
        return view

    def get_address(self, index: tuple[Any, ...], pointee_type: ir.Type) -> ir.Value:
        """Return a pointer to the element at `index`.

        Unless `pointee_type` is a scalar float, the last axis is assumed to be contiguous.
        """
        is_prefetch = pointee_type == ir.IntType(8) and self.dtype == "uint32"
        assert self.dtype == "float32" or is_prefetch, self.dtype
        address = self.builder.bitcast(self.data, BYTE_POINTER)
        last_stride = self.strides[-1] if pointee_type == ir.FloatType() else 4
        for position, stride in zip(index, [*self.strides[:-1], last_stride], strict=True):
            if position:  # skipping a constant zero shortens compilation
                offset = position * stride
                llvm_offset = offset.llvm if isinstance(offset, Value) else INT64(offset)
                address = self.builder.gep(address, [llvm_offset])
        return self.builder.bitcast(address, pointee_type.as_pointer())

    def get_word_address(self, index: ir.Value) -> ir.Value:
        """Return a pointer to element `index` of a contiguous array of 64-bit integers."""
        assert self.dtype in ("int64", "uint64"), self.dtype
        return self.builder.gep(self.builder.bitcast(self.data, INT64.as_pointer()), [index])

    def load_scalar(self, *index: Any) -> Value:
        """Load one element. Unlike `load`, this supports a strided last axis."""
        return Value(self.builder, self.builder.load(self.get_address(index, ir.FloatType())))

    def store_scalar(self, value: Value, *index: Any) -> None:
        self.builder.store(value.llvm, self.get_address(index, ir.FloatType()))

    def load(self, *index: Any, mask: ir.Value = None, fill: float = 0.0) -> Value:
        """Load the vector at `index`. Lanes outside `mask` are not read, and are set to `fill`."""
        address = self.get_address(index, self.vector_type)
        if mask is None:
            return Value(self.builder, self.builder.load(address, align=4))
        name = f"llvm.masked.load.v{self.lanes}f32.p0"
        arguments = address, INT32(4), mask, self.vector_type([fill] * self.lanes)
        return Value(self.builder, emit_call(self.builder, name, self.vector_type, *arguments))

    def store(self, value: Any, *index: Any, mask: ir.Value = None) -> None:
        """Store `value`, broadcast to a vector, at `index`. Lanes outside `mask` are skipped."""
        vector = Value(self.builder, self.vector_type(None)).coerce(value)
        address = self.get_address(index, self.vector_type)
        if mask is None:
            self.builder.store(vector, address, align=4)
        else:
            name = f"llvm.masked.store.v{self.lanes}f32.p0"
            emit_call(self.builder, name, ir.VoidType(), vector, address, INT32(4), mask)

    def prefetch(self, *index: Any, level: int = 1) -> None:
        """Prefetch the line at `index`, which may be out of bounds, into cache level `level`."""
        address = self.get_address(index, ir.IntType(8))
        read_access = INT32(0)
        locality = INT32(4 - level)
        data_cache = INT32(1)
        arguments = address, read_access, locality, data_cache
        emit_call(self.builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)


def emit_call(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Call the intrinsic `name`, declaring it on first use."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def allocate_stack_slot(builder: ir.IRBuilder, value_type: ir.Type) -> ir.Value:
    """Emit an `alloca` in the entry block, where LLVM can promote it to a register."""
    with builder.goto_entry_block():
        return builder.alloca(value_type)


def make_lane_indices(builder: ir.IRBuilder, lanes: int = LANES) -> Value:
    """Return the int32 vector (0, 1, ..., lanes - 1)."""
    return Value(builder, ir.VectorType(INT32, lanes)(list(range(lanes))))


def make_prefix_mask(count: Value, lanes: int = LANES) -> ir.Value:
    """Return a mask that enables the first `count` of `lanes`."""
    return make_lane_indices(count.builder, lanes).compare("<", count.cast("trunc", INT32))


def transpose_vectors(rows: list[Value]) -> list[Value]:
    """Transpose a (LANES, LANES) block in registers.

    Each round swaps the off-diagonal sub-blocks of one `size`.
    """
    builder = rows[0].builder
    vectors = [row.llvm for row in rows]
    size = 1
    while size < LANES:
        upper_indices = [lane + LANES - size if lane & size else lane for lane in range(LANES)]
        lower_indices = [index + size for index in upper_indices]
        for row in range(LANES):
            if not row & size:
                pair = vectors[row], vectors[row + size]
                vectors[row] = builder.shuffle_vector(*pair, INT_VECTOR(upper_indices))
                vectors[row + size] = builder.shuffle_vector(*pair, INT_VECTOR(lower_indices))
        size *= 2
    return [Value(builder, vector) for vector in vectors]
