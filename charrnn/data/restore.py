"""Training examples for text restoration, made by stripping features from clean text."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

MIN_WRAPPED_LINE_LENGTH = 50  # a shorter line is taken to end in a deliberate line break
# At least 60 characters up to the end of a sentence, or else the remainder of the paragraph.
_PASSAGE_PATTERN = re.compile(r".{60,}?(?:[.!?…]['\"”’»)]*(?=\s+\w)|[。！？])|.+")


class FeatureStripper(dict[int, str]):
    """A lazy `str.translate` table that maps each character to at most one character.

    It removes `features`: any of "accents", "case", "punctuation" and "spaces".
    """

    def __init__(self, features: frozenset[str]) -> None:
        self._features = features

    def __missing__(self, point: int) -> str:
        character = chr(point)
        base, *marks = list(unicodedata.normalize("NFD", character))
        if "accents" in self._features and all(map(unicodedata.combining, marks)):
            character = "" if "\u0300" <= base <= "\u036f" else base
        if "case" in self._features:
            character = character.lower()[:1]
        if "punctuation" in self._features and unicodedata.category(base).startswith("P"):
            character = ""
        if "spaces" in self._features and base.isspace():
            character = ""
        self[point] = character
        return character

    def strip_features(self, text: str) -> str:
        """Return `text` without the features, and with runs of whitespace collapsed."""
        return " ".join(text.translate(self).split())


def split_passages(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Join wrapped `lines` into paragraphs, and split those into passages of a few sentences.

    Yield each passage after the 1-based number of its paragraph's first line.
    """
    paragraph: list[str] = []
    for line_number, line in enumerate((" ".join(line.split()) for line in [*lines, ""]), 1):
        if not _continues_paragraph(line, paragraph):
            for passage in _PASSAGE_PATTERN.findall(" ".join(paragraph)):
                yield line_number - len(paragraph), passage.strip()
            paragraph = []
        if line:
            paragraph.append(line)


def _continues_paragraph(line: str, paragraph: list[str]) -> bool:
    """Return whether the break between `paragraph` and `line` looks like word wrapping."""
    if not line or not paragraph or len(paragraph[-1]) < MIN_WRAPPED_LINE_LENGTH:
        return False
    return line[0].islower() or (paragraph[-1][-1].isalpha() and len(paragraph) > 1)
