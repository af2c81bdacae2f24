"""Inference for a regressor, whose output is the standardized target."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from charrnn.arrays import Floats
from charrnn.data.ngrams import SparseTargets
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.predictor import Prediction
from charrnn.tasks.vector.predictor import VectorPredictor

SIGNIFICANT_DIGITS = 5  # of the targets' standard deviation, to which predictions are rounded
MAX_STANDARD_SCORE = 1e6  # keeps the squared error of any held-out target within float32


class NumberPredictor(VectorPredictor):
    """Predicts one number for each text. Its probability is NaN, which outputs leave empty."""

    @staticmethod
    def encode_targets(targets: Sequence[str], metadata: ModelMetadata) -> SparseTargets:
        scale = metadata.target_scale
        assert scale
        scores = np.array(
            [float(target) / scale.std - scale.mean / scale.std for target in targets]
        )
        values = scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE).astype(np.float32)
        return SparseTargets(np.arange(len(values) + 1), np.zeros(len(values), np.int64), values)

    def decode_outputs(self, outputs: Floats, top_k: int) -> list[list[Prediction]]:
        scale = self.metadata.target_scale
        assert scale
        decimal_count = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale.std))
        return [
            [Prediction(repr(round(scale.mean + scale.std * output, decimal_count)), math.nan)]
            for output in outputs[:, 0].tolist()
        ]

    def describe_outputs(self) -> dict[str, Any]:
        return {"scale": vars(self.metadata.target_scale)}
