"""Quick checks of a trained language model, for the training summary."""

from itertools import islice
from typing import NamedTuple

from charrnn.arrays import Bools
from charrnn.backends.base import Backend
from charrnn.data.dataset import Dataset
from charrnn.data.records import get_end_mark
from charrnn.data.vocabulary import CodePoints
from charrnn.model.model import Model
from charrnn.scoring.scorer import Scorer
from charrnn.tasks.generate.rehearsal import concatenate_texts, generate_samples

SHORT_RECORD_LENGTH = 60  # characters
MAX_SAMPLE_COUNT = 50
_MAX_SEARCHED_BYTES = 2e8  # over all samples, to bound the search time in a large corpus
_COMPARISON_LENGTH = 8000  # characters that both the base and the fine-tuned model score


def count_copied_records(
    model: Model, dataset: Dataset, backend: Backend
) -> tuple[int, int] | None:
    """Return how many samples of `model` are records of `dataset`, and how many were drawn.

    This covers records that are too short for `find_memorized_spans`. Return None for running
    text, and if the mean record has SHORT_RECORD_LENGTH characters or more.
    """
    if not 0 < dataset.training_spans.total_length < SHORT_RECORD_LENGTH * dataset.record_count:
        return None
    max_search_count = int(_MAX_SEARCHED_BYTES / dataset.corpus.codes.nbytes)
    sample_count = max(2, min(MAX_SAMPLE_COUNT, max_search_count))
    end_mark = get_end_mark(dataset.text_format)
    samples = islice(generate_samples(model, 0, backend.name), sample_count)
    copy_count = sum(
        text.endswith(end_mark) and dataset.contains_text(end_mark + text) for text in samples
    )
    return copy_count, sample_count


class LossComparison(NamedTuple):
    """Losses before and after fine-tuning, in nats per character."""

    text_losses: tuple[float, float]  # on the validation set, or without one on the training set
    sample_losses: tuple[float, float] | None  # on the base model's samples


def compare_losses(
    base_model: Model, tuned_model: Model, dataset: Dataset, backend: Backend, can_sample: bool
) -> LossComparison:
    """Score both models on `dataset` and, if `can_sample`, on samples of `base_model`."""

    def compute_losses(code_points: CodePoints, is_start: Bools) -> tuple[float, float]:
        base_loss, tuned_loss = (
            Scorer(model, backend).score(code_points, is_start).nats.mean()
            for model in (base_model, tuned_model)
        )
        return float(base_loss), float(tuned_loss)

    has_validation_set = dataset.validation_spans.total_length > 0
    spans = dataset.validation_spans if has_validation_set else dataset.training_spans
    spans = spans.select_evenly(max(1, spans.total_length / _COMPARISON_LENGTH))
    character_count = min(spans.total_length, _COMPARISON_LENGTH)
    text_losses = compute_losses(*dataset.get_span_code_points(spans, 0, character_count))
    if not can_sample:
        return LossComparison(text_losses, None)
    samples = generate_samples(base_model, 0, backend.name)
    sample_losses = compute_losses(*concatenate_texts(samples, _COMPARISON_LENGTH))
    return LossComparison(text_losses, sample_losses)
