"""Scoring of the prefixes that many texts share, with one forward pass per distinct prefix."""

from functools import partial
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.data.window import Window
from charrnn.decoding.prefix_tree import PrefixTree
from charrnn.nn.language import LanguageNetwork
from charrnn.scoring.scores import Scores
from charrnn.scoring.workers import WorkerNetworks

LEVEL_OVERHEAD_FLOPS = 5e7  # the cost of building one level of the prefix tree, in FLOPs
MAX_STATE_BYTES = 24 << 20  # for the recurrent states of one level
MAX_BATCH_SIZE = 512  # tree nodes per forward pass


class Remainder(NamedTuple):
    """The characters that `score_prefixes` did not score."""

    indices: Ints  # of those characters in the original window
    window: Window  # one-dimensional, with a reset at the start of each text's suffix
    states: Floats  # (n, L, S * H)
    state_indices: Ints  # at each reset, the row of `states` to continue from


def score_prefixes(
    workers: WorkerNetworks, window: Window, scores: Scores, initial_state: Floats
) -> Remainder:
    """Score the texts of `window` one depth at a time, while enough of them share a prefix.

    `window` is one-dimensional, with a reset at the start of each text. Every text starts from
    `initial_state` (1, L, S * H). The results are written into `scores`.
    """
    states = initial_state
    is_unscored = np.ones(len(window.resets), bool)
    # The last text is excluded, because the stream continues from its final state.
    indices = np.flatnonzero(window.resets)[:-1]
    tree = PrefixTree(len(indices), window.inputs[window.resets.argmax()])
    while (
        tree.is_sharing_profitable(workers.network.flops_per_token, LEVEL_OVERHEAD_FLOPS)
        and len(tree.parents) * initial_state.nbytes <= MAX_STATE_BYTES
    ):
        parent_states = states
        states = workers.network.make_zero_state(len(tree.parents))
        workers.split_rows(partial(_advance_nodes, tree, parent_states, states), len(states))
        del parent_states
        tree.append_tokens(window.targets[indices])
        node_scores = Scores.allocate(len(tree.parents), scores.top_ids.shape[1])
        workers.split_rows(partial(_score_nodes, tree, states, node_scores), len(tree.parents))
        scores.copy_rows(indices, node_scores, tree.nodes)
        is_unscored[indices] = False
        has_next = ~window.resets[indices + 1]
        indices = indices[has_next] + 1
        tree.retain_sequences(has_next)

    resets = window.resets.copy()
    resets[indices] = True
    state_indices = np.full(len(is_unscored), len(states))  # the row of `initial_state`
    state_indices[indices] = tree.parents[tree.nodes]
    unscored_indices = np.flatnonzero(is_unscored)
    return Remainder(
        unscored_indices,
        window._replace(resets=resets).select(unscored_indices),
        np.concatenate([states, initial_state]),
        state_indices[unscored_indices],
    )


def _advance_nodes(
    tree: PrefixTree, parent_states: Floats, states: Floats, network: LanguageNetwork, nodes: slice
) -> None:
    """Compute `states[nodes]` from each node's symbol and its parent's state."""
    for batch in _split_into_batches(nodes):
        _, states[batch] = network.forward_step(
            tree.token_ids[batch], parent_states[tree.parents[batch]]
        )


def _score_nodes(
    tree: PrefixTree, parent_states: Floats, scores: Scores, network: LanguageNetwork, nodes: slice
) -> None:
    """Score the symbol of each of `nodes`, given its parent's state, into `scores`."""
    for batch in _split_into_batches(nodes):
        outputs = network.get_outputs(parent_states[tree.parents[batch]])
        indices = np.arange(batch.start, batch.stop)
        scores.fill_rows(indices, network.head, outputs, tree.token_ids[batch])


def _split_into_batches(nodes: slice) -> list[slice]:
    starts = range(nodes.start, nodes.stop, MAX_BATCH_SIZE)
    return [slice(start, min(start + MAX_BATCH_SIZE, nodes.stop)) for start in starts]
