"""Finds the spans of its training text that a language model has memorized.

The model scores the text with teacher forcing. Wherever its top-1 prediction is correct for many
consecutive characters, greedy decoding would reproduce that span from the text before it. So this
finds a memorized secret even if unprompted sampling would rarely reach it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig
from charrnn.data.dataset import Dataset
from charrnn.model.model import Model
from charrnn.scoring.scorer import SCORING_BLOCK_SIZE, Scorer
from charrnn.tasks.base import get_row_label_ids

# The minimum information in a reported span, under the text's unigram distribution. That is about
# 20 characters of English, and fewer of Chinese or of a password.
MIN_MEMORIZED_BITS = 90
_SEGMENT_LENGTH = 2000  # consecutive characters, when only a part of the text is checked


class Memorization(NamedTuple):
    """The result of `find_memorized_spans`."""

    checked_fraction: float  # of the training text
    span_count: int
    start: int  # the corpus indices of the longest span
    stop: int


def find_memorized_spans(
    model: Model, dataset: Dataset, max_characters: int, backend: Backend
) -> Memorization:
    """Check about `max_characters` of the training text, evenly spaced, for memorized spans."""
    if model.metadata.labels.names:
        return _find_spans_by_label(model, dataset, max_characters, backend)
    corpus = dataset.corpus
    spans = dataset.training_spans
    if spans.total_length > max_characters:
        stride = spans.total_length / max(max_characters, 1)
        spans = spans.split_at(np.arange(0, len(corpus), _SEGMENT_LENGTH)).select_evenly(stride)
    total_length = spans.total_length
    unknown_id = model.metadata.vocabulary.unknown_id
    scorer = Scorer(model, backend, alternative_count=1)
    bits_by_code = np.log2(len(corpus) / corpus.counts)
    span_count = 0
    longest_length = 0
    longest_bounds = 0, 0
    # For each character that is scored but not yet counted, from `offset` on: whether it was
    # predicted, and whether it starts a span or a record.
    is_predicted = np.zeros(0, bool)
    resets = np.zeros(0, bool)
    offset = 0
    for block_start in range(0, total_length, SCORING_BLOCK_SIZE):
        block_stop = min(block_start + SCORING_BLOCK_SIZE, total_length)
        code_points, is_start = dataset.get_span_code_points(spans, block_start, block_stop)
        window = scorer.build_window(code_points, is_start)
        is_correct = scorer.score(code_points, is_start).top_ids[:, 0] == window.targets
        is_predicted = np.append(is_predicted, is_correct & (window.targets != unknown_id))
        resets = np.append(resets, window.resets)

        # A run starts at each reset, at each wrong prediction and after one. The last run may
        # continue in the next block, so it is deferred unless it is the only one.
        run_starts = np.flatnonzero(resets | ~is_predicted | ~np.append(False, is_predicted[:-1]))
        defers_last_run = block_stop < total_length and run_starts[-1] > 0
        length = int(run_starts[-1]) if defers_last_run else len(is_predicted)
        run_starts = run_starts[run_starts < length]
        corpus_indices, _ = spans.get_indices(offset, offset + length)
        codes = corpus.codes[corpus_indices]
        # Repeating one symbol, or alternating two, is not memorization.
        is_counted = (
            is_predicted[:length] & (codes != np.roll(codes, 1)) & (codes != np.roll(codes, 2))
        )
        run_lengths = np.add.reduceat(is_counted, run_starts, dtype=np.int64)
        run_bits = np.add.reduceat(is_counted * bits_by_code[codes], run_starts)
        run_lengths[run_bits < MIN_MEMORIZED_BITS] = 0
        span_count += int(np.count_nonzero(run_lengths))
        run_index = run_lengths.argmax()
        if run_lengths[run_index] > longest_length:
            run_stop = run_starts[run_index + 1] if run_index + 1 < len(run_starts) else length
            longest_length = run_lengths[run_index]
            longest_bounds = (
                int(corpus_indices[run_starts[run_index]]),
                int(corpus_indices[run_stop - 1]) + 1,
            )
        is_predicted = is_predicted[length:]
        resets = resets[length:]
        offset += length
    checked_fraction = total_length / dataset.training_spans.total_length
    return Memorization(checked_fraction, span_count, *longest_bounds)


def format_memorization(result: Memorization, dataset: Dataset, input_config: InputConfig) -> str:
    """Return the summary's sentence on `result`, with the location of the longest span."""
    coverage = ""
    if result.checked_fraction < 0.995:
        coverage = f", in the {100 * result.checked_fraction:.2g}% of it that was checked"
    if not result.span_count:
        return f"Memorized from the text: no span of about 20 characters or more{coverage}."
    location = dataset.format_location(result.start, result.stop, input_config)
    return (
        f"Memorized from the text: {result.span_count:,} "
        f"{'spans' if result.span_count > 1 else 'span'}{coverage}. "
        f"The longest has {result.stop - result.start:,} characters: {location}."
    )


def _find_spans_by_label(
    model: Model, dataset: Dataset, max_characters: int, backend: Backend
) -> Memorization:
    """Check the records of each label with `model` conditioned on that label."""
    training_length = dataset.training_spans.total_length
    spans = dataset.training_spans.select_evenly(max(1, training_length / max(max_characters, 1)))
    label_ids = get_row_label_ids(dataset, model.metadata)[dataset.table.find_rows(spans.starts)]
    results = [
        find_memorized_spans(
            model.condition_on_label(label_id, backend),
            replace(dataset, training_spans=spans.select(label_ids == label_id)),
            spans.total_length,
            backend,
        )
        for label_id in np.unique(label_ids).tolist()
    ]
    longest = max(results, key=lambda result: result.stop - result.start)
    return longest._replace(
        checked_fraction=spans.total_length / training_length,
        span_count=sum(result.span_count for result in results),
    )
