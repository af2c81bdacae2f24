"""Softmax in host memory. The training loss uses `Backend.cross_entropy` instead."""

import numpy as np

from charrnn.arrays import Floats


def softmax(logits: Floats) -> Floats:
    """Return the probabilities for `logits`, normalized over the last axis."""
    weights: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log probabilities for `logits`, normalized over the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
