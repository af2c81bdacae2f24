"""Training of a translator: the target of each text is a token sequence."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import ClassVar, NamedTuple

import numpy as np

from charrnn.arrays import Ints
from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig, TaskConfig
from charrnn.data.dataset import Dataset
from charrnn.data.examples import tokenize_target
from charrnn.data.normalization import Normalization, decompose
from charrnn.data.packing import PackedBatch, Placement, add_decoder_targets
from charrnn.data.spans import Spans
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.tasks.base import build_labels
from charrnn.tasks.supervised import probes
from charrnn.tasks.supervised.batches import UnknownTokenMask
from charrnn.tasks.supervised.privacy import find_private_names
from charrnn.tasks.supervised.task import SupervisedTask
from charrnn.tasks.translate.predictor import (
    COPY_ID,
    MAX_SEQUENCE_LENGTH,
    SPECIAL_TOKENS,
    TranslationPredictor,
    encode_target,
    split_target,
)

MAX_VOCABULARY_SIZE = 50_000  # distinct target tokens
MAX_CHECKED_CHARACTERS = 500_000  # of the training texts, in the memorization check
# The probe that tests whether letter case is informative predicts the first token from a prefix.
PROBE_PREFIX_LENGTH = 8


class EncodedTargets(NamedTuple):
    """The targets of all rows, concatenated into N tokens."""

    spans: Spans  # of each row's tokens
    output_ids: Ints  # (N,): ids in the target vocabulary
    source_ids: Ints  # (N,): ids in the source vocabulary, or 0 if the row's text lacks the token


@dataclass(frozen=True)
class TranslateTask(SupervisedTask):
    """Sequence-to-sequence training: a target's length is independent of its text's."""

    predictor_class = TranslationPredictor
    max_example_length = MAX_SEQUENCE_LENGTH + 1
    task_coefficients: ClassVar = {
        "epochs": 200,
        "epochs_exponent": -0.22,
        "max_epochs": 50,
        "small_text_width": 224,
        "learning_rate": 0.007,
        "weight_decay": 0.01,
        "dropout": 0.042,
    }

    @classmethod
    def needs_case(cls, dataset: Dataset, task_config: TaskConfig, device: str) -> bool:
        if not cls.has_mixed_case(dataset):
            return False
        texts, targets = zip(*map(dataset.get_pair, dataset.training_rows), strict=True)
        separator = task_config.target_separator
        if not (separator or probes.has_uniform_case(targets)):
            return True  # the targets' capitals are likely to be copied
        first_tokens = ["".join(tokenize_target(target, separator)[:1]) for target in targets]
        prefixes = [text[:PROBE_PREFIX_LENGTH] for text in texts]
        return probes.is_case_informative(prefixes, first_tokens, device)

    @classmethod
    def choose_normalization(
        cls,
        dataset: Dataset,
        task_config: TaskConfig,
        base_metadata: ModelMetadata | None,
        device: str,
    ) -> Normalization:
        """Return the normalization, which for a new model decomposes any composed characters.

        Characters with a common letter, jamo or combining mark then share its parameters.
        """
        normalization = super().choose_normalization(dataset, task_config, base_metadata, device)
        characters = set(map(chr, dataset.corpus.alphabet))
        if not task_config.target_separator:
            characters.update("".join(dataset.table.targets))
        has_composed = any(decompose(character) != character for character in characters)
        return normalization if base_metadata else replace(normalization, decomposes=has_composed)

    @classmethod
    def add_labels(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        for row, length in enumerate(dataset.table.row_spans.lengths.tolist()):
            target_tokens = tokenize_target(
                dataset.table.targets[row], initial_metadata.task_config.target_separator
            )
            text_length = length - 1  # without the terminator
            if max(text_length, len(target_tokens)) > MAX_SEQUENCE_LENGTH:
                raise dataset.make_input_error(
                    row,
                    f"a text or its translation is longer than {MAX_SEQUENCE_LENGTH}, the limit: "
                    f"got {text_length:,} characters and {len(target_tokens):,} target tokens",
                )
        targets = [
            split_target(dataset.table.targets[row], initial_metadata)
            for row in dataset.training_rows
        ]
        counts = Counter(chain.from_iterable(targets))
        for name in find_private_names(dataset, targets, base_metadata):
            del counts[name]
        max_target_length = max(initial_metadata.longest_record, *map(len, targets))
        # A new model's labels start with the special tokens, as a base model's already do.
        special_labels = replace(initial_metadata.labels, names=SPECIAL_TOKENS, counts=(0, 0))
        label_source = base_metadata or replace(initial_metadata, labels=special_labels)
        labels = build_labels(counts, label_source, MAX_VOCABULARY_SIZE)
        return replace(initial_metadata, labels=labels, longest_record=max_target_length)

    @property
    def final_check_size(self) -> int:
        """The characters read after training, including those of the memorization check."""
        training_length = self.dataset.training_spans.total_length
        return super().final_check_size + min(training_length, MAX_CHECKED_CHARACTERS)

    def describe_memorization(
        self, model: Model, max_characters: int, input_config: InputConfig, backend: Backend
    ) -> list[str]:
        from charrnn.tasks.translate.memorization import describe_memorized_rows

        lines = super().describe_memorization(model, max_characters, input_config, backend)
        return [*lines, describe_memorized_rows(model, self.dataset, max_characters, backend)]

    @cached_property
    def _encoded_targets(self) -> EncodedTargets:
        metadata = self.metadata
        ids_by_token = metadata.labels.build_id_map()
        rows = [
            encode_target(target, metadata, ids_by_token)
            for target in self.normalized_dataset.table.targets
        ]
        lengths = np.fromiter(map(len, rows), np.int64)
        output_ids = np.fromiter(chain.from_iterable(rows), np.int64)
        if metadata.task_config.target_separator:  # only characters can be copied
            source_ids = np.zeros_like(output_ids)
        else:
            source_ids = self._find_source_ids(output_ids, lengths)
        return EncodedTargets(Spans(np.cumsum(lengths) - lengths, lengths), output_ids, source_ids)

    def _find_source_ids(self, output_ids: Ints, target_lengths: Ints) -> Ints:
        """Return the source vocabulary id of each of `output_ids`, or 0 if its text lacks it."""
        vocabulary = self.metadata.vocabulary
        corpus = self.normalized_dataset.corpus
        ids_by_symbol = {symbol: index for index, symbol in enumerate(vocabulary.symbols)}
        id_table = [ids_by_symbol.get(name, 0) for name in self.metadata.labels.names]
        source_ids = np.array(id_table, np.int64)[output_ids]
        # A key identifies a (row, symbol) pair, so one membership test covers all rows.
        row_keys = np.arange(len(target_lengths)) * len(ids_by_symbol)
        text_ids = vocabulary.encode(corpus.alphabet)[corpus.codes]
        text_keys = np.repeat(row_keys, self.normalized_dataset.table.row_spans.lengths) + text_ids
        target_keys = np.repeat(row_keys, target_lengths) + source_ids
        return source_ids * np.isin(target_keys, text_keys, kind="sort")

    def list_examples(self, sequence_length: int) -> tuple[Spans, Ints]:
        """Return the training texts, and for each the greater of its and its target's length."""
        text_spans = self.normalized_dataset.training_spans
        target_spans = self._encoded_targets.spans.select(self.normalized_dataset.training_rows)
        return text_spans, np.maximum(text_spans.lengths, target_spans.lengths)

    def add_targets(
        self,
        batch: PackedBatch,
        placement: Placement,
        example_spans: Spans,
        unknown_mask: UnknownTokenMask,
    ) -> PackedBatch:
        """Add the decoder's targets. A character masked as unknown in the text becomes COPY_ID."""
        targets = self._encoded_targets
        target_spans = targets.spans.select(
            self.normalized_dataset.table.find_rows(example_spans.starts)
        )
        indices, _ = target_spans.get_all_indices()
        source_ids = targets.source_ids[indices]
        is_copy = (source_ids > 0) & unknown_mask(example_spans, target_spans.lengths, source_ids)
        target_ids = np.where(is_copy, COPY_ID, targets.output_ids[indices])
        return add_decoder_targets(batch, placement, target_spans.lengths, target_ids)
