"""Measures exposure bias: a model trains on real prefixes, but samples from its own outputs."""

import math
import re

import numpy as np

from charrnn.arrays import Floats
from charrnn.data.records import RecordParser
from charrnn.data.vocabulary import to_code_points
from charrnn.data.window import build_window
from charrnn.nn.softmax import log_softmax
from charrnn.report.probe import Probe

MAX_PASSAGES = 96
MIN_PASSAGES = 5  # for a mean or a standard error
MAX_PASSAGE_LENGTH = 100


def select_passages(texts: list[str], records: RecordParser) -> list[str]:
    """Return non-overlapping passages of `texts`: records, or spans that start at a line start.

    Samples also start at a line start, so the two are comparable.
    """
    if records.has_records:
        pattern = re.compile(f"(?s).+?(?:{records.end_mark}|\\Z)")
        passages = [passage for text in texts for passage in pattern.findall(text)]
    else:
        for anchor in ("^", ""):  # start anywhere if there are too few lines
            pattern = re.compile(f"(?ms){anchor}.{{1,{MAX_PASSAGE_LENGTH}}}")
            passages = [passage for text in texts for passage in pattern.findall(text)]
            if len(passages) >= MIN_PASSAGES:
                break
    indices = np.linspace(0, len(passages) - 1, min(MAX_PASSAGES, len(passages))).astype(int)
    return [passages[index][:MAX_PASSAGE_LENGTH] for index in indices]


def compute_entropies(probe: Probe, passages: list[str]) -> Floats:
    """Return the predictive entropies (positions, passages) in bits, NaN after a passage's end.

    Each passage starts from the zero state. Positions that too few passages reach are omitted.
    """
    vocabulary = probe.model.metadata.vocabulary
    targets = np.zeros((MAX_PASSAGE_LENGTH, len(passages)), np.int64)
    mask = np.arange(MAX_PASSAGE_LENGTH)[:, None] < [len(passage) for passage in passages]
    for row, passage in enumerate(passages):
        targets[mask[:, row], row] = vocabulary.encode(to_code_points(passage[:MAX_PASSAGE_LENGTH]))
    inputs = build_window(targets, vocabulary.start_id, ~mask, vocabulary).inputs

    position_count = int((mask.sum(axis=1) >= max(1, min(MIN_PASSAGES, len(passages)))).sum())
    state = probe.network.make_zero_state(len(passages))
    entropies = np.zeros((position_count, len(passages)), np.float32)
    for t in range(position_count):
        logits, state = probe.network.predict_logits(inputs[t], state)
        log_probabilities = log_softmax(logits)
        nats = -(np.exp(log_probabilities) * log_probabilities).sum(axis=1)
        entropies[t] = np.where(mask[t], nats / math.log(2), np.nan)
    return entropies


def compute_position_means(entropies: Floats) -> Floats:
    """Return the mean of `entropies` (positions, passages) at each position, ignoring NaN."""
    passage_counts = np.isfinite(entropies).sum(axis=1)
    return np.divide(np.nansum(entropies, axis=1), passage_counts, dtype=np.float32)


def compute_gap_standard_error(real: Floats, sampled: Floats) -> float | None:
    """Return the standard error of the mean entropy gap, or None if `real` has too few passages.

    Positions within a passage are correlated, so each passage counts as one observation.
    """
    if real.shape[1] < MIN_PASSAGES:
        return None
    variance = 0.0
    for entropies in (real, sampled):
        weights = 1 / (len(entropies) * np.isfinite(entropies).sum(axis=1, keepdims=True))
        residuals = entropies - compute_position_means(entropies)[:, None]
        influences = np.nansum(residuals * weights, axis=0)
        variance += len(influences) * float(influences.var(ddof=1))
    return math.sqrt(variance)
