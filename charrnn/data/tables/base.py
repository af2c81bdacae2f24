"""Format detection, column lookup and row errors, shared by the readers of all table formats."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import PurePath
from typing import Any, NamedTuple

from charrnn.config.schema import InputConfig
from charrnn.data.sources import DECOMPRESSORS, InMemoryText, Source, get_source_name
from charrnn.errors import InputError

MAX_HEADER_ROW = 50  # titles and notes may precede the header
MAX_BLOCK_ROWS = 4096
PAIRS_FORMAT = "pairs"  # JSON lines made of Python tuples, which have no column names

_FORMATS_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".dict": "cmudict",
    ".conll": "conll",
    ".conllu": "conllu",
}


class Rows(NamedTuple):
    """Consecutive rows as a format holds them: dicts for JSON, and otherwise sequences of cells."""

    line_numbers: Sequence[int]  # of each row's first line; row numbers in a binary format
    rows: list[Any]


def get_suffix(path: str) -> str:
    """Return the lower-case suffix of `path`, before that of any compression."""
    name = PurePath(path.lower())
    return (name.with_suffix("") if name.suffix in DECOMPRESSORS else name).suffix


def get_format(source: Source, input_config: InputConfig) -> str | None:
    """Return the format named by the `input_format` option or the suffix of `source`, or None."""
    if isinstance(source, InMemoryText):
        return source.table_format or input_config.input_format
    return input_config.input_format or _FORMATS_BY_SUFFIX.get(get_suffix(source))


def is_table(source: Source, input_config: InputConfig) -> bool:
    return get_format(source, input_config) not in (None, "lines")


def format_row_prefix(source: Source) -> str:
    """Return what precedes a row's number in a message."""
    if isinstance(source, InMemoryText):
        return {None: "line", PAIRS_FORMAT: "pair"}.get(source.table_format, "row")
    unit = "row" if get_suffix(source) in (".parquet", ".xlsx") else "line"
    return f"{get_source_name(source)}, {unit}"


def format_location(source: Source, line_number: int) -> str:
    return f"{format_row_prefix(source)} {line_number:,}"


def make_row_error(source: Source, line_number: int, cause: str) -> InputError:
    return InputError(f"{format_location(source, line_number)}: {cause}")


def split_rows(rows: Iterable[Any], first_number: int = 1) -> Iterator[Rows]:
    """Yield consecutively numbered `rows` in blocks."""
    for block in batched(rows, MAX_BLOCK_ROWS):
        yield Rows(range(first_number, first_number := first_number + len(block)), list(block))


class ColumnPath(NamedTuple):
    """The location of a column, or of a field nested in one."""

    position: int  # in the header
    keys: tuple[str, ...] = ()  # of nested fields


def is_column_number(column: str) -> bool:
    return column.isascii() and column.isdecimal() and 0 < len(column.lstrip("0")) < 9


def fold_name(name: Any) -> str:
    """Return a column's name in its form for comparison: NFC, stripped and case-folded."""
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def find_column(header: Sequence[Any], column: str, is_nested: bool = False) -> ColumnPath | None:
    """Locate `column`: a number from 1, a name or, if `is_nested`, names joined by dots."""
    if is_column_number(column):
        return ColumnPath(int(column) - 1)
    parts = column.split(".") if is_nested else [column]
    for part_count in range(len(parts), 0, -1):  # a name with a dot takes precedence
        name = ".".join(parts[:part_count])
        matches = [index for index, cell in enumerate(header) if fold_name(cell) == fold_name(name)]
        if len(matches) > 1:
            raise InputError(f"two columns are named {name}; select one by its number")
        if matches:
            return ColumnPath(matches[0], tuple(parts[part_count:]))
    return None


def is_header(row: Sequence[Any], columns: Sequence[str]) -> bool:
    """Return whether `row` contains every name among `columns`. False if all are numbers."""
    names = [fold_name(column) for column in columns if not is_column_number(column)]
    return bool(names) and set(names) <= set(map(fold_name, row))
