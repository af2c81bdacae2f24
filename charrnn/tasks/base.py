"""The interface through which the training loop and the planner use a task."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from charrnn.arrays import Ints
from charrnn.backends.base import Backend
from charrnn.config.schema import Architecture, InputConfig, TaskConfig, TrainingConfig
from charrnn.data.dataset import Dataset
from charrnn.data.normalization import Normalization
from charrnn.data.spans import Spans
from charrnn.distributed import Communicator
from charrnn.errors import InputError
from charrnn.model.metadata import Labels, ModelMetadata
from charrnn.model.model import Model, build_network
from charrnn.nn.network import Network
from charrnn.nn.parameters import FlatParameters

MAX_LABELS = 10_000


class Batches(Protocol):
    """The training batches. Each depends only on its step, so resuming needs no data position."""

    epoch_length: int  # time steps per epoch, so an epoch takes `epoch_length / seq_length` batches

    def get_batch(self, step: int) -> Any:
        """Return the batch of the training step `step`."""


def build_training_network(
    metadata: ModelMetadata, statistics: Mapping[str, Any] | None = None
) -> Network:
    """Return the network of `metadata`, wrapped for RTRL if that is its gradient method.

    It needs the run's `statistics` only if it will be bound to weights.
    """
    if metadata.training_config.gradient == "bptt":
        network = build_network(metadata)
        return network.attach_statistics(statistics) if statistics else network
    from charrnn.lessons.rtrl import RTRLNetwork

    return RTRLNetwork(build_network(metadata))


def count_text_rows(training_config: TrainingConfig) -> int:
    """Return how many leading rows of a batch hold training data. The others are for rehearsal."""
    return max(1, round(training_config.batch_size * (1 - training_config.rehearsal)))


def get_row_label_ids(dataset: Dataset, metadata: ModelMetadata) -> Ints:
    """Return each table row's label id, or -1 for a label that the model does not have."""
    label_ids = metadata.labels.build_id_map()
    return np.fromiter((label_ids.get(target, -1) for target in dataset.table.targets), np.int64)


def build_labels(
    occurrences: Iterable[str], base_metadata: ModelMetadata | None, max_labels: int = MAX_LABELS
) -> Labels:
    """Return the labels of `base_metadata`, then the new ones by descending frequency.

    `occurrences` has one item for each use of a label, or is a Counter. Raise an InputError if
    there are more than `max_labels` in total.
    """
    base_labels = base_metadata.labels if base_metadata else Labels()
    counts = Counter(occurrences)
    names_by_frequency = sorted(counts, key=lambda name: (-counts[name], name))
    names = tuple(dict.fromkeys([*base_labels.names, *names_by_frequency]))
    if len(names) > max_labels:
        raise InputError(
            f"there are {len(names):,} distinct labels, over the limit of {max_labels:,}; "
            "check that the text and label columns are not swapped"
        )
    counts.update(dict(zip(base_labels.names, base_labels.counts, strict=True)))
    return Labels(names, tuple(counts[name] for name in names))


