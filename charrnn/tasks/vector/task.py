"""Training of a network and an n-gram model whose outputs are independent of each other."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.data.dataset import Dataset
from charrnn.data.ngrams import SparseTargets
from charrnn.data.packing import PackedBatch, Placement
from charrnn.data.spans import Spans, concatenate_ranges
from charrnn.data.window import PADDING
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters
from charrnn.tasks.classify.ensemble import MAX_REPLAY_COUNT, EnsembleTask
from charrnn.tasks.classify.predictor import get_feature_set
from charrnn.tasks.supervised.batches import UnknownTokenMask
from charrnn.tasks.supervised.ngram_model import NgramModel
from charrnn.tasks.supervised.rehearsal import MAX_COMPARED_ROWS, Pair, Rehearsal
from charrnn.tasks.supervised.statistics import ENSEMBLE_WEIGHTS, VALIDATION_LOGITS
from charrnn.tasks.supervised.task import add_bigrams
from charrnn.tasks.supervised.validation import HeldOutLogits
from charrnn.tasks.vector.ngram_trainer import VectorNgramTrainer
from charrnn.tasks.vector.predictor import VectorPredictor, densify_targets
from charrnn.tasks.vector.validation import HeldOutVectors


@dataclass(frozen=True)
class VectorTask(EnsembleTask):
    """Many-to-one training, where each target is a vector with an element-wise loss."""

    predictor_class: ClassVar[type[VectorPredictor]]
    held_out_class: ClassVar[type[HeldOutVectors]]
    ngram_set_count = 1

    @abstractmethod
    def compute_initial_bias(self) -> Floats:
        """Return the constant outputs (C,) with the least loss on the training set."""

    @classmethod
    def build_metadata(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        if initial_metadata.training_config.label_smoothing:
            raise SettingError(
                f"{format_option('label_smoothing')} applies to a softmax output, which a "
                f"{initial_metadata.spec.model_noun} does not have"
            )
        metadata = super().build_metadata(dataset, initial_metadata, base_metadata)
        return add_bigrams(dataset, metadata, base_metadata)

    @cached_property
    def encoded_targets(self) -> SparseTargets:
        """The target vector of each row of the dataset."""
        return self.predictor_class.encode_targets(self.dataset.table.targets, self.metadata)

    def initialize_parameters(self, parameters: FlatParameters) -> None:
        parameters.tensors["head.bias"][:] = self.compute_initial_bias()

    def add_targets(
        self,
        batch: PackedBatch,
        placement: Placement,
        example_spans: Spans,
        unknown_mask: UnknownTokenMask,
    ) -> PackedBatch:
        rows = self.normalized_dataset.table.find_rows(example_spans.starts)
        output_count = len(self.metadata.labels.names)
        values = np.zeros((*batch.lengths.shape, output_count), np.float32)
        values[placement.slots, placement.rows] = densify_targets(
            self.encoded_targets, rows, output_count
        )
        return batch._replace(
            targets=placement.scatter_by_slot(rows, PADDING),  # only counted, to average the loss
            target_values=values,
            target_weights=(batch.lengths > 0).astype(np.float32),
        )

    def get_input_label_counts(self, base_model: Model) -> Sequence[int]:
        return [sum(base_model.metadata.labels.counts)]

    def build_rehearsal(
        self, teacher: Any, synthetic_pairs: list[Pair], new_pairs: list[Pair]
    ) -> tuple[Rehearsal, float]:
        def compute_row_losses(pairs: list[Pair]) -> Floats:
            return np.array(
                [
                    self.held_out_class.compute_losses(*result).sum()
                    for block in teacher.split_blocks(pairs)
                    for result in teacher.compute_target_logits(*zip(*block, strict=True))
                ],
                np.float32,
            )

        rehearsal = Rehearsal.from_tensors({})._replace(pairs=synthetic_pairs)
        losses = compute_row_losses(synthetic_pairs[: rehearsal.validation_count])
        val_loss = teacher.metadata.val_loss
        offsets = (losses.mean() if val_loss is None else val_loss) - losses
        new_loss = compute_row_losses(new_pairs[:: 1 + len(new_pairs) // MAX_COMPARED_ROWS]).mean()
        novelty = max(0.0, 1 - (val_loss or 0.0) / max(float(new_loss), 1e-9))
        return Rehearsal(synthetic_pairs, np.zeros(len(offsets), np.int64), offsets), novelty

    def fit_ngram_tensors(
        self, rows: Ints, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        metadata = self.metadata
        trainer = VectorNgramTrainer(
            len(metadata.labels.names),
            get_feature_set(metadata),
            device,
            metadata.training_config.seed,
            is_logistic=self.held_out_class.is_logistic,
        )
        if base_model and base_model.metadata.target_scale == metadata.target_scale:
            matrix = NgramModel.from_tensors(base_model.statistics, trainer.features, device).matrix
            _, weight, intercept, *_ = base_model.statistics[ENSEMBLE_WEIGHTS]
            pairs = Rehearsal.from_tensors(shared_statistics).training_pairs
            trainer = replace(
                trainer,
                base=matrix._replace(
                    weights=matrix.weights / weight, bias=(matrix.bias - intercept) / weight
                ),
                replay_texts=[text for text, _ in pairs],
                replay_count=min(sum(base_model.metadata.labels.counts), MAX_REPLAY_COUNT),
            )
        offsets, labels, values = self.encoded_targets
        sizes = np.diff(offsets)[rows]
        elements = concatenate_ranges(offsets[rows], sizes)
        targets = SparseTargets(np.append(0, np.cumsum(sizes)), labels[elements], values[elements])
        texts = list(map(self.dataset.get_row_text, rows))
        return trainer.fit_vectors(texts, targets, self.compute_initial_bias()).to_tensors()

    def score_pairs(self, predictor: Any, pairs: list[Pair], indices: Ints | None) -> HeldOutLogits:
        """Return (pairs, C, 3): the network's outputs, the n-gram model's and the constant 1."""
        texts, targets = zip(*pairs, strict=True)
        if indices is None:
            ngram_outputs = predictor.ngram_model.compute_logits(texts)
        else:
            ngram_outputs = predictor.model.statistics[VALIDATION_LOGITS][indices]
        outputs = predictor.compute_network_logits(texts)
        return self.held_out_class(
            np.dstack([outputs, ngram_outputs, np.ones_like(outputs)]),
            predictor.compute_target_vectors(targets),
            np.arange(len(pairs)),
            np.zeros(len(pairs), np.float32),
        )

    def apply_calibration(self, model: Model, weights: Floats) -> Model:
        """Fold `weights` into `model`, and store them, so that fine-tuning can undo that.

        They are the network's factor, the n-gram model's, the intercept, and any threshold.
        """
        tensors = {
            "ngrams.weights": model.statistics["ngrams.weights"] * weights[1],
            "ngrams.bias": model.statistics["ngrams.bias"] * weights[1] + weights[2],
            ENSEMBLE_WEIGHTS: weights,
        }
        model = replace(model, statistics=model.statistics | tensors)
        return super().apply_calibration(model, weights)
