"""A classifier's linear model: softmax regression on character n-grams, weighted by IDF.

A recurrent network learns rare words slowly, and a linear model learns them at once. The two make
different mistakes, so a classifier adds their logits, and those of naive Bayes on the same n-grams.

An n-gram has weights only for the labels that it occurred with, so memory does not grow with
n-grams times labels.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, Ints
from charrnn.backends import get_ngram_class
from charrnn.data.ngrams import (
    MIN_TEXT_COUNT,
    ORDER_MASK,
    NgramWeights,
    PackedTexts,
    SgdSchedule,
    Uints,
    count_ngrams,
    find_runs,
    join_pairs,
)
from charrnn.data.normalization import fold_case
from charrnn.data.spans import concatenate_ranges
from charrnn.nn.parameters import MAX_WEIGHT_MAGNITUDE
from charrnn.tasks.supervised.calibration import FORBIDDEN_LOGIT

MAX_CHARACTERS = 10_000  # a longer text is truncated
TENSOR_NAMES = tuple(f"ngrams.{name}" for name in NgramWeights._fields)
# A row's length bounds the time for each n-gram. Beyond it, the rarest labels get no weight.
MAX_ROW_LENGTH = 96
# A row with this fraction of the labels gets all of them: it is then vectorized, and can
# have negative weights for labels that its n-gram never occurred with.
DENSE_FRACTION = 0.25
MAX_DENSE_LABELS = 256
# An n-gram's scale is multiplied by its length to a power. Long ones outnumber short ones and
# overlap more, but grow reliable with the number of rows, so the power is interpolated by that.
ORDER_POWERS = -0.8, -0.4
ORDER_POWER_ROW_COUNTS = 3_000, 50_000
PSEUDO_COUNT = 0.3  # the additive smoothing of naive Bayes
COUNT_SCALE = 0.1  # multiplies the naive Bayes weights, so that their fitted factor is about 1
BIAS_RATE = 0.01
MARGIN = 10.0
# The learning rate is half the square root of the label count, within these limits: the more
# labels there are, the smaller each incorrect label's fraction of a row's gradient.
MIN_RATE = 2.0
MAX_RATE = 6.0
FINE_TUNING_RATE = 0.5  # used without a margin, so that correctly classified rows change little
MIN_EPOCHS = 3
MAX_EPOCHS = 8
SGD_CHARACTERS = 14_000_000  # the target for all epochs together, within those limits
# A dataset with few rows per label needs more epochs to reach this many updates.
MIN_UPDATES_PER_LABEL = 40
MAX_FEW_ROWS_EPOCHS = 24


class FeatureSet(Enum):
    """Which n-grams of a text are read."""

    FOLDED = "folded"
    CASED = "cased"  # those of the text as it is, and those of its case-folded copy
    VERSION_2 = "version 2"  # those of the text as it is, without spaces or normalization

    def mark_text(self, text: str) -> str:
        """Add boundary marks. The spaces give the first and last word the n-grams of any other."""
        text = text[:MAX_CHARACTERS]
        if self is FeatureSet.VERSION_2:
            return f"\0{text}\0"
        folded = f"\0 {fold_case(text)} \0"
        return folded if self is FeatureSet.FOLDED else f"\0 {text} \0{folded}"


@dataclass(frozen=True)
class NgramModel:
    """A fitted linear model, with the kernels that run it on `device`."""

    matrix: NgramWeights
    features: FeatureSet
    device: str
    # Naive Bayes weights for the same entries, which calibration adds to the matrix's.
    count_weights: Floats | None = None

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Any], features: FeatureSet, device: str
    ) -> "NgramModel":
        return cls(NgramWeights._make(tensors[name] for name in TENSOR_NAMES), features, device)

    def to_tensors(self) -> dict[str, Any]:
        return dict(zip(TENSOR_NAMES, self.matrix, strict=True))

    def compute_logits(self, texts: Sequence[str]) -> Floats:
        """Return the logits (texts, labels)."""
        marked_texts = list(map(self.features.mark_text, texts))
        return self.kernels.compute_logits(PackedTexts.from_texts(marked_texts))

    def compute_count_logits(self, texts: Sequence[str]) -> Floats:
        """Return the logits (texts, labels) of `count_weights`."""
        assert self.count_weights is not None
        matrix = self.matrix._replace(weights=self.count_weights, bias=0 * self.matrix.bias)
        return NgramModel(matrix, self.features, self.device).compute_logits(texts)

    @cached_property
    def kernels(self) -> Any:
        normalizes = self.features is not FeatureSet.VERSION_2
        return get_ngram_class(self.device)(self.matrix, normalizes)


@dataclass(frozen=True)
class NgramTrainer:
    """Fits an `NgramModel` by SGD.

    To fine-tune, each epoch also distills `base` on `replay_count` of `replay_texts`.
    """

    label_count: int
    features: FeatureSet
    device: str
    seed: int = 0
    base: NgramWeights | None = None
    replay_texts: Sequence[str] = ()
    replay_count: int = 0

    def fit(self, texts: Sequence[str], labels: Ints) -> NgramModel:
        """Return a model trained on `texts` and their `labels`."""
        marked_texts = list(map(self.features.mark_text, [*texts, *self.replay_texts]))
        matrix, count_weights = self._make_matrix(marked_texts, labels)
        model = NgramModel(matrix, self.features, self.device, count_weights)
        packed = PackedTexts.from_texts(marked_texts)
        targets = np.append(labels, np.full(len(self.replay_texts), -1))
        teacher = model.matrix
        if self.base:
            bias = np.full_like(teacher.bias, FORBIDDEN_LOGIT)
            bias[: len(self.base.bias)] = self.base.bias
            teacher = teacher._replace(weights=teacher.weights.copy(), bias=bias)
        learning_rate = self._choose_learning_rate()
        margin = MARGIN
        if self.base and self.replay_texts:
            learning_rate = FINE_TUNING_RATE
            margin = 0.0
        for rows, rates in self._iter_epochs(packed, learning_rate):
            schedule = SgdSchedule(rows, rates, margin, BIAS_RATE, teacher)
            model.kernels.run_sgd(packed, targets, schedule)
        return model

    def _iter_epochs(
        self, packed: PackedTexts, learning_rate: float
    ) -> Iterator[tuple[Ints, Floats]]:
        """Yield each epoch's text indices and rates. `packed` ends with the replay texts."""
        total_count = len(packed.offsets) - 1
        text_count = total_count - len(self.replay_texts)
        replay_count = self.replay_count if self.replay_texts else 0
        epoch_count = self._choose_epochs(
            text_count + replay_count, packed.offsets[-1] / total_count
        )
        generator = np.random.default_rng(rng.derive_key(self.seed, "n-gram order"))
        for epoch in range(epoch_count):
            replay_indices = (epoch * replay_count + np.arange(replay_count)) % len(
                self.replay_texts
            )
            rows = generator.permutation(
                np.append(np.arange(text_count), text_count + replay_indices)
            )
            progress = (epoch + np.arange(len(rows)) / len(rows)) / epoch_count
            yield rows, (learning_rate * (1 - progress)).astype(np.float32)

    def _choose_epochs(self, row_count: int, mean_length: float) -> int:
        """Return the epoch count for `row_count` rows of `mean_length` characters."""
        required_epochs = MIN_UPDATES_PER_LABEL * self.label_count / row_count
        max_epochs = np.clip(required_epochs, MAX_EPOCHS, MAX_FEW_ROWS_EPOCHS)
        return int(np.clip(SGD_CHARACTERS / (row_count * mean_length), MIN_EPOCHS, max_epochs))

    def _count_entries(self, texts: list[str], labels: Ints, base_counts: Uints | None) -> Uints:
        """Return the rows of `count_ngrams` for the distinct pairs of `texts` and `labels`."""
        return count_ngrams(texts, labels, base_counts)

    def _select_entries(
        self, counts: Uints, starts: Ints, sizes: Ints, labels: Ints
    ) -> tuple[Ints, Uints]:
        """Return the result of `_choose_entries`. `labels` are those of the counted texts."""
        return _choose_entries(counts, starts, sizes, self.label_count, not self.base)

    def _choose_learning_rate(self) -> float:
        return float(np.clip(self.label_count**0.5 / 2, MIN_RATE, MAX_RATE))

    def _make_matrix(self, marked_texts: list[str], labels: Ints) -> tuple[NgramWeights, Floats]:
        """Return the matrix, with the base's weights or else zeros, and the naive Bayes weights."""
        distinct_rows = dict.fromkeys(zip(marked_texts, labels.tolist(), strict=False))
        base = self.base
        base_counts = None
        if base:  # its entries get the minimum count, so that none is pruned
            base_keys = np.repeat(base.keys, np.diff(base.offsets))
            min_counts = np.full_like(base_keys, MIN_TEXT_COUNT)
            base_counts = np.stack([base_keys, base.labels, min_counts], 1)
        distinct_labels = np.array([label for _, label in distinct_rows])
        counts = self._count_entries(
            [text for text, _ in distinct_rows], distinct_labels, base_counts
        )

        starts, sizes = find_runs(counts[:, 0])
        keys = counts[starts, 0]
        text_count = len(distinct_rows) + self.replay_count
        idf = 1 + np.log((1 + text_count) / (1 + np.add.reduceat(counts[:, 2], starts)))
        power = np.interp(np.log(text_count), np.log(ORDER_POWER_ROW_COUNTS), ORDER_POWERS)
        scales = (idf.clip(1) * (1.0 + (keys & ORDER_MASK)) ** power).astype(np.float32)
        sizes, entry_labels = self._select_entries(counts, starts, sizes, distinct_labels)
        offsets = np.append(0, np.cumsum(sizes)).astype(np.uint32)
        weights = np.zeros(len(entry_labels), np.float32)
        bias = np.zeros(self.label_count, np.float32)
        count_weights = np.zeros_like(weights)
        pairs = join_pairs(np.repeat(keys, sizes), entry_labels)
        if base:
            if self.features is FeatureSet.VERSION_2:
                scales[:] = 1
            _copy_matching(keys, scales, base.keys, base.scales)
            _copy_matching(pairs, weights, join_pairs(base_keys, base.labels), base.weights)
            bias[:] = base.bias.min()
            bias[: len(base.bias)] = base.bias
        else:
            priors = np.bincount(distinct_labels) / len(distinct_rows)
            ratios = COUNT_SCALE * np.log1p(counts[:, 2] / priors[counts[:, 1]] / PSEUDO_COUNT)
            _copy_matching(pairs, count_weights, join_pairs(counts[:, 0], counts[:, 1]), ratios)
        return NgramWeights(keys, scales, offsets, entry_labels, weights, bias), count_weights


