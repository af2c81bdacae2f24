"""The spec of translation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from charrnn.tasks.supervised.spec import SupervisedSpec

if TYPE_CHECKING:
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import Predictor
    from charrnn.tasks.supervised.metrics import Metrics
    from charrnn.tasks.supervised.report import ReportSection


class TranslateSpec(SupervisedSpec):
    """Predicts a token sequence for each text."""

    api_class_name = "Translator"
    options = SupervisedSpec.options | {"target_separator", "attention"}
    lessons = frozenset({"scheduled_sampling"})
    has_multiple_references = True
    reads_lexicons = True
    may_decompose = True
    model_noun = "translator"
    loss_unit = "token"
    label_noun = "tokens"

    def get_task_class(self) -> type[Task]:
        from charrnn.tasks.translate.task import TranslateTask

        return TranslateTask

    def build_network(self, metadata: ModelMetadata) -> Network:
        from charrnn.tasks.supervised.network import build_encoder
        from charrnn.tasks.translate.network import TranslatorNetwork

        return TranslatorNetwork(
            build_encoder(metadata),
            len(metadata.labels.names),
            metadata.architecture.embedding,
            metadata.task_config.attention == "dot",
        )

    def get_predictor_class(self) -> type[Predictor]:
        from charrnn.tasks.translate.predictor import TranslationPredictor

        return TranslationPredictor

    def create_metrics(self, metadata: ModelMetadata) -> Metrics:
        from charrnn.tasks.translate.metrics import TranslatorMetrics

        return TranslatorMetrics(metadata)

    def export_onnx(self, model: Model) -> bytes:
        from charrnn.tasks.translate.export import export_onnx

        return export_onnx(model)

    def get_report_section(self) -> ReportSection:
        from charrnn.tasks.translate.report import SECTION

        return SECTION


SPEC = TranslateSpec()
