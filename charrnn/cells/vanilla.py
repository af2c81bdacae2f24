"""The vanilla recurrent cell (Elman, 1990): h' = tanh(W_ih x + b_ih + W_hh h + b_hh)."""

from charrnn.cells.cell import Cell, Numbers, tanh


def forward(from_input: Numbers, from_state: Numbers, state: Numbers) -> tuple[Numbers, Numbers]:
    new_h = tanh(from_input[0] + from_state[0])
    return (new_h,), (new_h,)


def backward(d_new: Numbers, state: Numbers, saved: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    (d_new_h,) = d_new
    (new_h,) = saved
    d_sum = d_new_h * (1 - new_h * new_h)
    # The only path to the previous step is through W_hh, so gradients vanish or explode.
    return (d_sum,), (d_sum,), (0,)


VANILLA = Cell(
    "vanilla",
    gate_count=1,
    state_count=1,
    saved_count=1,
    has_separate_gradients=False,
    forward=forward,
    backward=backward,
)
