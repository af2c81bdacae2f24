"""Input sources: expanding paths and directories to files, and reading their bytes."""

import bz2
import gzip
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from charrnn.config.options import InMemory
from charrnn.config.schema import InputConfig
from charrnn.data import formats
from charrnn.errors import InputError

STDIN = "-"
CHUNK_SIZE = 1 << 18  # bytes

# Text compresses 3 to 100 times. A file that exceeds both limits is rejected as a compression bomb.
MAX_EXPANSION_RATIO = 500
EXPANSION_ALLOWANCE_BYTES = 64 << 20

_STANDARD_DESCRIPTORS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_REASON_IN_USE = "in use by this command"
_REASON_OUTPUT = "written by charrnn"
_MAX_LISTED_PATHS = 3

_logger = logging.getLogger(__name__)


@contextmanager
def _open_zstd(file: BinaryIO) -> Iterator[BinaryIO]:
    """Open a Zstandard stream for reading. Corrupt data raises OSError, as it does for gzip."""
    from compression import zstd  # not at module level, since the package must load on Python 3.12

    # The default limit of 128 MiB rejects the output of `zstd --long=31`, common for large corpora.
    window_log = zstd.DecompressionParameter.window_log_max
    try:
        with zstd.open(file, options={window_log: window_log.bounds()[1]}) as stream:
            yield stream
    except zstd.ZstdError as error:
        raise OSError(str(error)) from None


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


@dataclass(frozen=True)
class InMemoryText:
    """A source whose content is in memory."""

    content: bytes
    encoding: str | None  # None if the caller passed bytes, which are decoded like a file
    table_format: str | None = None  # set if the content was serialized from a table or pairs

    @classmethod
    def from_text(cls, text: str | bytes) -> Self:
        """Wrap `text`. Raise InputError for another type, or for a lone surrogate."""
        if not isinstance(text, str | bytes):
            raise InputError(f"a text must be str or bytes, got {type(text).__name__}")
        if isinstance(text, bytes):
            return cls(text, None)
        try:
            return cls(text.encode("utf-8", "surrogateescape"), "utf-8")
        except UnicodeError:
            raise InputError(
                "the text contains a lone surrogate, which is not a character"
            ) from None

    @classmethod
    def from_texts(cls, texts: Any) -> list[Self]:
        """Wrap each of `texts`, which is one text or an iterable of texts."""
        if hasattr(texts, "columns") or isinstance(texts, Mapping):
            raise InputError('a table is not a list of texts; pass one column, as in table["text"]')
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            texts = [texts]
        return [text if isinstance(text, cls) else cls.from_text(text) for text in texts]


Source = str | InMemoryText  # a str is a path, or "-" for standard input


def get_source_name(source: Source) -> str:
    """Return the name of `source` for messages."""
    if isinstance(source, InMemoryText):
        return "the text"
    return "standard input" if source == STDIN else source


def get_file_descriptor(path: str) -> int | None:
    """Return the file descriptor that a `path` such as /dev/stdout or /dev/fd/63 names, or None."""
    match = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", path)
    return int(match[1]) if match else _STANDARD_DESCRIPTORS.get(path)


def is_regular_file(path: str) -> bool:
    """Return whether `path` is a regular file that can be reopened, not a descriptor's alias."""
    return os.path.isfile(path) and get_file_descriptor(path) is None


def resolve_path(path: str | Path) -> Path:
    """Resolve symbolic links in `path`. Unlike `Path.resolve`, never raise for a link cycle."""
    return Path(os.path.realpath(path))


