"""A multi-layer, optionally bidirectional, recurrent network."""

import numpy as np

from charrnn.arrays import Floats, to_host
from charrnn.backends.base import Resets
from charrnn.cells import Cell
from charrnn.nn.dropout import Dropout
from charrnn.nn.embedding import LayerInputs
from charrnn.nn.module import Layer
from charrnn.nn.recurrent import RecurrentLayer


class RecurrentStack(Layer):
    """`depth` levels, each with one recurrent layer per direction, followed by dropout.

    A level's input is the concatenated outputs of the level below. States have the shape
    (B, depth * direction_count, S * H), with h first in the last axis.
    """

    def __init__(
        self,
        name: str,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        depth: int,
        direction_count: int = 1,
    ) -> None:
        self.hidden_size = hidden_size
        self.direction_count = direction_count
        self.output_size = direction_count * hidden_size
        input_sizes = [self.output_size if level else input_size for level in range(depth)]
        self.layers = [
            RecurrentLayer(name, f"l{level}{suffix}", cell, input_sizes[level], hidden_size)
            for level in range(depth)
            for suffix in ("", "_reverse")[:direction_count]
        ]
        self.dropouts = [Dropout() for _ in range(depth)]
        self.state_shape = len(self.layers), cell.state_count * hidden_size

    def forward(self, inputs: LayerInputs, state: Floats, *resets: Resets) -> tuple[Floats, Floats]:
        """Return the top level's outputs (N, direction_count * H), and the final state.

        `resets` has one item for each direction. `state` is not modified. Outside training, the
        returned state is in host memory.
        """
        state = self._copy_state(state)
        self._input_shapes = []
        for level, dropout in enumerate(self.dropouts):
            outputs = self.buffers.get_matrix(
                f"outputs {level}", resets[0].mask.size, self.output_size
            )
            for (index, columns), direction_resets in zip(
                self._get_level_layers(level), resets, strict=False
            ):
                layer_resets = _select_layer_resets(direction_resets, index)
                self.layers[index].forward(
                    inputs, layer_resets, state[:, index], outputs[:, columns]
                )
            self._input_shapes.append(inputs.values.shape)
            inputs = LayerInputs(dropout.apply_mask(outputs, len(state)))
        return inputs.values, state if self.training else to_host(state)

    def backward(self, d_outputs: Floats, d_state: Floats) -> tuple[Floats, Floats]:
        """Return the gradients of `inputs.values` and of the initial state.

        `d_outputs` (N, direction_count * H) is overwritten. `d_state` is the final state's.
        """
        d_state = self._copy_state(d_state)
        for level, dropout in reversed(list(enumerate(self.dropouts))):
            dropout.apply_mask(d_outputs, len(d_state))
            d_inputs = self.buffers.get_matrix(f"d_inputs {level}", *self._input_shapes[level])
            for index, columns in self._get_level_layers(level):
                self.layers[index].backward(d_outputs[:, columns], d_state[:, index], d_inputs)
            d_outputs = d_inputs
        return d_outputs, d_state

    def make_zero_state(self, batch_size: int) -> Floats:
        """Return the initial state (batch_size, *state_shape), on the device."""
        return self.backend.to_device(np.zeros((batch_size, *self.state_shape), np.float32))

    def _get_level_layers(self, level: int) -> list[tuple[int, slice]]:
        """Return the index of each layer in `level`, and its columns of the level's outputs."""
        first_index = level * self.direction_count
        return [
            (
                first_index + direction,
                slice(direction * self.hidden_size, (direction + 1) * self.hidden_size),
            )
            for direction in range(self.direction_count)
        ]

    def _copy_state(self, state: Floats) -> Floats:
        rows = self.backend.to_device(state).reshape(len(state), -1)
        return self.backend.gather_rows(np.empty_like(rows), rows).reshape(state.shape)


def _select_layer_resets(resets: Resets, layer_index: int) -> Resets:
    """Return `resets` with only one layer's initial states and their gradient."""
    mask, states, state_indices, d_states = resets
    return Resets(
        mask,
        None if states is None else states[:, layer_index],
        state_indices,
        None if d_states is None else d_states[:, layer_index],
    )
