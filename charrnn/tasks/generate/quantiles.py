"""Quantiles of the validation lines' scores, from which the `rarest` option gets a threshold."""

import numpy as np

from charrnn.backends.base import Backend
from charrnn.data.dataset import Dataset
from charrnn.data.records import get_end_mark
from charrnn.data.spans import Spans
from charrnn.model.metadata import Quantiles
from charrnn.model.model import Model
from charrnn.scoring.aggregation import compute_score_statistics
from charrnn.scoring.scorer import SCORING_BLOCK_SIZE, Scorer

MAX_SCORED_CHARACTERS = 4_000_000
RANK_RATIO = 1.02  # of each stored rank to the previous one


def compute_quantiles(
    model: Model, dataset: Dataset, spans: Spans, character_count: int, backend: Backend
) -> Quantiles | None:
    """Score the complete lines in the first `character_count` characters of `spans`.

    Each line is scored as in per-line evaluation. Return None if there is no complete line.
    """
    corpus = dataset.corpus
    has_line_records = dataset.text_format.records == "line"
    corpus_indices, is_span_start = spans.get_indices(
        0, min(character_count, MAX_SCORED_CHARACTERS)
    )
    code_points = corpus.get_code_points(corpus_indices)
    end_mark = ord(get_end_mark(dataset.text_format))
    terminators = [ord("\n"), end_mark]
    is_line_end = np.isin(code_points, [end_mark] if has_line_records else terminators)
    line_starts = np.flatnonzero(is_span_start | np.roll(is_line_end, 1))
    line_lengths = np.diff(line_starts, append=len(code_points))
    # A span may start or end within a line.
    file_starts = [0, *(file.stop for file in corpus.files)]
    is_complete = is_line_end[line_starts + line_lengths - 1] & (
        np.isin(corpus.get_code_points(corpus_indices[line_starts] - 1), terminators)
        | np.isin(corpus_indices[line_starts], file_starts)
    )
    if not is_complete.any():
        return None
    if not has_line_records:
        code_points[is_line_end] = ord("\n")

    indices, is_start = Spans(line_starts, line_lengths).select(is_complete).get_all_indices()
    scorer = Scorer(model, backend)
    block_nats = []
    for start in range(0, len(indices), SCORING_BLOCK_SIZE):
        block = slice(start, start + SCORING_BLOCK_SIZE)
        block_nats.append(scorer.score(code_points[indices[block]], is_start[block]).nats)
    nats = np.concatenate(block_nats)
    statistics = compute_score_statistics(
        nats, np.zeros(len(nats), bool), line_lengths[is_complete]
    )

    line_count = int(is_complete.sum())
    rank_count = 2 + int(np.log(line_count) / np.log(RANK_RATIO))
    ranks = np.unique(np.geomspace(1, line_count, rank_count).astype(int)) - 1
    # Round up, so that a line with the same score as a validation line is not above the threshold.
    mean, total, peak = (
        tuple((np.ceil(np.sort(scores)[::-1][ranks] * 1e4 + 0.5) / 1e4).tolist())
        for scores in (statistics.mean, statistics.total, statistics.peak)
    )
    return Quantiles(line_count, tuple(ranks.tolist()), mean, total, peak)
