"""The spec of word tagging, which the tagger's spec selects by the option `tag_unit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from charrnn.tasks.supervised.spec import SupervisedSpec

if TYPE_CHECKING:
    from charrnn.data.example_reader import ExampleReader
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import Predictor
    from charrnn.tasks.supervised.metrics import Metrics
    from charrnn.tasks.supervised.report import ReportSection


class WordSpec(SupervisedSpec):
    """Predicts a tag for each word."""

    api_class_name = "WordTagger"
    has_word_targets = True
    model_noun = "word tagger"
    loss_unit = "word"
    label_noun = "word tags"

    def get_reader_class(self) -> type[ExampleReader]:
        from charrnn.tasks.words.reader import TagReader

        return TagReader

    def get_task_class(self) -> type[Task]:
        from charrnn.tasks.words.task import WordTask

        return WordTask

    def build_network(self, metadata: ModelMetadata) -> Network:
        from charrnn.tasks.words.network import WordTaggerNetwork

        return WordTaggerNetwork(metadata)

    def get_predictor_class(self) -> type[Predictor]:
        from charrnn.tasks.words.predictor import WordPredictor

        return WordPredictor

    def validate_metadata(self, metadata: ModelMetadata) -> None:
        super().validate_metadata(metadata)
        for name in metadata.labels.names:
            if not name or name != " ".join(name.split()):
                raise ValueError(f"labels.names has an invalid tag: {name!r:.60}")

    def extract_statistics(
        self, metadata: ModelMetadata, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        from charrnn.tasks.words.bio import is_bio
        from charrnn.tasks.words.decoding import TRANSITION_COUNTS

        statistics = super().extract_statistics(metadata, tensors)
        if is_bio(names := metadata.labels.names):
            counts = statistics[TRANSITION_COUNTS] = tensors.pop(TRANSITION_COUNTS, None)
            expected_shape = len(names) + 1, len(names)
            if counts is None or counts.shape != expected_shape:
                raise ValueError(f"{TRANSITION_COUNTS} must have the shape {expected_shape}")
        return statistics

    def create_metrics(self, metadata: ModelMetadata) -> Metrics:
        from charrnn.tasks.words.metrics import WordMetrics

        return WordMetrics(metadata)

    def export_onnx(self, model: Model) -> bytes:
        from charrnn.tasks.words.export import export_onnx

        return export_onnx(model)

    def get_report_section(self) -> ReportSection:
        from charrnn.tasks.words.report import SECTION

        return SECTION


SPEC = WordSpec()
