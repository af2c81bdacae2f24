"""Samples a symbol from a row of logits, with temperature, top-k, top-p and min-p filters.

A symbol's weight is its probability divided by the largest one, so weights lie in (0, 1].
"""

from typing import Any

import numpy as np
from llvmlite import ir

from charrnn.arrays import Floats
from charrnn.backends.base import SamplingFilters
from charrnn.backends.cpu.codegen.flow import Variable, emit_vector_loop
from charrnn.backends.cpu.codegen.registry import register_emitter, register_helper
from charrnn.backends.cpu.codegen.vectors import INT32, Array, Value
from charrnn.backends.cpu.kernels.softmax import exponentiate_row, find_row_max

_MIN_WEIGHT = 1e-30  # smaller weights are treated as zero
_SEARCH_BLOCK = 32  # symbols
_FLOAT32_ONE_BITS = 0x3F800000


@register_emitter("float32")
def _bitcast_to_float(bits: Value) -> Value:
    return bits.cast("trunc", INT32).cast("bitcast", ir.FloatType())


@register_emitter("float32")
def _sum_above(weights: Array, threshold: Value, gain: Value) -> Value:
    """Sum `min(weight * gain, 1)` over the `weights` (V,) that are at least `threshold`.

    A `gain` of 1 gives their mass, and a very large one their count.
    """
    total = Variable.from_float(weights.builder)
    for j, mask in emit_vector_loop(weights.shape[0]):
        weight = weights.load(j, mask=mask)
        total.store(
            total.load()
            + (weight * gain).clamp_max(1.0).where(weight.compare(">=", threshold), 0.0)
        )
    return total.load().reduce_lanes(Value.__add__)


@register_helper
def _find_threshold(weights: Floats, min_sum: float, gain: float) -> float:
    """Return the highest threshold at which `_sum_above` is at least `min_sum`.

    Positive floats are ordered like their bit patterns, so 30 bisection steps replace a sort.
    """
    low, high = 0, _FLOAT32_ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_above(weights, _bitcast_to_float(middle), np.float32(gain)) >= min_sum:
            low = middle
        else:
            high = middle - 1
    return _bitcast_to_float(low)


@register_helper
def sample_categorical(logits: Floats, filters: SamplingFilters, uniform: float) -> int:
    """Return the symbol at quantile `uniform` of the filtered softmax of `logits` (V,).

    The filters apply in the order temperature, top-k, top-p, min-p. `logits` is overwritten.
    """
    weights = logits
    total = exponentiate_row(weights, find_row_max(logits), np.float32(filters.inverse_temperature))
    threshold: Any = np.float32(_MIN_WEIGHT)
    if filters.top_k:
        threshold = max(threshold, _find_threshold(weights, float(filters.top_k), 10 / _MIN_WEIGHT))
    if filters.top_p < 1:
        nucleus_mass = float(filters.top_p * _sum_above(weights, threshold, np.float32(1)))
        threshold = max(threshold, _find_threshold(weights, nucleus_mass, 1.0))
    threshold = max(threshold, np.float32(filters.min_p))
    if threshold > _MIN_WEIGHT * 2:
        total = _sum_above(weights, threshold, np.float32(1))

    # Invert the CDF in two levels: a block of symbols, then a symbol in it. If rounding leaves a
    # positive remainder, the last eligible block and symbol are selected.
    remainder = uniform * total
    remainder_in_block = remainder
    selected = 0
    for start in range(0, len(weights), _SEARCH_BLOCK):
        mass = _sum_above(weights[start : start + _SEARCH_BLOCK], threshold, np.float32(1))
        if mass > 0:
            selected = start
            remainder_in_block = remainder
            remainder = remainder - mass
            if remainder < 0:
                break
    for symbol in range(selected, min(selected + _SEARCH_BLOCK, len(weights))):
        if weights[symbol] >= threshold:
            selected = symbol
            remainder_in_block = remainder_in_block - weights[symbol]
            if remainder_in_block < 0:
                break
    return selected
