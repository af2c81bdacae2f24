"""A multi-label classifier's precision at 1, and its F1 scores over all labels and for each."""

from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from charrnn.arrays import Floats
from charrnn.data.example_reader import split_labels
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.classify.metrics import build_label_rows
from charrnn.tasks.supervised.metrics import Metrics
from charrnn.tasks.supervised.mistakes import Verdict


class MultiLabelMetrics(Metrics):
    """A label that the model lacks is a false negative, but does not add to the loss."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._top_hit_count = 0
        self._target_counts: Counter[str] = Counter()
        self._prediction_counts: Counter[str] = Counter()
        self._correct_counts: Counter[str] = Counter()

    def add_logits(self, logits: Floats, target_ids: Any) -> None:
        """Add one row's `logits` (labels,). `target_ids` (labels,) is its indicator vector."""
        self.row_count += 1
        self._total_loss += float(np.logaddexp(0, (1 - 2 * target_ids) * logits).sum())
        self._top_hit_count += int(target_ids[logits.argmax()])

    def add_verdict(self, verdict: Verdict) -> None:
        super().add_verdict(verdict)
        expected_labels = set(split_labels(verdict.example.target))
        predicted_labels = set(split_labels(verdict.prediction.text))
        self._target_counts.update(expected_labels)
        self._prediction_counts.update(predicted_labels)
        self._correct_counts.update(expected_labels & predicted_labels)

    def compute_results(self) -> dict[str, Any]:
        rows = build_label_rows(self._target_counts, self._prediction_counts, self._correct_counts)
        label_count = self._target_counts.total() + self._prediction_counts.total()
        return super().compute_results() | {
            "precision_at_1": self._top_hit_count / self.row_count,
            "micro_f1": 2 * self._correct_counts.total() / max(label_count, 1),
            "macro_f1": fmean([row["f1"] for row in rows] or [0]),
            "labels": rows,
        }
