"""The names and checks of the tensors that a supervised model stores besides its weights."""

from typing import Any

import numpy as np

from charrnn.tasks.supervised import ngram_model

# In a model file, for fine-tuning. Files of format version 2 lack most of them.
INPUT_COUNTS = "inputs.counts"  # see tasks/supervised/input_model.py
ROW_FILTER = "inputs.bits"  # see tasks/supervised/row_filter.py
HEAD_SCALE = "calibration.scale"  # the factor by which calibration multiplied the head
HEAD_TENSOR_NAMES = "head.weight", "head.bias"  # the weights that it multiplied
ENSEMBLE_WEIGHTS = "calibration.weights"  # see `VectorTask.apply_calibration`

# In a resume file only.
VALIDATION_ROWS = "validation.rows"  # the held-out rows that are scored
VALIDATION_LOGITS = "validation.logits"  # from an n-gram model fitted without those rows
COUNT_WEIGHTS = "validation.count_weights"  # naive Bayes, not yet added to the n-grams' weights
CALIBRATION = "validation.weights"  # of the sets of logits, where no rows are held out
REHEARSAL_POINTS = "rehearsal.points"  # see tasks/supervised/rehearsal.py
REHEARSAL_LABELS = "rehearsal.labels"
REHEARSAL_OFFSETS = "rehearsal.loss_shifts"
NOVELTY = "rehearsal.novelty"  # see `measure_novelty`

_MODEL_RANKS = {INPUT_COUNTS: 2, ROW_FILTER: 1, HEAD_SCALE: 1, ENSEMBLE_WEIGHTS: 1}
_RUN_RANKS = {VALIDATION_ROWS: 1, VALIDATION_LOGITS: 3, CALIBRATION: 1} | dict.fromkeys(
    (COUNT_WEIGHTS, REHEARSAL_POINTS, REHEARSAL_LABELS, REHEARSAL_OFFSETS, NOVELTY), 1
)


def pop_statistics(tensors: dict[str, Any], label_count: int, has_ngrams: bool) -> dict[str, Any]:
    """Remove the statistics from `tensors` and return them. Raise a ValueError if malformed."""
    ranks = _MODEL_RANKS | _RUN_RANKS
    names = [*ngram_model.TENSOR_NAMES, *ranks] if has_ngrams else list(ranks)
    statistics = {name: tensors.pop(name) for name in names if name in tensors}
    if has_ngrams:
        ngram_model.check_tensors(statistics, label_count)
    for name in ranks.keys() & statistics.keys():
        if statistics[name].ndim != ranks[name]:
            raise ValueError(
                f"{name} must have {ranks[name]} dimensions, got {statistics[name].ndim}"
            )
    counts = statistics.get(INPUT_COUNTS, np.zeros((0, 3)))
    if counts.shape[1] != 3 or counts[:, 1].max(initial=0) >= label_count:
        raise ValueError(f"{INPUT_COUNTS} must hold rows of a key, a label and a count")
    if ROW_FILTER in statistics and len(statistics[ROW_FILTER]).bit_count() != 1:
        raise ValueError(f"the length of {ROW_FILTER} must be a power of two")
    scale = statistics.get(HEAD_SCALE, np.ones(1))
    if len(scale) != 1 or not 0.01 <= scale[0] <= 100:
        raise ValueError(f"{HEAD_SCALE} must be one number from 0.01 to 100")
    return statistics


def drop_run_statistics(statistics: dict[str, Any]) -> dict[str, Any]:
    """Return the `statistics` that belong in a model file, sorted by name."""
    return {name: statistics[name] for name in sorted(statistics.keys() - _RUN_RANKS.keys())}
