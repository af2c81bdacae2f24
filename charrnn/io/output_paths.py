"""Checks and locks for output paths. No input is overwritten, nor any other file unless forced."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from charrnn.data.sources import STDIN, Source, resolve_path
from charrnn.errors import OutputError, format_option
from charrnn.io import locking
from charrnn.io.atomic import get_sidecar_path, write_atomically

# Suffixes by which other programs choose a parser.
_FORMAT_SUFFIXES = (
    ".safetensors .onnx .html .json .jsonl .yaml .yml .txt .md .csv .pdf .png .jpg .svg .zip .gz "
    ".pt .pth .pkl .npy .npz .h5 .keras .tflite .gguf .mlmodel .ort .textproto .pbtxt .onnxtxt "
    ".js .mjs .cjs .ts .wasm"
)


def require_writable(
    output_path: str | Path, inputs: Iterable[Source], may_replace: bool, hint: str = ""
) -> None:
    """Raise `OutputError` if `output_path` is not writable or is one of `inputs`.

    Unless `may_replace`, an existing file is an error too, and `hint` is appended to its message.
    """
    path = Path(output_path)
    output_stat = _stat_output_path(str(output_path))
    if not os.access(path if output_stat else resolve_path(path).parent, os.W_OK):
        raise OutputError(f"cannot write {path}: permission denied")
    if not output_stat:
        return
    # Compare inodes, not names, to detect links and a redirected standard input.
    input_stats = (
        os.stat(0 if source == STDIN else source) for source in inputs if isinstance(source, str)
    )
    if any(os.path.samestat(output_stat, input_stat) for input_stat in input_stats):
        raise OutputError(f"{path} is also an input, so it cannot be written; name another file")
    if not may_replace:
        raise OutputError(f"{path} exists; {format_option('force', True)} replaces it{hint}")


def format_suffix_mismatch(path: Path, suffix: str) -> str | None:
    """Return a message if `path` has the suffix of a known format other than `suffix`."""
    if path.suffix.lower() not in set(_FORMAT_SUFFIXES.split()) - {suffix}:
        return None
    return f"{path} would contain {suffix}, not {path.suffix}; name it {path.with_suffix(suffix)}"


@contextmanager
def lock_output(path: str) -> Iterator[None]:
    """Hold the lock of the output `path` inside the block, or raise `OutputError`."""
    _stat_output_path(path)
    with ExitStack() as stack:
        try:
            stack.enter_context(locking.hold_lock(get_lock_path(Path(path))))
        except locking.LockHeldError:
            raise OutputError(
                f"another run is writing {path}; wait for it, or choose another output path"
            ) from None
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None
        yield


@contextmanager
def check_and_lock_output(
    path: str, suffix: str, inputs: Iterable[Source], force: bool
) -> Iterator[None]:
    """Check and lock the output `path`, so that a bad path fails before the work is done.

    `suffix` names the format to be written. `force` allows replacing any file but `inputs`.
    """
    require_writable(path, inputs, force)
    if message := format_suffix_mismatch(Path(path), suffix):
        raise OutputError(message)
    with lock_output(path):
        yield


@contextmanager
def open_output(
    path: str, suffix: str, inputs: Iterable[Source], force: bool
) -> Iterator[Callable[[bytes], None]]:
    """Enter `check_and_lock_output`, and yield a function that writes `path` atomically."""
    with check_and_lock_output(path, suffix, inputs, force):
        yield lambda content: write_atomically(Path(path), [content])


def get_lock_path(path: Path) -> Path:
    return get_sidecar_path(path, "lock")


def _stat_output_path(path: str) -> os.stat_result | None:
    """Return the status of the regular file `path`, or None if it can be created.

    Raise `OutputError` for any other path.
    """
    if path == "-" or path.endswith(("/", os.sep)) or os.path.isdir(path):
        raise OutputError(f"cannot write {path}: expected a file name")
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.isdir(resolve_path(path).parent):
            return None
        raise OutputError(
            f"cannot write {path}: there is no directory {Path(path).parent}"
        ) from None
    except (OSError, ValueError) as error:  # a symbolic link loop, or an overlong or malformed name
        raise OutputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
    if not stat.S_ISREG(status.st_mode):
        raise OutputError(f"cannot write {path}: it is not a regular file")
    return status
