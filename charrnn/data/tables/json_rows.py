"""JSON lines and JSON documents, as rows that are dicts."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress
from typing import Any

from charrnn.data.sources import Source, get_source_name
from charrnn.data.tables.base import MAX_BLOCK_ROWS, Rows, is_header, make_row_error, split_rows
from charrnn.errors import InputError

# An array is streamed. Any other value is held whole, as pandas's object of columns must be.
MAX_VALUE_LENGTH = 1 << 28

_DECODER = json.JSONDecoder()
_NON_SPACE = re.compile(r"[^ \t\r\n]")


@contextmanager
def _report_errors(source: Source, line_number: int) -> Iterator[None]:
    """Convert JSON errors to `InputError`. The parsed text starts at `line_number`."""
    try:
        yield
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg}"
        raise make_row_error(source, line_number + error.lineno - 1, cause) from None
    except (ValueError, RecursionError):
        cause = "the JSON is nested too deeply, or has a huge number"
        raise make_row_error(source, line_number, cause) from None


def read_json_lines(source: Source, chunks: Iterable[str]) -> Iterator[Rows]:
    """Yield the object on each non-blank line. `chunks` contain whole lines."""
    first_number = 1
    for chunk in chunks:
        lines = chunk.split("\n")[:-1]
        line_numbers = range(first_number, first_number := first_number + len(lines))
        try:
            # One call per chunk is three times as fast as one per line. Brackets separate lines.
            wrapped = json.loads("[[" + "],\n[".join(lines) + "]]")
            rows = [row for (row,) in filter(None, wrapped)]
        except (ValueError, TypeError, RecursionError):
            wrapped = rows = []
        if len(wrapped) == len(lines) and set(map(type, rows)) == {dict}:
            yield Rows(list(compress(line_numbers, wrapped)), rows)
            continue
        for number, line in zip(line_numbers, lines, strict=True):
            if line.strip():
                with _report_errors(source, number):
                    row = json.loads(line.rstrip())
                yield Rows([number], [_require_object(source, number, row)])


def read_json(source: Source, chunks: Iterator[str], columns: Sequence[str]) -> Iterator[Rows]:
    """Read an array of rows, one object that holds a table, or a sequence of objects."""
    scanner = _Scanner(source, chunks)
    if scanner.peek() == "[":
        yield from _group_rows(source, scanner.read_elements())
        return
    values = scanner.read_values()
    if first_item := next(values, None):
        if not scanner.peek() and isinstance(first_item[1], dict):
            yield from split_rows(_convert_object(source, first_item[1], columns))
        else:
            yield from _group_rows(source, chain([first_item], values))


def _group_rows(source: Source, values: Iterator[tuple[int, Any]]) -> Iterator[Rows]:
    """Yield (line number, value) pairs in blocks. The first decides whether rows are objects."""
    block = Rows([], [])
    are_objects = None
    for number, value in values:
        are_objects = isinstance(value, dict) if are_objects is None else are_objects
        block.rows.append(
            _require_object(source, number, value) if are_objects else _number_cells(value)
        )
        block.line_numbers.append(number)  # type: ignore[attr-defined]
        if len(block.rows) == MAX_BLOCK_ROWS:
            yield block
            block = Rows([], [])
    yield block


def _require_object(source: Source, line_number: int, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise make_row_error(source, line_number, "a row must be a JSON object")
    return value


def _number_cells(value: Any) -> dict[str, Any]:
    """Return an array or a scalar as a row whose keys are column numbers."""
    cells = value if isinstance(value, list) else [value]
    return {str(number): cell for number, cell in enumerate(cells, 1)}


def _convert_object(
    source: Source, document: dict[str, Any], columns: Sequence[str]
) -> Iterable[dict[str, Any]]:
    """Return the rows of each of pandas's orientations, of a dict of lists, or of a single row."""
    values = list(document.values())
    row_lists = [value for value in values if _is_list_of(value, dict) or _is_list_of(value, list)]
    if {"columns", "data"} <= document.keys() and _is_list_of(document["data"], list):
        names = list(map(str, document["columns"]))
        return (dict(zip(names, row, strict=False)) for row in document["data"])
    if values and all(isinstance(value, dict) for value in values):
        are_keys_numbers = all(map(str.isdecimal, document))
        has_inner_names = is_header(list(values[0]), columns) and not is_header(
            list(document), columns
        )
        if has_inner_names or (are_keys_numbers and not all(map(str.isdecimal, values[0]))):
            return values
        row_keys = dict.fromkeys(key for value in values for key in value)
        return ({name: cells.get(key) for name, cells in document.items()} for key in row_keys)
    is_column_lists = all(isinstance(value, list) for value in values)
    if is_column_lists and len(row_lists) < len(values) and len(set(map(len, values))) == 1:
        return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
    if not row_lists or is_header(list(document), columns):
        return [document]
    if len(row_lists) == 1:
        return (row if isinstance(row, dict) else _number_cells(row) for row in row_lists[0])
    raise InputError(
        f"{get_source_name(source)} is a JSON object with the keys {', '.join(document):.200}, and "
        "not one "
        "table; the supported layouts are an object on each line, an array of rows, and an "
        f"object of columns. Save one part as a file, as jq .{next(iter(document)):.40} does"
    )