def read_bytes(source: Source) -> Iterator[bytes]:
    """Yield the decompressed content of `source` in chunks, each as soon as it is available."""
    if isinstance(source, InMemoryText):
        for start in range(0, len(source.content), CHUNK_SIZE):
            yield source.content[start : start + CHUNK_SIZE]
        return
    decompressor = DECOMPRESSORS.get(Path(source).suffix.lower())
    try:
        with open(0 if source == STDIN else source, "rb", 0, closefd=source != STDIN) as file:
            if decompressor:
                with decompressor(file) as stream:
                    yield from _read_decompressed(source, stream, os.fstat(file.fileno()).st_size)
            else:
                yield from iter(lambda: file.read(CHUNK_SIZE), b"")
    # ImportError: `compression.zstd` is an optional part of a Python build.
    except (OSError, EOFError, ImportError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {get_source_name(source)}: {reason}") from None


def _read_decompressed(path: str, stream: Any, compressed_size: int) -> Iterator[bytes]:
    """Yield the chunks of `stream`, and raise InputError if it is a compression bomb."""
    max_size = max(EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION_RATIO * compressed_size)
    # A small file's output is buffered, so that a bomb is rejected before any of it is processed.
    buffered_chunks = []
    total_size = 0
    for chunk in iter(lambda: stream.read(CHUNK_SIZE), b""):
        total_size += len(chunk)
        if total_size > max_size:
            raise InputError(
                f"{path} expands over {MAX_EXPANSION_RATIO} times, the limit for a compressed "
                "file; if that is expected, decompress it into a pipe"
            )
        buffered_chunks.append(chunk)
        if max_size > EXPANSION_ALLOWANCE_BYTES:
            yield buffered_chunks.pop()
    yield from buffered_chunks


def _read_head(path: str | Path) -> bytes:
    """Return the first decompressed bytes of the regular file at `path`."""
    return next(read_bytes(str(path)), b"")[: formats.HEAD_SIZE]


class _SkippedPaths:
    """Paths that were skipped, grouped by reason.

    Each reason is logged separately, so that many hidden files do not obscure one skipped text.
    """

    def __init__(self) -> None:
        self._paths_by_reason: dict[str, list[str]] = {}

    def add_path(self, path: str | Path, reason: str) -> None:
        self._paths_by_reason.setdefault(reason, []).append(str(path))

    def log_summary(self) -> None:
        for reason, paths in self._paths_by_reason.items():
            listing = ", ".join(paths[:_MAX_LISTED_PATHS])
            if len(paths) > _MAX_LISTED_PATHS:
                listing += f" and {len(paths) - _MAX_LISTED_PATHS:,} more"
            level = logging.INFO if reason == _REASON_IN_USE else logging.WARNING
            _logger.log(level, "skipped %s (%s)", listing, reason)


def expand_inputs(
    inputs: Iterable[Source | InMemory],
    input_config: InputConfig,
    paths_in_use: Collection[Path] = (),
) -> list[Source]:
    """Return `inputs` with each directory replaced by its text files, in sorted order.

    `paths_in_use` are resolved paths that the command uses otherwise, such as its output. They are
    skipped inside directories.
    """
    inputs = list(inputs)
    skipped = _SkippedPaths()
    sources: list[Source] = []
    try:
        for item in inputs:
            if isinstance(item, InMemory):
                sources += InMemoryText.from_texts(item.content)
            elif isinstance(item, InMemoryText) or item == STDIN:
                sources.append(item)
            elif os.path.isdir(item):
                sources += _list_text_files(Path(item), input_config, paths_in_use, skipped)
            elif not os.path.exists(item):
                raise InputError(f"{item:.200}: no such file or directory")
            # A shell glob may match earlier outputs. A sole input is always read.
            elif len(inputs) > 1 and is_regular_file(item) and _is_output(item):
                skipped.add_path(item, _REASON_OUTPUT)
            else:
                sources.append(item)
    finally:
        skipped.log_summary()
    if not sources and any(isinstance(item, str) for item in inputs):
        raise InputError("every input is an output of charrnn; specify a text file")
    return sources


def _list_text_files(
    directory: Path,
    input_config: InputConfig,
    paths_in_use: Collection[Path],
    skipped: _SkippedPaths,
) -> list[str]:
    """Return the text files under `directory`, and add the other entries to `skipped`."""
    globs = input_config.include
    text_files = []
    for path in _walk_directory(directory, (resolve_path(directory),)):
        uncompressed_path = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
        is_included = any(path.match(glob) or uncompressed_path.match(glob) for glob in globs)
        if globs and not is_included:
            continue
        is_named_as_text = is_included or uncompressed_path.suffix.lower() == ".txt"
        if path.name.startswith("."):
            if resolve_path(path) not in paths_in_use:
                skipped.add_path(path, "hidden")
        elif not os.path.isfile(path):
            skipped.add_path(path, "not a file")
        elif resolve_path(path) in paths_in_use:
            skipped.add_path(path, _REASON_IN_USE)
        elif reason := _get_skip_reason(path, input_config.encoding, is_named_as_text):
            skipped.add_path(path, reason)
        else:
            text_files.append(str(path))
    if not text_files:
        expected = f"file that matches {' or '.join(globs)}" if globs else "text file"
        raise InputError(f"{directory} contains no {expected}")
    return text_files


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the entries under `directory` recursively, in sorted order.

    Hidden directories, and links to any of `ancestors`, are yielded but not entered.
    """
    try:
        paths = sorted(directory.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}") from None
    for path in paths:
        is_visible_directory = os.path.isdir(path) and not path.name.startswith(".")
        if is_visible_directory and resolve_path(path) not in ancestors:
            yield from _walk_directory(path, (*ancestors, resolve_path(path)))
        else:
            yield path


def _get_skip_reason(path: Path, encoding: str, is_named_as_text: bool) -> str | None:
    """Return why the content of `path` is not input text, or None if it should be read.

    If `is_named_as_text`, it is read even if it looks binary, so that a wrong encoding is an error.
    """
    head = _read_head(path)
    if _is_output(path, head):
        return _REASON_OUTPUT
    if is_named_as_text or "\0" not in head.decode(encoding, "ignore"):
        return None
    bom_encoding = formats.detect_bom_encoding(head)
    return f"{bom_encoding}, not {encoding}" if bom_encoding else "binary"


def _is_output(path: str | Path, head: bytes | None = None) -> bool:
    """Return whether charrnn wrote `path`, or this process's stdout or stderr is redirected to it.

    `head` is the start of the file, if it has already been read.
    """
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return True
    return formats.detect_output_type(_read_head(path) if head is None else head) is not None
