"""Fits weights for several sets of logits, so that the softmax of their sum is calibrated.

With one set this is temperature scaling (Guo et al., 2017).
"""

import math
from collections.abc import Sequence

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.nn.softmax import log_softmax

MAX_CALIBRATION_LOGITS = 3_000_000  # fitting to more logits than this gains little
FORBIDDEN_LOGIT = -1e4  # added to the logit of a class that a model cannot produce
MAX_NEWTON_ITERATIONS = 25


def compute_unproducible_loss(class_counts: Sequence[int]) -> float:
    """Return the finite loss, in nats, for a target that a model cannot produce.

    It is the cost of an event that never occurred in training, plus that of a uniform guess.
    """
    return math.log((sum(class_counts) + 2) * len(class_counts))


def compute_losses(logits: Floats, targets: Ints, unproducible_loss: float) -> Floats:
    """Return the cross-entropy of each row of `logits`. A negative target is unproducible."""
    losses = -log_softmax(logits)[np.arange(len(targets)), targets]
    return np.where(targets < 0, np.float32(unproducible_loss), losses)


def fit_logit_weights(
    logits: Floats, targets: Ints, prior_weights: Floats, l2_strength: float
) -> Floats:
    """Return the weights (sets,) that minimize the cross-entropy of `logits @ weights`.

    `logits` is (N, classes, sets) and `targets` is (N,). An L2 penalty of `l2_strength` pulls the
    weights toward `prior_weights`. The solver is Newton's method with step halving.
    """
    rows = np.arange(len(targets))
    set_count = len(prior_weights)
    logits = logits - logits[rows, targets][:, None]

    def evaluate_weights(weights: Floats) -> tuple[float, Floats]:
        """Return the penalized loss, and the log-probabilities (N, classes)."""
        log_probabilities = log_softmax(logits @ weights)
        penalty = l2_strength / 2 * np.square(weights - prior_weights).sum()
        return penalty - log_probabilities[rows, targets].sum(dtype=float), log_probabilities

    weights = prior_weights
    loss, log_probabilities = evaluate_weights(weights)
    for _ in range(MAX_NEWTON_ITERATIONS):
        weighted_logits = np.exp(log_probabilities)[:, :, None] * logits
        means = weighted_logits.sum(axis=1)
        second_moments = weighted_logits.reshape(-1, set_count).T @ logits.reshape(-1, set_count)
        hessian = second_moments - means.T @ means + l2_strength * np.eye(set_count)
        gradient = means.sum(axis=0) + l2_strength * (weights - prior_weights)
        step = np.linalg.lstsq(hessian, gradient)[0].astype(np.float32)
        new_loss, log_probabilities = evaluate_weights(weights - step)
        while new_loss > loss and np.abs(step).max() > 1e-5:
            step /= 2
            new_loss, log_probabilities = evaluate_weights(weights - step)
        weights = weights - step
        if loss - new_loss < 1e-4 * len(targets):
            break
        loss = new_loss
    return weights