@dataclass(frozen=True)
class Task(ABC):
    """A dataset, with the task's rules for batching it, validating on it and fine-tuning.

    `base_model` and `base_metadata` belong to the model that fine-tuning started from, and are None
    in a run from scratch. `statistics` are a run's tensors other than the network's weights.
    """

    dataset: Dataset
    metadata: (
        ModelMetadata  # has the vocabulary and labels; the planner chooses the hyperparameters
    )

    # Whether the number of epochs may be chosen by cross-validation.
    supports_cross_validation: ClassVar[bool] = False

    # Metadata.

    @classmethod
    def choose_normalization(
        cls,
        dataset: Dataset,
        task_config: TaskConfig,
        base_metadata: ModelMetadata | None,
        device: str,
    ) -> Normalization:
        """Return the normalization to apply to the model's input texts."""
        return Normalization()

    @classmethod
    @abstractmethod
    def build_metadata(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        """Return `initial_metadata` with the labels of `dataset`. Base labels keep their ids."""

    # Hyperparameter selection.

    def get_planner_coefficients(self) -> Mapping[str, float]:
        """Return overrides of the planner's coefficients, by field name."""
        return {}

    @property
    def epoch_size(self) -> int:
        """The number of batch positions (time steps times rows) that one epoch fills."""
        return self.dataset.training_spans.total_length

    @property
    def final_check_size(self) -> int:
        """The most characters read after the last validation. A time budget must allow for them."""
        return 0

    @abstractmethod
    def choose_seq_length(self, preferred_length: float) -> int:
        """Return a sequence length that suits the data, given the planner's `preferred_length`."""

    def build_network(self, architecture: Architecture) -> Network:
        """Return the training network for a candidate `architecture`, without weights."""
        return build_training_network(replace(self.metadata, architecture=architecture))

    # Training and validation.

    def initialize_parameters(self, parameters: FlatParameters) -> None:
        """Adjust the random `parameters` of a run from scratch, in place."""
        return

    @abstractmethod
    def build_batches(
        self, metadata: ModelMetadata, base_model: Model | None, rows: slice, device: str
    ) -> Batches:
        """Return the training batches for `metadata`, restricted to the batch rows `rows`."""

    @abstractmethod
    def compute_validation_loss(
        self,
        model: Model,
        spans: Spans,
        character_count: int,
        backend: Backend,
        communicator: Communicator,
    ) -> Generator[None, None, float]:
        """Return the mean loss, in nats, on the first `character_count` characters of `spans`.

        This generator yields between blocks of work, equally often on every rank.
        """

    def can_validate(self, statistics: dict[str, Any]) -> bool:
        """Return False if none of the validation set can be scored."""
        return True

    def get_loss_tolerance(self, loss: float) -> float:
        """Return by how much a validation `loss` may exceed the best and still replace it."""
        return 0.0

    @abstractmethod
    def compute_uniform_loss(self) -> float:
        """Return the loss, in nats, of a uniform distribution over the output classes."""

    # Statistics.

    def compute_statistics(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        """Return the run's statistics, including `shared_statistics` from `prepare_rehearsal`."""
        return {}

    def compute_network_statistics(
        self, metadata: ModelMetadata, base_model: Model | None
    ) -> dict[str, Any]:
        """Return the statistics that depend on the planned architecture in `metadata`."""
        return {}

    def upgrade_statistics(self, statistics: dict[str, Any], device: str) -> dict[str, Any] | None:
        """Return new tensors for a resume file of format version 2, or None if it needs none."""
        return None

    def validate_statistics(self, statistics: dict[str, Any]) -> None:
        """Raise a ValueError if a resume file's `statistics` do not match the dataset."""
        return

    # Fine-tuning.

    def choose_rehearsal_fraction(self, base_metadata: ModelMetadata) -> float:
        """Return the default fraction of each batch that replays the base model's outputs."""
        return 0.0

    def prepare_rehearsal(
        self, base_model: Model, requested_fraction: float | None, backend: Backend
    ) -> dict[str, Any]:
        """Return the tensors that fine-tuning needs, whatever the validation split.

        `requested_fraction` is the value of the `rehearsal` option, or None if it is not set.
        """
        return {}

    def adapt_to_statistics(
        self, statistics: dict[str, Any], base_metadata: ModelMetadata
    ) -> tuple["Task", dict[str, Any]]:
        """Return the task to plan for, and settings that the planner must not choose."""
        return self, {}

    def initialize_new_rows(
        self, parameters: FlatParameters, metadata: ModelMetadata, base_model: Model
    ) -> None:
        """Adjust `parameters` in place, after they were resized from those of `base_model`."""
        return

    # After training.

    def finalize_model(self, model: Model, backend: Backend) -> Model:
        """Return `model` in the form that is saved and used for inference."""
        return model

    @property
    def has_quantiles(self) -> bool:
        """Whether the model stores the quantiles of its validation lines' scores."""
        return False

    def attach_quantiles(
        self, model: Model, spans: Spans, character_count: int, backend: Backend
    ) -> Model:
        """Return `model` with the quantiles of the scores of some lines in its metadata.

        The lines are those in the first `character_count` characters of `spans`.
        """
        return model

    def describe_memorization(
        self, model: Model, max_characters: int, input_config: InputConfig, backend: Backend
    ) -> list[str]:
        """Return sentences on what `model` reveals of its training data, for the summary.

        The check reads about `max_characters` of that data at most.
        """
        return []
