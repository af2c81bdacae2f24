"""A training run with its files: the lock, the log and the checkpoints."""

import copy
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from charrnn.backends import open_backend
from charrnn.config.options import Overrides
from charrnn.config.schema import TrainingFileConfig
from charrnn.data.sources import Source
from charrnn.distributed import SINGLE_PROCESS, Communicator
from charrnn.errors import DivergedError, FileInUseError, NotTextError, OutputError, format_option
from charrnn.io.output_paths import lock_output
from charrnn.model.metadata import LogEntry
from charrnn.model.model import Model
from charrnn.training import checkpoint, scheduling
from charrnn.training.clock import Clock
from charrnn.training.loop import train
from charrnn.training.resume import prepare_resumed_run
from charrnn.training.setup import Setup
from charrnn.training.start import prepare_new_run
from charrnn.training.state import Run

SAVE_INTERVAL_SECONDS = 25.0
# The minimum time between two saves or snapshots, as a multiple of the duration of one.
MIN_SAVE_INTERVAL_RATIO = 60
MIN_SNAPSHOT_INTERVAL_RATIO = 20

_logger = logging.getLogger(__name__)


class Job:
    """Runs the training loop, and handles its time budget, log, checkpoints and stop requests."""

    def __init__(
        self, setup: Setup, communicator: Communicator, is_resuming: bool, clock: Clock
    ) -> None:
        self.run, self.origin, self.task, self.batches, self.outputs, self.backend = setup
        self.dataset = self.task.dataset
        self.communicator = communicator
        self._is_resuming = is_resuming
        self._clock = clock
        self.was_stopped = False
        self._last_save_time: float | None = None
        self._save_seconds = 0.0
        self._saved_best_step = self.run.trainer_state.best_step
        self.max_step_seconds = 0.0  # between two checks for a stop request
        self._saved_update_count = self.run.trainer_state.update_count
        # The update count before the current step, while that step may be changing the weights.
        self._pending_update_count: int | None = None
        self._write_lock = threading.Lock()
        self._snapshot: Run | None = None
        self._last_snapshot_time = self._snapshot_seconds = 0.0
        self._final_model: Model | None = None
        self._has_quantiles = self.task.has_quantiles and self.run.trainer_state.validation_size > 0

    def run_steps(self, should_stop: Callable[[], bool] = bool) -> Iterator[LogEntry | None]:
        """Train until the last step or until `should_stop()` is true on any rank, then save.

        Yield a log entry or None whenever the training loop does.
        """
        if self.communicator.is_root:
            self.outputs.start_log(self._is_resuming)
        try:
            yield from self._run_loop(should_stop)
        except DivergedError:
            if self._last_save_time is not None or self._is_resuming:
                self.save()  # the rollback weights replace saved ones that may be diverging
            raise
        try:
            self.save()
        except FileInUseError as error:
            resume_option = format_option("resume", str(self.outputs.model_path))
            raise FileInUseError(f"{error}; close it, then use {resume_option}") from None
        # Quantiles come after the checkpoint, which a run that is being killed needs first.
        if (
            self.outputs.model_path
            and self.communicator.is_root
            and self._has_quantiles
            and self.run.is_finite()
        ):
            self.get_final_model().save(self.outputs.model_path)
        self.close_log(lambda: self.was_stopped or should_stop())

    def build_model(self, run: Run | None = None) -> Model:
        """Return the best model of `run`, by default this job's, in the form that is saved.

        It opens a separate back end, because any thread may call it.
        """
        with open_backend(self.backend.name, self.backend.worker_count) as backend:
            return self.task.finalize_model((run or self.run).get_best_model(), backend)

    def get_final_model(self) -> Model:
        """Return the finished model. A language model also gets its line-score quantiles."""
        if self._final_model is None:
            self._final_model = self.build_model()
            trainer_state = self.run.trainer_state
            if self._has_quantiles:
                spans = self.dataset.validation_spans.select_evenly(trainer_state.validation_stride)
                self._final_model = self.task.attach_quantiles(
                    self._final_model, spans, trainer_state.validation_size, self.backend
                )
        return self._final_model

    def save(self, is_last: bool = True) -> None:
        """Write a checkpoint. Unless `is_last`, a recoverable failure only logs a warning."""
        start_time = time.monotonic()
        self.run.gather_sharded_state(self.communicator)
        # Keep the previous checkpoint. The loop will detect the divergence and roll back.
        if not self.run.is_finite():
            return
        with self._write_lock:
            self._snapshot = None
            try:
                self._write_checkpoint(self.run)
                self._saved_update_count = self.run.trainer_state.update_count
            except OutputError as error:
                # The first save tests the output path, so only a file in use is retried then.
                is_recoverable = self._last_save_time is not None or isinstance(
                    error, FileInUseError
                )
                if is_last or not is_recoverable:
                    raise
                _logger.warning("%s; training continues, and will retry the save", error)
        self._last_save_time = time.monotonic()
        self._saved_best_step = self.run.trainer_state.best_step
        self._save_seconds = self._last_save_time - start_time

    def save_snapshot(self) -> None:
        """Save the snapshot of a completed step, if there is one. Any thread may call this."""
        with self._write_lock, suppress(OutputError):
            if self._snapshot:
                self._write_checkpoint(self._snapshot)

    def save_after_error(self) -> None:
        """Save, unless the error interrupted a weight update or there are several ranks."""
        update_count = self.run.trainer_state.update_count
        if self.communicator.size == 1 and update_count not in (
            self._saved_update_count,
            self._pending_update_count,
        ):
            with suppress(Exception):
                self.save()
                if self.outputs.model_path and self._saved_update_count == update_count:
                    step = self.run.trainer_state.step
                    _logger.warning(
                        f"saved the run at step {step:,}, for {format_option('resume')}"
                    )

    def close_log(self, should_stop: Callable[[], bool]) -> None:
        log = self.outputs.log_writer
        self.outputs.log_writer = None
        if log:
            log.close(should_stop)

    def _run_loop(self, should_stop: Callable[[], bool]) -> Iterator[LogEntry | None]:
        trainer_state = self.run.trainer_state
        communicator = self.communicator
        yield_time = time.monotonic()
        for yield_index, entry in enumerate(
            train(self.run, self.task, self.batches, self.backend, communicator)
        ):
            self._pending_update_count = None
            step_seconds = time.monotonic() - yield_time
            yield_time = time.monotonic()
            self.max_step_seconds = max(self.max_step_seconds, step_seconds)
            # The other ranks contribute zeros, so the sum broadcasts the root's decisions.
            root_decisions = (
                self._update_schedule(entry, is_training=yield_index > 0)
                if communicator.is_root
                else (0, 0)
            )
            total_steps, is_save_due, stop_count, is_snapshot_due = communicator.all_reduce_scalars(
                *root_decisions,
                should_stop(),
                communicator.is_root and self._needs_snapshot(step_seconds),
            )
            trainer_state.total_steps = int(total_steps)
            self.was_stopped = stop_count > 0
            if self.was_stopped:
                return
            if is_save_due:
                self.save(is_last=False)
            elif is_snapshot_due and self._last_save_time is not None:
                self._take_snapshot()
            yield entry
            is_validating = scheduling.is_validation_due(trainer_state) and (
                trainer_state.step > trainer_state.last_log_step
            )
            self._pending_update_count = None if is_validating else trainer_state.update_count

    def _write_checkpoint(self, run: Run) -> None:
        if self.outputs.model_path and self.communicator.is_root:
            checkpoint.save_checkpoint(
                self.outputs.model_path, run, self.origin, self.build_model(run)
            )

    def _needs_snapshot(self, step_seconds: float) -> bool:
        """Return whether the launcher's grace period covers a save, but perhaps not a step."""
        grace_seconds = self.communicator.grace_period_seconds
        snapshot_age_seconds = time.monotonic() - self._last_snapshot_time
        # Both bounds have a margin of a factor of two, since these durations vary.
        is_useful = self._save_seconds / 2 < grace_seconds < 2 * (step_seconds + self._save_seconds)
        return (
            is_useful
            and snapshot_age_seconds >= MIN_SNAPSHOT_INTERVAL_RATIO * self._snapshot_seconds
        )

    def _take_snapshot(self) -> None:
        start_time = time.monotonic()
        self.run.gather_sharded_state(self.communicator)
        if self.communicator.is_root and self.run.is_finite():
            with self._write_lock:
                self._snapshot = None  # frees the old copy before the new one is allocated
                self._snapshot = copy.deepcopy(self.run)
        self._last_snapshot_time = time.monotonic()
        self._snapshot_seconds = self._last_snapshot_time - start_time

    def _update_schedule(self, entry: LogEntry | None, is_training: bool) -> tuple[int, bool]:
        """Update the timers, schedule and log. Return `total_steps` and whether to save."""
        trainer_state = self.run.trainer_state
        lap_seconds = self._clock.end_lap()
        trainer_state.elapsed_seconds += lap_seconds
        trainer_state.training_seconds += lap_seconds if is_training else 0
        reserved_seconds = scheduling.EXIT_SECONDS + self._save_seconds
        if self._has_quantiles:  # one rank rescores the validation set and saves the model again
            scoring_cost = (
                scheduling.SCORING_COST * trainer_state.validation_size * self.communicator.size
            )
            reserved_seconds += (
                scoring_cost
                / max(1, trainer_state.character_count)
                * trainer_state.training_seconds
                + self._save_seconds / 5
            )
        scheduling.fit_steps_to_budget(trainer_state, reserved_seconds)
        if entry:
            self.outputs.write_log(entry, trainer_state.training_seconds)
        return trainer_state.total_steps, self._is_save_due(time.monotonic())

    def _is_save_due(self, now: float) -> bool:
        if self._last_save_time is None:
            return self.run.trainer_state.step > 0
        interval_seconds = (
            0
            if self.run.trainer_state.best_step != self._saved_best_step
            else SAVE_INTERVAL_SECONDS
        )
        return now - self._last_save_time >= max(
            interval_seconds, MIN_SAVE_INTERVAL_RATIO * self._save_seconds
        )


