"""Dynamic evaluation (Mikolov et al., 2010): the model trains on each segment after scoring it."""

import zlib
from dataclasses import replace

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, to_host
from charrnn.backends.base import Backend
from charrnn.cells.cell import Number, Numbers
from charrnn.data.vocabulary import CodePoints
from charrnn.data.window import Window
from charrnn.model.model import Model
from charrnn.nn.parameters import MATMUL_ROLES
from charrnn.scoring.scorer import Scorer
from charrnn.scoring.scores import Scores

SEGMENT_LENGTH = 48  # characters between updates
LEARNING_RATE = 4e-4
DECAY_RATE = 0.002  # fraction of the distance to the trained weights that each update removes
SMOOTHING = 0.01  # weight of the latest squared gradient in its moving average
EPSILON = 5e-4  # large, so that weights with a history of near-zero gradients barely change


def update_weight(
    weight: Number,
    mean_square: Number,
    gradient: Number,
    trained_weight: Number,
    *constants: Number,
) -> Numbers:
    """Apply RMSprop with decay toward `trained_weight`. Return the new weight and mean square."""
    learning_rate, bias_correction, decay_rate, epsilon, smoothing = constants
    mean_square = mean_square + smoothing * (gradient * gradient - mean_square)
    direction = gradient / ((mean_square * bias_correction).sqrt() + epsilon)
    return weight - learning_rate * direction + decay_rate * (trained_weight - weight), mean_square


class AdaptiveScorer(Scorer):
    """A scorer that updates a copy of the weights. No character affects its own score."""

    def __init__(self, model: Model, backend: Backend, alternative_count: int = 0) -> None:
        trained_weights = backend.to_device(model.parameters.flat)
        weights = model.parameters.with_buffer(trained_weights.copy())
        self._adapted_model = Model(model.metadata, weights, model.statistics)
        super().__init__(self._adapted_model, backend, alternative_count)
        gradient = weights.with_buffer(np.zeros_like(weights.flat))
        self._training_network = self._adapted_model.bind_network(backend, gradient.tensors)
        mean_squares = np.zeros_like(weights.flat)
        self._update_operands = weights.flat, mean_squares, gradient.flat, trained_weights
        self._update_count = 0
        # The text scored since the last update, and the recurrent state before that text.
        self._pending_windows: list[Window] = []
        self._segment_state = self.state

    def score(self, points: CodePoints, is_start: Bools) -> Scores:
        """Score as `Scorer.score` does, and update the weights every SEGMENT_LENGTH characters.

        The update positions do not depend on how the stream is divided among calls.
        """
        segment_scores: list[Scores] = []
        offset = 0
        while offset < len(points) or not segment_scores:
            pending_count = sum(len(window.targets) for window in self._pending_windows)
            span = slice(offset, offset + SEGMENT_LENGTH - pending_count)
            offset = span.stop
            self._pending_windows.append(self.build_window(points[span], is_start[span]))
            segment_scores.append(super().score(points[span], is_start[span]))
            if offset <= len(points):
                self._train_on_segment()
        return Scores(*map(np.concatenate, zip(*segment_scores, strict=True)))

    def build_adapted_model(self) -> Model:
        """Train on any incomplete segment, and return a model with a copy of the weights."""
        if any(len(window.targets) for window in self._pending_windows):
            self._train_on_segment()
        weights = self._adapted_model.parameters
        metadata = self._adapted_model.metadata
        flat_weights = to_host(weights.flat).copy()
        # A new run ID prevents the original run's resume file from being paired with this model.
        run_id = f"{rng.derive_key(zlib.crc32(flat_weights.data), metadata.run_id):016x}"
        return Model(
            replace(metadata, run_id=run_id, val_loss=None),
            weights.with_buffer(flat_weights),
            self._adapted_model.statistics,
        )

    def _train_on_segment(self) -> None:
        """Take one gradient step on the pending windows, and start a new segment."""
        fields = zip(*self._pending_windows, strict=True)
        window = Window(*(np.concatenate(arrays)[:, None] for arrays in fields))
        self._update_count += 1
        bias_correction = 1 / (1 - (1 - SMOOTHING) ** self._update_count)
        parameters = self._training_network.get_parameters()
        for parameter in parameters:
            parameter.has_grad = False
        with self.backend.enable_work_stealing(3 * SEGMENT_LENGTH * self.network.flops_per_token):
            loss_scale = np.array([1 / SEGMENT_LENGTH, 0], "f4")
            self._training_network.forward_backward(window, self._segment_state, loss_scale)
            constants = np.array(
                [LEARNING_RATE, bias_correction, DECAY_RATE, EPSILON, SMOOTHING], "f4"
            )
            self.backend.apply_elementwise(update_weight, self._update_operands, constants)
            self.backend.prepare_weights(
                parameter for parameter in parameters if parameter.spec.role in MATMUL_ROLES
            )
        self._pending_windows = []
        self._segment_state = self.state
