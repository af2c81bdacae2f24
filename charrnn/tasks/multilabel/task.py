"""Training of a multi-label classifier: a logistic output for each label, and one threshold."""

import math
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any, ClassVar

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Floats
from charrnn.config.schema import TaskConfig
from charrnn.data.dataset import Dataset
from charrnn.data.example_reader import join_labels, split_labels
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.base import build_labels
from charrnn.tasks.multilabel.predictor import LabelSetPredictor, compute_sigmoid
from charrnn.tasks.supervised import probes
from charrnn.tasks.supervised.rehearsal import Pair
from charrnn.tasks.vector.task import VectorTask
from charrnn.tasks.vector.validation import HeldOutVectors

# For calibrated probabilities, the best threshold is half of the best F1, so at most 0.5.
THRESHOLDS = np.arange(50, 4, -1, dtype=np.float32) / 100


class HeldOutLabelSets(HeldOutVectors):
    """Held-out logits with the binary cross-entropy as their loss."""

    is_logistic = True

    @staticmethod
    def compute_losses(outputs: Any, targets: Any) -> Any:
        return np.maximum((1 - 2 * targets) * outputs, 0) + np.log1p(np.exp(-abs(outputs)))

    @staticmethod
    def compute_derivatives(outputs: Any, targets: Any) -> tuple[Any, Any]:
        probabilities = compute_sigmoid(outputs)
        return probabilities - targets, probabilities * (1 - probabilities)

    def fit_weights(self, prior_weights: Floats, is_used: Bools | bool = True) -> Floats:
        """Return the weights, followed by the highest threshold that maximizes micro-F1."""
        weights = super().fit_weights(prior_weights, is_used)
        probabilities = compute_sigmoid(self.logits @ weights)
        is_candidate = probabilities >= THRESHOLDS.min()
        is_predicted = probabilities[is_candidate] >= THRESHOLDS[:, None]
        correct_counts = (is_predicted & (self.targets[is_candidate] > 0)).sum(axis=1)
        scores = correct_counts / (is_predicted.sum(axis=1) + self.targets.sum()).clip(1)
        return np.append(weights, THRESHOLDS[scores.argmax()])


@dataclass(frozen=True)
class MultiLabelTask(VectorTask):
    """Many-to-one training: the target of each text is a set of labels."""

    predictor_class = LabelSetPredictor
    held_out_class = HeldOutLabelSets
    task_coefficients: ClassVar = VectorTask.task_coefficients | {"label_smoothing": 0}

    @classmethod
    def needs_case(cls, dataset: Dataset, task_config: TaskConfig, device: str) -> bool:
        """Test whether case predicts one label of each row: the first in sorted order."""
        texts, targets = zip(*map(dataset.get_pair, dataset.training_rows), strict=True)
        labels = [min(split_labels(target), default="") for target in targets]
        return cls.has_mixed_case(dataset) and probes.is_case_informative(texts, labels, device)

    @classmethod
    def add_labels(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        if (class_weight := initial_metadata.task_config.class_weight) != "none":
            raise SettingError(
                f"{format_option('class_weight', class_weight)} needs one label for each row; to "
                f"predict more labels, lower {format_option('min_probability')} in predict"
            )
        targets = dataset.table.targets[: dataset.table.input_row_count]
        if not base_metadata and len(set(targets)) < 2:
            raise dataset.make_input_error(
                0,
                f"this and every other row has the labels {split_labels(targets[0])!r:.60}; "
                "a classifier needs at least two distinct sets of labels",
            )
        labels = build_labels(chain.from_iterable(map(split_labels, targets)), base_metadata)
        return replace(initial_metadata, labels=labels)

    def compute_initial_bias(self) -> Floats:
        """Return the log-odds of each label, with half an occurrence added to both outcomes.

        A base model's rows are assumed to have had as many labels each as the dataset's.
        """
        counts = np.array(self.metadata.labels.counts)
        new_row_count = self.dataset.table.input_row_count
        new_label_count = max(1, self.encoded_targets.offsets[new_row_count])
        row_count = max(counts.max(), new_row_count * counts.sum() / new_label_count)
        return np.log((counts + 0.5) / (row_count - counts + 0.5)).astype(np.float32)

    def compute_uniform_loss(self) -> float:
        return len(self.metadata.labels.names) * math.log(2)

    def label_texts(self, teacher: Any, texts: list[str]) -> list[Pair]:
        """Sample each text's labels from `teacher`, which preserves its probabilities."""
        seed = self.metadata.training_config.seed
        generator = np.random.default_rng(rng.derive_key(seed, "rehearsal labels"))
        targets = []
        for block in teacher.split_blocks((text, "") for text in texts):
            probabilities = teacher.compute_probabilities([text for text, _ in block])
            for row in generator.random(probabilities.shape) < probabilities:
                targets.append(join_labels(compress(teacher.label_names, row.tolist())))
        return list(zip(texts, targets, strict=True))

    @property
    def prior_weights(self) -> Floats:
        """The default weights of the network and the n-gram model, the intercept and threshold."""
        return np.array([0.4, 0.6, 0, 0.5], np.float32)
