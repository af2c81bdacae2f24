"""Case-insensitive detection of text that samples must not reproduce."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from charrnn.arrays import Keys
from charrnn.config.options import InMemory
from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data.reader import TextReader
from charrnn.data.records import RecordParser
from charrnn.data.sources import InMemoryText, Source, expand_inputs, is_regular_file
from charrnn.data.tables.base import is_table
from charrnn.data.tables.cells import format_column
from charrnn.data.tables.inputs import InputLayout
from charrnn.data.tables.table import Table
from charrnn.errors import InputError

SPAN_LENGTH = 30  # characters. In continuous text, a span this long rarely recurs by chance
MAX_CONSECUTIVE_REMOVED_CHARACTERS = 10_000  # above this, the sample is rejected
_MAX_SPAN_BYTES = 4 * SPAN_LENGTH  # UTF-8 takes up to 4 bytes per character
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class ExclusionIndex:
    """The records of `inputs` or, for continuous text, their lines and spans of SPAN_LENGTH."""

    def __init__(
        self, inputs: Sequence[str], text_format: TextFormat, input_config: InputConfig
    ) -> None:
        reader = TextReader(text_format, input_config)
        records = RecordParser(text_format)
        self._is_bytes = text_format.bytes
        self._records: set[str] = set()
        span_hashes = [np.zeros(0, np.uint64)]
        for source in expand_inputs(inputs, input_config):
            content = "".join(records.parse_chunks(reader.read_chunks(source)))
            texts = content.split(records.end_mark if records.has_records else "\n")
            self._records.update(self._fold_case(text).strip() for text in texts)
            if not records.has_records:
                span_hashes.append(_hash_spans(self._fold_case(content)))
        self._records.discard("")
        self._span_hashes = np.concatenate(span_hashes)
        self._span_hashes.sort()

    def contains_record(self, text: str) -> bool:
        """Return whether `text`, stripped of whitespace, is an excluded record or line."""
        return self._fold_case(text).strip() in self._records

    def contains_span(self, context: str, text: str) -> bool:
        """Return whether an excluded span of `context + text` ends within `text`."""
        if not len(self._span_hashes):
            return False
        overlap = self._fold_case(context[-_MAX_SPAN_BYTES:])[1 - SPAN_LENGTH :]
        hashes = _hash_spans(overlap + self._fold_case(text))
        nearest = self._span_hashes.take(np.searchsorted(self._span_hashes, hashes), mode="clip")
        return bool((nearest == hashes).any())

    def _fold_case(self, text: str) -> str:
        if self._is_bytes:  # letter case belongs to the character that the bytes encode
            text = text.encode("latin-1").decode("utf-8", "surrogateescape")
        return text.casefold()


def extract_table_texts(
    inputs: Sequence[Any], layout: InputLayout, text_format: TextFormat
) -> tuple[Any, ...]:
    """Return the `inputs` to exclude, with each table replaced by its texts, in memory.

    If `layout` has no columns, all of a table's cells are excluded, and so are its lines.
    """
    has_columns = bool(layout.requested_columns) or layout.is_trained_on_table
    sources: list[Any] = []
    for source in expand_inputs(inputs, layout.input_config):
        if has_columns and layout.reads_as_table(source):
            blocks = layout.read_texts(layout.open_table(source))
            texts = [text.strip() for block in blocks for text in block.texts]
        elif is_table(source, layout.input_config) and not text_format.bytes:
            is_rereadable = isinstance(source, str) and is_regular_file(source)
            is_also_text = is_rereadable and not layout.reads_as_table(source)
            if is_also_text:
                sources.append(source)
            # A file that is also excluded as plain text need not be a well-formed table.
            texts = _read_cells(source, layout.input_config, ignore_errors=is_also_text)
        elif has_columns:  # training splits a file with any other extension at tabs
            content = "".join(TextReader(text_format, layout.input_config).read_chunks(source))
            texts = [content]
            if "\t" in content:
                texts = [*content.split("\n"), *re.split("[\t\n]", content)]
        else:
            sources.append(source)
            continue
        sources += InMemoryText.from_texts(
            "\n".join(texts) if text_format.records in ("line", "none") else texts
        )
    return tuple(source if isinstance(source, str) else InMemory(source) for source in sources)


def _read_cells(source: Source, input_config: InputConfig, ignore_errors: bool) -> list[str]:
    """Return every cell of a table. With `ignore_errors`, stop at the first malformed block."""
    texts: list[str] = []
    try:
        table = Table(source, input_config, [], keeps_rows=True)
        for block in table:
            rows = (row.values() if table.is_json else row for row in block.rows)
            texts += format_column([cell for row in rows for cell in row])
    except InputError:
        if not ignore_errors:
            raise
    return texts


class LineFilter:
    """Removes excluded lines from one sample of continuous text while it is generated.

    Rejecting the whole sample would rarely terminate, because any of its many lines may be
    excluded. `has_failed` is set when a line cannot be removed, so the sample must be rejected.
    """

    def __init__(
        self, exclusions: ExclusionIndex, prompt: str, max_length: float, stops: Sequence[str]
    ) -> None:
        self._exclusions = exclusions
        self._remaining_length = max_length
        self._stops = stops
        self._line_prefix = prompt.rpartition("\n")[2]  # the prompt's part of the current line
        self._pending_line = ""
        self._removed_length = 0  # since the last line that was output
        # If the prompt quotes the excluded text, spans must not extend into it. They would force
        # the model to misspell its next word.
        is_quotation = exclusions.contains_span("", prompt[-SPAN_LENGTH:])
        self._prompt_context = "" if is_quotation else prompt
        self._context_length = _MAX_SPAN_BYTES + max(map(len, stops), default=0)
        self._output_tail = ""  # the last `_context_length` characters of the output
        self.has_failed = False

    def filter_text(self, new_text: str) -> str:
        """Consume `new_text`, and return the lines that it completes, without excluded ones.

        A line that ends the sample is checked as the length limit or a stop string will cut it.
        """
        *lines, self._pending_line = (self._pending_line + new_text).split("\n")
        output_lines: list[str] = []
        for line in [*(line + "\n" for line in lines), self._pending_line]:
            clipped = line[: int(min(len(line), self._remaining_length))]
            stop_offset = find_first_stop(self._output_tail + clipped, 0, self._stops)
            if stop_offset >= 0 or len(clipped) == self._remaining_length:
                final_line = clipped
                if stop_offset >= 0:
                    final_line = clipped[: max(0, stop_offset - len(self._output_tail))]
                self.has_failed = self._is_excluded(final_line)
                return "".join(output_lines) + clipped
            if not line.endswith("\n"):
                break
            if not self._is_excluded(line):
                output_lines.append(line)
                self._remaining_length -= len(line)
                self._line_prefix = ""
                self._removed_length = 0
                self._output_tail = (self._output_tail + line)[-self._context_length :]
                continue
            self._removed_length += len(line)
            # A line that begins in the prompt cannot be removed.
            if self._line_prefix or self._removed_length > MAX_CONSECUTIVE_REMOVED_CHARACTERS:
                self.has_failed = True
                return "".join(output_lines) + line
        return "".join(output_lines)

    def _is_excluded(self, line: str) -> bool:
        exclusions = self._exclusions
        if line.strip() and (
            exclusions.contains_record(line) or exclusions.contains_record(self._line_prefix + line)
        ):
            return True
        context = self._prompt_context[-self._context_length :] + self._output_tail
        return exclusions.contains_span(context, line)


def find_first_stop(text: str, start: int, stops: Sequence[str]) -> int:
    """Return the offset of the stop string that ends first in `text[start:]`, or else -1."""
    matches = [
        (offset + len(stop), offset) for stop in stops if (offset := text.find(stop, start)) >= 0
    ]
    return min(matches)[1] if matches else -1


def _hash_spans(text: str) -> Keys:
    """Return a polynomial hash of every span of SPAN_LENGTH, by doubling the hashed length."""
    hashes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    length = 1
    while length < SPAN_LENGTH:
        shift = min(length, SPAN_LENGTH - length)
        hashes = hashes[:-shift] * np.uint64(pow(_HASH_MULTIPLIER, length, 2**64)) + hashes[shift:]
        length += shift
    return hashes
