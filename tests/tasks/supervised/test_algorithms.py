"""Properties of the algorithms that the supervised tasks use: beam search, edits and packing."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from charrnn.data.edits import apply_edits, compute_edits
from charrnn.data.packing import pack_rows
from charrnn.decoding.beam_search import search_beam


@pytest.mark.parametrize("seed", range(5))
def test_wide_beam_search_equals_exhaustive_search(seed):
    # Indexed by the text, the last two tokens and the next token. Token 0 ends a sequence.
    probabilities = np.random.default_rng(seed).dirichlet([1] * 3, (2, 3, 3))

    def run_step(batch_indices, last_tokens, state):
        return np.log(probabilities[batch_indices, state[:, 0], last_tokens]), last_tokens[:, None]

    def score_sequence(text_index, tokens):
        padded = [0, 0, *tokens, 0]
        return np.log(probabilities[text_index, padded[:-2], padded[1:-1], padded[2:]]).sum()

    sequences = [
        list(tokens) for length in range(5) for tokens in itertools.product((1, 2), repeat=length)
    ]
    results = search_beam(run_step, np.zeros((2, 1), int), np.array([4, 4]), 100, 5)
    for text_index, hypotheses in enumerate(results):
        scored_sequences = [(score_sequence(text_index, tokens), tokens) for tokens in sequences]
        expected = sorted(scored_sequences, reverse=True)[:5]
        assert [tokens for _, tokens in hypotheses] == [tokens for _, tokens in expected]


@given(st.text("aeéÉ -ßİ", min_size=1, max_size=8), st.text("aeéÉ -ßİ", max_size=8))
def test_computed_edits_reproduce_target(text, target):
    character_edits = compute_edits(text, target)
    assert character_edits is None or apply_edits(text, character_edits) == target
    assert compute_edits(text, f"¿{text}?") is not None


@given(st.lists(st.integers(1, 20), min_size=1, max_size=200))
def test_packing_assigns_each_example_once_within_row_length(sizes):
    order, bounds = pack_rows(np.array(sizes), 20, 0)
    assert sorted(order) == list(range(len(sizes)))
    assert np.add.reduceat(np.array(sizes)[order], bounds[:-1]).max() <= 20
