"""The softmax cross-entropy loss and its gradient."""

import numpy as np

from charrnn.arrays import Floats, Ints


def cross_entropy(logits: Floats, targets: Ints, nats: Floats, scale: Floats) -> None:
    """Set `nats` (N,) to each row's loss, and overwrite `logits` (N, V) with their gradient."""
    gradient_scale, smoothing = scale
    target_indices = np.arange(len(targets)), targets
    has_target = targets >= 0
    shifted = logits - logits.max(axis=1, keepdims=True)  # so that exp cannot overflow
    normalizer = np.exp(shifted).sum(axis=1)
    nats[:] = has_target * (np.log(normalizer) - shifted[target_indices])
    logits[:] = np.exp(shifted) / normalizer[:, None]
    if gradient_scale:  # the gradient is the probabilities minus the smoothed one-hot target
        logits -= smoothing / logits.shape[1]
        logits[target_indices] -= 1 - smoothing
        logits *= gradient_scale * has_target[:, None]
