"""A training run's data with its validation split, and the loader for plain-text inputs."""

import bisect
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from charrnn.arrays import Bools, Ints
from charrnn.config.schema import ColumnConfig, InputConfig, TaskConfig, TextFormat, TrainingConfig
from charrnn.data import splits
from charrnn.data.corpus import Corpus
from charrnn.data.reader import TextReader
from charrnn.data.records import RecordParser, is_list_like
from charrnn.data.sources import STDIN, Source, get_source_name, is_regular_file
from charrnn.data.spans import NO_SPANS, Spans
from charrnn.data.tables.base import is_table, make_row_error
from charrnn.data.tables.inputs import require_plain_text
from charrnn.data.vocabulary import CodePoints, Vocabulary
from charrnn.errors import InputError, format_option

MIN_TRAINING_CHARACTERS = 20
MIN_VALIDATION_CHARACTERS = 250  # a loss measured on fewer is mostly noise

_FASTA_PATTERN = re.compile(r">.*\n[A-Za-z*-]{20,}\n")
_logger = logging.getLogger(__name__)


class ExampleTable(NamedTuple):
    """The per-row data of a dataset of examples. The rows' texts are in the corpus."""

    row_spans: Spans  # each row's text, with its end mark
    targets: list[str]
    line_numbers: list[int]  # in each row's source
    cache: dict[str, Any]  # values that tasks compute from the rows
    input_row_count: int = 0  # rows from this index on come from the `val` option
    columns: ColumnConfig | None = None  # with default columns replaced by their header names
    label_type: str = "str"
    task_config: TaskConfig | None = None  # with the options that were inferred from the rows

    def find_rows(self, indices: Ints) -> Ints:
        """Return the row that contains each of the corpus `indices`."""
        return np.searchsorted(self.row_spans.starts, indices, "right") - 1


EMPTY_TABLE = ExampleTable(NO_SPANS, [], [], {})


