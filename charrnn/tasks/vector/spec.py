"""The part of a spec that the tasks with independent outputs share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from charrnn.tasks.supervised.spec import SupervisedSpec

if TYPE_CHECKING:
    from charrnn.model.metadata import ModelMetadata
    from charrnn.tasks.supervised.report import ReportSection


class VectorSpec(SupervisedSpec):
    """Predicts a vector for each text, by an ensemble of a network and an n-gram model."""

    has_ngram_model = True
    min_label_count = 1
    ensemble_weight_count: ClassVar[int]  # the length of the tensor ENSEMBLE_WEIGHTS

    def extract_statistics(
        self, metadata: ModelMetadata, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        from charrnn.tasks.supervised.statistics import ENSEMBLE_WEIGHTS, VALIDATION_ROWS

        statistics = super().extract_statistics(metadata, tensors)
        weights = statistics.get(ENSEMBLE_WEIGHTS, ())
        is_valid = len(weights) == self.ensemble_weight_count and weights[1] >= 0.01
        if not (is_valid or (VALIDATION_ROWS in statistics and not len(weights))):  # a resume file
            raise ValueError(
                f"{ENSEMBLE_WEIGHTS} must have {self.ensemble_weight_count} elements, "
                "of which the second is at least 0.01"
            )
        return statistics

    def get_report_section(self) -> ReportSection:
        from charrnn.tasks.vector.report import SECTION

        return SECTION
