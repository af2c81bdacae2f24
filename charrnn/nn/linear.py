"""The linear layer, y = x Wᵀ + b, for x (N, input_size) and y (N, output_size)."""

from charrnn.arrays import Floats
from charrnn.nn.module import Layer, Parameter
from charrnn.nn.parameters import Role


class Linear(Layer):
    """W and b start uniform within ±`bound`. `name` has {} where "weight" or "bias" goes."""

    def __init__(self, name: str, input_size: int, output_size: int, role: Role, bound: float):
        self.weight = Parameter(name.format("weight"), role, bound, output_size, input_size)
        self.bias = Parameter(name.format("bias"), Role.BIAS, bound, output_size)

    def forward(self, x: Floats, y: Floats) -> Floats:
        """Fill and return `y`."""
        return self.backend.linear(y, x, self.weight, self.bias.value)

    def backward(self, d_y: Floats, d_x: Floats, accumulate: bool = False) -> Floats:
        """Compute d_x = d_y W, or d_x += d_y W if `accumulate`, and return `d_x`."""
        return self.backend.matmul(d_x, d_y, self.weight, accumulate)

    def add_gradients(self, x: Floats, d_y: Floats, d_y_sums: Floats) -> None:
        """Add d_yᵀ x to d_W, and the rows of `d_y_sums`, `d_y` or its partial sums, to d_b."""
        if self.weight.grad is not None and self.bias.grad is not None:
            self.backend.matmul_transposed(self.weight.grad, d_y, x, self.weight.mark_written())
            self.backend.scatter_add_rows(
                self.bias.grad[None], d_y_sums, None, self.bias.mark_written()
            )
