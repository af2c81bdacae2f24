"""Training of a word tagger: the target of each token is a tag."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from charrnn.arrays import Ints
from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig, TaskConfig
from charrnn.data.dataset import Dataset
from charrnn.data.ngrams import MIN_TEXT_COUNT
from charrnn.data.packing import PackedBatch
from charrnn.data.spans import Spans
from charrnn.data.window import PADDING
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.tasks.base import MAX_LABELS, Batches, build_labels, count_text_rows
from charrnn.tasks.supervised.privacy import find_private_names
from charrnn.tasks.supervised.rehearsal import Rehearsal
from charrnn.tasks.supervised.task import SupervisedTask
from charrnn.tasks.words import bio
from charrnn.tasks.words.batches import EncodedCorpus, SentenceRows, WordBatches
from charrnn.tasks.words.decoding import TRANSITION_COUNTS, count_transitions
from charrnn.tasks.words.features import WordVocabulary, compute_feature_keys
from charrnn.tasks.words.predictor import WordPredictor
from charrnn.tasks.words.tokenizer import split_tokens

MAX_BIO_TAGS = 1000  # decoding is quadratic in their number
MAX_NEW_FEATURES = 1 << 15  # in one run. The optimizer updates every feature's row at each step
# In packing, a sentence's words count as at least this fraction of the mean word length. That
# bounds the number of words in a row, to which every row is padded.
MIN_WORD_LENGTH_FRACTION = 0.9


class TokenizedDataset(NamedTuple):
    """The N tokens of a dataset's rows, concatenated."""

    words: list[str]  # distinct
    word_indices: Ints  # (N,)
    tags: list[str]  # N
    row_spans: Spans  # each row's tokens


def _tokenize_dataset(dataset: Dataset, task_config: TaskConfig) -> TokenizedDataset:
    """Return the tokens and tags of `dataset`, in which the result is cached."""
    if "tokens" not in dataset.table.cache:
        indices_by_word: dict[str, int] = {}
        word_indices: list[int] = []
        tags: list[str] = []
        row_bounds = [0]
        for row, target in enumerate(dataset.table.targets):
            words = split_tokens(dataset.get_row_text(row), task_config.tag_unit)
            row_tags = bio.split_tags(target)
            if len(row_tags) != len(words):
                cause = f"there are {len(row_tags):,} tags for {len(words):,} tokens"
                raise dataset.make_input_error(row, cause)
            word_indices += [
                indices_by_word.setdefault(word, len(indices_by_word)) for word in words
            ]
            tags += row_tags
            row_bounds.append(len(tags))
        row_spans = Spans.from_bounds(row_bounds[:-1], row_bounds[1:])
        dataset.table.cache["tokens"] = TokenizedDataset(
            list(indices_by_word), np.array(word_indices), tags, row_spans
        )
    return dataset.table.cache["tokens"]


def _select_features(
    dataset: Dataset, tokens: TokenizedDataset, base_keys: tuple[int, ...]
) -> tuple[int, ...]:
    """Return `base_keys`, then the keys of the commonest features that several texts share."""
    rows_by_text = {dataset.get_row_text(row).casefold(): row for row in dataset.training_rows}
    spans = tokens.row_spans.select(list(rows_by_text.values()))
    keys, key_indices = np.unique(compute_feature_keys(tokens.words), return_inverse=True)
    token_key_indices = key_indices[tokens.word_indices[spans.get_all_indices()[0]]]
    text_indices = np.repeat(np.arange(len(spans.starts)), spans.lengths)
    distinct_pairs = np.unique(text_indices[:, None] * len(keys) + token_key_indices)
    text_counts = np.bincount(distinct_pairs % len(keys), minlength=len(keys))
    is_new = (text_counts >= MIN_TEXT_COUNT) & ~np.isin(keys, base_keys)
    new_keys = keys[is_new][np.argsort(-text_counts[is_new], kind="stable")]
    return (*base_keys, *new_keys[:MAX_NEW_FEATURES].tolist())


