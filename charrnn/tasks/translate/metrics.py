"""A translator's symbol error rate."""

from collections.abc import Sequence
from typing import Any

from charrnn.data.examples import tokenize_target
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.supervised.metrics import Metrics
from charrnn.tasks.supervised.mistakes import Verdict


class TranslatorMetrics(Metrics):
    """Adds the edit distance to each text's nearest reference, per token of those references."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._separator = metadata.task_config.target_separator
        self._total_distance = 0
        self._total_length = 0

    def add_verdict(self, verdict: Verdict) -> None:
        super().add_verdict(verdict)
        prediction = tokenize_target(verdict.prediction.text, self._separator)
        references = (
            tokenize_target(reference, self._separator) for reference in verdict.references
        )
        distance, length = min(
            (compute_edit_distance(prediction, reference), len(reference))
            for reference in references
        )
        self._total_distance += distance
        self._total_length += length

    def compute_results(self) -> dict[str, Any]:
        error_rate = self._total_distance / max(self._total_length, 1)
        return super().compute_results() | {"symbol_error_rate": error_rate}


def compute_edit_distance(prediction: Sequence[str], reference: Sequence[str]) -> int:
    """Return the Levenshtein distance between the two token sequences."""
    if prediction == reference:
        return 0
    row = list(range(len(reference) + 1))
    for prefix_length, token in enumerate(prediction, 1):
        previous_row, row = row, [prefix_length]
        for index, reference_token in enumerate(reference):
            substitution_cost = previous_row[index] + (token != reference_token)
            row.append(min(substitution_cost, previous_row[index + 1] + 1, row[-1] + 1))
    return row[-1]
