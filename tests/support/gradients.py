"""The comparison of a training step with the oracle's loss and its complex-step derivative."""

import numpy as np
import pytest


def assert_step_matches_oracle(run, step, examples, compute_log_probabilities, label_smoothing):
    """Check the loss of `step`, and its gradient along a random direction in each tensor of `run`.

    Each of `examples` is the inputs of `compute_log_probabilities`, followed by the targets.
    """

    def compute_loss(flat_weights, smoothing):
        tensors = run.weights.with_buffer(flat_weights).tensors
        losses = []
        for *inputs, targets in examples:
            log_probabilities = compute_log_probabilities(
                run.metadata.architecture, tensors, *inputs
            )
            target_losses = -log_probabilities[np.arange(len(log_probabilities)), targets]
            losses.extend((1 - smoothing) * target_losses - smoothing * log_probabilities.mean(1))
        return np.mean(losses)

    flat_weights = run.weights.flat.astype(float)
    generator = np.random.default_rng(1)
    assert step.loss == pytest.approx(compute_loss(flat_weights, 0), rel=1e-5)
    for name, tensor_slice in run.weights.slices.items():
        direction = np.zeros_like(flat_weights)
        direction[tensor_slice] = generator.standard_normal(direction[tensor_slice].shape)
        expected = compute_loss(flat_weights + 1e-20j * direction, label_smoothing).imag * 1e20
        assert step.gradient.flat @ direction == pytest.approx(expected, rel=1e-3, abs=1e-6), name
