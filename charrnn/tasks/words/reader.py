"""Reads a tagger's examples, and infers whether they tag characters, words or spans."""

import logging
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any

from charrnn.data.example_reader import ExampleBlock, ExampleReader
from charrnn.data.examples import tokenize_target
from charrnn.data.sources import Source, get_source_name
from charrnn.data.tables import conll
from charrnn.data.tables.base import (
    find_column,
    format_location,
    get_format,
)
from charrnn.data.tables.cells import format_column, format_tokens
from charrnn.data.tables.table import Block, Table
from charrnn.errors import InputError, SettingError, format_option
from charrnn.tasks.words import bio
from charrnn.tasks.words.bio import Span
from charrnn.tasks.words.tokenizer import locate_tokens

SPAN_COLUMNS = "text", "spans"
MIN_ALIGNED_FRACTION = 0.9  # of the rows, for a table to be inferred to have a tag for each word


@dataclass
class _RowTally:
    """The number of rows that a warning concerns, and a description of the first."""

    count: int = 0
    first_description: str = ""

    def add_row(self, description: str) -> None:
        self.count += 1
        self.first_description = self.first_description or description

    def format_count(self) -> str:
        return f"{self.count:,} {'row' if self.count == 1 else 'rows'}"


class TagReader(ExampleReader):
    """If `task_config.tag_unit` is None, the first block of rows sets it.

    For words and spans, an example's target has one tag for each token, and spans are in BIO.
    Rows with an invalid target, such as overlapping spans, are skipped and counted.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._invalid_rows = _RowTally()
        self._misaligned_rows = _RowTally()  # with a span that starts or ends within a token
        self._invalid_indices: set[int] = set()  # in the latest block

    def open_table(
        self, source: Source, keeps_rows: bool = False, is_target_optional: bool = False
    ) -> Table:
        if get_format(source, self._input_config) in conll.FORMATS:
            self.table = self._open_conll(source, is_target_optional)
            return self.table
        table = super().open_table(source, keeps_rows, is_target_optional)
        uses_defaults = not (self.columns.column or self.columns.target_column)
        if uses_defaults and self.task_config.tag_unit in (None, "span"):
            paths = [find_column(table.header or (), name) for name in SPAN_COLUMNS]
            if table.is_json and all(paths):
                table.paths = list(filter(None, paths))
                self.columns = replace(
                    self.columns, column=SPAN_COLUMNS[:1], target_column=SPAN_COLUMNS[1]
                )
                self.task_config = replace(self.task_config, tag_unit="span")
        return table

    def _open_conll(self, source: Source, is_target_optional: bool) -> Table:
        """Open `source` for its tokens and tags. The default tags are UPOS or the last field."""
        is_new_model = not self._known_labels
        if self.task_config.tag_unit == "char":
            raise InputError(
                f"{get_source_name(source)} has a tag for each word, but this model tags characters"
            )
        self.task_config = replace(self.task_config, tag_unit=self.task_config.tag_unit or "word")
        inputs, target = self.columns.column or ("1",), self.columns.target_column
        if not (is_new_model or conll.is_column(inputs[0])):  # trained on another format
            inputs, target = ("1",), None
        table = Table(source, self._input_config, inputs)
        if conll.is_numbered_field(target) and (table.format == "conllu" or table.width == 2):
            target = None  # the model was trained on CoNLL with other fields
        target = target or str(conll.get_tag_index(table.format, table.width, None) + 1)
        if is_target_optional:
            table.add_column_if_present(target)
        elif not table.is_empty:
            table.add_column(target)
            # `predict` fills in this field. A model of two fields takes any file's last one.
            if is_new_model and table.width > 2 and not self.table:
                name = table.get_column_names()[table.paths[-1].position]
                self.columns = replace(self.columns, target_column=None if name == "upos" else name)
        return table

    def convert_block(self, table: Table, block: Block) -> ExampleBlock:
        if self.task_config.tag_unit is None:
            tag_unit = _infer_tag_unit(block, self.task_config.target_separator)
            self.task_config = replace(self.task_config, tag_unit=tag_unit)
        if self.task_config.tag_unit == "char":
            return super().convert_block(table, block)
        if len(self.columns.column) > 1:
            raise SettingError(f"a word tagger reads one {format_option('column')}")
        table.format_texts(block)  # rejects a NUL or a lone surrogate
        # Offsets count the characters of a text before it is normalized.
        texts = list(map(format_tokens, block.values[0]))
        targets = [""] * len(texts)
        self._invalid_indices = set()
        if len(block.values) > 1:
            for index, line_number in enumerate(block.line_numbers):
                value = block.values[1][index]
                try:
                    tags = self._parse_tags(table, line_number, texts[index], value)
                    targets[index] = bio.join_tags(tags)
                except ValueError as error:
                    location = format_location(table.source, line_number)
                    self._invalid_rows.add_row(f"{location}: {error}")
                    self._invalid_indices.add(index)
        texts = [text.strip() for text in format_column(texts)]
        return ExampleBlock(texts, format_column(targets), block.line_numbers)

    def skip_incomplete_rows(
        self, table: Table, block: Block, examples: ExampleBlock
    ) -> ExampleBlock:
        if self._invalid_indices:  # they are counted already
            is_valid = [index not in self._invalid_indices for index in range(len(block.rows))]
            examples = examples.select_rows(is_valid)
            block = Block(examples.line_numbers, [], list(compress(block.rows, is_valid)))
        return super().skip_incomplete_rows(table, block, examples)

    def _parse_tags(self, table: Table, line_number: int, text: str, value: Any) -> list[str]:
        """Return a tag for each token of `text`, or none if the target `value` is missing.

        Raise a ValueError if `value` is invalid.
        """
        tag_unit = self.task_config.tag_unit
        if not text.strip():
            return []
        if _is_span_list(value) or (value == [] and tag_unit == "span"):
            spans = _parse_spans(value, text)
        else:
            tags = _split_target(value, self.task_config.target_separator)
            is_unannotated = table.format in conll.FORMATS and set(tags) == {conll.EMPTY_FIELD}
            if not tags or (is_unannotated and self.columns.target_column not in ("feats", "misc")):
                return []
            if len(tags) != (word_count := len(text.split())):
                raise ValueError(f"there are {len(tags):,} tags for {word_count:,} words")
            tags = bio.convert_to_bio(tags)
            if tag_unit != "span":
                return tags
            if set(tags) != {bio.OUTSIDE} and not bio.is_bio(tags):
                raise ValueError(f"a model of spans needs spans or BIO tags, got {tags!r:.60}")
            spans = bio.extract_character_spans(tags, locate_tokens(text, "word"))
        bounds = locate_tokens(text, tag_unit)
        tags = bio.encode_character_spans(spans, bounds)
        encoded_spans = bio.extract_character_spans(tags, bounds)
        if [text[start:end] for start, end, _ in encoded_spans] != [
            text[start:end].strip() for start, end, _ in spans
        ]:
            self._misaligned_rows.add_row(format_location(table.source, line_number))
        return tags

    def warn_of_skipped_rows(self) -> None:
        super().warn_of_skipped_rows()
        for rows, message in (
            (self._invalid_rows, "skipped {} with an invalid target; the first is {}"),
            (self._misaligned_rows, "extended spans to whole tokens in {}; the first is {}"),
        ):
            if rows.count:
                warning = message.format(rows.format_count(), rows.first_description)
                logging.getLogger(__name__).warning(warning)


def _is_span_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)


def _split_target(value: Any, separator: str | None) -> list[str]:
    """Return the tags in a cell: a list's items, or else its text split at `separator`."""
    if isinstance(value, list):
        return [tag.strip() or conll.EMPTY_FIELD for tag in format_column(value)]
    (target,) = format_column([value])
    return list(tokenize_target(target, separator)) if separator else target.split()


