"""Scores a supervised model's validation set, and computes its calibrated validation loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.data.dataset import Dataset
from charrnn.data.ngrams import Uints
from charrnn.model.model import Model
from charrnn.tasks.predictor import Predictor
from charrnn.tasks.supervised import calibration
from charrnn.tasks.supervised.rehearsal import Pair, Rehearsal
from charrnn.tasks.supervised.row_filter import match_filter
from charrnn.tasks.supervised.statistics import (
    CALIBRATION,
    REHEARSAL_LABELS,
    REHEARSAL_OFFSETS,
    ROW_FILTER,
    VALIDATION_ROWS,
)

PRIOR_STRENGTH = 10.0  # of the L2 penalty on the calibration weights
MIN_WEIGHT = 0.05
MAX_WEIGHT = 10.0
MIN_OPTIONAL_GAIN = 0.01  # the fraction by which an optional set of logits must lower the loss


class HeldOutLogits(NamedTuple):
    """N predictions on rows that neither the network nor an n-gram model was trained on."""

    logits: Floats  # (N, classes, sets): the network's, then those of any n-gram models
    targets: Ints  # (N,); -1 where the model cannot produce the target
    rows: Ints  # (N,): each prediction's row, counted from 0
    loss_offsets: Floats  # (N,): added to each prediction's loss

    @classmethod
    def concatenate(cls, parts: Sequence["HeldOutLogits"]) -> "HeldOutLogits":
        """Join `parts`, padding those that have fewer classes with FORBIDDEN_LOGIT.

        The result has the type of `parts`, which may be a subclass.
        """
        class_count = max(part.logits.shape[1] for part in parts)
        padded_parts = [
            part._replace(
                logits=np.pad(
                    part.logits,
                    ((0, 0), (0, class_count - part.logits.shape[1]), (0, 0)),
                    constant_values=calibration.FORBIDDEN_LOGIT,
                )
            )
            for part in parts
        ]
        return type(parts[0])(*map(np.concatenate, zip(*padded_parts, strict=True)))

    def fit_weights(self, prior_weights: Floats, is_used: Bools | bool = True) -> Floats:
        """Return (sets,): the weights that calibrate the predictions where `is_used`.

        A last set with a prior weight of 0 is optional: it stays at 0 unless it lowers the loss.
        """
        is_used = (self.targets >= 0) & is_used
        if not is_used.any():
            return prior_weights
        logits, targets = self.logits[is_used], self.targets[is_used]
        weights = calibration.fit_logit_weights(logits, targets, prior_weights, PRIOR_STRENGTH)
        weights = weights.clip(MIN_WEIGHT, MAX_WEIGHT)
        if prior_weights[-1]:
            return weights
        required = self._replace(logits=self.logits[:, :, :-1])
        baseline = np.pad(required.fit_weights(prior_weights[:-1], is_used), (0, 1))
        loss = calibration.compute_losses(logits @ weights, targets, 0).sum()
        baseline_loss = calibration.compute_losses(logits @ baseline, targets, 0).sum()
        return weights if loss < (1 - MIN_OPTIONAL_GAIN) * baseline_loss else baseline

    def compute_loss(self, prior_weights: Floats, unproducible_loss: float) -> float:
        """Return the mean loss. Odd rows use weights fitted to the even rows, and vice versa."""
        total_loss = float(self.loss_offsets.sum(dtype=float))
        for is_scored in (self.rows % 2 == 0, self.rows % 2 == 1):
            logits = self.logits[is_scored] @ self.fit_weights(prior_weights, ~is_scored)
            losses = calibration.compute_losses(logits, self.targets[is_scored], unproducible_loss)
            total_loss += float(losses.sum(dtype=float))
        return max(0.0, total_loss / len(self.targets))

    def use_sampled_targets(self, synthetic: Rehearsal) -> "HeldOutLogits":
        """Return a copy with the sampled classes and the loss offsets of `synthetic`."""
        targets = synthetic.sampled_classes[: len(self.targets)]
        # The new rows may forbid an edit that the base model allows.
        target_logits = self.logits[np.arange(len(targets)), targets, 0]
        is_allowed = target_logits > calibration.FORBIDDEN_LOGIT / 2
        return self._replace(
            targets=np.where(is_allowed, targets, -1),
            loss_offsets=synthetic.loss_offsets[: len(targets)],
        )


def select_validation_rows(dataset: Dataset, base: Model | None) -> Uints:
    """Return the validation rows of `dataset`, less those that `base` may have been trained on.

    Rows from separate validation files are always kept.
    """
    rows = dataset.validation_rows
    if base and ROW_FILTER in base.statistics:
        texts = list(map(dataset.get_row_text, rows))
        is_in_base = match_filter(base.statistics[ROW_FILTER], texts)
        rows = rows[~is_in_base | (rows >= dataset.table.input_row_count)]
    return rows.astype(np.uint32)


def score_validation_sample(
    predictor: Predictor,
    dataset: Dataset,
    score_pairs: Callable[[Predictor, list[Pair], Ints | None], HeldOutLogits],
    character_count: int,
    max_logits: int,
) -> HeldOutLogits:
    """Score evenly spaced validation rows, and synthetic rows in the run's rehearsal fraction.

    The sample has at most about `character_count` characters of `dataset`, and `max_logits` logits.
    `score_pairs` is the task's method of that name.
    """
    model = predictor.model
    rows = model.statistics[VALIDATION_ROWS]
    synthetic = Rehearsal.from_tensors(model.statistics)
    rehearsal_fraction = model.metadata.training_config.rehearsal if synthetic.pairs else 0.0
    pairs = list(map(dataset.get_pair, rows))
    prediction_count = sum(predictor.count_predictions(*pair) for pair in pairs)
    max_predictions = max_logits / len(predictor.label_names)
    stride = max(
        1.0,
        dataset.validation_spans.total_length / max(character_count, 1),
        prediction_count / (max_predictions * (1 - rehearsal_fraction)),
    )
    indices = np.arange(0, len(rows), stride).astype(np.int64).clip(max=len(rows) - 1)
    parts = []
    if len(indices):
        parts.append(score_pairs(predictor, [pairs[index] for index in indices], indices))
    if synthetic.pairs:
        real_count = max(len(indices), len(dataset.validation_spans.starts) / stride)
        proportional_count = real_count * rehearsal_fraction / (1 - rehearsal_fraction)
        synthetic_count = int(np.clip(proportional_count, 1, synthetic.validation_count))
        part = score_pairs(predictor, synthetic.pairs[:synthetic_count], None)
        parts.append(part.use_sampled_targets(synthetic))
    return HeldOutLogits.concatenate(parts)


def check_run_statistics(
    statistics: dict[str, Any], dataset: Dataset, label_count: int, logit_set_count: int
) -> None:
    """Raise a ValueError if a resume file's validation tensors do not match the other arguments."""
    if not np.isin(statistics[VALIDATION_ROWS], dataset.validation_rows).all():
        raise ValueError(f"{VALIDATION_ROWS} has rows that are not in the validation set")
    if CALIBRATION in statistics and len(statistics[CALIBRATION]) != logit_set_count:
        raise ValueError(
            f"{CALIBRATION} must have {logit_set_count} elements, "
            f"got {len(statistics[CALIBRATION])}"
        )
    synthetic = Rehearsal.from_tensors(statistics)
    if len(synthetic.sampled_classes) != len(synthetic.loss_offsets):
        raise ValueError(
            f"{REHEARSAL_LABELS} and {REHEARSAL_OFFSETS} must have equal lengths, "
            f"got {len(synthetic.sampled_classes)} and {len(synthetic.loss_offsets)}"
        )
    if (max_class := synthetic.sampled_classes.max(initial=0)) >= label_count:
        raise ValueError(f"{REHEARSAL_LABELS} must be below {label_count}, got {max_class}")
