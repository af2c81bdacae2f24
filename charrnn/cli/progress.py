"""The progress display of `train`: a bar, status lines and preview samples."""

import os
import sys
import time
from contextlib import suppress
from typing import Any, Self

from tqdm import tqdm

from charrnn.cli import console, summary
from charrnn.config.schema import InputConfig, SamplingConfig
from charrnn.decoding.sampler import Sampler
from charrnn.model.metadata import LogEntry
from charrnn.training.job import Job
from charrnn.training.state import TrainerState

STATUS_INTERVAL_SECONDS = 30.0  # between status lines, if standard error is not a terminal
PREVIEW_LENGTH = 160  # characters
MAX_PREVIEW_RECORDS = 8
MAX_PREVIEW_LINES = 6
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n:,}/{total:,}{postfix}, {remaining} left"


def _get_bar_size_options() -> dict[str, Any]:
    """Return tqdm's size options. It draws no bar if the size is 0, as some containers report."""
    if os.get_terminal_size(console.STDERR_DESCRIPTOR).lines:
        return {"dynamic_ncols": True}
    return {"ncols": 80, "nrows": 24}


class ProgressDisplay:
    """Shows `job`'s progress on standard error, unless `quiet`.

    A terminal gets a progress bar, and a file or pipe gets periodic status lines. Entering the
    context prints the plan, and leaving it removes the bar.
    """

    def __init__(self, job: Job, quiet: bool) -> None:
        self.job = job
        self.quiet = quiet
        self.trainer_state: TrainerState = job.run.trainer_state
        self._was_already_finished = (
            self.trainer_state.last_log_step == self.trainer_state.total_steps
        )
        self._bar: Any = None
        self._original_write_line = console.write_line
        self._last_status_time = time.monotonic()

    def __enter__(self) -> Self:
        if not self.quiet and not self._was_already_finished:
            console.print_to_stderr(summary.format_plan(self.job))
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def show_step(self, log_entry: LogEntry | None) -> None:
        """Update the display after a step. `log_entry` is None if the step was not logged."""
        with suppress(OSError):  # a closed terminal must not end the run
            self._update_display(log_entry)

    def print_summary(self) -> None:
        """Remove the bar, and print the summary of the finished run."""
        if self.quiet:
            return
        trainer_state = self.trainer_state
        if self._was_already_finished:
            console.print_to_stderr(
                f"That run already finished, at step {trainer_state.step:,}; "
                "a larger --steps, --epochs or --time extends it."
            )
            return
        if trainer_state.best_loss is None:  # no validation has printed a status line or preview
            self._print_status()
            self._print_preview()
        self._close_bar()
        console.print_to_stderr(summary.format_summary(self.job))

    def _update_display(self, log_entry: LogEntry | None) -> None:
        trainer_state = self.trainer_state
        has_started = trainer_state.step and trainer_state.update_count
        if self.quiet or self._was_already_finished or not has_started:
            return
        if self._bar is None and console.is_stderr_terminal():
            self._open_bar()
        if log_entry and log_entry.val_loss is not None:
            self._print_status(log_entry.val_loss)
            self._print_preview()
        elif (
            self._bar is None
            and time.monotonic() - self._last_status_time > STATUS_INTERVAL_SECONDS
        ):
            self._print_status()
        if self._bar is not None:
            postfix = f"loss {trainer_state.smoothed_loss:.3f}, {self._format_throughput()}"
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.total = (
                trainer_state.total_steps
            )  # the time budget or early stopping can change it
            self._bar.update(trainer_state.step - self._bar.n)

    def _open_bar(self) -> None:
        """Create the bar, and route messages through tqdm so that they appear above it."""
        self._bar = tqdm(
            total=self.trainer_state.total_steps,
            initial=self.trainer_state.step,
            bar_format=_BAR_FORMAT,
            leave=False,
            **_get_bar_size_options(),
        )
        console.write_line = lambda line: tqdm.write(line, sys.stderr)

    def _close_bar(self) -> None:
        console.write_line = self._original_write_line
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()

    def _format_throughput(self) -> str:
        seconds = max(self.trainer_state.training_seconds, 1e-9)
        return f"{self.trainer_state.character_count / seconds:,.0f} chars/s"

    def _print_status(self, val_loss: float | None = None) -> None:
        """Print the step, the training loss, any `val_loss`, the throughput and the time left."""
        trainer_state = self.trainer_state
        self._last_status_time = time.monotonic()
        seconds_per_step = trainer_state.training_seconds / trainer_state.update_count
        remaining_steps = trainer_state.total_steps - trainer_state.step
        remaining_time = tqdm.format_interval(seconds_per_step * remaining_steps)
        validation_note = "" if val_loss is None else f", validation {val_loss:.4f}"
        console.print_to_stderr(
            f"step {trainer_state.step:,}/{trainer_state.total_steps:,}: "
            f"loss {trainer_state.smoothed_loss:.4f}{validation_note}, "
            f"{self._format_throughput()}, {remaining_time} left"
        )

    def _print_preview(self) -> None:
        """Print a short sample from a language model's latest weights."""
        run = self.job.run
        metadata = run.metadata
        if metadata.spec.is_supervised:
            return
        sample_count = 1
        if metadata.longest_record:
            # As many whole records as fit in PREVIEW_LENGTH, or else the start of one.
            fitting_count = PREVIEW_LENGTH // metadata.longest_record
            sample_count = max(1, min(MAX_PREVIEW_RECORDS, fitting_count))
        sampling_config = SamplingConfig(
            length=PREVIEW_LENGTH,
            count=sample_count,
            temperature=0.8,
            seed=self.trainer_state.step,
            precision="float32",
        )
        sampler = Sampler(run.get_latest_model(), sampling_config, InputConfig(), self.job.backend)
        texts = [text for batch in sampler.iter_samples() for text, _, _ in batch]
        preview = console.decode_model_text(" · ".join(texts), metadata.text_format.bytes)
        lines = preview.strip().split("\n")[:MAX_PREVIEW_LINES]
        console.print_to_stderr("\n".join(f"  | {line}" for line in lines))
