"""Chooses the number of epochs by cross-validation, if the text is small enough to afford it.

A model soon overfits a small text, whose validation set is too small to show when.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from charrnn.backends import open_backend
from charrnn.backends.base import Backend
from charrnn.config.schema import TrainingConfig
from charrnn.data.splits import split_folds
from charrnn.distributed import SINGLE_PROCESS
from charrnn.tasks.base import Task
from charrnn.training.clock import Clock
from charrnn.training.loop import train
from charrnn.training.planner import Plan, Planner
from charrnn.training.setup import create_batches
from charrnn.training.state import Run, Trial

FOLD_COUNT = 10
TARGET_VALIDATION_CHARACTERS = 5000  # only as many folds are run as add up to this size
EPOCH_FACTOR = 1.5  # between neighbouring trials
MIN_EPOCHS = 1
MAX_EPOCHS = 200
MIN_LOSS_DECREASE = 0.003  # in nats, for a longer run to count as better
DEFAULT_BUDGET_SECONDS = 15  # on the reference machine, for the trials and the run together
SEARCH_TIME_FRACTION = 0.6  # of an explicit time budget, after which the search is aborted


def search_epochs(
    planner: Planner,
    start_run: Callable[[Task, Plan], Run],
    budget_seconds: float | None,
    backend: Backend,
    clock: Clock,
) -> tuple[Plan, list[Trial]]:
    """Return the best plan and the trials that were run.

    The search starts at the default number of epochs, and tries more or fewer while the loss
    improves. `start_run` creates a trial's run.
    """
    best_plan = default_plan = planner.make_plan(budget_seconds)
    remaining_seconds = budget_seconds or DEFAULT_BUDGET_SECONDS
    if (
        default_plan.uses_full_budget
        or 3 * planner.estimate_seconds(default_plan) > remaining_seconds
    ):
        return default_plan, []
    fold_tasks = _make_fold_tasks(
        planner.task, default_plan.training_config, "val" in planner.overrides
    )
    losses: dict[float, float] = {}

    def is_timed_out() -> bool:
        return (
            budget_seconds is not None
            and clock.get_lap_seconds() > SEARCH_TIME_FRACTION * budget_seconds
        )

    def run_trial(plan: Plan, fold_task: Task, nats: list[float]) -> None:
        step_count = math.ceil(
            plan.steps
            * fold_task.dataset.training_spans.total_length
            / planner.task.dataset.training_spans.total_length
        )
        run = start_run(fold_task, plan._replace(steps=step_count))
        nats.append(_compute_trial_nats(run, fold_task, backend.name, is_timed_out))

    candidate_epochs = [default_plan.epochs * EPOCH_FACTOR**power for power in (0, -1, 1)]
    while fold_tasks and candidate_epochs:
        plans = [planner.make_plan(budget_seconds, epochs) for epochs in candidate_epochs]
        plan_seconds = [planner.estimate_seconds(plan) for plan in plans]
        remaining_seconds -= sum(plan_seconds) * len(fold_tasks)
        if remaining_seconds < max(plan_seconds) or any(plan.uses_full_budget for plan in plans):
            break
        if not losses:
            logging.getLogger(__name__).info("choosing the epochs by cross-validation")
        nats: list[list[float]] = [[] for _ in plans]
        trials = reversed(list(zip(plans, nats, strict=True)))  # longest first
        backend.run_tasks(
            partial(run_trial, plan, fold_task, fold_nats)
            for plan, fold_nats in trials
            for fold_task in fold_tasks
        )
        if is_timed_out():
            break
        validation_size = sum(map(_get_validation_size, fold_tasks))
        losses |= {
            epoch_count: math.fsum(fold_nats) / validation_size
            for epoch_count, fold_nats in zip(candidate_epochs, nats, strict=True)
        }
        min_loss = min(losses.values())
        epochs = min(
            epoch_count
            for epoch_count, loss in losses.items()
            if loss <= min_loss + MIN_LOSS_DECREASE
        )
        best_plan = planner.make_plan(budget_seconds, epochs)
        if min_loss == math.inf:
            break
        # Extend the search while the best value lies at an end of the range tried.
        neighbours = []
        if epochs == min(losses):
            neighbours.append(epochs / EPOCH_FACTOR)
        if epochs == max(losses):
            neighbours.append(epochs * EPOCH_FACTOR)
        candidate_epochs = [
            epoch_count for epoch_count in neighbours if MIN_EPOCHS <= epoch_count <= MAX_EPOCHS
        ]
    return best_plan, [
        Trial(epoch_count, loss) for epoch_count, loss in sorted(losses.items()) if loss < math.inf
    ]


def _make_fold_tasks(
    task: Task, training_config: TrainingConfig, has_explicit_validation: bool
) -> list[Task]:
    """Return a task for each fold, or only `task` if the user chose its validation set."""
    dataset = task.dataset
    if dataset.validation_spans.total_length and (
        has_explicit_validation or training_config.val_from == "end"
    ):
        return [task]
    training_spans = dataset.training_spans
    has_records = dataset.text_format.has_records
    folds = split_folds(
        dataset.corpus, training_spans, has_records, FOLD_COUNT, training_config.seed
    )
    fold_count = round(FOLD_COUNT * TARGET_VALIDATION_CHARACTERS / training_spans.total_length)
    return [
        replace(
            task,
            dataset=replace(
                dataset, training_spans=training_spans.subtract_spans(fold), validation_spans=fold
            ),
        )
        for fold in folds[: max(1, fold_count)]
    ]


def _get_validation_size(fold_task: Task) -> int:
    return min(fold_task.dataset.validation_spans.total_length, 4 * TARGET_VALIDATION_CHARACTERS)


def _compute_trial_nats(
    run: Run, fold_task: Task, device: str, is_timed_out: Callable[[], bool]
) -> float:
    """Train `run` and return its total validation loss, or infinity on divergence or timeout."""
    trainer_state = run.trainer_state
    trainer_state.log_interval = trainer_state.validation_interval = trainer_state.total_steps
    trainer_state.validation_size = _get_validation_size(fold_task)
    with open_backend(device, 1) as backend:  # one thread makes the plan machine-independent
        batches = create_batches(run, fold_task, device)
        for _ in train(run, fold_task, batches, backend, SINGLE_PROCESS, allows_rollback=False):
            if is_timed_out():
                break
    if trainer_state.best_loss is None:
        return math.inf
    return trainer_state.best_loss * trainer_state.validation_size
