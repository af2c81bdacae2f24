"""Real-time recurrent learning (Williams and Zipser, 1989): forward-mode gradients.

In addition to its state of D values, each row carries the influence matrix, which is the Jacobian
of the state with respect to the P weights:

    influence' = (∂state' / ∂state) influence + ∂state' / ∂weights
    gradient  += (∂loss / ∂state') influence'

The gradient is not truncated, so the sequence length sets only the update interval. The cost is
D² P operations per token, where backpropagation takes about P.
"""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from charrnn.arrays import Floats, Ints, to_host
from charrnn.backends.base import Backend, Resets, Weight
from charrnn.data.window import Window
from charrnn.errors import SettingError, format_option
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.module import Parameter
from charrnn.nn.network import Network

MAX_FLOPS_PER_TOKEN = 1e9  # above this, one epoch over a novel takes days
FLOPS_PER_INFLUENCE_ENTRY = 150  # the cost of NumPy's elementwise passes, apart from the matmul


class RTRLNetwork(Network):
    """Trains `network` by RTRL.

    The state is (B, D, 1 + P): column 0 is the network's state, and the others are the influence
    matrix. P counts the encoder's parameters, because the head's do not affect the state.
    """

    is_capturable = False

    def __init__(self, network: LanguageNetwork) -> None:
        self.network = network
        self._columns: dict[Parameter, slice] = {}
        column_count = 1
        for parameter in network.encoder.get_parameters():
            size = math.prod(parameter.spec.shape)
            self._columns[parameter] = slice(column_count, column_count + size)
            column_count += size
        state_size = math.prod(network.state_shape)
        self.state_shape = state_size, column_count
        matmul_flops = 2 * state_size**2 * column_count
        elementwise_flops = FLOPS_PER_INFLUENCE_ENTRY * state_size * column_count
        # The cost model multiplies this by 3 for a training step.
        self.flops_per_token = (matmul_flops + elementwise_flops) // 3
        if matmul_flops > MAX_FLOPS_PER_TOKEN:
            raise SettingError(
                f"{format_option('gradient', 'rtrl')} would take {matmul_flops:.0e} operations for "
                f"each character, over the limit of {MAX_FLOPS_PER_TOKEN:.0e}; lower "
                f"{format_option('hidden')}, {format_option('layers')} or "
                f"{format_option('embedding')}"
            )

    def bind(
        self,
        backend: Backend,
        weights: Mapping[str, Weight],
        gradient: Mapping[str, Floats] | None = None,
    ) -> Self:
        """Bind as `Layer.bind` does, but detach the encoder from `gradient`.

        The encoder's backward passes compute Jacobians here, which must not be accumulated.
        """
        super().bind(backend, weights, gradient)
        self._gradient = gradient or {}
        for parameter in self._columns:
            parameter.grad = None
        return self

    def forward_backward(
        self, batch: Window, state: Floats, scale: Floats
    ) -> tuple[Floats, Floats]:
        """Return the losses (N,) and the next state, and accumulate the gradient step by step."""
        state = to_host(state).copy()
        nats = np.empty(batch.inputs.shape, np.float32)
        gradient = np.zeros(state.shape[2], np.float32)
        layer_count, layer_state_size = self.network.state_shape
        top_offset = (layer_count - 1) * layer_state_size
        top_h = slice(top_offset, top_offset + self.network.encoder.rnn.hidden_size)
        for t, (ids, targets, resets) in enumerate(zip(*batch, strict=True)):
            state[resets] = 0
            state = self._advance_state(ids, state)
            h = self.backend.to_device(state[:, top_h, 0].copy())
            nats[t], d_h = map(to_host, self.network.head.forward_backward(h, targets, scale))
            gradient += (d_h[:, None] @ state[:, top_h]).sum(axis=(0, 1))
        for parameter, columns in self._columns.items():
            out = self._gradient[parameter.name].reshape(1, -1)
            self.backend.scatter_add_rows(
                out, gradient[None, columns], None, parameter.mark_written()
            )
        return nats.ravel(), self.backend.to_device(state)

    def _advance_state(self, ids: Ints, state: Floats) -> Floats:
        """Return `state` (B, D, 1 + P) after one time step on `ids` (B,).

        Each row is replicated D times. A backward pass from each unit vector then gives one row
        of every Jacobian, using the cell's backward function.
        """
        encoder = self.network.encoder
        batch_size, state_size, _ = state.shape
        replicated_shape = batch_size * state_size, *self.network.state_shape
        inputs = encoder.embedding.forward(ids.repeat(state_size), as_table=False)
        old_state = state[:, :, 0].repeat(state_size, axis=0).reshape(replicated_shape)
        no_resets = Resets(np.zeros((1, len(old_state)), bool))
        outputs, new_state = encoder.rnn.forward(inputs, old_state, no_resets)
        unit_vectors = np.tile(np.eye(state_size, dtype=np.float32), (batch_size, 1))
        d_outputs = self.get_zeroed_buffer("d_outputs", *outputs.shape)
        d_inputs, d_old_state = map(
            to_host, encoder.rnn.backward(d_outputs, unit_vectors.reshape(replicated_shape))
        )

        state = d_old_state.reshape(batch_size, state_size, state_size) @ state
        state[:, :, 0] = to_host(new_state)[::state_size].reshape(batch_size, state_size)

        def get_influence(parameter: Parameter) -> Floats:
            influence = state[:, :, self._columns[parameter]]
            return influence.reshape(batch_size, state_size, *parameter.value.shape)

        d_embeddings = d_inputs.reshape(batch_size, state_size, -1)
        get_influence(encoder.embedding.weight)[np.arange(batch_size), :, ids] += d_embeddings
        layer_inputs = to_host(inputs.values)
        for index, layer in enumerate(encoder.rnn.layers):
            h, d_from_input, d_from_state = layer.cell.split_activations(
                to_host(layer.recurrence.saved_activations)
            )
            for linear, x, d_y in (
                (layer.input_projection, layer_inputs, d_from_input),
                (layer.state_projection, h, d_from_state),
            ):
                d_gates = d_y.reshape(batch_size, state_size, -1)
                get_influence(linear.bias)[:] += d_gates
                get_influence(linear.weight)[:] += d_gates[..., None] * x[::state_size, None, None]
            layer_inputs = to_host(new_state)[:, index, : layer.hidden_size]
        return state
