"""Translates a Python regular expression, for one line of text, to JavaScript's syntax.

The two languages disagree about `\\d`, `\\w`, `\\s`, `.` and letter case. So `re` itself determines
which characters each atom matches, and the translation lists them.
"""

import re
from collections.abc import Iterator
from functools import cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np


class UnsupportedSyntaxError(ValueError):
    """The pattern has a construct that JavaScript lacks, or matches differently."""


def translate_pattern(pattern: re.Pattern[str]) -> list[str]:
    """Return the tokens of an equivalent pattern for JavaScript's flag `u`."""
    return list(_translate_nodes(_parser.parse(pattern.pattern, pattern.flags), pattern.flags))


def _translate_nodes(nodes: Any, flags: int) -> Iterator[str]:
    for opcode, argument in nodes:
        match str(opcode), argument:
            case "LITERAL", _ if not flags & re.IGNORECASE:
                yield _escape_code_point(argument)
            case "LITERAL" | "NOT_LITERAL" | "ANY", _:
                yield _translate_atom(opcode, argument, flags)
            case "IN", _:
                yield _translate_atom(opcode, tuple(argument), flags)
            case "AT", _:
                yield from _translate_anchor(str(argument), flags)
            case "FAILURE", _:
                yield "[]"
            case "BRANCH", (_, branches):
                for index, branch in enumerate(branches):
                    yield from ("|" if index else "(?:", *_translate_nodes(branch, flags))
                yield ")"
            case "SUBPATTERN", (_, added_flags, removed_flags, body):
                group_flags = _compiler._combine_flags(flags, added_flags, removed_flags)
                yield from _translate_nodes(body, group_flags)
            case "MAX_REPEAT" | "MIN_REPEAT" as name, (minimum, maximum, body):
                bounds = f"{minimum},{'' if maximum == _parser.MAXREPEAT else maximum}"
                suffix = "?" if name == "MIN_REPEAT" else ""
                yield from ("(?:", *_translate_nodes(body, flags), f"){{{bounds}}}{suffix}")
            case "ASSERT" | "ASSERT_NOT" as name, (direction, body):
                opening = f"(?{'<' if direction < 0 else ''}{'=' if name == 'ASSERT' else '!'}"
                yield from (opening, *_translate_nodes(body, flags), ")")
            case _:
                raise UnsupportedSyntaxError(
                    "has a back-reference, a conditional, an atomic group or a possessive repeat"
                )


def _translate_anchor(name: str, flags: int) -> list[str]:
    if "BOUNDARY" not in name:
        return ["^" if "BEGINNING" in name else "$"]
    (word,) = _translate_nodes(_parser.parse(r"\w"), flags)
    opening = "(?=" if name == "AT_BOUNDARY" else "(?!"
    return [opening, "(?<=", word, ")(?!", word, ")|(?<!", word, ")", word, ")"]


@cache
def _translate_atom(opcode: Any, argument: Any, flags: int) -> str:
    """Return a character class of all code points that the node (`opcode`, `argument`) matches."""
    state = _parser.State()
    state.flags = flags
    repeat = 1, _parser.MAXREPEAT, _parser.SubPattern(state, [(opcode, argument)])
    pattern = _compiler.compile(_parser.SubPattern(state, [(_parser.MAX_REPEAT, repeat)]), flags)
    characters = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    ranges = (
        f"{_escape_code_point(run.start())}-{_escape_code_point(run.end() - 1)}"
        for run in pattern.finditer(characters)
    )
    return f"[{''.join(ranges)}]"


def _escape_code_point(code_point: int) -> str:
    return f"\\u{{{code_point:x}}}"
