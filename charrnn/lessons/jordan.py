"""Jordan's network (1986), which feeds back its previous output instead of its hidden state.

    context = softmax(W_head h + b_head)
    h'      = tanh(W_ih x + b_ih + W_hh context + b_hh)

The stored state is h, which determines that output. The network can therefore remember only what
its predictions contain. The recurrence passes through the head, so the loop over time is here
instead of in a back end.
"""

from typing import cast

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Resets, Weight
from charrnn.cells import vanilla
from charrnn.cells.cell import Number, Numbers
from charrnn.nn.embedding import LayerInputs
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.linear import Linear
from charrnn.nn.parameters import Role
from charrnn.nn.recurrent import RecurrentLayer

_KEEP_FACTORS = np.array([[1], [0]], np.float32)  # multiplies the state; indexed by the reset mask
# Loss scale 1 and label smoothing 1, for which d_logits is softmax(logits) - 1 / V.
_UNIFORM_TARGET_SCALE = np.ones(2, np.float32)


def convert_to_jordan(network: LanguageNetwork) -> LanguageNetwork:
    """Replace the layer of an unbound, one-layer vanilla `network` in place, and return it."""
    embedding_size = network.encoder.embedding.weight.spec.shape[1]
    hidden_size = network.encoder.rnn.hidden_size
    network.encoder.rnn.layers = [JordanLayer(embedding_size, hidden_size, network.head.linear)]
    # W_hh becomes (H, V) instead of (H, H), and each step evaluates the head once more.
    network.flops_per_token += 2 * hidden_size * (2 * network.head.class_count - hidden_size)
    return network


class JordanLayer(RecurrentLayer):
    """A recurrent layer whose W_hh (H, V) multiplies the output distribution of `head`."""

    def __init__(self, input_size: int, hidden_size: int, head: Linear) -> None:
        super().__init__("rnn", "l0", vanilla.VANILLA, input_size, hidden_size)
        self.head = head
        self.vocabulary_size = head.weight.spec.shape[0]
        # The context sums to 1, so W_hh is initialized at the scale of an embedding.
        self.state_projection = Linear(
            "rnn.{}_hh_l0", self.vocabulary_size, hidden_size, Role.RECURRENT, 0.5
        )

    def forward(self, inputs: LayerInputs, resets: Resets, state: Floats, outputs: Floats) -> None:
        """Fill `outputs` (N, H) from `inputs`, and advance `state` (B, H) in place."""
        backend = self.backend
        get_buffer = self.buffers.get_array
        mask, initial_states, state_indices, _ = resets
        batch_size = len(state)
        shape = mask.size, self.hidden_size
        self._x, self._indices = inputs
        self._step_rows = [
            slice(start, start + batch_size) for start in range(0, mask.size, batch_size)
        ]
        from_input = get_buffer("from_input", len(self._x), self.hidden_size)
        self.input_projection.forward(self._x, from_input)
        # Holds W_ih x + b_ih until each step overwrites its rows with h.
        h = self._h = backend.gather_rows(get_buffer("h", *shape), from_input, self._indices)
        keep = self._keep = get_buffer("keep", mask.size, 1)
        backend.gather_rows(keep, _KEEP_FACTORS, cast(Ints, mask.view(np.uint8).ravel()))
        if initial_states is not None and state_indices is not None:
            backend.gather_rows(
                get_buffer("initial_h", *shape), initial_states, state_indices.ravel()
            )
        previous_h = self._previous_h = get_buffer("previous_h", *shape)
        context = self._context = get_buffer("context", mask.size, self.vocabulary_size)
        from_state = get_buffer("from_state", *state.shape)

        current_h = state
        for rows in self._step_rows:
            backend.apply_elementwise(
                _multiply, [backend.gather_rows(previous_h[rows], current_h)], keep[rows]
            )
            if initial_states is not None:
                initial_h = get_buffer("initial_h", *shape)[rows]
                backend.apply_elementwise(
                    _add_initial_state, [previous_h[rows], initial_h], keep[rows]
                )
            self._compute_context(previous_h[rows], context[rows])
            self.state_projection.forward(context[rows], from_state)
            current_h = h[rows]
            backend.apply_elementwise(_cell_forward, [current_h, from_state])
        backend.gather_rows(state, current_h)
        backend.gather_rows(outputs, h)

    def backward(self, d_outputs: Floats, d_state: Floats, d_x: Floats) -> None:
        """Fill `d_x` from `d_outputs` (N, H), and take `d_state` from step T back to step 0."""
        backend = self.backend
        get_buffer = self.buffers.get_array
        d_gates = backend.gather_rows(get_buffer("d_gates", *self._h.shape), d_outputs)
        d_h = backend.gather_rows(get_buffer("d_h", *d_state.shape), d_state)
        d_logits = get_buffer("d_logits", *self._context.shape)
        mean = get_buffer("mean", len(d_state), 1)
        ones = Weight(np.ones((1, self.vocabulary_size), np.float32))  # a matmul by it sums a row

        for rows in reversed(self._step_rows):
            backend.apply_elementwise(_cell_backward, [d_gates[rows], d_h, self._h[rows]])
            # The softmax's backward pass, in place: d_logits = p d_p - p sum(p d_p).
            d_context = self.state_projection.backward(d_gates[rows], d_logits[rows])
            operands = [d_context, self._context[rows]]
            backend.apply_elementwise(_multiply, operands)
            backend.apply_elementwise(
                _subtract_weighted_mean, operands, backend.linear(mean, d_context, ones)
            )
            backend.apply_elementwise(
                _multiply, [self.head.backward(d_logits[rows], d_h)], self._keep[rows]
            )
        backend.gather_rows(d_state, d_h)

        self.head.add_gradients(self._previous_h, d_logits, d_logits)
        self.state_projection.add_gradients(self._context, d_gates, d_gates)
        d_from_input = d_gates
        if self._indices is not None:
            d_from_input = get_buffer("from_input", len(self._x), self.hidden_size)
            backend.scatter_add_rows(d_from_input, d_gates, self._indices, False)
        self.input_projection.add_gradients(self._x, d_from_input, d_from_input)
        self.input_projection.backward(d_from_input, d_x)

    def _compute_context(self, h: Floats, out: Floats) -> None:
        """Fill `out` (B, V) with the head's probabilities for `h` (B, H).

        The back end has no softmax operation, so they are recovered from the loss gradient.
        """
        targets = np.zeros(len(h), np.int64)
        nats = self.buffers.get_array("nats", len(h))
        self.backend.cross_entropy(self.head.forward(h, out), targets, nats, _UNIFORM_TARGET_SCALE)
        self.backend.apply_elementwise(
            _add, [out], np.array([1 / self.vocabulary_size], np.float32)
        )


# Elementwise rules. Each result overwrites the first operand.


def _cell_forward(from_input: Number, from_state: Number) -> Numbers:
    return vanilla.forward((from_input,), (from_state,), ())[0]


def _cell_backward(d_output: Number, d_h: Number, h: Number) -> Numbers:
    return vanilla.backward((d_output + d_h,), (), (h,))[0]


def _multiply(x: Number, factor: Number) -> Numbers:
    return (x * factor,)


def _add_initial_state(h: Number, initial_h: Number, keep: Number) -> Numbers:
    return (h + (1 - keep) * initial_h,)


def _subtract_weighted_mean(weighted_gradient: Number, p: Number, mean: Number) -> Numbers:
    return (weighted_gradient - p * mean,)


def _add(x: Number, term: Number) -> Numbers:
    return (x + term,)
