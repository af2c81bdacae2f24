"""Console output: results go to standard output, and all other messages to standard error."""

import codecs
import errno
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress

from charrnn.errors import OutputError

STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2

# Characters that a terminal interprets: control characters other than tabs and line endings, and
# Unicode's bidirectional formatting characters.
_CONTROL_CHARACTERS = re.compile(
    r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)"
)
_UNSAFE_JSON_CHARACTERS = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_TABS_AND_LINE_BREAKS = re.compile(r"[\t\n\r\x85\u2028\u2029]")
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)  # a table's cell may be a date


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def escape_control_characters(text: str) -> str:
    """Return `text` with the characters that a terminal interprets as backslash escapes."""
    return _CONTROL_CHARACTERS.sub(_escape_match, text)


def escape_to_single_line(text: str) -> str:
    """Return `text` with tabs, line breaks and control characters as backslash escapes."""
    return escape_control_characters(_TABS_AND_LINE_BREAKS.sub(_escape_match, text))


def decode_model_text(text: str, is_bytes: bool) -> str:
    """Return a model's `text` as Unicode, for JSON and for display.

    If `is_bytes`, each character of `text` is one byte. The bytes are decoded as UTF-8, and invalid
    ones become backslash escapes.
    """
    return text.encode("latin-1").decode("utf-8", "backslashreplace") if is_bytes else text


def format_json(value: object) -> str:
    """Return `value` as one line of JSON.

    Non-ASCII characters stay unescaped, except surrogates, those that some parsers treat as line
    breaks, and those that a terminal interprets.
    """
    return _UNSAFE_JSON_CHARACTERS.sub(
        lambda match: f"\\u{ord(match[0]):04x}", _JSON_ENCODER.encode(value)
    )


def decode_as_utf8(os_string: str) -> str:
    """Decode the bytes of `os_string`, a path or an argument, as UTF-8 in any locale."""
    return os.fsencode(os_string).decode("utf-8", "surrogateescape")


def _write_stderr_line(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


# Replaced while a progress bar is displayed, and on MPI ranks other than 0.
write_line: Callable[[str], None] = _write_stderr_line


def print_to_stderr(line: str) -> None:
    """Print `line` with its control characters escaped.

    An `OSError` is ignored, because a closed terminal or pipe must not end a training run.
    """
    with suppress(OSError):
        if sys.stderr:
            write_line(escape_control_characters(line))


class _StderrHandler(logging.Handler):
    """Prints each log record as one line on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        level_prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print_to_stderr(f"charrnn: {level_prefix}{escape_to_single_line(record.getMessage())}")


def configure_logging(is_verbose: bool) -> None:
    """Print the package's warnings to standard error and, if `is_verbose`, its INFO records."""
    logger = logging.getLogger("charrnn")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO if is_verbose else logging.WARNING)


def is_stderr_terminal() -> bool:
    return is_terminal(STDERR_DESCRIPTOR)


def is_terminal(descriptor: int) -> bool:
    """Return whether the file `descriptor` is a terminal. `isatty` also accepts Windows' NUL."""
    try:
        os.get_terminal_size(descriptor)
    except (OSError, ValueError):
        return False
    return True


def format_shell_command(arguments: list[str]) -> str:
    """Join `arguments` into a command, quoted for this platform's shell."""
    if sys.platform != "win32":
        return shlex.join(arguments)
    return " ".join(
        argument if re.fullmatch(r"[\w.:/\\-]+", argument) else f'"{argument}"'
        for argument in arguments
    )


class StdoutWriter:
    """Unbuffered standard output.

    A pipe or file receives UTF-8 or, if `is_bytes`, one raw byte for each character. A terminal
    receives text with its control characters escaped.
    """

    def __init__(self, is_bytes: bool = False) -> None:
        self._encoding = "latin-1" if is_bytes else "utf-8"
        self._is_terminal = is_terminal(STDOUT_DESCRIPTOR)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, text: str) -> None:
        """Write `text`. Exit with status 0 if the reader has closed the pipe, as `head` does."""
        data = text.encode(self._encoding, "surrogateescape")
        if self._is_terminal:
            data = escape_control_characters(self._decoder.decode(data)).encode()
        try:
            with open(STDOUT_DESCRIPTOR, "wb", closefd=False) as stdout:
                stdout.write(data)
        except OSError as error:
            is_closed_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL
            if isinstance(error, BrokenPipeError) or is_closed_on_windows:
                sys.exit(0)
            raise OutputError(f"cannot write to standard output: {error.strerror}") from None
