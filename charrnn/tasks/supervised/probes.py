"""Tests properties of a dataset by cross-validating a small n-gram classifier."""

from collections.abc import Sequence

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.data.examples import assign_folds
from charrnn.data.normalization import fold_case
from charrnn.tasks.supervised import calibration
from charrnn.tasks.supervised.ngram_model import FeatureSet, NgramTrainer

MAX_ROWS = 4000
MAX_CHARACTERS = 100_000
MAX_TEXT_LENGTH = 255
# Case is informative if reading it lowers the loss by this fraction, and significantly.
MIN_RELATIVE_GAIN = 0.03
MIN_Z_SCORE = 2.5


def predict_out_of_fold(
    texts: Sequence[str], labels: Ints, trainer: NgramTrainer, fold_count: int
) -> Floats:
    """Return (texts, labels): each row's logits from a model that was fitted without its fold."""
    folds = assign_folds(texts, fold_count, trainer.seed)
    logits = np.zeros((len(texts), trainer.label_count), np.float32)
    for fold in np.unique(folds) if folds.any() else ():
        training_rows = np.flatnonzero(folds != fold)
        held_out_rows = np.flatnonzero(folds == fold)
        model = trainer.fit([texts[row] for row in training_rows.tolist()], labels[training_rows])
        logits[held_out_rows] = model.compute_logits([texts[row] for row in held_out_rows.tolist()])
    return logits


def fit_inverse_temperature(logits: Floats, labels: Ints) -> Floats:
    """Return (1,): the inverse temperature that calibrates `logits` on `labels`."""
    weights = calibration.fit_logit_weights(logits[:, :, None], labels, np.ones(1, np.float32), 1.0)
    return weights.clip(0.05, 10)


def has_uniform_case(texts: Sequence[str]) -> bool:
    """Return whether `texts` are all lower case, upper case, capitalized or title case."""
    conversions = str.lower, str.upper, str.capitalize, str.title
    return any(all(convert(text) == text for text in texts) for convert in conversions)


def is_case_informative(texts: Sequence[str], targets: Sequence[str], device: str) -> bool:
    """Return whether letter case helps to predict `targets` from unseen texts.

    Reading case must beat two controls. Folded texts have fewer features, which matters by itself.
    Texts with another row's capitals have as many, but also noise.
    """
    generator = np.random.default_rng(0)
    rows = _sample_rows(texts, len(set(targets)), generator)
    sampled_texts = [texts[row][:MAX_TEXT_LENGTH] for row in rows]
    label_ids: dict[str, int] = {}
    labels = np.array([label_ids.setdefault(targets[row], len(label_ids)) for row in rows])
    case_templates = [sampled_texts[row] for row in generator.permutation(len(sampled_texts))]

    def compute_losses(variant: Sequence[str], features: FeatureSet) -> Floats:
        logits = predict_out_of_fold(
            variant, labels, NgramTrainer(len(label_ids), features, device), 2
        )
        return calibration.compute_losses(
            logits * fit_inverse_temperature(logits, labels), labels, 0
        )

    def beats_control(control_losses: Floats) -> bool:
        gains = control_losses - losses
        standard_error = gains.std() / len(gains) ** 0.5
        threshold = max(MIN_RELATIVE_GAIN * control_losses.mean(), MIN_Z_SCORE * standard_error)
        return bool(gains.mean() > threshold)

    losses = compute_losses(sampled_texts, FeatureSet.CASED)
    return beats_control(compute_losses(sampled_texts, FeatureSet.FOLDED)) and beats_control(
        compute_losses(list(map(_copy_case, sampled_texts, case_templates)), FeatureSet.CASED)
    )


def _sample_rows(texts: Sequence[str], label_count: int, generator: np.random.Generator) -> Ints:
    """Sample rows within the size limits, alternating those with and without capitals."""
    order = generator.permutation(len(texts))[: 25 * MAX_ROWS]
    is_folded = np.array([fold_case(texts[row]) == texts[row] for row in order])
    ranks = np.where(is_folded, np.cumsum(is_folded), np.cumsum(~is_folded))
    max_rows = min(MAX_ROWS, max(calibration.MAX_CALIBRATION_LOGITS // label_count, 1500))
    order = order[np.argsort(ranks, kind="stable")][:max_rows]
    lengths = [min(len(texts[row]), MAX_TEXT_LENGTH) for row in order]
    return order[np.cumsum(lengths) <= MAX_CHARACTERS]


def _copy_case(text: str, case_template: str) -> str:
    """Return `text` with capitals at the positions where `case_template` has them."""
    return "".join(
        character.upper() if case_template[index : index + 1].isupper() else character.lower()
        for index, character in enumerate(text)
    )
