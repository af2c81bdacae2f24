"""Segmentation of a source into characters, words, lines or records, with their locations."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, compress, pairwise
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Bools, Ints
from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data.reader import MAX_LINE_LENGTH, TextReader
from charrnn.data.records import RecordParser, align_chunks_to_lines
from charrnn.data.sources import Source, get_source_name
from charrnn.data.vocabulary import to_code_points
from charrnn.errors import InputError, format_option

_CARRIAGE_RETURN_WARNING = (
    "a line contains a lone carriage return, which is not treated as a line ending; "
    "convert such line endings with tr '\\r' '\\n'"
)
# A character's location is packed into one integer: line_number * _LINE_STRIDE + offset.
_LINE_STRIDE = 1 << 40

# One segment's line number, offset, text, length and state reset, as in `Segments`.
_SegmentFields = tuple[int, int, str, int, bool]


class Segments(NamedTuple):
    """Consecutive segments of `source`. Each array and list has one element per segment."""

    source: Source
    line_numbers: Ints  # one-based, of the segment's first character
    offsets: Ints  # zero-based, within that line
    texts: list[str]  # as in the source
    model_input: str  # the characters to score, concatenated over all segments
    lengths: Ints  # of each segment's part of `model_input`
    resets_state: Bools  # whether the recurrent state is reset before the segment

    def compute_size(self) -> int:
        """Return the size that counts toward a block: the characters, plus one per segment."""
        return len(self.model_input) + len(self.texts)


class Segmenter:
    """Reads sources in a model's `text_format`, and splits them into `Segments`."""

    def __init__(self, text_format: TextFormat, input_config: InputConfig) -> None:
        self._reader = TextReader(text_format, input_config)
        self._records = RecordParser(text_format)
        self._line_terminator = self._records.end_mark if text_format.records == "line" else "\n"
        self._word_pattern = re.compile(r"\S+", re.ASCII if text_format.bytes else re.NOFLAG)
        self._has_warned = False

    def split_lines(self, source: Source) -> Iterator[Segments]:
        """Yield every line of `source`. A line that is entirely ignored has length 0."""
        ignorer = self._records.ignore_filter
        for first_line_number, raw_lines, lines in self._read_lines(source):
            is_scored = np.ones(len(raw_lines), bool)
            if ignorer:
                filtered_lines = list(map(ignorer.filter_line, lines))
                lines = [line or "" for line in filtered_lines]
                is_scored = np.array([line is not None for line in filtered_lines])
            if self._records.has_records:
                lines = self._records.trim_records(lines)
            line_numbers = np.arange(first_line_number, first_line_number + len(raw_lines))
            yield Segments(
                source=source,
                line_numbers=line_numbers,
                offsets=np.zeros_like(line_numbers),
                texts=raw_lines,
                model_input=self._line_terminator.join([*compress(lines, is_scored.tolist()), ""]),
                lengths=np.fromiter(map(len, lines), np.int64) + is_scored,
                resets_state=is_scored,
            )

    def split_words(self, source: Source) -> Iterator[Segments]:
        """Yield the words of `source`, resetting the state at the first word of each line.

        A word's score includes the whitespace after it, because that predicts the word's end. So
        the scores of a line's words sum to the score of the line.
        """
        ignorer = self._records.ignore_filter
        for first_line_number, raw_lines, lines in self._read_lines(source):
            rows: list[_SegmentFields] = []
            model_inputs = []
            line_pairs = zip(raw_lines, lines, strict=True)
            for line_number, (raw_line, line) in enumerate(line_pairs, first_line_number):
                raw_words = list(self._word_pattern.finditer(raw_line))
                words = raw_words if line == raw_line else list(self._word_pattern.finditer(line))
                starts = [word.start() for word in words]
                if ignorer and raw_words:
                    # Maps an offset in `line` to the offset after removing ignored characters.
                    offset_map = np.append(
                        0, np.cumsum(ignorer.compute_keep_mask(line).astype(int))
                    ).tolist()
                    is_scored = [
                        offset_map[word.start()] < offset_map[word.end()] for word in words
                    ]
                    raw_words = list(compress(raw_words, is_scored))
                    starts = [offset_map[start] for start in compress(starts, is_scored)]
                    line = ignorer.filter_line(line) or ""
                if raw_words:
                    if self._records.has_records:
                        line = self._records.trim_record(line)
                    model_input = line + self._line_terminator
                    model_inputs.append(model_input)
                    spans = pairwise([0, *starts[1:], len(model_input)])
                    rows += (
                        (line_number, word.start(), word[0], stop - start, start == 0)
                        for word, (start, stop) in zip(raw_words, spans, strict=True)
                    )
            if rows:
                yield _build_segments(source, rows, model_inputs)

    def split_records(self, source: Source) -> Iterator[Segments]:
        """Yield the nonempty records of `source`."""
        records = self._records
        if records.record_type == "line":
            yield from map(_remove_empty_lines, self.split_lines(source))
            return
        line_number = 1
        offset = 0
        incomplete_record = ""
        previous_separator = ""
        for chunk in chain(self._reader.read_chunks(source), [None]):
            raw_records = records.split_with_separators(incomplete_record + (chunk or ""))
            incomplete_record = "" if chunk is None else raw_records.pop()[0]
            if len(incomplete_record) > MAX_LINE_LENGTH:
                raise InputError(
                    f"{get_source_name(source)} has a record of over {MAX_LINE_LENGTH:,} "
                    f"characters, the limit for {format_option('per', 'record')}"
                )
            rows: list[_SegmentFields] = []
            model_inputs = []
            for raw_record, separator in raw_records:
                # The previous separator is included because the ignore pattern may look behind.
                if model_input := "".join(records.parse_chunks([previous_separator + raw_record])):
                    trimmed = records.trim_record(raw_record)
                    text = records.strip_leading_blank_lines(trimmed)
                    skipped_prefix = raw_record[: len(trimmed) - len(text)]
                    location = _advance_location(line_number, offset, skipped_prefix)
                    rows.append((*location, text, len(model_input), True))
                    model_inputs.append(model_input)
                line_number, offset = _advance_location(line_number, offset, raw_record + separator)
                previous_separator = separator
            if rows:
                yield _build_segments(source, rows, model_inputs)

    def split_characters(self, source: Source) -> Iterator[Segments]:
        """Yield the characters of `source` as one stream, the same one that a summary scores.

        Splitting into records removes characters, so the location of each remaining span is
        recovered by searching for it in the source text.
        """
        records = self._records
        # The text that has been read but not yet matched, and the location of each character.
        pending_text = ""
        pending_locations = np.zeros(0, np.int64)

        def read_and_buffer_chunks() -> Iterator[str]:
            nonlocal pending_text, pending_locations
            chunks = self._reader.read_chunks(source)
            next_location = _LINE_STRIDE
            for chunk in filter(
                None, align_chunks_to_lines(chunks) if records.ignore_filter else chunks
            ):
                locations, next_location = _compute_locations(chunk, next_location)
                if records.ignore_filter:
                    is_scored = records.ignore_filter.compute_keep_mask(chunk)
                    chunk = "".join(compress(chunk, is_scored.tolist()))
                    locations = locations[is_scored]
                pending_text += chunk
                pending_locations = np.append(pending_locations, locations)
                yield chunk

        last_location = _LINE_STRIDE
        for chunk_index, model_input in enumerate(
            filter(None, records.insert_end_marks(read_and_buffer_chunks()))
        ):
            span_locations = []
            cursor = 0
            for span_index, span in enumerate(model_input.split(records.end_mark)):
                if span_index > 0:  # an end-of-record symbol follows the record's last character
                    span_locations.append(np.array([last_location + 1]))
                if span:
                    cursor = pending_text.index(span, cursor) + len(span)
                    span_locations.append(pending_locations[cursor - len(span) : cursor])
                    last_location = pending_locations[cursor - 1]
            pending_text = pending_text[cursor:]
            pending_locations = pending_locations[cursor:]
            line_numbers, offsets = np.divmod(np.concatenate(span_locations), _LINE_STRIDE)
            resets_state = np.zeros(len(model_input), bool)
            resets_state[0] = chunk_index == 0
            lengths = np.ones_like(line_numbers)
            yield Segments(
                source, line_numbers, offsets, list(model_input), model_input, lengths, resets_state
            )

    def _read_lines(self, source: Source) -> Iterator[tuple[int, list[str], list[str]]]:
        """Yield, for each chunk, its first line number, its raw lines and its normalized lines."""
        first_line_number = 1
        for text in self._reader.read_lines(source):
            raw_lines = lines = text.split("\n")[:-1]
            if self._reader.normalize_text(text) != text:
                if not self._has_warned and "\r" in text.replace("\r\n", ""):
                    logging.getLogger(__name__).warning(_CARRIAGE_RETURN_WARNING)
                    self._has_warned = True
                lines = [self._reader.normalize_text(line + "\n")[:-1] for line in raw_lines]
            yield first_line_number, raw_lines, lines
            first_line_number += len(raw_lines)


