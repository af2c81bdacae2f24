"""The context table: how often each symbol followed each frequent n-gram of a training text.

A language model adds a weight to the logit of every symbol that followed one of its last 2 to K
symbols (the direct connections of Mikolov's RNNME). The weights are tied: an entry's weight is
read from two small learned matrices, at indices that depend on its counts. So training updates a
few thousand parameters, while the table itself stays fixed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from charrnn.arrays import Bools, Ints
from charrnn.data.ngrams import Uints, find_runs, join_pairs

MIN_ORDER = 2  # the network itself learns what follows a single symbol
# A rarer context is not stored, so a string that occurs once cannot be followed through the table.
MIN_CONTEXT_COUNT = 4
MAX_ENTRIES = 2_000_000
HASH_MULTIPLIER = 1_013_904_229  # below 2**30, so that a product fits in ONNX's signed integers
HASH_MASK = 2**32 - 1

# An entry holds a symbol id in its high bits, and a count in its low ones.
COUNT_BITS = 15
MAX_SYMBOLS = 2 ** (32 - COUNT_BITS)

# A count is quantized to a level, at three levels per doubling. Larger counts share the last one.
MAX_LEVEL_COUNT = 2**COUNT_BITS - 1  # also the mask of an entry's count
LEVELS = np.rint(3 * np.log2(np.arange(MAX_LEVEL_COUNT + 1).clip(1))).astype(np.uint8)
WEIGHT_COLUMNS = int(LEVELS[-1]) + 1
ROWS_PER_MATRIX = WEIGHT_COLUMNS // 2

KEY, OFFSET, TOTAL = range(3)  # the columns of `ContextTable.rows`
_TENSOR_NAMES = "contexts.rows", "contexts.entries", "contexts.bucket.offsets"


def extend_hash(context_hash: Any, token: Any) -> Any:
    """Return the 32-bit hash of a context extended by one earlier `token`, a symbol id plus 1.

    The empty context's hash is 0. The arguments are int64 arrays, or scalars inside a kernel.
    """
    return ((context_hash + token) * HASH_MULTIPLIER) & HASH_MASK


def get_weight_rows(order: Any, total_level: Any, distinct_level: Any) -> tuple[Any, Any]:
    """Return the two rows of the weight matrix that a context of `order` symbols reads.

    `total_level` is the level of its count, and `distinct_level` that of its number of successors.
    A successor's weight is the first row at the level of its relative frequency (`total_level`
    minus its count's level), plus the second row at its count's level.
    """
    first_row = (order - MIN_ORDER) * 2 * ROWS_PER_MATRIX
    return first_row + total_level // 2, first_row + ROWS_PER_MATRIX + distinct_level // 2


def get_weight_shape(max_order: int) -> tuple[int, int]:
    """Return the shape of the weight matrix for contexts of up to `max_order` symbols."""
    return (max_order - MIN_ORDER + 1) * 2 * ROWS_PER_MATRIX, WEIGHT_COLUMNS


class ContextTable(NamedTuple):
    """The successor counts of F contexts, with E entries, in compressed-row form.

    Values that a lookup reads together are adjacent, because cache misses dominate its time.
    """

    # (F + 1, 3): each context's hash, in ascending order, its first entry and its total count. The
    # last row only ends the entries.
    rows: Uints
    entries: Uints  # (E,): in ascending order within a context
    bucket_offsets: Uints  # (S + 1,): key k can only be among the rows of bucket `k * S >> 32`
    levels: NDArray[np.uint8] = LEVELS

    @classmethod
    def from_entries(cls, pairs: NDArray[np.uint64], counts: Ints) -> Self:
        """Build a table from ascending `join_pairs(key, symbol)` values and their `counts`."""
        starts, _ = find_runs(pairs >> 32)
        keys = (pairs[starts] >> 32).astype(np.int64)
        counts = counts.clip(max=MAX_LEVEL_COUNT)
        rows = np.zeros((len(keys) + 1, 3), np.uint32)
        rows[:-1, KEY] = keys
        rows[:, OFFSET] = np.append(starts, len(pairs))
        rows[:-1, TOTAL] = np.add.reduceat(counts, starts)
        entries = pairs.astype(np.uint32) << COUNT_BITS | counts.astype(np.uint32)
        bucket_count = len(keys) + 1
        bucket_sizes = np.bincount(keys * bucket_count >> 32, minlength=bucket_count)
        return cls(rows, entries, np.append(0, bucket_sizes.cumsum()).astype(np.uint32))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any]) -> Self:
        """Return the table that `to_tensors` wrote. It is not validated."""
        return cls(*(tensors[name] for name in _TENSOR_NAMES))

    def to_tensors(self) -> dict[str, Any]:
        """Return the arrays by their names in a model file."""
        return dict(zip(_TENSOR_NAMES, self, strict=False))

    @property
    def keys(self) -> Uints:
        return self.rows[:-1, KEY]

    @property
    def offsets(self) -> Uints:
        """(F + 1,): context f has the entries `offsets[f]` to `offsets[f + 1]`."""
        return self.rows[:, OFFSET]

    @property
    def symbols(self) -> Uints:
        return np.right_shift(self.entries, COUNT_BITS, dtype=np.uint32)

    @property
    def counts(self) -> Uints:
        return np.bitwise_and(self.entries, MAX_LEVEL_COUNT, dtype=np.uint32)


def extract_table_tensors(tensors: dict[str, Any], vocabulary_size: int) -> dict[str, Any]:
    """Remove a table's arrays from `tensors` and return them. Raise ValueError if malformed.

    Kernels check no bounds, so this checks every value that they use as an index.
    """
    rows, entries, bucket_offsets = (tensors.pop(name, np.zeros(())) for name in _TENSOR_NAMES)
    if (rows.shape[1:], entries.ndim, bucket_offsets.ndim) != ((3,), 1, 1):
        raise ValueError(f"the tensors {_TENSOR_NAMES} must have shapes (F + 1, 3), (E,) and (S,)")
    table = ContextTable(rows, entries, bucket_offsets)
    if not len(rows) or len(bucket_offsets) < 2 or (table.keys[1:] <= table.keys[:-1]).any():
        raise ValueError("the context table needs a row, a bucket and ascending keys")
    for offsets, stop in (table.offsets, len(entries)), (bucket_offsets, len(table.keys)):
        if offsets[0] or offsets[-1] != stop or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"the context table's offsets must ascend from 0 to {stop}")
    if entries.max(initial=0) >> COUNT_BITS >= vocabulary_size:
        raise ValueError(f"the context table's symbol ids must be below {vocabulary_size}")
    counts = table.counts
    totals = np.diff(np.append(np.uint32(0), counts).cumsum(dtype=np.int64)[table.offsets])
    if not counts.all() or (totals != rows[:-1, TOTAL]).any():
        raise ValueError("the context table's counts must be positive, and sum to their totals")
    return table.to_tensors()


def count_contexts(inputs: Ints, targets: Ints, resets: Bools, max_order: int) -> ContextTable:
    """Count the successors in a teacher-forced text. All three arrays are (n,).

    No context extends back past a reset.
    """
    positions = np.arange(len(inputs))
    history_lengths = positions - np.maximum.accumulate(positions * resets) + 1
    hashes = np.zeros(len(inputs), np.int64)
    parts = []
    for order in range(1, max_order + 1):
        hashes[order - 1 :] = extend_hash(
            hashes[order - 1 :], inputs[: max(len(inputs) - order + 1, 0)] + 1
        )
        if order >= MIN_ORDER:
            pairs = join_pairs(hashes, targets)[history_lengths >= order]
            pairs.sort()
            starts, counts = find_runs(pairs)
            parts.append(_keep_frequent_contexts(pairs[starts], counts, MIN_CONTEXT_COUNT))
    pairs, counts = map(np.concatenate, zip(*parts, strict=True))
    sort_order = np.argsort(pairs, kind="stable")  # merges the sorted parts
    starts, _ = find_runs(pairs := pairs[sort_order])
    pairs = pairs[starts]
    counts = np.add.reduceat(counts[sort_order], starts)  # of contexts whose hashes collide
    min_count = MIN_CONTEXT_COUNT
    while len(pairs) > MAX_ENTRIES:
        min_count += min_count // 4
        pairs, counts = _keep_frequent_contexts(pairs, counts, min_count)
    return ContextTable.from_entries(pairs, counts)


def _keep_frequent_contexts(
    pairs: NDArray[np.uint64], counts: Ints, min_count: int
) -> tuple[NDArray[np.uint64], Ints]:
    """Return the entries of the contexts whose `counts` sum to at least `min_count`."""
    starts, lengths = find_runs(pairs >> 32)
    is_kept = np.repeat(np.add.reduceat(counts, starts) >= min_count, lengths)
    return pairs[is_kept], counts[is_kept]


WeightIndices = tuple[Ints, Ints]  # rows and columns of the weight matrix


def get_weight_indices(
    table: ContextTable, order: int, groups: Ints, counts: Ints
) -> tuple[Ints, list[WeightIndices]]:
    """Return the indices of the entries that have a weight, and those of its two terms.

    Entries with equal `groups` are the successors of one context of `order` symbols.
    """
    totals = np.bincount(groups, counts).astype(np.int64)[groups]
    distinct_counts = np.bincount(groups, counts > 0).astype(np.int64)[groups]
    kept = np.flatnonzero((counts > 0) & (totals >= MIN_CONTEXT_COUNT))
    level, total_level, distinct_level = (
        table.levels[np.minimum(values[kept], MAX_LEVEL_COUNT)].astype(np.int64)
        for values in (counts, totals, distinct_counts)
    )
    first_rows, second_rows = get_weight_rows(order, total_level, distinct_level)
    return kept, [(first_rows, total_level - level), (second_rows, level)]
