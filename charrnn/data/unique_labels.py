"""Keeps a label that only one row has out of the model file, unless such labels are categories."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from charrnn.data.example_reader import Example, join_labels, split_labels
from charrnn.data.sources import Source
from charrnn.data.tables.base import format_location
from charrnn.errors import InputError, format_option

MAX_UNIQUE_LENGTH = 3  # characters of a stored string that only one row has
# Rare labels are categories if they recur. The Good-Turing estimate of how many further rows will
# have one of the one-row labels is the number of rows whose label has two. It must reach all of:
MIN_RECURRENCE_COUNT = 6
MIN_RECURRENCES_PER_LABEL = 0.25
MIN_RECURRENCES_PER_ROW = 0.01
MAX_SKIPPED_FRACTION = 0.1  # of the rows; beyond it the table is refused

_log = logging.getLogger(__name__)


def skip_unique_labels(
    sources: Sequence[Source],
    examples_by_source: Sequence[list[Example]],
    known_labels: Sequence[str],
    is_resuming: bool,
    has_label_sets: bool = False,
) -> list[list[Example]]:
    """Return each source's examples without those whose label must not be stored.

    Duplicate rows count once. A resumed run skips the rows whose labels it did not store.
    If `has_label_sets`, such a label is removed from its row, which is kept if it has another.
    """

    def list_labels(target: str) -> list[str]:
        return split_labels(target) if has_label_sets else [target]

    examples = list(chain.from_iterable(examples_by_source))
    distinct_pairs = {(row.text, name) for row in examples for name in list_labels(row.target)}
    row_counts = Counter(name for _, name in distinct_pairs)
    unique_labels = {
        name for name, count in row_counts.items() if count == 1 and len(name) > MAX_UNIQUE_LENGTH
    } - set(known_labels)
    if not unique_labels or (not is_resuming and _has_recurring_rare_labels(row_counts)):
        return list(examples_by_source)
    source, line_number = next(
        (source, row.line_number)
        for source, rows in zip(sources, examples_by_source, strict=True)
        for row in rows
        if unique_labels.intersection(list_labels(row.target))
    )
    skipped_count = sum(not unique_labels.isdisjoint(list_labels(row.target)) for row in examples)
    summary = (
        f"{skipped_count:,} of {len(examples):,} rows with a label that no other row has; "
        f"the first is {format_location(source, line_number)}. "
        "A model file would store such labels verbatim"
    )
    option = format_option("keep_unique_labels", True)
    if not is_resuming and skipped_count > MAX_SKIPPED_FRACTION * len(examples):
        raise InputError(
            f"found {summary}. Check that the label column is correct, and set {option} if it is"
        )
    if has_label_sets:
        _log.warning(f"removed labels from {summary}; {option} keeps them")
        return [
            [
                row._replace(target=join_labels(labels))
                for row in rows
                if (labels := set(split_labels(row.target)) - unique_labels)
                or not row.target.strip()
            ]
            for rows in examples_by_source
        ]
    _log.warning(f"skipped {summary}; {option} keeps them")
    return [[row for row in rows if row.target not in unique_labels] for rows in examples_by_source]


def _has_recurring_rare_labels(row_counts: Counter[str]) -> bool:
    """Return whether labels with two rows are frequent. `row_counts` is keyed by label."""
    label_counts = Counter(row_counts.values())
    return 2 * label_counts[2] >= max(
        MIN_RECURRENCE_COUNT,
        MIN_RECURRENCES_PER_LABEL * label_counts[1],
        MIN_RECURRENCES_PER_ROW * row_counts.total(),
    )
