"""Selects the hyperparameters that the user left unset, from the text, time and machine speed.

Two rules shape it. A model should train on a nearly fixed number of characters per weight, so more
time gives both a larger model and a longer run. And regularization should grow with the model's
capacity to memorize the text.

The comments cite changes in validation loss, in nats, on Tiny Shakespeare, War and Peace and folk
tunes, from runs of seconds unless stated.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from charrnn.backends.base import MIN_COMPUTE_BOUND_ROWS
from charrnn.config.options import Overrides
from charrnn.config.schema import Architecture, DurationConfig, TrainingConfig
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.base import Task, count_text_rows
from charrnn.training.cost_model import Speed


@dataclass(frozen=True)
class Coefficients:
    """The planner's constants. A task overrides them by field name."""

    # scripts/fit_planner.py can fit the first nine. The size, batch, sequence length and learning
    # rate were fitted on runs of 4 to 8 s. The switch to two layers and the regularization were set
    # from longer runs, since such short ones do not reach them.
    chars_per_weight: float = 18
    min_two_layer_weights: float = 200_000  # below this, one layer beats two at equal work
    embedding: float = 64
    chars_per_step: float = 900  # in a run of a million characters
    seq_length: float = 44  # in a run of a million characters
    learning_rate: float = 0.012  # Muon's, at 128 units
    # These three grow with `overfit_risk`. A higher learning rate and weight decay in place of most
    # weight drop gained 0.03 at 12 epochs of Shakespeare, but helped only three of six small texts.
    # Embedding dropout and input noise were worse; variational dropout and activation
    # regularization had no effect.
    weight_decay: float = 0.03
    dropout: float = 0.026
    weight_drop: float = 0.018

    # The remaining fields are set manually, and differ among the tasks.
    # Repeated text is less informative, so more epochs favour a larger model. In runs of 30 s, 10
    # characters per weight gained 0.010 over 25 on 1 MB of War and Peace, and none on Shakespeare.
    repetition_exponent: float = 0.2
    epochs: float = 2  # for 1,000 characters
    epochs_exponent: float = 0.4
    max_epochs: float = 15  # doubled if there is a time budget
    small_text_width: float = 128  # even on a tiny text, this many units do better than fewer
    label_smoothing: float = 0
    fine_tuning_rate_factor: float = 0.12  # relative to the learning rate of a new model


DEFAULT_COEFFICIENTS = Coefficients()
OPTIMIZER_RATE_FACTORS = {"muon": 1, "adamw": 0.5, "rmsprop": 0.2, "sgd": 40}
VANILLA_RATE_FACTOR = 0.35
FULL_RATE_CHARACTERS = 20_000  # fine-tuning on fewer characters has a lower learning rate
# On Tiny Shakespeare, 0.1 gains 0.005 at one epoch. At three epochs, 0.35 gains 0.02 over 0.55.
NGRAM_DROPOUT_PER_EPOCH = 0.1
MAX_NGRAM_DROPOUT = 0.35
MIN_STEPS = 150  # a short run takes smaller batches to reach this many steps
WIDTHS = (*range(48, 256, 16), *range(256, 2049, 32))
TRAINING_TIME_FRACTION = 0.95  # the remainder is for validation and saving


class Plan(NamedTuple):
    """A complete set of hyperparameters and the length of the run."""

    architecture: Architecture
    training_config: TrainingConfig
    steps: int  # used unless the user set the steps or epochs
    epochs: float
    uses_full_budget: bool  # False if the epoch limit is reached within the time budget


def count_requested_steps(length: DurationConfig, period: int, seq_length: int) -> int:
    """Return the steps that `length` sets, or 0. `period` is the columns in an epoch."""
    return length.steps or math.ceil((length.epochs or 0) * period / seq_length)


