"""The files that a run writes, and the checks on their paths before it starts."""

import logging
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from charrnn.data import formats
from charrnn.data.sources import Source, get_file_descriptor, is_regular_file, resolve_path
from charrnn.errors import OutputError, format_option
from charrnn.io.output_paths import format_suffix_mismatch, get_lock_path, require_writable
from charrnn.model.metadata import LogEntry
from charrnn.training.checkpoint import get_resume_path
from charrnn.training.log import Log


class Outputs:
    """The paths of a run's model, resume file and log, and the log's writer."""

    def __init__(self, model_path: str | None, log_path: str | None) -> None:
        self.model_path = Path(model_path) if model_path else None
        self.log_path = Path(log_path) if log_path else None
        self._checkpoint_paths = (
            [self.model_path, get_resume_path(self.model_path)] if self.model_path else []
        )
        self.log_writer: Log | None = None

    def find_previous_outputs(self) -> set[Path]:
        """Return the paths that an earlier run wrote, which are excluded from the inputs.

        A text file at an output's path is not among them, so it is still protected as an input.
        """
        paths = [*self._checkpoint_paths, *filter(None, [self.log_path])]
        output_paths = {
            resolve_path(path) for path in paths if _has_output_type(path, "model", "log")
        }
        return output_paths | set(map(get_lock_path, self._checkpoint_paths[:1]))

    def check_writable(self, sources: Sequence[Source], force: bool, is_resuming: bool) -> None:
        """Raise OutputError if an output is unwritable, is in `sources` or needs `force`."""
        can_resume = self._checkpoint_paths and os.path.exists(self._checkpoint_paths[1])
        resume_option = format_option("resume", str(self.model_path))
        hint = f", or {resume_option} continues its run" if can_resume else ""
        for path in self._checkpoint_paths:
            require_writable(path, sources, force or is_resuming, hint)
        if self.log_path and not _is_stream(self.log_path):
            if resolve_path(self.log_path) in map(resolve_path, self._checkpoint_paths):
                raise OutputError(
                    f"{format_option('log', str(self.log_path))} is the model or its resume file; "
                    "choose another path"
                )
            require_writable(self.log_path, sources, force or self._should_append_log(is_resuming))
        if (
            self.model_path
            and not is_resuming
            and (warning := format_suffix_mismatch(self.model_path, ".safetensors"))
        ):
            logging.getLogger(__name__).warning(warning)

    def start_log(self, is_resuming: bool) -> None:
        self.log_writer = (
            Log(self.log_path, self._should_append_log(is_resuming)) if self.log_path else None
        )

    def write_log(self, entry: LogEntry, seconds: float) -> None:
        if self.log_writer:
            self.log_writer.write(entry, seconds)

    def _should_append_log(self, is_resuming: bool) -> bool:
        return is_resuming and self.log_path is not None and _has_output_type(self.log_path, "log")


def _has_output_type(path: Path, *output_types: str) -> bool:
    """Return whether `path` is a regular file that is empty or has one of `output_types`."""
    if not is_regular_file(path.as_posix()):
        return False
    with path.open("rb") as file:
        head = file.read(formats.HEAD_SIZE)
    return not head or formats.detect_output_type(head) in output_types


def _is_stream(path: Path) -> bool:
    with suppress(OSError):
        if stat.S_IFMT(path.stat().st_mode) in (stat.S_IFIFO, stat.S_IFCHR):
            return True
    return get_file_descriptor(path.as_posix()) is not None
