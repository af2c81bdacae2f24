"""How a trained model reads an input: as plain lines, or as a table with its own columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from charrnn.config.schema import ColumnConfig, InputConfig, TaskConfig
from charrnn.data.sources import InMemoryText, Source, get_source_name
from charrnn.data.tables import conll
from charrnn.data.tables.base import get_format, is_table
from charrnn.data.tables.cells import format_tokens
from charrnn.data.tables.lines import has_labels, remove_labels
from charrnn.data.tables.table import Table
from charrnn.errors import InputError, SettingError, format_option


class TextBlock(NamedTuple):
    """The input texts of consecutive rows."""

    line_numbers: Sequence[int]
    texts: list[str]
    rows: list[Any]  # as in `Block`

    def count_characters(self) -> int:
        """Count the characters, plus an overhead per row so that empty rows fill a batch too."""
        return sum(map(len, self.texts)) + 8 * len(self.texts)


class InputLayout(NamedTuple):
    """A model's task and training columns, and the user's settings."""

    task_config: TaskConfig
    trained_columns: ColumnConfig
    requested_columns: tuple[str, ...]
    input_config: InputConfig

    @property
    def columns(self) -> tuple[str, ...]:
        return self.requested_columns or self.trained_columns.column or ("1",)

    @property
    def is_trained_on_table(self) -> bool:
        is_supervised = self.task_config.spec.is_supervised and not self.task_config.restore
        return is_supervised or self.trained_columns != ColumnConfig()

    def reads_as_table(self, source: Source) -> bool:
        """Return whether `source` is read as a table rather than as plain lines.

        A model trained on plain text reads CSV and JSON as text, unless a column or format is set.
        """
        if self.requested_columns:
            if self.input_config.input_format == "lines":
                raise SettingError(
                    f"use {format_option('column')} or "
                    f"{format_option('input_format', 'lines')}, not both"
                )
            return True
        if self.is_trained_on_table and is_table(source, self.input_config):
            return True
        return _is_explicit_table(source, self.input_config)

    def open_table(self, source: Source, keeps_rows: bool = False) -> Table:
        """Open `source`, with `keeps_rows` as for `Table`. Plain lines form a one-column table."""
        if not self.reads_as_table(source):
            lines_config = replace(self.input_config, input_format="lines")
            return Table(source, lines_config, ["1"])
        hint = self.trained_columns.target_column or self.trained_columns.label_column
        columns = self.columns
        is_conll = get_format(source, self.input_config) in conll.FORMATS
        if is_conll and not (self.requested_columns or conll.is_column(columns[0])):
            columns = (conll.TOKEN_COLUMN,)  # the model was trained on another format
        table = Table(source, self.input_config, columns, keeps_rows=keeps_rows, header_hint=hint)
        if not (self.requested_columns or self.is_trained_on_table):
            table.require_one_column()
        return table

    def read_texts(self, table: Table) -> Iterator[TextBlock]:
        """Yield every row's input text, as it arrives. fastText labels are removed from lines.

        A word tagger's texts are left as they are, because its results have offsets into them.
        """
        spec = self.task_config.spec
        may_have_labels = table.format == "lines" and spec.is_supervised
        for block in table:
            texts = table.format_texts(block)
            if spec.has_word_targets and len(block.values) == 1:
                texts = list(map(format_tokens, block.values[0]))
            elif may_have_labels and has_labels("\n".join(texts)):
                texts = list(map(remove_labels, texts))
            yield TextBlock(block.line_numbers, texts, block.rows)


def require_plain_text(source: Source, input_config: InputConfig) -> None:
    """Raise `InputError` if `source` is a binary table, or one whose format was set explicitly."""
    if _is_explicit_table(source, input_config):
        raise InputError(
            f"{get_source_name(source)} is a table; select its text column with "
            f"{format_option('column')}"
        )


def _is_explicit_table(source: Source, input_config: InputConfig) -> bool:
    is_named = bool(input_config.input_format) or isinstance(source, InMemoryText)
    is_binary = get_format(source, input_config) in ("parquet", "xlsx")
    return is_binary or (is_named and is_table(source, input_config))
