"""Fine-tuning without forgetting: synthetic inputs, with the base model's predictions as targets.

The base model's training rows are unavailable, so samples of its input model replace them
(pseudo-rehearsal; Robins, 1995).
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Floats, Ints
from charrnn.data.vocabulary import to_code_points
from charrnn.model.model import Model
from charrnn.nn.softmax import softmax
from charrnn.tasks.predictor import Predictor
from charrnn.tasks.supervised import calibration
from charrnn.tasks.supervised.input_model import MAX_TEXT_LENGTH, sample_inputs
from charrnn.tasks.supervised.ngram_model import FeatureSet, NgramTrainer
from charrnn.tasks.supervised.probes import predict_out_of_fold
from charrnn.tasks.supervised.statistics import (
    INPUT_COUNTS,
    REHEARSAL_LABELS,
    REHEARSAL_OFFSETS,
    REHEARSAL_POINTS,
)

MAX_ROWS = 30_000
MIN_CHARACTERS = 10_000
MAX_CHARACTERS = 400_000
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ROWS = 1000
MAX_COMPARED_ROWS = 2000
# The new rows change a convention if a class is in this fraction of them, and the base model
# predicts less than MAX_RECALL of its occurrences.
MIN_ROW_FRACTION = 0.1
MAX_RECALL = 0.25

Pair = tuple[str, str]  # a text and its target


class Rehearsal(NamedTuple):
    """Synthetic rows. The first `validation_count` are held out of training."""

    pairs: list[Pair]
    # For each prediction in the held-out rows, a class drawn from the base model's distribution.
    # Calibrating on these keeps its probabilities, where its top-1 predictions would sharpen them.
    sampled_classes: Ints
    # The base model's validation loss on real rows, less its loss on each of `sampled_classes`.
    loss_offsets: Floats

    @property
    def validation_count(self) -> int:
        return min(MAX_VALIDATION_ROWS, int(VALIDATION_FRACTION * len(self.pairs)))

    @property
    def training_pairs(self) -> list[Pair]:
        return self.pairs[self.validation_count :]

    def to_tensors(self) -> dict[str, Any]:
        return {
            REHEARSAL_POINTS: to_code_points("\0".join(map("\0".join, self.pairs))),
            REHEARSAL_LABELS: self.sampled_classes.astype(np.uint32),
            REHEARSAL_OFFSETS: self.loss_offsets,
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any]) -> "Rehearsal":
        """Return the rows that `tensors` stores, which are none if the run has no rehearsal."""
        if not tensors.keys() >= {REHEARSAL_POINTS, REHEARSAL_LABELS, REHEARSAL_OFFSETS}:
            return cls([], np.zeros(0, np.int64), np.zeros(0, np.float32))
        cells = tensors[REHEARSAL_POINTS].tobytes().decode("utf-32-le").split("\0")
        pairs = list(zip(cells[::2], cells[1::2], strict=True))
        sampled_classes = tensors[REHEARSAL_LABELS].astype(np.int64)
        return cls(pairs, sampled_classes, tensors[REHEARSAL_OFFSETS])


def sample_texts(
    base: Model, label_counts: Sequence[int], character_count: int, seed: int, varies_case: bool
) -> list[str]:
    """Return texts like the base model's inputs, with labels in proportion to `label_counts`.

    Within the limits, they have `character_count` characters and at least sum(label_counts) rows.
    If `varies_case`, they are converted to lower case, upper case and capitalized, in turn.
    """
    generator = np.random.default_rng(rng.derive_key(seed, "rehearsal texts"))
    alphabet = "".join(filter(None, base.metadata.vocabulary.symbols))
    weights = np.array(label_counts, float) + 1e-9

    def sample_batch(count: int) -> list[str]:
        if INPUT_COUNTS in base.statistics:
            labels = generator.choice(len(weights), count, p=weights / weights.sum())
            return sample_inputs(base.statistics[INPUT_COUNTS], alphabet, labels, generator)
        # A tagger or translator of format version 2 has no input model.
        max_length = np.clip(base.metadata.longest_record, 1, MAX_TEXT_LENGTH)
        lengths = generator.integers(max_length, size=count) + 1
        return ["".join(generator.choice(list(alphabet), length)) for length in lengths]

    mean_length = 1 + np.mean(list(map(len, sample_batch(200))))
    row_count = max(max(character_count, MIN_CHARACTERS) / mean_length, sum(label_counts))
    texts = sample_batch(int(min(row_count, MAX_ROWS, MAX_CHARACTERS / mean_length)))
    texts = [text.strip() for text in texts if text.strip()]
    if varies_case:
        conversions = str.lower, str.upper, str.capitalize
        return [conversions[index % 3](text) for index, text in enumerate(texts)]
    return texts


def find_conflicts(teacher: Predictor, pairs: list[Pair], texts: list[str], device: str) -> Bools:
    """Return which of the synthetic `texts` would teach the opposite of the new rows, `pairs`.

    Those are the texts that resemble rows whose targets follow a convention that the teacher
    does not have, such as a new tag. If most texts do, then all are taken to.
    """
    pairs = pairs[:: 1 + len(pairs) // MAX_COMPARED_ROWS]
    changed_texts = _find_changed_texts(teacher, pairs)
    if not changed_texts:
        return np.zeros(len(texts), bool)
    negative_texts = texts[: max(len(changed_texts), 200)]
    labels = np.repeat([1, 0], [len(changed_texts), len(negative_texts)])
    trainer = NgramTrainer(2, FeatureSet.FOLDED, device)
    logits = predict_out_of_fold(changed_texts + negative_texts, labels, trainer, 5)
    threshold = np.quantile(np.diff(logits[: len(changed_texts)]), 0.05)
    logits = trainer.fit(changed_texts + negative_texts, labels).compute_logits(texts)
    is_similar = np.diff(logits)[:, 0] > threshold
    return is_similar | (is_similar.mean() > 0.5)


def _find_changed_texts(teacher: Predictor, pairs: list[Pair]) -> list[str]:
    """Return the texts whose targets have a frequent class that the teacher rarely predicts."""
    class_count = len(teacher.label_names) + 1  # the last is class -1, for unproducible targets
    occurrences, correct_counts, row_counts = np.zeros((3, class_count), np.int64)
    classes_by_row = []
    for block in teacher.split_blocks(pairs):
        for logits, classes in teacher.compute_target_logits(*zip(*block, strict=True)):
            np.add.at(occurrences, classes, 1)
            np.add.at(correct_counts, classes, logits.argmax(1) == classes)
            row_counts[classes] += 1
            classes_by_row.append(classes)
    is_changed = (row_counts >= MIN_ROW_FRACTION * len(pairs)) & (
        correct_counts < MAX_RECALL * occurrences
    )
    rows = zip(pairs, classes_by_row, strict=True)
    return [text for (text, _), classes in rows if is_changed[classes].any()]


def make_rehearsal(teacher: Predictor, pairs: list[Pair], seed: int) -> Rehearsal:
    """Return `pairs` with validation targets sampled from the distribution of `teacher`."""
    rehearsal = Rehearsal.from_tensors({})._replace(pairs=pairs)
    generator = np.random.default_rng(rng.derive_key(seed, "rehearsal classes"))
    classes: list[Ints] = []
    losses: list[Floats] = []
    for block in teacher.split_blocks(pairs[: rehearsal.validation_count]):
        logits = np.concatenate(
            [part for part, _ in teacher.compute_target_logits(*zip(*block, strict=True))]
        )
        cumulative = softmax(logits).cumsum(axis=1)
        thresholds = generator.random((len(cumulative), 1)) * cumulative[:, -1:]
        classes.append((cumulative > thresholds).argmax(axis=1))
        losses.append(calibration.compute_losses(logits, classes[-1], 0))
    teacher_losses = np.concatenate(losses)
    val_loss = teacher.metadata.val_loss
    offsets = (teacher_losses.mean() if val_loss is None else val_loss) - teacher_losses
    return Rehearsal(pairs, np.concatenate(classes), offsets.astype(np.float32))


def measure_novelty(teacher: Predictor, pairs: list[Pair]) -> float:
    """Return the fraction of the teacher's loss on the new rows beyond its validation loss."""
    unproducible_loss = calibration.compute_unproducible_loss(teacher.metadata.labels.counts)
    losses = [
        calibration.compute_losses(logits, classes, unproducible_loss)
        for block in teacher.split_blocks(pairs[:: 1 + len(pairs) // MAX_COMPARED_ROWS])
        for logits, classes in teacher.compute_target_logits(*zip(*block, strict=True))
    ]
    loss = max(float(np.concatenate(losses).mean()), 1e-9)
    return max(0.0, 1 - (teacher.metadata.val_loss or 0.0) / loss)