@dataclass(frozen=True)
class Planner:
    """Plans runs of `task` at `speed`. The settings in `overrides` are never changed."""

    overrides: Overrides
    task: Task
    speed: Speed
    default_coefficients: Coefficients = DEFAULT_COEFFICIENTS
    base: ModelMetadata | None = None  # of the model to fine-tune

    @cached_property
    def coefficients(self) -> Coefficients:
        """The default coefficients, with the task's overrides."""
        return replace(self.default_coefficients, **self.task.get_planner_coefficients())

    def compute_default_epochs(self, is_timed: bool) -> float:
        """Return the epochs after which a model overfits: for prose, 2 at 1 KB, 10 at 56 KB."""
        size = self.task.epoch_size
        coefficients = self.coefficients
        tiny_text_epochs = 2000 / size - 6  # a few words can only be memorized
        scaled_epochs = min(
            coefficients.epochs * (size / 1000) ** coefficients.epochs_exponent,
            coefficients.max_epochs * (1 + is_timed),
        )
        return max(2.0, tiny_text_epochs, scaled_epochs)

    def make_plan(self, budget_seconds: float | None = None, epochs: float | None = None) -> Plan:
        """Return the plan for `budget_seconds`. `epochs` replaces the default epoch limit."""
        size = self.task.epoch_size
        length = DurationConfig.from_overrides(self.overrides)
        epochs = epochs or self.compute_default_epochs(bool(budget_seconds))
        # An explicit time budget permits a larger model, although the gain is small.
        max_weights = (
            self.coefficients.max_epochs
            * size
            / self.coefficients.chars_per_weight
            * (4 if budget_seconds else 1)
        )
        max_weights = max(
            max_weights,
            self._count_matmul_weights(
                self._make_architecture(int(self.coefficients.small_text_width))
            ),
        )
        budget_seconds = budget_seconds or 60 * max(1, size / 1e6) ** 0.25

        # Select the widest model for which there is enough time and enough text.
        architecture = self._make_architecture(WIDTHS[0])
        for candidate in map(self._make_architecture, WIDTHS):
            affordable_characters = self._count_affordable_characters(candidate, budget_seconds)
            discount = (
                max(1, min(affordable_characters / size, epochs))
                ** self.coefficients.repetition_exponent
            )
            optimal_characters = (
                self.coefficients.chars_per_weight
                * self._count_matmul_weights(candidate)
                / discount
            )
            # The epoch limit caps the training on a small text.
            required_characters = min(optimal_characters, epochs * size)
            if (
                self._count_matmul_weights(candidate) > max_weights
                or required_characters > affordable_characters
            ):
                break
            architecture = candidate

        # Character counts include rehearsal rows; epochs do not.
        affordable_characters = self._count_affordable_characters(architecture, budget_seconds)
        epoch_characters = size / (1 - self._rehearsal_fraction)
        max_characters = epochs * epoch_characters
        character_count = (
            length.epochs * epoch_characters
            if length.epochs
            else min(affordable_characters, max_characters)
        )
        training_config = self._choose_batch_shape(character_count)
        step_characters = training_config.batch_size * training_config.seq_length
        character_count = length.steps * step_characters if length.steps else character_count
        training_config = self._choose_regularization(
            training_config, architecture, character_count / epoch_characters
        )
        steps = math.ceil(
            character_count
            / epoch_characters
            * size
            / (count_text_rows(training_config) * training_config.seq_length)
        )
        return Plan(
            architecture,
            training_config,
            steps,
            character_count / epoch_characters,
            affordable_characters <= max_characters,
        )

    def estimate_seconds(self, plan: Plan) -> float:
        return plan.steps * self.speed.estimate_step_seconds(
            self.task.build_network(plan.architecture), plan.training_config
        )

    @property
    def _rehearsal_fraction(self) -> float:
        if not self.base or "rehearsal" in self.overrides:
            return self.overrides.get("rehearsal", 0.0)
        return self.task.choose_rehearsal_fraction(self.base)

    def _count_matmul_weights(self, architecture: Architecture) -> int:
        """Return the number of weights that take part in the matmuls for one character."""
        return self.task.build_network(architecture).flops_per_token // 2

    def _make_architecture(self, width: int) -> Architecture:
        """Return one layer of `width` units or, if that is large, two layers of equal work."""
        settings = {
            "layers": 1,
            "hidden": width,
            "embedding": 16 * round(self.coefficients.embedding / 16),
        }
        one_layer = Architecture.from_overrides({**settings, **self.overrides})
        if (
            self.task.build_network(one_layer).count_recurrent_weights()
            < self.coefficients.min_two_layer_weights
            or "layers" in self.overrides
        ):
            return one_layer
        settings |= {"layers": 2, "hidden": 16 * round(width / math.sqrt(3) / 16)}
        return Architecture.from_overrides({**settings, **self.overrides})

    def _count_affordable_characters(
        self, architecture: Architecture, budget_seconds: float
    ) -> float:
        """Return how many characters `architecture` can train on in `budget_seconds`.

        That number sets the batch shape, which sets the speed, so it is a fixed-point iteration.
        """
        character_count = 1e6
        network = self.task.build_network(architecture)
        for _ in range(3):
            training_config = self._choose_batch_shape(character_count)
            steps = (
                TRAINING_TIME_FRACTION
                * budget_seconds
                / self.speed.estimate_step_seconds(network, training_config)
            )
            character_count = steps * training_config.batch_size * training_config.seq_length
        return character_count

    def _choose_batch_shape(self, character_count: float) -> TrainingConfig:
        """Return a config whose batch size and sequence length grow with `character_count`."""
        training_spans = self.task.dataset.training_spans
        scale = character_count / 1e6
        seq_length = self.overrides.get("seq_length") or self.task.choose_seq_length(
            self.coefficients.seq_length * scale**0.15
        )
        batch_size = min(self.coefficients.chars_per_step * scale**0.5 / seq_length, 512)
        batch_size = max(
            batch_size, min(2 * batch_size, MIN_COMPUTE_BOUND_ROWS * self.speed.thread_count)
        )
        batch_size = min(batch_size, character_count / MIN_STEPS / seq_length)
        batch_size = 4 * max(1, round(batch_size / 4))
        # A record stays in one row, so further rows would hold only padding.
        if self.task.dataset.record_count:
            batch_size = max(
                1, min(batch_size, training_spans.total_length // int(training_spans.lengths.max()))
            )
        if self._rehearsal_fraction:  # at least one row each for the new text and for rehearsal
            batch_size = max(
                batch_size, round(1 / min(self._rehearsal_fraction, 1 - self._rehearsal_fraction))
            )
        settings = {
            "batch_size": batch_size,
            "seq_length": seq_length,
            "rehearsal": self._rehearsal_fraction,
        }
        return TrainingConfig.from_overrides({**settings, **self.overrides})

    def _choose_regularization(
        self, training_config: TrainingConfig, architecture: Architecture, epochs: float
    ) -> TrainingConfig:
        """Return `training_config` with the learning rate and regularization for `epochs`."""
        coefficients = self.coefficients
        relative_width = architecture.hidden / 128
        rate = (
            coefficients.learning_rate
            * relative_width**-0.2
            * OPTIMIZER_RATE_FACTORS[training_config.optimizer]
        )
        rate *= VANILLA_RATE_FACTOR if architecture.cell == "vanilla" else 1
        if self.base:
            size_fraction = min(1, self.task.epoch_size / FULL_RATE_CHARACTERS)
            rate *= coefficients.fine_tuning_rate_factor * math.sqrt(size_fraction)
        repeat_count = max(epochs - 1, 0)
        overfit_risk = math.log2(
            1 + repeat_count * self._count_matmul_weights(architecture) / self.task.epoch_size
        )
        rate *= (1 + min(overfit_risk, 4)) ** 0.45
        weight_decay = round(min(coefficients.weight_decay * (1 + overfit_risk) ** 1.25, 0.3), 3)
        settings = {
            "learning_rate": float(f"{rate:.2g}"),
            # Decay is multiplied by the rate, and SGD's is so high that it would erase the weights.
            "weight_decay": 0.0 if training_config.optimizer == "sgd" else weight_decay,
            "label_smoothing": float(coefficients.label_smoothing),
            "dropout": round(
                min(coefficients.dropout * overfit_risk * min(relative_width, 3) ** 0.5, 0.5), 2
            ),
            "weight_drop": round(
                min(coefficients.weight_drop * overfit_risk * min(relative_width, 2) / 2, 0.5), 2
            ),
        }
        if architecture.ngram_order:
            settings["ngram_dropout"] = round(
                min(NGRAM_DROPOUT_PER_EPOCH * epochs, MAX_NGRAM_DROPOUT), 2
            )
        if self.base:  # stronger regularization would make the model forget its base
            settings |= {
                "weight_decay": 0.0,
                "dropout": min(settings["dropout"], 0.1),
                "weight_drop": 0.0,
            }
        return TrainingConfig.from_overrides(
            {**training_config.to_dict(), **settings, **self.overrides}
        )
