"""Parquet files and Excel workbooks, through libraries that are imported only when needed."""

import importlib
import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, repeat
from typing import Any

from charrnn.data.sources import (
    DECOMPRESSORS,
    EXPANSION_ALLOWANCE_BYTES,
    MAX_EXPANSION_RATIO,
    STDIN,
    Source,
    get_source_name,
    is_regular_file,
    read_bytes,
)
from charrnn.data.tables.base import (
    MAX_BLOCK_ROWS,
    MAX_HEADER_ROW,
    Rows,
    find_column,
    is_header,
    split_rows,
)
from charrnn.errors import CharRNNError, InputError

PARQUET_BUFFER_BYTES = 1 << 20  # without a buffer, a row group is read whole


def _import_library(name: str, source: Source) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise CharRNNError(
            f"reading {get_source_name(source)} needs {name.partition('.')[0]}: "
            "in a clone of charrnn, run pip install '.[tables]'"
        ) from None


def _open_seekable(source: Source) -> str | io.BytesIO:
    """Return the path of `source`, or its whole content if it is a pipe or is compressed.

    Both formats store their index at the end of the file.
    """
    is_path = isinstance(source, str) and source != STDIN and is_regular_file(source)
    if is_path and isinstance(source, str) and not source.lower().endswith(tuple(DECOMPRESSORS)):
        return source
    return io.BytesIO(b"".join(read_bytes(source)))


@contextmanager
def _report_errors(
    source: Source, format_name: str, *error_types: type[Exception]
) -> Iterator[None]:
    """Convert library errors of `error_types`, and I/O and value errors, to `InputError`."""
    error_types += OSError, ValueError, OverflowError
    try:
        yield
    except error_types as error:
        if isinstance(error, CharRNNError):
            raise
        cause = " ".join(str(error).split())
        raise InputError(
            f"cannot read {get_source_name(source)} as {format_name}: {cause:.200}"
        ) from None


def read_parquet(source: Source, columns: Sequence[str] | None) -> tuple[list[str], Iterator[Rows]]:
    """Return the header and the rows. Unless `columns` is None, all other cells are None."""
    parquet = _import_library("pyarrow.parquet", source)
    arrow = _import_library("pyarrow", source)
    with _report_errors(source, "Parquet", arrow.ArrowException):
        options = {"buffer_size": PARQUET_BUFFER_BYTES, "pre_buffer": False}
        file = parquet.ParquetFile(_open_seekable(source), **options)
        header = file.schema_arrow.names
    paths = [find_column(header, column, is_nested=True) for column in columns or ()]
    positions = {path.position for path in paths if path}
    names = [name for index, name in enumerate(header) if columns is None or index in positions]

    def read_rows() -> Iterator[Rows]:
        first_number = 1
        with _report_errors(source, "Parquet", arrow.ArrowException), file:
            for batch in file.iter_batches(MAX_BLOCK_ROWS, columns=names, use_threads=False):
                values = batch.to_pydict()
                cells = (values.get(name, repeat(None, batch.num_rows)) for name in header)
                rows = list(zip(*cells, strict=True))
                yield Rows(range(first_number, first_number := first_number + len(rows)), rows)

    return header, read_rows()


def read_workbook(source: Source, columns: Sequence[str]) -> Iterator[Rows]:
    """Read the first visible sheet with a header for `columns` or, failing that, with any cells."""
    calamine = _import_library("python_calamine", source)
    file = _open_seekable(source)
    with _report_errors(source, "an Excel workbook", calamine.CalamineError, zipfile.BadZipFile):
        _reject_zip_bomb(source, file)
        with calamine.load_workbook(file) as workbook:
            selected_sheet = None
            for metadata in workbook.sheets_metadata:
                if metadata.visible != calamine.SheetVisibleEnum.Visible:
                    continue
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                if sheet.start is None:
                    continue
                selected_sheet = selected_sheet or sheet
                first_rows = islice(sheet.iter_rows(), MAX_HEADER_ROW)
                if any(is_header(row, columns) for row in first_rows):
                    selected_sheet = sheet
                    break
            if selected_sheet:
                yield from split_rows(selected_sheet.to_python(), selected_sheet.start[0] + 1)


def _reject_zip_bomb(source: Source, file: str | io.BytesIO) -> None:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.file_size > max(
                EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION_RATIO * entry.compress_size
            ):
                raise InputError(
                    f"{get_source_name(source)} expands over {MAX_EXPANSION_RATIO} times, the "
                    "limit for a compressed file; if that is expected, save it as CSV"
                )
    if isinstance(file, io.BytesIO):
        file.seek(0)
