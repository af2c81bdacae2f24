"""Comma- and tab-separated text: its delimiter, its quoting and its rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from charrnn.data.reader import MAX_LINE_LENGTH
from charrnn.data.sources import Source, get_source_name
from charrnn.data.tables.base import MAX_BLOCK_ROWS, MAX_HEADER_ROW, Rows, is_header, make_row_error
from charrnn.data.tables.lines import split_lines
from charrnn.errors import InputError, format_option

MAX_SAMPLE_LINES = 4 * MAX_HEADER_ROW

_QUOTED = r'"(?:[^"]++|"")*+"'
_QUOTED_TSV_CELL = re.compile(rf"(?<![^\t\n]){_QUOTED}(?=[\t\r\n])")
_OPEN_TSV_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+\Z')
_ALL_QUOTED_LINE = re.compile(rf"(?:{_QUOTED}\t)*{_QUOTED}\r?\n")
_R_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:\\"(?![\t\r\n])|[^"])*+)"(?=[\t\r\n])')


def read_csv(source: Source, chunks: Iterator[str], columns: Sequence[str]) -> Iterator[Rows]:
    """Yield the rows in `chunks` of whole lines. Names in `columns` help detect the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    first_chunk = next(chunks, "")
    if declaration := re.match(r'"?sep=(.)"?\r?\n', first_chunk):  # Excel's delimiter declaration
        delimiter = declaration[1]
        first_chunk = first_chunk[declaration.end() :]
    else:
        delimiter = _detect_delimiter(source, first_chunk, columns)
    # Spaces after a delimiter belong to the cell, unless they precede an opening quote.
    outside_quotes = re.sub(rf"(?<![^{re.escape(delimiter)}\n]){_QUOTED}", "", first_chunk)
    dialect = {"delimiter": delimiter, "skipinitialspace": f'{delimiter} "' in outside_quotes}
    parser = _Parser(source, chain([first_chunk], chunks), 2 if declaration else 1)
    for chunk in parser.chunks:
        if '"' in chunk:
            yield from parser.parse_quoted(chunk, dialect, "CSV", "is a quote missing?")
        else:
            yield parser.parse_unquoted(chunk, delimiter)


def _detect_delimiter(source: Source, text: str, columns: Sequence[str]) -> str:
    """Return the delimiter that best splits the first lines of `text`.

    Prefer one that produces a header with `columns`, then one that produces several columns, then
    the one with the most rows of the header's width or, without a header, of the commonest width.
    """
    lines = [
        line.replace("\r", "") for line in text.split("\n", MAX_SAMPLE_LINES)[:MAX_SAMPLE_LINES]
    ]
    scores = {}
    for delimiter in ",;\t":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [row for row in reader if any(row)]
        header = next((row for row in rows if is_header(row, columns)), None)
        widths = Counter(map(len, rows))
        width = len(header) if header else max(widths, key=widths.__getitem__, default=0)
        scores[delimiter] = bool(header), width > 1, widths[width] if width > 1 else 0
    best, second, _ = sorted(scores, key=scores.__getitem__, reverse=True)
    if scores[best] == scores[second] and scores[best][1]:
        raise InputError(
            f"{get_source_name(source)} could be split at {best!r} or at {second!r}; "
            f"declare the delimiter in the first line, such as sep={best}"
        )
    return best


def read_tsv(source: Source, chunks: Iterator[str], is_quoted: bool | None) -> Iterator[Rows]:
    """Yield the rows in `chunks` of whole lines.

    If `is_quoted` is None, the first chunk with evidence for or against quoting decides it.
    pandas, Excel and R quote cells as in CSV. Most other files hold quotation marks as plain text.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    parser = _Parser(source, chunks, 1)
    is_all_quoted = False
    for index, chunk in enumerate(chunks):
        is_all_quoted |= not index and bool(_ALL_QUOTED_LINE.match(chunk))
        if is_all_quoted and is_quoted is not False and '\\"' in chunk:
            chunk = _convert_r_escapes(chunk)
        if is_quoted is None and '"' in chunk:
            while (
                _OPEN_TSV_CELL.search(_QUOTED_TSV_CELL.sub("", chunk))
                and len(chunk) < MAX_LINE_LENGTH
            ):
                if not (continuation := next(chunks, "")):
                    break
                chunk += continuation
            is_quoted = _detect_quoting(source, chunk, parser.line_number, is_all_quoted)
        if is_quoted and '"' in chunk:
            option = format_option("input_format", "tsv-unquoted")
            remedy = f"if quotation marks are plain text there, use {option}"
            yield from parser.parse_quoted(chunk, {"delimiter": "\t"}, "quoted TSV", remedy)
        else:
            yield parser.parse_unquoted(chunk, "\t")


def _convert_r_escapes(chunk: str) -> str:
    """Replace the backslash-escaped quotation marks of R's write.table by doubled ones."""
    if '"' not in _QUOTED_TSV_CELL.sub("", chunk):
        return chunk
    return _R_QUOTED_CELL.sub(lambda cell: '"' + cell[1].replace('\\"', '""') + '"', chunk)


