"""Reports an input that is empty, or longer than the report shows."""

import logging

from charrnn.config.schema import ReportConfig
from charrnn.errors import InputError, format_option
from charrnn.report.json_values import Json


class EmptyInputError(InputError):
    """The report's inputs contain no text."""

    def __init__(self, message: str = "the text is empty") -> None:
        super().__init__(message)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, which is plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def announce_truncation(
    is_truncated: bool, shown_amount: str, length: int, exception: str = ""
) -> Json:
    """If `is_truncated`, log a warning, and return the same message as the page's data.

    `shown_amount` is a phrase such as "2,000 characters", and `length` is that option's value.
    `exception` is a clause that names whatever covers the whole input.
    """
    option = format_option("length")
    if not is_truncated:
        return {"isTruncated": False, "truncationNote": None, "lengthOption": option}
    settings = ReportConfig.get_settings()
    max_length = next(setting.maximum for setting in settings if setting.name == "length")
    message = f"shows only the first {shown_amount} of the input{exception}; " + (
        f"{option} raises the limit of {length:,} to at most {max_length:,}"
        if length != max_length
        else f"{option} is at its maximum"
    )
    logging.getLogger(__name__).warning("the report %s", message)
    return {"isTruncated": True, "truncationNote": f"The report {message}.", "lengthOption": option}
