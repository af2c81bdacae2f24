"""A cache of the prefixes that had a high match weight in earlier rounds.

Resampling always retains these prefixes. The lookahead depends only on the automaton's state, so
it cannot predict, for example, that most long names start with "oluwa". Sampling such a prefix in
only a few rounds would give the importance weights a high variance.
"""

from typing import NamedTuple

import numpy as np

from charrnn.arrays import Ints, Keys
from charrnn.scoring.aggregation import Doubles


class ParticleStep(NamedTuple):
    """The particles after one step."""

    parents: Ints  # indices into the previous step's particles
    symbol_ids: Ints  # each particle's last symbol
    hashes: Keys  # of each particle's whole text


_ENTRY_DTYPE = np.dtype(
    [("hash", "u8"), ("parent_hash", "u8"), ("symbol_id", "i8"), ("weight", "f8")]
)
ROOT_HASHES = np.zeros(1, np.uint64)  # of the single particle before the first step


class PrefixCache:
    """Tracks the prefixes whose mean fraction of a round's match weight is at least `min_weight`.

    An entry is evicted when that mean falls below an eighth of `min_weight`.
    """

    def __init__(self, min_weight: float) -> None:
        self._min_weight = min_weight
        self._round_count = 0
        self._entries_by_step: dict[int, np.ndarray] = {}  # weights are summed over all rounds

    def find_children(self, step: int, parent_hashes: Keys) -> tuple[Ints, Ints]:
        """Find the cached prefixes of `step` that extend a particle in `parent_hashes`.

        Return each one's index into `parent_hashes`, and its last symbol's ID.
        """
        entries = self._entries_by_step.get(step, np.zeros(0, _ENTRY_DTYPE))
        entries = entries[entries["weight"] >= self._min_weight * self._round_count]
        order = np.argsort(parent_hashes)
        ranks = np.searchsorted(parent_hashes, entries["parent_hash"], sorter=order)
        parents = order.take(ranks, mode="clip")
        has_parent = parent_hashes[parents] == entries["parent_hash"]
        return parents[has_parent], entries["symbol_id"][has_parent]

    def add_round(
        self,
        history: list[ParticleStep],
        match_steps: Ints,
        match_indices: Ints,
        match_weights: Doubles,
    ) -> None:
        """Add each of the normalized `match_weights` to every prefix of its match.

        Match i is the particle `match_indices[i]` of `history[match_steps[i] - 1]`.
        """
        self._round_count += 1
        child_parents = np.zeros(0, np.int64)
        child_weights = np.zeros(0)
        for step, (parents, symbol_ids, hashes) in reversed(list(enumerate(history))):
            ends_here = match_steps == step + 1
            new_entries = np.zeros(len(parents), _ENTRY_DTYPE)
            new_entries["hash"] = hashes
            new_entries["symbol_id"] = symbol_ids
            parent_hashes = history[step - 1].hashes if step else ROOT_HASHES
            new_entries["parent_hash"] = parent_hashes[parents]
            new_entries["weight"] = np.bincount(
                np.append(child_parents, match_indices[ends_here]),
                np.append(child_weights, match_weights[ends_here]),
                minlength=len(parents),
            )
            child_parents = parents
            child_weights = new_entries["weight"]
            self._merge_entries(step, new_entries)

    def _merge_entries(self, step: int, new_entries: np.ndarray) -> None:
        """Add `new_entries` to those of `step`, summing weights by hash, and evict light ones."""
        entries = np.append(self._entries_by_step.get(step, new_entries[:0]), new_entries)
        _, unique_indices, inverse = np.unique(
            entries["hash"], return_index=True, return_inverse=True
        )
        merged = entries[unique_indices]
        merged["weight"] = np.bincount(inverse, entries["weight"])
        eviction_threshold = self._min_weight * self._round_count / 8
        self._entries_by_step[step] = merged[merged["weight"] >= eviction_threshold]
