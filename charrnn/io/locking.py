"""Lock files that are released when their holder dies, on any file system."""

import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# These apply to leases, which replace locks on a file system that has none.
HEARTBEAT_INTERVAL_SECONDS = 1.0
LEASE_TIMEOUT_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.1

_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


class LockHeldError(Exception):
    """Another process or thread holds the lock."""


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path` inside the block, or raise `LockHeldError`.

    Use an operating system lock, which is released if the process is killed, or else a lease.
    """
    descriptor = _acquire_system_lock(path)
    if descriptor is None:
        with _hold_lease(path):
            yield
        return
    try:
        yield
    finally:
        # Unlink before unlocking, so that no process can lock the file in between. Windows cannot
        # unlink an open file, but for the same reason never unlinks one that another has opened.
        if sys.platform == "win32":
            os.close(descriptor)
        with suppress(OSError):
            path.unlink()
        if sys.platform != "win32":
            os.close(descriptor)


def _acquire_system_lock(path: Path) -> int | None:
    """Lock `path` and return its descriptor, or return None if the file system has no locks."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
        try:
            if sys.platform == "win32":
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in _UNSUPPORTED_ERRNOS:
                return None
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise LockHeldError from None
            raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)  # the previous holder unlinked the file after it was opened; retry


@contextmanager
def _hold_lease(path: Path) -> Iterator[None]:
    """Hold a lease on `path` by writing a random token and then a heartbeat counter to it.

    Other processes only watch for changes, so hosts need not share a clock or process ids.
    """
    _wait_for_lease_expiry(path)
    token = os.urandom(16).hex().encode()
    released = threading.Event()
    path.write_bytes(token)
    time.sleep(POLL_INTERVAL_SECONDS)  # if two processes race, the last writer wins
    if _read_lease(path) != token:
        raise LockHeldError

    def write_heartbeats() -> None:
        for heartbeat in count():
            if released.wait(HEARTBEAT_INTERVAL_SECONDS):
                return
            with suppress(OSError), path.open("r+b") as file:
                if file.read(len(token)) == token:
                    file.write(b" %d" % heartbeat)

    heartbeat_thread = threading.Thread(target=write_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        with suppress(OSError):
            if _read_lease(path).startswith(token):
                path.unlink()


def _wait_for_lease_expiry(path: Path) -> None:
    """Wait until any lease on `path` expires or is released. Raise `LockHeldError` if renewed."""
    if not (initial_content := _read_lease(path)):
        return
    logging.getLogger(__name__).info(
        f"waiting up to {LEASE_TIMEOUT_SECONDS:g} s to see whether {path} is in use"
    )
    deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
    while (content := _read_lease(path)) == initial_content and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    if content and content != initial_content:
        raise LockHeldError


def _read_lease(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
