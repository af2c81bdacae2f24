"""Unbiased resampling: the weighted sum over any subset of the items keeps its expectation."""

from collections.abc import Sequence

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.scoring.aggregation import Doubles


def resample_optimal(
    weights: Floats | Doubles,
    max_count: int,
    random: np.random.Generator,
    min_threshold: float = 0.0,
    forced_indices: Ints | Sequence[int] = (),
) -> tuple[Ints, Doubles]:
    """Select `forced_indices` and up to `max_count` other items, without replacement.

    As in Fearnhead and Clifford (2003), `weights` above a threshold are always selected, and the
    others with probability `weight / threshold`. The threshold is at least `min_threshold`. A zero
    weight is never selected. Return the selected indices and their inclusion probabilities.
    """
    indices = np.flatnonzero(weights)
    is_forced = np.zeros(len(weights), bool)
    is_forced[np.asarray(forced_indices, np.int64)] = True
    is_forced = is_forced[indices]
    positive_weights = weights[indices].astype(float)

    threshold = 0.0
    small_weights = positive_weights[~is_forced]
    candidate_count = len(small_weights)
    while candidate_count > max_count:
        previous_count = len(small_weights)
        threshold = small_weights.sum() / (max_count - candidate_count + previous_count)
        small_weights = small_weights[small_weights <= threshold]
        if previous_count - len(small_weights) <= max_count // 50:  # converged to within 2%
            break
    threshold = max(threshold, min_threshold, 1e-300)
    probabilities = np.where(is_forced, 1, np.minimum(positive_weights, threshold) / threshold)
    selected = np.unique(resample_systematic(probabilities, random))
    return indices[selected], probabilities[selected]


def resample_systematic(expected_counts: Doubles, random: np.random.Generator) -> Ints:
    """Return each index i repeated `expected_counts[i]` times, rounded up or down at random."""
    cumulative_counts = np.cumsum(expected_counts)
    points = np.arange(random.random(), cumulative_counts[-1:].sum())
    return np.searchsorted(cumulative_counts, points, "right").clip(max=len(expected_counts) - 1)
