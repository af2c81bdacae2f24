"""Signal handling: training saves before it exits, and a watchdog ends a run that hangs."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from charrnn.cli import console

if TYPE_CHECKING:
    from charrnn.training.job import Job

# After a stop signal, the watchdog ends the process once both timeouts have passed. The second is
# a multiple of the longest step or save so far.
MIN_STOP_TIMEOUT_SECONDS = 30.0
STOP_TIMEOUT_STEPS = 10
_POLL_INTERVAL_SECONDS = 0.5
_STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGBREAK")
    if hasattr(signal, name)
]
# Writes argv[2] to standard error after argv[1] seconds, unless standard input closes first.
_DELAYED_WARNING_SCRIPT = """import os, sys, threading
timer = threading.Timer(float(sys.argv[1]), os.write, [2, sys.argv[2].encode()])
timer.start(), sys.stdin.read(), timer.cancel()"""


@contextmanager
def defer_stop_signals(job: "Job") -> Iterator[list[int]]:
    """Yield a list that collects stop signals' numbers, so that `job` can finish its step and save.

    A second SIGINT (Ctrl-C) exits immediately.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _: Any) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            sys.exit(128 + signal_number)
        received_signals.append(signal_number)

    # Under nohup, SIGHUP is ignored and must stay ignored.
    handled_signals = [
        stop_signal
        for stop_signal in _STOP_SIGNALS
        if stop_signal.name != "SIGHUP" or signal.getsignal(stop_signal) != signal.SIG_IGN
    ]
    with _install_handler(handled_signals, record_signal), _run_watchdog(job):
        yield received_signals


@contextmanager
def guard_blocking_call(warning: str | None, delay_seconds: float) -> Iterator[None]:
    """Wrap a C call that holds the GIL and may never return, so that no handler or thread can run.

    Inside the block, SIGINT and SIGTERM terminate the process. If the block lasts `delay_seconds`,
    a subprocess prints `warning`.
    """
    arguments = [str(delay_seconds), f"{warning}\n"]
    command = [sys.executable, "-I", "-S", "-c", _DELAYED_WARNING_SCRIPT, *arguments]
    warning_process = subprocess.Popen(command, stdin=subprocess.PIPE) if warning else None
    try:
        with _install_handler([signal.SIGINT, signal.SIGTERM], signal.SIG_DFL):
            yield
    finally:
        if warning_process:
            warning_process.kill()
            warning_process.communicate()


@contextmanager
def _install_handler(signal_numbers: Iterable[int], handler: Any) -> Iterator[None]:
    """Set `handler` for `signal_numbers` inside the block, then restore the previous handlers."""
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def _run_watchdog(job: "Job") -> Iterator[None]:
    """Run a thread that calls `_enforce_stop_timeout` when a stop signal arrives.

    A Python signal handler runs only after the main thread returns from native code. The thread
    reads the wakeup file descriptor instead, which receives the signal's number immediately.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    exit_event = threading.Event()

    def wait_for_stop_signal() -> None:
        while received := receiver.recv(1):
            if received[0] in _STOP_SIGNALS:
                _enforce_stop_timeout(job, received[0], exit_event.wait)
                return

    watchdog = threading.Thread(target=wait_for_stop_signal, daemon=True)
    watchdog.start()
    previous_descriptor = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        exit_event.set()
        sender.close()
        watchdog.join()
        receiver.close()


def _enforce_stop_timeout(
    job: "Job", signal_number: int, wait_for_exit: Callable[[float], bool]
) -> None:
    """Save `job`'s snapshot, and end the process if the job does not stop within the timeout.

    `wait_for_exit(seconds)` returns whether the job stopped within `seconds`.
    """
    start_time = time.monotonic()
    threading.Thread(target=job.save_snapshot, daemon=True).start()  # disk writes can block too
    while not wait_for_exit(_POLL_INTERVAL_SECONDS):
        _unblock_stderr()
        timeout_seconds = max(MIN_STOP_TIMEOUT_SECONDS, STOP_TIMEOUT_STEPS * job.max_step_seconds)
        if time.monotonic() - start_time > timeout_seconds:
            console.print_to_stderr(
                f"charrnn: error: the run is stuck: it did not stop within {timeout_seconds:.0f} s "
                "of the signal; its last checkpoint is intact"
            )
            os._exit(128 + signal_number)


def _unblock_stderr() -> None:
    """Redirect standard error to the null device if it is full, so that the run can still save."""
    if sys.platform != "win32":
        with suppress(OSError):
            _, writable, _ = select.select(
                [], [console.STDERR_DESCRIPTOR], [], _POLL_INTERVAL_SECONDS
            )
            if not writable:
                os.dup2(os.open(os.devnull, os.O_WRONLY), console.STDERR_DESCRIPTOR)
                # The signal interrupts a blocked write, which Python then retries.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
