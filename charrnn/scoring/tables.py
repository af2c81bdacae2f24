"""Language model scoring of a table's rows, each as one record conditioned on its label."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from charrnn.data.example_reader import ExampleBlock, ExampleReader
from charrnn.data.sources import Source
from charrnn.errors import InputError
from charrnn.scoring.aggregation import ScoreStatistics, Summary
from charrnn.scoring.blocks import group_into_blocks, merge_blocks, prefetch_items
from charrnn.scoring.evaluation import Evaluation
from charrnn.scoring.scorer import SCORING_BLOCK_SIZE


class TableScorer:
    """Scores table rows with one `Evaluation` per label.

    `make_evaluation` takes a label, or "" for the default label. If `is_stateful`, as in dynamic
    evaluation, every label's evaluation is cached. Otherwise only the latest one is.
    """

    def __init__(self, make_evaluation: Callable[[str], Evaluation], is_stateful: bool) -> None:
        self._get_evaluation = lru_cache(None if is_stateful else 1)(make_evaluation)

    def summarize(self, reader: ExampleReader, sources: Sequence[Source]) -> Summary:
        """Return one summary of all the rows that `reader` reads from `sources`."""
        blocks = prefetch_items(block for source in sources for block in reader.read_blocks(source))
        summaries = []
        for group in group_into_blocks(
            filter(None, blocks), ExampleBlock.count_characters, SCORING_BLOCK_SIZE
        ):
            for label, _, texts in _group_by_label(merge_blocks(group)):
                summaries.append(self._get_evaluation(label).summarize_rows(texts))
        reader.warn_of_skipped_rows()
        if not summaries:
            raise InputError("the table has no rows")
        return Summary.from_summaries(summaries)

    def score_rows(self, examples: ExampleBlock) -> ScoreStatistics:
        """Return the statistics of each of `examples`, in order. No example may be empty."""
        statistics = ScoreStatistics.make_zeros(len(examples.texts))
        for label, indices, texts in _group_by_label(examples):
            label_statistics = self._get_evaluation(label).score_rows(texts)
            for column, values in zip(statistics, label_statistics, strict=True):
                column[indices] = values
        return statistics


def _group_by_label(examples: ExampleBlock) -> Iterator[tuple[str, Any, list[str]]]:
    """Yield each label, the indices of its rows as a list or slice, and their texts."""
    if len(set(examples.targets)) == 1:
        yield examples.targets[0], slice(None), examples.texts
        return
    indices_by_label = defaultdict(list)
    for index, label in enumerate(examples.targets):
        indices_by_label[label].append(index)
    for label, indices in indices_by_label.items():
        yield label, indices, [examples.texts[index] for index in indices]
