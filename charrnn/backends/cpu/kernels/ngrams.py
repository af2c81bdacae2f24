"""A linear model of hashed n-grams: fused inference from code points to logits, and SGD."""

from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.cpu.codegen.flow import emit_vector_loop
from charrnn.backends.cpu.codegen.jit import kernel
from charrnn.backends.cpu.codegen.registry import register_emitter, register_helper
from charrnn.backends.cpu.codegen.vectors import Array, Value
from charrnn.backends.cpu.kernels.rows import add_scaled_row, copy_row
from charrnn.backends.cpu.kernels.softmax import exponentiate_row, find_row_max, scale_row
from charrnn.cells.cell import sigmoid
from charrnn.data.ngrams import (
    MAX_ORDER,
    MODULUS,
    MULTIPLIER,
    NgramWeights,
    PackedTexts,
    SgdSchedule,
    SparseTargets,
    Uints,
)


class _FeatureLookup(NamedTuple):
    """A hash table from n-gram keys to the F rows of `NgramWeights`, and scratch arrays."""

    table: Uints  # (2**k, 2), open addressing: a key, and 1 + its row; 0 marks an empty slot
    is_present: Uints  # (F,): all zero between texts
    features: Uints  # the current text's distinct rows


class LinearNgrams:
    """See `backends/numpy/ngrams.py`, the reference implementation."""

    def __init__(self, matrix: NgramWeights, normalizes: bool) -> None:
        self._matrix = matrix
        self._normalizes = int(normalizes)
        self._table = np.zeros((4 << len(matrix.keys).bit_length() >> 1, 2), np.uint32)
        _insert_keys(self._table, matrix.keys)

    def compute_logits(self, texts: PackedTexts) -> Floats:
        logits = np.empty((len(texts.offsets) - 1, len(self._matrix.bias)), np.float32)
        _compute_logits(logits, texts, self._matrix, self._make_lookup(), self._normalizes)
        return logits

    def run_sgd(self, texts: PackedTexts, targets: Ints, schedule: SgdSchedule) -> None:
        scratch = np.empty((2, len(self._matrix.bias)), np.float32)
        lookup = self._make_lookup()
        _run_sgd(self._matrix, texts, targets, schedule, lookup, scratch, self._normalizes)

    def run_vector_sgd(
        self, texts: PackedTexts, targets: SparseTargets, schedule: SgdSchedule, is_logistic: bool
    ) -> None:
        scratch = np.empty((2, len(self._matrix.bias)), np.float32)
        lookup = self._make_lookup()
        flags = self._normalizes, int(is_logistic)
        _run_vector_sgd(self._matrix, texts, targets, schedule, lookup, scratch, *flags)

    def _make_lookup(self) -> _FeatureLookup:
        """Allocate scratch arrays for one call, so that threads can share this object."""
        size = len(self._matrix.keys) + 1
        return _FeatureLookup(self._table, np.zeros(size, np.uint32), np.empty(size, np.uint32))


@kernel
def _insert_keys(table: Uints, keys: Uints) -> None:
    """Insert `keys` (F,) into the zeroed `table` (2**k, 2) by linear probing."""
    mask = len(table) - 1
    for row in range(len(keys)):
        slot = np.int64(keys[row] >> 3) & mask
        while table[slot, 1]:
            slot = (slot + 1) & mask
        table[slot, 0] = keys[row]
        table[slot, 1] = row + 1


@register_emitter("float32")
def _compute_sqrt(value: Value) -> Value:
    return value.sqrt()


@register_helper
def _find_features(texts: PackedTexts, index: int, lookup: _FeatureLookup) -> int:
    """Fill `lookup.features` with the rows of text `index`, and return their count."""
    table, is_present, features = lookup
    mask = len(table) - 1
    stop = texts.offsets[index + 1]
    count = 0
    for start in range(texts.offsets[index], stop):
        ngram_hash = np.uint64(0)
        for order in range(min(MAX_ORDER, stop - start)):
            ngram_hash *= np.uint64(MULTIPLIER)
            ngram_hash += np.uint64(texts.points[start + order] + 1)
            ngram_hash %= np.uint64(MODULUS)
            slot = np.int64(ngram_hash * np.uint64(MULTIPLIER) % np.uint64(MODULUS)) >> 2
            key = slot << 3 | order
            slot &= mask
            while table[slot, 1] and table[slot, 0] != key:
                slot = (slot + 1) & mask
            row = np.int64(table[slot, 1]) - 1
            if row >= 0 and not is_present[row]:
                is_present[row] = 1
                features[count] = row
                count += 1
    for n in range(count):
        is_present[features[n]] = 0
    return count


@register_helper
def _sum_squares(matrix: NgramWeights, features: Uints) -> float:
    """Return the squared L2 norm of the feature vector, plus an epsilon."""
    total = 1e-12
    for n in range(len(features)):
        total += matrix.scales[features[n]] * matrix.scales[features[n]]
    return total


