"""A tagger's counts of tags by word and by word pair, whose logits are added to its network's.

A character-level network needs many updates to learn a tag that depends on a rare word or on a word
pair, whereas counts need two rows. Each character has three hash keys: of its word, of that word
with the previous one, and of that word with the next one. A word is a run of letters and digits, or
any other single character, and includes the white space that follows it.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.data.ngrams import MIN_TEXT_COUNT, MODULUS, MULTIPLIER, Uints, find_runs, join_pairs
from charrnn.data.spans import concatenate_ranges
from charrnn.data.vocabulary import to_code_points
from charrnn.model.metadata import ModelMetadata

# Tensor names. A model file has the first two only if they lowered the validation loss.
WORD_COUNTS = "words.counts"  # sorted rows of a key, a tag id and a count
WORD_SCALE = "words.scale"  # the factor of their logits, which calibration sets
VALIDATION_WORD_COUNTS = "validation.words.counts"  # in a resume file: without validation rows

CONTEXT_WEIGHTS = (0.6, 1.0, 1.0)  # of the word alone, with the previous one, and with the next one
PSEUDO_COUNT = 0.3


def pop_word_tensors(tensors: dict[str, Any], tag_count: int) -> dict[str, Any]:
    """Remove the word tensors from `tensors` and return them. Raise a ValueError if malformed."""
    count_names = [name for name in (WORD_COUNTS, VALIDATION_WORD_COUNTS) if name in tensors]
    statistics = {name: tensors.pop(name) for name in count_names}
    for name, counts in statistics.items():
        if counts.dtype != np.uint32 or counts.shape[1:] != (3,):
            raise ValueError(
                f"{name} must be uint32 with 3 columns, got {counts.dtype} of shape {counts.shape}"
            )
        if (max_tag_id := counts[:, 1].max(initial=0)) >= tag_count:
            raise ValueError(f"the tag ids in {name} must be below {tag_count}, got {max_tag_id}")
        pairs = join_pairs(counts[:, 0], counts[:, 1])
        if (pairs[1:] <= pairs[:-1]).any():
            raise ValueError(f"{name} must be strictly sorted by key and tag id")
    if WORD_SCALE in tensors:
        scale = statistics[WORD_SCALE] = tensors.pop(WORD_SCALE)
        if scale.shape != (1,) or not 0.01 <= scale[0] <= 100:
            raise ValueError(f"{WORD_SCALE} must be one number from 0.01 to 100")
        if not len(statistics.get(WORD_COUNTS, ())):
            raise ValueError(f"{WORD_SCALE} needs a non-empty {WORD_COUNTS}")
    return statistics


class WordTable:
    """`counts` as a sparse matrix: `keys[n]` has `lengths[n]` tags and weights from `starts[n]`."""

    def __init__(self, counts: Uints, scale: float = 1.0) -> None:
        self.starts, self.lengths = find_runs(counts[:, 0])
        self.keys = counts[self.starts, 0].astype(np.int64)
        self.tag_ids = counts[:, 1].astype(np.int64)
        self.weights = np.float32(scale) * np.log1p(counts[:, 2] / PSEUDO_COUNT, dtype=np.float32)

    @classmethod
    def from_tensors(cls, statistics: dict[str, Any]) -> Self | None:
        """Return a model's table, or None if it has no word counts or is not calibrated yet."""
        if WORD_SCALE not in statistics:
            return None
        return cls(statistics[WORD_COUNTS], statistics[WORD_SCALE][0])


