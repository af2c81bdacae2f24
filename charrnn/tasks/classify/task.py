"""Training of a classifier: an ensemble of a network and an n-gram model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig, TaskConfig
from charrnn.data.dataset import Dataset
from charrnn.data.packing import PackedBatch, Placement
from charrnn.data.spans import Spans
from charrnn.data.window import PADDING
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.tasks.base import build_labels, get_row_label_ids
from charrnn.tasks.classify.class_weights import add_class_weights, remove_class_weights
from charrnn.tasks.classify.ensemble import MAX_REPLAY_COUNT, EnsembleTask
from charrnn.tasks.classify.predictor import LabelPredictor, get_feature_set
from charrnn.tasks.predictor import MAX_LOGITS
from charrnn.tasks.supervised import calibration, probes
from charrnn.tasks.supervised.batches import UnknownTokenMask
from charrnn.tasks.supervised.ngram_model import NgramModel, NgramTrainer
from charrnn.tasks.supervised.rehearsal import Pair, Rehearsal
from charrnn.tasks.supervised.statistics import (
    CALIBRATION,
    COUNT_WEIGHTS,
    VALIDATION_LOGITS,
    VALIDATION_ROWS,
)
from charrnn.tasks.supervised.task import add_bigrams
from charrnn.tasks.supervised.validation import HeldOutLogits

CALIBRATION_FOLD_COUNT = 3


@dataclass(frozen=True)
class ClassifyTask(EnsembleTask):
    """Many-to-one training: the target of each text is one label."""

    predictor_class = LabelPredictor
    ngram_set_count = 2  # softmax regression and naive Bayes

    @classmethod
    def needs_case(cls, dataset: Dataset, task_config: TaskConfig, device: str) -> bool:
        texts, targets = zip(*map(dataset.get_pair, dataset.training_rows), strict=True)
        return cls.has_mixed_case(dataset) and probes.is_case_informative(texts, targets, device)

    @classmethod
    def add_labels(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        labels = build_labels(dataset.table.targets[: dataset.table.input_row_count], base_metadata)
        if len(labels.names) < 2:
            raise dataset.make_input_error(
                0,
                f"this and every other row has the label {labels.names[0]!r:.60}; "
                "a classifier needs at least two distinct labels",
            )
        is_version_2 = bool(base_metadata and base_metadata.has_version_2_ngrams)
        labelled_metadata = replace(
            initial_metadata, labels=labels, has_version_2_ngrams=is_version_2
        )
        return add_bigrams(dataset, labelled_metadata, base_metadata)

    @cached_property
    def _label_ids(self) -> Ints:
        """The label id of each row of the dataset."""
        return get_row_label_ids(self.dataset, self.metadata)

    def add_targets(
        self,
        batch: PackedBatch,
        placement: Placement,
        example_spans: Spans,
        unknown_mask: UnknownTokenMask,
    ) -> PackedBatch:
        label_ids = self._label_ids[self.normalized_dataset.table.find_rows(example_spans.starts)]
        return batch._replace(targets=placement.scatter_by_slot(label_ids, PADDING))

    def prepare_rehearsal(
        self, base_model: Model, requested_fraction: float | None, backend: Backend
    ) -> dict[str, Any]:
        return super().prepare_rehearsal(
            remove_class_weights(base_model), requested_fraction, backend
        )

    def label_texts(self, teacher: Any, texts: list[str]) -> list[Pair]:
        """Label `texts` with the base model's network alone.

        The network and the n-gram model each rehearse their own predictions, which keeps the
        ensemble diverse.
        """
        classifier: LabelPredictor = teacher
        block_size = max(1, MAX_LOGITS // len(classifier.label_names))
        blocks = (texts[start : start + block_size] for start in range(0, len(texts), block_size))
        label_ids = np.concatenate(
            [classifier.compute_network_logits(block).argmax(1) for block in blocks]
        )
        return [
            (text, classifier.label_names[label_id])
            for text, label_id in zip(texts, label_ids, strict=True)
        ]

    def describe_memorization(
        self, model: Model, max_characters: int, input_config: InputConfig, backend: Backend
    ) -> list[str]:
        lines = super().describe_memorization(model, max_characters, input_config, backend)
        if singleton_count := model.metadata.labels.counts.count(1):
            lines.append(
                f"Labels that occur in only one row, and are stored verbatim: {singleton_count:,}."
            )
        return lines

    def get_input_label_counts(self, base_model: Model) -> Sequence[int]:
        return base_model.metadata.labels.counts

    def get_input_labels(self) -> Ints:
        return self._label_ids

    def calibrate_without_validation(self, device: str) -> dict[str, Any]:
        """Fit the n-gram model's temperature by cross-validation on a sample of the rows."""
        label_count = len(self.metadata.labels.names)
        max_rows = min(probes.MAX_ROWS, calibration.MAX_CALIBRATION_LOGITS // label_count)
        rows = self.dataset.training_rows
        rows = rows[:: 1 + len(rows) // max_rows]
        texts = list(map(self.dataset.get_row_text, rows))
        label_ids = self._label_ids[rows]
        trainer = self._make_trainer(None, {}, device)
        logits = probes.predict_out_of_fold(texts, label_ids, trainer, CALIBRATION_FOLD_COUNT)
        temperature = probes.fit_inverse_temperature(logits, label_ids)[0]
        return {CALIBRATION: self.prior_weights * np.array([1, temperature, 1], np.float32)}

    def prepare_validation(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        """Return the validation tensors, in which a label with no training row is forbidden."""
        tensors = super().prepare_validation(base_model, shared_statistics, device)
        label_count = len(self.metadata.labels.names)
        training_label_ids = self._label_ids[self.dataset.training_rows]
        is_untrained = np.bincount(training_label_ids, minlength=label_count) == 0
        if base_model:
            is_untrained[: len(base_model.metadata.labels.names)] = False
        tensors[VALIDATION_LOGITS][:, is_untrained, 0] = calibration.FORBIDDEN_LOGIT
        return tensors

    def upgrade_statistics(self, statistics: dict[str, Any], device: str) -> dict[str, Any] | None:
        if VALIDATION_ROWS in statistics or not self.metadata.has_version_2_ngrams:
            return super().upgrade_statistics(statistics, device)
        # A version 2 n-gram model was fitted to the validation rows too, so none can be scored.
        logits = np.zeros((0, len(self.metadata.labels.names), 2), np.float32)
        return statistics | {VALIDATION_ROWS: np.zeros(0, np.uint32), VALIDATION_LOGITS: logits}

    def _make_trainer(
        self, base: Model | None, shared_tensors: dict[str, Any], device: str
    ) -> NgramTrainer:
        """Return an n-gram trainer. With a `base`, it replays the texts in `shared_tensors`."""
        metadata = self.metadata
        trainer = NgramTrainer(
            len(metadata.labels.build_id_map()),
            get_feature_set(metadata),
            device,
            metadata.training_config.seed,
        )
        if not base:
            return trainer
        texts = [text for text, _ in Rehearsal.from_tensors(shared_tensors).training_pairs]
        return replace(
            trainer,
            base=NgramModel.from_tensors(
                remove_class_weights(base).statistics, trainer.features, device
            ).matrix,
            replay_texts=texts,
            replay_count=min(sum(base.metadata.labels.counts), MAX_REPLAY_COUNT),
        )

    def fit_ngram_tensors(
        self, rows: Ints, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        """Return the fitted tensors, with the naive Bayes weights that calibration adds."""
        trainer = self._make_trainer(base_model, shared_statistics, device)
        model = trainer.fit(list(map(self.dataset.get_row_text, rows)), self._label_ids[rows])
        return model.to_tensors() | {COUNT_WEIGHTS: model.count_weights}

    def score_pairs(self, predictor: Any, pairs: list[Pair], indices: Ints | None) -> HeldOutLogits:
        """Return logits (pairs, labels, 3), whose last axis matches `prior_weights`."""
        classifier: LabelPredictor = predictor
        texts = [text for text, _ in pairs]
        if indices is None:  # synthetic rows have no naive Bayes logits
            regression_mask = np.array([1, 0], np.float32)
            ngram_logits = (
                classifier.ngram_model.compute_logits(texts)[:, :, None] * regression_mask
            )
        else:
            ngram_logits = classifier.model.statistics[VALIDATION_LOGITS][indices]
        label_ids = self.metadata.labels.build_id_map()
        target_ids = np.array([label_ids.get(label, -1) for _, label in pairs])
        rows = np.arange(len(pairs))
        target_ids[ngram_logits[rows, target_ids, 0] <= calibration.FORBIDDEN_LOGIT] = -1
        logits = np.dstack([classifier.compute_network_logits(texts), ngram_logits])
        return HeldOutLogits(logits, target_ids, rows, np.zeros(len(rows), np.float32))

    @property
    def prior_weights(self) -> Floats:
        """The default ensemble weights of the network, the softmax regression and naive Bayes."""
        return np.array([0.3, 0.6, 0.2], np.float32)

    def apply_calibration(self, model: Model, weights: Floats) -> Model:
        """Fold the ensemble `weights` into `model`, which merges its two sets of n-gram weights."""
        names = "ngrams.weights", "ngrams.bias"
        tensors = {name: model.statistics[name] * weights[1] for name in names}
        tensors["ngrams.weights"] += model.statistics.get(COUNT_WEIGHTS, 0) * weights[2]
        model = replace(model, statistics=model.statistics | tensors)
        return add_class_weights(super().apply_calibration(model, weights))
