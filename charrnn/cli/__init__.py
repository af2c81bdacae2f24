"""The command line: the only code that prints or exits. Commands import lazily."""

import gc
import os
import signal
import sys
import time
from typing import Any, NoReturn

import click

from charrnn import IMPORTED_AT, __version__, distributed
from charrnn.cli import console
from charrnn.cli.completion import completion
from charrnn.cli.eval import evaluate
from charrnn.cli.export import export
from charrnn.cli.info import info
from charrnn.cli.inspect import inspect
from charrnn.cli.predict import predict
from charrnn.cli.sample import sample
from charrnn.cli.train import train
from charrnn.errors import CharRNNError, SettingError, use_flag_syntax

JOIN_TIMEOUT_SECONDS = 10.0  # until rank 0 warns that other ranks have not started


@click.group(
    commands=[train, sample, predict, evaluate, info, inspect, export, completion],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="charrnn")
def charrnn() -> None:
    """Train a character-level model, then generate, score, classify, tag or translate text.

    \b
    Examples:
      charrnn train book.txt -o book.safetensors
      charrnn sample book.safetensors --prime 'It was'
      charrnn eval book.safetensors chapter.txt
    """


def main() -> NoReturn:
    """Configure the process, run the command in `sys.argv`, and exit with its status."""
    # Matrix multiplications use charrnn's kernels, and starting OpenBLAS's threads slows start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # With this threshold, a block of table rows is freed before the garbage collector scans it.
    gc.set_threshold(100_000)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _exit_on_signal)
    # Text arguments are UTF-8 in any locale. `options.PathType` reverses this for paths.
    arguments = [console.decode_as_utf8(argument) for argument in sys.argv[1:]]
    sys.exit(run_cli(arguments, IMPORTED_AT))


def run_cli(arguments: list[str], start_time: float | None = None) -> int:
    """Run the command in `arguments`, and return its exit status.

    Training counts its time budget from `start_time`. The status is 2 for a usage error, and 1 for
    any other `CharRNNError`.
    """
    is_training = arguments[:1] == ["train"] and not {"-h", "--help"} & set(arguments)
    rank, rank_count = distributed.get_rank_and_size() if is_training else (0, 1)
    is_silent = rank > 0
    if is_silent:
        console.write_line = lambda _: None
    try:
        with use_flag_syntax(), _initialize_communicator(rank, rank_count).propagate_errors():
            return _invoke_command(arguments, start_time)
    except CharRNNError as error:
        console.print_to_stderr(f"charrnn: error: {console.escape_to_single_line(str(error))}")
        if is_silent:
            # Let rank 0 print the error: a launcher may kill it as soon as this rank exits.
            time.sleep(0.5)
        return 2 if isinstance(error, SettingError) else 1


def _initialize_communicator(rank: int, rank_count: int) -> distributed.Communicator:
    """Return the communicator, after blocking until all `rank_count` ranks have started."""
    if rank_count == 1:
        return distributed.SINGLE_PROCESS
    from charrnn.cli import signals

    warning = (
        f"charrnn: warning: still waiting for all {rank_count} ranks to start; "
        "if this process is meant to run alone, set CHARRNN_MPI=0"
    )
    with signals.guard_blocking_call(None if rank else warning, JOIN_TIMEOUT_SECONDS):
        return distributed.get_communicator()


def _invoke_command(arguments: list[str], start_time: float | None) -> int:
    """Run the command in `arguments`, converting errors that users can cause to `CharRNNError`."""
    try:
        return charrnn.main(arguments, "charrnn", standalone_mode=False, obj=start_time) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        raise SettingError(error.format_message()) from None
    except UnicodeError as error:
        raise CharRNNError(str(error)) from None
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise CharRNNError(message) from None
    except MemoryError:
        raise CharRNNError("out of memory; try a smaller model, batch or text") from None


def _exit_on_signal(signal_number: int, _: Any) -> NoReturn:
    sys.exit(128 + signal_number)
