"""One recurrent layer over a window of T steps and B rows, which is N = T * B tokens."""

from charrnn.arrays import Floats
from charrnn.backends.base import Recurrence, Resets
from charrnn.cells import Cell
from charrnn.nn.embedding import LayerInputs
from charrnn.nn.linear import Linear
from charrnn.nn.module import Layer
from charrnn.nn.parameters import Role


class RecurrentLayer(Layer):
    """`name` and `suffix` give PyTorch's parameter names, such as `rnn.weight_ih_l0`."""

    def __init__(self, name: str, suffix: str, cell: Cell, input_size: int, hidden_size: int):
        self.cell = cell
        self.hidden_size = hidden_size
        self.gate_size = size = cell.gate_count * hidden_size
        self.is_reversed = suffix.endswith("reverse")
        ih, hh = f"{name}.{{}}_ih_{suffix}", f"{name}.{{}}_hh_{suffix}"
        self.input_projection = Linear(ih, input_size, size, Role.HIDDEN, hidden_size**-0.5)
        self.state_projection = Linear(hh, hidden_size, size, Role.RECURRENT, hidden_size**-0.5)

    def forward(self, inputs: LayerInputs, resets: Resets, state: Floats, outputs: Floats) -> None:
        """Fill `outputs` (N, H) from `inputs`, and advance `state` (B, S * H) in place."""
        self._x, indices = inputs
        saved_size = self.cell.slot_count * self.hidden_size if self.training else 0
        saved = self.buffers.get_matrix("saved_activations", resets.mask.size, saved_size)
        w_hh, b_hh = self.state_projection.weight, self.state_projection.bias.value
        self.recurrence = Recurrence(
            self.cell, w_hh, b_hh, resets, indices, saved, self.is_reversed
        )
        # W_ih x + b_ih does not depend on the state, so one matmul computes it for all steps.
        if self.training and indices is None:
            from_input = self.cell.split_activations(saved)[
                1
            ]  # unused until each step overwrites it
        else:
            from_input = self.backend.get_scratch(len(self._x), self.gate_size)
        self.input_projection.forward(self._x, from_input)
        # W_hh h + b_hh depends on the previous step, so it needs a loop over time.
        self.backend.forward_through_time(self.recurrence, from_input, state, outputs)

    def backward(self, d_outputs: Floats, d_state: Floats, d_x: Floats) -> None:
        """Fill `d_x` from `d_outputs` (N, H), and take `d_state` from step T back to step 0."""
        is_table = self.recurrence.input_indices is not None
        # The gate gradients, summed for each row of an input table, or else into one row.
        sum_count = len(self._x) if is_table else 1
        sums = self.backend.get_scratch(sum_count, self.cell.gate_gradient_count * self.hidden_size)
        self.backend.backward_through_time(self.recurrence, d_outputs, d_state, sums)

        previous_h, d_from_input, d_from_state = self.cell.split_activations(
            self.recurrence.saved_activations
        )
        d_from_input = sums[:, : self.gate_size] if is_table else d_from_input
        self.state_projection.add_gradients(previous_h, d_from_state, sums[:, -self.gate_size :])
        self.input_projection.add_gradients(self._x, d_from_input, sums[:, : self.gate_size])
        # In a bidirectional pair, the reverse layer adds to the forward layer's d_x.
        self.input_projection.backward(d_from_input, d_x, accumulate=self.is_reversed)
