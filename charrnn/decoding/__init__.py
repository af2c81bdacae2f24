"""Decoding: generating sequences from a model, by sampling or by beam search.

`sampler.py` holds the accept/reject loop. Its proposals come from `ancestral.py`, `labels.py` or
`matching.py`. Below them, `generator.py` advances batches of samples through `loop.py`.
"""
