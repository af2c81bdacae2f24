"""Softmax and its cross-entropy loss."""

import math

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.cpu.codegen.flow import Variable, emit_vector_loop
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import Array, Value


@register_emitter("float32")
def find_row_max(row: Array) -> Value:
    maximum = Variable.from_float(row.builder, -math.inf)
    for j, mask in emit_vector_loop(row.shape[0]):
        maximum.store(maximum.load().clamp_min(row.load(j, mask=mask, fill=-math.inf)))
    return maximum.load().reduce_lanes(Value.clamp_min)


@register_emitter("float32")
def exponentiate_row(row: Array, maximum: Value, inverse_temperature: Value) -> Value:
    """Compute `row = exp((row - maximum) * inverse_temperature)`, and return its sum."""
    total = Variable.from_float(row.builder)
    for j, mask in emit_vector_loop(row.shape[0]):
        weight = ((row.load(j, mask=mask) - maximum) * inverse_temperature).exp()
        row.store(weight, j, mask=mask)
        total.store(total.load() + (weight if mask is None else weight.where(mask, 0.0)))
    return total.load().reduce_lanes(Value.__add__)


@register_emitter()
def scale_row(row: Array, factor: Value, offset: Value) -> None:
    """Compute `row = row * factor + offset`."""
    for j, mask in emit_vector_loop(row.shape[0]):
        row.store(row.load(j, mask=mask) * factor + offset, j, mask=mask)


@kernel
def compute_cross_entropy(logits: Floats, targets: Ints, nats: Floats, scale: Floats) -> None:
    """Write each row's loss to `nats` (N,), and overwrite `logits` (N, V) with its gradient.

    A row whose entry in `targets` (N,) is negative gets zero for both. `scale` is (gradient scale,
    label smoothing). If the gradient scale is 0, `logits` gets unnormalized probabilities instead.
    """
    gradient_scale = scale[0]
    smoothing = scale[0] * scale[1]
    for n in range(len(logits)):
        row = logits[n]
        target = targets[n]
        if target < 0:
            nats[n] = 0
            scale_row(row, np.float32(0), np.float32(0))
            continue
        max_logit = find_row_max(row)
        target_logit = row[target]
        total = exponentiate_row(row, max_logit, np.float32(1))
        nats[n] = math.log(total) + (max_logit - target_logit)
        if gradient_scale:
            scale_row(row, gradient_scale / total, -smoothing / np.float32(len(row)))
            row[target] -= gradient_scale - smoothing
