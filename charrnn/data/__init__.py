"""The input pipeline: sources, decoding, records, vocabulary, validation splits and batches.

A byte model's text is also a `str`, with one character from U+0000 to U+00FF for each byte.
"""
