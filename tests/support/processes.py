"""Helpers that run the command line in a subprocess."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

COMMAND = [sys.executable, "-m", "charrnn"]
TIMEOUT_SECONDS = 120  # allows for compiling kernels on a busy machine


class CommandResult(NamedTuple):
    """The exit status and output of a command."""

    status: int
    raw: bytes  # standard output
    err: str  # standard error

    @property
    def out(self):
        """Standard output as text."""
        return self.raw.decode()

    @property
    def rows(self):
        """Standard output parsed as JSON lines."""
        return [json.loads(line) for line in self.out.splitlines()]


def make_patched_command(prelude):
    """Return a command that runs the Python statements `prelude` before the command line."""
    return [sys.executable, "-c", f"{prelude}\nfrom charrnn.cli import main; main()"]


def start_subprocess(*arguments, command=COMMAND, **options):
    """Start `command` with `arguments` and piped standard streams. `options` go to `Popen`."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*command, *map(str, arguments)], **pipes | options)


def run_subprocess(*arguments, input=b"", **options):
    """Run `start_subprocess` to completion, with `input` as its standard input."""
    return collect_result(start_subprocess(*arguments, **options), input)


def collect_result(process, input=None, timeout_seconds=TIMEOUT_SECONDS):
    """Wait for `process` and return its result. Kill it if `timeout_seconds` pass first."""
    try:
        stdout, stderr = process.communicate(input, timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    return CommandResult(process.returncode, stdout or b"", stderr.decode())


def wait_for_file(path, process, timeout_seconds=TIMEOUT_SECONDS):
    """Wait until `path` exists. Fail if `process` exits, and kill it after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not Path(path).exists():
        assert process.poll() is None, process.stderr.read()
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(f"{path} does not exist after {timeout_seconds} s")
        time.sleep(0.002)


@contextmanager
def kill_on_timeout(process, timeout_seconds=TIMEOUT_SECONDS):
    """Kill `process` if the block exceeds `timeout_seconds`, which ends any read from its pipes."""
    timer = threading.Timer(timeout_seconds, process.kill)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
