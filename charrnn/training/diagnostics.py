"""Diagnoses overfitting or undertraining from a finished run's validation losses."""

from typing import Literal, NamedTuple

from charrnn.training.scheduling import OVERFIT_MARGIN
from charrnn.training.state import TrainerState

MIN_LOSS_DECREASE = 0.005  # in nats between the last two points, for a curve to count as falling


class Trend(NamedTuple):
    """How the validation loss changed with more training, and two points that show it."""

    direction: Literal["rising", "level", "falling"]
    first_point: tuple[float, float]  # (step, loss), or (epochs, loss) if `is_from_trials`
    second_point: tuple[float, float]
    is_from_trials: bool


def compute_trend(trainer_state: TrainerState) -> Trend | None:
    """Return the trend of the validation loss, or None if there are fewer than two points.

    Trials of the epoch search are complete runs, so they are preferred to the run's own
    validations.
    """
    curve = [(trial.epochs, trial.loss) for trial in trainer_state.trials]
    if not (is_from_trials := len(curve) > 1):
        curve = [
            (entry.step, entry.val_loss)
            for entry in trainer_state.history
            if entry.val_loss is not None
        ]
    if len(curve) < 2:
        return None
    lowest = min(curve, key=lambda point: point[1])
    previous, last = curve[-2:]
    if last[1] > lowest[1] + OVERFIT_MARGIN:
        return Trend("rising", lowest, last, is_from_trials)
    if last is not lowest:
        return Trend("level", lowest, last, is_from_trials)
    return Trend(
        "falling" if previous[1] > last[1] + MIN_LOSS_DECREASE else "level",
        previous,
        last,
        is_from_trials,
    )