@dataclass(frozen=True)
class WordTask(SupervisedTask):
    """Examples are spans of tokens. `seq_length` counts their characters, without white space."""

    predictor_class = WordPredictor
    max_example_length = 256
    task_coefficients: ClassVar = {
        "min_two_layer_weights": math.inf,
        "small_text_width": 64,
        "chars_per_weight": 150,
        "embedding": 32,
        "chars_per_step": 1200,
        "epochs": 90,
        "epochs_exponent": -0.3,
        "learning_rate": 0.004,
        "weight_decay": 0.02,
        "dropout": 0.17,
        "weight_drop": 0.04,
    }

    @classmethod
    def needs_case(cls, dataset: Dataset, task_config: TaskConfig, device: str) -> bool:
        return cls.has_mixed_case(dataset)

    @classmethod
    def add_labels(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        tokens = _tokenize_dataset(dataset, initial_metadata.task_config)
        spans = tokens.row_spans.select(dataset.training_rows)
        tags_by_row = [
            tokens.tags[start:stop] for start, stop in zip(spans.starts, spans.stops, strict=True)
        ]
        counts = Counter(tag for tags in tags_by_row for tag in tags)
        for name in find_private_names(dataset, tags_by_row, base_metadata):
            del counts[name]
        max_tags = MAX_BIO_TAGS if bio.is_bio(list(counts)) else MAX_LABELS
        labels = build_labels(counts, base_metadata, max_tags)
        if len(labels.names) < 2:
            raise dataset.make_input_error(
                0,
                "in this and the other rows, fewer than two tags occur in two different rows, so "
                "there is nothing to learn",
            )
        base_keys = base_metadata.word_features if base_metadata else ()
        word_features = _select_features(dataset, tokens, base_keys)
        return replace(initial_metadata, labels=labels, word_features=word_features)

    @cached_property
    def _corpus(self) -> EncodedCorpus:
        tokens = _tokenize_dataset(self.dataset, self.metadata.task_config)
        ids_by_tag = self.metadata.labels.build_id_map()
        target_ids = np.array([ids_by_tag.get(tag, PADDING) for tag in tokens.tags])
        words = WordVocabulary(self.metadata).encode(tokens.words)
        return EncodedCorpus(words, tokens.word_indices, target_ids)

    def list_examples(self, sequence_length: int) -> tuple[Spans, Ints]:
        """Return the training sentences and their sizes. Overlong ones are halved."""
        tokens = _tokenize_dataset(self.dataset, self.metadata.task_config)
        sentences = tokens.row_spans.select(self.dataset.training_rows)
        word_lengths = self._corpus.words.lengths[tokens.word_indices]
        character_offsets = np.append(0, np.cumsum(word_lengths))
        min_word_length = MIN_WORD_LENGTH_FRACTION * word_lengths.mean()

        def compute_sizes(spans: Spans) -> Ints:
            character_counts = character_offsets[spans.stops] - character_offsets[spans.starts]
            min_sizes = np.ceil(min_word_length * spans.lengths).astype(np.int64)
            return np.maximum(character_counts, min_sizes)

        while True:
            sizes = compute_sizes(sentences)
            is_overlong = (sizes > sequence_length) & (sentences.lengths > 1)
            if not is_overlong.any():
                return sentences, sizes
            sentences = sentences.split_at((sentences.starts + sentences.lengths // 2)[is_overlong])

    def add_targets(self, *_: Any, **__: Any) -> PackedBatch:
        raise NotImplementedError("WordBatches adds the targets")

    def build_batches(
        self, metadata: ModelMetadata, base_model: Model | None, rows: slice, device: str
    ) -> Batches:
        config = metadata.training_config
        pairs = Rehearsal.from_tensors(base_model.statistics if base_model else {}).training_pairs
        new_row_count = count_text_rows(config) if pairs else config.batch_size
        local_rows = np.arange(config.batch_size)[rows]
        is_new = local_rows < new_row_count
        parts = [SentenceRows(self, self._corpus, metadata, new_row_count, local_rows[is_new])]
        if rehearsal_row_count := config.batch_size - new_row_count:
            task = self._make_synthetic_task(pairs)
            rehearsal_rows = local_rows[~is_new] - new_row_count
            parts.append(
                SentenceRows(task, task._corpus, metadata, rehearsal_row_count, rehearsal_rows)
            )
        return WordBatches(parts, config.seq_length)

    def compute_statistics(
        self, base_model: Model | None, shared_statistics: dict[str, Any], device: str
    ) -> dict[str, Any]:
        statistics = super().compute_statistics(base_model, shared_statistics, device)
        if bio.is_bio(names := self.metadata.labels.names):
            tokens = _tokenize_dataset(self.dataset, self.metadata.task_config)
            spans = tokens.row_spans.select(self.dataset.training_rows)
            sentences = map(
                self._corpus.target_ids.__getitem__, map(slice, spans.starts, spans.stops)
            )
            base_counts = base_model.statistics.get(TRANSITION_COUNTS) if base_model else None
            statistics[TRANSITION_COUNTS] = count_transitions(sentences, len(names), base_counts)
        return statistics

    def describe_memorization(
        self, model: Model, max_characters: int, input_config: InputConfig, backend: Backend
    ) -> list[str]:
        return ["It holds the hashes of words and n-grams that two or more of its texts share."]
