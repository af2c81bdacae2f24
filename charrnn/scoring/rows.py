"""Output rows, each a segment's location and statistics, and their selection by score."""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from charrnn.arrays import Ints
from charrnn.config.schema import ScoringConfig
from charrnn.data.records import RecordParser
from charrnn.data.sources import InMemoryText
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata
from charrnn.scoring.aggregation import LN2, ScoreStatistics
from charrnn.scoring.scores import Scores
from charrnn.scoring.segmentation import Segments


class Row(NamedTuple):
    """The location and statistics, in bits, of one character, word, line, record or file."""

    file: str | None  # None for a text in memory
    line: int
    offset: int
    text: str | None  # None for a file or an end-of-record symbol
    chars: int
    unknown: int
    total: float
    mean: float
    peak: float
    peak_at: int
    bits: list[float]  # the loss of each scored character; empty for a file


class ScoredSegments(NamedTuple):
    """Consecutive segments with their scores."""

    segments: Segments
    statistics: ScoreStatistics  # per segment
    scores: Scores  # per character


class RowSelector:
    """Selects segments by the score thresholds in `scoring`, and converts them to output rows."""

    def __init__(self, scoring: ScoringConfig, metadata: ModelMetadata) -> None:
        self._scoring = scoring
        self._records = RecordParser(metadata.text_format)
        if scoring.per == "record" and not self._records.has_records:
            raise SettingError(
                f"{format_option('per', 'record')} requires a model trained on records, but this "
                "one was trained on running text"
            )
        above = _get_quantile_threshold(scoring, metadata) if scoring.rarest else scoring.above
        self._lower_bound = -math.inf if above is None else above
        self._upper_bound = math.inf if scoring.below is None else scoring.below

    def select_segments(self, scored: ScoredSegments) -> Ints:
        """Return the indices of the segments of `scored` that pass the thresholds."""
        return self.select_rows(scored.statistics)

    def select_rows(self, statistics: ScoreStatistics) -> Ints:
        """Return the indices at which the chosen statistic is strictly between the thresholds."""
        values = getattr(statistics, self._scoring.by)
        return np.flatnonzero((values > self._lower_bound) & (values < self._upper_bound))

    def build_columns(
        self, scored: ScoredSegments, indices: Ints, decimals: int | None = None
    ) -> dict[str, list[Any]]:
        """Return a list per field of `Row`, except `bits`, for the segments at `indices`.

        The statistics are rounded to `decimals`, unless it is None.
        """
        segments = scored.segments
        per = self._scoring.per
        texts = [segments.texts[index] for index in indices.tolist()]
        columns: dict[str, list[Any]] = {
            "file": [None if isinstance(segments.source, InMemoryText) else segments.source]
            * len(indices),
            "line": segments.line_numbers[indices].tolist(),
            "offset": segments.offsets[indices].tolist(),
            "text": [
                None if per == "file" or text == self._records.end_mark else text for text in texts
            ],
        }
        for name, column in scored.statistics._asdict().items():
            values = column[indices]
            columns[name] = (values if decimals is None else values.round(decimals)).tolist()
        if (ignorer := self._records.ignore_filter) and per == "line":
            # Convert `peak_at` to an offset in the original line, ignored characters included.
            scored_offsets = (
                np.append(np.flatnonzero(ignorer.compute_keep_mask(text)), len(text))
                for text in texts
            )
            columns["peak_at"] = [
                int(offsets.take(peak_at, mode="clip"))
                for offsets, peak_at in zip(scored_offsets, columns["peak_at"], strict=True)
            ]
        return columns

    def build_rows(self, scored: ScoredSegments) -> Iterator[Row]:
        """Return a `Row` for each segment of `scored` that passes the thresholds."""
        indices = self.select_segments(scored)
        lengths = scored.segments.lengths
        bits = (scored.scores.nats.astype(float) / LN2).tolist()
        stops = np.cumsum(lengths)[indices]
        spans = map(slice, (stops - lengths[indices]).tolist(), stops.tolist())
        return map(Row, *self.build_columns(scored, indices).values(), map(bits.__getitem__, spans))


def _get_quantile_threshold(scoring: ScoringConfig, metadata: ModelMetadata) -> float:
    """Return the stored score that a fraction `scoring.rarest` of the validation lines exceed."""
    option = format_option("rarest")
    records_are_lines = scoring.per in ("record", "row") and metadata.text_format.records == "line"
    if scoring.per != "line" and not records_are_lines:
        raise SettingError(
            f"{option} compares the scores of lines, so it requires {format_option('per', 'line')}"
        )
    if not (quantiles := metadata.quantiles):
        raise SettingError(
            f"{option} requires the score quantiles of validation lines, and this model has none: "
            "it has labels, had no complete validation line, did not finish training or is from "
            f"an earlier release. Use {format_option('above')} instead"
        )
    rank = (scoring.rarest or 0) * quantiles.line_count + 1e-9
    if rank < 1:
        logging.getLogger(__name__).warning(
            f"the validation set had only {quantiles.line_count:,} lines, so {option} selects "
            f"scores above their maximum, which is about one line in {quantiles.line_count + 1:,}"
        )
    return getattr(quantiles, scoring.by)[bisect_right(quantiles.ranks, rank) - 1]