@register_helper
def _sum_rows(logits: Floats, matrix: NgramWeights, features: Uints, normalizer: float) -> None:
    """Set `logits` (labels,) to the bias plus `normalizer` times the scaled rows `features`."""
    copy_row(logits, matrix.bias)
    for n in range(len(features)):
        row = np.int64(features[n])
        start, stop = np.int64(matrix.offsets[row]), np.int64(matrix.offsets[row + 1])
        value = np.float32(normalizer * matrix.scales[row])
        if stop - start == len(logits):
            add_scaled_row(logits, matrix.weights[start:stop], value)
        else:
            for entry in range(start, stop):
                logits[matrix.labels[entry]] += value * matrix.weights[np.uint64(entry)]


@register_helper
def _apply_softmax(row: Floats) -> None:
    total = exponentiate_row(row, find_row_max(row), np.float32(1))
    scale_row(row, np.float32(1) / total, np.float32(0))


@kernel
def _compute_logits(
    logits: Floats,
    texts: PackedTexts,
    matrix: NgramWeights,
    lookup: _FeatureLookup,
    normalizes: int,
) -> None:
    """Fill `logits` (texts, labels). If `normalizes`, feature vectors are scaled to unit norm."""
    for index in range(len(logits)):
        features = lookup.features[: _find_features(texts, index, lookup)]
        normalizer = (
            1 / _compute_sqrt(np.float32(_sum_squares(matrix, features))) if normalizes else 1.0
        )
        _sum_rows(logits[index], matrix, features, normalizer)


@kernel
def _run_sgd(
    matrix: NgramWeights,
    texts: PackedTexts,
    targets: Ints,
    schedule: SgdSchedule,
    lookup: _FeatureLookup,
    scratch: Floats,
    normalizes: int,
) -> None:
    """Apply the updates of `schedule` to `matrix`, in place. `scratch` is (2, labels).

    `targets` (texts,) holds label indices. A negative one selects the teacher's distribution.
    """
    gradient = scratch[0]
    teacher_probabilities = scratch[1]
    for step in range(len(schedule.rows)):
        index = schedule.rows[step]
        features = lookup.features[: _find_features(texts, index, lookup)]
        squared_norm = _sum_squares(matrix, features)
        normalizer = 1 / _compute_sqrt(np.float32(squared_norm)) if normalizes else 1.0
        _sum_rows(gradient, matrix, features, normalizer)
        if targets[index] < 0:
            _sum_rows(teacher_probabilities, schedule.teacher, features, normalizer)
            _apply_softmax(teacher_probabilities)
            _apply_softmax(gradient)
            add_scaled_row(gradient, teacher_probabilities, np.float32(-1))
        else:
            gradient[targets[index]] -= schedule.margin
            _apply_softmax(gradient)
            gradient[targets[index]] -= 1
        rate = schedule.rates[step]
        add_scaled_row(matrix.bias, gradient, np.float32(-rate * schedule.bias_rate))
        _update_rows(matrix, features, gradient, rate, normalizer * squared_norm)


@register_helper
def _update_rows(
    matrix: NgramWeights, features: Uints, gradient: Floats, rate: float, divisor: float
) -> None:
    """Subtract `rate / divisor` times `gradient` (labels,) from the scaled rows `features`."""
    for n in range(len(features)):
        row = np.int64(features[n])
        start, stop = np.int64(matrix.offsets[row]), np.int64(matrix.offsets[row + 1])
        factor = np.float32(-rate * matrix.scales[row] / divisor)
        if stop - start == len(gradient):
            add_scaled_row(matrix.weights[start:stop], gradient, factor)
        else:
            for entry in range(start, stop):
                matrix.weights[np.uint64(entry)] += factor * gradient[matrix.labels[entry]]


@register_emitter()
def _apply_sigmoid(row: Array) -> None:
    for j, mask in emit_vector_loop(row.shape[0]):
        row.store(sigmoid(row.load(j, mask=mask)), j, mask=mask)


@kernel
def _run_vector_sgd(
    matrix: NgramWeights,
    texts: PackedTexts,
    targets: SparseTargets,
    schedule: SgdSchedule,
    lookup: _FeatureLookup,
    scratch: Floats,
    normalizes: int,
    is_logistic: int,
) -> None:
    """Apply the updates of `schedule` for independent outputs. `scratch` is (2, labels)."""
    gradient = scratch[0]
    teacher_outputs = scratch[1]
    for step in range(len(schedule.rows)):
        index = schedule.rows[step]
        features = lookup.features[: _find_features(texts, index, lookup)]
        squared_norm = _sum_squares(matrix, features)
        normalizer = 1 / _compute_sqrt(np.float32(squared_norm)) if normalizes else 1.0
        _sum_rows(gradient, matrix, features, normalizer)
        if is_logistic:
            _apply_sigmoid(gradient)
        if index < len(targets.offsets) - 1:
            for element in range(targets.offsets[index], targets.offsets[index + 1]):
                gradient[targets.labels[element]] -= targets.values[element]
        else:
            _sum_rows(teacher_outputs, schedule.teacher, features, normalizer)
            if is_logistic:
                _apply_sigmoid(teacher_outputs)
            add_scaled_row(gradient, teacher_outputs, np.float32(-1))
        rate = schedule.rates[step]
        add_scaled_row(matrix.bias, gradient, np.float32(-rate * schedule.bias_rate))
        _update_rows(matrix, features, gradient, rate, normalizer * squared_norm)
