"""A reader of supervised examples, from the rows of tables or from passages to restore."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

from charrnn.config.schema import ColumnConfig, InputConfig, TaskConfig, TextFormat
from charrnn.data import restore
from charrnn.data.reader import TextReader
from charrnn.data.sources import Source
from charrnn.data.tables.base import (
    PAIRS_FORMAT,
    fold_name,
    format_location,
    get_format,
    is_column_number,
    make_row_error,
)
from charrnn.data.tables.cells import format_column, get_label_key
from charrnn.data.tables.inputs import require_plain_text
from charrnn.data.tables.table import Block, Table
from charrnn.errors import InputError, NotTextError, format_option

LABEL_SEPARATOR = "\t"  # between the sorted labels of a set. By itself it is the empty set
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_MISSING_NUMBERS = {"NA", "N/A", "#N/A", "NaN", "nan"}

_log = logging.getLogger(__name__)


def parse_number(text: str) -> float | None:
    """Return the finite decimal number that `text` spells, or None."""
    return number if _NUMBER.fullmatch(text) and math.isfinite(number := float(text)) else None


def make_number_error(source: Source, line_number: int, cell: str) -> InputError:
    """Return the error for the target `cell`, which `parse_number` rejected."""
    cause = f"the target {cell!r:.60} is not a finite number, such as -1.5 or 2e6"
    if line_number == 1:
        cause += (
            f"; if the row is a header, name its columns with {format_option('column')} "
            f"and {format_option('target_column')}"
        )
    return make_row_error(source, line_number, cause)


def join_labels(labels: Iterable[str]) -> str:
    """Return the target that represents the set of `labels`."""
    return LABEL_SEPARATOR.join(sorted(set(labels) - {""})) or LABEL_SEPARATOR


def split_labels(target: str) -> list[str]:
    """Return the labels of `target`, which `join_labels` or a prediction gave."""
    return [label for label in target.split(LABEL_SEPARATOR) if label]


class Example(NamedTuple):
    """An input text, its target and its line number in the source."""

    text: str
    target: str  # or its label; "" where there is neither
    line_number: int


class ExampleBlock(NamedTuple):
    """Examples by column, which costs less for each row."""

    texts: list[str]
    targets: list[str]
    line_numbers: Sequence[int]

    def count_characters(self) -> int:
        """Count the characters of the texts, plus one end-of-text token for each."""
        return sum(map(len, self.texts)) + len(self.texts)

    def select_rows(self, mask: Sequence[bool]) -> "ExampleBlock":
        columns: list[list[Any]] = [list(compress(column, mask)) for column in self]
        return ExampleBlock(*columns)


class ExampleReader:
    """Reads examples, and skips and counts rows with an empty text or target across all sources.

    `known_labels` are a model's. A label that differs from one only as "1.0" does from "1" gets
    that spelling. `infers_layout` and `header_hint` are as for `Table`. With `infers_label_sets`,
    a list of several labels or none changes `task_config` to multi-label classification.
    """

    def __init__(
        self,
        task_config: TaskConfig,
        columns: ColumnConfig,
        input_config: InputConfig,
        known_labels: Sequence[str] = (),
        infers_layout: bool = True,
        header_hint: str | None = None,
        infers_label_sets: bool = False,
    ) -> None:
        self.task_config = task_config
        self.columns = columns
        self._input_config = input_config
        self.has_labels = task_config.spec.has_label_targets or bool(columns.label_column)
        self._infers_label_sets = infers_label_sets
        self.allows_header_row = False  # if True, the caller checks a numeric target on line 1
        self.table: Table | None = None  # the latest that was opened
        self._infers_layout = infers_layout
        self._header_hint = header_hint
        self._spellings = {get_label_key(name): name for name in reversed(known_labels)}
        self._known_labels = set(known_labels)
        self._label_types: set[str] = set()
        self._input_column_count = 1  # of that table's columns
        self._skipped_count = 0
        self._first_skipped_location = ""

    @property
    def has_label_sets(self) -> bool:
        return self.task_config.spec.has_label_sets

    @property
    def label_type(self) -> str:
        """The Python type of the labels so far: "int", "float", "bool" or "str"."""
        types = self._label_types
        if types == {"int", "float"}:
            return "float"
        return min(types) if len(types) == 1 else "str"

    def read_examples(self, source: Source) -> Iterator[Example]:
        """Yield the complete examples in `source`."""
        try:
            if self.task_config.restore and get_format(source, self._input_config) != PAIRS_FORMAT:
                yield from self._read_passages(source)
                return
            for block in self.read_blocks(source):
                yield from map(Example, *block)
        except NotTextError as error:
            raise NotTextError(str(error)) from None  # byte mode is no remedy for a table

    def read_blocks(self, source: Source) -> Iterator[ExampleBlock]:
        """Yield a table's complete rows."""
        table = self.open_table(source)
        for block in table:
            yield self.skip_incomplete_rows(table, block, self.convert_block(table, block))

    def get_complete_row_mask(self, examples: ExampleBlock) -> list[bool]:
        """Return for each of `examples` whether it has a text and, if required, a target."""
        mask = list(map(bool, map(str.strip, examples.texts)))
        if self._get_target_column() and not all(examples.targets):
            return [
                is_complete and bool(target)
                for is_complete, target in zip(mask, examples.targets, strict=True)
            ]
        return mask

    def skip_incomplete_rows(
        self, table: Table, block: Block, examples: ExampleBlock
    ) -> ExampleBlock:
        """Return the complete ones of `block`'s examples, and count the others."""
        if not all(mask := self.get_complete_row_mask(examples)):
            for is_complete, line_number, row in zip(
                mask, block.line_numbers, block.rows, strict=True
            ):
                if not (is_complete or table.is_blank(row)):
                    self._skipped_count += 1
                    location = format_location(table.source, line_number)
                    self._first_skipped_location = self._first_skipped_location or location
        return examples.select_rows(mask)

    def warn_of_skipped_rows(self) -> None:
        if count := self._skipped_count:
            noun = "rows" if count > 1 else "row"
            _log.warning(
                f"skipped {count:,} {noun} with an empty text or target; "
                f"the first is {self._first_skipped_location}"
            )

    def set_column_names(self, names: Sequence[str]) -> None:
        """Replace the default columns by the header's `names` for the text and the target.

        The model then finds them in any table. Names that could be misread are not used.
        """
        header = list(map(fold_name, (self.table and self.table.header) or names))
        if all(name.strip() and not is_column_number(name) for name in names) and all(
            header.count(fold_name(name)) == 1 for name in names
        ):
            inputs = self.columns.column or (names[0].strip(),)
            self.columns = replace(self.columns, column=inputs)
            if self.task_config.spec.is_supervised and not self.columns.target_column:
                self.columns = replace(self.columns, target_column=names[-1].strip())

    def _get_target_column(self) -> str | None:
        is_generating = not self.task_config.spec.is_supervised
        return self.columns.label_column if is_generating else self.columns.target_column or "2"

    def open_table(
        self, source: Source, keeps_rows: bool = False, is_target_optional: bool = False
    ) -> Table:
        """Open `source` for the input columns, followed by any target column.

        With `is_target_optional`, the table may lack the target. `keeps_rows` is as for `Table`.
        """
        task_config = self.task_config
        inputs = self.columns.column or ("1",)
        target = self._get_target_column()
        if get_format(source, self._input_config) == PAIRS_FORMAT:
            inputs = ("1",)
            target = target and "2"
        is_lexicon = task_config.spec.reads_lexicons and task_config.target_separator == " "
        self.table = table = Table(
            source,
            self._input_config,
            inputs if is_target_optional or not target else [*inputs, target],
            keeps_rows=keeps_rows or is_target_optional,
            header_hint=target or self._header_hint,
            infers_layout=self._infers_layout,
            may_be_lexicon=is_lexicon,
        )
        if target and is_target_optional:
            table.add_column_if_present(target)
        if not (self.columns.column or target or self._header_hint or table.format == PAIRS_FORMAT):
            table.require_one_column()
        self._input_column_count = len(inputs)
        if target and table.paths[len(inputs) :] and table.paths[-1] in table.paths[:-1]:
            raise InputError(
                f"column {target} cannot be both the text and the target; "
                f"select the text with {format_option('column')}"
            )
        return table

    def convert_block(self, table: Table, block: Block) -> ExampleBlock:
        """Return an example for every row of the latest table's `block`, complete or not."""
        task_config = self.task_config
        input_column_count = self._input_column_count
        texts = table.format_texts(block, slice(input_column_count))
        # Where each character has a tag, the spaces at the ends count too.
        if input_column_count == 1 and not (
            task_config.spec.has_aligned_targets and task_config.target_separator
        ):
            texts = list(map(str.strip, texts))
        targets = [""] * len(texts)
        if len(block.values) > input_column_count:
            separator = task_config.target_separator or " "
            targets = table.format_texts(block, slice(input_column_count, None), separator)
            targets = list(map(str.strip, targets))
            if task_config.spec.has_numeric_targets:
                targets = self._check_numbers(table, block, targets)
            elif self.has_labels or self.has_label_sets:
                targets = self._convert_labels(table, block, targets)
        return ExampleBlock(texts, targets, block.line_numbers)

    def _check_numbers(self, table: Table, block: Block, cells: list[str]) -> list[str]:
        """Return `cells` with "" for each missing value. Raise an InputError for a non-number."""
        cells = ["" if cell in _MISSING_NUMBERS else cell for cell in cells]
        for line_number, cell in zip(block.line_numbers, cells, strict=True):
            may_be_header = self.allows_header_row and line_number == 1 and not table.header
            if cell and not may_be_header and parse_number(cell) is None:
                raise make_number_error(table.source, line_number, cell)
        return cells

    def _convert_labels(self, table: Table, block: Block, cells: list[str]) -> list[str]:
        """Return the canonical label, or set of labels, of each of `block`'s target `cells`."""
        self._check_label_values(table, block)
        if not self.has_label_sets:
            names = {name: self._normalize_label(table, name) for name in dict.fromkeys(cells)}
            return list(map(names.__getitem__, cells))
        separator = self.task_config.target_separator or LABEL_SEPARATOR
        targets = []
        for value, cell in zip(block.values[-1], cells, strict=True):
            is_list = isinstance(value, list)
            items = format_column(value) if is_list else cell.split(separator)
            labels = [
                self._normalize_label(table, name.strip())
                for item in items
                for name in item.split(LABEL_SEPARATOR)
            ]
            # An empty list is the empty set, whereas an empty cell is a missing target.
            targets.append(join_labels(labels) if value == [] or any(labels) else "")
        return targets

    def _check_label_values(self, table: Table, block: Block) -> None:
        """Record the types of the labels in `block`, and whether a row has a set of them."""
        values = block.values[-1]
        if set(map(type, values)) == {str}:
            self._label_types.add("str")
            return
        for line_number, value in zip(block.line_numbers, values, strict=True):
            items = value if isinstance(value, list) else [value]
            if len(items) != 1 and self._infers_label_sets and not self.has_label_sets:
                self.task_config = replace(self.task_config, target_separator=LABEL_SEPARATOR)
            elif len(items) > 1 and not self.has_label_sets:
                cause = "the row has several labels, and this model has one for each row"
                raise make_row_error(table.source, line_number, cause)
            self._label_types.update(filter(None, map(_get_type_name, items)))

    def _normalize_label(self, table: Table, name: str) -> str:
        """Return the label's canonical spelling, or "" if `name` marks a missing value."""
        if name in self._known_labels:
            return name
        if name in table.missing_markers:
            return ""
        return self._spellings.setdefault(get_label_key(name), name)

    def _read_passages(self, source: Source) -> Iterator[Example]:
        """Yield each passage as a target, whose input is the passage without its marks."""
        passages: Iterable[tuple[int, str]]
        if self.columns.column:
            table = Table(
                source, self._input_config, self.columns.column, infers_layout=self._infers_layout
            )
            passages = (
                (line_number, passage)
                for block in table
                for line_number, text in zip(
                    block.line_numbers, table.format_texts(block), strict=True
                )
                for _, passage in restore.split_passages([text])
            )
        else:
            require_plain_text(source, self._input_config)
            lines = "".join(TextReader(TextFormat(), self._input_config).read_chunks(source)).split(
                "\n"
            )
            passages = restore.split_passages(lines)
        strip = restore.FeatureStripper(self.task_config.restored_features).strip_features
        return (
            Example(stripped, text, line_number)
            for line_number, text in passages
            if (stripped := strip(text))
        )


def _get_type_name(value: Any) -> str | None:
    """Return the label type of `value`, or None if it is missing.

    An integral float counts as "int", because pandas stores integers as floats if one is missing.
    """
    if isinstance(value, float):
        if value != value:
            return None
        return "int" if value.is_integer() else "float"
    if value is None:
        return None
    return type(value).__name__ if isinstance(value, int) else "str"
