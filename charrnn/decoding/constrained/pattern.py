"""Compilation of a regular expression to a deterministic automaton over a model's symbols.

Python's `re` determines which symbols each atom, such as `.` or `[^aeiou]`, matches. Symbols that
no atom distinguishes form an equivalence class, so the automaton's size does not depend on the
vocabulary's. automata-lib then builds the minimal automaton over those classes.
"""

import re
from collections.abc import Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
from automata.fa.dfa import DFA
from automata.fa.nfa import NFA

from charrnn.arrays import Bools, Ints
from charrnn.errors import SettingError, format_option

DEAD_STATE = 0  # no accepting state is reachable from it
START_STATE = 1
MAX_EXPANDED_ATOMS = 5000  # with every counted repetition expanded
MAX_DISTINCT_ATOMS = 500
MAX_TRANSITIONS = 300_000  # expanded atoms times classes
# An optional subpattern counts as this many atoms, because a chain of them takes quadratic time.
OPTIONAL_COST = 10
MAX_STATES = 10_000
MAX_VISITED_TRANSITIONS = 1_000_000  # in the subset construction
_CLASS_CODE_POINT_BASE = 0x20000  # encodes class 0; no regex syntax uses this range
_EMPTY_LANGUAGE = "(a&b)"  # an empty intersection, in automata-lib's syntax
_EMPTY_STRING = "()"

_TOKEN_PATTERN = re.compile(
    r"""(?P<flags> \(\?[a-zA-Z]+\) | \(\?\#(?:\\.|[^)\\])*\) )
      | (?P<open> \( (?: \?P<[^>]+> | \?[-aimsuL]*: | (?!\?) ) )
      | (?P<unsupported> \(\?<?. | \\[1-9bB] | \{(?:0*,)?0+\} | (?:[*+?] | \{(?:\d+|\d*,\d*)\}) \+ )
      | (?P<repeat> (?: [*+?] | \{(?:\d+|\d*,\d*)\} ) ) \??
      | (?P<start> \^ | \\A ) | (?P<end> \$ | \\[Zz] ) | (?P<close> \) ) | (?P<bar> \| )
      | (?P<atom> \[ \^?+ \]?+ (?:\\.|[^\]\\])* \]
          | \\ (?: x.. | u.{4} | U.{8} | N\{.*?\} | 0[0-7]{,2} | . ) | . )""",
    re.VERBOSE | re.DOTALL | re.ASCII,  # `re` takes only ASCII digits as a repeat count
)


class Automaton(NamedTuple):
    """A deterministic finite automaton over equivalence classes of symbols."""

    symbol_classes: Ints  # (V,): the class of each symbol
    transitions: Ints  # (states, classes): the next state
    is_accepting: Bools  # (states,)
    unmatched_atoms: list[str]  # atoms that match none of the symbols


def build_automaton(
    pattern: re.Pattern[str], symbols: Sequence[str | None], singleton_characters: str
) -> Automaton:
    """Build the automaton that accepts the sequences of `symbols` that fully match `pattern`.

    A symbol that is None matches no atom. Each of `singleton_characters` gets a class to itself.
    """
    tokens, expanded_size = _parse_pattern(pattern)
    atoms = [token for token in tokens if not isinstance(token, str)]
    atoms += [re.compile(re.escape(character)) for character in singleton_characters]
    atoms = list(dict.fromkeys(atoms))
    if len(atoms) > MAX_DISTINCT_ATOMS:
        raise _make_size_error()
    # One row per atom. An extra row puts the symbols that are None in a separate class.
    is_match = np.zeros((len(atoms) + 1, len(symbols)), bool)
    characters = "".join(symbol or " " for symbol in symbols)
    for row, atom in zip(is_match, atoms, strict=False):
        # The lookahead disables `re`'s first-character scan, which ignores a group's own flags.
        matches = re.finditer(f"(?={atom.pattern})", characters, atom.flags)
        row[[match.start() for match in matches]] = True
    is_match[-1] = [symbol is None for symbol in symbols]
    is_match[:-1] &= ~is_match[-1]
    _, representatives, symbol_classes = np.unique(
        np.packbits(is_match, axis=0), return_index=True, return_inverse=True, axis=1
    )
    class_count = len(representatives)
    if expanded_size * class_count > MAX_TRANSITIONS:
        raise _make_size_error()

    alphabet = [chr(_CLASS_CODE_POINT_BASE + index) for index in range(class_count)]
    encoded_atoms = {
        atom: f"[{''.join(compress(alphabet, row))}]" if row.any() else _EMPTY_LANGUAGE
        for atom, row in zip(atoms, is_match[:, representatives], strict=False)
    }
    regex = "".join(token if isinstance(token, str) else encoded_atoms[token] for token in tokens)
    unmatched_atoms = [atom.pattern for atom in atoms if encoded_atoms[atom] == _EMPTY_LANGUAGE]
    transitions, is_accepting = _build_dfa_tables(regex, alphabet)
    return Automaton(symbol_classes.ravel(), transitions, is_accepting, unmatched_atoms)


