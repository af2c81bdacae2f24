"""A classifier's precision, recall and F1 for each label."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.supervised.metrics import Metrics
from charrnn.tasks.supervised.mistakes import Verdict

MAX_CONFUSIONS = 3  # listed for each label


class ClassifierMetrics(Metrics):
    """Adds balanced accuracy, macro-F1, and a row for each expected or predicted label."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._confusion_counts: Counter[tuple[str, str]] = Counter()  # by target and prediction

    def add_verdict(self, verdict: Verdict) -> None:
        super().add_verdict(verdict)
        self._confusion_counts[verdict.example.target, verdict.prediction.text] += 1

    def compute_results(self) -> dict[str, Any]:
        rows = compute_label_rows(self._confusion_counts)
        return super().compute_results() | {
            "balanced_accuracy": fmean(row["recall"] for row in rows if row["examples"]),
            "macro_f1": fmean(row["f1"] for row in rows),
            "labels": rows,
        }


def compute_label_rows(confusion_counts: Counter[tuple[str, str]]) -> list[dict[str, Any]]:
    """Return each label's metrics, in descending order of its frequency as a target."""
    target_counts: Counter[str] = Counter()
    prediction_counts: Counter[str] = Counter()
    confusions: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for (target, prediction), count in confusion_counts.most_common():
        target_counts[target] += count
        prediction_counts[prediction] += count
        if prediction != target:
            confusions[target].append({"label": prediction, "examples": count})
    correct_counts = Counter({label: confusion_counts[label, label] for label in target_counts})
    rows = build_label_rows(target_counts, prediction_counts, correct_counts)
    return [row | {"confused_with": confusions[row["label"]][:MAX_CONFUSIONS]} for row in rows]


def build_label_rows(
    target_counts: Counter[str], prediction_counts: Counter[str], correct_counts: Counter[str]
) -> list[dict[str, Any]]:
    """Return each label's precision, recall and F1, in descending order of `target_counts`."""
    labels = target_counts | prediction_counts
    rows = []
    for label in sorted(labels, key=lambda label: (-target_counts[label], label)):
        correct_count = correct_counts[label]
        rows.append(
            {
                "label": label,
                "examples": target_counts[label],
                "precision": correct_count / max(prediction_counts[label], 1),
                "recall": correct_count / max(target_counts[label], 1),
                "f1": 2 * correct_count / (target_counts[label] + prediction_counts[label]),
            }
        )
    return rows
