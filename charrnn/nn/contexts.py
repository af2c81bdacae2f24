"""A language model with n-gram logits beside its network. See `data/contexts.py`."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Backend, ContextArguments, Resets, Weight
from charrnn.config.schema import Architecture
from charrnn.data.contexts import MIN_ORDER, ContextTable, get_weight_shape
from charrnn.nn.dropout import Dropout
from charrnn.nn.encoder import Feature
from charrnn.nn.head import Head
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.module import Parameter
from charrnn.nn.parameters import Role

# Multiplies the table's weights, and so their effective learning rate. After an epoch of Tiny
# Shakespeare, the loss is the same from 0.4 to 1.4, and 0.02 higher with 0.2.
WEIGHT_SCALE = 0.4
FLOPS_PER_LOOKUP = 6000  # one order of one position takes as long in training as this many


class ContextDropout(Dropout):
    """Drops whole contexts, so that the network also learns to predict without them."""

    option_name = "ngram_dropout"


class ContextHead(Head):
    """A head whose input (N, H + K) is the encoder's output, followed by the symbol history."""

    table: ContextTable

    def __init__(self, name: str, input_size: int, class_count: int, order: int) -> None:
        super().__init__(name, input_size, class_count)
        self.input_size = input_size
        self.order = order
        self.weight = Parameter("contexts.weight", Role.BIAS, 0, *get_weight_shape(order))
        self.dropout = ContextDropout()

    def build_arguments(self, histories: Floats) -> ContextArguments:
        """Return the arguments for inference on `histories` (N, K)."""
        gates = np.full((len(histories), self.order - MIN_ORDER + 1), WEIGHT_SCALE, np.float32)
        excluded_ids = np.full(len(histories), -1)
        return ContextArguments(self.table, self.weight.value, histories, gates, excluded_ids)

    def train_on_batch(
        self, x: Floats, histories: Floats, batch: Any, scale: Floats
    ) -> tuple[Floats, Floats]:
        """Like `forward_backward`, for the encoder's output `x` (N, H) and `histories` (N, K).

        Each position's own occurrence is left out of the counts (`batch.counted_ids`), or the
        table would predict the training text from itself, and the network would trust it too much.
        """
        arguments = self.build_arguments(histories)
        gates = self.buffers.get_matrix("gates", *arguments.gates.shape)
        self.backend.gather_rows(gates, arguments.gates)
        self.dropout.apply_mask(gates, batch.targets.shape[1])
        excluded_ids = getattr(batch, "counted_ids", arguments.excluded_ids).ravel()
        nats = np.empty(len(x), np.float32, like=x)
        d_x = self.buffers.get_matrix("d_x", *x.shape)
        for rows in self.split_rows(len(x)):
            arguments = ContextArguments(
                self.table, self.weight.value, histories[rows], gates[rows], excluded_ids[rows]
            )
            logits = super()._compute_device_logits(x[rows])
            self.backend.add_context_logits(arguments, logits)
            self.backend.cross_entropy(logits, batch.targets.ravel()[rows], nats[rows], scale)
            if (d_weight := self.weight.grad) is not None:
                if not self.weight.mark_written():
                    self.backend.scatter_add_rows(d_weight, d_weight[:0], None, False)
                self.backend.context_logits_backward(arguments, logits, d_weight)
            self.linear.add_gradients(x[rows], logits, logits)
            self.linear.backward(logits, d_x[rows])
        return nats, d_x

    def _compute_device_logits(self, x: Floats) -> Floats:
        logits = super()._compute_device_logits(x[:, : self.input_size])
        self.backend.add_context_logits(self.build_arguments(x[:, self.input_size :]), logits)
        return logits


class ContextLanguageNetwork(LanguageNetwork):
    """A language network whose head also reads the last K = `architecture.ngram_order` symbols.

    That history is part of the state, as an extra layer (B, L + 1, S * H), and of the outputs
    (N, H + K). So whatever copies, shares or resets states needs no knowledge of it.
    """

    head: ContextHead

    def __init__(self, architecture: Architecture, vocabulary_size: int, *features: Feature):
        super().__init__(architecture, vocabulary_size, *features)
        self.order = architecture.ngram_order
        self.head = ContextHead("head", architecture.hidden, vocabulary_size, self.order)
        self.lookup_flops_per_token = FLOPS_PER_LOOKUP * (self.order - MIN_ORDER + 1)
        self.state_shape = architecture.layers + 1, self.state_shape[1]

    def attach_statistics(self, statistics: Mapping[str, Any]) -> Self:
        self.head.table = ContextTable.from_tensors(statistics)
        return self

    def bind(
        self,
        backend: Backend,
        weights: Mapping[str, Weight],
        gradient: Mapping[str, Floats] | None = None,
    ) -> Self:
        arrays: Iterable[Any] = self.head.table
        self.head.table = ContextTable._make(backend.to_device(array) for array in arrays)
        return super().bind(backend, weights, gradient)

    def forward(self, inputs: Ints, resets: Resets, state: Floats) -> tuple[Floats, Floats]:
        encoded, state = super().forward(inputs, resets, state)
        hidden_size = encoded.shape[1]
        outputs = self.buffers.get_matrix("outputs", len(encoded), hidden_size + self.order)
        self.backend.gather_rows(outputs[:, :hidden_size], encoded)
        self._extend_history(outputs[:, hidden_size:], inputs, resets, state)
        return outputs, state

    def forward_backward(self, batch: Any, state: Floats, scale: Floats) -> tuple[Floats, Floats]:
        resets = Resets(batch.resets)
        feature_ids = self.encoder.get_feature_ids(batch)
        encoded, state = self.encoder.forward(batch.inputs, state, resets, feature_ids=feature_ids)
        histories = self.buffers.get_matrix("histories", len(encoded), self.order)
        self._extend_history(histories, batch.inputs, resets, state)
        nats, d_encoded = self.head.train_on_batch(encoded, histories, batch, scale)
        self.encoder.backward(d_encoded)
        return nats, state

    def get_outputs(self, state: Floats) -> Floats:
        return np.hstack([super().get_outputs(state), state[:, -1, : self.order]])

    def _extend_history(self, out: Floats, inputs: Ints, resets: Resets, state: Floats) -> None:
        """Write each position's history to `out` (N, K), and the final one into `state`."""
        if resets.initial_states is not None:
            resets = resets._replace(initial_states=resets.initial_states[:, -1, : self.order])
        ids = inputs.reshape(resets.mask.shape)
        self.backend.extend_history(out, ids, resets, state[:, -1, : self.order])
