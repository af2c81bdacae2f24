"""Assembles a matrix-vector product in WebAssembly, because JavaScript has no SIMD operations.

`assets/linear.js` documents the kernel's parameters and has its scalar equivalent. The encoding is
specified at https://webassembly.github.io/spec/core/binary/.
"""

PANEL_ROWS = 32  # eight independent accumulators hide the latency of an addition
_VECTOR_BYTES = 16
_PANEL_BYTES = 4 * PANEL_ROWS

_I32, _V128 = b"\x7f", b"\x7b"
_LOOP, _END, _BR_IF_INNERMOST = b"\x03\x40", b"\x0b", b"\x0d\x00"
_LOCAL_GET, _LOCAL_SET, _LOCAL_TEE = b"\x20", b"\x21", b"\x22"
_I32_CONST, _I32_ADD, _I32_LT_U = b"\x41", b"\x6a", b"\x49"
_V128_ZERO = b"\xfd\x0c" + bytes(_VECTOR_BYTES)
_F32X4_ADD, _F32X4_MUL = b"\xfd\xe4\x01", b"\xfd\xe6\x01"
# Each of these includes an alignment of 2**2 bytes, and is followed by an offset.
_V128_LOAD, _V128_LOAD32_SPLAT, _V128_STORE = b"\xfd\x00\x02", b"\xfd\x09\x02", b"\xfd\x0b\x02"

# The indices of the local variables. The first five are the parameters, all byte addresses.
_WEIGHTS, _INPUT, _INPUT_END, _OUTPUT, _OUTPUT_END, _INPUT_POINTER, _INPUT_VALUE, *_SUMS = (
    bytes([index]) for index in range(7 + _PANEL_BYTES // _VECTOR_BYTES)
)


def assemble_module() -> bytes:
    """Return a module that imports `env.memory` and exports `matvec`."""
    local_types = _encode_vector(b"\x01" + _I32, _encode_integer(1 + len(_SUMS)) + _V128)
    sections = {
        1: b"\x60" + _encode_vector(*[_I32] * 5) + _encode_vector(),  # the function's type
        2: _prefix_size(b"env") + _prefix_size(b"memory") + b"\x02\x00\x00",  # of any size
        3: b"\x00",  # function 0 has type 0
        7: _prefix_size(b"matvec") + b"\x00\x00",  # exports function 0
        10: _prefix_size(local_types + _assemble_matvec() + _END),
    }
    return b"\0asm\x01\0\0\0" + b"".join(
        bytes([section_id]) + _prefix_size(_encode_vector(entry))
        for section_id, entry in sections.items()
    )


def _assemble_matvec() -> bytes:
    clear_sums = add_products = store_sums = b""
    for index, total in enumerate(_SUMS):
        offset = _encode_integer(index * _VECTOR_BYTES)
        clear_sums += _V128_ZERO + _LOCAL_SET + total
        add_products += _LOCAL_GET + _WEIGHTS + _V128_LOAD + offset
        add_products += _LOCAL_GET + _INPUT_VALUE + _F32X4_MUL
        add_products += _LOCAL_GET + total + _F32X4_ADD + _LOCAL_SET + total
        store_sums += _LOCAL_GET + _OUTPUT + _LOCAL_GET + total + _V128_STORE + offset
    load_input = _LOCAL_GET + _INPUT_POINTER + _V128_LOAD32_SPLAT + b"\0"
    load_input += _LOCAL_SET + _INPUT_VALUE
    advance_weights = _assemble_addition(_WEIGHTS, _PANEL_BYTES) + _LOCAL_SET + _WEIGHTS
    column_loop = _assemble_loop(
        load_input + add_products + advance_weights, _INPUT_POINTER, 4, _INPUT_END
    )
    rewind_input = _LOCAL_GET + _INPUT + _LOCAL_SET + _INPUT_POINTER
    return _assemble_loop(
        clear_sums + rewind_input + column_loop + store_sums, _OUTPUT, _PANEL_BYTES, _OUTPUT_END
    )


def _assemble_loop(body: bytes, pointer: bytes, stride: int, end: bytes) -> bytes:
    """Return `do { body } while ((pointer += stride) < end)`."""
    condition = _assemble_addition(pointer, stride) + _LOCAL_TEE + pointer + _LOCAL_GET + end
    return _LOOP + body + condition + _I32_LT_U + _BR_IF_INNERMOST + _END


def _assemble_addition(variable: bytes, constant: int) -> bytes:
    return _LOCAL_GET + variable + _I32_CONST + _encode_integer(constant) + _I32_ADD


def _encode_integer(value: int) -> bytes:
    """Return the non-negative `value` in LEB128, valid as both a signed and an unsigned integer."""
    if value < 0x40:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_integer(value >> 7)


def _encode_vector(*entries: bytes) -> bytes:
    return _encode_integer(len(entries)) + b"".join(entries)


def _prefix_size(content: bytes) -> bytes:
    return _encode_integer(len(content)) + content