def _choose_entries(
    counts: Uints, starts: Ints, sizes: Ints, label_count: int, may_truncate: bool
) -> tuple[Ints, Uints]:
    """Return each row's length and all rows' labels, given the runs of one key in `counts`."""
    if label_count <= MAX_DENSE_LABELS:
        is_dense = sizes >= DENSE_FRACTION * label_count
        lengths = np.where(is_dense, label_count, sizes)
        labels = concatenate_ranges(np.zeros_like(lengths), lengths).astype(np.uint32)
        labels[np.repeat(~is_dense, lengths)] = counts[np.repeat(~is_dense, sizes), 1]
        return lengths, labels
    is_kept = np.ones(len(counts), bool)
    for row in np.flatnonzero((sizes > MAX_ROW_LENGTH) & may_truncate):
        entries = slice(starts[row], starts[row] + sizes[row])
        is_kept[entries] = counts[entries, 2] > np.sort(counts[entries, 2])[-MAX_ROW_LENGTH - 1]
    return np.add.reduceat(is_kept, starts, dtype=np.int64), counts[is_kept, 1]


def _copy_matching(keys: Any, values: Floats, source_keys: Any, source_values: Any) -> None:
    """Copy the value of each of `source_keys` that is in the sorted `keys`."""
    if not len(keys):
        return
    indices = np.searchsorted(keys, source_keys).clip(max=len(keys) - 1)
    is_match = keys[indices] == source_keys
    values[indices[is_match]] = source_values[is_match]


