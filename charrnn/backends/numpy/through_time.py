"""One layer's loop over time, and backpropagation through it, for any cell."""

from typing import Any

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.base import Recurrence


class CellArray(np.ndarray):
    """An array with the methods that cells call."""

    tanh, exp, sqrt = (lambda x: np.tanh(x)), (lambda x: np.exp(x)), (lambda x: np.sqrt(x))


def _split_columns(matrix: Floats, part_count: int) -> tuple[Any, ...]:
    return tuple(np.hsplit(matrix.view(CellArray), part_count))


def forward(layer: Recurrence, from_input: Floats, state: Floats, outputs: Floats) -> None:
    """Fill `outputs` (N, H) from `from_input` (N, G * H), and advance `state` (B, S * H)."""
    cell, weight, bias, resets, input_indices, activations, is_reversed = layer
    h = state[:, : outputs.shape[1]]
    for t, is_reset in list(enumerate(resets.mask))[:: -1 if is_reversed else 1]:
        rows = slice(t * len(state), (t + 1) * len(state))
        state[is_reset] = 0
        if resets.initial_states is not None and resets.state_indices is not None:
            state[is_reset] = resets.initial_states[resets.state_indices[t, is_reset]]
        input_rows = rows if input_indices is None else input_indices[rows]
        input_gates = _split_columns(from_input[input_rows], cell.gate_count)
        state_gates = _split_columns(h @ weight.value.T + bias, cell.gate_count)
        old = _split_columns(state, cell.state_count)
        new, saved = cell.forward(input_gates, state_gates, old)
        if activations.size:
            activations[rows, : len(old + saved) * h.shape[1]] = np.hstack(old + saved)
        state[:] = np.hstack(new)
        outputs[rows] = h


def backward(layer: Recurrence, d_outputs: Floats, d_state: Floats, d_gate_sums: Floats) -> None:
    """Backpropagate `d_outputs` (N, H) and `d_state` (B, S * H) to the gates and initial state."""
    cell, weight, _, resets, input_indices, activations, is_reversed = layer
    d_h = d_state[:, : d_outputs.shape[1]]
    _, d_from_input, d_from_state = cell.split_activations(activations)
    for t, is_reset in list(enumerate(resets.mask))[:: 1 if is_reversed else -1]:
        rows = slice(t * len(d_state), (t + 1) * len(d_state))
        d_h += d_outputs[rows]  # h is an input of both the next layer and the next step
        slots = _split_columns(activations[rows].copy(), cell.slot_count)
        d_new = _split_columns(d_state.copy(), cell.state_count)
        old, saved = slots[: cell.state_count], slots[cell.state_count :][: cell.saved_count]
        *d_gates, d_old = cell.backward(d_new, old, saved)
        d_from_input[rows], d_from_state[rows] = map(np.hstack, d_gates)
        d_state[:] = np.hstack(np.broadcast_arrays(*d_old, d_h)[:-1])
        d_h += d_from_state[rows] @ weight.value  # the path through W_hh
        if resets.d_initial_states is not None and resets.state_indices is not None:
            np.add.at(resets.d_initial_states, resets.state_indices[t, is_reset], d_state[is_reset])
        d_state[is_reset] = 0  # no gradient crosses a reset

    d_gate_sums[:] = 0
    indices = np.zeros(len(activations), int) if input_indices is None else input_indices
    np.add.at(d_gate_sums, indices, activations[:, d_state.shape[1] :][:, : d_gate_sums.shape[1]])
