"""The mappings from text to a model's input ids: of characters, and of character bigrams.

A bigram is a character together with the previous one. A model may add an embedding for each
frequent bigram to that of the character, so that its recurrent layers need not detect the pair.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from charrnn.arrays import Floats, Ints
from charrnn.config.schema import TextFormat
from charrnn.data.records import get_end_mark

CodePoints = NDArray[np.uint32]

MAX_BIGRAMS = 1 << 15
_CODE_POINT_BITS = 21
_BYTE_SYMBOLS = tuple(map(chr, range(256)))


def to_code_points(text: str) -> CodePoints:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def count_utf8_bytes(points: CodePoints) -> NDArray[np.uint8]:
    """Return the length in UTF-8 bytes of each of the code `points`."""
    return np.uint8(1) + (points > 0x7F) + (points > 0x7FF) + (points > 0xFFFF)


@dataclass(frozen=True)
class Vocabulary:
    """A model's symbols: characters, and the special unknown and end-of-record symbols."""

    symbols: tuple[str | None, ...]  # indexed by id; None for a special symbol
    unknown_id: int | None  # None for a byte model
    end_id: int | None  # None unless the model was trained on records
    start_id: int  # the input, with a zero state, that predicts the first character

    def __post_init__(self) -> None:
        special_ids = sorted(index for index in (self.unknown_id, self.end_id) if index is not None)
        if special_ids != [index for index, symbol in enumerate(self.symbols) if symbol is None]:
            raise ValueError(
                f"vocabulary.unknown_id ({self.unknown_id}) and end_id ({self.end_id}) must be "
                "the indices of the null symbols"
            )
        characters = [symbol for symbol in self.symbols if symbol is not None]
        if not characters:
            raise ValueError("vocabulary.symbols has no characters")
        for symbol in characters:
            if len(symbol) != 1 or "\ud800" <= symbol <= "\udfff":
                raise ValueError(
                    f"vocabulary.symbols must be single characters, got {symbol!r:.40}"
                )
        if len(set(characters)) < len(characters):
            raise ValueError("vocabulary.symbols has a duplicate")
        if not 0 <= self.start_id < len(self):
            raise ValueError(
                f"vocabulary.start_id must be a symbol id below {len(self)}, got {self.start_id}"
            )

    def __len__(self) -> int:
        return len(self.symbols)

    @classmethod
    def from_characters(
        cls, characters: Iterable[str], text_format: TextFormat, base: Self | None = None
    ) -> Self:
        """Return a vocabulary that has `characters`. The symbols of `base` keep their ids."""
        unknown_id = None if text_format.bytes else 0
        symbols: list[str | None]
        if base:
            symbols = list(base.symbols)
        else:
            symbols = list(_BYTE_SYMBOLS) if text_format.bytes else [None]
        end_id = base.end_id if base else None
        if text_format.has_records and end_id is None:
            end_id = len(symbols)
            symbols.append(None)
        symbols += sorted(set(characters) - set(symbols))
        # A text starts as if it followed another: after the end symbol, or else after a newline.
        newline_id = symbols.index("\n") if "\n" in symbols else 0
        start_id = end_id if text_format.has_records and end_id is not None else newline_id
        return cls(tuple(symbols), unknown_id, end_id, start_id)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as model info and ONNX metadata name them."""
        return {
            "vocabulary": list(self.symbols),
            "unknown_id": self.unknown_id,
            "end_id": self.end_id,
            "start_id": self.start_id,
        }

    def matches_format(self, text_format: TextFormat) -> bool:
        """Return whether the special symbols, and any byte symbols, are as `text_format` needs."""
        if text_format.has_records and self.start_id != self.end_id:
            return False
        if text_format.bytes:
            has_all_bytes = self.symbols in (_BYTE_SYMBOLS, (*_BYTE_SYMBOLS, None))
            return self.unknown_id is None and has_all_bytes
        return self.unknown_id == 0 and "\0" not in self.symbols

    def encode(self, points: CodePoints) -> Ints:
        """Return the ids of the code `points`. The end mark maps to `end_id`."""
        return self._id_by_point.take(points, mode="clip")

    def decode(self, ids: Ints) -> str:
        """Return the text of `ids`, with U+FFFD for `unknown_id` and the end mark for `end_id`."""
        return self._point_by_id[ids].tobytes().decode("utf-32-le")

    def decode_batch(self, ids: Ints, lengths: Ints) -> list[str]:
        """Decode the concatenated `ids` of several texts, and split them by `lengths`."""
        text = self.decode(ids)
        stops = np.cumsum(lengths).tolist()
        return [text[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]

    def compute_unknown_penalty(self, points: CodePoints, ids: Ints) -> Floats:
        """Return the extra loss in nats for each of `points`, whose encoding is `ids`.

        An unknown character costs 8 bits for each of its UTF-8 bytes. A known one costs 0.
        """
        return (ids == self.unknown_id) * count_utf8_bytes(points) * np.float32(8 * math.log(2))

    @cached_property
    def _point_by_id(self) -> CodePoints:
        characters = [symbol or "\ufffd" for symbol in self.symbols]
        if self.end_id is not None:
            characters[self.end_id] = get_end_mark(TextFormat(bytes=self.unknown_id is None))
        return to_code_points("".join(characters))

    @cached_property
    def _id_by_point(self) -> Ints:
        known_ids = [index for index in range(len(self)) if index != self.unknown_id]
        known_points = self._point_by_id[known_ids]
        # `encode` clips every code point above the highest known one to the extra last entry.
        table = np.full(int(known_points.max()) + 2, self.unknown_id or 0)
        table[known_points] = known_ids
        return table


class BigramVocabulary:
    """Maps bigrams to ids: `keys[i]` has id `i + 1`, and every other bigram has id 0."""

    def __init__(self, keys: Sequence[int]) -> None:
        # Id 0 has a sentinel key above all others, which keeps `searchsorted` within bounds.
        key_by_id = np.array([2**63 - 1, *(key % 2**62 for key in keys)])
        self._sorted_ids = np.argsort(key_by_id)
        self._sorted_keys = key_by_id[self._sorted_ids]

    def encode(self, points: CodePoints) -> Ints:
        """Return the id of the bigram that ends at each of the code `points`."""
        keys = _compute_bigram_keys(points)
        indices = np.searchsorted(self._sorted_keys, keys)
        return self._sorted_ids[indices] * (self._sorted_keys[indices] == keys)


def select_frequent_bigrams(points: CodePoints, known_keys: Sequence[int] = ()) -> tuple[int, ...]:
    """Return `known_keys`, then the keys of the other bigrams that occur twice or more in `points`.

    New keys are in order of descending frequency, and fill the result up to MAX_BIGRAMS.
    """
    keys, counts = np.unique(_compute_bigram_keys(points), return_counts=True)
    is_new = (counts > 1) & ~np.isin(keys, known_keys)
    new_keys = keys[is_new][np.argsort(-counts[is_new], kind="stable")]
    return (*known_keys, *new_keys[: max(0, MAX_BIGRAMS - len(known_keys))].tolist())


def _compute_bigram_keys(points: CodePoints) -> Ints:
    """Pack each of `points` with its predecessor. That of the first is 0, the end mark."""
    return np.append(0, points[:-1]).astype(np.int64) << _CODE_POINT_BITS | points
