"""The logits of a context table. `backends/base.py` documents the parameters."""

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.backends.base import ContextArguments
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_emitter, register_helper
from charrnn.backends.cpu.codegen.vectors import Array, Value
from charrnn.data.contexts import (
    COUNT_BITS,
    KEY,
    MAX_LEVEL_COUNT,
    MIN_CONTEXT_COUNT,
    MIN_ORDER,
    OFFSET,
    TOTAL,
    ContextTable,
    extend_hash,
    get_weight_rows,
)

_ONE = np.uint64(1)

register_helper(extend_hash)
register_helper(get_weight_rows)


@register_helper
def push_token(history: Floats, symbol: int) -> None:
    """Insert `symbol` at the front of `history` (K,), and drop its oldest token."""
    token = np.float32(symbol + 1)
    for k in range(len(history)):
        history[k], token = token, history[k]


@kernel
def extend_history(
    out: Floats, ids: Ints, mask: Bools, initial: Floats, state_indices: Ints, history: Floats
) -> None:
    """`initial` (n, K) is empty if a reset clears the history."""
    for t in range(len(mask)):
        for b in range(len(history)):
            if mask[t, b]:
                for k in range(history.shape[1]):
                    history[b, k] = initial[state_indices[t, b], k] if len(initial) else 0
            push_token(history[b], ids[t, b])
            for k in range(history.shape[1]):
                out[t * len(history) + b, k] = history[b, k]


@register_emitter()
def _prefetch(vector: Array, index: Value) -> None:
    vector.prefetch(index)


@register_helper
def _get_bucket(table: ContextTable, key: int) -> np.uint64:
    return np.uint64(key * (len(table.bucket_offsets) - 1) >> 32)


@register_helper
def _prefetch_contexts(table: ContextTable, history: Floats, stage: int) -> None:
    """Prefetch the buckets (`stage` 0), rows (1) or entries (2) that `history` (K,) will read."""
    key = 0
    for k in range(len(history)):
        key = extend_hash(key, np.int64(history[np.uint64(k)]))
        bucket = _get_bucket(table, key)
        if stage == 0:
            _prefetch(table.bucket_offsets, np.int64(bucket))
        elif stage == 1:
            _prefetch(table.rows[table.bucket_offsets[bucket]], 0)
        else:
            _prefetch(table.entries, np.int64(table.rows[table.bucket_offsets[bucket], OFFSET]))


@register_helper
def _get_level(table: ContextTable, count: int | np.int64) -> np.int64:
    return np.int64(table.levels[np.uint64(min(count, MAX_LEVEL_COUNT))])


@register_helper
def visit_entries(
    table: ContextTable,
    weights: Floats,
    history: Floats,
    gates: Floats,
    excluded_id: int,
    logits: Floats,
    is_backward: bool,
) -> None:
    """Add one position's `weights` to `logits` (V,) or, if `is_backward`, the transpose of that.

    Indices are unsigned, because Numba tests a signed one for wraparound.
    """
    key = 0
    for order in range(1, len(history) + 1):
        token = np.int64(history[np.uint64(order - 1)])
        key = extend_hash(key, token)
        if order < MIN_ORDER or not gates[np.uint64(order - MIN_ORDER)]:
            continue
        gate = gates[np.uint64(order - MIN_ORDER)]
        bucket = _get_bucket(table, key)
        row = np.uint64(table.bucket_offsets[bucket])
        stop_row = np.uint64(table.bucket_offsets[bucket + _ONE])
        while row < stop_row and table.rows[row, KEY] != key:
            row += _ONE
        if not token or row == stop_row:
            continue
        start = np.uint64(table.rows[row, OFFSET])
        stop = np.uint64(table.rows[row + _ONE, OFFSET])
        excluded_count = 0
        if excluded_id >= 0:
            for index in range(start, stop):
                entry = np.int64(table.entries[index])
                excluded_count += (entry & MAX_LEVEL_COUNT) * (entry >> COUNT_BITS == excluded_id)
        total = np.int64(table.rows[row, TOTAL]) - (excluded_count > 0)
        if total < MIN_CONTEXT_COUNT:
            continue
        total_level = _get_level(table, total)
        distinct_level = _get_level(table, np.int64(stop - start) - (excluded_count == 1))
        first_index, second_index = get_weight_rows(order, total_level, distinct_level)
        first_row = weights[np.uint64(first_index)]
        second_row = weights[np.uint64(second_index)]
        for index in range(start, stop):
            entry = np.int64(table.entries[index])
            count = (entry & MAX_LEVEL_COUNT) - (entry >> COUNT_BITS == excluded_id)
            symbol = np.uint64(entry >> COUNT_BITS)
            level = np.uint64(table.levels[np.uint64(count)])
            relative_level = np.uint64(total_level) - level
            if not count:
                continue
            if is_backward:
                gradient = gate * logits[symbol]
                first_row[relative_level] += gradient
                second_row[level] += gradient
            else:
                logits[symbol] += gate * (first_row[relative_level] + second_row[level])


@register_helper
def _visit_positions(
    arguments: ContextArguments, weights: Floats, logits: Floats, is_backward: bool
) -> None:
    table, _, histories, gates, excluded_ids = arguments
    for n in range(len(logits)):
        # A lookup is three dependent reads. Each is prefetched one position before the next.
        if n + 3 < len(logits):
            _prefetch_contexts(table, histories[n + 3], 0)
            _prefetch_contexts(table, histories[n + 2], 1)
            _prefetch_contexts(table, histories[n + 1], 2)
        history = histories[n]
        visit_entries(table, weights, history, gates[n], excluded_ids[n], logits[n], is_backward)


@kernel
def forward(arguments: ContextArguments, logits: Floats) -> None:
    _visit_positions(arguments, arguments.weights, logits, False)


@kernel
def backward(arguments: ContextArguments, d_logits: Floats, d_weights: Floats) -> None:
    _visit_positions(arguments, d_weights, d_logits, True)
