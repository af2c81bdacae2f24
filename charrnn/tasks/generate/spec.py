"""The spec of language modelling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from charrnn.config.schema import BeamConfig, CompletionConfig
from charrnn.errors import SettingError, format_option
from charrnn.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from charrnn.backends.base import Backend
    from charrnn.config.options import Overrides
    from charrnn.data.sources import Source
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.report.json_values import Json
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import BasePredictor


class GenerateSpec(TaskSpec):
    """Predicts each character from those before it, optionally conditioned on a label."""

    api_class_name = "LanguageModel"
    options = frozenset({"label_column", "ngram_order", "ngram_dropout"})
    lessons = frozenset({"jordan", "rtrl", "scheduled_sampling"})
    is_supervised = False
    loss_unit = "character"

    def get_task_class(self) -> type[Task]:
        from charrnn.tasks.generate.task import GenerateTask

        return GenerateTask

    def build_network(self, metadata: ModelMetadata) -> Network:
        from charrnn.tasks.generate.network import build_language_network

        label_count = len(metadata.labels.names)
        return build_language_network(metadata.architecture, len(metadata.vocabulary), label_count)

    def build_predictor(
        self, model: Model, backend: Backend, overrides: Overrides
    ) -> BasePredictor:
        from charrnn.tasks.generate.predictor import build_language_predictor

        model = self.select_label(model, overrides.get("label"))
        beam_width = BeamConfig.from_overrides(overrides).beam
        return build_language_predictor(
            model, backend, beam_width, CompletionConfig.from_overrides(overrides)
        )

    def extract_statistics(
        self, metadata: ModelMetadata, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        if not metadata.architecture.ngram_order:
            return {}
        from charrnn.data.contexts import extract_table_tensors

        return extract_table_tensors(tensors, len(metadata.vocabulary))

    def select_label(self, model: Model, label: str | None) -> Model:
        if label:
            from charrnn.decoding.labels import get_label_id

            return model.condition_on_label(get_label_id(model.metadata, label))
        if label_names := model.metadata.labels.names:
            raise SettingError(
                f"this model has labels, so it needs {format_option('label')}, "
                f"such as {label_names[0]!r}"
            )
        return model

    def export_onnx(self, model: Model) -> bytes:
        from charrnn.tasks.generate.export import export_onnx

        return export_onnx(model)

    def build_report(
        self,
        model: Model,
        compared_models: Sequence[Model],
        sources: Sequence[Source],
        overrides: Overrides,
        backend: Backend,
    ) -> Json:
        from charrnn.tasks.generate.report import build_report

        return build_report(model, compared_models, sources, overrides, backend)


SPEC = GenerateSpec()
