"""The interface of a recurrent cell, and the two activation functions that cells use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# An array or a traced value. It supports + - * /, integer powers, .tanh(), .exp() and .sqrt().
Number = Any
Numbers = tuple[Number, ...]
CELLS: dict[str, "Cell"] = {}  # constructing a `Cell` registers it here


@dataclass(frozen=True)
class Cell:
    """One hidden unit's equations. The back end does the matmuls, for all units at once.

    forward(from_input, from_state, state) -> (new_state, saved)
        from_input   G values of W_ih x + b_ih, one for each gate
        from_state   G values of W_hh h + b_hh
        state        S values, h first
        saved        the values that `backward` needs in addition to `state`

    backward(d_new_state, state, saved) -> (d_from_input, d_from_state, d_state)
        d_x is the derivative of the loss with respect to x. d_state includes only the paths inside
        the cell; the caller adds the path through W_hh.

    A row of a layer's saved activations consists of slots of H columns each. The first S hold
    `state`. The following ones hold `saved`, until the gate gradients overwrite them.
    """

    name: str
    gate_count: int  # G
    state_count: int  # S
    saved_count: int  # the length of `saved`
    has_separate_gradients: bool  # False if d_from_input equals d_from_state, so one copy is stored
    forward: Callable[[Numbers, Numbers, Numbers], tuple[Numbers, Numbers]]
    backward: Callable[[Numbers, Numbers, Numbers], tuple[Numbers, Numbers, Numbers]]
    gate_names: tuple[str, ...] = ()  # of the first saved values; one named "gate" is a sigmoid

    def __post_init__(self) -> None:
        CELLS[self.name] = self

    @property
    def gate_gradient_count(self) -> int:
        """The number of slots that d_from_input and d_from_state occupy together."""
        return self.gate_count * (2 if self.has_separate_gradients else 1)

    @property
    def slot_count(self) -> int:
        """The number of values that are stored for each unit and step."""
        return self.state_count + max(self.saved_count, self.gate_gradient_count)

    @property
    def gradient_slots(self) -> tuple[int, int]:
        """The first slot of d_from_input, and that of d_from_state."""
        return self.state_count, self.state_count + (
            self.gate_count if self.has_separate_gradients else 0
        )

    def split_activations(self, activations: Any) -> tuple[Any, Any, Any]:
        """Return three views of the saved `activations` (N, slot_count * H).

        They are the previous h (N, H), d_from_input (N, G * H) and d_from_state (N, G * H). The
        gradients are valid after the backward pass.
        """
        hidden_size = activations.shape[1] // self.slot_count
        d_from_input, d_from_state = (
            activations[:, slot * hidden_size : (slot + self.gate_count) * hidden_size]
            for slot in self.gradient_slots
        )
        return activations[:, :hidden_size], d_from_input, d_from_state


def tanh(x: Number) -> Number:
    """Return tanh(x), whose derivative is 1 - tanh(x)²."""
    return x.tanh()


def sigmoid(x: Number) -> Number:
    """Return σ(x) = 1 / (1 + exp(-x)) without overflow. Its derivative is σ(x) (1 - σ(x))."""
    return 0.5 + 0.5 * tanh(0.5 * x)
