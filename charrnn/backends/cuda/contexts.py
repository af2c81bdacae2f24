"""The logits of a context table. `backends/base.py` documents the parameters."""

from collections.abc import Iterator
from typing import Any

from charrnn.backends.cuda.rows import add_exactly
from charrnn.backends.cuda.tracing import (
    Array,
    Value,
    Variable,
    grid_stride_range,
    select,
    trace_range,
    when,
)
from charrnn.data.contexts import (
    COUNT_BITS,
    KEY,
    MAX_LEVEL_COUNT,
    MIN_CONTEXT_COUNT,
    MIN_ORDER,
    OFFSET,
    extend_hash,
    get_weight_rows,
)


def extend_history(
    out: Array, ids: Array, mask: Array, initial: Array, state_indices: Array, history: Array
) -> None:
    """One thread takes each batch row. `initial` (n, K) is empty if a reset clears the history."""
    for b in grid_stride_range(history.rows):
        for t in trace_range(0, mask.rows):
            token = Variable((ids[t, b] + 1).cast("float"))
            source = state_indices.get(initial.rows > 0, (t, b), 0)
            for k in trace_range(0, history.columns):
                reset_token = initial.get(mask[t, b] & (initial.rows > 0), (source, k), 0.0)
                older_token = select(mask[t, b], reset_token, history[b, k])
                history[b, k] = token
                out[t * history.rows + b, k] = token
                token.set(older_token)


def forward(arguments: Any, logits: Array) -> None:
    for n in grid_stride_range(logits.rows):
        for symbol, gate, first, second in _visit_entries(arguments, n):
            logits[n, symbol] += gate * (arguments.weights[first] + arguments.weights[second])


def backward(arguments: Any, d_logits: Array, weight_sums: Array) -> None:
    """Accumulate the gradient of the weights into the fixed-point `weight_sums`."""
    for n in grid_stride_range(d_logits.rows):
        for symbol, gate, first, second in _visit_entries(arguments, n):
            add_exactly(weight_sums, first, gate * d_logits[n, symbol])
            add_exactly(weight_sums, second, gate * d_logits[n, symbol])


def _visit_entries(arguments: Any, n: Value) -> Iterator[tuple[Value, Value, Any, Any]]:
    """Emit the loops over position `n`'s entries. Yield a symbol, a gate and two weight indices."""
    table, _, histories, gates, excluded_ids = arguments
    key = Variable(0, "long long")
    for order in trace_range(1, histories.columns + 1):
        token = histories[n, order - 1].cast("long long")
        key.set(extend_hash(key, token))
        bucket = key * (table.bucket_offsets.rows - 1) >> 32
        start, stop = (table.bucket_offsets[bucket + i].cast("int") for i in range(2))
        for context in trace_range(start, stop):
            with when((order >= MIN_ORDER) & (token > 0) & key.equals(table.rows[context, KEY])):
                gate = gates[n, order - MIN_ORDER]
                for symbol, first, second in _visit_context(table, context, order, excluded_ids[n]):
                    yield symbol, gate, first, second


def _visit_context(
    table: Any, context: Value, order: Value, excluded_id: Value
) -> Iterator[tuple[Value, Any, Any]]:
    """Emit the loop over the successors of `context`. Yield a symbol and two weight indices."""
    start, stop = (table.rows[context + i, OFFSET].cast("int") for i in range(2))

    def get_count(entry: Value) -> Value:
        count = (table.entries[entry] & MAX_LEVEL_COUNT).cast("long long")
        return count - excluded_id.equals(table.entries[entry] >> COUNT_BITS)

    def get_level(count: Value) -> Value:
        return table.levels[select(count < MAX_LEVEL_COUNT, count, MAX_LEVEL_COUNT)].cast("int")

    total = Variable(0, "long long")
    distinct_count = Variable(0, "long long")
    for entry in trace_range(start, stop):
        total.add(count := get_count(entry))
        distinct_count.add(count > 0)
    for entry in trace_range(start, stop):
        with when(((count := get_count(entry)) > 0) & (total >= MIN_CONTEXT_COUNT)):
            level = get_level(count)
            total_level = get_level(total)
            first_row, second_row = get_weight_rows(order, total_level, get_level(distinct_count))
            symbol = table.entries[entry] >> COUNT_BITS
            yield symbol, (first_row, total_level - level), (second_row, level)
