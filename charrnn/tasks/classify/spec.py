"""The spec of classification."""

from __future__ import annotations

from typing import TYPE_CHECKING

from charrnn.tasks.multilabel.spec import SPEC as MULTI_LABEL_SPEC
from charrnn.tasks.supervised.spec import SupervisedSpec

if TYPE_CHECKING:
    from charrnn.config.schema import TaskConfig
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import Predictor
    from charrnn.tasks.spec import TaskSpec
    from charrnn.tasks.supervised.metrics import Metrics
    from charrnn.tasks.supervised.report import ReportSection


class ClassifySpec(SupervisedSpec):
    """Predicts one label for each text."""

    api_class_name = "Classifier"
    options = SupervisedSpec.options | {"class_weight", "target_separator"}
    has_label_targets = True
    has_ngram_model = True
    model_noun = "classifier"
    loss_unit = "label"

    def select_variant(self, task_config: TaskConfig) -> TaskSpec:
        return MULTI_LABEL_SPEC if task_config.target_separator else self

    def get_task_class(self) -> type[Task]:
        from charrnn.tasks.classify.task import ClassifyTask

        return ClassifyTask

    def build_network(self, metadata: ModelMetadata) -> Network:
        from charrnn.tasks.classify.network import ClassifierNetwork
        from charrnn.tasks.supervised.network import build_encoder

        return ClassifierNetwork(build_encoder(metadata), len(metadata.labels.names))

    def get_predictor_class(self) -> type[Predictor]:
        from charrnn.tasks.classify.predictor import LabelPredictor

        return LabelPredictor

    def create_metrics(self, metadata: ModelMetadata) -> Metrics:
        from charrnn.tasks.classify.metrics import ClassifierMetrics

        return ClassifierMetrics(metadata)

    def export_onnx(self, model: Model) -> bytes:
        from charrnn.tasks.classify.export import export_onnx

        return export_onnx(model)

    def get_report_section(self) -> ReportSection:
        from charrnn.tasks.classify.report import SECTION

        return SECTION


SPEC = ClassifySpec()
