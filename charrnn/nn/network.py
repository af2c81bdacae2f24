"""The interface between a task's network and the trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from charrnn.arrays import Floats
from charrnn.nn.module import Layer
from charrnn.nn.recurrent import RecurrentLayer

_BYTES_PER_FLOAT = 4


class Network(Layer, ABC):
    """The root layer of a model."""

    flops_per_token: int  # of the forward pass. A training step takes three times as many
    lookup_flops_per_token = 0  # the time of any table lookups in training, as FLOPs
    state_shape: tuple[int, int]  # of the state that one row carries to the next batch
    is_capturable = True  # whether `forward_backward` computes through back-end calls only

    @abstractmethod
    def forward_backward(self, batch: Any, state: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """Return the loss of each target in `batch`, in nats, and the next state.

        `state` is (B, *state_shape). The gradient of `scale[0] * sum(nats)`, with label smoothing
        `scale[1]`, is accumulated into the parameters.
        """

    def attach_statistics(self, statistics: Mapping[str, Any]) -> Self:
        """Receive the model's tensors that are not parameters, before `bind`. Return this."""
        return self

    def make_zero_state(self, batch_size: int) -> Floats:
        """Return the initial state (batch_size, *state_shape), in host memory."""
        return np.zeros((batch_size, *self.state_shape), np.float32)

    def get_recurrent_layers(self) -> list[RecurrentLayer]:
        """Return the recurrent layers of every stack in the network."""
        return [layer for layer in self.iter_layers() if isinstance(layer, RecurrentLayer)]

    def count_recurrent_weights(self) -> int:
        """Return the size of one layer's W_hh, which the layer reads at every time step."""
        return math.prod(self.get_recurrent_layers()[0].state_projection.weight.spec.shape)

    def count_activation_bytes(self) -> int:
        """Return the bytes that training stores per token.

        These are each layer's saved activations and outputs, and one gradient vector.
        """
        layers = self.get_recurrent_layers()
        activation_count = sum((layer.cell.slot_count + 1) * layer.hidden_size for layer in layers)
        return _BYTES_PER_FLOAT * (activation_count + layers[0].hidden_size)
