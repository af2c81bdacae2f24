"""Summarizes the mistakes on a labelled table: their count, the worst, and a confusion matrix."""

import heapq
from collections import Counter
from collections.abc import Iterable

from charrnn.report.json_values import Json
from charrnn.tasks.supervised.mistakes import Verdict

MAX_LISTED_MISTAKES = 30
MAX_MATRIX_LABELS = 24
MAX_TARGET_LENGTH = 500  # characters displayed


def summarize_mistakes(
    verdicts: Iterable[Verdict], has_label_targets: bool
) -> tuple[Json, list[str]]:
    """Return the section's data, and the texts of the mistakes that it lists, in the same order.

    The worst mistakes are the wrong predictions with the highest probability.
    """
    pair_counts: Counter[tuple[str, str]] = Counter()  # keyed by (target, prediction)
    min_heap: list[tuple[float, int, Verdict]] = []
    example_count = wrong_count = 0
    for verdict in verdicts:
        example_count += 1
        if has_label_targets:
            pair_counts[verdict.example.target, verdict.prediction.text] += 1
        if not verdict.is_correct:
            wrong_count += 1
            push = heapq.heappush if len(min_heap) < MAX_LISTED_MISTAKES else heapq.heappushpop
            push(min_heap, (verdict.prediction.probability, -example_count, verdict))
    worst_verdicts = [verdict for *_, verdict in sorted(min_heap, reverse=True)]
    section = {
        "exampleCount": example_count,
        "wrongCount": wrong_count,
        "worst": [
            {
                "line": example.line_number,
                "expected": example.target[:MAX_TARGET_LENGTH],
                "answer": prediction.text[:MAX_TARGET_LENGTH],
                "probability": round(float(prediction.probability), 4),
            }
            for _, example, prediction, *_ in worst_verdicts
        ],
        "confusion": _build_confusion_matrix(pair_counts) if has_label_targets else None,
    }
    return section, [verdict.example.text for verdict in worst_verdicts]


def _build_confusion_matrix(pair_counts: Counter[tuple[str, str]]) -> Json:
    """Return the matrix of the most confused labels. A last row and column pool the others."""
    ranked = sorted(pair_counts, key=lambda pair: (pair[0] == pair[1], -pair_counts[pair], pair))
    names = list(dict.fromkeys(name for pair in ranked for name in pair))
    labels = sorted(names[:MAX_MATRIX_LABELS])
    indices = {name: index for index, name in enumerate(labels)}
    size = min(len(names), len(labels) + 1)
    counts = [[0] * size for _ in range(size)]
    for (target, prediction), row_count in pair_counts.items():
        counts[indices.get(target, -1)][indices.get(prediction, -1)] += row_count
    return {"labels": labels, "otherCount": len(names) - len(labels), "counts": counts}
