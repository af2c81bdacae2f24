"""The language model: an encoder, and a head that predicts the next token from its outputs."""

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Resets
from charrnn.config.schema import Architecture
from charrnn.data.window import Window
from charrnn.nn.encoder import Encoder, Feature
from charrnn.nn.head import Head
from charrnn.nn.network import Network


class LanguageNetwork(Network):
    """Its state is (B, L, S * H). `features` are further inputs, such as a label."""

    def __init__(self, architecture: Architecture, vocabulary_size: int, *features: Feature):
        self.encoder = Encoder(architecture, vocabulary_size, features)
        self.head = Head("head", architecture.hidden, vocabulary_size)
        self.state_shape = self.encoder.rnn.state_shape
        self.flops_per_token = (
            self.encoder.flops_per_token + 2 * architecture.hidden * vocabulary_size
        )

    def forward(self, inputs: Ints, resets: Resets, state: Floats) -> tuple[Floats, Floats]:
        """Return the outputs (N, H) for the token ids `inputs` (T, B), and the final state."""
        return self.encoder.forward(inputs, state, resets)

    def forward_backward(
        self, batch: Window, state: Floats, scale: Floats
    ) -> tuple[Floats, Floats]:
        """Run truncated backpropagation through time. Return the losses (N,) and final state."""
        feature_ids = self.encoder.get_feature_ids(batch)
        outputs, final_state = self.encoder.forward(
            batch.inputs, state, Resets(batch.resets), feature_ids=feature_ids
        )
        nats, d_outputs = self.head.forward_backward(outputs, batch.targets.ravel(), scale)
        # The truncation: no gradient flows back from later windows.
        self.encoder.backward(d_outputs, d_state=np.zeros_like(state))
        return nats, final_state

    def get_outputs(self, state: Floats) -> Floats:
        """Return the outputs (B, H) of the time step that ended in `state`."""
        return state[:, len(self.encoder.rnn.layers) - 1, : self.encoder.output_size]

    def forward_step(self, ids: Ints, state: Floats) -> tuple[Floats, Floats]:
        """Return the outputs (B, H) and the next state, after one time step on `ids` (B,)."""
        return self.forward(ids, Resets(np.zeros((1, len(ids)), bool)), state)

    def predict_logits(self, ids: Ints, state: Floats) -> tuple[Floats, Floats]:
        """Return the logits (B, V) of the tokens that follow `ids` (B,), and the next state."""
        outputs, state = self.forward_step(ids, state)
        return self.head.compute_logits(outputs), state
