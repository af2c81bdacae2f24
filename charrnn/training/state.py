"""The state that a training run carries from one step to the next."""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from charrnn.arrays import Floats, to_host
from charrnn.backends.base import Backend
from charrnn.distributed import Communicator
from charrnn.errors import DivergedError, format_option
from charrnn.model.metadata import LogEntry, ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters
from charrnn.optim.optimizer import RULES, compute_shard_boundaries
from charrnn.optim.schedule import SAMPLING_RAMP_FRACTION
from charrnn.tasks.base import build_training_network

MAX_HISTORY_LENGTH = 1000

# Training has diverged when the smoothed loss exceeds `baseline_loss` by this many nats. A
# difficult span of text stays far below that.
DIVERGENCE_MARGIN = 1.0
LOSS_SMOOTHING = 0.1  # the latest loss's weight in the exponential moving average
ROLLBACK_INTERVAL = 50  # steps between updates of `rollback_weights`
MAX_ROLLBACKS = 4
ROLLBACK_RATE_FACTOR = 0.25  # multiplies the learning rate at each rollback


@dataclass(frozen=True)
class Trial:
    """The cross-validated loss of a run of `epochs` epochs."""

    epochs: float
    loss: float


@dataclass(frozen=True)
class CrossValidation:
    """The loss of a supervised model's settings on `row_count` rows, each left out of one fold."""

    loss: float
    row_count: int


@dataclass
class TrainerState:
    """A run's schedule and counters. The resume file stores the fields by name."""

    total_steps: int  # as currently planned; the time budget and early stopping change it
    budget_seconds: float | None = None  # for the whole job, if the clock sets `total_steps`
    max_steps: int | None = None  # caps `total_steps`, whatever budget remains
    trials: list[Trial] = field(default_factory=list)  # of the epoch search
    cross_validation: CrossValidation | None = None
    added_symbol_count: int = 0  # by fine-tuning
    keeps_record_type: bool = False  # if so, the base model can generate this run's records
    allows_early_stopping: bool = False
    early_stop_step: int | None = None  # where early stopping began the final decay
    early_stop_rate_fraction: float = 1.0  # of the peak learning rate, at that step

    step: int = 0
    update_count: int = 0  # including those that were rolled back
    character_count: int = 0
    training_seconds: float = 0.0
    elapsed_seconds: float = 0.0  # including start-up and reading the inputs
    learning_rate: float = 0.0  # of the latest update
    warmup_start_step: int = 0
    optimizer_reset_step: int = 0  # where the optimizer state was last zero

    log_interval: int = 1  # in steps
    validation_interval: int = 1  # in steps
    validation_size: int = 0  # characters scored in each validation
    validation_stride: float = 1.0  # they come from one validation span in this many
    max_check_characters: int = 0  # what a complete memorization check would read
    last_log_step: int = 0
    loss_sum: float = 0.0  # since `last_log_step`
    gradient_norm_sum: float = 0.0  # since `last_log_step`
    history: list[LogEntry] = field(default_factory=list)
    best_step: int = 0
    best_loss: float | None = None

    baseline_loss: float | None = None  # the first step's or a uniform prediction's, if higher
    smoothed_loss: float = 0.0
    rollback_step: int = 0  # the step of `Run.rollback_weights`
    rollback_character_count: int = 0
    rollback_count: int = 0


