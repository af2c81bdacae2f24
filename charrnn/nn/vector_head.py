"""An output layer whose outputs are independent, each with its own element-wise loss.

A loss function maps an output, a scratch element, a target and the row's weight to the loss's
derivative and the loss's square root, which `Backend.sum_row_squares` then sums over the row.
"""

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.base import ElementwiseFunction
from charrnn.cells.cell import Number, Numbers, sigmoid
from charrnn.nn.head import Head


def compute_squared_error(output: Number, _: Number, target: Number, weight: Number) -> Numbers:
    """The loss (output - target)², for an identity output and a `weight` of 0 or 1."""
    error = weight * (output - target)
    return 2 * error, error


def compute_logistic_loss(logit: Number, _: Number, target: Number, weight: Number) -> Numbers:
    """The binary cross-entropy of σ(logit), for a `target` and a `weight` of 0 or 1."""
    magnitude = (logit * logit).sqrt()
    margin = (2 * target - 1) * logit
    # log(1 + exp(-margin)), in a form that cannot overflow. The hinge is exactly 0 or `magnitude`,
    # except for rounding, which the second square root makes non-negative.
    hinge = ((magnitude - margin) ** 2).sqrt() / 2
    loss = hinge + _log1p((-magnitude).exp())
    return weight * (sigmoid(logit) - target), weight * loss.sqrt()


def _log1p(x: Number) -> Number:
    """Return log(1 + x) for x in [0, 1], to 2e-8, by the series of 2 artanh(x / (2 + x))."""
    ratio = x / (2 + x)
    series = 0.0
    for power in range(13, 0, -2):
        series = series * ratio * ratio + 2 / power
    return ratio * series


def _scale_gradient(d_output: Number, scale: Number, _: Number) -> Numbers:
    return (scale * d_output,)


class VectorHead(Head):
    """A linear layer from `input_size` features to `output_count` outputs, with `loss_function`."""

    def __init__(
        self, name: str, input_size: int, output_count: int, loss_function: ElementwiseFunction
    ) -> None:
        super().__init__(name, input_size, output_count)
        self._loss_function = loss_function

    def backpropagate_loss(
        self, x: Floats, targets: Floats, weights: Floats, scale: Floats
    ) -> tuple[Floats, Floats]:
        """Return each row's loss (N,), and the gradient of `scale[0] * sum(losses)` at `x`.

        `targets` is (N, outputs). `weights` (N, 1) is 0 for a row of padding, and otherwise 1.
        """
        outputs = self.linear.forward(x, self.buffers.get_array("outputs", *targets.shape))
        loss_roots = self.buffers.get_array("loss_roots", *targets.shape)
        self.backend.apply_elementwise(self._loss_function, [outputs, loss_roots, targets], weights)
        d_outputs = outputs  # overwritten in place
        self.backend.apply_elementwise(_scale_gradient, [d_outputs], scale)
        self.linear.add_gradients(x, d_outputs, d_outputs)
        d_x = self.linear.backward(d_outputs, self.buffers.get_matrix("d_x", *x.shape))
        return self.backend.sum_row_squares(np.empty(len(x), np.float32, like=x), loss_roots), d_x
