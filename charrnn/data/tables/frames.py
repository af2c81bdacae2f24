"""Tables in Python: data frames, lists of dicts, arrays and tuples. pandas is never imported."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from charrnn.data.sources import InMemoryText
from charrnn.data.tables.base import PAIRS_FORMAT, find_column, is_column_number
from charrnn.data.tables.cells import COLUMN_SEPARATOR
from charrnn.errors import InputError

_PAIRS_USAGE = (
    "pairs are (text, target), where a target is text, a number or a list; "
    "or else a DataFrame or a list of dicts"
)


def is_frame(data: Any) -> bool:
    """Return whether `data` is a pandas, Polars or Arrow table, or a dict of columns."""
    return hasattr(data, "columns") or isinstance(data, Mapping)


def count_columns(data: Any) -> int | None:
    """Return the number of columns of `data`, or None if it is not a frame."""
    return len(getattr(data, "columns", data)) if is_frame(data) else None


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, or pandas's NA or NaT."""
    is_marker = type(value).__name__ in ("NAType", "NaTType")
    return value is None or is_marker or (isinstance(value, float) and value != value)


def split_table(
    data: Iterable[Any], columns: Sequence[str] = ()
) -> tuple[InMemoryText | None, Iterator[Any]]:
    """Return `data` as a source if it is a table with named columns, and otherwise its items.

    Where the table has all of the named `columns`, the others are left out.
    """
    if is_frame(data):
        return _encode_rows(_read_frame(data, columns), "jsonl"), iter(())
    try:
        items = iter(data)
    except TypeError:
        raise InputError(f"expected a list, a Series or a DataFrame, not {data!r:.60}") from None
    first_items = list(islice(items, 1))
    items = chain(first_items, items)
    if first_items and isinstance(first_items[0], Mapping):
        return _encode_rows(items, "jsonl"), iter(())
    return None, items


def convert_pairs(pairs: Iterable[Any]) -> InMemoryText:
    """Return `pairs` as JSON lines, so that they are read as a file of them is."""
    table, items = split_table(pairs)
    return table or _encode_rows(map(_convert_pair_to_row, items), PAIRS_FORMAT)


def convert_text(item: Any, column_count: int = 1) -> str:
    """Return the text of a str, of a missing value, or of a row of `column_count` of them."""
    if isinstance(item, str):
        return item
    if is_missing(item):
        return ""
    is_row = isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 1
    if is_row and len(item) == column_count:
        return COLUMN_SEPARATOR.join(convert_text(cell).strip() for cell in item)
    noun = "columns" if column_count > 1 else "column"
    remedy = f"pass {column_count} {noun}" if is_row else "use .astype(str)"
    raise InputError(f"every text must be a str, not {item!r:.60}; {remedy}")


def _read_frame(frame: Any, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Return the rows of `frame` as dicts, restricted to `columns` if it has them all by name."""
    frame = frame.to_pydict() if hasattr(frame, "to_pydict") else frame
    keys = list(frame if isinstance(frame, Mapping) else frame.columns)
    names = list(map(str, keys))
    if len(set(names)) < len(names):
        raise InputError(f"the table has two columns with the same name: {names!r:.200}")
    paths = [
        None if is_column_number(column) else find_column(names, column, is_nested=True)
        for column in columns
    ]
    positions = (
        sorted({path.position for path in paths if path})
        if paths and all(paths)
        else range(len(keys))
    )
    series = [frame[keys[position]] for position in positions]
    if any(isinstance(values, str) or not hasattr(values, "__len__") for values in series) or (
        len(set(map(len, series))) > 1
    ):
        raise InputError(
            "a dict is read as a table, so its values must be columns of one length; "
            "for a dict from text to target, pass its .items()"
        )
    selected_names = [names[position] for position in positions]
    return (dict(zip(selected_names, row, strict=True)) for row in zip(*series, strict=True))


def _convert_pair_to_row(pair: Any) -> dict[str, Any]:
    try:
        text, target = [] if isinstance(pair, str | bytes | Mapping) else list(pair)
    except (TypeError, ValueError):
        raise InputError(f"{_PAIRS_USAGE}, not {pair!r:.60}") from None
    return {"text": text, "target": target}


def _convert_value(value: Any) -> Any:
    """Return a JSON-serializable equivalent of `value`, whose type JSON lacks."""
    if is_missing(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _encode_rows(rows: Iterable[Any], table_format: str) -> InMemoryText:
    encode = json.JSONEncoder(default=_convert_value).encode
    try:
        return InMemoryText("\n".join(map(encode, rows)).encode(), "utf-8", table_format)
    except (TypeError, RecursionError) as error:
        raise InputError(f"a row cannot be read: {error}") from None
