"""Kernels for the loss and for attention. One warp processes each row or query."""

from collections.abc import Callable
from typing import Any

from charrnn.backends.cuda.rows import add_exactly
from charrnn.backends.cuda.tracing import (
    LANE,
    WARP,
    Array,
    Value,
    Variable,
    lane_stride_range,
    maximum,
    reduce_lanes,
    select,
    synchronize,
    trace_range,
    warp_stride_range,
    when,
)

_MIN_FLOAT = -3e38


def _softmax(matrix: Array, n: Value, count: Value) -> tuple[Value, Value]:
    """Apply softmax to the first `count` elements of row `n`, in place.

    Return the largest logit, and the log of the sum of exp(logit - largest logit).
    """
    lane_max = Variable(_MIN_FLOAT)
    for j in lane_stride_range(count):
        lane_max.set(maximum(lane_max, matrix[n, j]))
    max_logit = reduce_lanes(lane_max, maximum)
    total = _sum_terms(count, lambda j: (matrix[n, j] - max_logit).exp())
    for j in lane_stride_range(count):
        matrix[n, j] = (matrix[n, j] - max_logit).exp() / total
    return max_logit, total.log()


def _sum_terms(count: Value, term: Callable[[Value], Value]) -> Value:
    """Return, in every lane, the sum of `term(j)` for j below `count`."""
    total = Variable(0.0)
    for j in lane_stride_range(count):
        total.add(term(j))
    return reduce_lanes(total)


def _dot(left: Array, n: Value, right: Array, row: Value) -> Value:
    return _sum_terms(left.columns, lambda j: left[n, j] * right[row, j])


def cross_entropy(logits: Array, targets: Array, nats: Array, scale: Array) -> None:
    for n in warp_stride_range(logits.rows):
        target = targets[n]
        target_logit = logits.get(target >= 0, (n, target), 0.0)
        synchronize("warp")  # before another lane overwrites that logit
        max_logit, log_total = _softmax(logits, n, logits.columns)
        with when(LANE.equals(0)):
            nats[n] = select(target >= 0, log_total + (max_logit - target_logit), 0.0)
        with when(scale[0] > 0):
            for j in lane_stride_range(logits.columns):
                expected = scale[1] / logits.columns + select(target.equals(j), 1 - scale[1], 0.0)
                logits[n, j] = select(target >= 0, (logits[n, j] - expected) * scale[0], 0.0)


def attention_forward(arguments: Any, out: Array) -> None:
    queries, memory, start_offsets, lengths, stride, weights = arguments
    for n in warp_stride_range(queries.rows):
        start = start_offsets[n]
        length = lengths[n]
        for i in trace_range(0, length):
            score = _dot(queries, n, memory, start + stride * i)
            with when(LANE.equals(i % WARP)):
                weights[n, i] = score
        _softmax(weights, n, length)
        for i in trace_range(length + LANE, weights.columns, WARP):
            weights[n, i] = 0.0
        synchronize("warp")
        for j in lane_stride_range(out.columns):
            total = Variable(0.0)
            for i in trace_range(0, length):
                total.add(weights[n, i] * memory[start + stride * i, j])
            out[n, j] = total


def attention_backward(arguments: Any, d_out: Array, d_queries: Array, memory_sums: Array) -> None:
    """Accumulate into `d_queries`, and the memory's gradient into fixed-point `memory_sums`."""
    queries, memory, start_offsets, lengths, stride, weights = arguments
    for n in warp_stride_range(queries.rows):
        start = start_offsets[n]
        mean = Variable(0.0)
        for i in trace_range(0, lengths[n]):
            mean.add(weights[n, i] * _dot(d_out, n, memory, start + stride * i))
        for i in trace_range(0, lengths[n]):
            row = start + stride * i
            weight = weights[n, i]
            d_score = weight * (_dot(d_out, n, memory, row) - mean)
            for j in lane_stride_range(queries.columns):
                d_queries[n, j] += d_score * memory[row, j]
                add_exactly(memory_sums, (row, j), weight * d_out[n, j] + d_score * queries[n, j])
