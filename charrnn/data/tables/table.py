"""A streaming reader of the requested columns of a table in any format."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data.reader import TextReader
from charrnn.data.sources import Source, get_source_name, read_bytes
from charrnn.data.tables import binary, conll, delimited, header, json_rows, lines
from charrnn.data.tables.base import (
    PAIRS_FORMAT,
    ColumnPath,
    Rows,
    find_column,
    fold_name,
    get_format,
    is_column_number,
    make_row_error,
)
from charrnn.data.tables.cells import find_invalid_text, format_column, format_value, join_columns
from charrnn.errors import InputError, format_option

_QUOTED_HEADER = re.compile(r'"[^\n]*"\r?\n')
_JSON_FORMATS = "json", "jsonl", PAIRS_FORMAT
_TSV_QUOTING = {"tsv": None, "tsv-quoted": True, "tsv-unquoted": False}


class Block(NamedTuple):
    """Consecutive rows of a table."""

    line_numbers: Sequence[int]
    values: list[list[Any]]  # for each requested column, in the format's own types
    rows: list[Any]  # whole: dicts for JSON, and otherwise sequences of the header's length


class Table:
    """A table's header and a single-pass iterator of its `Block`s, yielded as the input arrives.

    `columns` are names, or numbers from 1. With `keeps_rows`, a block's `rows` hold every cell.
    A source of no known format is split at tabs or, if `may_be_lexicon` and it looks so, read as
    CMUdict. `header_hint` is as in `find_header`. Unless `infers_layout`, neither a header nor a
    TSV file's quoting is inferred.
    """

    def __init__(
        self,
        source: Source,
        input_config: InputConfig,
        columns: Sequence[str],
        *,
        keeps_rows: bool = False,
        header_hint: str | None = None,
        infers_layout: bool = True,
        may_be_lexicon: bool = False,
    ) -> None:
        self.source = source
        self.format = get_format(source, input_config) or "tsv"
        self.missing_markers = {"NaN", "#N/A"}  # how writers spell a missing label
        self._infers_layout = infers_layout
        self._may_be_lexicon = may_be_lexicon and not get_format(source, input_config)
        self.header: list[str] | None = None  # None if the first row is data
        self.is_json = self.format in _JSON_FORMATS
        blocks = (rows for rows in self._read_rows(input_config, columns, keeps_rows) if rows.rows)
        self._first_block = next(blocks, Rows([], []))
        if self.is_json:
            self.header = list(dict.fromkeys(key for row in self._first_block.rows for key in row))
        elif self.format in conll.FORMATS:
            self.header = conll.make_header(self.format, self._first_block.rows)
            columns = [conll.TOKEN_COLUMN if column == "1" else column for column in columns]
        elif self.format not in ("parquet", "lines", "fasttext", "cmudict"):
            self.header, self._first_block = header.find_header(
                source, self._first_block, blocks, columns, header_hint, infers_layout
            )
        self._blocks = blocks
        widths = [len(row) for row in self._first_block.rows if self.is_json or any(row)] or [1]
        self.width = len(self.header or ()) or (widths[0] if self.format == "csv" else max(widths))
        self._rejects_extra_cells = keeps_rows or self.format == "csv" or bool(self.header)
        self.is_empty = not (self._first_block.rows or self.header)
        self.paths = [] if self.is_empty else [self._locate_column(column) for column in columns]

    def __iter__(self) -> Iterator[Block]:
        first_block = self._first_block
        self._first_block = Rows([], [])
        for line_numbers, rows in chain([first_block], self._blocks):
            if not self.is_json and set(map(len, rows)) != {self.width}:
                line_numbers, rows = self._align_rows(Rows(line_numbers, rows))
            if rows:
                yield Block(
                    line_numbers, [self._select_column(rows, path) for path in self.paths], rows
                )

    def get_column_names(self) -> list[str]:
        """Return the header, or else the columns' numbers."""
        return self.header or [str(number) for number in range(1, self.width + 1)]

    def require_one_column(self) -> None:
        """Raise `InputError` if there are several columns. A plain-text model has no default."""
        if self.width > 1:
            names = ", ".join(self.get_column_names())
            raise InputError(
                f"{get_source_name(self.source)} has the columns {names:.300}; "
                f"select one with {format_option('column')}"
            )

    def add_column(self, column: str) -> None:
        """Request one more column, before iterating a table that keeps its rows."""
        self.paths.append(self._locate_column(column))

    def add_column_if_present(self, column: str) -> None:
        """Request one more column, before iterating a table that keeps its rows."""
        if self.is_empty:
            return
        with suppress(InputError):
            if (path := self._locate_column(column)) not in self.paths:
                self.paths.append(path)

    def is_blank(self, row: Any) -> bool:
        """Return whether every cell of `row` is empty, as in a spreadsheet's trailing rows."""
        return not (self.is_json or self.format == "parquet") and _is_blank(row)

    def format_texts(
        self, block: Block, columns: slice = slice(None), separator: str = " "
    ) -> list[str]:
        """Return each row's text in these of the requested `columns`. `separator` joins a list."""
        texts = join_columns([format_column(values, separator) for values in block.values[columns]])
        if (index := find_invalid_text(texts)) is not None:
            cause = "a cell holds a NUL or a lone surrogate"
            raise make_row_error(self.source, block.line_numbers[index], cause)
        return texts

    def _read_rows(
        self, input_config: InputConfig, columns: Sequence[str], keeps_rows: bool
    ) -> Iterator[Rows]:
        """Start the format's parser. This may update `format`, `header` and `missing_markers`."""
        source = self.source
        if self.format == "parquet":
            self.header, blocks = binary.read_parquet(source, None if keeps_rows else columns)
            return blocks
        if self.format == "xlsx":
            return binary.read_workbook(source, columns)
        if self.format == "json":
            chunks = TextReader(TextFormat(), input_config).decode(read_bytes(source), source)
            return json_rows.read_json(source, chunks, columns)
        chunks = lines.read_line_chunks(source, input_config, may_quote=self.format != "lines")
        first_chunk = next(chunks, "")
        chunks = chain([first_chunk], chunks)
        if self.is_json and first_chunk.lstrip().startswith("["):
            return json_rows.read_json(source, chunks, columns)
        if self.is_json:
            return json_rows.read_json_lines(source, chunks)
        if self.format == "lines":
            return lines.read_lines(chunks)
        if self.format in conll.FORMATS:
            self.format = "conllu" if conll.is_conllu(first_chunk) else self.format
            return conll.read_sentences(source, chunks, self.format)
        # R quotes every string, but not its missing value, NA.
        if _QUOTED_HEADER.match(first_chunk) and '"NA"' not in first_chunk:
            self.missing_markers.add("NA")
        if self.format == "csv":
            return delimited.read_csv(source, chunks, columns)
        is_positional = all(map(is_column_number, columns))
        if self.format == "fasttext" or (is_positional and lines.has_labels(first_chunk)):
            self.format = "fasttext"
            return lines.read_fasttext(chunks)
        if self.format == "cmudict" or (self._may_be_lexicon and lines.is_lexicon(first_chunk)):
            self.format = "cmudict"
            return lines.read_lexicon(chunks)
        is_quoted = _TSV_QUOTING[self.format] if self._infers_layout else False
        return delimited.read_tsv(source, chunks, is_quoted)

    def _locate_column(self, column: str) -> ColumnPath:
        """Return the path of `column`, or raise `InputError` if the first block lacks it."""
        is_nested = self.is_json or self.format == "parquet"
        path = find_column(self.header or (), column, is_nested)
        rows = self._first_block.rows
        if path and path.position < self.width:
            if not (path.keys and rows) or any(
                value is not None for value in self._select_column(rows, path)
            ):
                return path
        elif not self.header and self.width == 1 and path:
            cause = f"the row ends before column {column}"
            if self.format in _TSV_QUOTING:
                option = format_option("input_format")
                cause += f"; it is split at tabs, unless {option} names another format"
            raise make_row_error(self.source, self._first_block.line_numbers[0], cause)
        names = _list_fields(rows[0]) if self.is_json and path else self.get_column_names()
        raise InputError(
            f"{get_source_name(self.source)} has no column {column}; its columns are "
            f"{', '.join(names):.300}"
        )

    def _select_column(self, rows: list[Any], path: ColumnPath) -> list[Any]:
        if self.is_json:
            name = self.get_column_names()[path.position]
            values = [row.get(name) for row in rows]
        else:
            values = list(map(itemgetter(path.position), rows))
        for key in path.keys:
            values = [_get_field(value, key) for value in values]
        return values

    def _align_rows(self, block: Rows) -> Rows:
        """Pad or trim each row to the table's width. A blank line is a row only in one column."""
        line_numbers = []
        rows = []
        for line_number, row in zip(*block, strict=True):
            if self.width > 1 and len(row) <= 1 and _is_blank(row):
                continue
            if self._rejects_extra_cells and not _is_blank(row[self.width :]):
                cause = f"the row has {len(row)} cells, not {self.width}; is a quote missing?"
                raise make_row_error(self.source, line_number, cause)
            line_numbers.append(line_number)
            rows.append([*row[: self.width], *[""] * (self.width - len(row))])
        return Rows(line_numbers, rows)


def _is_blank(cells: Sequence[Any]) -> bool:
    return not "".join(map(format_value, cells)).strip()


def _get_field(value: Any, key: str) -> Any:
    if not isinstance(value, dict):
        return None
    if key in value:
        return value[key]
    return next((value[name] for name in value if fold_name(name) == fold_name(key)), None)


def _list_fields(row: dict[str, Any], prefix: str = "") -> list[str]:
    """Return the dotted names of a JSON row's fields."""
    return [
        name
        for key, value in row.items()
        for name in (
            _list_fields(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
        )
    ]