def _build_segments(
    source: Source, rows: list[_SegmentFields], model_inputs: list[str]
) -> Segments:
    line_numbers, offsets, texts, lengths, resets_state = zip(*rows, strict=True)
    return Segments(
        source=source,
        line_numbers=np.array(line_numbers),
        offsets=np.array(offsets),
        texts=list(texts),
        model_input="".join(model_inputs),
        lengths=np.array(lengths),
        resets_state=np.array(resets_state),
    )


def _remove_empty_lines(lines: Segments) -> Segments:
    """Return the `lines` that have at least one character besides their terminator."""
    is_nonempty = lines.lengths > 1
    lengths = lines.lengths[is_nonempty]
    stops = np.cumsum(lines.lengths)[is_nonempty]
    model_inputs = [
        lines.model_input[stop - length : stop]
        for stop, length in zip(stops.tolist(), lengths.tolist(), strict=True)
    ]
    return Segments(
        source=lines.source,
        line_numbers=lines.line_numbers[is_nonempty],
        offsets=lines.offsets[is_nonempty],
        texts=list(compress(lines.texts, is_nonempty)),
        model_input="".join(model_inputs),
        lengths=lengths,
        resets_state=np.ones(len(lengths), bool),
    )


def _advance_location(line_number: int, offset: int, text: str) -> tuple[int, int]:
    """Return the line number and offset after `text`, which starts at the given ones."""
    _, newline, last_line = text.rpartition("\n")
    return line_number + text.count("\n"), len(last_line) + (0 if newline else offset)


def _compute_locations(text: str, start_location: int) -> tuple[Ints, int]:
    """Return the packed location of each character of `text`, and of the next character."""
    start_line_number, start_offset = divmod(start_location, _LINE_STRIDE)
    is_line_start = np.append(False, to_code_points(text) == ord("\n"))
    indices = np.arange(len(text) + 1)
    line_starts = np.maximum.accumulate(np.where(is_line_start, indices, -start_offset))
    line_numbers = start_line_number + np.cumsum(is_line_start)
    locations = line_numbers * _LINE_STRIDE + indices - line_starts
    return locations[:-1], int(locations[-1])
