"""Inference for a multi-label classifier, whose outputs are the logits of independent labels."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from charrnn.arrays import Floats
from charrnn.config.options import Overrides
from charrnn.data.example_reader import LABEL_SEPARATOR, split_labels
from charrnn.data.ngrams import SparseTargets
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.tasks.predictor import Prediction
from charrnn.tasks.supervised.statistics import ENSEMBLE_WEIGHTS
from charrnn.tasks.vector.predictor import VectorPredictor


def compute_sigmoid(logits: Any) -> Any:
    """Return the probabilities for `logits`, with full relative precision for small ones."""
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))


def get_threshold(model: Model) -> float:
    """Return the probability from which `model` predicts a label."""
    return float(model.statistics[ENSEMBLE_WEIGHTS][3])


class LabelSetPredictor(VectorPredictor):
    """Predicts a set of labels. By default, that is one prediction with the set's probability."""

    _joins_labels = True
    _uses_top_k = False
    _threshold_override: float | None = None

    def configure_output(self, overrides: Overrides) -> Self:
        """Select the form of the predictions for the options `overrides` of `predict`.

        `top` selects labels by rank, and `min_probability` replaces the fitted threshold. With
        `top`, or in JSON lines that are not appended to rows, each label is a prediction.
        """
        self._uses_top_k = bool(overrides.get("top"))
        lists_labels = overrides.get("format") == "jsonl" and not overrides.get("append")
        self._joins_labels = not (self._uses_top_k or lists_labels)
        self._threshold_override = overrides.get("min_probability")
        return self

    @staticmethod
    def encode_targets(targets: Sequence[str], metadata: ModelMetadata) -> SparseTargets:
        """Return indicator vectors, without the labels that `metadata` lacks."""
        label_ids = metadata.labels.build_id_map()
        rows = [
            [label_ids[label] for label in split_labels(target) if label in label_ids]
            for target in targets
        ]
        labels = np.array([label_id for row in rows for label_id in row], np.int64)
        offsets = np.cumsum([0, *map(len, rows)])
        return SparseTargets(offsets, labels, np.ones(len(labels), np.float32))

    def compute_probabilities(self, texts: Sequence[str]) -> Floats:
        return compute_sigmoid(self.compute_outputs(texts))

    def decode_outputs(self, outputs: Floats, top_k: int) -> list[list[Prediction]]:
        threshold = self._threshold_override
        if threshold is None:
            threshold = get_threshold(self.model)
        predictions = []
        for logits, probabilities in zip(outputs, compute_sigmoid(outputs), strict=True):
            if self._uses_top_k:
                label_ids = np.argsort(-logits, kind="stable")[:top_k]
            else:
                label_ids = np.flatnonzero(probabilities >= threshold)
                label_ids = label_ids[np.argsort(-logits[label_ids], kind="stable")]
            names = [self.label_names[label_id] for label_id in label_ids.tolist()]
            if self._joins_labels:
                factors = 1 - probabilities
                factors[label_ids] = probabilities[label_ids]
                predictions.append([Prediction(LABEL_SEPARATOR.join(names), float(factors.prod()))])
            else:
                predictions.append(list(map(Prediction, names, probabilities[label_ids].tolist())))
        return predictions

    def describe_outputs(self) -> dict[str, Any]:
        return {"threshold": get_threshold(self.model)}
