"""Fork handlers that delay a fork until no other thread holds a lock on charrnn's behalf.

A child process inherits locks but not the threads that hold them, so it would deadlock.
"""

import _imp
import os
import sys
import threading
import time
from types import FrameType

fork_lock = threading.Lock()  # no fork happens while this is held


def _holds_import_lock(frame: FrameType | None) -> bool:
    """Return whether the thread at `frame` is inside an import that charrnn started."""
    is_locked = False
    while frame:
        module_name = frame.f_globals.get("__name__", "")
        if is_locked and module_name.split(".")[0] == "charrnn":
            return True
        is_locked |= module_name == "importlib._bootstrap"
        frame = frame.f_back
    return False


def _acquire_locks() -> None:
    """Acquire `fork_lock` and the import lock, once no other thread is importing for charrnn."""
    while True:
        fork_lock.acquire()
        _imp.acquire_lock()  # so that no import starts after the check
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if not any(map(_holds_import_lock, frames.values())):
            return
        _release_locks()
        time.sleep(0.001)


def _release_locks() -> None:
    _imp.release_lock()
    fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
