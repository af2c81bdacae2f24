"""The per-character results of scoring."""

from typing import NamedTuple

import numpy as np

from charrnn.arrays import Bools, Floats, Ints, to_host
from charrnn.nn.head import Head


class Scores(NamedTuple):
    """The loss at each of n positions, and the k most probable symbols there."""

    nats: Floats  # (n,), including the penalty for out-of-vocabulary characters
    unknown: Bools  # (n,): whether the character is out of vocabulary
    top_ids: Ints  # (n, k): symbol IDs, in descending order of probability
    probabilities: Floats  # (n, k): of those symbols

    @classmethod
    def allocate(cls, char_count: int, alternative_count: int) -> "Scores":
        """Return arrays for the results. Only `unknown` is initialized, to False."""
        return cls(
            np.empty(char_count, np.float32),
            np.zeros(char_count, bool),
            np.empty((char_count, alternative_count), np.int64),
            np.empty((char_count, alternative_count), np.float32),
        )

    def fill_rows(self, indices: Ints, head: Head, outputs: Floats, targets: Ints) -> None:
        """Score `targets` (m,) given the last layer's `outputs` (m, H), into `indices` (m,)."""
        nats = np.empty(len(indices), np.float32)
        alternative_count = self.top_ids.shape[1]
        # With a zero gradient scale, the head yields weights proportional to the probabilities.
        for rows, weights in head.iter_cross_entropy(
            outputs, targets, nats, np.zeros(2, np.float32)
        ):
            if not alternative_count:
                continue
            weights = to_host(weights)
            if alternative_count == 1:
                top_ids = weights.argmax(1)[:, None]
            else:
                top_ids = np.argsort(-weights, 1)[:, :alternative_count]
            self.top_ids[indices[rows]] = top_ids
            totals = weights.sum(1, keepdims=True)
            self.probabilities[indices[rows]] = np.take_along_axis(weights, top_ids, 1) / totals
        self.nats[indices] = nats

    def copy_rows(self, indices: Ints, source: "Scores", source_indices: Ints) -> None:
        """Copy the rows `source_indices` of `source` to `indices`, in all fields but `unknown`."""
        self.nats[indices] = source.nats[source_indices]
        self.top_ids[indices] = source.top_ids[source_indices]
        self.probabilities[indices] = source.probabilities[source_indices]
