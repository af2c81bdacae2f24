"""Compares a back end with a reference, on a small training step that uses every operation."""

from typing import Any

import numpy as np

from charrnn.arrays import Floats, to_host
from charrnn.backends.base import AttentionArguments, Backend, Recurrence, Resets, Weight
from charrnn.cells import CELLS, Cell
from charrnn.cells.cell import Number, Numbers

TOLERANCES = {"float32": 2e-4, "auto": 2e-2}  # by precision; relative to a result's largest element
_BATCH_SIZE = 5
_HIDDEN_SIZE = 19
_SYMBOL_COUNT = 7
_SEQUENCE_LENGTHS = 2, 6  # a back end may use another kernel for short sequences


def find_mismatch(backend: Backend, reference: Backend) -> str | None:
    """Describe the first result of `backend` that is out of tolerance, or return None."""
    cases = [(cell, length, "float32") for cell in CELLS.values() for length in _SEQUENCE_LENGTHS]
    cases.append((CELLS["lstm"], _SEQUENCE_LENGTHS[0], "auto"))
    for cell, length, precision in cases:
        actual_results = _compute_results(backend.with_precision(precision), cell, length)
        expected_results = _compute_results(reference.with_precision(precision), cell, length)
        for name, expected in expected_results.items():
            error = np.abs(actual_results[name] - expected).max() / np.abs(expected).max()
            if not error <= TOLERANCES[precision]:  # also true for NaN
                return f"the {name} of a small {cell.name} has a relative error of {error:.1e}"
    return None


def _compute_results(backend: Backend, cell: Cell, sequence_length: int) -> dict[str, Floats]:
    """Return the results of a third step, which is replayed with other inputs than the second."""
    generator = np.random.default_rng(0)
    row_count = sequence_length * _BATCH_SIZE
    gate_width = cell.gate_count * _HIDDEN_SIZE
    buffers = backend.create_buffers()

    def draw_array(*shape: int) -> Floats:
        return backend.to_device(generator.uniform(-0.5, 0.5, shape).astype(np.float32))

    input_table = draw_array(_SYMBOL_COUNT, gate_width)
    bias = draw_array(gate_width)
    initial_state = draw_array(_BATCH_SIZE, cell.state_count * _HIDDEN_SIZE)
    weight = Weight(draw_array(gate_width, _HIDDEN_SIZE))
    head_weight = Weight(draw_array(_SYMBOL_COUNT, _HIDDEN_SIZE))
    head_bias = draw_array(_SYMBOL_COUNT)
    ids = np.zeros(row_count, np.int64)
    reset_mask = np.zeros((sequence_length, _BATCH_SIZE), bool)
    key = np.ones(1, np.uint64)
    scale = np.array([0.5, 0.1], np.float32)

    activations = buffers.get_matrix("activations", row_count, cell.slot_count * _HIDDEN_SIZE)
    layer = Recurrence(cell, weight, bias, Resets(reset_mask), ids, activations)
    h, d_h, context, d_context = (
        buffers.get_matrix(name, row_count, _HIDDEN_SIZE)
        for name in ("h", "d_h", "context", "d_context")
    )
    times, batch_indices = np.divmod(np.arange(row_count), _BATCH_SIZE)
    attention_weights = buffers.get_matrix("attention", row_count, sequence_length)
    attention = AttentionArguments(
        h, h, batch_indices, times + 1, _BATCH_SIZE, attention_weights
    )  # causal
    logits = buffers.get_matrix("logits", row_count, _SYMBOL_COUNT)
    d_gate_sums = buffers.get_matrix("d_gate_sums", _SYMBOL_COUNT, 2 * gate_width)
    state = buffers.get_matrix("state", *initial_state.shape)
    d_state = buffers.get_matrix("d_state", *initial_state.shape)
    nats = draw_array(row_count)
    gradient = draw_array(gate_width, _HIDDEN_SIZE)
    squared_norms = draw_array(gate_width)
    d_queries = context  # reuses the buffer after the forward pass

    def run_step() -> None:
        backend.forward_through_time(
            layer, input_table, backend.gather_rows(state, initial_state), h
        )
        backend.apply_dropout(h, 0.25, key, 3, _BATCH_SIZE)
        backend.attention_forward(attention, context)
        backend.linear(logits, context, head_weight, head_bias)
        backend.cross_entropy(logits, ids, nats, scale)
        backend.gather_rows(d_h, backend.matmul(d_context, logits, head_weight))
        backend.attention_backward(
            attention, d_context, backend.gather_rows(d_queries, d_context), d_h
        )
        used_sums = d_gate_sums[:, : cell.gate_gradient_count * _HIDDEN_SIZE]
        backend.backward_through_time(
            layer, d_h, backend.gather_rows(d_state, initial_state), used_sums
        )
        previous_h, _, d_from_state = cell.split_activations(activations)
        backend.matmul_transposed(gradient, d_from_state, previous_h, False)
        backend.sum_row_squares(squared_norms, gradient)
        backend.apply_elementwise(_update_weight, [weight.value, gradient], scale[1:])

    captured_step = backend.capture_function(run_step)
    for _ in range(3):
        ids[:] = generator.integers(_SYMBOL_COUNT, size=row_count)
        key[:] = key + 1
        reset_mask[:] = generator.random(reset_mask.shape) < 0.2
        captured_step()
    results: dict[str, Any] = {
        "state": state,
        "loss": nats,
        "query gradient": d_queries,
        "state gradient": d_state,
        "input gradient": d_gate_sums,
        "gradient norm": squared_norms,
        "updated weight": weight.value,
    }
    return {name: to_host(result) for name, result in results.items()}


def _update_weight(weight: Number, gradient: Number, learning_rate: Number) -> Numbers:
    return (weight - learning_rate * gradient,)