def _detect_quoting(
    source: Source, chunk: str, line_number: int, is_all_quoted: bool
) -> bool | None:
    """Return whether a CSV writer quoted the cells of `chunk`, or None if nothing shows it."""
    remainder = _QUOTED_TSV_CELL.sub("x", chunk)
    if '"' in remainder:  # a writer leaves none outside a quoted cell
        return False
    contents = [cell[1:-1] for cell in _QUOTED_TSV_CELL.findall(chunk)]
    if is_all_quoted or any('""' in content for content in contents):
        return True
    if any("\t" in content or "\n" in content for content in contents):
        tab_counts = {line.count("\t") for line in split_lines(chunk) if line}
        if tab_counts == {0}:
            first_line = line_number + chunk.count("\n", 0, chunk.index('"'))
            raise make_row_error(
                source,
                first_line,
                "a quotation mark may open a cell with a line break, or be plain text; "
                f"use {format_option('input_format', 'tsv-quoted')} "
                f"or {format_option('input_format', 'tsv-unquoted')}",
            )
        return len(tab_counts) > 1  # otherwise each line is a whole row as it stands
    # pandas quotes a carriage return or a lone empty cell. Excel quotes every cell with a comma.
    needs_quotes = [
        not content or "\r" in content or ("," in content and "," not in remainder)
        for content in contents
    ]
    return all(needs_quotes) or None


class _Parser:
    """Splits chunks of whole lines into rows, and counts the lines."""

    def __init__(self, source: Source, chunks: Iterator[str], line_number: int) -> None:
        self._source = source
        self.chunks = chunks
        self.line_number = line_number

    def parse_unquoted(self, chunk: str, delimiter: str) -> Rows:
        return self._number_rows([line.split(delimiter) for line in split_lines(chunk)])

    def _number_rows(self, rows: list[list[str]]) -> Rows:
        """Assign the next line numbers to `rows`, each of which occupies one line."""
        self.line_number += len(rows)
        return Rows(range(self.line_number - len(rows), self.line_number), rows)

    def parse_quoted(
        self, chunk: str, dialect: dict[str, Any], format_name: str, remedy: str
    ) -> Iterator[Rows]:
        """Yield the rows of `chunk`, and of further chunks until one ends at a row boundary.

        `dialect` is passed to `csv.reader`. `format_name` and `remedy` appear in a syntax error.
        """
        lines = chunk.split("\n")[:-1]
        with suppress(csv.Error):  # fast path: one row per line, parsed without a Python loop
            if len(rows := list(csv.reader(lines, strict=True, **dialect))) == len(lines):
                yield self._number_rows(rows)
                return
        pending_lines = deque(lines)

        def feed_lines() -> Iterator[str]:
            while pending_lines:
                yield pending_lines.popleft() + "\n"
                if not pending_lines:  # only reached within an open cell
                    pending_lines.extend(next(self.chunks, "").split("\n")[:-1])

        reader = csv.reader(feed_lines(), strict=True, **dialect)
        first_number = self.line_number
        line_numbers: list[int] = []
        rows = []
        try:
            for row in reader:
                line_numbers.append(self.line_number)
                rows.append(row)
                self.line_number = first_number + reader.line_num
                if not pending_lines:
                    break
                if len(rows) == MAX_BLOCK_ROWS:
                    yield Rows(line_numbers, rows)
                    line_numbers = []
                    rows = []
        except csv.Error as error:
            yield Rows(line_numbers, rows)
            cause = f"not valid {format_name} ({str(error).partition(' - ')[0]}); {remedy}"
            raise make_row_error(self._source, self.line_number, cause) from None
        yield Rows(line_numbers, rows)
