"""The autoregressive loop, which feeds each sampled token back as the next input."""

from functools import partial
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, Ints
from charrnn.backends.base import ActiveSamples, DecodingStep, SamplingFilters, SamplingLoop
from charrnn.nn.contexts import ContextDropout, ContextHead, ContextLanguageNetwork
from charrnn.nn.dropout import Dropout
from charrnn.nn.embedding import Embedding
from charrnn.nn.encoder import Encoder
from charrnn.nn.head import Head
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.linear import Linear
from charrnn.nn.recurrent import RecurrentLayer
from charrnn.nn.stack import RecurrentStack


def create_sampling_loop(
    network: LanguageNetwork, banned_ids: list[int], allow_quantization: bool
) -> SamplingLoop:
    """Return the back end's fused loop if it can run `network`, and the generic loop otherwise.

    `banned_ids` are never sampled. `allow_quantization` lets a fused loop quantize its matmuls.
    """
    encoder = network.encoder
    linears = [
        (layer.weight, layer.bias.value)
        for layer in network.iter_layers()
        if isinstance(layer, Linear)
    ]
    stepper = DecodingStep(
        network.predict_logits, encoder.cell, encoder.embedding.weight, linears, banned_ids
    )
    if isinstance(network, ContextLanguageNetwork):
        history = np.zeros((1, network.order), np.float32)
        stepper = stepper._replace(contexts=network.head.build_arguments(history))
    if is_fusable(network) and (
        fused := network.backend.build_sampling_loop(stepper, allow_quantization)
    ):
        return fused
    return partial(_run_generic_loop, stepper)


def is_fusable(network: LanguageNetwork) -> bool:
    """Return whether `network` has exactly the layers and parameters that a fused loop computes.

    A fused loop reads the weights directly and calls no layer, so it would silently skip anything
    else. Subclasses do not qualify, because they may override the computation.
    """
    depth = len(network.encoder.rnn.dropouts)
    has_contexts = type(network) is ContextLanguageNetwork
    expected_types = [
        ContextLanguageNetwork if has_contexts else LanguageNetwork,
        *(Encoder, Embedding, RecurrentStack),
        *(RecurrentLayer, Linear, Linear) * depth,
        *(Dropout,) * depth,
        *((ContextHead, Linear, ContextDropout) if has_contexts else (Head, Linear)),
    ]
    expected_parameter_count = 1 + 2 * expected_types.count(Linear) + has_contexts
    actual_types = [type(layer) for layer in network.iter_layers()]
    return (
        actual_types == expected_types and len(network.get_parameters()) == expected_parameter_count
    )


def _run_generic_loop(
    stepper: DecodingStep,
    streams: ActiveSamples,
    filters: SamplingFilters,
    position: int,
    output_ids: Ints,
) -> int:
    """Implement `SamplingLoop` through `stepper.step`, which works for any network."""
    state, last_ids, state_indices, keys, batch_indices = streams
    shares_states = len(state_indices) > 0
    for t in range(output_ids.shape[1]):
        logits, state[:] = stepper.step(last_ids, state)
        logits[:, stepper.banned_ids] = -np.inf
        uniforms = rng.draw_uniform(keys, np.full(1, position + t, np.uint64))
        ids = _sample_ids(logits[state_indices] if shares_states else logits, filters, uniforms)
        output_ids[batch_indices, t] = ids
        if shares_states:
            break
        last_ids[:] = ids
        # Move the unfinished samples to the front of the caller's arrays.
        active_rows = np.flatnonzero(ids != filters.end_id)
        arrays: list[Any] = [state, last_ids, keys, batch_indices]
        for array in arrays:
            array[: len(active_rows)] = array[active_rows]
        state, last_ids, keys, batch_indices = (array[: len(active_rows)] for array in arrays)
        if not len(active_rows):
            break
    return len(keys)


def _sample_ids(logits: Floats, filters: SamplingFilters, uniforms: Floats) -> Ints:
    """Sample an id for each row of `logits` (B, V), by inverting its CDF at `uniforms` (B,)."""
    cumulative = np.cumsum(filter_probabilities(logits, filters), axis=1, dtype=float)
    return (cumulative > uniforms[:, None] * cumulative[:, -1:]).argmax(axis=1)


def filter_probabilities(logits: Floats, filters: SamplingFilters) -> Floats:
    """Return the probabilities (B, V) after temperature, top-k, top-p and min-p, in that order."""
    weights = np.exp(
        (logits - logits.max(axis=1, keepdims=True)) * min(filters.inverse_temperature, 1e20)
    )
    if filters.top_k or filters.top_p < 1:
        descending = -np.sort(-weights, axis=1)
        is_top_k = descending >= descending[:, filters.top_k - 1, None]
        cumulative = np.cumsum(descending * is_top_k, axis=1)
        cutoff_ranks = (cumulative >= filters.top_p * cumulative[:, -1:]).argmax(axis=1)
        weights *= weights >= np.take_along_axis(descending, cutoff_ranks[:, None], 1)
    if filters.min_p:
        weights *= weights >= filters.min_p
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)
