"""A fully connected layer with a tanh activation."""

from charrnn.arrays import Floats
from charrnn.cells.cell import Number, Numbers, tanh
from charrnn.nn.linear import Linear
from charrnn.nn.module import Layer
from charrnn.nn.parameters import Role


class Dense(Layer):
    """y = tanh(x Wᵀ + b), with parameters `{name}.weight` and `{name}.bias`."""

    def __init__(self, name: str, input_size: int, output_size: int) -> None:
        self.output_size = output_size
        self.linear = Linear(name + ".{}", input_size, output_size, Role.HIDDEN, input_size**-0.5)

    def forward(self, x: Floats) -> Floats:
        """Return y (N, output_size) for `x` (N, input_size)."""
        self._x = x
        # The backward pass needs its own copy of y, because dropout modifies `out` in place.
        self._y = self.buffers.get_array("y", len(x), self.output_size)
        out = self.linear.forward(x, self.buffers.get_array("out", *self._y.shape))
        self.backend.apply_elementwise(_tanh_forward, [out, self._y])
        return out

    def backward(self, d_y: Floats) -> Floats:
        """Return d_x (N, input_size) for `d_y` (N, output_size), and accumulate d_W and d_b."""
        d_preactivation = self.backend.gather_rows(
            self.buffers.get_array("d_preactivation", *d_y.shape), d_y
        )
        self.backend.apply_elementwise(_tanh_backward, [d_preactivation, self._y])
        self.linear.add_gradients(self._x, d_preactivation, d_preactivation)
        return self.linear.backward(d_preactivation, self.buffers.get_matrix("d_x", *self._x.shape))


def _tanh_forward(x: Number, _: Number) -> Numbers:
    y = tanh(x)
    return y, y


def _tanh_backward(d_y: Number, y: Number) -> Numbers:
    return (d_y * (1 - y * y),)
