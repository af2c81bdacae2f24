"""Incremental decoding of bytes to text, with errors that give the position and a remedy."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain

from charrnn.data import formats
from charrnn.data.sources import InMemoryText, Source, get_source_name
from charrnn.errors import NotTextError, format_option

_COMMON_ENCODINGS = "cp1252, mac-roman, cp1251, shift_jis and gb18030"


def decode_chunks(
    chunks: Iterable[bytes], encoding: str, source: Source, allow_truncation: bool = False
) -> Iterator[str]:
    """Decode `chunks` of `source`, without the byte-order mark.

    Raise NotTextError at a NUL or an invalid byte sequence. With `allow_truncation`, an incomplete
    character at the end is dropped instead.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    head = b""
    chunk_offset = 0
    line_number = 1
    byte_order_mark = "\ufeff"
    # A final empty chunk flushes the decoder, which fails if a character is incomplete.
    for chunk in chain(filter(None, chunks), [] if allow_truncation else [b""]):
        head += chunk[: formats.HEAD_SIZE - len(head)]
        decoder_state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError:
            text = None
        if text is None or "\0" in text:
            decoder.setstate(decoder_state)
            valid_text, error_offset, invalid_byte = _locate_error(decoder, chunk)
            line_number += newline_decoder.decode(valid_text, final=True).count("\n")
            location = f"line {line_number:,}, byte {chunk_offset + error_offset + 1:,}"
            raise _make_error(
                source, encoding, head, location, invalid_byte, is_truncated=not chunk
            )
        chunk_offset += len(chunk)
        if text:
            line_number += newline_decoder.decode(text).count("\n")
            yield text.removeprefix(byte_order_mark)
            byte_order_mark = ""


def _locate_error(decoder: codecs.IncrementalDecoder, chunk: bytes) -> tuple[str, int, int | None]:
    """Decode `chunk` one byte at a time, up to its first invalid character or NUL.

    Return the text before that character, its offset in `chunk`, and its first byte (None for a
    NUL). The offset is negative if the character started in an earlier chunk.
    """
    pieces: list[str] = []
    for offset in range(len(chunk) + 1):
        buffered = decoder.getstate()[0]
        byte = chunk[offset : offset + 1]
        try:
            text = decoder.decode(byte, final=not byte)
        except UnicodeError:
            return "".join(pieces), offset - len(buffered), (buffered + byte)[0]
        if "\0" in text:
            break
        pieces.append(text)
    return "".join(pieces), offset - len(buffered), None


def _make_error(
    source: Source,
    encoding: str,
    head: bytes,
    location: str,
    invalid_byte: int | None,
    is_truncated: bool,
) -> NotTextError:
    """Diagnose a decoding failure from `head`, the first bytes of `source`."""
    name = get_source_name(source)
    if container := formats.detect_container(head):
        return NotTextError(f"{name} is {container.description}, not text; {container.remedy}")
    if output_type := formats.detect_output_type(head):
        return NotTextError(f"{name} is a charrnn {output_type}, not text")

    is_str = isinstance(source, InMemoryText) and source.encoding is not None
    bom_encoding = formats.detect_bom_encoding(head)
    codec_name = codecs.lookup(encoding).name
    unpadded_head = head.rstrip(b"\0")
    has_many_nuls = 8 * unpadded_head.count(0) > len(unpadded_head)
    if is_str:
        remedy = "remove it"
    elif bom_encoding and not codec_name.startswith(bom_encoding):
        remedy = f"its byte-order mark indicates {bom_encoding}, so {_format_remedy(bom_encoding)}"
    elif has_many_nuls and not codec_name.startswith(("utf-16", "utf-32")):
        remedy = (
            "it is binary, or UTF-16 without a byte-order mark: "
            f"{_format_remedy('utf-16-le')} (or utf-16-be)"
        )
    elif invalid_byte is None:
        remedy = "remove the NULs"
    elif is_truncated:
        remedy = f"it ends inside a character. Unless it was truncated, {_format_remedy()}"
    else:
        remedy = _format_remedy()
    value = "a NUL" if invalid_byte is None else f"0x{invalid_byte:02x}"
    return NotTextError(
        f"{name} is not {encoding} text: {location} is {value}; {remedy}", allows_byte_mode=True
    )


def _format_remedy(encoding: str | None = None) -> str:
    """Advise converting the file, or else setting the `encoding` option.

    Converting comes first because the option applies to every input, and would corrupt the text
    of any that have another encoding.
    """
    if encoding:
        advice = f"use {format_option('encoding', encoding)}"
    else:
        advice = f"set {format_option('encoding')} (common encodings are {_COMMON_ENCODINGS})"
    return f"save it as UTF-8 or, only if all the inputs have the same encoding, {advice}"
