"""Aggregation of per-character losses into statistics for a segment, a file or a whole text."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.arrays import Bools, Floats, Ints

PEAK_WIDTH = 8  # characters in the sliding window of the `peak` statistic
LN2 = math.log(2)
MAX_LOG_PERPLEXITY = 700  # keeps the perplexity finite, as JSON requires

Doubles = NDArray[np.float64]


class ScoreStatistics(NamedTuple):
    """Statistics in bits, with one element per text. The field names are output fields."""

    chars: Ints
    unknown: Ints  # out-of-vocabulary characters
    total: Doubles
    mean: Doubles
    peak: Doubles  # the maximum mean over PEAK_WIDTH consecutive characters
    peak_at: Ints  # the zero-based offset of the first of those characters

    @classmethod
    def make_zeros(cls, text_count: int) -> "ScoreStatistics":
        dtypes = np.int64, np.int64, np.float64, np.float64, np.float64, np.int64
        return cls._make(np.zeros(text_count, dtype) for dtype in dtypes)


def compute_score_statistics(nats: Floats, is_unknown: Bools, lengths: Ints) -> ScoreStatistics:
    """Compute the statistics of concatenated texts with the given `lengths`.

    `nats` and `is_unknown` have one element per character. An empty text's statistics are 0.
    """
    if not lengths.all():
        statistics = ScoreStatistics.make_zeros(len(lengths))
        if lengths.any():
            is_nonempty = lengths > 0
            nonempty_statistics = compute_score_statistics(nats, is_unknown, lengths[is_nonempty])
            for column, values in zip(statistics, nonempty_statistics, strict=True):
                column[is_nonempty] = values
        return statistics
    starts = np.cumsum(lengths) - lengths
    unknown_counts = np.add.reduceat(is_unknown, starts, dtype=np.int64)
    total = np.add.reduceat(nats, starts, dtype=np.float64) / LN2
    mean = total / lengths

    padded = np.append(nats, np.zeros(PEAK_WIDTH, np.float32))
    shifted = (padded[shift : shift + len(nats)] for shift in range(PEAK_WIDTH))
    window_sums = sum(shifted, np.zeros_like(nats))
    for distance_to_end in range(1, PEAK_WIDTH):  # exclude windows that overlap the next text
        window_sums[np.maximum(starts + lengths - distance_to_end, starts)] = -1
    max_sums = np.maximum.reduceat(window_sums, starts)
    max_indices = np.flatnonzero(window_sums == np.repeat(max_sums, lengths))
    peak_at = max_indices[np.searchsorted(max_indices, starts)] - starts
    peak = np.where(lengths < PEAK_WIDTH, mean, max_sums / (PEAK_WIDTH * LN2))
    return ScoreStatistics(lengths, unknown_counts, total, mean, peak, peak_at)


@dataclass
class StatisticsAccumulator:
    """The statistics of one text that arrives in chunks."""

    chars: int = 0
    unknown: int = 0
    total: float = 0.0
    peak: float = 0.0
    peak_at: int = 0
    # The last PEAK_WIDTH - 1 losses, for windows that span two chunks.
    _tail_nats: Floats = field(default_factory=lambda: np.zeros(0, np.float32))

    def add_chunk(self, nats: Floats, is_unknown: Bools) -> None:
        extended = np.append(self._tail_nats, nats)
        statistics = compute_score_statistics(
            extended, np.zeros(len(extended), bool), np.array([len(extended)])
        )
        if self.chars < PEAK_WIDTH or statistics.peak[0] > self.peak:
            self.peak = float(statistics.peak[0])
            self.peak_at = self.chars - len(self._tail_nats) + int(statistics.peak_at[0])
        self.chars += len(nats)
        self.unknown += int(is_unknown.sum())
        self.total += float(nats.sum(dtype=np.float64)) / LN2
        self._tail_nats = extended[1 - PEAK_WIDTH :].copy()

    def get_statistics(self) -> ScoreStatistics:
        """Return the statistics of all chunks so far, as arrays of one element."""
        mean = self.total / max(self.chars, 1)
        values = self.chars, self.unknown, self.total, mean, self.peak, self.peak_at
        return ScoreStatistics(*(np.array([value]) for value in values))


@dataclass(frozen=True)
class Summary:
    """The cross-entropy of a whole text, in several units."""

    chars: int
    unknown: int
    nats_per_char: float
    bits_per_char: float
    bits_per_byte: float
    perplexity: float

    @classmethod
    def from_totals(
        cls, nats: float, char_count: int, unknown_count: int, byte_count: int
    ) -> "Summary":
        mean = nats / char_count
        perplexity = math.exp(min(mean, MAX_LOG_PERPLEXITY))
        return cls(char_count, unknown_count, mean, mean / LN2, nats / LN2 / byte_count, perplexity)

    @classmethod
    def from_summaries(cls, summaries: list["Summary"]) -> "Summary":
        """Return the summary of all the texts that `summaries` describe."""
        nats = [summary.nats_per_char * summary.chars for summary in summaries]
        byte_count = sum(
            text_nats / LN2 / (summary.bits_per_byte or 1)
            for text_nats, summary in zip(nats, summaries, strict=True)
        )
        char_count = sum(summary.chars for summary in summaries)
        unknown_count = sum(summary.unknown for summary in summaries)
        return cls.from_totals(
            sum(nats), char_count, unknown_count, round(byte_count) or char_count
        )
