"""The output formats of tables: spreadsheet-safe CSV, JSON lines, and rows with added fields."""

from __future__ import annotations

import csv
import io
import math
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from charrnn.cli import console
from charrnn.errors import InputError

if TYPE_CHECKING:
    from charrnn.data.sources import Source
    from charrnn.data.tables.conll import Sentence
    from charrnn.data.tables.table import Table

# A spreadsheet would evaluate such a cell as a formula, so it is prefixed with an apostrophe. The
# pattern also matches after apostrophes, so that removing one always restores the original text.
_FORMULA_PREFIX = re.compile(r"'*(?:[\t\r]|\s*[-=+@＝＋－＠])")
_SIGNED_NUMBER = re.compile(r"[-+](?:[0-9][0-9.,]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?%?")


class CsvWriter:
    """Writes `header` and then rows to standard output, as CSV with formulas escaped.

    With `preserves_values`, signed numbers and control characters are not escaped.
    """

    def __init__(self, header: Iterable[str], preserves_values: bool = False) -> None:
        self._stdout = console.StdoutWriter()
        self._preserves_values = preserves_values
        # Excel detects UTF-8 only by a byte order mark. Tools that read a pipe do not expect one.
        file_status = os.fstat(console.STDOUT_DESCRIPTOR)
        is_new_file = stat.S_ISREG(file_status.st_mode) and not file_status.st_size
        names = self._escape_column(list(header))
        needs_quotes = not all(map(str.isidentifier, names))
        byte_order_mark = "\ufeff" if is_new_file else ""
        self._stdout.write(byte_order_mark + _format_rows([names], needs_quotes))

    def write_columns(self, columns: Iterable[Sequence[Any]]) -> None:
        rows = zip(*map(self._escape_column, columns), strict=True)
        self._stdout.write(_format_rows(rows, quotes_text=True))

    def _escape_column(self, column: Sequence[Any]) -> Sequence[Any]:
        escaped = {cell: self._escape_text(cell) for cell in set(column) if isinstance(cell, str)}
        return [escaped.get(cell, cell) for cell in column] if escaped else column

    def _escape_text(self, text: str) -> str:
        if not self._preserves_values:
            prefix = "'" if _FORMULA_PREFIX.match(text) else ""
            return prefix + console.escape_control_characters(text)
        return (
            "'" + text
            if _FORMULA_PREFIX.match(text) and not _SIGNED_NUMBER.fullmatch(text)
            else text
        )


class JsonLinesWriter:
    """Writes each row as a JSON object whose keys are the names in `header`."""

    def __init__(self, header: Iterable[str]) -> None:
        self._header = list(header)

    def write_columns(self, columns: Iterable[Sequence[Any]]) -> None:
        rows = zip(*columns, strict=True)
        write_json_lines(dict(zip(self._header, row, strict=True)) for row in rows)


TableWriter = CsvWriter | JsonLinesWriter
_TABLE_WRITERS: dict[str, type[TableWriter]] = {"csv": CsvWriter, "json": JsonLinesWriter}


def open_table_writer(output_format: str, header: Iterable[str]) -> TableWriter | None:
    """Return the writer of `output_format`, or None for "text", which each command formats."""
    return None if output_format == "text" else _TABLE_WRITERS[output_format](header)


def write_json_lines(rows: Iterable[Mapping[str, Any]], terminator: str = "\n") -> None:
    console.StdoutWriter().write("".join(console.format_json(row) + terminator for row in rows))


def write_conll(
    table: Table,
    sentences: Sequence[Sentence],
    tags_by_sentence: Iterable[Sequence[str]],
    target_column: str | None,
) -> None:
    """Write `table`'s `sentences`, with the tags in the field that a model's targets came from."""
    from charrnn.data.tables.conll import get_tag_index

    column_index = get_tag_index(table.format, table.width, target_column)
    if column_index == table.paths[0].position:  # that field has the tokens
        column_index = table.width
    pairs = zip(sentences, tags_by_sentence, strict=True)
    console.StdoutWriter().write(
        "".join(sentence.format_with_tags(tags, column_index) for sentence, tags in pairs)
    )


