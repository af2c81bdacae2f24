"""Conversion of typed cell values to text, and of labels back to their types."""

import json
import re
from collections.abc import Sequence
from typing import Any

from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data.reader import TextReader

COLUMN_SEPARATOR = "\t"  # between the cells of several input columns
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_INTEGRAL_DECIMAL = re.compile(r"(-?[0-9]+)\.0+")
_clean_text = TextReader(TextFormat(), InputConfig()).normalize_text


def format_value(value: Any, separator: str = " ") -> str:
    """Return "" for a missing value, and join a list's items with `separator`.

    pandas and spreadsheets turn integers into floats, so 1.0 gives "1".
    """
    match value:
        case str():
            return value
        case None:
            return ""
        case bool():
            return json.dumps(value)
        case float() if value != value:
            return ""
        case float() if value.is_integer():
            return str(int(value))
        case list() | tuple():
            return separator.join(format_value(item, separator) for item in value)
        case dict():
            return json.dumps(value, ensure_ascii=False, default=format_value)
        case bytes():
            return value.decode("utf-8", "surrogateescape")
    return str(value)


def format_tokens(value: Any) -> str:
    """Return a cell's text, without normalization. Each item of a list becomes one word.

    "_" replaces white space within an item, and an empty item.
    """
    if isinstance(value, list):
        return " ".join("_".join(format_value(item).split()) or "_" for item in value)
    return format_value(value)


def format_column(values: Sequence[Any], separator: str = " ") -> list[str]:
    """Return each value as text in the form that models read: NFC, with line feeds."""
    try:
        joined = "\n".join(values)
        texts = list(values)
    except TypeError:
        texts = [format_value(value, separator) for value in values]
        joined = "\n".join(texts)
    if _clean_text(joined) == joined and "\r" not in joined:
        return texts
    return list(map(_clean_text, texts))


def join_columns(columns: Sequence[list[str]]) -> list[str]:
    """Return each row's input text. With several `columns`, each cell is stripped."""
    if len(columns) == 1:
        return columns[0]
    return [COLUMN_SEPARATOR.join(map(str.strip, cells)) for cells in zip(*columns, strict=True)]


def find_invalid_text(texts: Sequence[str]) -> int | None:
    """Return the index of the first text with a NUL or a lone surrogate, if there is one."""
    joined = "".join(texts)
    if "\0" not in joined and (joined.isascii() or not _INVALID_CHARACTER.search(joined)):
        return None
    return next(index for index, text in enumerate(texts) if _INVALID_CHARACTER.search(text))


def get_label_key(name: str) -> str:
    """Return a label's canonical key: "1" and "1.0" share one, as do "true", "True" and "TRUE"."""
    if name in ("True", "TRUE", "False", "FALSE"):
        return name.lower()
    match = _INTEGRAL_DECIMAL.fullmatch(name)
    return match[1] if match else name


def parse_label(name: str, label_type: str) -> Any:
    """Return the value that `format_value` turned into `name`."""
    if label_type == "bool":
        return name == "true"
    return int(get_label_key(name)) if label_type == "int" else float(name)