@dataclass(frozen=True)
class WordCounter:
    """Hashes words over the vocabulary of `metadata`, to count tags and to look them up."""

    metadata: ModelMetadata

    @cached_property
    def symbol_classes(self) -> tuple[Bools, Bools]:
        """Masks by symbol id: of letters, marks and digits, and of white space."""
        vocabulary = self.metadata.vocabulary
        symbols = [symbol or "a" for symbol in vocabulary.symbols]  # the unknown symbol is a letter
        is_letter = np.array([unicodedata.category(symbol)[0] in "LMN" for symbol in symbols])
        is_letter[vocabulary.end_id] = False
        return is_letter, np.array(list(map(str.isspace, symbols)))

    def encode_texts(self, texts: Sequence[str]) -> Ints:
        """Return the symbol ids of `texts`, with the end symbol after each."""
        joined = self.metadata.normalization.apply("\0".join(texts) + "\0")
        return self.metadata.vocabulary.encode(to_code_points(joined))

    def compute_keys(self, symbol_ids: Ints) -> Ints:
        """Return the keys (3, N) of N `symbol_ids`, the last of which must be the end symbol."""
        is_letter, is_space = (mask[symbol_ids] for mask in self.symbol_classes)
        is_end = symbol_ids == self.metadata.vocabulary.end_id
        is_start = ~(is_space | is_letter & np.roll(is_letter, 1)) | np.roll(is_end, 1)
        starts = np.flatnonzero(is_start)
        word_indices = np.cumsum(is_start) - 1
        offsets = np.arange(len(symbol_ids)) - starts[word_indices]
        terms = ((offsets + 1) * MULTIPLIER + symbol_ids) % MODULUS
        terms = terms * terms % MODULUS * terms % MODULUS * ~is_space
        word_hashes = np.add.reduceat(terms, starts) % MODULUS
        next_hashes = np.roll(word_hashes, -1) * ~is_end[starts]  # no key depends on another text
        keys = np.empty((len(CONTEXT_WEIGHTS), len(symbol_ids)), np.int64)
        for context, neighbour_hashes in enumerate((0, np.roll(word_hashes, 1), next_hashes)):
            hashes = (word_hashes * MULTIPLIER + neighbour_hashes) % MODULUS * MULTIPLIER % MODULUS
            keys[context] = (hashes[word_indices] + 3 * offsets + context) * MULTIPLIER % MODULUS
        return keys

    def count_tags(self, texts: Sequence[str], tag_ids: Ints, base_counts: Uints | None) -> Uints:
        """Return `base_counts` plus the counts for the keys that at least two of `texts` have.

        `texts` must be distinct. `tag_ids` has an id, or -1, for each character and end symbol.
        """
        has_tag = tag_ids >= 0
        keys = self.compute_keys(self.encode_texts(texts))[:, has_tag]
        text_indices = np.repeat(np.arange(len(texts)), [len(text) + 1 for text in texts])
        parts = [] if base_counts is None else [base_counts.astype(np.int64)]
        for context_keys in keys << 32:
            # With `return_counts`, NumPy sorts, which is faster here than its hash table.
            key_text_pairs, _ = np.unique(context_keys | text_indices[has_tag], return_counts=True)
            distinct_keys, text_counts = np.unique(key_text_pairs >> 32, return_counts=True)
            pairs, counts = np.unique(context_keys | tag_ids[has_tag], return_counts=True)
            is_shared = text_counts[np.searchsorted(distinct_keys, pairs >> 32)] >= MIN_TEXT_COUNT
            parts.append(np.stack([pairs >> 32, pairs & 0xFFFFFFFF, counts], 1)[is_shared])
        entries = np.concatenate(parts)
        pairs, indices = np.unique(join_pairs(entries[:, 0], entries[:, 1]), return_inverse=True)
        totals = np.bincount(indices, entries[:, 2]).astype(np.uint64)
        return np.stack([pairs >> 32, pairs & 0xFFFFFFFF, totals], 1).astype(np.uint32)

    def compute_logits(self, table: WordTable, symbol_ids: Ints) -> Floats:
        """Return the logits (N, tags) that `table` gives N `symbol_ids`."""
        logits = np.zeros((len(symbol_ids), len(self.metadata.labels.names)), np.float32)
        if not len(table.keys):
            return logits
        for keys, weight in zip(self.compute_keys(symbol_ids), CONTEXT_WEIGHTS, strict=True):
            rows = np.searchsorted(table.keys, keys).clip(max=len(table.keys) - 1)
            positions = np.flatnonzero(table.keys[rows] == keys)
            lengths = table.lengths[rows[positions]]
            entries = concatenate_ranges(table.starts[rows[positions]], lengths)
            logits[np.repeat(positions, lengths), table.tag_ids[entries]] += (
                weight * table.weights[entries]
            )
        return logits