def check_tensors(tensors: Mapping[str, Any], label_count: int) -> None:
    """Raise a ValueError unless the kernels, which check no bounds, can safely read `tensors`."""
    for name in TENSOR_NAMES:
        if name not in tensors or tensors[name].ndim != 1:
            raise ValueError(f"{name} must be present and have 1 dimension")
    keys, scales, offsets, labels, weights, bias = (tensors[name] for name in TENSOR_NAMES)
    if not len(keys):
        raise ValueError("ngrams.keys must not be empty")
    expected_lengths = {
        "ngrams.scales": len(keys),
        "ngrams.offsets": len(keys) + 1,
        "ngrams.weights": len(labels),
        "ngrams.bias": label_count,
    }
    for name, length in expected_lengths.items():
        if len(tensors[name]) != length:
            raise ValueError(f"{name} must have {length} elements, got {len(tensors[name])}")
    if not (keys[1:] > keys[:-1]).all():
        raise ValueError("ngrams.keys must be strictly increasing")
    if not (offsets[1:] >= offsets[:-1]).all() or (offsets[0], offsets[-1]) != (0, len(labels)):
        raise ValueError(f"ngrams.offsets must be sorted, from 0 to {len(labels)}")
    if (max_label := labels.max(initial=0)) >= label_count:
        raise ValueError(f"ngrams.labels must be below {label_count}, got {max_label}")
    max_magnitude = max(np.abs(values).max(initial=0) for values in (scales, weights, bias))
    if max_magnitude > MAX_WEIGHT_MAGNITUDE:
        raise ValueError(
            f"the magnitude of an n-gram weight must be at most {MAX_WEIGHT_MAGNITUDE:g}, "
            f"got {max_magnitude:g}"
        )
