"""The output layer: logits for each class, and their cross-entropy loss."""

from collections.abc import Iterator

import numpy as np

from charrnn.arrays import Floats, Ints, to_host
from charrnn.nn.linear import Linear
from charrnn.nn.module import Layer
from charrnn.nn.parameters import Role

MAX_LOGITS_PER_CHUNK = 1 << 21  # keeps the logits of a large vocabulary within the cache


class Head(Layer):
    """A linear layer from `input_size` features to `class_count` logits."""

    def __init__(self, name: str, input_size: int, class_count: int) -> None:
        self.class_count = class_count
        self.linear = Linear(name + ".{}", input_size, class_count, Role.HEAD, input_size**-0.5)

    def compute_logits(self, x: Floats) -> Floats:
        """Return the logits (N, class_count) of `x` (N, input_size), in host memory."""
        return to_host(self._compute_device_logits(x))

    def iter_cross_entropy(
        self, x: Floats, targets: Ints, nats: Floats, scale: Floats
    ) -> Iterator[tuple[slice, Floats]]:
        """Fill `nats` (N,) with the loss of `targets` (N,), one chunk of `x`'s rows at a time.

        Yield each chunk's rows and its logits buffer, as `Backend.cross_entropy` overwrote it
        for `scale`: with d_logits or, if `scale[0]` is 0, with unnormalized probabilities.
        """
        for rows in self.split_rows(len(x)):
            logits = self._compute_device_logits(x[rows])
            self.backend.cross_entropy(logits, targets[rows], nats[rows], scale)
            yield rows, logits

    def forward_backward(self, x: Floats, targets: Ints, scale: Floats) -> tuple[Floats, Floats]:
        """Return the losses in nats (N,), and the gradient of `scale[0] * sum(nats)` at `x`."""
        nats = np.empty(len(x), np.float32, like=x)
        d_x = self.buffers.get_matrix("d_x", *x.shape)
        for rows, d_logits in self.iter_cross_entropy(x, targets, nats, scale):
            self.linear.add_gradients(x[rows], d_logits, d_logits)
            self.linear.backward(d_logits, d_x[rows])
        return nats, d_x

    def split_rows(self, row_count: int) -> list[slice]:
        """Return equal chunks of `row_count` rows, with about MAX_LOGITS_PER_CHUNK logits."""
        chunk_count = -(-row_count * self.class_count // MAX_LOGITS_PER_CHUNK)
        chunk_size = -(-row_count // chunk_count)
        return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]

    def _compute_device_logits(self, x: Floats) -> Floats:
        return self.linear.forward(x, self.buffers.get_matrix("logits", len(x), self.class_count))
