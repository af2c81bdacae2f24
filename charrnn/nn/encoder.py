"""The encoder of every task: embedding tables, followed by a stack of recurrent layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Resets
from charrnn.cells import CELLS
from charrnn.config.schema import Architecture
from charrnn.data.packing import PackedBatch
from charrnn.nn.dropout import Dropout
from charrnn.nn.embedding import Embedding, LayerInputs
from charrnn.nn.module import Layer
from charrnn.nn.stack import RecurrentStack


class Feature(NamedTuple):
    """A categorical input of each token, such as a label. Its embedding is added to the token's."""

    name: str  # of its table, `{name}.weight`, and of the batch field that holds its (T, B) ids
    vocabulary_size: int
    std: float = 1.0  # of the initial weights


class Encoder(Layer):
    """Maps token ids, and the ids of any `features`, to one vector for each token.

    `direction_count` is 2 for a bidirectional encoder. With `has_input_dropout`, the sum of the
    token and feature embeddings passes through dropout.
    """

    def __init__(
        self,
        architecture: Architecture,
        vocabulary_size: int,
        features: Sequence[Feature] = (),
        direction_count: int = 1,
        has_input_dropout: bool = False,
    ) -> None:
        embedding_size = architecture.embedding
        hidden_size = architecture.hidden
        depth = architecture.layers
        self.cell = CELLS[architecture.cell]
        self.features = tuple(features)
        # The order of these attributes fixes the parameter layout and the dropout keys.
        self.embedding = Embedding("embedding", vocabulary_size, embedding_size)
        self.feature_embeddings = [
            Embedding(feature.name, feature.vocabulary_size, embedding_size, feature.std)
            for feature in features
        ]
        self.input_dropout = Dropout() if has_input_dropout else None
        self.rnn = RecurrentStack(
            "rnn", self.cell, embedding_size, hidden_size, depth, direction_count
        )
        self.output_size = self.rnn.output_size

        # Without features, the first input projection is computed per token id, not per token.
        total_input_size = hidden_size * depth + self.output_size * (depth - 1)
        total_input_size += embedding_size if features else 0
        self.flops_per_token = 2 * self.cell.gate_count * self.output_size * total_input_size

    @classmethod
    def create_for_sequences(
        cls,
        architecture: Architecture,
        direction_count: int,
        vocabulary_size: int,
        bigram_count: int,
    ) -> Self:
        """Create an encoder for `encode_sequences`. A `bigram_count` of 0 omits the bigrams."""
        # Row 0 of the table is shared by all out-of-vocabulary bigrams.
        features = [Feature("bigrams", bigram_count + 1, 0.1)] if bigram_count else []
        return cls(architecture, vocabulary_size, features, direction_count, has_input_dropout=True)

    def get_feature_ids(self, batch: Any) -> list[Ints]:
        """Return the (T, B) ids of each feature from `batch`."""
        return [getattr(batch, feature.name) for feature in self.features]

    def forward(
        self, ids: Ints, state: Floats, *resets: Resets, feature_ids: Sequence[Ints] = ()
    ) -> tuple[Floats, Floats]:
        """Return the outputs (N, directions * H) for `ids` (T, B), and the final state.

        `state` is (B, L * directions, S * H). `resets` has one item for each direction, and
        `feature_ids` has one (T, B) array for each feature.
        """
        self._batch_size = len(state)
        inputs = self.embedding.forward(ids.ravel(), as_table=not self.features)
        if self.features:
            self._add_features(inputs, feature_ids)
        return self.rnn.forward(inputs, state, *resets)

    def encode_sequences(self, batch: PackedBatch) -> Floats:
        """Return the outputs (N, directions * H) for a batch of complete sequences.

        In each direction, every sequence starts from a zero state.
        """
        state = self.rnn.make_zero_state(batch.inputs.shape[1])
        resets = Resets(batch.start_mask), Resets(batch.end_mask)
        outputs, _ = self.forward(
            batch.inputs, state, *resets, feature_ids=self.get_feature_ids(batch)
        )
        return outputs

    def backward(self, d_outputs: Floats, d_state: Floats | None = None) -> None:
        """Accumulate the parameter gradients for `d_outputs` (N, directions * H).

        `d_state` is the gradient of the final state. It defaults to zero.
        """
        if d_state is None:
            d_state = self.rnn.make_zero_state(self._batch_size)
        d_inputs, _ = self.rnn.backward(d_outputs, d_state)
        if self.features and self.input_dropout:
            self.input_dropout.apply_mask(d_inputs, self._batch_size)
        for embedding in (self.embedding, *self.feature_embeddings):
            embedding.backward(d_inputs)

    def _add_features(self, inputs: LayerInputs, feature_ids: Sequence[Ints]) -> None:
        """Add the feature embeddings to `inputs.values` (N, E) in place, and apply dropout."""
        for embedding, ids in zip(self.feature_embeddings, feature_ids, strict=True):
            values = embedding.forward(ids.ravel(), as_table=False).values
            self.backend.scatter_add_rows(inputs.values, values, np.arange(ids.size), True)
        if self.input_dropout:
            self.input_dropout.apply_mask(inputs.values, self._batch_size)
