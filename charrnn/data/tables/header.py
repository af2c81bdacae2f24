"""Header detection for formats that do not mark one: CSV, TSV and spreadsheets."""

from collections.abc import Iterator, Sequence
from typing import Any

from charrnn.data.sources import Source, get_source_name
from charrnn.data.tables.base import (
    MAX_HEADER_ROW,
    Rows,
    fold_name,
    is_column_number,
    is_header,
    make_row_error,
)
from charrnn.data.tables.cells import format_value
from charrnn.errors import InputError, format_option

# Where columns are chosen by number, a first row that is made only of these is a header.
COMMON_NAMES = frozenset(
    [
        "id",
        "text",
        "sentence",
        "input",
        "output",
        "source",
        "target",
        "src",
        "tgt",
        "label",
        "labels",
        "class",
        "category",
        "tag",
        "tags",
        "name",
        "word",
        "words",
        "title",
        "body",
        "subject",
        "message",
        "content",
        "intent",
        "sentiment",
        "language",
        "lang",
        "origin",
        "answer",
        "question",
        "translation",
        "pronunciation",
        "phonemes",
        "lemma",
        "form",
        "features",
    ]
)


def find_header(
    source: Source,
    first_block: Rows,
    blocks: Iterator[Rows],
    columns: Sequence[str],
    hint: str | None,
    may_infer: bool,
) -> tuple[list[str] | None, Rows]:
    """Return the header, if any, and the data rows of those blocks that had to be read.

    Where all `columns` are numbers, the first row is a header only if it holds the name `hint`
    or, if `may_infer`, looks like one.
    """
    line_numbers = list(first_block.line_numbers)
    rows = list(first_block.rows)
    if names := [column for column in columns if not is_column_number(column)]:
        index = 0
        while index < min(len(rows), MAX_HEADER_ROW):
            is_header_row = is_header(rows[index], columns)
            if index + 1 == len(rows) and (block := next(blocks, None)):
                line_numbers += block.line_numbers
                rows += block.rows
            if is_header_row:
                data = Rows(line_numbers[index + 1 :], rows[index + 1 :])
                return _add_row_name_column(source, _format_cells(rows[index]), data), data
            index += 1
        if not rows:
            return None, first_block
        # A title has fewer cells than the header, which may lack only an index's name.
        sample = [list(filter(None, _format_cells(row))) for row in rows[:MAX_HEADER_ROW]]
        width = max(map(len, sample))
        widest_row = next(row for row in sample if len(row) >= width - (width > 2))
        raise InputError(
            f"{get_source_name(source)} has no header with {' and '.join(names)}; its first full "
            "row is "
            f"{widest_row!r:.200}. Select columns with {format_option('column')} or, if that row "
            f"is split wrongly, the format with {format_option('input_format')}"
        )
    cells = _format_cells(rows[0]) if rows else []
    data = Rows(line_numbers[1:], rows[1:])
    if hint and is_header(cells, [hint]):
        return _add_row_name_column(source, cells, data), data
    if not may_infer:
        return None, first_block
    if _has_index_column(cells, data.rows):
        if "1" in columns:
            raise make_row_error(
                source,
                line_numbers[0],
                f"this looks like a header, with the names {', '.join(filter(None, cells)):.200}, "
                f"above row numbers; select among them with {format_option('column')} and "
                f"{format_option('target_column')}",
            )
        return _add_row_name_column(source, cells, data), data
    folded_names = set(map(fold_name, cells))
    if len(cells) == len(folded_names) > 1 and folded_names <= COMMON_NAMES:
        return cells, data
    return None, first_block


def _format_cells(row: Sequence[Any]) -> list[str]:
    return [format_value(cell) for cell in row]


def _are_row_numbers(rows: list[Any]) -> bool:
    cells = [format_value(row[0]) for row in rows[:MAX_HEADER_ROW] if len(row) > 1]
    return bool(cells) and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _is_one_cell_short(header: list[str], rows: list[Any]) -> bool:
    """Return whether `rows` have one more cell than `header`, other than a trailing blank."""
    sample = [row for row in rows[:MAX_HEADER_ROW] if len(row) > 1]
    return set(map(len, sample)) == {len(header) + 1} and any(row[-1] for row in sample)


def _has_index_column(header: list[str], rows: list[Any]) -> bool:
    """Return whether `rows` have an index column. pandas leaves its name empty; R omits it."""
    is_unnamed = len(header) > 1 and not header[0] and all(header[1:])
    return (is_unnamed or _is_one_cell_short(header, rows)) and _are_row_numbers(rows)


def _add_row_name_column(source: Source, header: list[str], data: Rows) -> list[str]:
    """Return `header`, with an empty name prepended if it omits R's column of row numbers."""
    if not _is_one_cell_short(header, data.rows):
        return header
    if _are_row_numbers(data.rows):
        return ["", *header]
    raise make_row_error(
        source,
        data.line_numbers[0],
        f"the row has {len(header) + 1} cells, not {len(header)}, as do those after it. If the "
        "first holds row names, add a name for it to the header; otherwise a quote is missing",
    )
