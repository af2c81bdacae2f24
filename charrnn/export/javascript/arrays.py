"""Compresses arrays to JSON values, which `assets/arrays.js` decodes."""

import base64
from typing import Any

import numpy as np

from charrnn.arrays import Floats, Ints

_MAX_LOW_BITS = 24  # so that the decoder reads them with one 32-bit load


def encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def encode_integers(values: Ints) -> dict[str, Any]:
    """Return the Rice code of `values` (n,), which are in [0, 2**32).

    It has the `lowBitCount` low bits of every value, and then every value's other bits in unary.
    """
    values = values.astype(np.int64)
    low_bit_count = min(
        range(_MAX_LOW_BITS + 1), key=lambda count: count * len(values) + (values >> count).sum()
    )
    low_bits = np.unpackbits(values.astype(">u4").view(np.uint8)).reshape(-1, 32)
    unary_lengths = (values >> low_bit_count) + 1
    unary_bits = np.zeros(unary_lengths.sum() + 32, np.uint8)  # padded for a 32-bit load
    unary_bits[unary_lengths.cumsum() - 1] = 1
    bits = np.concatenate([low_bits[:, 32 - low_bit_count :].ravel(), unary_bits])
    return {
        "length": len(values),
        "lowBitCount": low_bit_count,
        "base64": encode_base64(np.packbits(bits).tobytes()),
    }


def encode_floats(tensor: Floats, step_fraction: float) -> dict[str, Any]:
    """Return `tensor` rounded to multiples of `step_fraction` times its root mean square."""
    values = tensor.astype(np.float64).ravel()
    step = float(np.sqrt(np.square(values).sum() / max(len(values), 1))) * step_fraction or 1.0
    multiples = np.rint(values / step).astype(np.int64)
    zigzag_values = (multiples << 1) ^ (multiples >> 63)  # the sign is the lowest bit
    return {"shape": tensor.shape, "step": step, **encode_integers(zigzag_values)}
