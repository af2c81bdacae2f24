"""Atomic file replacement: at any instant, a path has either its old content or the new."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from charrnn.data.sources import resolve_path
from charrnn.errors import FileInUseError, OutputError

MAX_STEM_BYTES = 120  # some file systems limit a name to 143 bytes
# Windows cannot rename over an open file. Virus scanners and most readers close theirs quickly.
REPLACE_TIMEOUT_SECONDS = 2.0 if sys.platform == "win32" else 0.0
REPLACE_RETRY_SECONDS = 0.05


def write_atomically(path: Path, buffers: Iterable[Any]) -> None:
    """Write `buffers` to a temporary file, sync it, and rename it to `path`.

    If `path` is a symbolic link, its target is replaced. An existing file keeps its permissions.
    """
    target_path = resolve_path(path)
    temporary_path = get_sidecar_path(path, "partial")
    try:
        temporary_path.unlink(missing_ok=True)
        with open(temporary_path, "xb") as file:
            if target_path.exists():
                temporary_path.chmod(target_path.stat().st_mode)
            file.writelines(buffers)
            file.flush()
            os.fsync(file.fileno())
        if not _replace_file(temporary_path, target_path):
            raise FileInUseError(f"cannot write {path}: another program has it open")
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the path of a hidden file with `suffix` in the directory of `path`.

    A long name is hashed, so that the result is within the file system's length limit.
    """
    target_path = resolve_path(path)
    name = os.fsencode(target_path.name)
    stem = target_path.name if len(name) <= MAX_STEM_BYTES else hashlib.sha256(name).hexdigest()
    return target_path.with_name(f".{stem}.{suffix}")


def _replace_file(source_path: Path, target_path: Path) -> bool:
    """Rename `source_path` to `target_path`. Return False if that stays open until the timeout."""
    deadline = time.monotonic() + REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            source_path.replace(target_path)
        except PermissionError:
            if not REPLACE_TIMEOUT_SECONDS:
                raise
            if time.monotonic() > deadline:
                return False
            time.sleep(REPLACE_RETRY_SECONDS)
        else:
            return True
