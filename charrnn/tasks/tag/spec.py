"""The spec of tagging."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from charrnn.tasks.supervised.spec import SupervisedSpec
from charrnn.tasks.words.spec import SPEC as WORD_SPEC

if TYPE_CHECKING:
    from charrnn.config.schema import TaskConfig
    from charrnn.data.example_reader import ExampleReader
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import Predictor
    from charrnn.tasks.supervised.metrics import Metrics
    from charrnn.tasks.supervised.report import ReportSection


class TagSpec(SupervisedSpec):
    """Predicts a tag or an edit for each character."""

    api_class_name = "Tagger"
    options = SupervisedSpec.options | {"restore", "target_separator", "tag_unit"}
    implying_options = frozenset({"restore"})
    has_aligned_targets = True
    model_noun = "tagger"
    loss_unit = "character"
    label_noun = "tags"

    def select_variant(self, task_config: TaskConfig) -> SupervisedSpec:
        return self if task_config.tag_unit in (None, "char") else WORD_SPEC

    def get_reader_class(self) -> type[ExampleReader]:
        return WORD_SPEC.get_reader_class()  # it infers `tag_unit`

    def get_task_class(self) -> type[Task]:
        from charrnn.tasks.tag.task import TagTask

        return TagTask

    def build_network(self, metadata: ModelMetadata) -> Network:
        from charrnn.tasks.supervised.network import build_encoder
        from charrnn.tasks.tag.network import TaggerNetwork

        return TaggerNetwork(build_encoder(metadata), len(metadata.labels.names))

    def get_predictor_class(self) -> type[Predictor]:
        from charrnn.tasks.tag.predictor import TagPredictor

        return TagPredictor

    def extract_statistics(
        self, metadata: ModelMetadata, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        from charrnn.tasks.tag.word_counts import pop_word_tensors

        statistics = super().extract_statistics(metadata, tensors)
        return statistics | pop_word_tensors(tensors, len(metadata.labels.names))

    def create_metrics(self, metadata: ModelMetadata) -> Metrics:
        from charrnn.tasks.tag.metrics import TaggerMetrics

        return TaggerMetrics(metadata)

    def export_onnx(self, model: Model) -> bytes:
        from charrnn.tasks.tag.export import export_onnx

        return export_onnx(model)

    def get_report_section(self) -> ReportSection:
        from charrnn.tasks.tag.report import SECTION

        return SECTION


SPEC = TagSpec()
