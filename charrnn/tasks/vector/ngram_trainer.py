"""Fits an n-gram model whose outputs are independent: logistic or linear regressions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.data.ngrams import (
    MIN_TEXT_COUNT,
    PackedTexts,
    SgdSchedule,
    SparseTargets,
    Uints,
    count_ngrams,
)
from charrnn.errors import InputError
from charrnn.tasks.supervised.calibration import FORBIDDEN_LOGIT
from charrnn.tasks.supervised.ngram_model import (
    BIAS_RATE,
    MAX_DENSE_LABELS,
    NgramModel,
    NgramTrainer,
)

LINEAR_RATE = 0.5  # an update at rate 1 would fit its row exactly
# Half of the likelihood-ratio statistic, so a significance level of about 0.005.
MIN_LOG_LIKELIHOOD_RATIO = 4.0


@dataclass(frozen=True)
class VectorNgramTrainer(NgramTrainer):
    """An `NgramTrainer` with a logistic loss for each output or, unless `is_logistic`, squares."""

    is_logistic: bool = True

    def fit_vectors(
        self, texts: Sequence[str], targets: SparseTargets, initial_bias: Floats
    ) -> NgramModel:
        """Return a model of `texts` and `targets`. Outputs that `base` lacks get `initial_bias`."""
        marked_texts = list(map(self.features.mark_text, [*texts, *self.replay_texts]))
        text_indices = np.repeat(np.arange(len(texts)), np.diff(targets.offsets)).tolist()
        matrix, _ = self._make_matrix(
            [marked_texts[index] for index in text_indices], targets.labels
        )
        base_count = len(self.base.bias) if self.base else 0
        matrix.bias[base_count:] = initial_bias[base_count:]
        teacher = matrix._replace(weights=matrix.weights.copy(), bias=matrix.bias.copy())
        teacher.bias[base_count:] = FORBIDDEN_LOGIT  # the replay texts have no new label
        model = NgramModel(matrix, self.features, self.device)
        packed = PackedTexts.from_texts(marked_texts)
        learning_rate = self._choose_learning_rate() if self.is_logistic else LINEAR_RATE
        for rows, rates in self._iter_epochs(packed, learning_rate):
            schedule = SgdSchedule(rows, rates, 0.0, BIAS_RATE, teacher)
            model.kernels.run_vector_sgd(packed, targets, schedule, self.is_logistic)
        return model

    def _count_entries(self, texts: list[str], labels: Ints, base_counts: Uints | None) -> Uints:
        """Drop the new n-grams of a single text, which each of its labels would count once."""
        distinct_texts = list(dict.fromkeys(texts))
        if len(distinct_texts) < MIN_TEXT_COUNT and not self.base:
            raise InputError(
                f"training needs at least {MIN_TEXT_COUNT} distinct texts with a target"
            )
        counts = super()._count_entries(texts, labels, base_counts)
        if len(distinct_texts) == len(texts):
            return counts
        shared_keys = count_ngrams(distinct_texts, np.zeros(len(distinct_texts), np.int64))[:, 0]
        if self.base:
            shared_keys = np.append(shared_keys, self.base.keys)
        return counts[np.isin(counts[:, 0], shared_keys)]

    def _select_entries(
        self, counts: Uints, starts: Ints, sizes: Ints, labels: Ints
    ) -> tuple[Ints, Uints]:
        """With many labels, keep each n-gram's best one and those significantly associated with it.

        The other weights would fit noise. The test compares Poisson likelihoods of their count.
        """
        if self.base or self.label_count <= MAX_DENSE_LABELS:
            return super()._select_entries(counts, starts, sizes, labels)
        observed = counts[:, 2].astype(float)
        label_fractions = np.bincount(labels) / len(labels)
        totals = np.repeat(np.add.reduceat(observed, starts), sizes)
        expected = totals * label_fractions[counts[:, 1]]
        excess = observed - expected
        log_ratios = np.sign(excess) * (observed * np.log(observed / expected) - excess)
        log_ratios -= 1e-9 * counts[:, 1]  # breaks ties for the best label
        row_maxima = np.repeat(np.maximum.reduceat(log_ratios, starts), sizes)
        is_kept = log_ratios >= np.minimum(row_maxima, MIN_LOG_LIKELIHOOD_RATIO)
        return np.add.reduceat(is_kept, starts, dtype=np.int64), counts[is_kept, 1]
