"""The part of a spec that all supervised tasks share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from charrnn.config.schema import BeamConfig
from charrnn.lessons.options import validate_stored_lessons
from charrnn.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from charrnn.backends.base import Backend
    from charrnn.config.options import Overrides
    from charrnn.data.example_reader import ExampleReader
    from charrnn.data.sources import Source
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.report.json_values import Json
    from charrnn.tasks.predictor import Predictor
    from charrnn.tasks.supervised.metrics import Metrics
    from charrnn.tasks.supervised.report import ReportSection


class SupervisedSpec(TaskSpec):
    """A task that encodes a whole text and learns from (text, target) examples."""

    api_class_name = "SupervisedModel"
    options = frozenset({"direction", "target_column"})
    is_supervised = True
    min_label_count: ClassVar[int] = 2

    @abstractmethod
    def get_predictor_class(self) -> type[Predictor]:
        """Return the class that `build_predictor` instantiates."""

    def create_metrics(self, metadata: ModelMetadata) -> Metrics:
        """Return an empty accumulator of the task's metrics."""
        from charrnn.tasks.supervised.metrics import Metrics

        return Metrics(metadata)

    def is_correct(self, prediction: str, target: str, metadata: ModelMetadata) -> bool:
        """Return whether `prediction` matches `target`, for the model that `metadata` describes."""
        from charrnn.data.examples import tokenize_target

        separator = metadata.task_config.target_separator
        return tokenize_target(prediction, separator) == tokenize_target(target, separator)

    def get_report_section(self) -> ReportSection | None:
        """Return the report section that explains predictions, if the task has one."""
        return None

    def build_predictor(self, model: Model, backend: Backend, overrides: Overrides) -> Predictor:
        return self.get_predictor_class()(model, backend, BeamConfig.from_overrides(overrides).beam)

    def validate_metadata(self, metadata: ModelMetadata) -> None:
        validate_stored_lessons(metadata)
        super().validate_metadata(metadata)

    def extract_statistics(
        self, metadata: ModelMetadata, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        from charrnn.tasks.supervised.statistics import pop_statistics

        label_count = len(metadata.labels.names)
        if label_count < self.min_label_count:
            raise ValueError(
                f"labels.names must have at least {self.min_label_count} elements, "
                f"got {label_count}"
            )
        if not metadata.text_format.has_records or metadata.text_format.bytes:
            raise ValueError(
                f"the task {metadata.task_config.task!r} needs text with records, and not in byte "
                "mode"
            )
        return pop_statistics(tensors, label_count, self.has_ngram_model)

    def compute_metrics(
        self, predictor: Predictor, reader: ExampleReader, sources: Sequence[Source]
    ) -> dict[str, Any]:
        from charrnn.tasks.supervised.metrics import evaluate_sources

        metrics = self.create_metrics(predictor.metadata)
        return evaluate_sources(predictor, metrics, reader, sources)

    def build_report(
        self,
        model: Model,
        compared_models: Sequence[Model],
        sources: Sequence[Source],
        overrides: Overrides,
        backend: Backend,
    ) -> Json:
        from charrnn.tasks.supervised.report import build_report

        if section := self.get_report_section():
            return build_report(
                self.build_predictor(model, backend, {}), section, sources, overrides, backend
            )
        return super().build_report(model, compared_models, sources, overrides, backend)
