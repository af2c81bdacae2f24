"""The base class of the tasks that add the outputs of a pooling network and an n-gram model."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from charrnn.arrays import Ints
from charrnn.data.spans import Spans
from charrnn.model.model import Model
from charrnn.tasks.classify.predictor import MAX_NETWORK_CHARACTERS, get_feature_set
from charrnn.tasks.supervised.ngram_model import NgramModel
from charrnn.tasks.supervised.statistics import COUNT_WEIGHTS, VALIDATION_LOGITS, VALIDATION_ROWS
from charrnn.tasks.supervised.task import SupervisedTask

# The n-gram model is not refitted if it was trained on all but this fraction of the rows.
MAX_EXCLUDED_FRACTION = 0.01
MAX_VALIDATION_LOGITS = 2_000_000  # rows times labels
MAX_REPLAY_COUNT = 50_000  # rehearsal rows per epoch of the n-gram model's training


@dataclass(frozen=True)
class EnsembleTask(SupervisedTask):
    """Many-to-one training. The n-gram model is fitted before the network."""

    max_example_length = MAX_NETWORK_CHARACTERS + 1
    task_coefficients: ClassVar = {"epochs": 40, "learning_rate": 0.008, "weight_decay": 0.022}
    max_rehearsal_epochs = 12  # the n-gram model fits new rows regardless of the network's epochs
    may_conflict = False  # similar texts with different targets are normal
    ngram_set_count: ClassVar[int]  # 2 if the n-gram tensors include COUNT_WEIGHTS, and otherwise 1

    @abstractmethod
    def fit_ngram_tensors(
        self, rows: Ints, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        """Return the tensors of an n-gram model that is fitted to the dataset's `rows`."""

    def list_examples(self, sequence_length: int) -> tuple[Spans, Ints]:
        """Return the training texts, truncated to fit a batch, and their lengths."""
        starts, lengths = self.normalized_dataset.training_spans
        truncated_lengths = np.minimum(lengths, min(sequence_length, self.max_example_length))
        return Spans(starts, truncated_lengths), truncated_lengths

    def compute_statistics(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        """Return the statistics, with the n-gram model refitted to include the validation rows.

        Refitting is skipped if they are at most MAX_EXCLUDED_FRACTION of the rows.
        """
        tensors = super().compute_statistics(base_model, shared_statistics, device)
        row_count = self.dataset.table.input_row_count
        excluded_count = row_count - len(self.dataset.training_rows)
        has_validation_set = self.dataset.validation_spans.total_length > 0
        if has_validation_set and excluded_count <= MAX_EXCLUDED_FRACTION * row_count:
            return tensors
        rows = np.arange(row_count)
        return tensors | self.fit_ngram_tensors(rows, base_model, shared_statistics, device)

    def prepare_validation(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        """Fit an n-gram model to the training rows alone, and score the validation rows with it.

        VALIDATION_LOGITS is (rows, labels, `ngram_set_count`): those of the fitted weights, then
        any of naive Bayes.
        """
        tensors = super().prepare_validation(base_model, shared_statistics, device)
        label_count = len(self.metadata.labels.names)
        rows = tensors[VALIDATION_ROWS]
        rows = rows[:: 1 + len(rows) * label_count // MAX_VALIDATION_LOGITS]
        logits = np.zeros((0, label_count, self.ngram_set_count), np.float32)
        if self.dataset.validation_spans.total_length:
            training_rows = self.dataset.training_rows
            tensors |= self.fit_ngram_tensors(training_rows, base_model, shared_statistics, device)
            model = NgramModel.from_tensors(tensors, get_feature_set(self.metadata), device)
            texts = list(map(self.dataset.get_row_text, rows))
            logits = model.compute_logits(texts)[:, :, None]
            if COUNT_WEIGHTS in tensors:
                model = replace(model, count_weights=tensors[COUNT_WEIGHTS])
                logits = np.dstack([logits, model.compute_count_logits(texts)])
        return tensors | {VALIDATION_ROWS: rows, VALIDATION_LOGITS: logits}

    def validate_statistics(self, statistics: dict[str, Any]) -> None:
        super().validate_statistics(statistics)
        label_count = len(self.metadata.labels.names)
        expected_shape = len(statistics[VALIDATION_ROWS]), label_count, self.ngram_set_count
        entry_count = len(statistics["ngrams.weights"])
        if COUNT_WEIGHTS in statistics and len(statistics[COUNT_WEIGHTS]) != entry_count:
            raise ValueError(
                f"{COUNT_WEIGHTS} must have {entry_count} elements, "
                f"got {len(statistics[COUNT_WEIGHTS])}"
            )
        shape = np.shape(statistics.get(VALIDATION_LOGITS, ()))
        if shape != expected_shape:
            raise ValueError(
                f"{VALIDATION_LOGITS} must have the shape {expected_shape}, got {shape}"
            )
