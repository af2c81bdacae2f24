"""Checks before training: an undeclared header, swapped or unused columns, and label spellings."""

import logging
from collections import Counter
from itertools import chain

from charrnn.data.example_reader import (
    Example,
    ExampleReader,
    make_number_error,
    parse_number,
    split_labels,
)
from charrnn.data.sources import Source, get_source_name
from charrnn.data.tables import conll
from charrnn.data.tables.base import PAIRS_FORMAT, fold_name
from charrnn.data.tables.header import COMMON_NAMES
from charrnn.data.tables.table import Table
from charrnn.errors import InputError, format_option, select_wording
from charrnn.tasks.registry import find_tasks

MIN_ROWS_FOR_INFERENCE = 10
MAX_NUMERIC_LABELS = 20  # more distinct numbers than this may be a quantity
MAX_NAME_LENGTH = 40  # of a column in an inferred header

_log = logging.getLogger(__name__)


def resolve_columns(reader: ExampleReader, examples: list[Example]) -> list[Example]:
    """Name the reader's default columns after the first table's header. Return the data rows."""
    table = reader.table
    columns = reader.columns
    if not (table and examples) or reader.task_config.restore or table.format == PAIRS_FORMAT:
        return examples
    if table.format in conll.FORMATS:
        return examples
    if table.header:
        reader.set_column_names([table.header[path.position] for path in table.paths])
    elif reader.task_config.spec.has_numeric_targets:
        examples = _remove_nonnumeric_header(reader, table, examples)
    elif (reader.has_labels or reader.has_label_sets) and table.format != "fasttext":
        examples = _remove_header(reader, table, examples)
    if reader.has_labels and not reader.has_label_sets:
        _reject_swapped_columns(table, examples)
    uses_defaults = not (columns.column or columns.target_column or columns.label_column)
    if uses_defaults and (unused_columns := table.get_column_names()[2:]):
        _log.warning(
            f"{get_source_name(table.source)} is read by its first two columns, so column "
            f"{' and '.join(unused_columns):.100} is unused; select columns with "
            f"{format_option('target_column')} and {format_option('column')}, which "
            + select_wording("can be repeated", "takes a list")
        )
    return examples


def _remove_header(reader: ExampleReader, table: Table, examples: list[Example]) -> list[Example]:
    """Return `examples` without the first if it is a header, and warn if it only may be one.

    It is a header if its label is unique, and either no other is or it has a common column name.
    """
    first = examples[0]
    targets = [example.target for example in examples]
    has_sets = reader.has_label_sets
    label_counts = Counter(chain.from_iterable(map(split_labels, targets)) if has_sets else targets)
    if label_counts[first.target] != 1 or len(label_counts) == len(examples):
        return examples
    is_only_unique = (
        Counter(label_counts.values())[1] == 1 and len(examples) >= MIN_ROWS_FOR_INFERENCE
    )
    is_certain = is_only_unique or not COMMON_NAMES.isdisjoint(map(fold_name, first[:2]))
    if is_certain and _use_as_header(reader, first):
        return examples[1:]
    _log.warning(
        f"the first row of {get_source_name(table.source)} has a unique label, {first.target!r}; "
        f"if it is a header, specify its names, as in {_format_column_option(first.text[:60])}"
    )
    return examples


def _remove_nonnumeric_header(
    reader: ExampleReader, table: Table, examples: list[Example]
) -> list[Example]:
    """Return `examples` without the first if its target is a column's name instead of a number."""
    first = examples[0]
    if parse_number(first.target) is not None:
        return examples
    if any(map(str.isalpha, first.target)) and _use_as_header(reader, first):
        return examples[1:]
    raise make_number_error(table.source, first.line_number, first.target)


def _use_as_header(reader: ExampleReader, first: Example) -> bool:
    """Name the reader's default columns after the cells of `first`. Return whether that worked."""
    if len(first.text) > MAX_NAME_LENGTH or reader.columns.column:
        return False
    reader.set_column_names([first.text, first.target])
    if reader.columns.column:
        _log.info(f"using the first row as a header: {first.text!r} and {first.target!r}")
    return bool(reader.columns.column)


def _reject_swapped_columns(table: Table, examples: list[Example]) -> None:
    """Raise `InputError` if nearly all labels are distinct while the texts repeat."""
    text_count = len({example.text for example in examples})
    label_count = len({example.target for example in examples})
    is_swapped = label_count >= 0.9 * len(examples) and text_count <= len(examples) / 2
    if is_swapped and len(examples) >= MIN_ROWS_FOR_INFERENCE and len(table.paths) == 2:
        names = table.get_column_names()
        text_name, label_name = (names[path.position] for path in table.paths)
        raise InputError(
            f"the columns of {get_source_name(table.source)} look swapped: {len(examples):,} rows "
            f"have {label_count:,} distinct labels, but {text_count:,} distinct texts; use "
            f"{_format_column_option(label_name)}, and {text_name!r} as the target or label column"
        )


def reject_numeric_labels(source: Source, labels: list[str]) -> None:
    """Raise `InputError` if `labels` are the values of a quantity, rather than class ids.

    Integers count as ids if they are nearly consecutive, or if they repeat on average.
    """
    distinct_labels = set(labels)
    numbers = [number for number in map(parse_number, distinct_labels) if number is not None]
    if not len(distinct_labels) == len(numbers) > MAX_NUMERIC_LABELS:
        return
    are_ids = all(map(float.is_integer, numbers)) and (
        max(numbers) - min(numbers) < 2 * len(numbers) or len(labels) >= 2 * len(numbers)
    )
    if not are_ids:
        task_name = find_tasks(lambda spec: spec.has_numeric_targets)[0]
        raise InputError(
            f"the targets of {get_source_name(source)} are {len(numbers):,} distinct numbers, from "
            f"{min(numbers):g} to {max(numbers):g}; to predict a number, use "
            f"{format_option('task', task_name)}. For class codes, prefix each with a letter"
        )


def _format_column_option(name: str) -> str:
    """Return the `column` option with the value `name`, quoted on the command line too."""
    return format_option("column", select_wording(repr(name), name))


def warn_of_label_spellings(source: Source, examples: list[Example]) -> None:
    """Log a warning if two labels of `examples` differ only in letter case."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(example.target for example in examples):
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            _log.warning(
                f"{get_source_name(source)} has both {first!r} and {name!r}, which are two labels"
            )
            return