def format_source_name(source: Source, output_format: str) -> str:
    """Return the name of `source`. In CSV, "-" is "stdin", since it would look like a formula."""
    return (
        "stdin" if (source, output_format) == ("-", "csv") else console.decode_as_utf8(str(source))
    )


def round_probability(probability: float) -> float | None:
    """Round `probability` to six significant digits. A regressor's is NaN, which gives None."""
    return None if math.isnan(probability) else float(f"{probability:.6g}")


def _format_rows(rows: Iterable[Sequence[Any]], quotes_text: bool) -> str:
    """Return `rows` as CSV. If `quotes_text`, quote every string, and otherwise only as needed."""
    buffer = io.StringIO()
    quoting: Any = csv.QUOTE_STRINGS if quotes_text else csv.QUOTE_MINIMAL
    csv.writer(buffer, quoting=quoting, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


class AppendingWriter:
    """Writes input rows with results appended as `field_names`.

    The output is JSON lines if the input is JSON or `prefers_json` is set, and otherwise CSV.
    """

    def __init__(self, field_names: Sequence[str], prefers_json: bool) -> None:
        self._field_names = field_names
        self._prefers_json = prefers_json
        self._csv_writer: CsvWriter | None = None
        self._header: list[str] = []
        self._first_layout: list[str] | None = None  # the CSV header, or [] for JSON

    def start_table(self, table: Table) -> None:
        """Start writing `table`. Raise an InputError if its layout differs from the first one."""
        from charrnn.data.sources import get_source_name

        self._header = ["text"] if table.format == "lines" else table.get_column_names()
        layout = [] if table.is_json or self._prefers_json else self._header
        if self._first_layout is None:
            self._first_layout = layout
            if layout:
                header = [*layout, *self._make_unique_names(layout)]
                self._csv_writer = CsvWriter(header, preserves_values=True)
        elif layout != self._first_layout and not table.is_empty:
            raise InputError(
                f"{get_source_name(table.source)} has different columns from the first input, and "
                "--append writes one table; run it on each input, or write JSON lines with --format"
            )

    def write_rows(self, rows: Sequence[Any], result_columns: Sequence[Sequence[Any]]) -> None:
        """Write `rows` with `result_columns`, one for each field name. None is a missing value."""
        if not rows:
            return
        if self._csv_writer:
            input_columns = map(_flatten_column, zip(*rows, strict=True))
            self._csv_writer.write_columns([*input_columns, *map(_encode_lists, result_columns)])
            return
        lines = []
        for row, values in zip(rows, zip(*result_columns, strict=True), strict=True):
            fields = row if isinstance(row, dict) else dict(zip(self._header, row, strict=True))
            lines.append(fields | dict(zip(self._make_unique_names(fields), values, strict=True)))
        write_json_lines(lines)

    def _make_unique_names(self, existing_names: Mapping[str, Any] | Sequence[str]) -> list[str]:
        """Return the field names, with a numeric suffix on any that is in `existing_names`."""
        names: list[str] = []
        for name in self._field_names:
            candidates = (f"{name}_{number}" if number > 1 else name for number in count(1))
            names.append(
                next(
                    candidate
                    for candidate in candidates
                    if candidate not in existing_names and candidate not in names
                )
            )
        return names


def _encode_lists(values: Sequence[Any]) -> list[Any]:
    return [console.format_json(value) if isinstance(value, list) else value for value in values]


def _flatten_column(values: Sequence[Any]) -> list[Any]:
    """Return strings, numbers and None. A nested value becomes its JSON."""
    from charrnn.data.tables.cells import format_value

    def flatten_value(value: Any) -> Any:
        if isinstance(value, list | dict):
            return console.format_json(value)
        is_number = type(value) is float and not math.isnan(value)
        return value if is_number else format_value(value)

    return [value if type(value) in (str, int) else flatten_value(value) for value in values]
