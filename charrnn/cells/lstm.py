"""Long short-term memory (Hochreiter and Schmidhuber, 1997), with a forget gate."""

from charrnn.cells.cell import Cell, Numbers, sigmoid, tanh


def forward(from_input: Numbers, from_state: Numbers, state: Numbers) -> tuple[Numbers, Numbers]:
    _, c = state
    i = sigmoid(from_input[0] + from_state[0])  # input gate: scales the candidate
    f = sigmoid(from_input[1] + from_state[1])  # forget gate: scales the previous c
    g = tanh(from_input[2] + from_state[2])  # candidate: the value to add to c
    o = sigmoid(from_input[3] + from_state[3])  # output gate: scales tanh(c) to give h
    new_c = f * c + i * g
    new_h = o * tanh(new_c)
    return (new_h, new_c), (i, f, g, o)


def backward(d_new: Numbers, state: Numbers, saved: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    d_new_h, d_later_c = d_new
    _, c = state
    i, f, g, o = saved
    tanh_c = tanh(f * c + i * g)  # cheaper to recompute than to save
    d_new_c = d_later_c + d_new_h * o * (1 - tanh_c * tanh_c)
    d_gates = (
        d_new_c * g * i * (1 - i),
        d_new_c * c * f * (1 - f),
        d_new_c * i * (1 - g * g),
        d_new_h * tanh_c * o * (1 - o),
    )
    # Each step multiplies c's gradient only by f, so it does not vanish while f stays near 1.
    return d_gates, d_gates, (0, d_new_c * f)


LSTM = Cell(
    "lstm",
    gate_count=4,
    state_count=2,
    saved_count=4,
    has_separate_gradients=False,
    forward=forward,
    backward=backward,
    gate_names=("input gate", "forget gate", "candidate", "output gate"),
)
