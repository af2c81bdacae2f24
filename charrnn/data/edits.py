"""A tagger's targets: one edit for each character, which together turn a text into its target.

An edit is a string: the text to insert before the character, a NUL, and a change. The change is

- empty, to keep the character;
- an optional "^" (upper case) or "v" (lower case), then any combining accents to add; or
- "=" and the text that replaces the character.

Case and accent changes do not name their letter, so one class serves many letters. A text has one
more edit than it has characters: the last can only insert, at the end.
"""

import unicodedata
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

KEEP = "\0"  # the identity edit, and the delimiter between an insertion and a change
MAX_DIFF_LENGTH = 5000  # characters, for pairs that need the quadratic-time diff


@lru_cache(1 << 16)
def _get_base_letter(character: str) -> str:
    """Return `character` in lower case and without accents."""
    return unicodedata.normalize("NFD", character)[0].lower()


@lru_cache(1 << 16)
def _compute_change(character: str, replacement: str) -> str:
    """Return the change from `character` to `replacement`, as case and accents if possible."""
    if character == replacement:
        return ""
    accents = unicodedata.normalize("NFD", replacement)[1:]
    if len(replacement) == 1 and all(map(unicodedata.combining, accents)):
        for change in (accents, "^" + accents, "v" + accents):
            if _apply_change(character, change) == replacement:
                return change
    return "=" + replacement


@lru_cache(1 << 16)
def _apply_change(character: str, change: str) -> str:
    if change.startswith("="):
        return change[1:]
    if change[:1] in ("^", "v"):
        character = character.upper() if change[0] == "^" else character.lower()
        change = change[1:]
    return unicodedata.normalize("NFC", character + change) if change else character


def apply_edits(text: str, edits: Iterable[str]) -> str:
    """Return `text` after its `len(text) + 1` `edits`."""
    pieces = []
    for character, edit in zip([*text, ""], edits, strict=True):
        if edit == KEEP:
            pieces.append(character)
        else:
            insertion, _, change = edit.partition(KEEP)
            pieces.append(insertion + _apply_change(character, change))
    return "".join(pieces)


def capitalize_replacements(text: str, edits: list[str]) -> list[str]:
    """Capitalize the replacement of each capital in `text`, for a model that folds case."""
    if text.islower():
        return edits
    result = list(edits)
    for index, character in enumerate(text):
        insertion, delimiter, replacement = edits[index].partition(KEEP + "=")
        if character.isupper() and replacement.islower():
            result[index] = insertion + delimiter + replacement.capitalize()
    return result


def fold_replacements(text: str, edits: list[str]) -> list[str]:
    """Invert `capitalize_replacements`, so that both cases of a letter have the same edit."""
    if text.islower():
        return edits
    result = list(edits)
    for index, character in enumerate(text):
        if character.isupper():
            insertion, delimiter, replacement = edits[index].partition(KEEP + "=")
            if replacement == replacement.lower().capitalize():
                result[index] = insertion + delimiter + replacement.lower()
    return result


def drop_doubled_insertions(text: str, edits: list[str], never_doubled: str) -> list[str]:
    """Remove insertions of a character of `never_doubled` next to the same character in `text`.

    Any whitespace in `text` counts as a space.
    """
    result = list(edits)
    if not never_doubled:
        return result
    for index, character in enumerate(text):
        existing = " " if character.isspace() else character
        if existing in never_doubled:
            insertion, _, change = result[index].partition(KEEP)
            if not change:
                result[index] = insertion.removesuffix(existing) + KEEP
                result[index + 1] = result[index + 1].removeprefix(existing)
    return result


def compute_edits(text: str, target: str) -> list[str] | None:
    """Return the `len(text) + 1` edits from `text` to `target`, or None if they do not align."""
    target_letters = list(map(_get_base_letter, target))
    edits = []
    start = 0
    try:  # fast path: the letters of `text` are a subsequence of those of `target`
        for character in text:
            index = target_letters.index(_get_base_letter(character), start)
            edits.append(f"{target[start:index]}{KEEP}{_compute_change(character, target[index])}")
            start = index + 1
    except ValueError:
        return _compute_diff_edits(text, target, target_letters)
    return [*edits, target[start:] + KEEP]


def _compute_diff_edits(text: str, target: str, target_letters: list[str]) -> list[str] | None:
    """Align a pair that needs replacements or deletions.

    A pair of equal length is aligned by position. For others, return None if either is longer
    than MAX_DIFF_LENGTH, or if under a third of the shorter one matches.
    """
    if len(text) == len(target):
        return [*(KEEP + _compute_change(*pair) for pair in zip(text, target, strict=True)), KEEP]
    if max(len(text), len(target)) > MAX_DIFF_LENGTH:
        return None
    text_letters = list(map(_get_base_letter, text))
    matcher = SequenceMatcher(None, text_letters, target_letters, autojunk=False)
    match_count = sum(block.size for block in matcher.get_matching_blocks())
    if match_count < min(len(text), len(target)) / 3:
        return None
    edits = []
    insertion = ""
    for _, text_start, text_stop, target_start, target_stop in matcher.get_opcodes():
        text_segment = text[text_start:text_stop]
        target_segment = target[target_start:target_stop]
        for index, character in enumerate(text_segment):
            # The last character is replaced by the remainder of the target segment.
            stop = index + 1 if index + 1 < len(text_segment) else None
            edits.append(insertion + KEEP + _compute_change(character, target_segment[index:stop]))
            insertion = ""
        if not text_segment:
            insertion += target_segment
    return [*edits, insertion + KEEP]
