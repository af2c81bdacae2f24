"""A cell that charrnn does not ship, and that uses every operation that a cell may use."""

from charrnn.cells.cell import Cell


def forward(from_input, from_state, state):
    (h,) = state
    z = 1 / (1 + (-(from_input[0] + from_state[0])).exp())
    total = from_input[1] + from_state[1]
    root = (1 + total**2).sqrt()
    return (z * h + (1 - z) * total / root,), (z, total / root, root)


def backward(d_new, state, saved):
    (d_new_h,) = d_new
    (h,) = state
    z, candidate, root = saved
    d_gates = d_new_h * (h - candidate) * z * (1 - z), d_new_h * (1 - z) * root**-3
    return d_gates, d_gates, (d_new_h * z,)


Cell("algebraic", 2, 1, 3, has_separate_gradients=False, forward=forward, backward=backward)
