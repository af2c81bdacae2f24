"""Detection of the training targets that a translator has memorized.

As for a language model, a span is memorized if greedy decoding reproduces it from the row's text
and the preceding tokens, and it reaches the same threshold in bits. Tokens that are copied
from the text do not count.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.backends.base import Backend
from charrnn.data.dataset import Dataset
from charrnn.data.sources import get_source_name
from charrnn.model.model import Model
from charrnn.tasks.generate.memorization import MIN_MEMORIZED_BITS
from charrnn.tasks.translate.predictor import TranslationPredictor, split_target

MIN_COPIED_LENGTH = 3  # characters that a target must share with its text to count as a copy


class MemorizationResult(NamedTuple):
    """The memorized rows among those that were checked."""

    checked_row_count: int
    rows: list[int]  # in descending order of the bits in their best span


def describe_memorized_rows(
    model: Model, dataset: Dataset, max_characters: int, backend: Backend
) -> str:
    """Return the summary's sentence on the memorized rows, with validation rows as a control."""
    result = find_memorized_rows(model, dataset, dataset.training_rows, max_characters, backend)
    sentence = (
        "Targets of which it reproduces about 20 characters or more that their text lacks: "
        f"{len(result.rows):,} of {result.checked_row_count:,} training rows checked"
    )
    if result.rows:
        # A model that generalizes reproduces validation targets too.
        if dataset.validation_spans.total_length:
            rows = dataset.validation_rows
            control = find_memorized_rows(model, dataset, rows, max_characters // 4, backend)
            sentence += (
                f", and {len(control.rows):,} of {control.checked_row_count:,} held-out rows"
            )
        source, line_number = dataset.locate_row(result.rows[0])
        sentence += f". The longest is in {get_source_name(source)}, line {line_number:,}"
    return sentence + "."


def find_memorized_rows(
    model: Model, dataset: Dataset, rows: Ints, max_characters: int, backend: Backend
) -> MemorizationResult:
    """Check an evenly spaced sample of `rows` whose texts total about `max_characters`."""
    character_count = int(dataset.table.row_spans.lengths[rows].sum())
    stride = max(1, -(-character_count // max(max_characters, 1)))
    checked_rows = rows[::stride].tolist()
    predictor = TranslationPredictor(model, backend)
    metadata = model.metadata
    token_counts = np.array(metadata.labels.counts, np.float32)
    unigram_bits = np.where(token_counts > 0, np.log2(token_counts.sum() / token_counts.clip(1)), 0)
    span_bits = []
    for block in predictor.split_blocks(map(dataset.get_pair, checked_rows)):
        results = predictor.compute_target_logits(*zip(*block, strict=True))
        for (text, target), (logits, target_ids) in zip(block, results, strict=True):
            bits = unigram_bits[target_ids[:-1]]
            if bits.sum() >= MIN_MEMORIZED_BITS:
                tokens = split_target(target, metadata)
                bits = bits * ~_find_copied_tokens(metadata.normalization.apply(text), tokens)
            span_bits.append(_measure_best_span(bits, (logits.argmax(1) == target_ids)[:-1]))
    order = np.argsort(span_bits)[::-1].tolist()
    memorized_rows = [
        checked_rows[index] for index in order if span_bits[index] >= MIN_MEMORIZED_BITS
    ]
    return MemorizationResult(len(checked_rows), memorized_rows)


def _find_copied_tokens(text: str, tokens: Sequence[str]) -> Bools:
    """Return a mask of the `tokens` that are part of a substring of `text`, ignoring case."""
    text = text.lower()
    is_copied = np.zeros(len(tokens), bool)
    for start in range(len(tokens)):
        stop = start + (1 if len(tokens[start]) >= MIN_COPIED_LENGTH else MIN_COPIED_LENGTH)
        if stop <= len(tokens) and "".join(tokens[start:stop]).lower() in text:
            is_copied[start:stop] = True
    return is_copied


def _measure_best_span(bits: Floats, is_correct: Bools) -> float:
    """Return the largest sum of `bits` over consecutive correct predictions."""
    return float(np.bincount(np.cumsum(~is_correct), bits * is_correct).max(initial=0))
