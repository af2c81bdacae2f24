"""The network's inputs for a word: its characters' ids, and the ids of its hashed features.

The features are the lower-cased word, its first 3 characters, and its last 2, 3 and 4. A model
stores only their hashes, and only for features that occur in two different rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Ints
from charrnn.data.ngrams import MODULUS, MULTIPLIER
from charrnn.data.normalization import fold_case
from charrnn.data.vocabulary import CodePoints, to_code_points
from charrnn.model.metadata import ModelMetadata

# A longer word is shortened to its first KEPT_PREFIX_LENGTH characters and its last ones.
MAX_WORD_LENGTH = 24
KEPT_PREFIX_LENGTH = 4
PREFIX_LENGTHS = MAX_WORD_LENGTH, 3
SUFFIX_LENGTHS = 2, 3, 4
FEATURE_COUNT = len(PREFIX_LENGTHS) + len(SUFFIX_LENGTHS)


class EncodedWords(NamedTuple):
    """The inputs of W words."""

    symbol_ids: Ints  # (W, MAX_WORD_LENGTH), with padding after each word
    lengths: Ints  # (W,)
    feature_ids: Ints  # (W, FEATURE_COUNT); 0 for a feature that the model does not have


def build_hash_matrix(affix_lengths: Sequence[int]) -> Ints:
    """Return (MAX_WORD_LENGTH, affixes), whose columns hash a word's first `affix_lengths`."""
    powers = np.array([pow(MULTIPLIER, index + 1, MODULUS) for index in range(MAX_WORD_LENGTH)])
    return powers[:, None] * (np.arange(MAX_WORD_LENGTH)[:, None] < np.array(affix_lengths))


def compute_feature_keys(words: Sequence[str]) -> Ints:
    """Return (W, FEATURE_COUNT): each feature's hash, combined with the feature's index."""
    words = [fold_case(shorten_word(word)) for word in words]
    prefix_hashes = _pad_words(words) @ build_hash_matrix(PREFIX_LENGTHS)
    suffix_hashes = _pad_words([word[::-1] for word in words]) @ build_hash_matrix(SUFFIX_LENGTHS)
    hashes = np.hstack([prefix_hashes, suffix_hashes]) % MODULUS
    return hashes * FEATURE_COUNT + np.arange(FEATURE_COUNT)


def shorten_word(word: str) -> str:
    if len(word) <= MAX_WORD_LENGTH:
        return word
    return word[:KEPT_PREFIX_LENGTH] + word[KEPT_PREFIX_LENGTH - MAX_WORD_LENGTH :]


class WordVocabulary:
    """Maps words to a model's inputs. `metadata.word_features[i]` has the feature id `i + 1`."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._metadata = metadata
        self._ids_by_key = {key: index for index, key in enumerate(metadata.word_features, 1)}

    def encode(self, words: Sequence[str]) -> EncodedWords:
        keys = compute_feature_keys(words)
        feature_ids = np.array([self._ids_by_key.get(key, 0) for key in keys.ravel().tolist()])
        points = _pad_words(
            [self._metadata.normalization.apply(shorten_word(word)) for word in words]
        )
        symbol_ids = self._metadata.vocabulary.encode(points)
        return EncodedWords(symbol_ids, (points > 0).sum(1), feature_ids.reshape(keys.shape))


def _pad_words(words: Sequence[str]) -> CodePoints:
    """Return the code points (W, MAX_WORD_LENGTH) of `words`, followed by zeros."""
    padded_text = "".join(word.ljust(MAX_WORD_LENGTH, "\0") for word in words)
    return to_code_points(padded_text).reshape(-1, MAX_WORD_LENGTH)
