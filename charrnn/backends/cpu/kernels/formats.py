"""The number formats of GEMM operands, and the fastest ones for this processor.

A reduced-precision format packs adjacent elements along K into a 32-bit word. One instruction
computes the dot product of two such words and adds it to a 32-bit accumulator. The GEMM therefore
has the same structure as in float32, with a half or a quarter as many words.

An integer format quantizes each row of the left operand, and each column of the right, with its own
scale. The micro-kernel multiplies its integer accumulators by both scales.
"""

from charrnn.backends.cpu.codegen import host
from charrnn.backends.cpu.codegen.host import LANES
from charrnn.backends.cpu.codegen.vectors import (
    FLOAT_VECTOR,
    INT_VECTOR,
    ROUNDING_BIAS,
    Value,
    emit_call,
)

_REGISTER_BITS = 32 * LANES


class NumberFormat:
    """float32, and the base class of the reduced-precision formats."""

    name = "float32"
    elements_per_word = 1
    metadata_words = 0  # follow a row's or column's data: its scale, then its compensation
    zero_point = 0  # added to the left operand, for an instruction that requires it unsigned

    def count_words(self, depth: int) -> int:
        """Return the words in a row or column of `depth` elements, including its metadata."""
        return -(-depth // self.elements_per_word) + self.metadata_words

    def encode(self, values: Value, inverse_scale: Value | None, zero_point: int) -> Value:
        """Return int32 lanes whose low bits hold `values` in this format."""
        return values.as_int32()

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        """Return `accumulator` plus the dot product of `left`'s and `right`'s word in each lane.

        If the host lacks a format's instruction, it is emulated so that the tests can run.
        """
        return left * right + accumulator


class Bfloat16(NumberFormat):
    """The upper half of a float32: the same range, and 8 of its 24 bits of precision."""

    name = "bfloat16"
    elements_per_word = 2

    def encode(self, values: Value, inverse_scale: Value | None, zero_point: int) -> Value:
        return (values.as_int32() + 0x8000) >> 16  # round to nearest

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        left_words = left.as_int32()
        right_words = right.as_int32()
        if host.HAS_FAST_BFLOAT16:
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            return _emit_dot_product(name, accumulator, left_words, right_words)
        for x, y in ((left_words >> 16, right_words >> 16), (left_words, right_words)):
            left_floats = (x << 16).cast("bitcast", FLOAT_VECTOR)
            right_floats = (y << 16).cast("bitcast", FLOAT_VECTOR)
            accumulator = left_floats * right_floats + accumulator
        return accumulator


class IntegerFormat(NumberFormat):
    """A quantized format, whose scale derives from a norm of the row or column."""

    def compute_magnitude(self, values: Value) -> Value:
        """Return each element's contribution to the norm."""
        raise NotImplementedError

    def combine_magnitudes(self, first: Value, second: Value) -> Value:
        """Apply the norm's reduction operator."""
        raise NotImplementedError

    def compute_scale(self, magnitude: Value) -> Value:
        """Return the quantization step for the fully reduced `magnitude`."""
        raise NotImplementedError

    def encode(self, values: Value, inverse_scale: Value | None, zero_point: int) -> Value:
        return (values * inverse_scale + (ROUNDING_BIAS + zero_point)).as_int32()

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        element_bits = 32 // self.elements_per_word

        def extract_element(word: Value, index: int, is_signed: bool) -> Value:
            top_aligned = word.as_int32() << 32 - element_bits * (index + 1)
            shift_right = word.builder.ashr if is_signed else word.builder.lshr
            return word.wrap(shift_right(top_aligned.llvm, top_aligned.coerce(32 - element_bits)))

        for index in range(self.elements_per_word):
            left_element = extract_element(left, index, is_signed=not self.zero_point)
            right_element = extract_element(right, index, is_signed=True)
            accumulator = accumulator + left_element * right_element
        return accumulator


class Int16(IntegerFormat):
    """Scaled to an L2 norm of 32,000, which suits gradients of any magnitude and distribution.

    By the Cauchy-Schwarz inequality, no dot product exceeds 32,000² plus rounding error, which is
    half of the int32 range. NaN and infinity propagate to the result through the scale.
    """

    name = "int16"
    elements_per_word = 2
    metadata_words = 1

    def compute_magnitude(self, values: Value) -> Value:
        return values * values

    def combine_magnitudes(self, first: Value, second: Value) -> Value:
        return first + second

    def compute_scale(self, magnitude: Value) -> Value:
        return (magnitude + 1e-30).sqrt() * (1 / 32_000)  # 1e-30 exceeds any underflowed squares

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        if host.HAS_VNNI:
            name = f"llvm.x86.avx512.vpdpwssd.{_REGISTER_BITS}"
            return _emit_dot_product(name, accumulator, left.as_int32(), right.as_int32())
        if not host.HAS_INT16_DOT:
            return super().multiply_add(left, right, accumulator)
        names = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
        name = f"llvm.x86.{names[_REGISTER_BITS]}"
        operands = (operand.split_words(self.elements_per_word).llvm for operand in (left, right))
        products = accumulator.wrap(emit_call(accumulator.builder, name, INT_VECTOR, *operands))
        # Without pinning, LLVM reassociates the additions and spills registers.
        return (accumulator + products).pin_to_register()


class Int8(IntegerFormat):
    """Scaled to a maximum absolute value of 127. A micro-kernel's 1,024 products sum to under 2²⁵.

    x86 requires an unsigned left operand, so its zero point is 128. Each column of the right
    operand stores a compensation, -128 times its sum, which initializes the accumulator.
    """

    name = "int8"
    elements_per_word = 4
    metadata_words = 2
    zero_point = 128 if host.IS_X86 else 0

    def compute_magnitude(self, values: Value) -> Value:
        return abs(values)

    def combine_magnitudes(self, first: Value, second: Value) -> Value:
        return first.clamp_min(second)

    def compute_scale(self, magnitude: Value) -> Value:
        return (magnitude + 1e-30) * (1 / 127)

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        if host.HAS_VNNI:
            name = f"llvm.x86.avx512.vpdpbusd.{_REGISTER_BITS}"
            return _emit_dot_product(name, accumulator, left.as_int32(), right.as_int32())
        if host.HAS_SDOT:
            operands = (operand.split_words(self.elements_per_word) for operand in (left, right))
            return _emit_dot_product("llvm.aarch64.neon.sdot.v4i32.v16i8", accumulator, *operands)
        return super().multiply_add(left, right, accumulator)


def _emit_dot_product(intrinsic: str, accumulator: Value, *operands: Value) -> Value:
    arguments = (value.llvm for value in (accumulator, *operands))
    result = emit_call(accumulator.builder, intrinsic, accumulator.llvm.type, *arguments)
    return accumulator.wrap(result)


FLOAT32 = NumberFormat()
BFLOAT16 = Bfloat16()
INT16 = Int16()
INT8 = Int8()
FORMATS = (FLOAT32, BFLOAT16, INT16, INT8)

TRAINING_FORMAT = BFLOAT16 if host.HAS_FAST_BFLOAT16 else INT16 if host.HAS_FAST_INT16 else FLOAT32
# Without an int8 dot product, int8 is no faster than int16, which is more accurate. Even where
# int16 has no more throughput than float32, it speeds up a single stream, which is memory-bound.
INFERENCE_FORMAT = (
    INT8 if host.HAS_VNNI or host.HAS_SDOT else INT16 if host.HAS_INT16_DOT else FLOAT32
)
