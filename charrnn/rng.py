"""Counter-based random numbers.

A value is a function of its key and counter (seed, purpose, step, row), never of earlier draws. So
threads, batching and resuming do not change it, and there is no generator state to save.
"""

import hashlib
from typing import Any

import numpy as np


def derive_key(seed: int, purpose: str, *counters: int) -> int:
    """Hash `seed`, `purpose` and `counters` into the 64-bit key of an independent stream."""
    message = " ".join(map(str, (seed, purpose, *counters)))
    return int.from_bytes(hashlib.blake2b(message.encode(), digest_size=8).digest())


def draw_bits(key: Any, counter: Any) -> Any:
    """Return the 64 random bits at position `counter` of the SplitMix64 stream `key`.

    The arguments are uint64: arrays that broadcast, or scalars inside a kernel.
    """
    x = key + counter * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def draw_uniform(key: Any, counter: Any) -> Any:
    """Return a float64 in [0, 1), made from the top 53 bits of `draw_bits(key, counter)`."""
    return (draw_bits(key, counter) >> np.uint64(11)) * 2.0**-53


def draw_unit_bits(key: Any, unit_indices: Any) -> Any:
    """Return 24 random bits for each of `unit_indices`, for a dropout mask.

    All arithmetic is uint32, because few processors have SIMD multiplication of wider lanes.
    """
    x = unit_indices * 0x61C88647 + key
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return (x ^ (x >> 16)) >> 8
