"""The base class of the tasks that learn from (text, target) examples.

It declares what a subclass provides, and implements `Task` with this package's other modules.
"""

import math
from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig, TaskConfig
from charrnn.data.dataset import Dataset
from charrnn.data.examples import build_dataset, normalize_dataset
from charrnn.data.normalization import Normalization
from charrnn.data.packing import PackedBatch, Placement
from charrnn.data.spans import Spans
from charrnn.data.vocabulary import select_frequent_bigrams
from charrnn.distributed import Communicator
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters
from charrnn.tasks.base import Batches, Task, count_text_rows
from charrnn.tasks.predictor import Predictor
from charrnn.tasks.supervised import calibration, fine_tuning, validation
from charrnn.tasks.supervised.batches import ExampleBatches, MixedBatches, UnknownTokenMask
from charrnn.tasks.supervised.input_model import count_inputs
from charrnn.tasks.supervised.probes import has_uniform_case
from charrnn.tasks.supervised.rehearsal import (
    Pair,
    Rehearsal,
    find_conflicts,
    make_rehearsal,
    measure_novelty,
    sample_texts,
)
from charrnn.tasks.supervised.row_filter import build_filter
from charrnn.tasks.supervised.statistics import (
    CALIBRATION,
    HEAD_SCALE,
    HEAD_TENSOR_NAMES,
    INPUT_COUNTS,
    NOVELTY,
    REHEARSAL_POINTS,
    ROW_FILTER,
    VALIDATION_ROWS,
    drop_run_statistics,
)
from charrnn.tasks.supervised.validation import HeldOutLogits

# These replace the planner's defaults. An encoder gains more from depth than from width, and more
# from dropout and label smoothing than from weight decay.
PLANNER_COEFFICIENTS = {
    "chars_per_weight": 30,
    "repetition_exponent": 0,
    "min_two_layer_weights": 0,
    "chars_per_step": 700,
    "small_text_width": 168,
    "max_epochs": 30,
    "epochs_exponent": -0.1,
    "dropout": 0.065,
    "weight_drop": 0.04,
    "label_smoothing": 0.05,
    "fine_tuning_rate_factor": 1,
}
PACKING_EFFICIENCY = 0.97  # the typical fraction of a packed row that is not padding
MAX_BIGRAM_CHARACTERS = 1 << 23  # training characters in which bigrams are counted


def add_bigrams(
    dataset: Dataset, metadata: ModelMetadata, base: ModelMetadata | None
) -> ModelMetadata:
    """Return `metadata` with the bigrams of `base` and the frequent ones in `dataset`.

    If `base` has no bigrams, none are added.
    """
    if base and not base.bigrams:
        return metadata
    normalized_dataset = normalize_dataset(dataset, metadata.normalization)
    spans = normalized_dataset.training_spans
    indices, _ = spans.get_indices(0, min(spans.total_length, MAX_BIGRAM_CHARACTERS))
    code_points = normalized_dataset.corpus.get_code_points(indices)
    bigrams = select_frequent_bigrams(code_points, base.bigrams if base else ())
    return replace(metadata, bigrams=bigrams)


