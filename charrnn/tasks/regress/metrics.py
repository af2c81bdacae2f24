"""A regressor's root mean squared error, mean absolute error and R²."""

import math
from typing import Any

from charrnn.arrays import Floats, Ints
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.supervised.metrics import Metrics
from charrnn.tasks.supervised.mistakes import Verdict


class RegressionMetrics(Metrics):
    """Accumulates the errors in constant memory. `math.hypot` cannot overflow or underflow."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._error_norm = 0.0
        self._absolute_error_sum = 0.0
        self._target_mean = 0.0
        self._deviation_norm = 0.0  # of the targets from their mean, by Welford's algorithm

    def add_logits(self, logits: Floats, target_ids: Ints) -> None:
        return  # `add_verdict` has the targets in double precision

    def add_verdict(self, verdict: Verdict) -> None:
        self.row_count += 1
        target = float(verdict.example.target)
        error = float(verdict.prediction.text) - target
        self._error_norm = math.hypot(self._error_norm, error)
        self._absolute_error_sum += abs(error)
        deviation = target - self._target_mean
        self._target_mean += deviation / self.row_count
        self._deviation_norm = math.hypot(
            self._deviation_norm, deviation * math.sqrt(1 - 1 / self.row_count)
        )

    def compute_results(self) -> dict[str, Any]:
        """Return the metrics. "r2" is None if all targets are equal."""
        ratio = self._error_norm / self._deviation_norm if self._deviation_norm else math.inf
        return {
            "examples": self.row_count,
            "rmse": self._error_norm / math.sqrt(self.row_count),
            "mae": self._absolute_error_sum / self.row_count,
            "r2": 1 - ratio * ratio if math.isfinite(ratio * ratio) else None,
        }
