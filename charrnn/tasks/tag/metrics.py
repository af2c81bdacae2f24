"""A tagger's accuracy per position."""

from typing import Any

from charrnn.arrays import Floats, Ints
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.supervised.metrics import Metrics


class TaggerMetrics(Metrics):
    """Adds the fraction of positions whose tag or edit is correct."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._symbol_count = 0
        self._correct_symbol_count = 0

    def add_logits(self, logits: Floats, target_ids: Ints) -> None:
        super().add_logits(logits, target_ids)
        self._symbol_count += len(target_ids)
        self._correct_symbol_count += int((logits.argmax(1) == target_ids).sum())

    def compute_results(self) -> dict[str, Any]:
        symbol_accuracy = self._correct_symbol_count / max(self._symbol_count, 1)
        return super().compute_results() | {"symbol_accuracy": symbol_accuracy}
