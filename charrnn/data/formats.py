"""File type detection from magic bytes: charrnn's outputs, archives, documents and encodings."""

import re
from typing import NamedTuple

from charrnn.errors import format_option

HEAD_SIZE = 8192  # bytes, enough for every signature here


class Container(NamedTuple):
    """A binary format that may contain text, and how to extract that text."""

    description: str
    remedy: str


_OUTPUT_SIGNATURES = {
    "model": rb'.{8}\{"__metadata__":\{"charrnn"',  # also matches a resume file
    "log": rb'\{"step": \d+, "chars": \d+, "train_loss": ',
    "report": rb"<!doctype html>.{,500}<title>Inside a character model</title>",
    "export": rb'\x08.\x12\x07charrnn|\{"producer": "charrnn", '
    rb"|// A character-level language model, exported by charrnn "
    rb'|<!doctype html>.{,100}<meta name="generator" content="charrnn export">',
    "transcript": rb"charrnn: (warning|error): |(charrnn: [^\n]*\n)*Text: [\d,]+ characters",
}

_DOCUMENT = Container("a document or spreadsheet", "save it as plain text, CSV or .xlsx")
_EXTRACT_REMEDY = "extract it and pass the directory"
# The first match wins, so documents that are zip archives come before other zip archives.
_CONTAINER_SIGNATURES = {
    rb"PK\x03\x04.*(\[Content_Types\]\.xml|_rels/\.rels|docProps/|mimetypeapplication/)": _DOCUMENT,
    rb"\xd0\xcf\x11\xe0": _DOCUMENT,
    rb"%PDF-": Container("a PDF", "extract its text, for example with pdftotext"),
    rb"PK\x03\x04": Container("a zip archive", _EXTRACT_REMEDY),
    rb".{257}ustar|7z\xbc\xaf|Rar!\x1a": Container("an archive", _EXTRACT_REMEDY),
    rb"\x1f\x8b": Container("gzip data", "pipe it through gzip -dc"),
    rb"BZh\d1AY&SY": Container("bzip2 data", "pipe it through bzip2 -dc"),
    rb"\xfd7zXZ": Container("xz data", "pipe it through xz -dc"),
    # pzstd starts with a skippable frame.
    rb"(P\*M\x18.{8})?\x28\xb5\x2f\xfd": Container("zstd data", "pipe it through zstd -dc"),
}
_PARQUET_SIGNATURE = b"PAR1\x15"

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (b"\xff\xfe\0\0", b"\0\0\xfe\xff"),
    "utf-16": (b"\xff\xfe", b"\xfe\xff"),
}


def detect_output_type(head: bytes) -> str | None:
    """Return the type of charrnn output, such as "model", that starts with `head`, or None."""
    for output_type, signature in _OUTPUT_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return output_type
    return None


def detect_container(head: bytes) -> Container | None:
    """Return the container format of a file that starts with `head`, or None."""
    if head.startswith(_PARQUET_SIGNATURE):
        option = format_option("input_format", "parquet")
        return Container("a Parquet table", f"give it the suffix .parquet, or use {option}")
    for signature, container in _CONTAINER_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return container
    return None


def detect_bom_encoding(head: bytes) -> str | None:
    """Return "utf-16" or "utf-32" if `head` starts with such a byte-order mark.

    The result is only for messages: it never selects a decoder.
    """
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if head.startswith(marks):
            return encoding
    return None
