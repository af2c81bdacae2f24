"""The on-disk cache of kernels' object code, keyed by a digest of every compilation input."""

import hashlib
import importlib.util
import inspect
import logging
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from charrnn.backends.cpu.codegen import array_layout, host

_BACKEND_DIRECTORY = Path(__file__).parent.parent
# Modules outside the back end whose functions, constants or tuple layouts are compiled in.
_EXTERNAL_SOURCES = (
    "arrays.py",
    "rng.py",
    "backends/base.py",
    "data/ngrams.py",
    "data/contexts.py",
)
_CHECKSUM_BYTES = 32


def compute_key(function: Callable[..., Any], *variant: Any) -> str:
    """Return the kernel's file and symbol name, which changes with any source that it may use."""
    digest = hashlib.sha256(_compute_common_digest())
    for dependency in (function, *variant):
        if callable(dependency):
            digest.update(Path(inspect.getfile(dependency)).read_bytes())
        digest.update(str(getattr(dependency, "__qualname__", dependency)).encode())
    return f"{function.__name__.strip('_')}_{digest.hexdigest()[:24]}"


def read_kernel(key: str) -> bytes | None:
    """Return the object code for `key`, or None if it is missing or fails its checksum."""
    for directory in _list_cache_directories():
        with suppress(OSError):
            content = (directory / f"{key}.kernel").read_bytes()
            object_code = content[_CHECKSUM_BYTES:]
            if hashlib.sha256(object_code).digest() == content[:_CHECKSUM_BYTES]:
                return object_code
    return None


def write_kernel(key: str, object_code: bytes) -> None:
    """Store `object_code` by an atomic rename, so that concurrent processes need no lock."""
    for directory in _list_cache_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            temporary_path = directory / f"{uuid.uuid4()}.partial"
            temporary_path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
            temporary_path.replace(directory / f"{key}.kernel")
            return
    log_once("no kernel cache directory is writable; set NUMBA_CACHE_DIR to one that is")


@cache
def log_once(message: str) -> None:
    logging.getLogger(__name__).info(message)


def _list_cache_directories() -> list[Path]:
    """Follow Numba's order: NUMBA_CACHE_DIR if set, or else `__pycache__` and the user's cache."""
    if override := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(override, "charrnn")]
    directories = [_BACKEND_DIRECTORY / "__pycache__"]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if user_cache.is_absolute():
        directories.append(user_cache / "charrnn")
    return directories


def list_common_sources() -> list[Path]:
    """Return the source files that are part of every kernel's key."""
    package_directory = _BACKEND_DIRECTORY.parent.parent
    paths = [package_directory / name for name in _EXTERNAL_SOURCES]
    paths += package_directory.glob("cells/*.py")
    paths += _BACKEND_DIRECTORY.rglob("*.py")
    return sorted(paths)


@cache
def _compute_common_digest() -> bytes:
    python_tag = sys.implementation.cache_tag
    versions = python_tag, _read_numba_version(), llvmlite.__version__, np.__version__
    layout = array_layout.DATA, array_layout.SHAPE, array_layout.STRIDES
    target = host.TRIPLE, host.CPU, host.FEATURES, host.INSTRUCTION_SET
    sources = b"".join(path.read_bytes() for path in list_common_sources())
    return hashlib.sha256(sources + str((versions, layout, target)).encode()).digest()


def _read_numba_version() -> bytes | str:
    """Read Numba's version file, since importing Numba or even `importlib.metadata` is too slow."""
    spec = importlib.util.find_spec("numba")
    if not (spec and spec.origin):
        return ""
    with suppress(OSError):
        return Path(spec.origin).with_name("_version.py").read_bytes()
    from importlib.metadata import version

    return version("numba")
