"""Viterbi decoding of tag sequences. BIO tags have transition scores, and others are independent.

The network scores each word's tag separately, so it may split a span where it is unsure. The scores
rule out invalid BIO, and penalize the pairs of tags that were rarer than chance in training.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.model.model import Model
from charrnn.tasks.words import bio

# (C + 1, C): how often each BIO tag followed each tag or, in the last row, started a sentence.
TRANSITION_COUNTS = "transitions.counts"
# Of the negative pointwise mutual information. On street addresses it gained 1.6 points of span F1
# in cross-validation, and a weight of 1 gained 1.4.
TRANSITION_WEIGHT = 0.5
INVALID_SCORE = -1e30
MAX_CANDIDATES = 1 << 21  # path extensions in memory at once, unless one sentence has more


def count_transitions(sentences: Iterable[Ints], tag_count: int, base_counts: Any = None) -> Any:
    """Return TRANSITION_COUNTS for the tag ids `sentences`, added to a base model's.

    A negative id is a tag that the model does not have.
    """
    counts = np.zeros((tag_count + 1, tag_count), np.uint32)
    if base_counts is not None:
        base_tag_count = base_counts.shape[1]
        counts[[*range(base_tag_count), tag_count], :base_tag_count] = base_counts
    tag_ids = np.concatenate([np.append(tag_count, ids) for ids in sentences])
    previous_ids, next_ids = tag_ids[:-1], tag_ids[1:]
    is_counted = (previous_ids >= 0) & (next_ids >= 0) & (next_ids < tag_count)
    np.add.at(counts, (previous_ids[is_counted], next_ids[is_counted]), 1)
    return counts


def compute_transition_scores(model: Model) -> Floats | None:
    """Return scores in the layout of TRANSITION_COUNTS, or None unless `model` has BIO tags."""
    if TRANSITION_COUNTS not in model.statistics:
        return None
    counts = model.statistics[TRANSITION_COUNTS].astype(float)
    priors = (counts.sum(0) + 1) / (counts.sum() + counts.shape[1])
    probabilities = (counts + priors) / (counts.sum(1, keepdims=True) + 1)
    scores = TRANSITION_WEIGHT * np.minimum(np.log(probabilities / priors), 0)
    names = model.metadata.labels.names
    is_valid = [[bio.can_follow(tag, previous) for tag in names] for previous in (*names, "O")]
    return np.where(is_valid, scores, INVALID_SCORE).astype(np.float32)


def decode_tags(
    log_probabilities: Floats, transition_scores: Floats | None, top_k: int
) -> Iterator[list[tuple[Ints, float]]]:
    """Yield up to `top_k` tag sequences for each of B sentences, with their log probabilities.

    `log_probabilities` is (B, S, C). The best sequence is first, and invalid ones are omitted.
    """
    sentence_count, _, tag_count = log_probabilities.shape
    if transition_scores is None and top_k == 1:
        scores = log_probabilities.max(2).sum(1, dtype=float).tolist()
        yield from ([result] for result in zip(log_probabilities.argmax(2), scores, strict=True))
        return
    chunk_size = max(1, MAX_CANDIDATES // (top_k * tag_count**2))
    for start in range(0, sentence_count, chunk_size):
        chunk = log_probabilities[start : start + chunk_size]
        if transition_scores is None:
            paths, scores = _search_paths(chunk, np.zeros((tag_count + 1, 1), np.float32), top_k)
        else:
            paths, scores = _search_paths(chunk, transition_scores, top_k)
            scores -= _compute_log_partition(chunk, transition_scores)[:, None]
        for sentence_paths, sentence_scores in zip(paths, scores.tolist(), strict=True):
            results = zip(sentence_paths, sentence_scores, strict=True)
            yield [(path, score) for path, score in results if score > INVALID_SCORE / 2]


def _search_paths(log_probabilities: Floats, transition_scores: Floats, top_k: int) -> Any:
    """Return the best paths (B, top_k, S) and their scores (B, top_k).

    Each step keeps the `top_k` best paths that end in each tag, as the states
    `tag_id * top_k + rank`. `transition_scores` may have one column for all tags.
    """
    sentence_count, length, tag_count = log_probabilities.shape
    state_transitions = np.repeat(transition_scores[:-1].T, top_k, axis=1)
    scores = np.full((sentence_count, tag_count, top_k), INVALID_SCORE, np.float32)
    scores[:, :, 0] = transition_scores[-1] + log_probabilities[:, 0]
    back_pointers = []
    for step in range(1, length):
        candidates = scores.reshape(sentence_count, 1, -1) + state_transitions
        states, scores = _select_top(candidates, top_k)
        scores = scores + log_probabilities[:, step, :, None]
        back_pointers.append(states.reshape(sentence_count, -1))
    states, scores = _select_top(scores.reshape(sentence_count, -1), top_k)
    reversed_states = [states]
    for pointers in reversed(back_pointers):
        reversed_states.append(
            np.take_along_axis(pointers, reversed_states[-1] % pointers.shape[1], 1)
        )
    return np.stack(reversed_states[::-1], 2) // top_k, scores.astype(float)


def _select_top(values: Floats, count: int) -> tuple[Ints, Floats]:
    """Return the indices and the values of the `count` largest `values` along the last axis."""
    if count == 1:
        indices = values.argmax(-1, keepdims=True)
    else:
        indices = np.argsort(-values, kind="stable")[..., :count].copy()
    return indices, np.take_along_axis(values, indices, -1)


def _compute_log_partition(log_probabilities: Floats, transition_scores: Floats) -> Any:
    """Return (B,): the log of the total weight of all paths, by the forward algorithm."""
    transition_weights = np.exp(transition_scores, dtype=float)
    emission_weights = np.exp(log_probabilities, dtype=float) + np.finfo(float).tiny
    log_totals = np.zeros(len(log_probabilities))
    weights = transition_weights[-1]
    for step_weights in emission_weights.transpose(1, 0, 2):
        weights = weights * step_weights
        totals = weights.sum(1, keepdims=True)
        log_totals += np.log(totals[:, 0])
        weights = np.einsum("bp,pc->bc", weights / totals, transition_weights[:-1])
    return log_totals
