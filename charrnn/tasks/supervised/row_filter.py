"""A Bloom filter of the texts that a model was trained on, so fine-tuning validates on others.

It has one hash function and 4 to 8 bits a row, so 12% to 22% of unseen texts are false positives.
That only shrinks a validation set, and is too little information to recover a text by guessing.
"""

from collections.abc import Sequence

import numpy as np

from charrnn import rng
from charrnn.arrays import Bools, Keys
from charrnn.data.examples import hash_texts
from charrnn.data.ngrams import Uints

MIN_BITS_PER_ROW = 4


def build_filter(texts: Sequence[str], base_filter: Uints | None) -> Uints:
    """Return a power-of-two number of words that match `texts` and all that `base_filter` does."""
    words = np.zeros(1 << (len(texts) * MIN_BITS_PER_ROW // 32).bit_length(), np.uint32)
    if base_filter is not None:
        words = np.tile(base_filter, max(1, len(words) // len(base_filter)))
    word_indices, masks = _locate_bits(texts, len(words))
    np.bitwise_or.at(words, word_indices, masks)
    return words


def match_filter(words: Uints, texts: Sequence[str]) -> Bools:
    """Return which of `texts` the filter `words` may contain."""
    word_indices, masks = _locate_bits(texts, len(words))
    return (words[word_indices] & masks) > 0


def _locate_bits(texts: Sequence[str], word_count: int) -> tuple[Keys, Uints]:
    """Return the word index and the bit mask of each of `texts`."""
    hashes = rng.draw_bits(np.uint64(rng.derive_key(0, "row filter")), hash_texts(texts))
    return (hashes >> 5) % word_count, (1 << (hashes & 31)).astype(np.uint32)
