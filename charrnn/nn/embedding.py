"""The embedding table: a trained vector for each token id."""

from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.nn.module import Layer, Parameter
from charrnn.nn.parameters import Role


class LayerInputs(NamedTuple):
    values: Floats  # (N, E), a row for each token; with `indices`, a (V, E) table
    indices: Ints | None = None  # (N,): each token's row in `values`


class Embedding(Layer):
    """A (vocabulary_size, size) table, initialized from a normal distribution."""

    def __init__(self, name: str, vocabulary_size: int, size: int, std: float = 1.0) -> None:
        self.weight = Parameter(f"{name}.weight", Role.EMBEDDING, std, vocabulary_size, size)

    def forward(self, ids: Ints, as_table: bool = True) -> LayerInputs:
        """Look up `ids` (N,). If `as_table` and V < N, return the table, which has fewer rows."""
        vocabulary_size, size = self.weight.value.shape
        is_table = as_table and vocabulary_size < len(ids)
        self._ids: Ints = np.arange(vocabulary_size) if is_table else ids
        values = self.buffers.get_matrix("values", len(self._ids), size)
        self.backend.gather_rows(values, self.weight.value, self._ids)
        return LayerInputs(values, ids if is_table else None)

    def backward(self, d_values: Floats) -> None:
        """Add each row of `d_values`, shaped like `Inputs.values`, to its id's gradient."""
        if self.weight.grad is not None:
            self.backend.scatter_add_rows(
                self.weight.grad, d_values, self._ids, self.weight.mark_written()
            )