@dataclass(frozen=True)
class SupervisedTask(Task):
    """A task whose batches hold whole examples, and whose logits are calibrated after training."""

    min_window_length: int = 0  # in time steps, so that the rehearsal rows fit too
    coefficient_overrides: dict[str, float] = field(default_factory=dict)  # for this run

    predictor_class: ClassVar[type[Predictor]]
    max_example_length: ClassVar[
        int
    ]  # the most time steps of an example, unless `seq_length` is set higher
    task_coefficients: ClassVar[dict[str, float]]  # these override PLANNER_COEFFICIENTS
    max_rehearsal_epochs: ClassVar[float] = 30  # the epoch limit of a run with rehearsal
    # Whether new rows can change a convention of the base model. Synthetic rows that would teach
    # the old convention are then dropped.
    may_conflict: ClassVar[bool] = True

    # Methods that a subclass must implement.

    @classmethod
    @abstractmethod
    def needs_case(cls, dataset: Dataset, task_config: TaskConfig, device: str) -> bool:
        """Return whether the targets depend on the letter case of the training texts."""

    @classmethod
    @abstractmethod
    def add_labels(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        """Return `initial_metadata`, which already has a vocabulary, with the labels of `dataset`.

        The labels of `base_metadata` keep their ids.
        """

    @abstractmethod
    def list_examples(self, sequence_length: int) -> tuple[Spans, Ints]:
        """Return the N training examples for batches of `sequence_length` time steps.

        The result is their spans in `normalized_dataset`, and the time steps (N,) that they occupy.
        """

    @abstractmethod
    def add_targets(
        self,
        batch: PackedBatch,
        placement: Placement,
        example_spans: Spans,
        unknown_mask: UnknownTokenMask,
    ) -> PackedBatch:
        """Return `batch` with the targets of `example_spans`, at the positions in `placement`.

        `unknown_mask` selects the input characters that were replaced by the unknown symbol.
        """

    # Inputs and batches.

    @classmethod
    def choose_normalization(
        cls,
        dataset: Dataset,
        task_config: TaskConfig,
        base_metadata: ModelMetadata | None,
        device: str,
    ) -> Normalization:
        """Fold case, unless the targets depend on it or the base model does not fold it."""
        if base_metadata and not base_metadata.normalization.folds_case:
            return base_metadata.normalization
        inherited = base_metadata.normalization if base_metadata else Normalization()
        return replace(inherited, folds_case=not cls.needs_case(dataset, task_config, device))

    @staticmethod
    def has_mixed_case(dataset: Dataset) -> bool:
        """Return whether no single case conversion describes all the training texts."""
        return not has_uniform_case(list(map(dataset.get_row_text, dataset.training_rows)))

    @classmethod
    def build_metadata(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        normalized_dataset = normalize_dataset(dataset, initial_metadata.normalization)
        base_vocabulary = base_metadata.vocabulary if base_metadata else None
        vocabulary = normalized_dataset.build_vocabulary(
            initial_metadata.training_config.min_count,
            base_vocabulary,
            normalized_dataset.validation_spans,
        )
        return cls.add_labels(
            dataset, replace(initial_metadata, vocabulary=vocabulary), base_metadata
        )

    @cached_property
    def normalized_dataset(self) -> Dataset:
        """The dataset after input normalization, as the network reads it."""
        return normalize_dataset(self.dataset, self.metadata.normalization)

    def get_planner_coefficients(self) -> dict[str, float]:
        return PLANNER_COEFFICIENTS | self.task_coefficients | self.coefficient_overrides

    @cached_property
    def _example_sizes(self) -> Ints:
        """The time steps that each training example occupies at `max_example_length`."""
        return self.list_examples(self.max_example_length)[1]

    @property
    def epoch_size(self) -> int:
        return round(self._example_sizes.sum() / PACKING_EFFICIENCY)

    @property
    def final_check_size(self) -> int:
        """The cost of calibration, which rereads the validation set slower than the network."""
        return 4 * min(self.dataset.validation_spans.total_length, 200_000)

    def choose_seq_length(self, preferred_length: float) -> int:
        """Return a multiple of 8 that fits any example, and three average ones up to 64 steps."""
        required_length = max(int(self._example_sizes.max()), self.min_window_length)
        packing_length = min(3 * self._example_sizes.mean(), 64)
        return 8 * math.ceil(max(required_length, packing_length) / 8)

    def build_batches(
        self, metadata: ModelMetadata, base_model: Model | None, rows: slice, device: str
    ) -> Batches:
        batch_size = metadata.training_config.batch_size
        sequence_length = metadata.training_config.seq_length
        local_rows = np.arange(batch_size)[rows]
        new_row_count = count_text_rows(metadata.training_config)
        pairs = Rehearsal.from_tensors(base_model.statistics if base_model else {}).training_pairs
        if not pairs or new_row_count == batch_size:
            return ExampleBatches(self, metadata, batch_size, local_rows)

        task = self._make_synthetic_task(pairs)
        is_too_long = task._example_sizes > sequence_length
        if task.list_examples(sequence_length)[1].max() > sequence_length:
            if is_too_long.all():
                return ExampleBatches(self, metadata, batch_size, local_rows)
            task = replace(task, dataset=task.dataset.replace_split(is_too_long))
        is_new = local_rows < new_row_count
        rehearsal_rows = local_rows[~is_new] - new_row_count
        return MixedBatches(
            ExampleBatches(self, metadata, new_row_count, local_rows[is_new]),
            ExampleBatches(task, metadata, batch_size - new_row_count, rehearsal_rows),
        )

    def compute_uniform_loss(self) -> float:
        return math.log(len(self.metadata.labels.names))

    # Fine-tuning, and the tensors that a model file stores for it.

    def choose_rehearsal_fraction(self, base_metadata: ModelMetadata) -> float:
        return fine_tuning.choose_rehearsal_fraction(self._compute_base_fraction(base_metadata))

    def initialize_new_rows(
        self, parameters: FlatParameters, metadata: ModelMetadata, base_model: Model
    ) -> None:
        fine_tuning.undo_calibration(parameters, base_model)
        fine_tuning.perturb_new_rows(parameters, base_model, metadata.training_config.seed)

    def describe_memorization(
        self, model: Model, max_characters: int, input_config: InputConfig, backend: Backend
    ) -> list[str]:
        return ["It holds the hashes of n-grams that two or more of its texts share."]

    def prepare_rehearsal(
        self, base_model: Model, requested_fraction: float | None, backend: Backend
    ) -> dict[str, Any]:
        """Sample synthetic texts, label them with `base_model`, and return them as tensors."""
        if requested_fraction == 0:
            return {}
        teacher = self.predictor_class(base_model, backend)
        seed = self.metadata.training_config.seed
        varies_case = base_model.metadata.normalization != self.metadata.normalization
        label_counts = self.get_input_label_counts(base_model)
        character_count = fine_tuning.SYNTHETIC_RATIO * self.epoch_size
        texts = sample_texts(base_model, label_counts, character_count, seed, varies_case)
        texts = [text for text in texts if len(text) <= teacher.max_text_length]
        new_pairs = list(map(self.dataset.get_pair, self.dataset.training_rows))
        if self.may_conflict and texts:
            has_conflict = find_conflicts(teacher, new_pairs, texts, backend.name)
            if not (requested_fraction and has_conflict.all()):
                texts = list(compress(texts, ~has_conflict))
        pairs = list(filter(self.is_learnable, self.label_texts(teacher, texts))) if texts else []
        if len(pairs) < fine_tuning.MIN_SYNTHETIC_ROWS:
            return {}
        rehearsal, novelty = self.build_rehearsal(teacher, pairs, new_pairs)
        return rehearsal.to_tensors() | {NOVELTY: np.array([novelty], np.float32)}

    def build_rehearsal(
        self, teacher: Predictor, synthetic_pairs: list[Pair], new_pairs: list[Pair]
    ) -> tuple[Rehearsal, float]:
        """Return the rehearsal of `synthetic_pairs`, and the novelty of `new_pairs`."""
        seed = self.metadata.training_config.seed
        return make_rehearsal(teacher, synthetic_pairs, seed), measure_novelty(teacher, new_pairs)

    def adapt_to_statistics(
        self, statistics: dict[str, Any], base_metadata: ModelMetadata
    ) -> tuple[Task, dict[str, Any]]:
        if REHEARSAL_POINTS not in statistics:
            return self, {"rehearsal": 0.0}
        synthetic_task = self._make_synthetic_task(Rehearsal.from_tensors(statistics).pairs)
        min_length = int(np.quantile(synthetic_task._example_sizes, 0.95))
        coefficient_overrides = fine_tuning.compute_planner_coefficients(
            self._compute_base_fraction(base_metadata),
            float(statistics[NOVELTY][0]),
            self.max_rehearsal_epochs,
        )
        return replace(
            self, min_window_length=min_length, coefficient_overrides=coefficient_overrides
        ), {}

    def _compute_base_fraction(self, base: ModelMetadata) -> float:
        """Return the fraction of all training targets, old and new, that `base` was trained on."""
        return sum(base.labels.counts) / sum(self.metadata.labels.counts)

    def label_texts(self, teacher: Predictor, texts: list[str]) -> list[Pair]:
        """Pair the synthetic `texts` with the predictions of `teacher`, which become targets."""
        return [
            (text, predictions[0].text)
            for text, predictions in zip(texts, teacher.predict_top_k(texts, 1), strict=True)
            if predictions
        ]

    def is_learnable(self, pair: Pair) -> bool:
        """Return whether the synthetic row `pair` can be trained on."""
        return True

    def get_input_label_counts(self, base_model: Model) -> Sequence[int]:
        """Return the number of rows for each label in the input model of `base_model`."""
        return [1]

    def get_input_labels(self) -> Ints:
        """Return the label under which the input model counts each of the dataset's rows."""
        return np.zeros(len(self.dataset.table.targets), np.int64)

    def _make_synthetic_task(self, pairs: list[Pair]) -> Self:
        """Return a copy of this task whose dataset is `pairs`."""
        dataset = build_dataset([text for text, _ in pairs], [target for _, target in pairs])
        return replace(self, dataset=dataset)

    def compute_statistics(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        input_row_count = self.dataset.table.input_row_count
        base_statistics = base_model.statistics if base_model else {}
        texts = list(map(self.dataset.get_row_text, range(input_row_count)))
        normalized_texts = list(map(self.metadata.normalization.apply, texts))
        labels = self.get_input_labels()[:input_row_count]
        return self.prepare_validation(base_model, shared_statistics, device) | {
            INPUT_COUNTS: count_inputs(normalized_texts, labels, base_statistics.get(INPUT_COUNTS)),
            ROW_FILTER: build_filter(texts, base_statistics.get(ROW_FILTER)),
        }

    # Validation and calibration.

    def prepare_validation(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        """Return `shared_statistics` with the tensors that `predict_held_out` needs."""
        return shared_statistics | {
            VALIDATION_ROWS: validation.select_validation_rows(self.dataset, base_model)
        }

    def calibrate_without_validation(self, device: str) -> dict[str, Any]:
        """Return a CALIBRATION tensor, if one can be fitted without validating the network."""
        return {}

    def upgrade_statistics(self, statistics: dict[str, Any], device: str) -> dict[str, Any] | None:
        return None if VALIDATION_ROWS in statistics else self.compute_statistics(None, {}, device)

    def validate_statistics(self, statistics: dict[str, Any]) -> None:
        validation.check_run_statistics(
            statistics, self.dataset, len(self.metadata.labels.names), len(self.prior_weights)
        )

    def can_validate(self, statistics: dict[str, Any]) -> bool:
        return len(statistics[VALIDATION_ROWS]) + len(statistics.get(REHEARSAL_POINTS, ())) > 0

    def get_loss_tolerance(self, loss: float) -> float:
        """Allow for a small validation set's noise, and for accuracy that rises at a flat loss."""
        return 0.08 * loss + 1 / len(self.dataset.validation_spans.starts)

    def compute_validation_loss(
        self,
        model: Model,
        spans: Spans,
        character_count: int,
        backend: Backend,
        communicator: Communicator,
    ) -> Generator[None, None, float]:
        """Return the calibrated loss. Every rank scores every row, so all fit the same weights."""
        yield None
        return self.compute_loss(self.predict_held_out(model, character_count, backend))

    def compute_loss(self, held_out: HeldOutLogits) -> float:
        """Return the mean loss of the predictions `held_out`, after calibration."""
        unproducible_loss = calibration.compute_unproducible_loss(self.metadata.labels.counts)
        return held_out.compute_loss(self.prior_weights, unproducible_loss)

    def predict_held_out(
        self, model: Model, character_count: int, backend: Backend, max_logits: int = 0
    ) -> HeldOutLogits:
        """Score about `character_count` characters of the validation set with `model`.

        `max_logits` limits the result's size. If it is 0, the limit is `MAX_CALIBRATION_LOGITS`.
        """
        return validation.score_validation_sample(
            self.predictor_class(model, backend),
            self.dataset,
            self.score_pairs,
            character_count,
            max_logits or calibration.MAX_CALIBRATION_LOGITS,
        )

    def score_pairs(
        self, predictor: Predictor, pairs: list[Pair], indices: Ints | None
    ) -> HeldOutLogits:
        """Return the teacher-forced logits for `pairs`.

        `indices` are their positions in VALIDATION_ROWS, or None for synthetic rows.
        """
        results = predictor.compute_target_logits(*zip(*pairs, strict=True))
        logits, targets = map(np.concatenate, zip(*results, strict=True))
        rows = np.repeat(np.arange(len(pairs)), [len(target_ids) for _, target_ids in results])
        return HeldOutLogits(logits[:, :, None], targets, rows, np.zeros(len(rows), np.float32))

    @property
    def prior_weights(self) -> Floats:
        """The weight of each set of logits, toward which calibration is regularized."""
        return np.ones(1, np.float32)

    def finalize_model(self, model: Model, backend: Backend) -> Model:
        """Return `model` calibrated, on the whole validation set if it has a validation loss."""
        weights = model.statistics.get(CALIBRATION, self.prior_weights)
        character_count = self.dataset.validation_spans.total_length
        if character_count and model.metadata.val_loss is not None:
            held_out = self.predict_held_out(model, character_count, backend)
            weights = held_out.fit_weights(self.prior_weights)
        return self.apply_calibration(model, weights)

    def apply_calibration(self, model: Model, weights: Floats) -> Model:
        """Return a copy of `model` with each set of logits multiplied by its entry in `weights`.

        The copy lacks the tensors that only a resume file stores.
        """
        parameters = model.parameters.with_buffer(model.parameters.flat.copy())
        for name in HEAD_TENSOR_NAMES:
            parameters.tensors[name] *= weights[0]
        statistics = drop_run_statistics(model.statistics | {HEAD_SCALE: weights[:1]})
        return Model(model.metadata, parameters, statistics)
