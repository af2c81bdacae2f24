"""Preprocessing of a text stream: removing matches of the `ignore` option, and splitting records.

A record is an independent sequence, such as a line or a paragraph. Records are passed on as plain
text with an end mark after each, a character that the text cannot contain. So a stream of records
is a stream of strings, and a record may be longer than a chunk.
"""

import re
import statistics
from collections.abc import Iterable, Iterator

import numpy as np

from charrnn.arrays import Bools
from charrnn.config.options import compile_regex
from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data.reader import MAX_LINE_LENGTH, TextReader
from charrnn.errors import InputError, format_option


def get_end_mark(text_format: TextFormat) -> str:
    """Return the character that ends a record: NUL, or U+0100 if NUL is a valid byte."""
    return "\u0100" if text_format.bytes else "\0"


class IgnoreFilter:
    """Removes the `ignore` pattern's matches from each line, and lines that it matches entirely."""

    def __init__(self, text_format: TextFormat) -> None:
        option = format_option("ignore")
        pattern = TextReader(text_format, InputConfig()).convert_option_text(
            text_format.ignore or "", option
        )
        self.pattern = compile_regex(pattern, option, text_format.bytes)
        self.has_matched = False  # set by `filter_chunks`

    def filter_line(self, line: str) -> str | None:
        """Return `line`, which has no newline, without its matches. None if all of it matches."""
        remainder = self.pattern.sub("", line)
        return remainder if remainder or not line else None

    def filter_chunks(self, chunks: Iterable[str]) -> Iterator[str]:
        """Apply `filter_line` to every line of `chunks`."""
        for chunk in align_chunks_to_lines(chunks):
            *lines, last_line = map(self.filter_line, chunk.split("\n"))
            filtered = "\n".join([*(line for line in lines if line is not None), last_line or ""])
            self.has_matched |= len(filtered) < len(chunk)
            yield filtered

    def compute_keep_mask(self, text: str) -> Bools:
        """Return a mask of the characters that the filter keeps. `text` has complete lines."""
        is_kept = np.ones(len(text), bool)
        line_start = 0
        for line in text.split("\n"):
            ignored_count = 0
            for match in self.pattern.finditer(line):
                is_kept[line_start + match.start() : line_start + match.end()] = False
                ignored_count += len(match[0])
            line_start += len(line) + 1
            if line and ignored_count == len(line):
                is_kept[line_start - 1 : line_start] = False  # its newline, if there is one
        return is_kept


def align_chunks_to_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the text of `chunks` unchanged, with chunk boundaries only after newlines."""
    pending = ""
    for chunk in chunks:
        complete_lines, newline, pending = (pending + chunk).rpartition("\n")
        if len(pending) > MAX_LINE_LENGTH:
            raise InputError(
                f"a line has over {MAX_LINE_LENGTH:,} characters, "
                f"the limit for {format_option('ignore')}"
            )
        yield complete_lines + newline
    yield pending


class RecordParser:
    """Filters a text and splits it into records, as `text_format` specifies."""

    def __init__(self, text_format: TextFormat) -> None:
        self.record_type = text_format.records
        self.has_records = text_format.has_records
        self.end_mark = get_end_mark(text_format)
        self.separator = text_format.separator
        if self.separator:
            reader = TextReader(text_format, InputConfig())
            self.separator = reader.convert_option_text(self.separator, format_option("separator"))
        self.ignore_filter = IgnoreFilter(text_format) if text_format.ignore else None
        # The text that follows a record in the output.
        self.terminator = self.separator or ("\n" if self.record_type == "line" else "\n\n")
        # The argument for `str.strip`. Bytes above 127 are parts of characters, never whitespace.
        self.whitespace = " \t\n\r\f\v" if text_format.bytes else None
        flags = re.ASCII if text_format.bytes else re.NOFLAG
        self._blank_line = re.compile(r"\n[^\S\n]*+\n", flags)
        self._leading_blank_lines = re.compile(r"\A\s*\n", flags)

    def trim_record(self, record: str) -> str:
        """Return `record` without trailing whitespace."""
        return record.rstrip(self.whitespace)

    def trim_records(self, records: list[str]) -> list[str]:
        return [record.rstrip(self.whitespace) for record in records]

    def strip_leading_blank_lines(self, record: str) -> str:
        return self._leading_blank_lines.sub("", record)

    def parse_chunks(self, chunks: Iterable[str]) -> Iterator[str]:
        """Yield one file's `chunks` as a model reads them: filtered, and then with end marks."""
        return self.insert_end_marks(self.remove_ignored(chunks))

    def remove_ignored(self, chunks: Iterable[str]) -> Iterable[str]:
        return self.ignore_filter.filter_chunks(chunks) if self.ignore_filter else chunks

    def insert_end_marks(self, chunks: Iterable[str]) -> Iterator[str]:
        """Yield one file's non-blank records, trimmed, each followed by the end mark.

        If the format has no records, yield `chunks` unchanged.
        """
        if not self.has_records:
            yield from chunks
            return
        pending = ""
        is_continuation = False  # whether the start of the pending record was already yielded
        for chunk in chunks:
            *complete_records, pending = self._split_records(pending + chunk)
            output = self._join_records(complete_records, is_continuation)
            is_continuation = is_continuation and not complete_records
            # Buffer the end of `pending`: it may be trailing whitespace or part of a separator.
            stable_text = self.trim_record(
                pending[: max(0, len(pending) - len(self.separator or ""))]
            )
            if stable_text:
                output += (
                    stable_text if is_continuation else self.strip_leading_blank_lines(stable_text)
                )
                pending = pending[len(stable_text) :]
                is_continuation = True
            if len(pending) > MAX_LINE_LENGTH:
                raise InputError(
                    f"a record exceeds the limit of {MAX_LINE_LENGTH:,} consecutive whitespace "
                    "characters"
                )
            yield output
        yield self._join_records([pending], is_continuation)

    def split_with_separators(self, text: str) -> list[tuple[str, str]]:
        """Return (record, following separator) pairs, untrimmed and including blank records."""
        records = self._split_records(text)
        if self.record_type == "paragraph":
            separators = self._blank_line.findall(text)
        else:
            separators = [self.terminator] * (len(records) - 1)
        return list(zip(records, [*separators, ""], strict=True))

    def _split_records(self, text: str) -> list[str]:
        if self.record_type == "paragraph":
            return self._blank_line.split(text)
        return [text] if self.record_type == "file" else text.split(self.terminator)

    def _join_records(self, records: list[str], is_continuation: bool) -> str:
        """Return the non-blank `records`, trimmed, each followed by the end mark.

        If `is_continuation`, the first one completes an earlier record, and is kept even if blank.
        """
        trimmed = self.trim_records(records)
        continuation = [trimmed.pop(0)] if is_continuation and trimmed else []
        non_blank = filter(
            None,
            trimmed if self.record_type == "line" else map(self.strip_leading_blank_lines, trimmed),
        )
        return self.end_mark.join([*continuation, *non_blank, ""])


def is_list_like(text: str) -> bool:
    """Return whether `text` has many lines of a few words, such as names, titles or formulas."""
    lines = [line for line in text.split("\n") if line.strip()]
    if len(lines) < 10 or statistics.median(len(line.split()) for line in lines) > 3:
        return False
    lengths = [len(line) for line in lines]
    # Long lines without spaces may also be Chinese prose, or one sequence wrapped at a fixed width.
    is_wrapped = lengths.count(max(lengths)) > len(lines) / 2
    is_short = sum(length <= 50 for length in lengths) >= 0.95 * len(lines)
    return is_short or (text.isascii() and not is_wrapped)
