"""Datasets of (text, target) examples: loading, normalization and the validation split."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Ints, Keys
from charrnn.config.schema import ColumnConfig, InputConfig, TaskConfig, TextFormat, TrainingConfig
from charrnn.data.column_checks import (
    reject_numeric_labels,
    resolve_columns,
    warn_of_label_spellings,
)
from charrnn.data.corpus import Corpus
from charrnn.data.dataset import Dataset, ExampleTable
from charrnn.data.normalization import Normalization
from charrnn.data.sources import Source, get_source_name
from charrnn.data.spans import NO_SPANS, Spans
from charrnn.data.unique_labels import skip_unique_labels
from charrnn.errors import InputError, format_option

# The default validation set has 5% of the rows, clamped to these bounds and then to 10%.
PREFERRED_MIN_VALIDATION_ROWS = 150
MAX_VALIDATION_ROWS = 2000
# If that is fewer rows than this, there is no validation set.
MIN_VALIDATION_ROWS = 40

_ROWS_PER_CHUNK = 10_000


def tokenize_target(target: str, separator: str | None) -> Sequence[str]:
    """Return the stripped, non-empty tokens of `target`. With no `separator`, its characters."""
    if not separator:
        return target
    return [token for token in map(str.strip, target.split(separator)) if token]


def load_examples(
    sources: Sequence[Source],
    val_sources: Sequence[Source],
    task_config: TaskConfig,
    columns: ColumnConfig,
    input_config: InputConfig,
    training_config: TrainingConfig,
    known_labels: Sequence[str] = (),
    is_resuming: bool = False,
    infers_layout: bool = True,
    keeps_unique_labels: bool = False,
) -> Dataset:
    """Read the examples in `sources`, and split off a validation set unless `val_sources` is one.

    `known_labels` are the labels of the model being fine-tuned. If `is_resuming`, `columns` were
    resolved by the original run and are not checked against the rows again.
    """
    all_sources = [*sources, *val_sources]
    corpus = Corpus()
    texts: list[str] = []
    targets: list[str] = []
    line_numbers: list[int] = []
    row_counts = []
    is_new_classifier = task_config.spec.has_label_targets and not known_labels
    examples_by_source = []
    reader_class = task_config.spec.get_reader_class()
    reader = reader_class(
        task_config,
        columns,
        input_config,
        known_labels,
        infers_layout,
        infers_label_sets=is_new_classifier,
    )
    for index, source in enumerate(all_sources):
        reader.allows_header_row = index == 0 and not is_resuming
        examples = list(reader.read_examples(source))
        if index == 0 and not is_resuming:
            examples = resolve_columns(reader, examples)
        if reader.has_labels and not reader.has_label_sets:
            warn_of_label_spellings(source, examples)
        examples_by_source.append(examples)
    if is_new_classifier and not reader.has_label_sets:
        reject_numeric_labels(
            all_sources[0], [row.target for rows in examples_by_source for row in rows]
        )
    if (reader.has_labels or reader.has_label_sets) and (is_resuming or not keeps_unique_labels):
        # A language model also stores the labels of its validation files.
        checked_sources = sources if task_config.spec.is_supervised else all_sources
        examples_by_source[: len(checked_sources)] = skip_unique_labels(
            checked_sources,
            examples_by_source[: len(checked_sources)],
            known_labels,
            is_resuming,
            reader.has_label_sets,
        )
    for examples in examples_by_source:
        texts += (example.text for example in examples)
        targets += (example.target for example in examples)
        line_numbers += (example.line_number for example in examples)
        row_counts.append(len(examples))
        _append_texts(corpus, [example.text for example in examples])
        corpus.hash_targets("\0".join(example.target for example in examples))
    reader.warn_of_skipped_rows()
    input_row_count = sum(row_counts[: len(sources)])
    if input_row_count < 2:
        quantity = "one example" if input_row_count == 1 else "no examples"
        raise InputError(
            f"{get_source_name(all_sources[0])} has {quantity}; training needs at least 2"
        )
    if val_sources and input_row_count == len(texts):
        raise InputError(
            f"{get_source_name(val_sources[-1])} has no examples; validation needs at least 1"
        )

    rows = _locate_texts(texts)
    if val_sources:
        is_validation = np.arange(len(texts)) >= input_row_count
    else:
        is_validation = _select_validation_rows(texts, training_config)
    if is_validation.all():
        option = format_option("val_frac", training_config.val_frac)
        raise InputError(f"{option} leaves no examples to train on; lower it")
    # With "file" records, samples that contain line breaks are separated by a blank line.
    text_format = TextFormat("file" if ord("\n") in corpus.alphabet else "line")
    table = ExampleTable(
        rows,
        targets,
        line_numbers,
        {},
        input_row_count,
        reader.columns,
        reader.label_type,
        reader.task_config,
    )
    return Dataset(
        corpus,
        text_format,
        rows.select(~is_validation),
        rows.select(is_validation),
        len(texts),
        int(rows.lengths.max()) - 1,
        all_sources,
        table,
    )


def build_dataset(texts: Sequence[str], targets: list[str]) -> Dataset:
    """Return in-memory `texts` and `targets` as a dataset with no validation set."""
    corpus = Corpus()
    rows = _locate_texts(texts)
    _append_texts(corpus, texts)
    table = ExampleTable(rows, targets, [], {}, len(texts))
    max_length = int(rows.lengths.max()) - 1
    return Dataset(corpus, TextFormat("line"), rows, NO_SPANS, len(texts), max_length, (), table)


def normalize_dataset(dataset: Dataset, normalization: Normalization) -> Dataset:
    """Return the same rows and split, with `normalization` applied to the texts."""
    if normalization == Normalization():
        return dataset
    cache = dataset.table.cache
    key = repr(normalization)
    if key not in cache:
        texts = normalization.apply(dataset.corpus.get_text(0, len(dataset.corpus) - 1)).split("\0")
        cache[key] = build_dataset(texts, dataset.table.targets)
    normalized: Dataset = cache[key]
    rows = normalized.table.row_spans
    return replace(
        normalized,
        text_format=dataset.text_format,
        training_spans=rows.select(dataset.training_rows),
        validation_spans=rows.select(dataset.validation_rows),
    )


def hash_texts(texts: Sequence[str]) -> Keys:
    """Return a case-insensitive checksum of each of `texts`."""
    checksums = (zlib.crc32(text.casefold().encode()) for text in texts)
    return np.fromiter(checksums, np.uint64, len(texts))


def assign_folds(texts: Sequence[str], fold_count: int, seed: int) -> Ints:
    """Return each row's fold index. Rows with the same text, ignoring case, are in one fold."""
    hashes = rng.draw_bits(np.uint64(rng.derive_key(seed, "folds")), hash_texts(texts))
    return np.unique(hashes, return_inverse=True)[1] % fold_count


