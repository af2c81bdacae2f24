"""The batch type of a label-conditioned language model."""

from typing import NamedTuple

from charrnn.arrays import Bools, Ints


class LabelledWindow(NamedTuple):
    """A `Window` with a label id for each token. All arrays are (T, B)."""

    inputs: Ints
    targets: Ints
    resets: Bools
    labels: Ints

    def shard(self, rows: slice) -> "LabelledWindow":
        """Return the batch rows `rows`, as views."""
        return LabelledWindow._make(array[:, rows] for array in self)
