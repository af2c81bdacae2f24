"""The metrics that all supervised tasks share, and the evaluation loop."""

import math
from collections.abc import Iterator, Sequence
from itertools import tee
from typing import Any

from charrnn.arrays import Floats, Ints
from charrnn.data.example_reader import Example, ExampleReader
from charrnn.data.sources import Source
from charrnn.errors import InputError
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.predictor import Prediction, Predictor
from charrnn.tasks.supervised.calibration import compute_losses, compute_unproducible_loss
from charrnn.tasks.supervised.mistakes import Verdict, check_length, judge_predictions


class Metrics:
    """Accumulates exact-match accuracy and the loss. A task's subclass adds further metrics."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._unproducible_loss = compute_unproducible_loss(metadata.labels.counts)
        self._total_loss = 0.0
        self._verdict_count = 0
        self._correct_count = 0
        self.row_count = 0

    def add_logits(self, logits: Floats, target_ids: Ints) -> None:
        """Add one row's teacher-forced `logits` (N, classes) and its `target_ids` (N,)."""
        self.row_count += 1
        self._total_loss += float(compute_losses(logits, target_ids, self._unproducible_loss).sum())

    def add_verdict(self, verdict: Verdict) -> None:
        """Add one prediction to the accuracy."""
        self._verdict_count += 1
        self._correct_count += verdict.is_correct

    def compute_results(self) -> dict[str, Any]:
        """Return the metrics by name. At least one row must have been added."""
        return {
            "examples": self._verdict_count,
            "accuracy": self._correct_count / self._verdict_count,
            "nats": self._total_loss / self.row_count,
        }


def evaluate_sources(
    predictor: Predictor, metrics: Metrics, reader: ExampleReader, sources: Sequence[Source]
) -> dict[str, Any]:
    """Add every example in `sources` to `metrics`, and return its results."""

    def predict_rows() -> Iterator[tuple[Source, Example, Prediction]]:
        rows, batched_rows = tee(
            (source, check_length(predictor, source, example))
            for source in sources
            for example in reader.read_examples(source)
        )
        for block in predictor.split_blocks(example[:2] for _, example in batched_rows):
            texts, targets = zip(*block, strict=True)
            predictor.count_unknown_texts(texts)
            target_logits, predicted_texts = predictor.evaluate_batch(texts, targets)
            for logits, target_ids in target_logits:
                metrics.add_logits(logits, target_ids)
            for predicted_text in predicted_texts:  # no metric uses their probabilities
                yield *next(rows), Prediction(predicted_text, math.nan)

    for verdict in judge_predictions(predict_rows(), predictor.metadata):
        metrics.add_verdict(verdict)
    reader.warn_of_skipped_rows()
    if not metrics.row_count:
        raise InputError("there are no examples to evaluate")
    return metrics.compute_results()