def _append_texts(corpus: Corpus, texts: Sequence[str]) -> None:
    """Append `texts` to `corpus` as one file, with an end mark after each."""
    starts = range(0, len(texts), _ROWS_PER_CHUNK)
    chunks = ("\0".join(texts[start : start + _ROWS_PER_CHUNK]) + "\0" for start in starts)
    corpus.add_files([chunks])


def _locate_texts(texts: Sequence[str]) -> Spans:
    """Return the spans that `_append_texts` gives `texts` in an empty corpus."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
    return Spans(np.cumsum(lengths) - lengths, lengths)


def _select_validation_rows(texts: list[str], training_config: TrainingConfig) -> Bools:
    """Return a mask of validation rows. It depends on text hashes, so duplicates cannot leak."""
    row_count = len(texts)
    if training_config.val_frac is None:
        preferred_count = max(row_count / 20, PREFERRED_MIN_VALIDATION_ROWS)
        validation_count = round(min(preferred_count, MAX_VALIDATION_ROWS, row_count / 10))
        if validation_count < MIN_VALIDATION_ROWS:
            validation_count = 0
    else:
        validation_count = round(training_config.val_frac * row_count)
    if not validation_count:
        return np.zeros(row_count, bool)
    checksums = hash_texts(texts)
    if training_config.val_from == "end":
        return ~np.isin(checksums, checksums[:-validation_count])
    hashes = rng.draw_bits(
        np.uint64(rng.derive_key(training_config.seed, "held-out rows")), checksums
    )
    return hashes < np.sort(hashes)[min(validation_count, row_count - 1)]
