"""Computes the key of a single n-gram."""

from charrnn.data.ngrams import PackedTexts, extract_keys


def compute_key(ngram):
    """Return the key of `ngram`: the highest-order key among those of its substrings."""
    return int(max(extract_keys(PackedTexts.from_texts([ngram]))[0], key=lambda key: key & 7))
