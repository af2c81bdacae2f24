"""Decides whether each prediction is correct, for the metrics, the error list and the report."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from charrnn.data.example_reader import Example
from charrnn.data.sources import Source
from charrnn.data.tables.base import make_row_error
from charrnn.model.metadata import ModelMetadata
from charrnn.scoring.blocks import group_into_blocks
from charrnn.tasks.predictor import MAX_BLOCK_CHARACTERS, Prediction, Predictor


class Verdict(NamedTuple):
    """A prediction for `example.text`, and whether it equals one of `references`."""

    source: Source
    example: Example
    prediction: Prediction
    references: list[str]
    is_correct: bool


def check_length(predictor: Predictor, source: Source, example: Example) -> Example:
    """Return `example`. Raise an InputError if its text exceeds `predictor.limit`."""
    if len(example.text) > predictor.max_text_length:
        cause = (
            f"the text has {len(example.text):,} characters, "
            f"over this model's limit of {predictor.max_text_length:,}"
        )
        raise make_row_error(source, example.line_number, cause)
    return example


def judge_examples(
    predictor: Predictor, examples: Iterable[tuple[Source, Example]]
) -> Iterator[Verdict]:
    """Predict each of `examples`, and yield the verdicts of `judge_predictions`."""
    return judge_predictions(_predict_examples(predictor, examples), predictor.metadata)


def judge_predictions(
    rows: Iterable[tuple[Source, Example, Prediction]], metadata: ModelMetadata
) -> Iterator[Verdict]:
    """Yield a verdict for each of `rows`.

    If the task has multiple references, rows with the same text share one verdict. It holds the
    first of those rows, and is yielded after all rows have been read.
    """
    spec: Any = metadata.spec  # a SupervisedSpec, whose module imports this one
    has_multiple_references = metadata.spec.has_multiple_references
    verdicts_by_text: dict[str, Verdict] = {}
    for source, example, prediction in rows:
        is_correct = spec.is_correct(prediction.text, example.target, metadata)
        if not has_multiple_references:
            yield Verdict(source, example, prediction, [example.target], is_correct)
            continue
        verdict = verdicts_by_text.setdefault(
            example.text, Verdict(source, example, prediction, [], False)
        )
        verdict.references.append(example.target)
        if is_correct:
            verdicts_by_text[example.text] = verdict._replace(is_correct=True)
    yield from verdicts_by_text.values()


def _predict_examples(
    predictor: Predictor, examples: Iterable[tuple[Source, Example]]
) -> Iterator[tuple[Source, Example, Prediction]]:
    """Yield each of `examples` with its top-1 prediction, predicting in blocks."""
    for block in group_into_blocks(
        examples, lambda entry: len(entry[1].text) + 8, MAX_BLOCK_CHARACTERS
    ):
        texts = [check_length(predictor, *entry).text for entry in block]
        predictor.count_unknown_texts(texts)
        for (source, example), (prediction, *_) in zip(
            block, predictor.predict_top_k(texts, 1), strict=True
        ):
            yield source, example, prediction
