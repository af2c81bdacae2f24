"""The logits of a context table. `base.py` documents the parameters."""

from collections.abc import Iterator

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import ContextArguments, Resets
from charrnn.data.contexts import (
    COUNT_BITS,
    MIN_ORDER,
    WeightIndices,
    extend_hash,
    get_weight_indices,
)


def extend_history(out: Floats, ids: Ints, resets: Resets, history: Floats) -> None:
    batch_size = len(history)
    for t, mask in enumerate(resets.mask):
        history[mask] = 0
        if resets.initial_states is not None and resets.state_indices is not None:
            history[mask] = resets.initial_states[resets.state_indices[t, mask]]
        history[:] = np.column_stack([ids[t] + 1, history[:, :-1]])
        out[t * batch_size : (t + 1) * batch_size] = history


def forward(arguments: ContextArguments, logits: Floats) -> None:
    for rows, symbols, gates, indices in _find_entries(arguments):
        logits[rows, symbols] += gates * sum(arguments.weights[index] for index in indices)


def backward(arguments: ContextArguments, d_logits: Floats, d_weights: Floats) -> None:
    for rows, symbols, gates, indices in _find_entries(arguments):
        for index in indices:
            np.add.at(d_weights, index, gates * d_logits[rows, symbols])


def _find_entries(
    arguments: ContextArguments,
) -> Iterator[tuple[Ints, Ints, Floats, list[WeightIndices]]]:
    """For each order, yield every matching entry's batch row, symbol, gate and weight indices."""
    table, _, histories, gates, excluded_ids = arguments
    hashes = np.zeros(len(histories), np.int64)
    for order, tokens in enumerate(histories.T.astype(np.int64), 1):
        hashes = extend_hash(hashes, tokens)
        if order < MIN_ORDER or not len(table.keys):
            continue
        contexts = np.searchsorted(table.keys, hashes.astype(np.uint32)) % len(table.keys)
        starts = table.offsets[contexts].astype(np.int64)
        lengths = (table.offsets[contexts + 1] - starts) * (table.keys[contexts] == hashes)
        lengths[tokens == 0] = 0
        rows = np.repeat(np.arange(len(hashes)), lengths)
        entries = np.arange(len(rows)) + (starts - lengths.cumsum() + lengths)[rows]
        symbols, counts = np.divmod(table.entries[entries].astype(np.int64), 1 << COUNT_BITS)
        counts -= symbols == excluded_ids[rows]
        is_kept, indices = get_weight_indices(table, order, rows, counts)
        rows = rows[is_kept]
        yield rows, symbols[is_kept], gates[rows, order - MIN_ORDER], indices
