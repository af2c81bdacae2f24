"""Batched beam search."""

from collections.abc import Callable
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, Ints

# Maps each hypothesis's batch index, last token and state to the log probabilities (hypotheses, V)
# of its next token, and its next state.
StepFunction = Callable[[Ints, Ints, Any], tuple[Floats, Any]]
END_ID = 0  # also the input of the first step
# A hypothesis is pruned if it trails the best by more than this many nats times the beam width.
MARGIN_PER_HYPOTHESIS = 1.25


def search_beam(
    step: StepFunction,
    state: Floats | Ints,
    max_lengths: Ints,
    beam_width: int,
    output_count: int,
    margin: float | None = None,
    recombination_length: int = 0,
) -> list[list[tuple[float, list[int]]]]:
    """Return up to `output_count` (log probability, tokens) for each row of `state`, best first.

    `max_lengths` (B,) limits the number of tokens before the end token. `margin`, in nats,
    overrides the pruning margin.

    With a `recombination_length`, hypotheses that agree in that many final tokens are assumed to
    have the same future, and only the best `output_count` of them continue. Alternatives in the
    distant past then cannot fill the beam.
    """
    batch_size = len(state)
    beam_width = max(beam_width, output_count)
    margin = margin or MARGIN_PER_HYPOTHESIS * beam_width
    # These four have a row for each active hypothesis.
    batch_indices = np.arange(batch_size)
    tokens = np.full(batch_size, END_ID)
    scores = np.zeros(batch_size)
    recent_tokens = np.zeros((batch_size, recombination_length), np.uint64)
    hash_weights = rng.draw_bits(np.uint64(1), np.arange(recombination_length + 1, dtype=np.uint64))
    backpointers: list[tuple[Ints, Ints]] = []  # for each step, the hypotheses' parents and tokens
    # For each batch row, the (score, length, row) of its best complete outputs, worst first.
    finished: list[list[tuple[float, int, int]]] = [[] for _ in range(batch_size)]
    score_thresholds = np.full(batch_size, -np.inf)  # the score needed to enter `finished`
    while len(batch_indices):
        log_probabilities, state = step(batch_indices, tokens, state)
        totals = scores[:, None] + log_probabilities
        totals[max_lengths[batch_indices] <= len(backpointers), END_ID + 1 :] = -np.inf
        best_scores = np.full(batch_size, -np.inf)
        np.maximum.at(best_scores, batch_indices, totals.max(axis=1))
        # Scores never increase, so a hypothesis below the threshold cannot recover.
        cutoffs = np.maximum(score_thresholds, best_scores - margin)
        is_candidate = totals > cutoffs[batch_indices, None]
        if np.count_nonzero(is_candidate) > 4 * beam_width * len(batch_indices):
            # Too many to sort, so first keep only each hypothesis's best extensions.
            is_candidate &= totals >= np.partition(totals, -beam_width)[:, -beam_width, None]
        parents, tokens = np.nonzero(is_candidate)
        scores = totals[parents, tokens]
        batch_indices = batch_indices[parents]
        order = np.lexsort((-scores, batch_indices))
        if recombination_length:
            hashes = (recent_tokens @ hash_weights[1:])[parents] + batch_indices.astype(np.uint64)
            hashes += tokens.astype(np.uint64) * hash_weights[0]
            order = order[_rank_within_groups(hashes[order]) < output_count]
        selected = order[_rank_within_groups(batch_indices[order]) < beam_width]

        for index in selected[tokens[selected] == END_ID].tolist():
            outputs = finished[batch_indices[index]]
            output = float(scores[index]), len(backpointers), parents[index]
            outputs[:] = sorted([*outputs, output])[-output_count:]
            if len(outputs) == output_count:
                score_thresholds[batch_indices[index]] = outputs[0][0]
        is_above_threshold = scores[selected] > score_thresholds[batch_indices[selected]]
        selected = selected[(tokens[selected] != END_ID) & is_above_threshold]
        parents = parents[selected]
        batch_indices = batch_indices[selected]
        tokens = tokens[selected]
        scores = scores[selected]
        state = state[parents]
        backpointers.append((parents, tokens))
        if recombination_length:
            recent_tokens = np.column_stack([recent_tokens[parents, 1:], tokens.astype(np.uint64)])
    return [
        [
            (score, _backtrack_tokens(backpointers[:length], row))
            for score, length, row in reversed(outputs)
        ]
        for outputs in finished
    ]


def _rank_within_groups(groups: np.ndarray) -> Ints:
    """Return, for each item of `groups`, the number of earlier items that equal it."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _backtrack_tokens(backpointers: list[tuple[Ints, Ints]], row: int) -> list[int]:
    """Return the tokens of the hypothesis at `row` of the last step in `backpointers`."""
    reversed_tokens = []
    for parents, tokens in reversed(backpointers):
        reversed_tokens.append(tokens.item(row))
        row = parents.item(row)
    return reversed_tokens[::-1]