def _parse_spans(items: list[Any], text: str) -> list[Span]:
    """Return the sorted character spans of `text`. Raise a ValueError if `items` are invalid."""
    spans = []
    for item in items:
        match item:
            case {"start": int(start), "end": int(end), "label": str() | int() as label} | [
                int(start),
                int(end),
                str() | int() as label,
            ] if str(label).strip():
                spans.append(Span(start, end, str(label).strip()))
            case _:
                raise ValueError(
                    f"a span needs integers start and end, and a label, got {item!r:.80}"
                )
        if not 0 <= start < end <= len(text):
            raise ValueError(
                f"a span needs 0 <= start < end <= {len(text):,}, the text's length, "
                f"got start {start:,} and end {end:,}"
            )
    spans = sorted(set(spans))
    for first, second in pairwise(spans):
        if second.start < first.end:
            raise ValueError(f"the spans {tuple(first)!r:.60} and {tuple(second)!r:.60} overlap")
    return spans


def _infer_tag_unit(block: Block, separator: str | None) -> str:
    """Return "span", "word" or "char" for a `block` of a text column and a target column."""
    if len(block.values) != 2:
        return "char"
    text_values, target_values = block.values
    if any(map(_is_span_list, target_values)):
        return "span"
    texts = list(map(format_tokens, text_values))
    rows = [
        (text.split(), tags)
        for text, value in zip(texts, target_values, strict=True)
        if text.strip() and (tags := _split_target(value, separator))
    ]
    aligned_count = sum(len(words) == len(tags) for words, tags in rows)
    has_sentences = any(len(words) > 1 for words, _ in rows)
    if not has_sentences or aligned_count < MIN_ALIGNED_FRACTION * len(rows):
        return "char"
    if separator or any(isinstance(value, list) for value in (*text_values, *target_values)):
        return "word"
    # A corrected text has about as many distinct words as its input, and a tag set has few.
    distinct_words = {word for words, _ in rows for word in words}
    distinct_tags = {tag for _, tags in rows for tag in tags}
    is_tag_set = 2 * len(distinct_tags) <= len(distinct_words)
    # A mask such as "xxx xx" has few distinct words too, but a symbol for each character.
    mask_count = sum(list(map(len, words)) == list(map(len, tags)) for words, tags in rows)
    return "word" if is_tag_set and 2 * mask_count < len(rows) else "char"
