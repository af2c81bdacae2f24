"""The interface through which the rest of the package uses a task.

A spec is imported whenever a model is loaded, so its methods import their implementations lazily.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from charrnn.errors import CharRNNError, SettingError, format_option

if TYPE_CHECKING:
    from charrnn.backends.base import Backend
    from charrnn.config.options import Overrides
    from charrnn.config.schema import TaskConfig
    from charrnn.data.example_reader import ExampleReader
    from charrnn.data.sources import Source
    from charrnn.model.metadata import ModelMetadata
    from charrnn.model.model import Model
    from charrnn.nn.network import Network
    from charrnn.report.json_values import Json
    from charrnn.tasks.base import Task
    from charrnn.tasks.predictor import BasePredictor


class TaskSpec(ABC):
    """A task's properties, and factories for its training task, network, predictor and outputs."""

    # The name of its public class in `charrnn.api`.
    api_class_name: ClassVar[str]
    # Options that only some tasks accept. One that no spec lists is accepted by every task.
    options: ClassVar[frozenset[str]] = frozenset()
    # Options that select this task when `task` is not set.
    implying_options: ClassVar[frozenset[str]] = frozenset()
    # The keys of `lessons.options.LESSONS` that it supports.
    lessons: ClassVar[frozenset[str]] = frozenset()

    # True if it learns from (text, target) examples, and False for a language model.
    is_supervised: ClassVar[bool]
    # Each target is one class label.
    has_label_targets: ClassVar[bool] = False
    # Each target is a set of class labels.
    has_label_sets: ClassVar[bool] = False
    # Each target is a number, and a prediction has no probability.
    has_numeric_targets: ClassVar[bool] = False
    # A target with a separator has one item for each character of its text, whitespace included.
    has_aligned_targets: ClassVar[bool] = False
    # A target has one tag for each word, and the predictor is a `WordPredictor`.
    has_word_targets: ClassVar[bool] = False
    # Rows with the same text hold alternative targets, any of which is correct.
    has_multiple_references: ClassVar[bool] = False
    # Its logits include those of an `NgramModel`, whose tensors are in the model file.
    has_ngram_model: ClassVar[bool] = False
    # Its input may be a pronunciation lexicon.
    reads_lexicons: ClassVar[bool] = False
    # Its input normalization may decompose characters.
    may_decompose: ClassVar[bool] = False

    # Nouns for messages: the model, what one loss value is measured on, and the output classes.
    model_noun: ClassVar[str] = "model"
    loss_unit: ClassVar[str] = "prediction"
    label_noun: ClassVar[str] = "labels"

    def select_variant(self, task_config: TaskConfig) -> TaskSpec:
        """Return the spec for `task_config`, where options select another network for the task."""
        return self

    def format_loss(self, loss: float, metadata: ModelMetadata) -> str:
        """Return the validation `loss` of the model that `metadata` describes, with its unit."""
        return f"{loss:.4f} nats ({loss / math.log(2):.3f} bits) per {self.loss_unit}"

    def get_reader_class(self) -> type[ExampleReader]:
        """Return the class that reads the task's examples from tables."""
        from charrnn.data.example_reader import ExampleReader

        return ExampleReader

    @abstractmethod
    def get_task_class(self) -> type[Task]:
        """Return the class that builds the training batches and computes the validation loss."""

    @abstractmethod
    def build_network(self, metadata: ModelMetadata) -> Network:
        """Return the network that `metadata` describes, without weights."""

    @abstractmethod
    def build_predictor(
        self, model: Model, backend: Backend, overrides: Overrides
    ) -> BasePredictor:
        """Return a predictor for `model`, configured by the validated options `overrides`."""

    def validate_metadata(self, metadata: ModelMetadata) -> None:
        """Raise a ValueError if `metadata` is inconsistent with this task."""
        if metadata.normalization.decomposes and not self.may_decompose:
            raise ValueError(
                f"normalization.decomposes is not valid for the task {metadata.task_config.task!r}"
            )

    def extract_statistics(
        self, metadata: ModelMetadata, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        """Remove the tensors other than network weights from `tensors`, and return them.

        Raise a ValueError if they are malformed.
        """
        return {}

    def select_label(self, model: Model, label: str | None) -> Model:
        """Return `model` conditioned on `label`, or `model` itself if it takes no label."""
        if label:
            raise SettingError(
                f"{format_option('label')} needs a model that was trained with "
                f"{format_option('label_column')}"
            )
        return model

    def compute_metrics(
        self, predictor: Any, reader: ExampleReader, sources: Sequence[Source]
    ) -> dict[str, Any]:
        """Return the metrics of `predictor` on the examples that `reader` reads from `sources`."""
        base_predictor: BasePredictor = predictor  # subclasses narrow the parameter's type
        raise CharRNNError(f"the task {base_predictor.metadata.task_config.task!r} has no metrics")

    def export_onnx(self, model: Model) -> bytes:
        """Return `model` as a serialized ONNX graph."""
        raise CharRNNError(f"the task {model.metadata.task_config.task!r} has no ONNX export")

    def build_report(
        self,
        model: Model,
        compared_models: Sequence[Model],
        sources: Sequence[Source],
        overrides: Overrides,
        backend: Backend,
    ) -> Json:
        """Return the report's data. Its "sections" name files in `report/assets/sections`."""
        return {"sections": ["training"]}
