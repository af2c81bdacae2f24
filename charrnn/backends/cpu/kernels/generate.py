"""The fused sampling loop: all layers, the head and the sampler, for many steps without Python."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, Ints
from charrnn.backends.base import ActiveSamples, SamplingFilters
from charrnn.backends.buffers import Buffers
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_helper
from charrnn.backends.cpu.kernels.categorical import sample_categorical
from charrnn.backends.cpu.kernels.contexts import push_token, visit_entries
from charrnn.backends.cpu.kernels.formats import NumberFormat
from charrnn.backends.cpu.kernels.gemm import GemmContext, call_gemm
from charrnn.backends.cpu.kernels.gemm_tiling import ROW_BLOCK
from charrnn.backends.cpu.kernels.packing import PackedMatrix
from charrnn.backends.cpu.kernels.recurrence import build_cell_step
from charrnn.backends.cpu.kernels.rows import copy_row
from charrnn.cells import Cell


class PackedNetwork(NamedTuple):
    """A network's packed matrices, stacked so that a kernel can index them by layer."""

    input_table: Floats  # (V, G * H): the first layer's W_ih x + b_ih for each symbol
    panels: Floats  # (2L - 1, ...): W_hh of layer 0, then W_ih and W_hh of each later layer
    biases: Floats  # (2L - 1, 1, G * H)
    head_panels: Floats
    head_bias: Floats  # (1, V)
    contexts: Any = 0  # `DecodingStep.contexts`, if it has any

    @classmethod
    def from_matrices(
        cls, input_table: Floats, matrices: list[PackedMatrix], biases: list[Floats]
    ) -> "PackedNetwork":
        """Stack `matrices` and `biases`, whose last elements belong to the head."""
        *layer_panels, head_panels = (matrix.panels for matrix in matrices)
        panels = Buffers().get_array("layers", len(layer_panels), *layer_panels[0].shape)
        np.stack(layer_panels, out=panels)
        layer_biases = np.stack(biases[:-1])[:, None]
        return cls(input_table, panels, layer_biases, head_panels, biases[-1][None])


class StepBuffers(NamedTuple):
    """The scratch arrays of one sampling step."""

    from_input: Floats  # (ROW_BLOCK, G * H)
    from_state: Floats  # (ROW_BLOCK, G * H)
    logits: Floats  # (B + 1, V); the last row is the copy that `sample_categorical` overwrites
    gemm_context: GemmContext

    @classmethod
    def allocate(
        cls, network: PackedNetwork, number_format: NumberFormat, row_count: int, buffers: Buffers
    ) -> "StepBuffers":
        """Take the arrays for `row_count` states from `buffers`."""
        vocabulary_size, gate_width = network.input_table.shape
        block_size = min(row_count, ROW_BLOCK)
        head = PackedMatrix(network.head_panels, number_format)
        return cls(
            buffers.get_matrix("from input", block_size, gate_width),
            buffers.get_matrix("from state", block_size, gate_width),
            buffers.get_matrix("logits", row_count + 1, vocabulary_size),
            GemmContext.from_operand(head, buffers),
        )


@register_helper
def _add_context_logits(contexts: Any, state: Floats, last_ids: Ints, logits: Floats) -> None:
    """Push `last_ids` into the histories of `state`, and add their n-gram logits."""
    table, weights, histories, gates, _ = contexts
    for b in range(len(state)):
        history = state[b, -1, : histories.shape[1]]
        push_token(history, last_ids[b])
        visit_entries(table, weights, history, gates[0], -1, logits[b], False)


@register_helper
def _add_no_logits(contexts: Any, state: Floats, last_ids: Ints, logits: Floats) -> None:
    """Replace `_add_context_logits`, so that a plain network does not compile it."""


@cache
def build_sampling_kernel(cell: Cell, has_contexts: bool) -> Callable[..., float]:
    """Return the kernel `generate_symbols`, specialized for `cell` and for n-gram logits."""
    add_logits = _add_context_logits if has_contexts else _add_no_logits
    step_cell = build_cell_step(cell)
    state_count = cell.state_count

    @register_helper
    def step_network(
        network: PackedNetwork,
        scratch: StepBuffers,
        state: Floats,
        last_ids: Ints,
        logits: Floats,
        iteration: int,
    ) -> None:
        """Advance `state` (n, L, S * H) by the symbols `last_ids`, and write n rows of `logits`."""
        input_table, panels, biases, head_panels, head_bias, contexts = network
        from_input, from_state, _, context = scratch
        h = state[:, : state.shape[1] - has_contexts, : state.shape[2] // state_count]
        for layer in range(h.shape[1]):
            n = 2 * layer
            if layer:
                inputs = h[:, layer - 1]
                call_gemm(from_input, biases[n - 1], inputs, panels[n - 1], iteration, context)
            call_gemm(from_state, biases[n], h[:, layer], panels[n], iteration, context)
            for b in range(len(state)):
                x = from_input[b] if layer else input_table[last_ids[b]]
                step_cell(x, from_state[b], state[b, layer], x[:0])
        call_gemm(logits, head_bias, h[:, -1], head_panels, iteration, context)
        add_logits(contexts, state, last_ids, logits)

    def generate_symbols(
        network: PackedNetwork,
        samples: ActiveSamples,
        scratch: StepBuffers,
        filters: SamplingFilters,
        position: int,
        output_ids: Ints,
    ) -> float:
        """Fill `output_ids` (samples, steps), and return the number of unfinished samples.

        `position` is the number of symbols generated so far, and is the random number counter.
        The unfinished samples are compacted to the front of `samples`. If samples share states,
        only the states are updated.
        """
        state, last_ids, state_indices, keys, batch_indices = samples
        logits = scratch.logits
        active_count = len(keys)
        for t in range(output_ids.shape[1]):
            row_count = min(len(state), active_count)
            for start in range(0, row_count, ROW_BLOCK):
                block_state = state[start : min(start + ROW_BLOCK, row_count)]
                step_network(network, scratch, block_state, last_ids[start:], logits[start:], t)
            for b in range(active_count - 1, -1, -1):
                copy_row(logits[-1], logits[state_indices[b] if len(state_indices) else b])
                uniform = rng.draw_uniform(keys[b], np.uint64(position + t))
                symbol = sample_categorical(logits[-1], filters, uniform)
                output_ids[batch_indices[b], t] = symbol
                if len(state_indices):
                    continue
                last_ids[b] = symbol
                if symbol == filters.end_id:  # move the last active sample into this row
                    active_count -= 1
                    last_ids[b], keys[b], batch_indices[b] = (
                        last_ids[active_count],
                        keys[active_count],
                        batch_indices[active_count],
                    )
                    for layer in range(state.shape[1]):
                        copy_row(state[b, layer], state[active_count, layer])
        return float(active_count)

    return kernel(generate_symbols, cell.name, cell.forward, has_contexts)
