"""The word tagger's network: one RNN reads each word's characters, and another reads the words."""

from typing import NamedTuple, Self

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.backends.base import Resets
from charrnn.cells import CELLS
from charrnn.config.schema import Architecture
from charrnn.model.metadata import ModelMetadata
from charrnn.nn.dropout import Dropout
from charrnn.nn.embedding import Embedding, LayerInputs
from charrnn.nn.encoder import Encoder
from charrnn.nn.head import Head
from charrnn.nn.network import Network
from charrnn.nn.stack import RecurrentStack
from charrnn.tasks.words.features import FEATURE_COUNT

TYPICAL_WORD_LENGTH = 5  # characters; it converts the cost of a word to that of a time step


class WordBatch(NamedTuple):
    """B rows, each with T character steps that spell its S word steps.

    An offset is a flat index into a (T, B) array.
    """

    inputs: Ints  # (T, B): symbol ids
    word_start_mask: Bools  # (T, B)
    word_end_mask: Bools  # (T, B)
    first_offsets: Ints  # (S, B): of each word's first character
    last_offsets: Ints  # (S, B): of its last character
    lengths: Ints  # (S, B): 0 for padding
    feature_ids: Ints  # (FEATURE_COUNT * S, B)
    sentence_start_mask: Bools  # (S, B)
    sentence_end_mask: Bools  # (S, B)
    targets: Ints  # (S, B)

    @property
    def character_count(self) -> int:
        return int(self.lengths.sum())

    def shard(self, rows: slice) -> Self:
        """Return a batch of only `rows`."""
        shard = type(self)._make(array[:, rows] for array in self)
        batch_size, row_count = self.inputs.shape[1], shard.inputs.shape[1]
        return shard._replace(
            first_offsets=shard.first_offsets // batch_size * row_count + np.arange(row_count),
            last_offsets=shard.last_offsets // batch_size * row_count + np.arange(row_count),
        )


class WordTaggerNetwork(Network):
    """Classifies each word from its own vector and from the sentence RNN's output at it.

    A word's vector (2H) is the final states of a bidirectional RNN over its characters, plus its
    features' embeddings. With F features, C tags and D as the sentence RNN's output size:

    | Parameter | Shape |
    | `embedding.weight`, `rnn.*` | as in `Encoder`, with one layer |
    | `features.weight` | (F + 1, 2H) |
    | `sentence.*` | as in `RecurrentStack` |
    | `head.weight`, `head.bias` | (C, D + 2H), (C,) |
    """

    state_shape = 0, 0  # no recurrent state is carried between batches

    def __init__(self, metadata: ModelMetadata) -> None:
        architecture = metadata.architecture
        hidden_size = self.hidden_size = architecture.hidden
        cell = CELLS[architecture.cell]
        direction_count = 2 if metadata.task_config.direction == "both" else 1
        character_architecture = Architecture(
            architecture.cell, 1, hidden_size, architecture.embedding
        )
        self.encoder = Encoder(character_architecture, len(metadata.vocabulary), direction_count=2)
        self.word_size = self.encoder.output_size
        self.features = Embedding("features", len(metadata.word_features) + 1, self.word_size, 0.0)
        self.feature_dropout = Dropout()
        self.sentence = RecurrentStack(
            "sentence", cell, self.word_size, hidden_size, architecture.layers, direction_count
        )
        self.head_input_size = self.sentence.output_size + self.word_size
        self.head = Head("head", self.head_input_size, len(metadata.labels.names))

        word_parameters = [*self.sentence.get_parameters(), *self.head.get_parameters()]
        word_flops = 2 * sum(int(np.prod(parameter.spec.shape)) for parameter in word_parameters)
        self.flops_per_token = self.encoder.flops_per_token + word_flops // TYPICAL_WORD_LENGTH

    def encode_words(self, batch: WordBatch) -> Floats:
        """Return the vectors (S * B, 2H) of `batch`'s words. None depends on another word."""
        batch_size = batch.inputs.shape[1]
        word_count = batch.lengths.size
        outputs, _ = self.encoder.forward(
            batch.inputs,
            self.encoder.rnn.make_zero_state(batch_size),
            Resets(batch.word_start_mask),
            Resets(batch.word_end_mask),
        )
        final_states = self.buffers.get_matrix("final_states", word_count, self.word_size)
        for columns, offsets in self._locate_final_states(batch):
            self.backend.gather_rows(final_states[:, columns], outputs[:, columns], offsets)

        embeddings = self.features.forward(batch.feature_ids.ravel(), as_table=False).values
        vectors = self.buffers.get_matrix("vectors", word_count, self.word_size)
        self.backend.scatter_add_rows(vectors, embeddings, _index_features(word_count), False)
        self.feature_dropout.apply_mask(vectors, batch_size)
        self.backend.scatter_add_rows(vectors, final_states, np.arange(word_count), True)
        return vectors

    def encode_sentences(self, vectors: Floats, start_mask: Bools, end_mask: Bools) -> Floats:
        """Return the head's inputs (S * B, D + 2H) for the word `vectors` (S * B, 2H).

        The masks (S, B) mark each sentence's first and last word.
        """
        state = self.sentence.make_zero_state(start_mask.shape[1])
        outputs, _ = self.sentence.forward(
            LayerInputs(vectors), state, Resets(start_mask), Resets(end_mask)
        )
        head_inputs = self.buffers.get_matrix("head_inputs", len(vectors), self.head_input_size)
        self.backend.gather_rows(head_inputs[:, : self.sentence.output_size], outputs)
        self.backend.gather_rows(head_inputs[:, self.sentence.output_size :], vectors)
        return head_inputs

    def forward_backward(
        self, batch: WordBatch, state: Floats, scale: Floats
    ) -> tuple[Floats, Floats]:
        batch_size = batch.inputs.shape[1]
        word_count = batch.lengths.size
        head_inputs = self.encode_sentences(
            self.encode_words(batch), batch.sentence_start_mask, batch.sentence_end_mask
        )
        losses, d_head_inputs = self.head.forward_backward(
            head_inputs, batch.targets.ravel(), scale
        )

        context_size = self.sentence.output_size
        d_vectors, _ = self.sentence.backward(
            d_head_inputs[:, :context_size], self.sentence.make_zero_state(batch_size)
        )
        self.backend.scatter_add_rows(
            d_vectors, d_head_inputs[:, context_size:], np.arange(word_count), True
        )

        d_outputs = self.get_zeroed_buffer("d_outputs", batch.inputs.size, self.word_size)
        for columns, offsets in self._locate_final_states(batch):
            self.backend.scatter_add_rows(
                d_outputs[:, columns], d_vectors[:, columns], offsets, True
            )
        self.encoder.backward(d_outputs)

        self.feature_dropout.apply_mask(d_vectors, batch_size)
        d_embeddings = self.buffers.get_matrix(
            "d_embeddings", batch.feature_ids.size, self.word_size
        )
        self.backend.gather_rows(d_embeddings, d_vectors, _index_features(word_count))
        self.features.backward(d_embeddings)
        return losses, state

    def _locate_final_states(self, batch: WordBatch) -> list[tuple[slice, Ints]]:
        """Return each direction's columns in the encoder's outputs, and its last step's rows."""
        return [
            (slice(self.hidden_size), batch.last_offsets.ravel()),
            (slice(self.hidden_size, None), batch.first_offsets.ravel()),
        ]


def _index_features(word_count: int) -> Ints:
    """Return the index of the word that each element of `WordBatch.feature_ids` belongs to."""
    return np.tile(np.arange(word_count), FEATURE_COUNT)
