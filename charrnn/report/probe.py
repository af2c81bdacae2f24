"""Runs a language model and exposes its states, gates and single-step gradients."""

import copy
import math
from typing import NamedTuple, Self

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.backends.base import Backend, Resets
from charrnn.data.vocabulary import to_code_points
from charrnn.data.window import Window, build_window
from charrnn.model.model import Model
from charrnn.nn.embedding import LayerInputs
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.parameters import MATMUL_ROLES
from charrnn.nn.softmax import log_softmax, softmax
from charrnn.report.json_values import find_top_indices

TOP_K = 5
CHUNK_SIZE = 512  # rows of logits at a time, which bounds memory for a large vocabulary


class Activations(NamedTuple):
    """The record of one forward pass over a text of T symbols."""

    window: Window  # each field is (T,)
    previous_states: Floats  # (T, L, S * H): the state before each step
    signals: list[dict[str, Floats]]  # for each layer, h, tanh c and each gate (T, H), by name
    outputs: Floats  # (T, H): the head's input, followed by any n-gram table's symbol history
    top_ids: Ints  # (T, TOP_K)
    top_probabilities: Floats  # (T, TOP_K)
    bits: Floats  # (T,): each target's loss


class Probe:
    """A language model's network, with its weights prepared for backward passes too."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self.model = model
        self.architecture = model.metadata.architecture
        # A separate `Model`, so that the prepared weights of `model` stay unchanged.
        self._trainable_model: Model = Model(model.metadata, model.parameters, model.statistics)
        self.network: LanguageNetwork = self._trainable_model.bind_network(backend, {})
        parameters = self.network.get_parameters()
        matrices = (parameter for parameter in parameters if parameter.spec.role in MATMUL_ROLES)
        backend.prepare_weights(matrices, training=True)
        self.embedding = self.network.encoder.embedding.weight.value

    def make_zero_state(self, batch_size: int) -> Floats:
        """Return the zero state (B, L, S * H) of the recurrent layers, without a symbol history."""
        return np.zeros((batch_size, *self.network.encoder.rnn.state_shape), np.float32)

    def clone_for_worker(self) -> Self:
        """Return a probe that shares this one's weights and has separate buffers."""
        clone = copy.copy(self)
        clone.network = self._trainable_model.bind_network(self.network.backend, {})
        return clone

    def record_activations(self, texts: list[str]) -> Activations:
        """Run the concatenation of `texts`, resetting the state at the start of each."""
        cell = self.network.encoder.cell
        hidden_size = self.architecture.hidden
        vocabulary = self.model.metadata.vocabulary
        targets = vocabulary.encode(to_code_points("".join(texts)))
        is_start = np.isin(np.arange(len(targets)), np.cumsum([0, *map(len, texts)]))
        window = build_window(targets, vocabulary.start_id, is_start, vocabulary)
        inputs, _, resets = window

        outputs, _ = self.network.forward(
            inputs, Resets(resets[:, None]), self.network.make_zero_state(1)
        )
        saved = self._collect_saved_activations(outputs, resets[:, None])
        outputs = outputs.copy()  # the next forward pass overwrites the buffer
        previous_states = saved[:, :, : cell.state_count * hidden_size]
        # A step's new state is saved by the next step, so a text's last one must be recomputed.
        states = np.roll(previous_states, -1, axis=0)
        is_end = np.roll(resets, -1)
        states[is_end] = self.forward_step(inputs[is_end], previous_states[is_end], resets[is_end])
        gates = np.split(saved, saved.shape[2] // hidden_size, axis=2)[cell.state_count :]
        signals = {
            name: np.tanh(values) if name == "c" else values
            for name, values in self.split_state(states).items()
        }
        signals.update(zip(cell.gate_names, gates, strict=False))
        layer_signals = [
            {name: values[:, layer_index] for name, values in signals.items()}
            for layer_index in range(saved.shape[1])
        ]
        chunks = (slice(t, t + CHUNK_SIZE) for t in range(0, len(targets), CHUNK_SIZE))
        predictions = [self._predict_top_k(outputs[rows], targets[rows]) for rows in chunks]
        concatenated = map(np.concatenate, zip(*predictions, strict=True))
        return Activations(window, previous_states, layer_signals, outputs, *concatenated)

    def record_constant_input(self, symbol_ids: Ints, step_count: int) -> Floats:
        """Return the states (B, step_count + 1, L, S * H) from zero, on constant `symbol_ids`."""
        inputs = np.tile(symbol_ids, (step_count + 1, 1))
        resets = np.zeros(inputs.shape, bool)
        resets[0] = True
        state = self.network.make_zero_state(len(symbol_ids))
        outputs, _ = self.network.forward(inputs, Resets(resets), state)
        states = self._collect_saved_activations(outputs, resets)[:, :, : state.shape[2]]
        return states.reshape(*inputs.shape, *states.shape[1:]).swapaxes(0, 1)

    def _collect_saved_activations(self, outputs: Floats, resets: Bools) -> Floats:
        """Return a copy (T * B, L, slots * H) of what the last forward pass saved at each step.

        That pass had `resets` (T, B) and returned `outputs`. The previous state is the first slots.
        """
        if self.architecture.cell == "jordan":  # it saves no activations, and its only state is h
            return (np.roll(outputs, resets.shape[1], axis=0) * ~resets.reshape(-1, 1))[:, None]
        layers = self.network.encoder.rnn.layers
        return np.stack([layer.recurrence.saved_activations for layer in layers], axis=1)

    def _predict_top_k(self, outputs: Floats, targets: Ints) -> tuple[Ints, Floats, Floats]:
        """Return the top-k symbol ids, their probabilities, and each target's loss in bits."""
        log_probabilities = log_softmax(self.network.head.compute_logits(outputs))
        top_ids = find_top_indices(log_probabilities, TOP_K)
        top_probabilities = np.exp(np.take_along_axis(log_probabilities, top_ids, 1))
        nats = -log_probabilities[np.arange(len(targets)), targets]
        return top_ids, top_probabilities, nats / math.log(2)

    def compute_network_logits(self, outputs: Floats) -> Floats:
        """Return the logits (N, V) of `outputs`, without those of any n-gram table."""
        head = self.network.head
        logits = head.buffers.get_matrix("network_logits", len(outputs), head.class_count)
        return head.linear.forward(outputs[:, : self.architecture.hidden], logits)

    def split_state(self, state: Floats) -> dict[str, Floats]:
        """Split `state` (B, L, S * H) into "h" and, if the cell has one, "c", each (B, L, H)."""
        components = np.split(state, self.network.encoder.cell.state_count, axis=2)
        return dict(zip("hc", components, strict=False))

    def forward_step(self, inputs: Ints, state: Floats, resets: Bools) -> Floats:
        """Return the state after one step from `state` (B, L, S * H) on `inputs` (B,)."""
        return self.network.encoder.rnn.forward(
            LayerInputs(self.embedding[inputs]), state, Resets(resets[None])
        )[1]

    def backward_step(
        self, inputs: Ints, state: Floats, resets: Bools, d_next_state: Floats
    ) -> tuple[Floats, Floats]:
        """Return the gradients of `state` and of the embedded `inputs`, given `d_next_state`."""
        self.forward_step(inputs, state, resets)
        d_outputs = np.zeros((len(inputs), self.architecture.hidden), np.float32)
        d_x, d_state = self.network.encoder.rnn.backward(d_outputs, d_next_state)
        return d_state, d_x.copy()

    def compute_loss_gradient(self, outputs: Floats, targets: Ints) -> Floats:
        """Return the gradient of each row's loss, in nats, by the state that gave `outputs`."""
        d_logits = softmax(self.network.head.compute_logits(outputs))
        d_logits[np.arange(len(targets)), targets] -= 1
        d_state = self.make_zero_state(len(targets))
        self.network.head.linear.backward(d_logits, d_state[:, -1, : self.architecture.hidden])
        return d_state
