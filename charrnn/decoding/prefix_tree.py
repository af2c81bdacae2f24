"""A trie over a batch of sequences, so that the network reads each shared prefix only once.

In a list of names or a log, shared prefixes are a large fraction of all characters.
"""

import numpy as np

from charrnn.arrays import Bools, Ints


class PrefixTree:
    """The deepest level of a trie that grows by one token at a time. A node is a distinct prefix.

    Initially all `sequence_count` sequences are at the root, whose token is `root_id`.
    """

    def __init__(self, sequence_count: int, root_id: int) -> None:
        self.nodes: Ints = np.zeros(sequence_count, np.int64)  # each sequence's node
        self.parents: Ints = np.zeros(1, np.int64)  # each node's parent in the previous level
        self.token_ids: Ints = np.full(1, root_id)  # each node's last token

    def is_sharing_profitable(self, flops_per_token: int, overhead_flops: float) -> bool:
        """Return whether this level saves a fifth of the steps, and at least `overhead_flops`."""
        saved_steps = len(self.nodes) - len(self.parents)
        return (
            saved_steps >= len(self.nodes) / 5 and saved_steps * flops_per_token >= overhead_flops
        )

    def append_tokens(self, token_ids: Ints) -> None:
        """Advance to the next level by appending one of `token_ids` to each sequence."""
        edges, self.nodes = np.unique(self.nodes << 32 | token_ids, return_inverse=True)
        self.parents = edges >> 32
        self.token_ids = edges & 0xFFFFFFFF

    def retain_sequences(self, mask: Bools) -> None:
        """Remove the sequences where `mask` is False, and the nodes that no sequence then uses."""
        is_used = np.bincount(self.nodes[mask], minlength=len(self.parents)) > 0
        self.nodes = np.cumsum(is_used)[self.nodes[mask]] - 1
        self.parents = self.parents[is_used]
        self.token_ids = self.token_ids[is_used]
