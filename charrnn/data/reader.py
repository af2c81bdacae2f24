"""The conversion from bytes to normalized text that training, prompts and scoring all use."""

import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import groupby

from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data.decoding import decode_chunks
from charrnn.data.sources import InMemoryText, Source, get_source_name, read_bytes
from charrnn.errors import InputError, SettingError

MAX_LINE_LENGTH = 4_000_000  # characters, for any text that must be buffered whole
_MAX_PENDING_CHARACTERS = 1000  # buffered between chunks while more accents may follow
# Long runs of non-ASCII, non-word characters, which include all long runs of combining marks.
_LONG_MARK_RUN = re.compile(r"[^\w\0-\x7f]{64,}")


class TextReader:
    """Decodes and normalizes sources. For a byte model it maps byte n to the character U+00nn."""

    def __init__(self, text_format: TextFormat, input_config: InputConfig) -> None:
        self.is_bytes = text_format.bytes
        self.encoding = input_config.encoding

    def read_chunks(self, source: Source, allow_truncation: bool = False) -> Iterator[str]:
        """Yield the normalized text of `source` in chunks.

        With `allow_truncation`, an incomplete character at the end is dropped without an error.
        """
        return self.normalize_chunks(self.decode(read_bytes(source), source, allow_truncation))

    def read_lines(self, source: Source) -> Iterator[str]:
        """Yield the unnormalized text of `source` in chunks of newline-terminated lines."""
        return self.group_lines(self.decode(read_bytes(source), source), source)

    def group_lines(self, chunks: Iterable[str], source: Source) -> Iterator[str]:
        """Regroup `chunks` so that each ends in a newline, adding one at the end if necessary."""
        pending = ""
        for chunk in chunks:
            if len(pending) + len(chunk.partition("\n")[0]) > MAX_LINE_LENGTH:
                raise InputError(
                    f"{get_source_name(source)} has a line of over {MAX_LINE_LENGTH:,} characters, "
                    "the limit for input that is read line by line"
                )
            complete_lines, newline, partial_line = chunk.rpartition("\n")
            if newline:
                yield pending + complete_lines + newline
            pending = partial_line if newline else pending + partial_line
        if pending:
            yield pending + "\n"

    def decode(
        self, chunks: Iterable[bytes], source: Source, allow_truncation: bool = False
    ) -> Iterator[str]:
        """Decode `chunks` of `source` without normalizing them."""
        if self.is_bytes:
            return (chunk.decode("latin-1") for chunk in chunks)
        source_encoding = source.encoding if isinstance(source, InMemoryText) else None
        return decode_chunks(chunks, source_encoding or self.encoding, source, allow_truncation)

    def normalize_text(self, text: str) -> str:
        """Return `text` in NFC, with every line ending converted to a newline."""
        if self.is_bytes:
            return text
        return _normalize_nfc(_make_newline_decoder().decode(text, final=True))

    def normalize_chunks(self, chunks: Iterable[str]) -> Iterator[str]:
        """Apply `normalize_text` to a stream. The result does not depend on chunk boundaries."""
        if self.is_bytes:
            yield from chunks
            return
        newline_decoder = _make_newline_decoder()
        pending = ""
        for chunk in chunks:
            text = _normalize_nfc(pending + newline_decoder.decode(chunk))
            stable_length = _find_stable_length(text)
            yield text[:stable_length]
            pending = text[stable_length:]
        yield pending + newline_decoder.decode("", final=True)

    def convert_option_text(self, text: str, option: str) -> str:
        """Return an option's value `text` as it would be read from a UTF-8 file.

        `option` is the option's name for error messages, as `format_option` returns it.
        """
        try:
            encoded = text.encode("utf-8", "surrogateescape")
            return self.normalize_text(encoded.decode("latin-1" if self.is_bytes else "utf-8"))
        except UnicodeError:
            raise SettingError(f"{option} must be UTF-8 text") from None


def _make_newline_decoder() -> io.IncrementalNewlineDecoder:
    return io.IncrementalNewlineDecoder(None, translate=True)


def _normalize_nfc(text: str) -> str:
    """Return `text` in NFC.

    `unicodedata` orders combining marks in quadratic time, so long runs of them are sorted first.
    """
    if unicodedata.is_normalized("NFC", text):
        return text
    return unicodedata.normalize("NFC", _LONG_MARK_RUN.sub(_sort_combining_marks, text))


def _sort_combining_marks(match: re.Match[str]) -> str:
    """Return the text of `match` decomposed and in canonical order."""
    decomposed = "".join(unicodedata.normalize("NFD", character) for character in match[0])
    runs = groupby(decomposed, lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


def _find_stable_length(text: str) -> int:
    """Return the length of the prefix of `text` that the next chunk cannot change.

    An accent may still compose with the last base character, unless that is a newline.
    """
    for index in range(len(text) - 1, max(len(text) - _MAX_PENDING_CHARACTERS, -1), -1):
        if not unicodedata.combining(text[index]):
            return index + 1 if text[index] == "\n" else index
    return 0 if len(text) < _MAX_PENDING_CHARACTERS else len(text)