@contextmanager
def open_job(
    inputs: Sequence[Source],
    overrides: Overrides,
    communicator: Communicator = SINGLE_PROCESS,
    start_time: float | None = None,
) -> Iterator[Job]:
    """Lock the output, validate the settings, read `inputs` and yield the job.

    Training writes nothing until `Job.run_steps`. A time budget counts from `start_time` on the
    monotonic clock, or else from now.
    """
    files = TrainingFileConfig.from_overrides(overrides)
    clock = Clock(start_time)
    model_path = files.resume or files.output
    with (
        lock_output(model_path) if model_path and communicator.is_root else nullcontext(),
        ExitStack() as stack,
    ):
        try:
            prepare_run = prepare_resumed_run if files.resume else prepare_new_run
            setup = prepare_run(inputs, overrides, communicator, clock, stack)
        except NotTextError as error:
            if error.allows_byte_mode and not (files.resume or files.init_from):
                hint = f"{format_option('bytes', True)} trains on any file without decoding it"
                raise NotTextError(f"{error}. {hint}") from None
            raise
        job = Job(setup, communicator, files.resume is not None, clock)
        try:
            yield job
        except (Exception, KeyboardInterrupt) as error:
            if not isinstance(error, DivergedError):
                job.save_after_error()
            raise
        finally:
            job.close_log(lambda: True)
