"""Inference for a vector of independent outputs: the network's plus the n-gram model's."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from charrnn.arrays import Floats
from charrnn.data.ngrams import SparseTargets
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.classify.predictor import LabelPredictor
from charrnn.tasks.predictor import MAX_LOGITS, Prediction


def densify_targets(targets: SparseTargets, rows: Any, output_count: int) -> Floats:
    """Return the vectors (len(rows), output_count) of the texts with the indices `rows`."""
    vectors = np.zeros((len(rows), output_count), np.float32)
    for vector, row in zip(vectors, rows, strict=True):
        elements = slice(targets.offsets[row], targets.offsets[row + 1])
        vector[targets.labels[elements]] = targets.values[elements]
    return vectors


class VectorPredictor(LabelPredictor):
    """Computes C outputs for each of N texts. A subclass maps them to and from target strings."""

    @staticmethod
    @abstractmethod
    def encode_targets(targets: Sequence[str], metadata: ModelMetadata) -> SparseTargets:
        """Return the vectors that the model of `metadata` should output for `targets`."""

    @abstractmethod
    def decode_outputs(self, outputs: Floats, top_k: int) -> list[list[Prediction]]:
        """Return the predictions for each row of `outputs` (N, C)."""

    @abstractmethod
    def describe_outputs(self) -> dict[str, Any]:
        """Return the parameters of `decode_outputs`, for the report."""

    def compute_outputs(self, texts: Sequence[str]) -> Floats:
        """Return the outputs (N, C) for the prepared `texts`."""
        return self._compute_ensemble_logits(texts)

    def compute_target_vectors(self, targets: Sequence[str]) -> Floats:
        """Return `encode_targets` as a dense matrix (N, C)."""
        encoded = self.encode_targets(targets, self.metadata)
        return densify_targets(encoded, range(len(targets)), len(self.label_names))

    def predict_top_k(self, texts: Sequence[str], top_k: int) -> list[list[Prediction]]:
        predictions: list[list[Prediction]] = []
        block_size = max(1, MAX_LOGITS // len(self.label_names))
        for start in range(0, len(texts), block_size):
            block = list(map(self.prepare_text, texts[start : start + block_size]))
            predictions += self.decode_outputs(self.compute_outputs(block), top_k)
        return predictions

    def compute_target_logits(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[Floats, Any]]:
        """Return each text's outputs (C,) and target vector (C,)."""
        vectors = self.compute_target_vectors(targets)
        return list(zip(self.compute_outputs(texts), vectors, strict=True))

    def evaluate_batch(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> tuple[list[tuple[Floats, Any]], list[str]]:
        results = self.compute_target_logits(texts, targets)
        predictions = self.decode_outputs(np.array([outputs for outputs, _ in results]), 1)
        return results, [row[0].text for row in predictions]
