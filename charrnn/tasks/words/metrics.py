"""A word tagger's accuracy per token, and the precision, recall and F1 of its tags or spans."""

from collections import Counter
from typing import Any

from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.classify.metrics import compute_label_rows
from charrnn.tasks.supervised.metrics import Metrics
from charrnn.tasks.supervised.mistakes import Verdict
from charrnn.tasks.words import bio

_NO_SPAN = ""


class WordMetrics(Metrics):
    """A predicted span is correct if its first token, its last token and its label all are."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._is_bio = bio.is_bio(metadata.labels.names)
        # Both are keyed by the expected and the predicted label.
        self._tag_counts: Counter[tuple[str, str]] = Counter()
        self._span_counts: Counter[tuple[str, str]] = Counter()

    def add_verdict(self, verdict: Verdict) -> None:
        super().add_verdict(verdict)
        sequences = bio.split_tags(verdict.example.target), bio.split_tags(verdict.prediction.text)
        self._tag_counts.update(zip(*sequences, strict=True))
        if self._is_bio:
            expected, predicted = (
                {(start, end): label for start, end, label in bio.extract_spans(tags)}
                for tags in sequences
            )
            self._span_counts.update(
                (expected.get(bounds, _NO_SPAN), predicted.get(bounds, _NO_SPAN))
                for bounds in expected | predicted
            )

    def compute_results(self) -> dict[str, Any]:
        token_count = self._tag_counts.total()
        results = super().compute_results() | {
            "tokens": token_count,
            "token_accuracy": _count_correct(self._tag_counts) / token_count,
        }
        if not self._is_bio:
            return results | {"labels": compute_label_rows(self._tag_counts)}
        counts = self._span_counts
        correct_count = _count_correct(counts)
        expected_count = sum(count for (label, _), count in counts.items() if label != _NO_SPAN)
        predicted_count = sum(count for (_, label), count in counts.items() if label != _NO_SPAN)
        rows = [row for row in compute_label_rows(counts) if row["label"] != _NO_SPAN]
        for row in rows:
            row["confused_with"] = [
                confusion for confusion in row["confused_with"] if confusion["label"] != _NO_SPAN
            ]
        return results | {
            "span_precision": correct_count / max(predicted_count, 1),
            "span_recall": correct_count / max(expected_count, 1),
            "span_f1": 2 * correct_count / max(expected_count + predicted_count, 1),
            "labels": rows,
        }


def _count_correct(counts: Counter[tuple[str, str]]) -> int:
    return sum(count for (expected, predicted), count in counts.items() if expected == predicted)
