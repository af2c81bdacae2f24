"""Sets of half-open index intervals in a corpus, and operations on them."""

from typing import Any, NamedTuple

import numpy as np

from charrnn.arrays import Bools, Ints


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return `arange(start, start + length)` for each of `starts` and `lengths`, concatenated."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


class Spans(NamedTuple):
    """Sorted, disjoint intervals. A model reads each one from a zero state."""

    starts: Ints
    lengths: Ints

    @classmethod
    def from_bounds(cls, starts: Any, stops: Any) -> "Spans":
        """Return the intervals [`starts`, `stops`), without the empty ones."""
        starts = np.asarray(starts, np.int64)
        stops = np.asarray(stops, np.int64)
        return cls(starts[stops > starts], (stops - starts)[stops > starts])

    @property
    def stops(self) -> Ints:
        return self.starts + self.lengths

    @property
    def total_length(self) -> int:
        return int(self.lengths.sum())

    def select(self, index: Any) -> "Spans":
        """Return the spans that `index` selects: a slice, a mask or an array of indices."""
        return Spans(self.starts[index], self.lengths[index])

    def select_evenly(self, stride: float) -> "Spans":
        """Return one span in every `stride`, which may be fractional."""
        span_count = len(self.starts)
        return self.select(
            np.arange(0, span_count, stride).astype(np.int64).clip(0, span_count - 1)
        )

    def split_at(self, indices: Any) -> "Spans":
        """Return spans that cover the same characters, split at the corpus `indices`."""
        bounds = np.unique(np.concatenate([self.starts, self.stops, indices]))
        segments = Spans.from_bounds(bounds[:-1], bounds[1:])
        return segments.select(self._contains_indices(segments.starts))

    def subtract_spans(self, others: "Spans") -> "Spans":
        """Return the parts of these spans that are outside `others`."""
        segments = self.split_at(np.append(others.starts, others.stops))
        return segments.select(~others._contains_indices(segments.starts))

    def get_indices(self, start: int, stop: int) -> tuple[Ints, Bools]:
        """Return the corpus indices of characters [`start`, `stop`) of the concatenated spans.

        The second result is a mask of the characters that start a span.
        """
        span_offsets = np.cumsum(self.lengths) - self.lengths
        offsets = np.arange(start, stop)
        span_indices = np.searchsorted(span_offsets, offsets, "right") - 1
        offsets_in_span = offsets - span_offsets[span_indices]
        return self.starts[span_indices] + offsets_in_span, offsets_in_span == 0

    def get_all_indices(self) -> tuple[Ints, Bools]:
        """Return `get_indices` for all characters. Here the spans need not be sorted."""
        indices = concatenate_ranges(self.starts, self.lengths)
        return indices, indices == np.repeat(self.starts, self.lengths)

    def _contains_indices(self, indices: Ints) -> Bools:
        started_counts = np.searchsorted(self.starts, indices, "right")
        stopped_counts = np.searchsorted(self.stops, indices, "right")
        return started_counts > stopped_counts


NO_SPANS = Spans.from_bounds([], [])
