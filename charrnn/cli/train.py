"""The `charrnn train` command."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from charrnn import distributed
from charrnn.cli import console
from charrnn.cli.options import PathType, define_command
from charrnn.config import schema
from charrnn.config.options import Overrides
from charrnn.errors import SettingError

if TYPE_CHECKING:
    from charrnn.training.job import Job


@define_command("train", schema.TRAIN_SECTIONS)
@click.argument("inputs", metavar="[INPUT]...", nargs=-1, type=PathType())
def train(inputs: tuple[str, ...], overrides: Overrides) -> int:
    """Train a model on text.

    INPUT is a file, a directory, or - for standard input; .gz, .bz2, .xz and .zst files are
    decompressed. Hyperparameters that you do not set are selected automatically for the text.
    Ctrl-C saves a checkpoint and stops the run.

    \b
    Examples:
      charrnn train book.txt -o book.safetensors
      charrnn train towns.txt --records line -o towns.safetensors
      charrnn train surnames.csv --task classify --column name --target-column origin
      charrnn train --resume book.safetensors
      charrnn train blog/ --init-from book.safetensors -o me.safetensors
    """
    if not inputs and "resume" not in overrides:
        raise SettingError(
            "missing INPUT, the text to train on: a file, a directory, or - for standard input"
        )
    if "resume" not in overrides:
        overrides = {"output": schema.DEFAULT_MODEL_PATH, **overrides}
    quiet = schema.RuntimeConfig.from_overrides(overrides).quiet
    console.configure_logging(is_verbose=not quiet)

    from charrnn.cli import signals
    from charrnn.cli.progress import ProgressDisplay
    from charrnn.training.job import open_job

    communicator = distributed.get_communicator()
    start_time = click.get_current_context().obj
    with (
        open_job(inputs, overrides, communicator, start_time) as job,
        signals.defer_stop_signals(job) as received_signals,
    ):
        with ProgressDisplay(job, quiet or not communicator.is_root) as display:
            for log_entry in job.run_steps(lambda: bool(received_signals)):
                display.show_step(log_entry)
            if not job.was_stopped:
                display.print_summary()
                return 0
        console.print_to_stderr(
            f"Stopped and saved at step {job.run.trainer_state.step:,}. "
            f"To resume:\n  {_format_resume_command(job)}"
        )
    # All ranks return the same status, even if only some of them received the signal.
    return 128 + max(communicator.all_gather(received_signals[0] if received_signals else 0))


def _format_resume_command(job: Job) -> str:
    """Return the shell command that resumes `job`."""
    arguments = ["charrnn", "train"]
    if job.communicator.size > 1:
        arguments = ["mpiexec", "-n", str(job.communicator.size), *arguments]
    if "-" in job.origin.inputs:
        arguments += job.origin.inputs
    if job.origin.val == "-":
        arguments += ["--val", "-"]
    command = console.format_shell_command([*arguments, "--resume", str(job.outputs.model_path)])
    return f"{command}    # with the same text on standard input" if "-" in arguments else command
