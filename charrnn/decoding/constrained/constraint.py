"""The sampling constraint: a pattern's automaton, combined with the prompt and stop conditions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.arrays import Bools, Floats, Ints
from charrnn.config.options import compile_regex
from charrnn.decoding.constrained.pattern import (
    DEAD_STATE,
    START_STATE,
    Automaton,
    build_automaton,
)
from charrnn.decoding.exclusion import find_first_stop
from charrnn.decoding.generator import get_banned_ids
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata

MAX_SAMPLE_LENGTH = 100_000  # characters
MAX_LOOKAHEAD_SIZE = 5e7  # steps times states times classes
EXPECTED_EXTRA_STEPS = 20  # beyond the shortest match, for cost estimates


class Constraint(NamedTuple):
    """A deterministic automaton over symbol classes, whose transitions may also end the sample.

    A transition to `len(transitions) + n` ends the sample. Its symbol and the n symbols before it
    are excluded from the sample's text.
    """

    symbol_classes: Ints  # (V,): the class of each symbol
    transitions: Ints  # (states, classes)
    is_accepting: Bools  # (states,): whether a sample may be in the state after the last step
    start_state: int  # the state after the prompt
    max_steps: int
    expected_steps: int
    class_sizes: Ints  # (classes,): the number of symbols in each class that can be sampled

    def compute_lookahead(self, class_probabilities: NDArray[np.floating]) -> Floats:
        """Return the log probability of a match, indexed by remaining steps and transition target.

        The text is modelled as a Markov chain over the automaton's states, with
        `class_probabilities` (states, classes). The result has `max_steps + 1` rows.
        """
        state_count = len(self.transitions)
        target_count = max(state_count, int(self.transitions.max()) + 1)
        lookahead = np.zeros((self.max_steps + 1, target_count), np.float32)
        lookahead[0, :state_count] = np.where(self.is_accepting, 0, -np.inf)
        with np.errstate(divide="ignore"):
            log_probabilities = np.log(class_probabilities).T.astype(np.float32, order="C")
            targets = self.transitions.T.copy()
            for remaining_steps in range(self.max_steps):
                terms = log_probabilities + lookahead[remaining_steps, targets]
                max_terms = np.maximum(terms.max(axis=0), -1e30)
                log_sums = max_terms + np.log(np.exp(terms - max_terms).sum(axis=0))
                lookahead[remaining_steps + 1, :state_count] = log_sums
        return lookahead

    def is_satisfiable(self) -> bool:
        """Return whether any sample can match. Raise SettingError if that is too costly to find."""
        lookahead_size = self.max_steps * self.transitions.size
        if self.max_steps > MAX_SAMPLE_LENGTH + 1 or lookahead_size > MAX_LOOKAHEAD_SIZE:
            raise SettingError(
                f"{format_option('match')} is too complex for samples of up to "
                f"{self.max_steps:,} characters; lower {format_option('length')} or the pattern's "
                "repetition counts"
            )
        lookahead = self.compute_lookahead(self.class_sizes[None].astype("f4"))
        return bool(lookahead[-1, self.start_state] > -np.inf)


def build_constraint(
    pattern: str,
    metadata: ModelMetadata,
    prompt: str,
    stop_strings: Sequence[str],
    length: int | None,
    default_length: int,
) -> Constraint:
    """Build the constraint that `prompt` and its continuation together match `pattern`.

    The continuation ends at any of `stop_strings`, and has at most `length` characters. If
    `length` is None, it may be `default_length` characters longer than the shortest match.
    """
    symbols = list(metadata.vocabulary.symbols)
    vocabulary_size = len(symbols)
    banned_ids = get_banned_ids(metadata)
    for symbol_id in banned_ids:
        symbols[symbol_id] = None
    stop_strings = [stop for stop in stop_strings if set(stop) <= set(symbols)]
    symbols += sorted(set(prompt).difference(symbols))
    regex = compile_regex(pattern, format_option("match"), metadata.text_format.bytes)
    automaton = build_automaton(regex, symbols, "".join(stop_strings))
    class_by_symbol = dict(zip(symbols, automaton.symbol_classes.tolist(), strict=True))
    symbol_classes = automaton.symbol_classes[:vocabulary_size]
    class_count = automaton.transitions.shape[1]
    class_sizes = np.bincount(np.delete(symbol_classes, banned_ids), minlength=class_count)

    start_state = START_STATE
    transition_lists = automaton.transitions.tolist()
    for character in prompt:
        start_state = transition_lists[start_state][class_by_symbol[character]]
    min_length = _find_min_match_length(automaton, start_state, class_sizes > 0)
    if min_length is None:
        raise SettingError(f"no sample can match: {_format_unsatisfiable_reason(automaton)}")
    if length is not None and min_length > length:
        raise SettingError(
            f"no sample can match: the shortest match has {min_length:,} new characters, which "
            f"exceeds {format_option('length', length)}; increase that limit"
        )

    max_steps = min_length + default_length if length is None else length
    encoded_stops = [
        "".join(chr(class_by_symbol[character]) for character in stop) for stop in stop_strings
    ]
    transitions, is_accepting = _add_stop_transitions(automaton, encoded_stops)
    end_target = len(transitions)
    result = Constraint(
        symbol_classes=symbol_classes,
        transitions=transitions,
        is_accepting=is_accepting,
        start_state=start_state,
        max_steps=max_steps,
        expected_steps=min(max_steps, min_length + EXPECTED_EXTRA_STEPS),
        class_sizes=class_sizes,
    )
    if metadata.text_format.has_records:
        # A record is never truncated: it must end with the end symbol, which takes one more step.
        transitions[is_accepting, class_by_symbol[None]] = end_target
        result = result._replace(is_accepting=np.zeros_like(is_accepting), max_steps=max_steps + 1)
    elif not stop_strings:
        if length is not None and result.is_satisfiable():
            return result._replace(expected_steps=max_steps)
        # Running text has no end symbol, so a match ends before a character that would break it.
        transitions[is_accepting[:, None] & (transitions == DEAD_STATE)] = end_target
    if not result.is_satisfiable():
        raise SettingError(
            f"no sample can match: every match would be truncated by {format_option('stop')} or "
            "by the separator"
        )
    return result


def _find_min_match_length(
    automaton: Automaton, start_state: int, is_allowed_class: Bools
) -> int | None:
    """Return the distance from `start_state` to an accepting state, by breadth-first search."""
    is_visited = np.arange(len(automaton.transitions)) == start_state
    frontier = np.array([start_state])
    depth = 0
    while len(frontier):
        if automaton.is_accepting[frontier].any():
            return depth
        successors = np.unique(automaton.transitions[frontier][:, is_allowed_class])
        frontier = successors[~is_visited[successors]]
        is_visited[frontier] = True
        depth += 1
    return None


def _format_unsatisfiable_reason(automaton: Automaton) -> str:
    if automaton.is_accepting.any():
        return "the pattern also applies to the prompt, and no match starts with the prompt"
    return f"the model cannot generate {' or '.join(automaton.unmatched_atoms[:5])}"


def _add_stop_transitions(automaton: Automaton, encoded_stops: list[str]) -> tuple[Ints, Bools]:
    """Return the transitions and accepting states of `automaton`, extended with stop strings.

    In `encoded_stops`, each character is `chr` of a class index. A stop string is not part of the
    match, so any suffix of the text that could start one is buffered instead of being fed to
    `automaton`. A new state is a pair: the buffered suffix, and the original state before it.
    """
    stop_prefixes = sorted(
        {"", *(stop[:length] for stop in encoded_stops for length in range(len(stop)))}
    )
    state_count, class_count = automaton.transitions.shape
    extended_state_count = len(stop_prefixes) * state_count

    def advance_all_states(encoded_text: str) -> Ints:
        states = np.arange(state_count)
        for encoded_class in encoded_text:
            states = automaton.transitions[states, ord(encoded_class)]
        return states

    transitions = np.empty((len(stop_prefixes), state_count, class_count), np.int64)
    for prefix_index, prefix in enumerate(stop_prefixes):
        for class_index in range(class_count):
            text = prefix + chr(class_index)
            if (stop_offset := find_first_stop(text, 0, encoded_stops)) >= 0:
                is_match = automaton.is_accepting[advance_all_states(text[:stop_offset])]
                end_target = extended_state_count + len(prefix) - stop_offset
                targets = np.where(is_match, end_target, DEAD_STATE)
            else:
                suffix_offset = next(
                    offset for offset in range(len(text) + 1) if text[offset:] in stop_prefixes
                )
                base_state = stop_prefixes.index(text[suffix_offset:]) * state_count
                targets = base_state + advance_all_states(text[:suffix_offset])
            transitions[prefix_index, :, class_index] = targets
    is_accepting = np.concatenate(
        [automaton.is_accepting[advance_all_states(prefix)] for prefix in stop_prefixes]
    )
    return transitions.reshape(extended_state_count, class_count), is_accepting