def _parse_pattern(pattern: re.Pattern[str]) -> tuple[list[str | re.Pattern[str]], int]:
    """Return the tokens of `pattern`, and its size in atoms with repetitions expanded.

    A token is either an atom, as a compiled pattern, or an operator in automata-lib's syntax.
    """
    if pattern.flags & re.VERBOSE:
        raise _make_syntax_error("(?x)")
    tokens: list[str | re.Pattern[str]] = []
    open_groups: list[str] = []  # the opening token of each enclosing group, with its flags
    group_sizes = [0]  # the atoms so far at the top level and in each enclosing group
    operand_size = 0  # of the atom or group that a following quantifier would repeat
    for match in _TOKEN_PATTERN.finditer(pattern.pattern):
        token_type = match.lastgroup
        is_branch_empty = not tokens or tokens[-1] in ("(", "|")
        if token_type == "atom":
            atom = match[0]
            if any(map(_has_flags, open_groups)):
                atom = "".join(open_groups) + atom + ")" * len(open_groups)
            tokens.append(re.compile(atom, pattern.flags))
            operand_size = 1
            group_sizes[-1] += operand_size
        elif token_type == "open":
            tokens.append("(")
            open_groups.append(match[0] if _has_flags(match[0]) else "(?:")
            group_sizes.append(0)
        elif token_type in ("bar", "close"):
            if is_branch_empty:
                tokens.append(_EMPTY_STRING)
                group_sizes[-1] += OPTIONAL_COST
            tokens.append(match[0])
            if token_type == "close":
                open_groups.pop()
                operand_size = max(group_sizes.pop(), 1)
                group_sizes[-1] += operand_size
        elif token_type == "repeat":
            tokens.append(match["repeat"])
            repeat_count = max(map(int, ["1", *re.findall(r"\d+", match[0])]))
            group_sizes[-1] += operand_size * (repeat_count - 1)
            if re.match(r"[*?]|\{0*,", match[0]):
                group_sizes[-1] += OPTIONAL_COST
        elif token_type == "start" and is_branch_empty and not open_groups:
            continue  # a full match makes anchors at the ends of a top-level branch redundant
        elif token_type == "end" and pattern.pattern[match.end() :][:1] in "|" and not open_groups:
            continue
        elif token_type != "flags":
            raise _make_syntax_error(match[0])
        if sum(group_sizes) > MAX_EXPANDED_ATOMS:
            raise _make_size_error()
    if not tokens or tokens[-1] == "|":
        tokens.append(_EMPTY_STRING)
    return tokens, group_sizes[0]


def _has_flags(opening_token: str) -> bool:
    return bool(re.fullmatch(r"\(\?[-a-zA-Z]+:", opening_token))


def _make_size_error() -> SettingError:
    return SettingError(
        f"{format_option('match')} is too large; shorten the pattern or lower its repetition counts"
    )


def _make_syntax_error(token: str) -> SettingError:
    return SettingError(
        f"{format_option('match')} does not support {token} at this position. Lookaround, "
        "backreferences, word boundaries, possessive quantifiers, zero repetition counts and "
        "verbose mode are unsupported, and anchors are allowed only at the ends"
    )


def _build_dfa_tables(regex: str, alphabet: list[str]) -> tuple[Ints, Bools]:
    """Return the transitions and accepting states of the minimal automaton for `regex`.

    `regex` is in automata-lib's syntax, and `alphabet` has one character per class.
    """
    state_counter = count()
    transition_count = 0

    class BoundedNFA(NFA):  # type: ignore[misc]
        """Limits the subset construction, which can take exponential time in automata-lib."""

        def _iterate_through_symbol_path_pairs(self, current_states: Any) -> Any:
            nonlocal transition_count
            pairs = list(super()._iterate_through_symbol_path_pairs(current_states))
            transition_count += sum(len(targets) for _, targets in pairs)
            if next(state_counter) > MAX_STATES or transition_count > MAX_VISITED_TRANSITIONS:
                raise SettingError(
                    f"{format_option('match')} is too complex: its automaton has too many states. "
                    "Lower its repetition counts, especially any after a * or +"
                )
            return iter(pairs)

    dfa = DFA.from_nfa(BoundedNFA.from_regex(regex, input_symbols={*alphabet, "a", "b"}))
    states = [dfa.initial_state, *sorted(dfa.states - {dfa.initial_state})]
    index_by_state = {state: index for index, state in enumerate(states, START_STATE)}
    transitions = np.full((START_STATE + len(states), len(alphabet)), DEAD_STATE)
    if dfa.final_states:
        for state, targets in dfa.transitions.items():
            for character, target in targets.items():
                class_index = ord(character) - _CLASS_CODE_POINT_BASE
                transitions[index_by_state[state], class_index] = index_by_state[target]
    return transitions, np.array([False, *(state in dfa.final_states for state in states)])
