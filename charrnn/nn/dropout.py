"""Dropout whose mask is a function of a random key, so the backward pass can regenerate it."""

import numpy as np

from charrnn.arrays import Floats
from charrnn.nn.module import Layer


class Dropout(Layer):
    """The identity until the trainer sets the attributes below."""

    option_name = "dropout"  # the training option that holds `rate`
    rate = 0.0
    key = np.zeros(1, np.uint64)
    first_row = 0  # the index of this shard's first row in the global batch

    def apply_mask(self, values: Floats, batch_size: int) -> Floats:
        """Multiply `values` (T * batch_size, D) by the mask in place, and return them.

        The backward pass is the same operation, applied to the gradient.
        """
        if self.rate:
            self.backend.apply_dropout(values, self.rate, self.key, self.first_row, batch_size)
        return values
