"""Inference for a translator: beam search, and teacher-forced scoring of targets."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import chain, repeat

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Resets
from charrnn.data.examples import tokenize_target
from charrnn.data.normalization import decompose
from charrnn.data.packing import PackedBatch, Placement, add_decoder_targets
from charrnn.decoding import beam_search
from charrnn.model.metadata import ModelMetadata
from charrnn.nn.softmax import log_softmax
from charrnn.tasks.predictor import Prediction, Predictor
from charrnn.tasks.translate.network import TranslatorNetwork

MAX_SEQUENCE_LENGTH = 500  # characters of a text, and tokens of a translation
MAX_DECOMPOSED_LENGTH = 4  # code points of one decomposed character
# The end token and the copy token, which stands for the text's next out-of-vocabulary character.
SPECIAL_TOKENS = ("", "\0")
COPY_ID = 1


def get_max_tokens(metadata: ModelMetadata) -> int:
    """Return the maximum length of a translation, in tokens after any decomposition."""
    return MAX_SEQUENCE_LENGTH * (MAX_DECOMPOSED_LENGTH if metadata.normalization.decomposes else 1)


def split_target(target: str, metadata: ModelMetadata) -> Sequence[str]:
    """Return the decoder's tokens for `target`. Characters are decomposed as the input's are."""
    separator = metadata.task_config.target_separator
    decomposes = metadata.normalization.decomposes and not separator
    return decompose(target) if decomposes else tokenize_target(target, separator)


def encode_target(
    target: str, metadata: ModelMetadata, ids_by_token: Mapping[str, int]
) -> list[int]:
    """Return the token ids of `target` and the end token. Unknown tokens become COPY_ID."""
    tokens = split_target(target, metadata)
    return [*(ids_by_token.get(token, COPY_ID) for token in tokens), beam_search.END_ID]


class TranslationPredictor(Predictor):
    """Predicts a token sequence for each text."""

    max_text_length = MAX_SEQUENCE_LENGTH

    def predict_top_k(self, texts: Sequence[str], top_k: int) -> list[list[Prediction]]:
        texts = list(map(self.prepare_text, texts))
        unknown_id = self.metadata.vocabulary.unknown_id
        separator = self.metadata.task_config.target_separator
        max_tokens = get_max_tokens(self.metadata)

        def search_batch(
            network: TranslatorNetwork, batch: PackedBatch, _: Ints
        ) -> list[list[tuple[float, list[int]]]]:
            memory, initial_states = network.encode(batch)
            start_offsets = batch.start_offsets[0]
            lengths = batch.lengths[0]
            is_in_text = np.arange(len(batch.inputs))[:, None] < lengths
            has_unknown = ((batch.inputs == unknown_id) & is_in_text).any(axis=0)
            may_copy = has_unknown & (not separator)

            def run_step(
                batch_indices: Ints, last_ids: Ints, state: Floats
            ) -> tuple[Floats, Floats]:
                resets = Resets(np.zeros((1, len(last_ids)), bool))
                source_spans = len(lengths), start_offsets[batch_indices], lengths[batch_indices]
                outputs, state = network.decode(last_ids, resets, state, memory, source_spans)
                log_probabilities = log_softmax(network.head.compute_logits(outputs))
                log_probabilities[~may_copy[batch_indices], COPY_ID] = -np.inf
                return log_probabilities, state

            max_lengths = np.minimum(2 * lengths + self.metadata.longest_record, max_tokens)
            return beam_search.search_beam(
                run_step, initial_states, max_lengths, self.beam_width, top_k
            )

        return [
            [
                Prediction(self._format_output(text, output_ids), math.exp(log_probability))
                for log_probability, output_ids in hypotheses
            ]
            for text, hypotheses in zip(texts, self.map_batches(texts, search_batch), strict=True)
        ]

    def compute_target_logits(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[Floats, Ints]]:
        ids_by_token = self.metadata.labels.build_id_map()
        max_length = get_max_tokens(self.metadata) + 1
        encoded_targets = [
            np.array(encode_target(target, self.metadata, ids_by_token)[:max_length])
            for target in targets
        ]
        lengths = np.array(list(map(len, encoded_targets)))

        def score_batch(
            network: TranslatorNetwork, batch: PackedBatch, text_indices: Ints
        ) -> list[tuple[Floats, Ints]]:
            placement = Placement.create_unpacked(np.full(len(text_indices), len(batch.inputs)))
            batch_ids = np.concatenate([encoded_targets[index] for index in text_indices])
            batch = add_decoder_targets(batch, placement, lengths[text_indices], batch_ids)
            logits = network.head.compute_logits(network.forward(batch))
            logits = logits.reshape(*batch.inputs.shape, -1)
            return [
                (logits[: lengths[index], row].copy(), encoded_targets[index])
                for row, index in enumerate(text_indices)
            ]

        results = self.map_batches(texts, score_batch, lengths)
        for text, target, (_, target_ids) in zip(texts, targets, results, strict=True):
            self._mark_unproducible(text, target, target_ids)
        return results

    def _format_output(self, text: str, output_ids: list[int]) -> str:
        """Return `output_ids` as a string, with each COPY_ID resolved from the source `text`."""
        unknown_characters = chain(self._find_unknown_characters(text), repeat(""))
        tokens = [
            next(unknown_characters) if token_id == COPY_ID else self.label_names[token_id]
            for token_id in output_ids
        ]
        if separator := self.metadata.task_config.target_separator:
            return separator.join(tokens)
        return unicodedata.normalize("NFC", "".join(tokens))

    def _mark_unproducible(self, text: str, target: str, target_ids: Ints) -> None:
        """Set each COPY_ID in `target_ids` to -1, unless copying gives the target's token."""
        copy_indices = np.flatnonzero(target_ids == COPY_ID).tolist()
        if copy_indices:
            target_tokens = split_target(target, self.metadata)
            may_copy = not self.metadata.task_config.target_separator
            unknown_characters = iter(self._find_unknown_characters(text) if may_copy else "")
            for index in copy_indices:
                if target_tokens[index] != next(unknown_characters, None):
                    target_ids[index] = -1

    def _find_unknown_characters(self, text: str) -> str:
        """Return the out-of-vocabulary characters of `text`, in order."""
        return self.metadata.normalization.apply(text).translate(self._vocabulary_deletion_table)
