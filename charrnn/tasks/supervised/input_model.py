"""An n-gram language model of a supervised model's inputs, from which fine-tuning samples texts.

A model file holds only the hashes of n-grams that several rows share. Sampling first rebuilds
their trie, by extending each known n-gram with each symbol that its suffix can take.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Ints
from charrnn.data.ngrams import MAX_ORDER, Uints, compute_keys, count_ngrams, extend_hashes
from charrnn.data.spans import concatenate_ranges
from charrnn.data.vocabulary import CodePoints, to_code_points

# A model file's table has at most BASE_ENTRIES rows, plus ENTRIES_PER_LABEL for each further label.
BASE_ENTRIES = 150_000
ENTRIES_PER_LABEL = 100
MAX_COUNTED_CHARACTERS = 1_000_000
MAX_TEXT_LENGTH = 255
ROOT = 0  # the trie node of the empty n-gram


def count_inputs(texts: Sequence[str], labels: Ints, base_counts: Uints | None) -> Uints:
    """Return the rows of `count_ngrams` for an even sample of `texts`, added to `base_counts`."""
    marked_texts = [f"\0{text[:MAX_TEXT_LENGTH]}\0" for text in texts]
    rows = list(dict.fromkeys(zip(marked_texts, labels.tolist(), strict=True)))
    rows = rows[:: 1 + sum(len(text) for text, _ in rows) // MAX_COUNTED_CHARACTERS]
    row_labels = np.array([label for _, label in rows])
    max_entries = BASE_ENTRIES + ENTRIES_PER_LABEL * int(labels.max())
    return count_ngrams([text for text, _ in rows], row_labels, base_counts, max_entries)


class _Trie(NamedTuple):
    """One element for each n-gram, in order of length and then of parent. Node 0 is the root."""

    parents: Ints  # the n-gram without its last character
    suffixes: Ints  # the n-gram without its first character
    points: CodePoints  # its last character
    keys: Uints


class _Transitions(NamedTuple):
    """One element for each n-gram and label, sorted by `contexts`."""

    contexts: Ints  # the parent node times the number of labels, plus the label
    nodes: Ints
    cumulative_counts: Ints  # with a leading 0


def sample_inputs(
    counts: Uints, alphabet: str, labels: Ints, generator: np.random.Generator
) -> list[str]:
    """Return a text for each of `labels`, by Witten-Bell interpolation. Some may be empty."""
    trie = _build_trie(np.unique(counts[:, 0]), to_code_points("\0" + alphabet))
    label_count = int(counts[:, 1].max(initial=labels.max())) + 1
    transitions = _list_transitions(trie, counts, label_count)
    points = np.zeros((len(labels), MAX_TEXT_LENGTH + 1), np.uint32)
    rows = np.arange(len(labels))
    # Start at node 1 if it is the boundary mark, and otherwise at the root.
    states = np.full(len(labels), int(len(trie.points) > 1 and trie.points[1] == 0))
    for position in range(MAX_TEXT_LENGTH):
        nodes = _sample_nodes(trie, transitions, states, labels[rows], label_count, generator)
        points[rows, position] = trie.points[nodes]
        is_unfinished = trie.points[nodes] > 0
        rows = rows[is_unfinished]
        states = nodes[is_unfinished]
    return [row[: row.argmin()].tobytes().decode("utf-32-le") for row in points]


def _build_trie(keys: Uints, alphabet: CodePoints) -> _Trie:
    """Return the trie of the n-grams over `alphabet` whose keys are in `keys`."""
    levels = [_Trie(*(np.zeros(1, dtype) for dtype in ("i8", "i8", "u4", "u4")))]
    hashes = np.zeros(1, np.uint64)
    level_start = 0
    parents = suffixes = np.zeros(len(alphabet), np.int64)
    points = alphabet
    for order in range(1, MAX_ORDER + 1):
        hashes = extend_hashes(hashes[parents - level_start], points)
        candidate_keys = compute_keys(hashes, order).astype(np.uint32)
        is_known = np.isin(candidate_keys, keys)
        level_start += len(levels[-1].parents)
        level = _Trie._make(part[is_known] for part in (parents, suffixes, points, candidate_keys))
        levels.append(level)
        hashes = hashes[is_known]
        if order == MAX_ORDER:
            break
        # The children of a node's suffix are in the node's own level.
        starts = np.searchsorted(level.parents, level.suffixes)
        sizes = np.searchsorted(level.parents, level.suffixes, "right") - starts
        siblings = concatenate_ranges(starts, sizes)
        parents = level_start + np.repeat(np.arange(len(sizes)), sizes)
        suffixes = level_start + siblings
        points = level.points[siblings]
    return _Trie._make(map(np.concatenate, zip(*levels, strict=True)))


def _list_transitions(trie: _Trie, counts: Uints, label_count: int) -> _Transitions:
    """Join the nodes of `trie` to their (key, label, count) rows in `counts`."""
    starts = np.searchsorted(counts[:, 0], trie.keys[1:])
    sizes = np.searchsorted(counts[:, 0], trie.keys[1:], "right") - starts
    entries = counts[concatenate_ranges(starts, sizes)].astype(np.int64)
    nodes = np.repeat(np.arange(1, len(trie.keys)), sizes)
    contexts = trie.parents[nodes] * label_count + entries[:, 1]
    order = np.argsort(contexts, kind="stable")
    return _Transitions(contexts[order], nodes[order], np.append(0, np.cumsum(entries[order, 2])))


def _sample_nodes(
    trie: _Trie,
    transitions: _Transitions,
    states: Ints,
    labels: Ints,
    label_count: int,
    generator: np.random.Generator,
) -> Ints:
    """Return a child of each state or of one of its suffixes, or ROOT if none has a child."""
    nodes = np.full(len(states), ROOT)
    pending = np.arange(len(states))
    while len(pending):
        contexts = states * label_count + labels[pending]
        starts = np.searchsorted(transitions.contexts, contexts)
        stops = np.searchsorted(transitions.contexts, contexts, "right")
        preceding_counts = transitions.cumulative_counts[starts]
        totals = transitions.cumulative_counts[stops] - preceding_counts
        offsets = generator.random(len(pending)) * (totals + (stops - starts) * (states != ROOT))
        is_sampled = offsets < totals
        sampled_indices = (
            np.searchsorted(transitions.cumulative_counts, preceding_counts + offsets, "right") - 1
        )
        nodes[pending[is_sampled]] = transitions.nodes[sampled_indices[is_sampled]]
        backs_off = ~is_sampled & (states != ROOT)
        pending = pending[backs_off]
        states = trie.suffixes[states[backs_off]]
    return nodes