def _is_list_of(value: Any, item_type: type) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, item_type) for item in value)
    )


class _Scanner:
    """Parses one JSON value at a time from chunks that may be split anywhere."""

    def __init__(self, source: Source, chunks: Iterator[str]) -> None:
        self._source = source
        self._chunks = chunks
        self._text = ""
        self._position = 0
        self._line_number = 1  # at that position

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while not (match := _NON_SPACE.search(self._text, self._position)):
            self._advance_position(len(self._text))
            if not self._extend_buffer():
                return ""
        self._advance_position(match.start())
        return match[0]

    def read_values(self) -> Iterator[tuple[int, Any]]:
        """Yield each top-level value, with its line number."""
        while self.peek():
            yield self._read_value()

    def read_elements(self) -> Iterator[tuple[int, Any]]:
        """Yield each element of the top-level array, with its line number."""
        self._advance_position(self._position + 1)
        is_open = self.peek() != "]"
        while is_open:
            yield self._read_value()
            if is_open := self.peek() == ",":
                self._advance_position(self._position + 1)
                self.peek()
        is_closed = self.peek() == "]"
        self._advance_position(self._position + is_closed)
        if not is_closed or self.peek():
            cause = "text follows the array" if is_closed else "expecting ',' or ']'"
            raise make_row_error(self._source, self._line_number, f"not valid JSON: {cause}")

    def _read_value(self) -> tuple[int, Any]:
        """Return the next value's line number and the value, reading more chunks as needed."""
        while True:
            # `_extend_buffer` stays outside `try`, because its `InputError` is a `ValueError`.
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                if not (_may_be_truncated(error) and self._extend_buffer()):
                    with _report_errors(self._source, self._line_number):
                        _DECODER.raw_decode(self._text[self._position :])
            else:
                # A number may continue in the next chunk.
                is_truncated = isinstance(value, int | float) and len(self._text) - end < 3
                if not (is_truncated and self._extend_buffer()):
                    break
        line_number = self._line_number
        self._advance_position(end)
        return line_number, value

    def _advance_position(self, position: int) -> None:
        self._line_number += self._text.count("\n", self._position, position)
        self._position = position

    def _extend_buffer(self) -> bool:
        """Double the unread text, so that retries take linear time. Return False at the end."""
        parts = [self._text[self._position :]]
        if (length := len(parts[0])) > MAX_VALUE_LENGTH:
            cause = f"a JSON value has over {MAX_VALUE_LENGTH:,} characters; save an array of rows"
            raise make_row_error(self._source, self._line_number, cause)
        for chunk in self._chunks:
            parts.append(chunk)
            if (length := length + len(chunk)) > 2 * len(parts[0]):
                break
        if len(parts) > 1:
            self._text, self._position = "".join(parts), 0
        return len(parts) > 1


def _may_be_truncated(error: Exception) -> bool:
    """Return whether more text could resolve `error`: it is in an open string or the last token."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < 16
    )
