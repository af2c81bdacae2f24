"""Converts Python arguments (paths, texts, sequences and data frames) to sources and texts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

from charrnn.data.sources import STDIN, InMemoryText, Source
from charrnn.data.tables import frames
from charrnn.data.tables.cells import format_column
from charrnn.data.tables.inputs import InputLayout
from charrnn.errors import InputError

PathLike = str | os.PathLike[str]
CHUNK_SIZE = 8192  # texts


def collect_sources(
    paths: Sequence[PathLike],
    text: str | bytes | Iterable[str | bytes] | None,
    hint: str = "pass a text in memory as text=",
) -> list[Source]:
    """Return `paths` and the in-memory `text` as sources. An error's message ends with `hint`."""
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"each positional argument must be one path; {hint}")
        if isinstance(path, str) and path != STDIN and not os.path.exists(path):
            raise InputError(f"{path!r:.200}: no such file or directory; {hint}")
    texts = [] if text is None else InMemoryText.from_texts(text)
    return [*(os.fspath(path) for path in paths), *texts]


def read_text_blocks(
    texts: Iterable[Any], layout: InputLayout, normalizes: bool = True
) -> Iterator[list[str]]:
    """Yield the texts of a Python sequence or table, as a file's would be read.

    If `normalizes` is False, the caller must validate and normalize a sequence's strings.
    """
    source, items = frames.split_table(texts, layout.columns)
    if source:
        if frames.count_columns(texts) == len(layout.columns) == 1 and not layout.requested_columns:
            layout = layout._replace(requested_columns=("1",))  # whatever its name
        yield from (block.texts for block in layout.read_texts(layout.open_table(source)))
        return
    for block in batched(items, CHUNK_SIZE):
        strings = [
            item if type(item) is str else frames.convert_text(item, len(layout.columns))
            for item in block
        ]
        if normalizes:
            InMemoryText.from_text("".join(strings))  # raises for a lone surrogate
            strings = format_column(strings)
        yield strings
