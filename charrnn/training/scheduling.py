"""Schedules a run: log and validation intervals, the time budget and early stopping."""

import math

import numpy as np

from charrnn.config.schema import TrainingConfig
from charrnn.optim.schedule import compute_rate_fraction
from charrnn.tasks.base import Task
from charrnn.training.state import TrainerState

# Characters trained on for each one validated. Scoring a character takes under half the time of
# training on one, so validation stays below 5% of the run.
TRAINING_PER_VALIDATION = 12
MIN_VALIDATION_CHARACTERS = 5000  # however short the run
SCORING_COST = 0.5  # of a character, relative to training on it
# Characters trained on for each one checked for memorization. A part of the text is enough: at a
# ratio of 12, the check covers 1 - exp(-r / 12) of the passages that were trained on r times.
TRAINING_PER_CHECK = 4
TIMED_TRAINING_PER_CHECK = 12  # with a time budget
MIN_CHECK_CHARACTERS = 100_000
EXIT_SECONDS = 0.1  # for the summary's samples and the process's exit
OVERFIT_MARGIN = 0.01  # nats above the best validation loss
OVERFIT_VALIDATION_COUNT = 2  # consecutive validations above that margin trigger early stopping
FINAL_DECAY_FRACTION = 0.15  # the length of the decay that follows, relative to the steps so far


def set_intervals(
    trainer_state: TrainerState,
    training_config: TrainingConfig,
    task: Task,
    allows_subsampling: bool,
    rank_count: int = 1,
) -> None:
    """Set the log and validation intervals, and the validation size.

    The intervals are in steps rather than seconds, so that runs are reproducible. If
    `allows_subsampling`, a short run validates on a subset of the validation set.
    """
    total_steps = trainer_state.total_steps
    character_count = total_steps * training_config.batch_size * training_config.seq_length
    validation_spans = task.dataset.validation_spans
    if trainer_state.best_loss is None:  # afterwards the subset is fixed, so losses stay comparable
        max_size = max(MIN_VALIDATION_CHARACTERS, character_count // TRAINING_PER_VALIDATION)
        trainer_state.validation_stride = (
            max(1.0, validation_spans.total_length / max_size) if allows_subsampling else 1.0
        )
        size = validation_spans.select_evenly(trainer_state.validation_stride).total_length
        trainer_state.validation_size = min(size, max_size) if allows_subsampling else size
    # A single rank runs the memorization check, so a character costs `rank_count` times as much.
    trainer_state.max_check_characters = rank_count * task.final_check_size
    max_validation_count = max(
        1, character_count // (TRAINING_PER_VALIDATION * max(trainer_state.validation_size, 1))
    )
    validation_count = min(max_validation_count, int(np.clip(math.sqrt(total_steps) / 4, 4, 50)))
    trainer_state.log_interval = int(np.clip(total_steps // 200, 1, 100))
    trainer_state.validation_interval = trainer_state.log_interval * math.ceil(
        total_steps / validation_count / trainer_state.log_interval
    )


def is_entry_due(trainer_state: TrainerState) -> bool:
    """Return whether the current step needs a log entry that it does not have yet."""
    is_due = (
        trainer_state.step == trainer_state.total_steps
        or trainer_state.step % trainer_state.log_interval == 0
    )
    return is_due and trainer_state.step > trainer_state.last_log_step


def is_validation_due(trainer_state: TrainerState) -> bool:
    """Return True at the last step, and at each interval that is not just before it."""
    remaining_steps = trainer_state.total_steps - trainer_state.step
    is_regular = (
        trainer_state.step % trainer_state.validation_interval == 0
        and remaining_steps > trainer_state.validation_interval / 2
    )
    return trainer_state.validation_size > 0 and (remaining_steps == 0 or is_regular)


def get_rate_fraction(trainer_state: TrainerState, step: int) -> float:
    """Return the fraction of the peak learning rate at `step`, allowing for early stopping."""
    if trainer_state.early_stop_step is None:
        return compute_rate_fraction(
            step, trainer_state.total_steps, trainer_state.warmup_start_step
        )
    decayed_fraction = (
        trainer_state.early_stop_rate_fraction
        * (trainer_state.total_steps - step + 1)
        / (trainer_state.total_steps - trainer_state.early_stop_step)
    )
    return min(decayed_fraction, trainer_state.early_stop_rate_fraction)


def get_memorization_check_size(trainer_state: TrainerState) -> int:
    """Return how many characters the summary's memorization check may read."""
    if trainer_state.budget_seconds and trainer_state.training_seconds:
        max_characters = (
            trainer_state.budget_seconds
            * trainer_state.character_count
            / trainer_state.training_seconds
            / TIMED_TRAINING_PER_CHECK
        )
    else:
        max_characters = max(
            trainer_state.character_count / TRAINING_PER_CHECK,
            min(trainer_state.character_count, MIN_CHECK_CHARACTERS),
        )
    return min(int(max_characters), trainer_state.max_check_characters)


def fit_steps_to_budget(trainer_state: TrainerState, reserved_seconds: float) -> None:
    """Set `total_steps` to use up the time budget, so that the rate decay follows the clock.

    The last validation and the summary are estimated at the training speed so far, so a busy
    machine reserves more time for them. `reserved_seconds` covers all other work.
    """
    if (
        trainer_state.budget_seconds is None
        or trainer_state.step >= trainer_state.total_steps
        or not trainer_state.training_seconds
    ):
        return
    scoring_fraction = (
        SCORING_COST
        * (trainer_state.validation_size + get_memorization_check_size(trainer_state))
        / max(1, trainer_state.character_count)
    )
    remaining_seconds = (
        trainer_state.budget_seconds
        - trainer_state.elapsed_seconds
        - reserved_seconds
        - scoring_fraction * trainer_state.training_seconds
    )
    # The first steps are slow, so early in the budget plan at least as many steps again.
    min_remaining_steps = (
        1
        if trainer_state.elapsed_seconds > trainer_state.budget_seconds / 4
        else trainer_state.step + 1
    )
    total_steps = trainer_state.step + max(
        min_remaining_steps,
        int(
            remaining_seconds * max(1, trainer_state.update_count) / trainer_state.training_seconds
        ),
    )
    trainer_state.total_steps = min(total_steps, trainer_state.max_steps or total_steps)


def apply_early_stopping(trainer_state: TrainerState) -> None:
    """Shorten the run to a final rate decay if the model overfits.

    It overfits if the validation loss stays above its best while the training loss is lower than at
    the best step.
    """
    validations = [entry for entry in trainer_state.history if entry.val_loss is not None]
    best_entry = next(
        (entry for entry in validations if entry.step == trainer_state.best_step), None
    )
    later_entries = [entry for entry in validations if entry.step > trainer_state.best_step]
    if not (
        trainer_state.allows_early_stopping
        and best_entry
        and len(later_entries) >= OVERFIT_VALIDATION_COUNT
    ):
        return
    loss_threshold = (best_entry.val_loss or 0) + OVERFIT_MARGIN
    if all(
        (entry.val_loss or 0) > loss_threshold and entry.train_loss < best_entry.train_loss
        for entry in later_entries[-OVERFIT_VALIDATION_COUNT:]
    ):
        total_steps = trainer_state.step + math.ceil(FINAL_DECAY_FRACTION * trainer_state.step)
        if total_steps < trainer_state.total_steps:
            trainer_state.early_stop_rate_fraction = get_rate_fraction(
                trainer_state, trainer_state.step
            )
            trainer_state.early_stop_step = trainer_state.step
            trainer_state.total_steps = trainer_state.max_steps = total_steps
            trainer_state.allows_early_stopping = False
