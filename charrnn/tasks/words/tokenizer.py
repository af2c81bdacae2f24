"""Splits a text into the tokens that a word tagger tags."""

import re
import unicodedata

Bounds = tuple[int, int]  # a start offset and an exclusive end offset

_WORD = re.compile(r"\S+")
# Over the classes of `_CharacterClasses`. Marks stay with their base, so that a text has the same
# tokens in any normalization form.
_CLASS_TOKEN = re.compile(r"a[am]*|0[0m]*|[.m]m*")
# Scripts without spaces between words: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED_CHARACTER = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\U00020000-\U0003ffff]"
)


class _CharacterClasses(dict[int, str]):
    """A `str.translate` table to "a" (letter), "0" (digit), "m" (mark), " " or "." (other)."""

    def __missing__(self, point: int) -> str:
        character = chr(point)
        if character.isspace():
            self[point] = " "
        elif unicodedata.category(character).startswith("M"):
            self[point] = "m"
        elif character.isalpha() and not _UNSPACED_CHARACTER.match(character):
            self[point] = "a"
        else:
            self[point] = "0" if character.isdecimal() else "."
        return self[point]


_CHARACTER_CLASSES = _CharacterClasses()


def locate_tokens(text: str, tag_unit: str | None) -> list[Bounds]:
    """Return the bounds of the tokens of `text`.

    If `tag_unit` is "span", a token is a run of letters, a run of digits, or one other character.
    Otherwise tokens are separated by white space.
    """
    if tag_unit == "span":
        return [match.span() for match in _CLASS_TOKEN.finditer(text.translate(_CHARACTER_CLASSES))]
    return [match.span() for match in _WORD.finditer(text)]


def split_tokens(text: str, tag_unit: str | None) -> list[str]:
    """Return the tokens that `locate_tokens` finds."""
    if tag_unit == "span":
        return [text[start:end] for start, end in locate_tokens(text, tag_unit)]
    return text.split()
