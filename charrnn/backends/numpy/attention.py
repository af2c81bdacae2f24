"""Dot-product attention (Luong et al., 2015). `base.py` documents the parameters."""

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.backends.base import AttentionArguments


def _compute_memory_indices(arguments: AttentionArguments) -> tuple[Ints, Bools]:
    """Return each query's memory rows, (Q, maximum length), and the mask that excludes padding."""
    positions = np.arange(arguments.weights.shape[1])
    is_valid = positions < arguments.lengths[:, None]
    return (arguments.start_offsets[:, None] + arguments.stride * positions) * is_valid, is_valid


def forward(arguments: AttentionArguments, out: Floats) -> None:
    queries, memory, *_, weights = arguments
    indices, is_valid = _compute_memory_indices(arguments)
    scores = np.where(is_valid, np.einsum("qd,qtd->qt", queries, memory[indices]), -1e30)
    weights[:] = np.exp(scores - scores.max(axis=1, keepdims=True)) * is_valid
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)  # the sum is 0 for length 0
    out[:] = np.einsum("qt,qtd->qd", weights, memory[indices])


def backward(
    arguments: AttentionArguments, d_out: Floats, d_queries: Floats, d_memory: Floats
) -> None:
    queries, memory, *_, weights = arguments
    indices = _compute_memory_indices(arguments)[0]
    d_weights = np.einsum("qd,qtd->qt", d_out, memory[indices])
    d_scores = weights * (d_weights - (weights * d_weights).sum(axis=1, keepdims=True))
    d_queries += np.einsum("qt,qtd->qd", d_scores, memory[indices])
    # Each memory row has a gradient as a value and another as a key.
    d_rows = weights[:, :, None] * d_out[:, None] + d_scores[:, :, None] * queries[:, None]
    np.add.at(d_memory, indices, d_rows)
