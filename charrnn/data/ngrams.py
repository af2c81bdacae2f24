"""Hashed character n-grams: their keys, their counts by label, and the arrays that weight them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.arrays import Floats, Ints
from charrnn.data.vocabulary import CodePoints, to_code_points

Uints = NDArray[np.uint32]

MAX_ORDER = 6
# The rolling hash's constants are small enough for ONNX's signed integers.
MULTIPLIER = 1_583_458_089
MODULUS = 2**31 - 1
ORDER_MASK = 7  # a key's lowest bits are its n-gram's length minus 1
# An n-gram is kept only if it occurs in this many texts, so that no text can be reconstructed.
MIN_TEXT_COUNT = 2
MAX_ENTRIES = 2_000_000
_BLOCK_CHARACTERS = 1 << 15


class PackedTexts(NamedTuple):
    """Concatenated texts: text n is `points[offsets[n]:offsets[n + 1]]`."""

    points: CodePoints
    offsets: Ints

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> "PackedTexts":
        return cls(to_code_points("".join(texts)), np.cumsum([0, *map(len, texts)]))


class NgramWeights(NamedTuple):
    """A sparse matrix of F n-grams by L labels with E entries, in compressed-row form."""

    keys: Uints  # (F,), ascending
    scales: Floats  # (F,): each n-gram's feature value, before normalization
    offsets: Uints  # (F + 1,): row f has entries offsets[f] to offsets[f + 1]
    labels: Uints  # (E,), ascending within a row
    weights: Floats  # (E,)
    bias: Floats  # (L,)


class SgdSchedule(NamedTuple):
    """One SGD update for each element of `rows`."""

    rows: Ints
    rates: Floats  # of each update, for a feature vector of unit length
    margin: float  # subtracted from the target's logit before the softmax
    bias_rate: float  # as a fraction of `rates`
    teacher: NgramWeights  # with the same entries. Its softmax replaces a negative target


class SparseTargets(NamedTuple):
    """The nonzero elements of N texts' target vectors, in compressed-row form."""

    offsets: Ints  # (N + 1,): text n has elements offsets[n] to offsets[n + 1]
    labels: Ints  # each element's index in its vector
    values: Floats


def extend_hashes(hashes: NDArray[np.uint64], points: CodePoints) -> NDArray[np.uint64]:
    """Return the hashes of n-grams that are one character longer. The empty n-gram's is 0."""
    return ((hashes * MULTIPLIER + points + 1) % MODULUS).astype(np.uint64, copy=False)


def compute_keys(hashes: NDArray[np.uint64], order: int) -> NDArray[np.uint64]:
    """Return the 32-bit keys of n-grams of `order` characters."""
    keys = (hashes * MULTIPLIER % MODULUS) >> 2 << 3 | (order - 1)
    return keys.astype(np.uint64, copy=False)


def extract_keys(texts: PackedTexts) -> tuple[Uints, Ints]:
    """Return each text's distinct keys and their text indices, sorted by key."""
    lengths = np.diff(texts.offsets)
    text_indices = np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)
    hashes = np.zeros(len(texts.points), np.uint64)
    pairs_by_order = []
    for start in range(MAX_ORDER):
        last_points = texts.points[start:]
        hashes = extend_hashes(hashes[: len(last_points)], last_points)
        pairs = compute_keys(hashes, start + 1) << 32 | text_indices[start:]
        pairs_by_order.append(pairs[text_indices[: len(pairs)] == text_indices[start:]])
    pairs = np.sort(np.concatenate(pairs_by_order))
    pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
    return (pairs >> 32).astype(np.uint32), (pairs & 0xFFFFFFFF).astype(np.int64)


def count_ngrams(
    texts: Sequence[str],
    labels: Ints,
    initial_counts: Uints | None = None,
    max_entries: int = MAX_ENTRIES,
) -> Uints:
    """Return sorted rows of a key, a label, and the number of that label's texts with the key.

    `texts` must be distinct, or a repeated text would pass MIN_TEXT_COUNT by itself.
    """
    counts = np.zeros((0, 3), np.uint32) if initial_counts is None else initial_counts
    block_indices = np.cumsum(list(map(len, texts))) // _BLOCK_CHARACTERS
    bounds = [0, *(np.flatnonzero(np.diff(block_indices)) + 1).tolist(), len(texts)]
    pending: list[NDArray[np.uint64]] = []
    blocks = map(slice, bounds, bounds[1:]) if texts else ()
    for block in blocks:
        keys, text_indices = extract_keys(PackedTexts.from_texts(texts[block]))
        pending.append(join_pairs(keys, labels[block][text_indices]))
        if block.stop == len(texts) or sum(map(len, pending)) > MAX_ENTRIES:
            counts = _merge_counts(counts, np.concatenate(pending))
            pending = []
            if block.stop < len(texts):
                counts = _prune_counts(counts, MAX_ENTRIES)
    starts, run_lengths = find_runs(counts[:, 0])
    is_frequent = np.add.reduceat(counts[:, 2], starts) >= MIN_TEXT_COUNT
    return _prune_counts(counts[np.repeat(is_frequent, run_lengths)], max_entries)


def join_pairs(keys: NDArray[np.integer], labels: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return one integer for each (key, label), in the same sort order."""
    return keys.astype(np.uint64) << 32 | labels.astype(np.uint64)


def find_runs(values: NDArray[np.integer]) -> tuple[Ints, Ints]:
    """Return the start index and the length of each run of equal values."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])
    return starts, np.diff(starts, append=len(values))


def _merge_counts(counts: Uints, pairs: NDArray[np.uint64]) -> Uints:
    """Add one occurrence of each (key, label) in `pairs` to `counts`. Sort `pairs` in place."""
    pairs.sort()
    starts, pair_counts = find_runs(pairs)
    pairs = pairs[starts]
    if len(counts):
        pairs = np.append(pairs, join_pairs(counts[:, 0], counts[:, 1]))
        order = np.argsort(pairs, kind="stable")
        pairs = pairs[order]
        starts, _ = find_runs(pairs)
        pair_counts = np.add.reduceat(
            np.append(pair_counts.astype(np.uint32), counts[:, 2])[order], starts
        )
        pairs = pairs[starts]
    return np.stack([column.astype(np.uint32) for column in (pairs >> 32, pairs, pair_counts)], 1)


def _prune_counts(counts: Uints, max_entries: int) -> Uints:
    """Drop the entries of the rarest n-grams, and among equally rare ones the longest."""
    if len(counts) <= max_entries:
        return counts
    starts, run_lengths = find_runs(counts[:, 0])
    totals = np.add.reduceat(counts[:, 2], starts).astype(np.int64)
    order = np.argsort((counts[starts, 0] & ORDER_MASK) - 8 * totals, kind="stable")
    is_kept = np.zeros(len(starts), bool)
    is_kept[order[np.cumsum(run_lengths[order]) <= max_entries]] = True
    return counts[np.repeat(is_kept, run_lengths)]
