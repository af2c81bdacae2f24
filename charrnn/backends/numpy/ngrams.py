"""A linear model of hashed n-grams, in NumPy."""

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.data.ngrams import NgramWeights, PackedTexts, SgdSchedule, SparseTargets, extract_keys
from charrnn.data.spans import concatenate_ranges


class LinearNgrams:
    """logits = bias + x W, where x holds the scale of each of a text's distinct known n-grams.

    If `normalizes` is True, x is first scaled to unit length.
    """

    def __init__(self, matrix: NgramWeights, normalizes: bool) -> None:
        self._matrix = matrix
        self._normalizes = normalizes

    def compute_logits(self, texts: PackedTexts) -> Floats:
        """Return the logits of `texts`, (text count, label count)."""
        indices = range(len(texts.offsets) - 1)
        logits = [
            _sum_entries(self._matrix, *self._find_entries(texts, index)[:2]) for index in indices
        ]
        return np.array(logits, np.float32).reshape(len(indices), len(self._matrix.bias))

    def run_sgd(self, texts: PackedTexts, targets: Ints, schedule: SgdSchedule) -> None:
        """Minimize the softmax-margin loss, changing the weights and the bias in place."""
        matrix = self._matrix
        for index, rate in zip(schedule.rows, schedule.rates, strict=True):
            entries, values, squared_norm = self._find_entries(texts, index)
            logits = _sum_entries(matrix, entries, values)
            target = targets[index]
            if target < 0:
                expected = _compute_softmax(_sum_entries(schedule.teacher, entries, values))
            else:
                expected = (np.arange(len(logits)) == target).astype(np.float32)
                logits[target] -= schedule.margin
            gradient = _compute_softmax(logits) - expected
            matrix.bias[:] -= rate * schedule.bias_rate * gradient
            matrix.weights[entries] -= (
                rate / squared_norm * values * gradient[matrix.labels[entries]]
            )

    def run_vector_sgd(
        self, texts: PackedTexts, targets: SparseTargets, schedule: SgdSchedule, is_logistic: bool
    ) -> None:
        """Minimize each output's logistic loss or, unless `is_logistic`, its squared error.

        A text beyond those of `targets` has the teacher's outputs as its target.
        """
        matrix = self._matrix
        activate = (lambda x: 0.5 + 0.5 * np.tanh(0.5 * x)) if is_logistic else np.asarray
        for index, rate in zip(schedule.rows, schedule.rates, strict=True):
            entries, values, squared_norm = self._find_entries(texts, index)
            gradient = activate(_sum_entries(matrix, entries, values))
            if index < len(targets.offsets) - 1:
                elements = slice(*targets.offsets[index : index + 2])
                gradient[targets.labels[elements]] -= targets.values[elements]
            else:
                gradient -= activate(_sum_entries(schedule.teacher, entries, values))
            matrix.bias[:] -= rate * schedule.bias_rate * gradient
            matrix.weights[entries] -= (
                rate / squared_norm * values * gradient[matrix.labels[entries]]
            )

    def _find_entries(self, texts: PackedTexts, index: int) -> tuple[Ints, Floats, float]:
        """Return the entries that text `index` reads, x at each of them, and x's squared norm."""
        matrix = self._matrix
        code_points = texts.points[texts.offsets[index] : texts.offsets[index + 1]]
        keys, _ = extract_keys(PackedTexts(code_points, np.array([0, len(code_points)])))
        rows = np.searchsorted(matrix.keys, keys)
        rows = rows[np.searchsorted(matrix.keys, keys, "right") > rows]
        values = matrix.scales[rows]
        squared_norm = float(values @ values) + 1e-12
        if self._normalizes:
            values = values / np.float32(squared_norm**0.5)
            squared_norm = 1.0
        starts = matrix.offsets[rows].astype(np.int64)
        sizes = matrix.offsets[rows + 1] - starts
        return concatenate_ranges(starts, sizes), np.repeat(values, sizes), squared_norm


def _sum_entries(matrix: NgramWeights, entries: Ints, values: Floats) -> Floats:
    sums = np.bincount(matrix.labels[entries], matrix.weights[entries] * values, len(matrix.bias))
    return matrix.bias + sums.astype(np.float32)


def _compute_softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max())
    return (weights / weights.sum()).astype(np.float32)
