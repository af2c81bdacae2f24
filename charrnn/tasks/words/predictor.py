"""Inference for a word tagger. Each distinct word is encoded once, and its vector is cached."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from charrnn.arrays import Floats, Ints, to_host
from charrnn.backends.base import Backend
from charrnn.data.tables.cells import format_column
from charrnn.model.model import Model
from charrnn.nn.softmax import log_softmax
from charrnn.tasks.predictor import MAX_BATCH_CHARACTERS, Prediction, Predictor
from charrnn.tasks.words import bio
from charrnn.tasks.words.batches import build_word_batch
from charrnn.tasks.words.decoding import compute_transition_scores, decode_tags
from charrnn.tasks.words.features import EncodedWords, WordVocabulary
from charrnn.tasks.words.network import WordTaggerNetwork
from charrnn.tasks.words.tokenizer import locate_tokens, split_tokens

MAX_CACHED_WORDS = 1 << 16
MAX_BATCH_WORDS = 1024  # in one forward pass of the sentence RNN


class WordPrediction(Prediction):
    """A sentence's tags and their joint probability, with the network's score for each tag."""

    tag_log_probabilities: Floats


class WordPredictor(Predictor):
    """Predicts one of C tags for each token."""

    max_text_length = 100_000

    def __init__(self, model: Model, backend: Backend, beam_width: int | None = 1) -> None:
        super().__init__(model, backend, beam_width)
        self._tag_unit = self.metadata.task_config.tag_unit
        self._vocabulary = WordVocabulary(self.metadata)
        self._transition_scores = compute_transition_scores(model)
        self.predicts_spans = bio.is_bio(self.label_names)
        self._formatted_tags = [bio.join_tags([name]) for name in self.label_names]
        self._cache_indices: dict[str, int] = {}
        self._cached_vectors = np.empty((0, self._workers.network.word_size), np.float32)

    def count_predictions(self, text: str, target: str) -> int:
        return target.count(" ") + 1

    def predict_top_k(self, texts: Sequence[str], top_k: int) -> list[list[Prediction]]:
        return self._map_logits(
            self._split_texts(texts), lambda logits: self._decode(logits, top_k)
        )

    def compute_target_logits(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[Floats, Ints]]:
        ids_by_tag = self.metadata.labels.build_id_map()
        logits_by_text = self.compute_logits(self._split_texts(texts))
        return [
            (logits, np.array([ids_by_tag.get(tag, -1) for tag in bio.split_tags(target)]))
            for logits, target in zip(logits_by_text, targets, strict=True)
        ]

    def evaluate_batch(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> tuple[list[tuple[Floats, Ints]], list[str]]:
        results = self.compute_target_logits(texts, targets)
        return results, [self._decode(logits[None], 1)[0][0].text for logits, _ in results]

    def annotate_text(self, text: str, predictions: Sequence[Any]) -> dict[str, Any]:
        """Return the `tokens` and, for BIO tags, the `spans` of the first of `predictions`.

        Those are this predictor's results for `text`. Offsets count code points of `text`.
        """
        tags = bio.split_tags(predictions[0].text) if predictions else []
        bounds = locate_tokens(text, self._tag_unit) if tags else []
        scores = predictions[0].tag_log_probabilities.tolist() if tags else []
        annotation = {
            "tokens": [
                {
                    "text": text[start:end],
                    "start": start,
                    "end": end,
                    "tag": tag,
                    "probability": round(math.exp(score), 6),
                }
                for (start, end), tag, score in zip(bounds, tags, scores, strict=True)
            ]
        }
        if self.predicts_spans:
            annotation["spans"] = [
                {"text": text[span.start : span.end], **span._asdict()}
                for span in bio.extract_character_spans(tags, bounds)
            ]
        return annotation

    def list_word_tags(self, text: str, predictions: Sequence[Prediction]) -> list[str]:
        """Return the first of `predictions` as a tag for each white-space-separated word."""
        if not predictions:
            return []
        tags = predictions[0].text.split(" ")
        if self._tag_unit != "span":
            return tags
        spans = bio.extract_character_spans(tags, locate_tokens(text, "span"))
        return bio.encode_character_spans(spans, locate_tokens(text, "word"))

    def compute_logits(self, sentences: Sequence[Sequence[str]]) -> list[Floats]:
        """Return the logits (S, C) of each of the non-empty `sentences`."""
        return self._map_logits(sentences, list)

    def _map_logits[T](
        self, sentences: Sequence[Sequence[str]], transform: Callable[[Floats], list[T]]
    ) -> list[T]:
        """Return a result for each of `sentences`, in order.

        `transform` maps the logits (B, S, C) of B sentences of equal length to their results.
        """
        cache_indices = self._cache_words(list(chain.from_iterable(sentences)))
        lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
        starts = np.cumsum(lengths) - lengths
        results: dict[int, T] = {}

        def run_batch(network: WordTaggerNetwork, indices: Ints) -> None:
            last_steps = lengths[indices] - 1
            steps = np.arange(last_steps[0] + 1)[:, None]
            positions = starts[indices] + np.minimum(steps, last_steps)  # padding repeats a word
            vectors = network.backend.to_device(
                self._cached_vectors[cache_indices[positions.ravel()]]
            )
            start_mask = np.repeat(steps == 0, len(indices), 1)
            head_inputs = network.encode_sentences(vectors, start_mask, steps == last_steps)
            logits = network.head.compute_logits(head_inputs).reshape(*positions.shape, -1)
            for last_step in set(last_steps.tolist()):
                rows = np.flatnonzero(last_steps == last_step)
                group_logits = logits.transpose(1, 0, 2)[rows, : last_step + 1]
                results.update(zip(indices[rows].tolist(), transform(group_logits), strict=True))

        capacity = min(MAX_BATCH_WORDS, self._get_max_batch_characters())
        self._workers.run_work_queue(run_batch, _group_by_length(lengths, capacity), capacity)
        return [results[index] for index in range(len(sentences))]

    def _split_texts(self, texts: Sequence[str]) -> list[list[str]]:
        return [split_tokens(text, self._tag_unit) for text in texts]

    def _cache_words(self, words: list[str]) -> Ints:
        """Return the row of `_cached_vectors` for each of `words`, encoding those not yet there."""
        if len(self._cache_indices) > MAX_CACHED_WORDS:
            self._cache_indices.clear()
        first_index = len(self._cache_indices)
        if new_words := [word for word in dict.fromkeys(words) if word not in self._cache_indices]:
            stop_index = first_index + len(new_words)
            if stop_index > len(self._cached_vectors):
                shape = 2 * stop_index, self._cached_vectors.shape[1]
                vectors = np.empty(shape, np.float32)
                vectors[:first_index] = self._cached_vectors[:first_index]
                self._cached_vectors = vectors
            self._encode_words(new_words, self._cached_vectors[first_index:stop_index])
            self._cache_indices.update(zip(new_words, range(first_index, stop_index), strict=True))
        return np.fromiter(map(self._cache_indices.__getitem__, words), np.int64, len(words))

    def _encode_words(self, words: list[str], vectors: Floats) -> None:
        """Fill `vectors` (W, 2H) with those of `words`, in NFC as in training."""
        encoded = self._vocabulary.encode(format_column(words))

        def run_batch(network: WordTaggerNetwork, indices: Ints) -> None:
            selected = EncodedWords._make(array[indices] for array in encoded)
            shape = int(selected.lengths[0]), 1, len(indices)
            batch, _ = build_word_batch(selected, np.arange(len(indices)), shape)
            vectors[indices] = to_host(network.encode_words(batch))

        index_batches = _group_by_length(encoded.lengths, MAX_BATCH_CHARACTERS)
        self._workers.run_work_queue(run_batch, index_batches, MAX_BATCH_CHARACTERS)

    def _decode(self, logits: Floats, top_k: int) -> list[list[Prediction]]:
        """Return up to `top_k` predictions for each of the B sentences of `logits` (B, S, C)."""
        log_probabilities = log_softmax(logits)
        steps = np.arange(logits.shape[1])

        def make_prediction(row: int, tag_ids: Ints, score: float) -> Prediction:
            text = " ".join(map(self._formatted_tags.__getitem__, tag_ids.tolist()))
            prediction = WordPrediction(text, min(1.0, math.exp(score)))
            prediction.tag_log_probabilities = log_probabilities[row, steps, tag_ids]
            return prediction

        results_by_row = decode_tags(log_probabilities, self._transition_scores, top_k)
        return [
            [make_prediction(row, *result) for result in results]
            for row, results in enumerate(results_by_row)
        ]


def _group_by_length(lengths: Ints, capacity: int) -> Iterator[Ints]:
    """Yield batches of indices, longest first, that have at most `capacity` steps when padded."""
    indices = np.argsort(-lengths, kind="stable")
    while len(indices):
        row_count = max(1, capacity // lengths[indices[0]])
        yield indices[:row_count]
        indices = indices[row_count:]
