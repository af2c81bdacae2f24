"""Formats with a row on each line and no quoting: plain lines, fastText's and CMUdict's."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data.reader import TextReader
from charrnn.data.sources import Source, read_bytes
from charrnn.data.tables.base import Rows

LABEL_PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){LABEL_PREFIX}(\S+)[ \t]*")
_LONE_RETURN = re.compile(r"\r(?!\n)")
_FIRST_ROW_WITH_RETURN = re.compile(r'(?:"[^"]*+"|[^"\r\n])*+\r[^\n]')
_WORD_WITH_DELIMITER = re.compile(r"^[^\s,;]+[,;]", re.MULTILINE)
# A word, the number of a further pronunciation, its phonemes, and a comment.
_LEXICON_ENTRY = re.compile(r"\s*(\S+?)(?:\(\d+\))?(?:\s+(.*?))??(?:\s+#.*)?\s*")


def read_line_chunks(
    source: Source, input_config: InputConfig, may_quote: bool = False
) -> Iterator[str]:
    """Yield the decoded text in chunks of whole lines, as it arrives.

    A carriage return alone ends a line only in a file with no line feed in its first chunk or, if
    `may_quote`, in a file whose first row ends so.
    """
    reader = TextReader(TextFormat(), input_config)
    chunks = reader.decode(read_bytes(source), source)
    first_chunk = next(chunks, "")
    chunks = chain([first_chunk], chunks)
    starts_with_return = may_quote and _FIRST_ROW_WITH_RETURN.match(first_chunk)
    if starts_with_return or ("\n" not in first_chunk and "\r" in first_chunk[:-1]):
        chunks = (_LONE_RETURN.sub("\n", chunk) for chunk in chunks)
    return reader.group_lines(chunks, source)


def split_lines(chunk: str) -> list[str]:
    return chunk.replace("\r\n", "\n").split("\n")[:-1]


def read_lines(chunks: Iterable[str]) -> Iterator[Rows]:
    """Yield rows of one cell."""
    first_number = 1
    for chunk in chunks:
        rows = list(zip(split_lines(chunk)))
        yield Rows(range(first_number, first_number := first_number + len(rows)), rows)


def has_labels(text: str) -> bool:
    return LABEL_PREFIX in text and bool(_LABEL.search(text))


def remove_labels(line: str) -> str:
    """Return the text of a line in fastText's format. Any other line is unchanged."""
    return _LABEL.sub("", line).strip() if has_labels(line) else line


def read_fasttext(chunks: Iterable[str]) -> Iterator[Rows]:
    """Yield rows of a text and its list of labels. A line without labels is split at tabs."""

    def split_line(line: str) -> list[Any]:
        return [remove_labels(line), _LABEL.findall(line)] if has_labels(line) else line.split("\t")

    for line_numbers, rows in read_lines(chunks):
        yield Rows(line_numbers, [split_line(line) for (line,) in rows])


def is_lexicon(text: str) -> bool:
    """Return whether only spaces can separate the columns of `text`: no tabs, and few commas."""
    return "\t" not in text and 2 * len(_WORD_WITH_DELIMITER.findall(text)) < text.count("\n")


def read_lexicon(chunks: Iterable[str]) -> Iterator[Rows]:
    """Yield rows of a word and its phonemes. A blank line or a comment gives no cells."""
    for line_numbers, rows in read_lines(chunks):
        entries = (
            not line.startswith(";;;") and _LEXICON_ENTRY.fullmatch(line) for (line,) in rows
        )
        yield Rows(line_numbers, [entry.groups("") if entry else () for entry in entries])
