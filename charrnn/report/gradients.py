"""Backpropagates single predictions through time, for gradient flow and input attribution."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.report.probe import Activations, Probe

MAX_FLOW_PREDICTIONS = 64
MAX_ATTRIBUTED_PREDICTIONS = 200
CONTEXT_LENGTH = 50
MIN_NORM = 1e-30


class Attribution(NamedTuple):
    """The contribution of each preceding character to the losses of N predictions."""

    positions: Ints  # (N,): of the predictions, in descending order of loss
    # (N, CONTEXT_LENGTH): column d is for the character d + 1 earlier; NaN before the text's start.
    bits: Floats


class GradientFlow(NamedTuple):
    """Median gradient norms by distance from the prediction."""

    prediction_count: int  # the sample size of the medians
    layer_norms: Floats  # (distances, L)
    total_norms: Floats  # (distances,): with respect to all layers' states together


def compute_gradient_flow(probe: Probe, activations: Activations, depth: int) -> GradientFlow:
    """Return the median norm of a loss's gradient with respect to the `depth` preceding states.

    Distance 1 is the initial state of the step that made the prediction.
    """
    steps = np.arange(len(activations.bits))
    steps_since_reset = steps - np.maximum.accumulate(steps * activations.window.resets)
    min_context = min(depth, np.quantile(steps_since_reset, 0.8))
    candidates = np.flatnonzero(steps_since_reset >= min_context)
    indices = np.linspace(0, len(candidates) - 1, MAX_FLOW_PREDICTIONS).astype(int)
    positions = np.unique(candidates[indices])
    medians = []
    for d_state, _, _, is_active in _backpropagate(probe, activations, positions, depth):
        if is_active.sum() < max(1, len(positions) // 8):
            break
        norms = np.linalg.norm(d_state[is_active].astype(float), axis=2)
        medians.append([*np.median(norms, axis=0), np.median(np.linalg.norm(norms, axis=1))])
    clamped = np.maximum(np.reshape(medians, (-1, probe.architecture.layers + 1)), MIN_NORM)
    return GradientFlow(len(positions), clamped[:, :-1], clamped[:, -1])


def compute_attribution(probe: Probe, activations: Activations, losses: Floats) -> Attribution:
    """Return gradient-times-input attributions for the predictions with the largest `losses`.

    To first order, a score is the bits that a character added to the loss, relative to a
    baseline of the text's mean embedding. The first prediction of a text has no context, and is
    omitted.
    """
    inputs, _, resets = activations.window
    ranked_positions = np.argsort(-losses, kind="stable")
    positions = ranked_positions[~resets[ranked_positions]][:MAX_ATTRIBUTED_PREDICTIONS]
    centered_embedding = probe.embedding - probe.embedding[inputs].mean(axis=0)
    bits = np.full((len(positions), CONTEXT_LENGTH), np.nan, np.float32)
    gradients = _backpropagate(probe, activations, positions, CONTEXT_LENGTH)
    for lag, (_, d_x, steps, is_active) in enumerate(gradients):
        nats = (d_x * centered_embedding[inputs[steps]]).sum(axis=1)
        bits[is_active, lag] = nats[is_active] / math.log(2)
    return Attribution(positions, bits)


def _backpropagate(
    probe: Probe, activations: Activations, positions: Ints, depth: int
) -> Iterator[tuple[Floats, Floats, Ints, Bools]]:
    """Backpropagate the loss at each of `positions`, as one batch row, for up to `depth` steps.

    Each step yields the gradients of its previous state and of its input embedding, each row's
    step index, and a mask of the rows that have not yet reached the start of their text.
    """
    if not len(positions):
        return
    inputs, targets, resets = activations.window
    d_state = probe.compute_loss_gradient(activations.outputs[positions], targets[positions])
    is_active = np.ones(len(positions), bool)
    for lag in range(depth):
        steps = np.maximum(positions - lag, 0)
        state = activations.previous_states[steps]
        d_state, d_x = probe.backward_step(inputs[steps], state, resets[steps], d_state)
        is_active = is_active & ~resets[steps]
        if not is_active.any():
            return
        yield d_state, d_x, steps, is_active
