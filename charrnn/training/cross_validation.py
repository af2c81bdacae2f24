"""Validates and calibrates a supervised model whose rows are too few to hold any out.

Each fold trains the planned network without a fifth of the rows, and predicts those. The model that
is saved trains on every row, and takes its calibration from the folds' predictions together.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from charrnn.arrays import Bools, Floats
from charrnn.backends import open_backend
from charrnn.backends.base import Backend
from charrnn.data.examples import assign_folds
from charrnn.distributed import SINGLE_PROCESS
from charrnn.errors import InputError
from charrnn.model.model import Model
from charrnn.tasks.supervised import calibration
from charrnn.tasks.supervised.task import SupervisedTask
from charrnn.tasks.supervised.validation import HeldOutLogits
from charrnn.training import scheduling
from charrnn.training.clock import Clock
from charrnn.training.loop import train
from charrnn.training.planner import Plan
from charrnn.training.setup import create_batches
from charrnn.training.state import CrossValidation, Run

FOLD_COUNT = 5
MIN_DISTINCT_TEXTS = 2 * FOLD_COUNT
DEFAULT_BUDGET_SECONDS = 10  # on the reference machine, for all folds together


@dataclass(frozen=True)
class RowCrossValidator:
    """Trains `plan` on the folds of a task's rows. `start_run` creates each fold's run."""

    task: SupervisedTask
    base: Model | None
    start_run: Callable[[SupervisedTask, Model | None, Plan], Run]
    plan: Plan
    shared_statistics: dict[str, Any]  # the rehearsal rows
    backend: Backend

    def run(
        self,
        run_seconds: float,
        budget_seconds: float | None,
        has_explicit_length: bool,
        clock: Clock,
    ) -> tuple[CrossValidation, Floats] | None:
        """Return the folds' result and the calibration weights, or None if no fold finished.

        As many folds run as fit the budget, given the `run_seconds` that all rows would take.
        That is at least one, unless `has_explicit_length` is true.
        """
        texts = list(map(self.task.dataset.get_row_text, self.task.dataset.training_rows))
        max_fold_count = (budget_seconds or DEFAULT_BUDGET_SECONDS) / (
            run_seconds * (1 - 1 / FOLD_COUNT)
        )
        fold_count = int(np.clip(max_fold_count, not has_explicit_length, FOLD_COUNT))
        if not fold_count or len(set(map(str.casefold, texts))) < MIN_DISTINCT_TEXTS:
            return None
        logging.getLogger(__name__).info("cross-validating, since the rows are too few to hold out")
        folds = assign_folds(texts, FOLD_COUNT, self.plan.training_config.seed)
        results: dict[int, HeldOutLogits] = {}

        max_logits = calibration.MAX_CALIBRATION_LOGITS // fold_count

        def run_fold(fold: int, thread_count: int, max_seconds: float | None = None) -> None:
            result = self._predict_fold(folds == fold, max_logits, thread_count, max_seconds)
            if result is not None:
                results[fold] = result

        if budget_seconds:
            for fold in range(fold_count):
                elapsed_seconds = clock.get_lap_seconds()
                remaining_seconds = budget_seconds - elapsed_seconds
                if fold and elapsed_seconds / fold > remaining_seconds:  # no time for another fold
                    break
                run_fold(fold, self.backend.worker_count, max(remaining_seconds, 1e-3))
        elif fold_count == 1:
            run_fold(0, self.backend.worker_count)
        else:
            self.backend.run_tasks(partial(run_fold, fold, 1) for fold in range(fold_count))
        if not results:
            return None
        held_out = HeldOutLogits.concatenate([results[fold] for fold in sorted(results)])
        row_count = int(np.isin(folds, list(results)).sum())
        result = CrossValidation(self.task.compute_loss(held_out), row_count)
        return result, held_out.fit_weights(self.task.prior_weights)

    def _predict_fold(
        self, is_held_out: Bools, max_logits: int, thread_count: int, max_seconds: float | None
    ) -> HeldOutLogits | None:
        """Train without the held-out rows and score them. Return None if that cannot be done.

        The run is shortened to take at most `seconds`.
        """
        dataset = self.task.dataset
        base = self.base
        device = self.backend.name
        split = dataset.replace_split(is_held_out)
        try:
            metadata = self.task.build_metadata(
                split, self.task.metadata, base.metadata if base else None
            )
        except InputError:  # the remaining rows are not a valid training set
            return None
        task = replace(self.task, dataset=split, metadata=metadata)
        step_count = math.ceil(
            self.plan.steps
            * split.training_spans.total_length
            / dataset.training_spans.total_length
        )
        run = self.start_run(task, base, self.plan._replace(steps=step_count))
        run.statistics = task.prepare_validation(base, self.shared_statistics, device)
        if not task.can_validate(run.statistics):
            return None
        trainer_state = run.trainer_state
        clock = Clock()
        trainer_state.log_interval = trainer_state.validation_interval = trainer_state.max_steps = (
            step_count
        )
        trainer_state.budget_seconds = max_seconds
        with open_backend(device, thread_count) as backend:
            batches = create_batches(run, task, device)
            for _ in train(run, task, batches, backend, SINGLE_PROCESS, allows_rollback=False):
                trainer_state.elapsed_seconds = trainer_state.training_seconds = (
                    clock.get_lap_seconds()
                )
                scheduling.fit_steps_to_budget(trainer_state, 0.0)
            if trainer_state.step < trainer_state.total_steps:  # it diverged
                return None
            model = run.get_latest_model()
            return task.predict_held_out(
                model, split.validation_spans.total_length, backend, max_logits
            )
