"""Validation splits and cross-validation folds for plain text.

Throughout, `files` has one span for each input file, and `fraction` is the `val_frac` option, or
None for the default size.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from charrnn import rng
from charrnn.arrays import Ints
from charrnn.data.corpus import Corpus
from charrnn.data.spans import Spans
from charrnn.data.vocabulary import to_code_points

DEFAULT_FRACTION = 0.05
MAX_DEFAULT_CHARACTERS = 200_000
# Beyond this many characters in stratified spans, the lost training text costs more than the
# better estimate of the loss is worth.
SUFFICIENT_STRATIFIED_CHARACTERS = 20_000
# A validation span starts without context, so it must not be short. But a representative sample
# needs many spans.
TARGET_SPAN_COUNT = 40
MAX_SPAN_COUNT = 2000
MIN_SPAN_LENGTH = 125
MAX_SPAN_LENGTH = 1000

_MAX_TRACKED_RECORDS = 1 << 18
_MAX_RECORD_GROUPS = 1 << 18


def _compute_validation_size(available_size: float, fraction: float | None) -> int:
    """Return how many of `available_size` characters to use for validation."""
    if fraction is None:
        return round(min(DEFAULT_FRACTION * available_size, MAX_DEFAULT_CHARACTERS))
    return round(fraction * available_size)


def sample_stratified_spans(
    corpus: Corpus, files: Spans, fraction: float | None, seed: int
) -> Spans:
    """Divide continuous text into equal strata, and select a random run of lines in each."""
    total_size = files.total_length
    validation_size = _compute_validation_size(total_size, fraction)
    if fraction is None:
        max_size = max(SUFFICIENT_STRATIFIED_CHARACTERS, total_size // 50)
        validation_size = min(validation_size, max_size)
    training_size = total_size - validation_size
    span_length = min(max(validation_size / TARGET_SPAN_COUNT, MIN_SPAN_LENGTH), MAX_SPAN_LENGTH)
    span_count = min(math.ceil(validation_size / span_length), MAX_SPAN_COUNT)
    uniforms = np.random.default_rng(rng.derive_key(seed, "held-out stretches")).random(span_count)
    starts = [0]
    stops = [0]
    selected_size = 0
    for stratum, uniform in enumerate(uniforms):
        index = int((stratum * total_size + uniform * training_size) / span_count)
        start = max(_find_boundary(corpus, index, training_size // span_count // 2), stops[-1])
        # Rounding to line boundaries changes a span's length, and later spans compensate.
        target_length = validation_size * (stratum + 1) // span_count - selected_size
        if target_length > 0:
            target_stop = min(start + target_length, total_size)
            stop = _find_boundary(corpus, target_stop, (validation_size - selected_size) // 2)
            if stop <= start:  # the span is within one long line
                stop = _find_boundary(corpus, target_stop, target_length // 2)
            starts.append(start)
            stops.append(max(start, stop))
            selected_size += stops[-1] - start
    return Spans.from_bounds(starts, stops).split_at(files.starts)


def _find_boundary(corpus: Corpus, index: int, max_distance: int) -> int:
    """Return the nearest line start within `max_distance` of `index`, else word start, else it.

    A split elsewhere would train the model to begin a text in the middle of a word.
    """
    max_distance = min(max_distance, MAX_SPAN_LENGTH)
    start = max(0, index - max_distance)
    stop = min(index + max_distance, len(corpus))
    for delimiter in "\n ":
        for matches in corpus.find_character(delimiter, start, stop):
            if len(matches):
                return int(matches[np.abs(matches + 1 - index).argmin()]) + 1
    return index


def select_file_ends(files: Spans, fraction: float | None) -> Spans:
    """Select the same fraction of the characters at the end of each file."""
    lengths = _apportion_total(
        _compute_validation_size(files.total_length, fraction), files.lengths
    )
    return Spans.from_bounds(files.stops - lengths, files.stops)


def select_last_records(
    corpus: Corpus, files: Spans, end_mark: str, fraction: float | None
) -> Spans:
    """Select the same fraction of the records at the end of each file, including duplicates."""

    def find_end_marks(start: int, stop: int) -> Iterator[Ints]:
        return corpus.find_character(end_mark, start, stop)

    file_bounds = list(zip(files.starts.tolist(), files.stops.tolist(), strict=True))
    record_counts = np.array([sum(map(len, find_end_marks(*bounds))) for bounds in file_bounds])
    validation_size = _compute_validation_size(files.total_length, fraction)
    validation_count = round(record_counts.sum() * validation_size / files.total_length)
    training_counts = record_counts - _apportion_total(validation_count, record_counts)
    starts = files.starts.copy()
    for file_index, remaining_count in enumerate(training_counts):
        for end_indices in find_end_marks(*file_bounds[file_index]):
            if 0 < remaining_count <= len(end_indices):
                starts[file_index] = end_indices[remaining_count - 1] + 1
            remaining_count -= len(end_indices)
    return Spans.from_bounds(starts, files.stops)


def _apportion_total(total: int, sizes: Ints) -> Ints:
    """Divide `total` into integers in proportion to `sizes`.

    The cumulative sum is rounded, not each term, so that many small sizes do not all round to 0.
    """
    cumulative_sizes = np.append(0, np.cumsum(sizes))
    return np.diff(np.round(cumulative_sizes * (total / sizes.sum()))).astype(np.int64)


def split_folds(
    corpus: Corpus, training_spans: Spans, has_records: bool, fold_count: int, seed: int
) -> list[Spans]:
    """Divide the `training_spans` of a small text into `fold_count` cross-validation folds.

    Only records that occur once are used. Return an empty list if those are under half of the
    text, or if there are fewer spans than folds.
    """
    if has_records:
        texts = list(map(corpus.get_text, training_spans.starts, training_spans.stops))
        occurrences = Counter(texts)
        spans = training_spans.select(np.array([occurrences[text] == 1 for text in texts]))
        if spans.total_length < training_spans.total_length / 2:
            return []
        order = np.random.default_rng(rng.derive_key(seed, "folds")).permutation(len(spans.starts))
    else:
        target_length = training_spans.total_length // (5 * fold_count)
        span_length = int(np.clip(target_length, MIN_SPAN_LENGTH // 2, MAX_SPAN_LENGTH))
        indices = range(span_length, int(training_spans.stops[-1]), span_length)
        boundaries = [_find_boundary(corpus, index, span_length // 2) for index in indices]
        spans = training_spans.split_at(boundaries)
        order = np.arange(len(spans.starts))
    if len(order) < fold_count:
        return []
    return [spans.select(order % fold_count == fold) for fold in range(fold_count)]


class RecordSplitter:
    """Selects validation records among those that occur once, in one pass over a stream.

    Each record gets a seeded hash. For the default `fraction`, only the lowest hashes are kept,
    which bounds memory (bottom-k sampling). Duplicates have the same hash, so a kept record's
    duplicates are always detected, and the kept records are a uniform random sample.
    """

    _ENTRY_DTYPE = np.dtype([("hash", "u8"), ("start", "i8"), ("length", "i8"), ("repeated", "?")])

    def __init__(self, end_mark: str, seed: int, fraction: float | None) -> None:
        self.record_count = 0
        self.max_record_length = 0
        self._end_mark = end_mark
        self._fraction = fraction
        self._key = np.uint64(rng.derive_key(seed, "held-out records"))
        self._entry_blocks = [np.zeros(0, self._ENTRY_DTYPE)]  # the first is already merged
        self._unmerged_count = 0
        self._max_hash = np.uint64(2**64 - 1)
        self._stream_length = 0
        self._record_start = 0  # of the incomplete record at the end of the stream
        self._partial_crc = 0  # of that record so far

    def observe_chunks(self, chunks: Iterable[str]) -> Iterator[str]:
        """Yield `chunks` unchanged, and track the records in them."""
        for chunk in chunks:
            self._add_chunk(chunk)
            yield chunk

    def select_validation_spans(self) -> Spans:
        """Return unique records in hash order up to the validation size, sorted by position."""
        entries = self._merge_entries()
        unique = entries[~entries["repeated"]]
        estimated_unique_size = unique["length"].sum() * (2**64 / float(self._max_hash))
        validation_size = _compute_validation_size(estimated_unique_size, self._fraction)
        candidates = unique[unique["length"] <= validation_size]
        is_selected = np.cumsum(candidates["length"]) <= validation_size
        selected = np.sort(candidates[is_selected], order="start")
        return Spans(selected["start"], selected["length"])

    def _add_chunk(self, chunk: str) -> None:
        continuation, *records = chunk.encode().split(self._end_mark.encode())
        crcs = [zlib.crc32(continuation, self._partial_crc), *map(zlib.crc32, records)]
        self._partial_crc = crcs.pop()
        stops = (
            self._stream_length + 1 + np.flatnonzero(to_code_points(chunk) == ord(self._end_mark))
        )
        self._stream_length += len(chunk)
        if not crcs:
            return
        entries = np.zeros(len(crcs), self._ENTRY_DTYPE)
        entries["hash"] = rng.draw_bits(self._key, np.array(crcs, np.uint64))
        entries["length"] = np.diff(stops, prepend=self._record_start)
        entries["start"] = stops - entries["length"]
        self._record_start = int(stops[-1])
        self.record_count += len(entries)
        self.max_record_length = max(self.max_record_length, int(entries["length"].max()) - 1)
        if self._fraction != 0:
            self._entry_blocks.append(entries[entries["hash"] <= self._max_hash])
            self._unmerged_count += len(self._entry_blocks[-1])
            if self._unmerged_count > max(_MAX_TRACKED_RECORDS, len(self._entry_blocks[0])):
                self._merge_entries()

    def _merge_entries(self) -> np.ndarray:
        """Merge the blocks into one entry for each distinct record, sorted by hash."""
        entries = np.concatenate(self._entry_blocks)
        entries = entries[np.argsort(entries["hash"], kind="stable")]
        equals_next = entries["hash"][1:] == entries["hash"][:-1]
        entries["repeated"][:-1] |= equals_next
        entries = np.delete(entries, np.flatnonzero(equals_next) + 1)
        # An explicit fraction may need more records than the limit.
        if self._fraction is None and len(entries) > _MAX_TRACKED_RECORDS:
            entries = entries[:_MAX_TRACKED_RECORDS]
            self._max_hash = entries["hash"][-1]
        self._entry_blocks = [entries]
        self._unmerged_count = 0
        return entries


def group_records(corpus: Corpus, end_mark: str, stop: int, record_count: int) -> Spans:
    """Return a span for each of the `record_count` records before the corpus index `stop`.

    Above _MAX_RECORD_GROUPS records, adjacent ones are merged into one span to bound memory.
    """
    group_length = stop // _MAX_RECORD_GROUPS if record_count > _MAX_RECORD_GROUPS else 1
    group_stops = [
        end_indices[np.diff(end_indices // group_length, prepend=-1) > 0] + 1
        for end_indices in corpus.find_character(end_mark, 0, stop)
    ]
    bounds = np.concatenate([[0], *group_stops, [stop]])
    return Spans.from_bounds(bounds[:-1], bounds[1:])