@dataclass(frozen=True)
class Dataset:
    """A corpus, divided into a training set and a validation (held-out) set."""

    corpus: Corpus
    text_format: TextFormat
    training_spans: Spans
    validation_spans: Spans
    record_count: int
    max_record_length: int  # without the end mark
    sources: Sequence[Source] = ()  # one for each of `corpus.files`
    table: ExampleTable = EMPTY_TABLE

    def build_vocabulary(
        self, min_count: int, base: Vocabulary | None = None, excluded: Spans = NO_SPANS
    ) -> Vocabulary:
        """Extend `base` with the characters that occur `min_count` times outside `excluded`."""
        excluded_codes = self.corpus.codes[excluded.get_all_indices()[0]]
        counts = self.corpus.counts - np.bincount(excluded_codes, None, len(self.corpus.counts))
        frequent_points = self.corpus.alphabet[counts >= min_count]
        characters = set(map(chr, frequent_points)) - {RecordParser(self.text_format).end_mark}
        if not characters:
            raise InputError(
                f"no character occurs {min_count:,} times; lower {format_option('min_count')}"
            )
        return Vocabulary.from_characters(characters, self.text_format, base)

    def contains_text(self, text: str) -> bool:
        """Return whether the corpus contains `text`.

        A leading end mark in `text` also matches the start of the corpus, as for the first record.
        """
        prefix = RecordParser(self.text_format).end_mark + self.corpus.get_text(0, len(text) - 1)
        return text == prefix or self.corpus.find_text(text) >= 0

    def get_span_code_points(self, spans: Spans, start: int, stop: int) -> tuple[CodePoints, Bools]:
        """Return characters [`start`, `stop`) of the concatenated `spans`, and a start mask."""
        indices, is_start = spans.get_indices(start, stop)
        return self.corpus.get_code_points(indices), is_start

    def get_row_text(self, row: int) -> str:
        """Return the text of `row`, without its end mark."""
        start, length = (int(array[row]) for array in self.table.row_spans)
        return self.corpus.get_text(start, start + length - 1)

    def get_pair(self, row: int) -> tuple[str, str]:
        """Return the text and the target of `row`."""
        return self.get_row_text(row), self.table.targets[row]

    @property
    def training_rows(self) -> Ints:
        return self.table.find_rows(self.training_spans.starts)

    @property
    def validation_rows(self) -> Ints:
        return self.table.find_rows(self.validation_spans.starts)

    def replace_split(self, is_validation: Bools) -> "Dataset":
        """Return a copy with another split. `is_validation` has an element for each row."""
        rows = self.table.row_spans
        return replace(
            self,
            training_spans=rows.select(~is_validation),
            validation_spans=rows.select(is_validation),
        )

    def locate_row(self, row: int) -> tuple[Source, int]:
        """Return the source and the line number of `row`."""
        file_stops = [file.stop for file in self.corpus.files]
        source = self.sources[bisect.bisect_right(file_stops, self.table.row_spans.starts[row])]
        return source, self.table.line_numbers[row]

    def make_input_error(self, row: int, cause: str) -> InputError:
        """Return an error that names the source and line of `row`, followed by `cause`."""
        return make_row_error(*self.locate_row(row), cause)

    def format_location(self, start: int, stop: int, input_config: InputConfig) -> str:
        """Return the file and line of the span [`start`, `stop`), which is within one record.

        A record number replaces the line number if the source cannot be read again.
        """
        file_bounds = [0, *(file.stop for file in self.corpus.files)]
        file_index = bisect.bisect_right(file_bounds, start) - 1
        source = self.sources[file_index]
        parser = RecordParser(self.text_format)
        span_text = self.corpus.get_text(start, stop).removesuffix(parser.end_mark)
        start += len(span_text) - len(span_text.lstrip("\n"))
        # The corpus omits the separators between records, so line numbers come from the file.
        if (
            parser.has_records
            and isinstance(source, str)
            and source != STDIN
            and is_regular_file(source)
        ):
            with suppress(InputError):
                chunks = TextReader(self.text_format, input_config).read_chunks(source)
                if line_number := _find_line_number(span_text.strip(), chunks):
                    return f"{source}, line {line_number:,}"
        unit, delimiter = ("record", parser.end_mark) if parser.has_records else ("line", "\n")
        delimiters = self.corpus.find_character(delimiter, file_bounds[file_index], start)
        return f"{get_source_name(source)}, {unit} {sum(map(len, delimiters)) + 1:,}"


def _find_line_number(text: str, chunks: Iterable[str]) -> int | None:
    """Return the 1-based line on which `text` first occurs in `chunks`, or None."""
    line_number = 1
    buffer = ""
    for chunk in chunks:
        line_number += buffer[: -len(text)].count("\n")
        buffer = buffer[-len(text) :] + chunk
        if (index := buffer.find(text)) >= 0:
            return line_number + buffer[:index].count("\n")
    return None


