"""The training log, in JSON lines. A failed or blocked write never stops or slows training."""

import json
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from charrnn.data.sources import get_file_descriptor
from charrnn.model.metadata import LogEntry

CLOSE_TIMEOUT_SECONDS = 1.0  # how long the end of a run waits for a pipe to get a reader

_logger = logging.getLogger(__name__)


class Log:
    """Writes from a background thread, since opening or writing a pipe can block indefinitely."""

    def __init__(self, path: Path, appends: bool) -> None:
        self._path = path
        self._is_open = False
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._writer = threading.Thread(target=self._write_lines, args=[appends], daemon=True)
        self._writer.start()

    def write(self, entry: LogEntry, seconds: float) -> None:
        fields = {key: value for key, value in vars(entry).items() if value is not None}
        if self._writer.is_alive():
            self._lines.put(json.dumps({**fields, "seconds": round(seconds, 4)}).encode() + b"\n")

    def close(self, should_stop: Callable[[], bool]) -> None:
        """Write the queued lines. Wait for a slow reader unless `should_stop()` is true."""
        self._lines.put(b"")
        self._writer.join(CLOSE_TIMEOUT_SECONDS)
        while self._writer.is_alive():
            if should_stop() or not self._is_open:
                _logger.warning("no process is reading the log %s, so it is incomplete", self._path)
                return
            self._writer.join(0.1)

    def _write_lines(self, appends: bool) -> None:
        # Reopening a redirected standard output by its path would overwrite its contents.
        descriptor = get_file_descriptor(self._path.as_posix())
        target = self._path if descriptor is None else descriptor
        try:
            with open(target, "ab" if appends else "wb", closefd=descriptor is None) as file:
                self._is_open = True
                for line in iter(self._lines.get, b""):
                    file.write(line)
                    file.flush()
        except OSError as error:
            _logger.warning(
                "cannot write the log %s (%s); training continues", self._path, error.strerror
            )
