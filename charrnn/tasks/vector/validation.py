"""The held-out outputs of a network and an n-gram model, and the weights that combine them."""

from typing import Any, ClassVar

import numpy as np

from charrnn.arrays import Bools, Floats
from charrnn.tasks.supervised.calibration import MAX_NEWTON_ITERATIONS
from charrnn.tasks.supervised.rehearsal import Rehearsal
from charrnn.tasks.supervised.validation import (
    MAX_WEIGHT,
    MIN_WEIGHT,
    PRIOR_STRENGTH,
    HeldOutLogits,
)

TERM_COUNT = 3  # the network's output, the n-gram model's, and the constant 1


class HeldOutVectors(HeldOutLogits):
    """N held-out rows, whose `logits` are (N, outputs, TERM_COUNT) and `targets` (N, outputs).

    A subclass defines the loss of one output, and the first two derivatives.
    """

    is_logistic: ClassVar[bool]

    @staticmethod
    def compute_losses(outputs: Any, targets: Any) -> Any:
        """Return the loss of each element of `outputs`."""
        raise NotImplementedError

    @staticmethod
    def compute_derivatives(outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Return the first and the second derivative of `compute_losses` for each of `outputs`."""
        raise NotImplementedError

    def fit_weights(self, prior_weights: Floats, is_used: Bools | bool = True) -> Floats:
        """Return (TERM_COUNT,): the weights that minimize the loss of the rows where `is_used`.

        An L2 penalty pulls them toward `prior_weights`. The solver is damped Newton's method.
        """
        is_used = np.broadcast_to(is_used, len(self.targets))
        terms = self.logits[is_used].reshape(-1, TERM_COUNT)
        targets = self.targets[is_used].ravel()
        weights = prior = prior_weights[:TERM_COUNT]

        def compute_objective(candidate: Floats) -> float:
            penalty = PRIOR_STRENGTH / 2 * np.square(candidate - prior).sum()
            return penalty + self.compute_losses(terms @ candidate, targets).sum(dtype=float)

        loss = compute_objective(weights)
        for _ in range(MAX_NEWTON_ITERATIONS):
            slopes, curvatures = self.compute_derivatives(terms @ weights, targets)
            hessian = (terms.T * curvatures) @ terms + PRIOR_STRENGTH * np.eye(TERM_COUNT)
            gradient = slopes @ terms + PRIOR_STRENGTH * (weights - prior)
            step = np.linalg.lstsq(hessian, gradient)[0].astype(np.float32)
            while (new_loss := compute_objective(weights - step)) > loss and abs(step).max() > 1e-5:
                step /= 2
            weights = weights - step
            if loss - new_loss <= 1e-4 * loss:
                break
            loss = new_loss
        return np.append(weights[:2].clip(MIN_WEIGHT, MAX_WEIGHT), weights[2:])

    def compute_loss(self, prior_weights: Floats, unproducible_loss: float) -> float:
        """Return the mean loss. Odd rows use weights fitted to even rows, and vice versa."""
        total_loss = float(self.loss_offsets.sum(dtype=float))
        for is_scored in (self.rows % 2 == 0, self.rows % 2 == 1):
            weights = HeldOutVectors.fit_weights(self, prior_weights, ~is_scored)
            losses = self.compute_losses(self.logits[is_scored] @ weights, self.targets[is_scored])
            total_loss += float(losses.sum(dtype=float))
        return max(0.0, total_loss / len(self.targets))

    def use_sampled_targets(self, synthetic: Rehearsal) -> HeldOutLogits:
        """Return a copy with the loss offsets of `synthetic`, whose pairs hold sampled targets."""
        return self._replace(loss_offsets=synthetic.loss_offsets[: len(self.targets)])
