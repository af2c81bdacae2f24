"""One layer's forward and backward loops over time, compiled around any cell's equations."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from charrnn.arrays import FLOATS_PER_CACHE_LINE, Bools, Floats, Ints
from charrnn.backends.base import Recurrence
from charrnn.backends.buffers import Buffers
from charrnn.backends.cpu.codegen import host
from charrnn.backends.cpu.codegen.flow import emit_vector_loop
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_emitter
from charrnn.backends.cpu.codegen.vectors import Array, Value
from charrnn.backends.cpu.kernels.gemm import GemmContext, call_gemm
from charrnn.backends.cpu.kernels.packing import PackedMatrix
from charrnn.backends.cpu.kernels.rows import add_row, clear_row, copy_row
from charrnn.cells import Cell

_PREFETCH_ROW_DISTANCE = 2


def forward(
    layer: Recurrence,
    weight: PackedMatrix,
    from_input: Floats,
    state: Floats,
    outputs: Floats,
    buffers: Buffers,
) -> None:
    """Run `layer` over a window, with W_hhᵀ packed as `weight`. See `forward_through_time`."""
    cell, _, bias, resets, input_indices, saved_activations, is_reversed = layer
    reset_mask, initial_states, state_indices, _ = resets
    if initial_states is None:
        initial_states = np.zeros_like(state[:1])
        state_indices = np.zeros(reset_mask.shape, np.int64)
    _build_forward_kernel(cell)(
        from_input,
        np.arange(reset_mask.size) if input_indices is None else input_indices,
        reset_mask,
        initial_states,
        state_indices,
        weight.panels,
        bias[None],
        state,
        buffers.get_matrix("from state", len(state), len(bias)),
        saved_activations,
        outputs,
        GemmContext.from_operand(weight, buffers),
        int(is_reversed),
    )


def backward(
    layer: Recurrence,
    weight: PackedMatrix,
    d_outputs: Floats,
    d_state: Floats,
    d_gate_sums: Floats,
    buffers: Buffers,
) -> None:
    """Backpropagate through `layer`, with W_hh packed as `weight`. See `backward_through_time`."""
    cell, _, _, resets, input_indices, saved_activations, is_reversed = layer
    reset_mask, _, state_indices, d_initial_states = resets
    sum_indices = np.zeros(len(d_outputs), np.int64) if input_indices is None else input_indices
    if d_initial_states is None:
        d_initial_states = d_state[:0]
        state_indices = sum_indices[None]  # never read; it only has the required type
    _build_backward_kernel(cell)(
        d_outputs,
        reset_mask,
        d_initial_states,
        state_indices,
        weight.panels,
        d_state,
        saved_activations,
        sum_indices,
        d_gate_sums,
        GemmContext.from_operand(weight, buffers),
        int(is_reversed),
    )


class _UnitBlock:
    """One vector of adjacent hidden units, in rows that consist of slots of H elements."""

    # Two registers wide: the equations are long dependency chains, so one would be latency-bound.
    LANES = 2 * host.LANES

    def __init__(self, first_unit: Value, mask: Any, hidden_size: Value) -> None:
        self.first_unit = first_unit
        self.mask = mask
        self.hidden_size = hidden_size

    @classmethod
    def emit_loop(cls, hidden_size: Value) -> Iterator["_UnitBlock"]:
        """Emit a loop over all `hidden_size` units."""
        for first_unit, mask in emit_vector_loop(hidden_size, cls.LANES):
            yield cls(first_unit, mask, hidden_size)

    def load(self, row: Array, slot_count: int, first_slot: int = 0) -> tuple[Value, ...]:
        row = row.with_lanes(self.LANES)
        slots = range(first_slot, first_slot + slot_count)
        return tuple(row.load(self._get_index(slot), mask=self.mask) for slot in slots)

    def store(self, row: Array, values: tuple[Any, ...], first_slot: int = 0) -> None:
        for slot, value in enumerate(values, first_slot):
            row.with_lanes(self.LANES).store(value, self._get_index(slot), mask=self.mask)

    def accumulate(self, row: Array, values: tuple[Any, ...]) -> None:
        totals = self.load(row, len(values))
        self.store(row, tuple(total + value for total, value in zip(totals, values, strict=True)))

    def prefetch(self, row: Array, slot_count: int, row_distance: int) -> None:
        """Prefetch these units in another row. Slots are too short for the hardware prefetcher."""
        for slot in range(slot_count):
            for offset in range(0, self.LANES, FLOATS_PER_CACHE_LINE):
                row.prefetch(self._get_index(slot) + offset + row.shape[0] * row_distance)

    def _get_index(self, slot: int) -> Value:
        return self.hidden_size * slot + self.first_unit


@cache
def build_cell_step(cell: Cell) -> Callable[..., None]:
    """Return an emitter for the forward equations of `cell`, over one batch row."""

    def step_forward(
        from_input: Array,  # (G * H,): W_ih x + b_ih
        from_state: Array,  # (G * H,): W_hh h + b_hh
        state: Array,  # (S * H,), updated in place
        saved_activations: Array,  # (slots * H,), or empty to save nothing
    ) -> None:
        for units in _UnitBlock.emit_loop(state.shape[0] // cell.state_count):
            old_state = units.load(state, cell.state_count)
            input_gates = units.load(from_input, cell.gate_count)
            state_gates = units.load(from_state, cell.gate_count)
            new_state, saved = cell.forward(input_gates, state_gates, old_state)
            units.store(state, new_state)
            units.prefetch(from_input, cell.gate_count, _PREFETCH_ROW_DISTANCE)
            with state.builder.if_then(saved_activations.shape[0].compare(">", 0)):
                units.store(saved_activations, old_state + saved)
                units.prefetch(
                    saved_activations, cell.state_count + cell.saved_count, _PREFETCH_ROW_DISTANCE
                )

    return register_emitter()(step_forward)


@cache
def _build_forward_kernel(cell: Cell) -> Callable[..., None]:
    step_forward = build_cell_step(cell)

    def forward_through_time(
        from_input: Floats,  # (rows, G * H): W_ih x + b_ih
        input_indices: Ints,  # (N,): each token's row of `from_input`
        reset_mask: Bools,  # (T, B)
        initial_states: Floats,  # (n, S * H)
        state_indices: Ints,  # (T, B): the row of `initial_states` that a reset loads
        panels: Floats,  # of W_hhᵀ
        bias: Floats,  # (1, G * H): b_hh
        state: Floats,  # (B, S * H), updated in place
        from_state: Floats,  # (B, G * H), scratch
        saved_activations: Floats,  # (N, slots * H), or (N, 0) to save nothing
        outputs: Floats,  # (N, H)
        gemm_context: GemmContext,
        is_reversed: int,
    ) -> None:
        step_count, batch_size = reset_mask.shape
        h = state[:, : outputs.shape[1]]
        for step in range(step_count):
            t = step_count - 1 - step if is_reversed else step
            for b in range(batch_size):
                if reset_mask[t, b]:
                    copy_row(state[b], initial_states[state_indices[t, b]])
            call_gemm(from_state, bias, h, panels, t, gemm_context)
            for b in range(batch_size):
                n = t * batch_size + b
                step_forward(
                    from_input[input_indices[n]], from_state[b], state[b], saved_activations[n]
                )
                copy_row(outputs[n], h[b])

    return kernel(forward_through_time, cell.name, cell.forward)


@cache
def _build_backward_kernel(cell: Cell) -> Callable[..., None]:
    input_slot, state_slot = cell.gradient_slots
    gate_count = cell.gate_count

    @register_emitter()
    def step_backward(
        d_output: Array, d_state: Array, saved_activations: Array, d_gate_sums: Array
    ) -> None:
        for units in _UnitBlock.emit_loop(d_output.shape[0]):
            units.prefetch(saved_activations, cell.slot_count, -_PREFETCH_ROW_DISTANCE)
            units.prefetch(d_output, 1, -_PREFETCH_ROW_DISTANCE)
            # h feeds both the next layer and the next time step, so their gradients are summed.
            d_h, *d_other_states = units.load(d_state, cell.state_count)
            d_new_state = (d_h + units.load(d_output, 1)[0], *d_other_states)
            old_state = units.load(saved_activations, cell.state_count)
            saved = units.load(saved_activations, cell.saved_count, cell.state_count)
            d_from_input, d_from_state, d_old_state = cell.backward(d_new_state, old_state, saved)
            d_gates = d_from_input + d_from_state if cell.has_separate_gradients else d_from_input
            units.store(saved_activations, d_gates, input_slot)
            units.accumulate(d_gate_sums, d_gates)
            units.store(d_state, d_old_state)

    def backward_through_time(
        d_outputs: Floats,  # (N, H)
        reset_mask: Bools,  # (T, B)
        d_initial_states: Floats,  # (n, S * H), accumulated; or empty
        state_indices: Ints,  # (T, B): each reset's row of `d_initial_states`
        panels: Floats,  # of W_hh
        d_state: Floats,  # (B, S * H): of the final state on entry, of the first on return
        saved_activations: Floats,  # (N, slots * H), overwritten with the gates' gradients
        sum_indices: Ints,  # (N,): each token's row of `d_gate_sums`
        d_gate_sums: Floats,  # (rows, G * H), or (rows, 2 * G * H) with the input side first
        gemm_context: GemmContext,
        is_reversed: int,
    ) -> None:
        step_count, batch_size = reset_mask.shape
        hidden_size = d_outputs.shape[1]
        d_h = d_state[:, :hidden_size]
        d_from_state = saved_activations[
            :, state_slot * hidden_size : (state_slot + gate_count) * hidden_size
        ]
        for row in d_gate_sums:
            clear_row(row)
        for step in range(step_count):
            t = step if is_reversed else step_count - 1 - step
            for b in range(batch_size - 1, -1, -1):
                n = t * batch_size + b
                step_backward(
                    d_outputs[n], d_state[b], saved_activations[n], d_gate_sums[sum_indices[n]]
                )
            d_step_gates = d_from_state[t * batch_size : (t + 1) * batch_size]
            call_gemm(d_h, d_h, d_step_gates, panels, t, gemm_context)
            for b in range(batch_size):
                if reset_mask[t, b]:  # no gradient flows across a reset
                    if len(d_initial_states):
                        add_row(d_initial_states[state_indices[t, b]], d_state[b])
                    clear_row(d_state[b])

    return kernel(backward_through_time, cell.name, cell.backward)