def load_dataset(
    sources: Sequence[Source],
    val_sources: Sequence[Source],
    text_format: TextFormat,
    input_config: InputConfig,
    training_config: TrainingConfig,
) -> Dataset:
    """Read plain-text `sources` for a language model.

    The validation set is `val_sources` if there are any. Otherwise it is split from `sources`, as
    `training_config.val_frac` and `training_config.val_from` specify.
    """
    all_sources = [*sources, *val_sources]
    if not text_format.bytes:
        for source in all_sources:
            require_plain_text(source, input_config)
    reader = TextReader(text_format, input_config)
    parser = RecordParser(text_format)
    corpus = Corpus()
    fraction = 0 if val_sources else training_config.val_frac
    is_from_end = training_config.val_from == "end"
    seed = training_config.seed
    splitter = splits.RecordSplitter(parser.end_mark, seed, 0 if is_from_end else fraction)

    texts = (parser.parse_chunks(reader.read_chunks(source)) for source in sources)
    files = corpus.add_files(map(splitter.observe_chunks, texts) if parser.has_records else texts)
    _check_training_text(files.total_length, sources, parser)
    if is_table(sources[0], input_config):
        _logger.info(
            f"this table is read as plain text; use {format_option('column', 'NAME')} to train on "
            "one column"
        )
    else:
        _log_format_hint(corpus.get_text(0, 1 << 16), parser, splitter.record_count)

    all_spans = files
    if parser.has_records:
        all_spans = splits.group_records(
            corpus, parser.end_mark, files.total_length, splitter.record_count
        )
        if is_from_end:
            validation_spans = splits.select_last_records(corpus, files, parser.end_mark, fraction)
        else:
            validation_spans = splitter.select_validation_spans()
    elif is_from_end:
        validation_spans = splits.select_file_ends(files, fraction)
    else:
        validation_spans = splits.sample_stratified_spans(corpus, files, fraction, seed)
    min_validation_size = MIN_VALIDATION_CHARACTERS if fraction is None else 1
    if fraction != 0 and validation_spans.total_length < min_validation_size:
        has_enough_text = files.total_length >= 20 * MIN_VALIDATION_CHARACTERS
        cause = "too few records" if parser.has_records and has_enough_text else "too little text"
        _logger.info(f"{cause} for a validation set; training without validation")
        validation_spans = NO_SPANS
    training_spans = all_spans.subtract_spans(validation_spans)
    if training_spans.total_length < MIN_TRAINING_CHARACTERS:
        raise InputError(
            f"{format_option('val_frac', fraction)} leaves {training_spans.total_length} "
            f"characters to train on, and the minimum is {MIN_TRAINING_CHARACTERS}; lower it"
        )

    if val_sources:
        validation_spans = corpus.add_files(
            parser.parse_chunks(reader.read_chunks(source)) for source in val_sources
        )
        _require_length(validation_spans.total_length, val_sources, 1)
    return Dataset(
        corpus,
        text_format,
        training_spans,
        validation_spans,
        splitter.record_count,
        splitter.max_record_length,
        all_sources,
    )


def _check_training_text(length: int, sources: Sequence[Source], parser: RecordParser) -> None:
    """Reject a text whose `length` is too short, and warn if the `ignore` option had no effect."""
    if (
        parser.ignore_filter
        and parser.ignore_filter.has_matched
        and length < MIN_TRAINING_CHARACTERS
    ):
        raise InputError(
            f"{format_option('ignore')} leaves {length} characters to train on, and the minimum "
            f"is {MIN_TRAINING_CHARACTERS}"
        )
    _require_length(length, sources, MIN_TRAINING_CHARACTERS)
    if parser.ignore_filter and not parser.ignore_filter.has_matched:
        _logger.warning(f"{format_option('ignore')} matches nothing in the text")


def _require_length(length: int, sources: Sequence[Source], min_length: int) -> None:
    name = get_source_name(sources[0]) if len(sources) == 1 else "the text"
    if length == 0:
        raise InputError(f"{name} is empty")
    if length < min_length:
        raise InputError(
            f"{name} is too short: training needs at least {min_length} characters, got {length}"
        )


def _log_format_hint(prefix: str, parser: RecordParser, record_count: int) -> None:
    """Suggest other record options if `prefix`, the start of the text, does not suit `parser`."""
    if not parser.has_records and _FASTA_PATTERN.match(prefix):
        _logger.info("this looks like FASTA; see docs/recipes.md#fasta to train on its sequences")
    elif not parser.has_records and is_list_like(prefix):
        _logger.info(
            f"this looks like a list; use {format_option('records', 'line')} to train on each "
            "line as a separate record"
        )
    elif record_count == 1:
        _logger.warning(
            f"the text is a single record; check {format_option('records')} or "
            f"{format_option('separator')}"
        )
