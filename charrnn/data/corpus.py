"""The training text in memory, stored as one small integer code for each character."""

import hashlib
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn import resources
from charrnn.arrays import Ints
from charrnn.data.spans import Spans
from charrnn.data.vocabulary import CodePoints, to_code_points
from charrnn.errors import InputError

_BLOCK_SIZE = 1 << 20


class CorpusFile(NamedTuple):
    """One input file's extent in the corpus."""

    stop: int  # the corpus index after its last character
    checksum: int  # CRC-32 of its text as read


class Corpus:
    """The concatenated text of all inputs, in the narrowest integer type that holds its codes.

    Codes are assigned as characters first appear, so one pass over a pipe is enough. They are not
    a model's vocabulary ids. `alphabet` maps each code to its code point.
    """

    def __init__(self) -> None:
        self.alphabet: CodePoints = np.zeros(0, np.uint32)
        self.counts: Ints = np.zeros(0, np.int64)  # occurrences of each code
        self.files: list[CorpusFile] = []  # includes empty files
        self._code_by_point: NDArray[Any] = np.zeros(sys.maxunicode + 1, np.uint8)
        self._buffer = bytearray()  # grows in place, without a second copy
        self._digest = hashlib.sha256()
        self._max_bytes = resources.get_memory_limit() // 2

    def __len__(self) -> int:
        return len(self._buffer) // self._code_by_point.itemsize

    @property
    def codes(self) -> NDArray[Any]:
        return np.frombuffer(self._buffer, self._code_by_point.dtype)

    @property
    def digest(self) -> str:
        """The SHA-256 of the text, the file boundaries and any targets."""
        return self._digest.hexdigest()

    def add_files(self, files: Iterable[Iterable[str]]) -> Spans:
        """Append `files`, each an iterable of chunks, and return the non-empty files' spans."""
        bounds = [len(self)]
        for chunks in files:
            checksum = 0
            for chunk in filter(None, chunks):
                encoded = chunk.encode()
                self._digest.update(encoded)
                checksum = zlib.crc32(encoded, checksum)
                self._append_text(chunk)
            self.files.append(CorpusFile(len(self), checksum))
            if len(self) > bounds[-1]:
                bounds.append(len(self))
                self._digest.update(b"\xff")  # a delimiter: this byte is invalid in UTF-8
        self._digest.update(b"\xfe")
        return Spans.from_bounds(bounds[:-1], bounds[1:])

    def hash_targets(self, targets: str) -> None:
        """Include `targets`, read from the last file, in the digest and that file's checksum."""
        encoded = targets.encode()
        self._digest.update(encoded)
        self.files[-1] = CorpusFile(len(self), zlib.crc32(encoded, self.files[-1].checksum))

    def get_text(self, start: int, stop: int) -> str:
        return self.alphabet[self.codes[start:stop]].tobytes().decode("utf-32-le")

    def get_code_points(self, indices: Ints) -> CodePoints:
        return self.alphabet[self.codes[indices]]

    def find_text(self, text: str) -> int:
        """Return the index of the first occurrence of `text`, or -1."""
        points = to_code_points(text)
        if not np.isin(points, self.alphabet).all():
            return -1
        code_width = self._code_by_point.itemsize
        pattern = self._code_by_point[points].tobytes()
        offset = self._buffer.find(pattern)
        while offset > 0 and offset % code_width:  # the match is not aligned to a multi-byte code
            offset = self._buffer.find(pattern, offset + 1)
        return offset // code_width

    def find_character(self, character: str, start: int, stop: int) -> Iterator[Ints]:
        """Yield the indices of `character` in [`start`, `stop`), one array for each block."""
        if ord(character) not in self.alphabet:
            return
        for block_start in range(start, stop, _BLOCK_SIZE):
            block = self.codes[block_start : min(block_start + _BLOCK_SIZE, stop)]
            yield block_start + np.flatnonzero(block == self._code_by_point[ord(character)])

    def _append_text(self, text: str) -> None:
        points = to_code_points(text).astype(np.intp)
        point_counts = np.bincount(points)
        distinct_points = np.flatnonzero(point_counts)
        new_points = np.setdiff1d(distinct_points, self.alphabet, assume_unique=True)
        if len(new_points):
            self._extend_alphabet(new_points)
        self.counts[self._code_by_point[distinct_points]] += point_counts[distinct_points]
        self._buffer += self._code_by_point.take(points, mode="clip").data
        if len(self._buffer) > self._max_bytes:
            raise InputError(
                f"the text exceeds the limit of {self._max_bytes / 1e9:.1f} GB, which is half of "
                "this machine's memory; train on a subset of it"
            )

    def _extend_alphabet(self, points: Ints) -> None:
        first_code = len(self.alphabet)
        code_dtype = np.min_scalar_type(first_code + len(points) - 1)
        if code_dtype != self._code_by_point.dtype:
            self._widen_codes(code_dtype)
        self._code_by_point[points] = first_code + np.arange(len(points))
        self.alphabet = np.append(self.alphabet, points.astype(np.uint32))
        self.counts = np.append(self.counts, np.zeros_like(points))

    def _widen_codes(self, dtype: np.dtype[Any]) -> None:
        """Convert the codes to `dtype` in place, last block first, to avoid a second copy."""
        code_count = len(self)
        while missing_bytes := code_count * dtype.itemsize - len(self._buffer):
            self._buffer += bytes(min(missing_bytes, _BLOCK_SIZE))
        old_codes = np.frombuffer(self._buffer, self._code_by_point.dtype, code_count)
        new_codes = np.frombuffer(self._buffer, dtype)
        for start in reversed(range(0, code_count, _BLOCK_SIZE)):
            new_codes[start : start + _BLOCK_SIZE] = old_codes[start : start + _BLOCK_SIZE].copy()
        self._code_by_point = self._code_by_point.astype(dtype)