@dataclass
class Run:
    """The weights and all other state needed to resume training exactly."""

    metadata: ModelMetadata
    trainer_state: TrainerState
    weights: FlatParameters
    optimizer_state: Floats  # (1 or 2, parameter count)
    recurrent_state: Floats  # (B, L, S * H), carried from one batch to the next
    best_weights: Floats  # those with the lowest validation loss
    rollback_weights: Floats  # restored if training diverges
    base_weights: Floats | None = None  # the initial weights of fine-tuning
    statistics: dict[str, Any] = field(default_factory=dict)  # see tasks/supervised/statistics.py

    @classmethod
    def from_weights(
        cls, metadata: ModelMetadata, weights: FlatParameters, trainer_state: TrainerState
    ) -> "Run":
        """Return a run at step 0, with zero optimizer state and recurrent state."""
        training_config = metadata.training_config
        size = len(weights.flat)
        return cls(
            metadata,
            trainer_state,
            weights,
            optimizer_state=np.zeros(
                (RULES[training_config.optimizer].state_size, size), np.float32
            ),
            recurrent_state=build_training_network(metadata).make_zero_state(
                training_config.batch_size
            ),
            best_weights=np.zeros(size, np.float32),
            rollback_weights=weights.flat.copy(),
        )

    def move_to(self, backend: Backend) -> None:
        """Move the arrays that training updates to the device of `backend`."""
        self.weights = self.weights.with_buffer(backend.to_device(self.weights.flat))
        self.optimizer_state = backend.to_device(self.optimizer_state)
        self.recurrent_state = backend.to_device(self.recurrent_state)
        self.rollback_weights = backend.to_device(self.rollback_weights)

    def get_latest_model(self) -> Model:
        weights = self.weights.with_buffer(to_host(self.weights.flat))
        return Model(self.metadata, weights, self.statistics)

    @property
    def peak_rate(self) -> float:
        """The learning rate before warm-up and decay, lowered by each rollback."""
        return (
            self.metadata.training_config.learning_rate
            * ROLLBACK_RATE_FACTOR**self.trainer_state.rollback_count
        )

    def get_base_model(self) -> Model | None:
        """Return the model that fine-tuning started from, or None."""
        if self.base_weights is None:
            return None
        return Model(self.metadata, self.weights.with_buffer(self.base_weights), self.statistics)

    def get_best_model(self) -> Model:
        """Return the model with the best weights, or the latest before any validation."""
        trainer_state = self.trainer_state
        is_validated = trainer_state.best_loss is not None
        fold_loss = trainer_state.cross_validation.loss if trainer_state.cross_validation else None
        metadata = dataclasses.replace(
            self.metadata,
            step=trainer_state.best_step if is_validated else trainer_state.step,
            val_loss=trainer_state.best_loss if is_validated else fold_loss,
            history=tuple(trainer_state.history),
        )
        return Model(
            metadata,
            self.weights.with_buffer(
                self.best_weights if is_validated else to_host(self.weights.flat)
            ),
            self.statistics,
        )

    def record_update(self, loss: float, gradient_norm: float, character_count: int) -> None:
        """Advance the step, and accumulate the statistics of one weight update."""
        trainer_state = self.trainer_state
        trainer_state.step += 1
        trainer_state.update_count += 1
        trainer_state.character_count += character_count
        trainer_state.loss_sum += loss
        trainer_state.gradient_norm_sum += gradient_norm
        trainer_state.smoothed_loss = self._compute_smoothed_loss(loss)

    def add_log_entry(
        self, val_loss: float | None, tolerance: Callable[[float], float]
    ) -> LogEntry:
        """Append an entry to the history and return it. Update the best weights.

        The current weights become the best if `val_loss` is within `tolerance(val_loss)` of the
        lowest validation loss. A full history loses every other entry that has no `val_loss`.
        """
        trainer_state = self.trainer_state
        step_count = trainer_state.step - trainer_state.last_log_step
        loss = trainer_state.loss_sum / step_count
        gradient_norm = trainer_state.gradient_norm_sum / step_count
        entry = LogEntry(
            trainer_state.step,
            trainer_state.character_count,
            loss,
            trainer_state.learning_rate,
            gradient_norm,
            val_loss,
        )
        trainer_state.last_log_step = trainer_state.step
        trainer_state.loss_sum = trainer_state.gradient_norm_sum = 0.0
        if len(trainer_state.history) >= MAX_HISTORY_LENGTH:
            trainer_state.history = [
                old_entry
                for index, old_entry in enumerate(trainer_state.history)
                if index % 2 or old_entry.val_loss is not None
            ]
        trainer_state.history.append(entry)
        # Exclude validations during the scheduled-sampling ramp: those weights were trained at a
        # lower sampling probability, so their losses are not comparable with later ones.
        has_ramp = self.metadata.training_config.scheduled_sampling > 0
        first_step = SAMPLING_RAMP_FRACTION * trainer_state.total_steps if has_ramp else 0
        candidates = [(trainer_state.best_step, trainer_state.best_loss)]
        candidates += [(old_entry.step, old_entry.val_loss) for old_entry in trainer_state.history]
        losses = [loss for step, loss in candidates if loss is not None and step >= first_step]
        if val_loss is not None and val_loss - tolerance(val_loss) <= min(losses, default=math.inf):
            trainer_state.best_step = trainer_state.step
            trainer_state.best_loss = val_loss
            self.best_weights[:] = to_host(self.weights.flat)
        return entry

    def check_stability(
        self, loss: float, gradient_norm: float, chance_loss: float, communicator: Communicator
    ) -> bool:
        """Return False if `loss` or `gradient_norm` shows that training has diverged.

        Every `ROLLBACK_INTERVAL` steps and at the last step, also check that the state is finite,
        and update `rollback_weights` unless the loss exceeds `baseline_loss`.
        """
        trainer_state = self.trainer_state
        if trainer_state.baseline_loss is None:
            trainer_state.baseline_loss = max(loss, chance_loss)
            trainer_state.smoothed_loss = loss
        is_last = trainer_state.step == trainer_state.total_steps
        # No later step can raise the moving average, so the last step's loss gets more weight.
        effective_loss = max(self._compute_smoothed_loss(loss), loss / 3 if is_last else 0)
        if not (
            math.isfinite(loss + gradient_norm)
            and effective_loss <= trainer_state.baseline_loss + DIVERGENCE_MARGIN
        ):
            return False
        if trainer_state.step % ROLLBACK_INTERVAL == 0 or is_last:
            if any(communicator.all_reduce_scalars(not self.is_finite())):
                return False
            if max(loss, effective_loss) <= trainer_state.baseline_loss:
                trainer_state.rollback_step = trainer_state.step
                trainer_state.rollback_character_count = trainer_state.character_count
                self.rollback_weights[:] = self.weights.flat
        return True

    def gather_sharded_state(self, communicator: Communicator) -> None:
        """Gather the recurrent state and the optimizer state from all ranks.

        Between saves, a rank updates only its rows of the former and its tensors of the latter.
        """
        communicator.all_gather_shards(
            self.recurrent_state, communicator.get_shard_offsets(len(self.recurrent_state))
        )
        for state_row in self.optimizer_state:
            communicator.all_gather_shards(
                state_row,
                compute_shard_boundaries(
                    self.weights, self.metadata.training_config, communicator.size
                ),
            )

    def is_finite(self) -> bool:
        """Return whether the weights are within bounds and all other state is finite."""
        arrays = (array for array in (self.optimizer_state, self.recurrent_state) if array.size)
        extremes = (extreme for array in arrays for extreme in (array.min(), array.max()))
        return self.weights.is_within_bounds() and all(map(math.isfinite, map(float, extremes)))

    def roll_back(self) -> None:
        """Restore `rollback_weights`, lower the learning rate and reset the optimizer state.

        Raise DivergedError after more than `MAX_ROLLBACKS` rollbacks.
        """
        trainer_state = self.trainer_state
        diverged_step = trainer_state.step
        diverged_rate = self.peak_rate
        self.weights.flat[:] = self.rollback_weights
        self.optimizer_state[:] = self.recurrent_state[:] = 0
        trainer_state.rollback_count += 1
        trainer_state.step = trainer_state.rollback_step
        trainer_state.character_count = trainer_state.rollback_character_count
        trainer_state.warmup_start_step = trainer_state.step
        trainer_state.optimizer_reset_step = trainer_state.step
        trainer_state.last_log_step = trainer_state.step
        trainer_state.loss_sum = trainer_state.gradient_norm_sum = 0.0
        trainer_state.smoothed_loss = min(
            trainer_state.smoothed_loss, trainer_state.baseline_loss or 0.0
        )
        trainer_state.history = [
            entry for entry in trainer_state.history if entry.step <= trainer_state.step
        ]
        if trainer_state.rollback_count > MAX_ROLLBACKS:
            raise DivergedError(
                f"training diverged at step {diverged_step:,}, even with the learning rate lowered "
                f"to {diverged_rate:.3g}; start again with a lower {format_option('learning_rate')}"
            )
        logging.getLogger(__name__).warning(
            f"the loss diverged at step {diverged_step:,}; rolling back to step "
            f"{trainer_state.step:,} with the learning rate lowered to {self.peak_rate:.3g}"
        )

    def _compute_smoothed_loss(self, loss: float) -> float:
        return self.trainer_state.smoothed_loss + LOSS_SMOOTHING * (
            loss - self.trainer_state.smoothed_loss
        )
