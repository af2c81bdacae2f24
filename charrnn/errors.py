"""Errors that users can cause. Each message names the cause and, where there is one, the fix.

Messages name options through `format_option`, so Python callers read keywords and the command
line's users read flags.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_NO_VALUE = object()
# Process-wide rather than a context variable, because worker threads raise errors too.
_uses_flags = False


def format_flag(name: str) -> str:
    """Return the command-line flag of the option `name`: `--seq-length` for `seq_length`."""
    return "--" + name.replace("_", "-")


def format_option(name: str, value: object = _NO_VALUE) -> str:
    """Return the option `name`, with `value` if there is one, in the caller's syntax.

    | Call | Command line | Python |
    | `format_option("seq_length")` | `--seq-length` | `seq_length=` |
    | `format_option("records", "line")` | `--records line` | `records='line'` |
    | `format_option("force", True)` | `--force` | `force=True` |
    """
    if not _uses_flags:
        return f"{name}=" if value is _NO_VALUE else f"{name}={value!r}"
    if value is _NO_VALUE or value is True:
        return format_flag(name)
    return f"{format_flag(name)} {value}"


def select_wording(command_line: str, python: str) -> str:
    """Return the text for the caller's interface, where the two differ by more than an option."""
    return command_line if _uses_flags else python


@contextmanager
def use_flag_syntax() -> Iterator[None]:
    """Make `format_option` and `select_wording` address the command line inside the block."""
    global _uses_flags
    previous = _uses_flags
    _uses_flags = True
    try:
        yield
    finally:
        _uses_flags = previous


class CharRNNError(Exception):
    """The base class of all errors that charrnn reports to its user."""


class SettingError(CharRNNError, ValueError):
    """A setting is unknown, out of range or in conflict with another."""


class InputError(CharRNNError, ValueError):
    """An input cannot be read, or is unusable for the task."""


class NotTextError(InputError):
    """An input cannot be decoded as text."""

    def __init__(self, message: str, allows_byte_mode: bool = False) -> None:
        super().__init__(message)
        self.allows_byte_mode = allows_byte_mode  # False for a container of text, such as a PDF


class ModelFileError(CharRNNError):
    """A model or resume file is missing, is damaged, or was not written by charrnn."""


class OutputError(CharRNNError):
    """A file cannot or must not be written."""


class FileInUseError(OutputError):
    """A file cannot be replaced while another program has it open."""


class DivergedError(CharRNNError):
    """The loss diverged, even after rollbacks with lower learning rates."""
