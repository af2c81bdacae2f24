"""Base classes of predictors, which batch texts and run them on a back end's workers."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Backend
from charrnn.data.packing import PackedBatch, Placement, build_packed_batch
from charrnn.data.reader import MAX_LINE_LENGTH
from charrnn.data.vocabulary import BigramVocabulary, to_code_points
from charrnn.errors import InputError
from charrnn.model.model import Model
from charrnn.scoring.workers import WorkerNetworks

MAX_BATCH_CHARACTERS = 3072  # characters in one forward pass
MAX_LOGITS = 1 << 21  # in memory at once, whatever the number of texts and classes
MAX_BLOCK_SIZE = 2000  # examples
MAX_BLOCK_CHARACTERS = 1 << 17  # of a stream's texts, in one call to a predictor
Result = TypeVar("Result")


class Prediction(NamedTuple):
    """One output for a text, with its probability under the model."""

    text: str
    probability: float  # NaN for a regressor's number

    def get_value(self) -> str | float:
        """Return the number that a regressor predicted, or else `text`."""
        return float(self.text) if math.isnan(self.probability) else self.text


class BasePredictor(ABC):
    """Computes predictions for texts. No result depends on the other texts in its batch."""

    max_text_length = MAX_LINE_LENGTH  # characters
    default_beam_width = 4

    def __init__(self, model: Model, backend: Backend, beam_width: int | None = None) -> None:
        self.model = model
        self.metadata = model.metadata
        self.beam_width = beam_width or self.default_beam_width
        self._workers = WorkerNetworks(model, backend)
        self._text_count = 0
        self._unknown_text_count = 0

    def predict_texts(
        self, texts: Sequence[str], top_k: int, location_prefix: str, text_numbers: Sequence[int]
    ) -> list[list[Prediction]]:
        """Validate `texts`, and return up to `top_k` predictions for each, or none if it is blank.

        An InputError identifies a text by `location_prefix` and its item of `text_numbers`.
        """
        indices = self.validate_texts(texts, location_prefix, text_numbers)
        nonblank_texts = [texts[index] for index in indices]
        predictions = self.predict_top_k(nonblank_texts, top_k) if indices else []
        predictions_by_index = dict(zip(indices, predictions, strict=True))
        return [predictions_by_index.get(index, []) for index in range(len(texts))]

    def validate_texts(
        self, texts: Sequence[str], location_prefix: str, text_numbers: Sequence[int]
    ) -> list[int]:
        """Check `texts` as in `predict_texts`, and return the indices of the non-blank ones."""
        indices = [index for index, text in enumerate(texts) if text and not text.isspace()]
        for index in indices:
            if len(texts[index]) > self.max_text_length or "\0" in texts[index]:
                cause = (
                    "contains a NUL character"
                    if "\0" in texts[index]
                    else f"has over {self.max_text_length:,} characters, this model's limit"
                )
                raise InputError(f"{location_prefix} {text_numbers[index]:,} {cause}")
        self.count_unknown_texts([texts[index] for index in indices])
        return indices

    def count_unknown_texts(self, texts: Sequence[str]) -> None:
        """Count the texts that `warn_about_unknown_texts` reports. A language model counts none."""
        return

    def warn_about_unknown_texts(self) -> None:
        """Log a warning if any text so far consisted mostly of out-of-vocabulary characters."""
        if self._unknown_text_count:
            logging.getLogger(__name__).warning(
                f"{self._unknown_text_count:,} of {self._text_count:,} texts consist mostly of "
                "characters that were not in the training data, so their predictions are unreliable"
            )

    @abstractmethod
    def predict_top_k(self, texts: Sequence[str], top_k: int) -> list[list[Prediction]]:
        """Return up to `top_k` predictions for each of the non-blank `texts`, best first."""


class Predictor(BasePredictor):
    """The base class of the predictors of supervised tasks."""

    def __init__(self, model: Model, backend: Backend, beam_width: int | None = 1) -> None:
        super().__init__(model, backend, beam_width)
        self.label_names = self.metadata.labels.names
        self._bigrams = BigramVocabulary(self.metadata.bigrams)

    @abstractmethod
    def compute_target_logits(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[Floats, Ints]]:
        """Return the teacher-forced logits (N, classes) and class ids (N,) of each of `targets`.

        N is the number of predictions for that target. The id is -1 where no class is correct.
        """

    def evaluate_batch(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> tuple[list[tuple[Floats, Ints]], list[str]]:
        """Return the teacher-forced logits for `targets`, and the top-1 prediction of each text.

        Subclasses override this if one forward pass gives both.
        """
        return self.compute_target_logits(texts, targets), [
            best.text for best, *_ in self.predict_top_k(texts, 1)
        ]

    def count_unknown_texts(self, texts: Sequence[str]) -> None:
        """Count the texts in which most characters, excluding whitespace, are unknown."""
        normalize = self.metadata.normalization.apply
        self._text_count += len(texts)
        if normalize("".join(texts)).translate(self._vocabulary_deletion_table):
            for text in texts:
                characters = normalize("".join(self.prepare_text(text).split()))
                unknown_count = len(characters.translate(self._vocabulary_deletion_table))
                self._unknown_text_count += 2 * unknown_count > len(characters)

    def count_predictions(self, text: str, target: str) -> int:
        """Return about how many rows of logits `compute_target_logits` gives for the pair."""
        return max(len(text), len(target)) + 1

    def split_blocks(self, pairs: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
        """Group pairs of a text and a target, so that a group's logits fit in MAX_LOGITS."""
        block: list[tuple[str, str]] = []
        prediction_count = 0
        for pair in pairs:
            block.append(pair)
            prediction_count += self.count_predictions(*pair)
            if (
                prediction_count * len(self.label_names) >= MAX_LOGITS
                or len(block) == MAX_BLOCK_SIZE
            ):
                yield block
                block = []
                prediction_count = 0
        if block:
            yield block

    def prepare_text(self, text: str) -> str:
        """Return the text as training would have read it, before normalization."""
        return text.strip()

    @cached_property
    def _vocabulary_deletion_table(self) -> dict[int, None]:
        """A `str.translate` table that deletes every character of the vocabulary."""
        return dict.fromkeys(map(ord, filter(None, self.metadata.vocabulary.symbols)))

    def _get_max_batch_characters(self) -> int:
        """Return how many characters' logits fit in MAX_LOGITS."""
        return MAX_LOGITS // len(self.label_names)

    def map_batches(
        self,
        texts: Sequence[str],
        process_batch: Callable[[Any, PackedBatch, Ints], Sequence[Result]],
        min_lengths: Ints | None = None,
    ) -> list[Result]:
        """Run `process_batch` on batches of `texts`, and return one result for each text, in order.

        `process_batch(network, batch, text_indices)` returns a result for each row of `batch`.
        Texts of similar length share a batch, one to a row. A text's row has at least as many time
        steps as its item of `min_lengths`.
        """
        texts = list(map(self.metadata.normalization.apply, texts))
        lengths = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
        row_lengths = lengths if min_lengths is None else np.maximum(lengths, min_lengths)
        worker_count = self._workers.backend.worker_count
        characters_per_worker = -(-int(row_lengths.sum()) // worker_count)
        batch_capacity = min(
            MAX_BATCH_CHARACTERS, max(MAX_BATCH_CHARACTERS // 8, characters_per_worker)
        )
        batch_capacity = min(batch_capacity, self._get_max_batch_characters())

        remaining_indices = np.argsort(-row_lengths, kind="stable")
        index_batches: list[Ints] = []
        while len(remaining_indices):
            row_count = max(1, batch_capacity // row_lengths[remaining_indices[0]])
            index_batches.append(remaining_indices[:row_count])
            remaining_indices = remaining_indices[row_count:]
        results: dict[int, Result] = {}

        def run_batch(network: Any, indices: Ints) -> None:
            joined_text = "\0".join(texts[index] for index in indices.tolist()) + "\0"
            code_points = to_code_points(joined_text)
            ids = self.metadata.vocabulary.encode(code_points)
            bigram_ids = self._bigrams.encode(code_points)
            placement = Placement.create_unpacked(row_lengths[indices])
            batch = build_packed_batch(placement, lengths[indices], ids, bigram_ids)
            results.update(
                zip(indices.tolist(), process_batch(network, batch, indices), strict=True)
            )

        self._workers.run_work_queue(run_batch, index_batches, batch_capacity)
        return [results[index] for index in range(len(texts))]
