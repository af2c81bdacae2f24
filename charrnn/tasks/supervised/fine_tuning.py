"""The initial weights and the hyperparameters for fine-tuning a supervised model."""

import numpy as np

from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters
from charrnn.tasks.supervised.statistics import HEAD_SCALE, HEAD_TENSOR_NAMES

MIN_REHEARSAL_FRACTION = 0.5
MAX_REHEARSAL_FRACTION = 0.75
MIN_SYNTHETIC_ROWS = 20  # with fewer, the run has no rehearsal
SYNTHETIC_RATIO = 40  # synthetic characters per new character, so that few are read more than twice
MAX_LEARNING_RATE_FACTOR = 0.3  # relative to training from scratch
MIN_LEARNING_RATE_EVIDENCE = 0.1
MIN_EPOCH_EVIDENCE = 0.25


def undo_calibration(parameters: FlatParameters, base: Model) -> None:
    """Divide the head in `parameters`, in place, by the factor that calibrated `base`."""
    for name in HEAD_TENSOR_NAMES:
        parameters.tensors[name] /= base.statistics.get(HEAD_SCALE, 1)


def perturb_new_rows(parameters: FlatParameters, base: Model, seed: int) -> None:
    """Add noise, in place, to the rows of `parameters` for symbols and labels that `base` lacks.

    Those rows start identical, and gradients alone would take many steps to separate them.
    """
    noise = FlatParameters.create_random(parameters.layout, seed).tensors
    for name in ("embedding.weight", "target_embedding.weight", "head.weight"):
        if name in base.parameters.tensors:
            new_rows = slice(len(base.parameters.tensors[name]), None)
            parameters.tensors[name][new_rows] += noise[name][new_rows]


def choose_rehearsal_fraction(base_fraction: float) -> float:
    """Return the fraction of a batch that holds synthetic rows.

    Within limits it is `base_fraction`, the base model's fraction of all training targets.
    """
    return round(float(np.clip(base_fraction, MIN_REHEARSAL_FRACTION, MAX_REHEARSAL_FRACTION)), 2)


def compute_planner_coefficients(
    base_fraction: float, novelty: float, max_epochs: float
) -> dict[str, float]:
    """Return the planner's learning-rate factor and epoch limit for a run with rehearsal.

    Both grow with the evidence, from 0 to 1, that the weights should change: the new rows'
    fraction of all targets (`1 - base_fraction`) or their squared `novelty`, whichever is larger.
    """
    evidence = max(1 - base_fraction, novelty**2)
    return {
        "fine_tuning_rate_factor": MAX_LEARNING_RATE_FACTOR
        * max(evidence, MIN_LEARNING_RATE_EVIDENCE),
        "max_epochs": max_epochs * max(evidence, MIN_EPOCH_EVIDENCE),
    }
