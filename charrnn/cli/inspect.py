"""The `charrnn inspect` command."""

import logging
import os
import select
import stat
import sys

import click

from charrnn.cli import console
from charrnn.cli.options import PathType, define_command
from charrnn.config import schema
from charrnn.config.options import Overrides

STDIN_DESCRIPTOR = 0
STDIN_WARNING_DELAY_SECONDS = 5


@define_command("inspect", schema.INSPECT_SECTIONS)
@click.argument("model_path", metavar="MODEL", type=PathType())
@click.argument("inputs", metavar="[INPUT]...", nargs=-1, type=PathType())
def inspect(model_path: str, inputs: tuple[str, ...], overrides: Overrides) -> None:
    """Write an HTML report that visualizes a model.

    The report is one offline file. INPUT defaults to redirected standard input. A language model
    reads INPUT or, without one, its own sample. Other models classify, tag or translate INPUT's
    first lines and, for a table with targets, show their errors on all of it.

    \b
    Examples:
      charrnn inspect book.safetensors chapter.txt -o report.html
      charrnn inspect book.safetensors --units 0:17,1:4 -o report.html
      charrnn inspect lstm.safetensors chapter.txt --compare vanilla.safetensors
      charrnn inspect origin.safetensors customers.txt
    """
    console.configure_logging(
        is_verbose=console.is_stderr_terminal()
        and not schema.RuntimeConfig.from_overrides(overrides).quiet
    )

    from charrnn.api.operations import render_report
    from charrnn.data.sources import STDIN, expand_inputs
    from charrnn.io.output_paths import open_output
    from charrnn.model.model import Model
    from charrnn.report.inputs import EmptyInputError

    model = Model.load(model_path)
    output_config = schema.ReportFileConfig.from_overrides(overrides)
    reads_stdin_by_default = not inputs and _is_stdin_redirected()
    sources = expand_inputs(
        [STDIN] if reads_stdin_by_default else inputs, schema.InputConfig.from_overrides(overrides)
    )
    input_paths = [model_path, *schema.ReportConfig.from_overrides(overrides).compare, *sources]
    with open_output(output_config.output, ".html", input_paths, output_config.force) as write_html:
        if reads_stdin_by_default:
            _warn_if_stdin_blocks()
        try:
            html = render_report(model, sources, overrides, model_path)
        except EmptyInputError:
            if not reads_stdin_by_default:
                raise
            # Scripts and schedulers attach an empty pipe to commands that take no input.
            logging.getLogger(__name__).info("standard input is empty, so it is ignored")
            html = render_report(model, [], overrides, model_path)
        write_html(html.encode())


def _is_stdin_redirected() -> bool:
    """Return whether standard input is a pipe, a socket or a file, and not a terminal or null."""
    try:
        mode = os.fstat(STDIN_DESCRIPTOR).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode)


def _warn_if_stdin_blocks() -> None:
    """Log a warning if standard input stays open without data, as an inherited pipe may."""
    if sys.platform == "win32":  # its `select` accepts only sockets
        return
    readable, _, _ = select.select([STDIN_DESCRIPTOR], [], [], STDIN_WARNING_DELAY_SECONDS)
    if not readable:
        logging.getLogger(__name__).warning(
            f"waiting for standard input; to run without input, redirect it from {os.devnull}"
        )
