"""The training task of a language model."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from charrnn.backends.base import Backend
from charrnn.config.schema import InputConfig
from charrnn.data.dataset import Dataset
from charrnn.data.spans import Spans
from charrnn.distributed import Communicator
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters
from charrnn.scoring.scorer import SCORING_BLOCK_SIZE, Scorer
from charrnn.tasks.base import Batches, Task, build_labels, count_text_rows, get_row_label_ids
from charrnn.tasks.generate.batches import CountedBatches, LabelledBatches, TextBatches
from charrnn.tasks.generate.context_counts import build_context_table
from charrnn.tasks.generate.rehearsal import RehearsalBatches

# Characters that a rank reads before its shard of the validation set, to warm up its state.
WARMUP_LENGTH = 500
# The length of a training text, in characters, at which half of each batch is rehearsal.
HALF_REHEARSAL_LENGTH = 3000
# Fine-tuning extends a model of records, or of text as repetitive as a log, so it must not forget.
# In prose, this much rehearsal would leave the base model's style in the samples.
MIN_STRUCTURED_REHEARSAL_FRACTION = 0.5
REPETITIVE_LOSS_THRESHOLD = math.log(2)  # nats per character
END_LOGIT_PENALTY = 5.0  # nats: a new end symbol starts 150 times less likely than a newline


@dataclass(frozen=True)
class GenerateTask(Task):
    """Trains a language model on running text or records, optionally conditioned on labels."""

    supports_cross_validation = True

    @classmethod
    def build_metadata(
        cls, dataset: Dataset, initial_metadata: ModelMetadata, base_metadata: ModelMetadata | None
    ) -> ModelMetadata:
        return replace(
            initial_metadata,
            labels=build_labels(filter(None, dataset.table.targets), base_metadata),
        )

    def get_planner_coefficients(self) -> Mapping[str, float]:
        """Train a label-conditioned model for longer, and keep it shallow.

        Each label has a separate distribution to learn, and short records gain nothing from depth.
        """
        if self.metadata.labels.names:
            return {"epochs": 3, "min_two_layer_weights": 1e6, "repetition_exponent": 0}
        return {}

    @property
    def final_check_size(self) -> int:
        """The memorization check reads the whole training set at most."""
        return self.epoch_size

    def build_batches(
        self, metadata: ModelMetadata, base_model: Model | None, rows: slice, device: str
    ) -> Batches:
        training_config = metadata.training_config
        if base_model and count_text_rows(training_config) < training_config.batch_size:
            return RehearsalBatches(self.dataset, base_model, rows, device)
        if metadata.architecture.ngram_order and not base_model:
            return CountedBatches(self.dataset, metadata, rows)
        if metadata.labels.names:
            return LabelledBatches(self.dataset, metadata, rows)
        return TextBatches(self.dataset, metadata.vocabulary, training_config, rows)

    def compute_network_statistics(
        self, metadata: ModelMetadata, base_model: Model | None
    ) -> dict[str, Any]:
        """Return the context table, if there is one. Fine-tuning keeps the base model's."""
        if base_model:
            return base_model.statistics
        if not metadata.architecture.ngram_order:
            return {}
        return build_context_table(self.dataset, metadata).to_tensors()

    def compute_validation_loss(
        self,
        model: Model,
        spans: Spans,
        character_count: int,
        backend: Backend,
        communicator: Communicator,
    ) -> Generator[None, None, float]:
        if model.metadata.labels.names:
            return (
                yield from self._compute_labelled_loss(
                    model, spans, character_count, backend, communicator
                )
            )
        scorer = Scorer(model, backend)
        shard = communicator.get_shard(character_count)
        warmup_start = max(0, shard.start - WARMUP_LENGTH)
        scorer.score(*self.dataset.get_span_code_points(spans, warmup_start, shard.start))
        block_count = -(-character_count // (communicator.size * SCORING_BLOCK_SIZE // 2))
        total_nats = 0.0
        for bounds in pairwise(np.linspace(shard.start, shard.stop, block_count + 1, dtype=int)):
            yield None
            scores = scorer.score(*self.dataset.get_span_code_points(spans, *bounds))
            total_nats += float(scores.nats.sum(dtype=float))
        return communicator.all_reduce_scalars(total_nats)[0] / character_count

    def _compute_labelled_loss(
        self,
        model: Model,
        spans: Spans,
        character_count: int,
        backend: Backend,
        communicator: Communicator,
    ) -> Generator[None, None, float]:
        """Return the mean loss of the spans that start in the first `character_count` characters.

        Each span is scored by `model` conditioned on the label of its row.
        """
        spans = spans.select(np.cumsum(spans.lengths) - spans.lengths < character_count)
        table_rows = self.dataset.table.find_rows(spans.starts)
        label_ids = get_row_label_ids(self.dataset, model.metadata)[table_rows]
        total_nats = 0.0
        for label_id in np.unique(label_ids).tolist():
            label_spans = spans.select(label_ids == label_id)
            label_model = model.condition_on_label(label_id, backend)
            loss = yield from self.compute_validation_loss(
                label_model, label_spans, label_spans.total_length, backend, communicator
            )
            total_nats += label_spans.total_length * loss
        return total_nats / spans.total_length

    @property
    def has_quantiles(self) -> bool:
        return not self.metadata.labels.names

    def attach_quantiles(
        self, model: Model, spans: Spans, character_count: int, backend: Backend
    ) -> Model:
        from charrnn.tasks.generate.quantiles import compute_quantiles

        quantiles = compute_quantiles(model, self.dataset, spans, character_count, backend)
        return replace(model, metadata=replace(model.metadata, quantiles=quantiles))

    def compute_uniform_loss(self) -> float:
        return math.log(len(self.metadata.vocabulary))

    def choose_seq_length(self, preferred_length: float) -> int:
        """Limit `preferred_length` to four mean records, then to a multiple of 8 in [16, 128]."""
        length = preferred_length
        if record_count := self.dataset.record_count:
            length = min(length, 4 * self.dataset.training_spans.total_length / record_count)
        return 8 * round(np.clip(length, 16, 128) / 8)

    def choose_rehearsal_fraction(self, base_metadata: ModelMetadata) -> float:
        """Rehearse more for a shorter training text, and not at all below 3% of a batch."""
        text_length = self.dataset.training_spans.total_length
        fraction = HALF_REHEARSAL_LENGTH / (HALF_REHEARSAL_LENGTH + text_length)
        base_loss = base_metadata.val_loss or min(
            (entry.train_loss for entry in base_metadata.history), default=1
        )
        if self.dataset.record_count or base_loss < REPETITIVE_LOSS_THRESHOLD:
            fraction = max(fraction, MIN_STRUCTURED_REHEARSAL_FRACTION)
        return round(min(fraction, 0.9), 2) if fraction > 0.03 else 0.0

    def initialize_new_rows(
        self, parameters: FlatParameters, metadata: ModelMetadata, base_model: Model
    ) -> None:
        """Leave the predictions of `base_model` unchanged.

        A new character was the unknown symbol until now, so it copies that symbol's rows and takes
        an equal fraction of its probability. A new end symbol starts as an unlikely newline.
        """
        base_vocabulary = base_model.metadata.vocabulary
        end_id = metadata.vocabulary.end_id
        tensors = parameters.tensors
        bias = tensors["head.bias"]
        new_ids = range(len(base_vocabulary), len(metadata.vocabulary))
        if base_vocabulary.unknown_id is not None:
            new_character_count = sum(symbol_id != end_id for symbol_id in new_ids)
            bias[base_vocabulary.unknown_id] -= math.log(new_character_count + 1)
        for symbol_id in new_ids:
            is_end = symbol_id == end_id
            source_id = base_vocabulary.start_id if is_end else base_vocabulary.unknown_id
            for tensor in (tensors["embedding.weight"], tensors["head.weight"], bias):
                tensor[symbol_id] = tensor[source_id]
            if is_end:
                bias[symbol_id] -= END_LOGIT_PENALTY

    def describe_memorization(
        self, model: Model, max_characters: int, input_config: InputConfig, backend: Backend
    ) -> list[str]:
        from charrnn.tasks.generate.diagnostics import count_copied_records
        from charrnn.tasks.generate.memorization import find_memorized_spans, format_memorization

        memorization = find_memorized_spans(model, self.dataset, max_characters, backend)
        sentences = [format_memorization(memorization, self.dataset, input_config)]
        if counts := count_copied_records(model, self.dataset, backend):
            copy_count, sample_count = counts
            sentences.append(
                f"Samples that are records of the text: {copy_count} of {sample_count}."
            )
        return sentences
