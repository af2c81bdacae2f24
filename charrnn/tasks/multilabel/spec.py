"""The spec of multi-label classification: the variant of `classify` with a target separator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from charrnn.tasks.vector.spec import VectorSpec

if TYPE_CHECKING:
    from charrnn.backends.base import Backend
    from charrnn.config.options import Overrides
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import Predictor
    from charrnn.tasks.supervised.metrics import Metrics


class MultiLabelSpec(VectorSpec):
    """Predicts a set of labels for each text."""

    api_class_name = "Classifier"
    has_label_sets = True
    ensemble_weight_count = 4
    model_noun = "multi-label classifier"
    loss_unit = "set of labels"

    def get_task_class(self) -> type[Task]:
        from charrnn.tasks.multilabel.task import MultiLabelTask

        return MultiLabelTask

    def build_network(self, metadata: ModelMetadata) -> Network:
        from charrnn.nn.vector_head import compute_logistic_loss
        from charrnn.tasks.vector.network import VectorNetwork

        return VectorNetwork(metadata, compute_logistic_loss)

    def get_predictor_class(self) -> type[Predictor]:
        from charrnn.tasks.multilabel.predictor import LabelSetPredictor

        return LabelSetPredictor

    def build_predictor(self, model: Model, backend: Backend, overrides: Overrides) -> Predictor:
        from charrnn.tasks.multilabel.predictor import LabelSetPredictor

        return LabelSetPredictor(model, backend).configure_output(overrides)

    def is_correct(self, prediction: str, target: str, metadata: ModelMetadata) -> bool:
        from charrnn.data.example_reader import split_labels

        return sorted(split_labels(prediction)) == split_labels(target)

    def create_metrics(self, metadata: ModelMetadata) -> Metrics:
        from charrnn.tasks.multilabel.metrics import MultiLabelMetrics

        return MultiLabelMetrics(metadata)

    def export_onnx(self, model: Model) -> bytes:
        from charrnn.export.onnx_graph import GraphBuilder
        from charrnn.tasks.classify.export import add_ensemble
        from charrnn.tasks.multilabel.predictor import get_threshold
        from charrnn.tasks.supervised.export import serialize_graph

        graph = GraphBuilder(model)
        add_ensemble(graph, model)
        return serialize_graph(graph, {}, {"threshold": get_threshold(model)})


SPEC = MultiLabelSpec()
