"""Dot-product attention, one query at a time.

In `AttentionArguments`, query n of `queries` (Q, D) attends to the rows
`start_offsets[n] + stride * i` of `memory` (N, D) for i < `lengths[n]`, with `weights[n, i]`.
"""

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.base import AttentionArguments
from charrnn.backends.cpu.codegen.flow import Variable, emit_vector_loop
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import Array, Value
from charrnn.backends.cpu.kernels.rows import add_scaled_row, clear_row
from charrnn.backends.cpu.kernels.softmax import exponentiate_row, find_row_max, scale_row


@register_emitter("float32")
def _compute_dot(left: Array, right: Array) -> Value:
    total = Variable.from_float(left.builder)
    for j, mask in emit_vector_loop(left.shape[0]):
        total.store(left.load(j, mask=mask) * right.load(j, mask=mask) + total.load())
    return total.load().reduce_lanes(Value.__add__)


@kernel
def forward(arguments: AttentionArguments, out: Floats) -> None:
    """Write softmax(query · row) to `arguments.weights`, and the weighted sums to `out` (Q, D)."""
    queries, memory, start_offsets, lengths, stride, all_weights = arguments
    for n in range(len(queries)):
        weights = all_weights[n, : lengths[n]]
        one = np.float32(1)
        for i in range(lengths[n]):
            weights[i] = _compute_dot(queries[n], memory[start_offsets[n] + stride * i])
        total = exponentiate_row(weights, find_row_max(weights), one)
        scale_row(weights, one / total, np.float32(0))
        clear_row(out[n])
        for i in range(lengths[n]):
            add_scaled_row(out[n], memory[start_offsets[n] + stride * i], weights[i])


@kernel
def backward(
    arguments: AttentionArguments, d_out: Floats, d_queries: Floats, d_memory: Floats
) -> None:
    """Backpropagate `d_out` (Q, D), accumulating into `d_queries` (Q, D) and `d_memory` (N, D)."""
    queries, memory, start_offsets, lengths, stride, weights = arguments
    for n in range(len(queries)):
        mean = np.float32(0)  # of the weights' gradients, under the attention distribution
        for i in range(lengths[n]):
            mean += weights[n, i] * _compute_dot(d_out[n], memory[start_offsets[n] + stride * i])
        for i in range(lengths[n]):
            row = start_offsets[n] + stride * i
            d_score = weights[n, i] * (_compute_dot(d_out[n], memory[row]) - mean)
            add_scaled_row(d_queries[n], memory[row], d_score)
            add_scaled_row(d_memory[row], d_out[n], weights[n, i])
            add_scaled_row(d_memory[row], queries[n], d_score)
