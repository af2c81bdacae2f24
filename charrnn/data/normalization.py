"""Case folding and Unicode decomposition of a supervised model's input."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property


class _TranslationTable(dict[int, str]):
    """A table for `str.translate` that computes each entry on first use."""

    def __init__(self, folds_case: bool, decomposes: bool) -> None:
        self._folds_case = folds_case
        self._decomposes = decomposes

    def __missing__(self, point: int) -> str:
        text = chr(point)
        if self._folds_case:
            # Not `casefold`, which changes lengths and merges distinct spellings such as ß and ss.
            text = text.lower()[0].replace("ς", "σ")
        self[point] = unicodedata.normalize("NFD", text) if self._decomposes else text
        return self[point]


@dataclass(frozen=True)
class Normalization:
    """A per-character mapping of the input. Only decomposition changes a text's length."""

    folds_case: bool = False
    decomposes: bool = False

    def apply(self, text: str) -> str:
        if text.isascii():
            return text.lower() if self.folds_case else text
        return text.translate(self._table) if self.folds_case or self.decomposes else text

    @cached_property
    def _table(self) -> _TranslationTable:
        return _TranslationTable(self.folds_case, self.decomposes)


fold_case = Normalization(folds_case=True).apply
decompose = Normalization(decomposes=True).apply
