"""The gated recurrent unit (Cho et al., 2014), with the reset applied after W_hh as in PyTorch."""

from charrnn.cells.cell import Cell, Numbers, sigmoid, tanh


def forward(from_input: Numbers, from_state: Numbers, state: Numbers) -> tuple[Numbers, Numbers]:
    (h,) = state
    r = sigmoid(from_input[0] + from_state[0])  # reset gate: scales the state's contribution to n
    z = sigmoid(from_input[1] + from_state[1])  # update gate: the fraction of h to keep
    s_n = from_state[2]
    n = tanh(from_input[2] + r * s_n)  # candidate
    new_h = n + z * (h - n)
    return (new_h,), (r, z, n, s_n)


def backward(d_new: Numbers, state: Numbers, saved: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    (d_new_h,) = d_new
    (h,) = state
    r, z, n, s_n = saved
    d_n = d_new_h * (1 - z) * (1 - n * n)
    d_z = d_new_h * (h - n) * z * (1 - z)
    d_r = d_n * s_n * r * (1 - r)
    # r scales from_state[2] but not from_input[2], so their gradients differ.
    return (d_r, d_z, d_n), (d_r, d_z, d_n * r), (d_new_h * z,)


GRU = Cell(
    "gru",
    gate_count=3,
    state_count=1,
    saved_count=4,
    has_separate_gradients=True,
    forward=forward,
    backward=backward,
    gate_names=("reset gate", "update gate", "candidate"),
)
