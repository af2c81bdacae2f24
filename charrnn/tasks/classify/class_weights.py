"""Balanced class weights, as offsets of a calibrated classifier's logits.

The minimizer of a cross-entropy with class weights w is proportional to w times the unweighted
probabilities. Adding log w to the logits therefore has the effect of training with w, without the
gradient noise of heavily weighted rows (logit adjustment; Menon et al., 2021).
"""

from dataclasses import replace

import numpy as np

from charrnn.model.model import Model


def add_class_weights(model: Model) -> Model:
    """Return `model` with the log of its class weights added to the n-gram model's bias."""
    return _shift_bias(model, 1)


def remove_class_weights(model: Model) -> Model:
    """Invert `add_class_weights`, for fine-tuning."""
    return _shift_bias(model, -1)


def _shift_bias(model: Model, sign: int) -> Model:
    if model.metadata.task_config.class_weight != "balanced":
        return model
    counts = np.maximum(model.metadata.labels.counts, 1)
    bias = model.statistics["ngrams.bias"] + sign * np.log(counts.mean() / counts)
    return replace(model, statistics=model.statistics | {"ngrams.bias": bias.astype(np.float32)})
