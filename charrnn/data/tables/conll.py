"""CoNLL and CoNLL-U: a token on each line, and a blank line after each sentence.

A sentence is one row of a table, and each of its cells is a list with an item for each token.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from charrnn.data.sources import Source
from charrnn.data.tables.base import Rows, fold_name, is_column_number, make_row_error
from charrnn.data.tables.lines import split_lines

FORMATS = "conll", "conllu"
TOKEN_COLUMN = "form"
EMPTY_FIELD = "_"
CONLLU_HEADER = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]

_NUMBERED_FIELD = re.compile(r"field([1-9][0-9]{0,3})")
_CONLLU_FIRST_TOKEN = re.compile(r"^1(?:\t[^\t\n]*){9}$", re.MULTILINE)
_CONLLU_NON_TOKEN = re.compile(r"#|\d+[-.]\d+\t")  # a comment, multiword range or empty node
# In CoNLL, "#" is also a token, so only comments in the style of CoNLL-U are recognized.
_CONLL_NON_TOKEN = re.compile(r"-DOCSTART-|# (?:[\w. ]+ =|newdoc|newpar)[^\t]*$")


class Sentence(list[list[str]]):
    """A row's cells, with the lines that they were parsed from."""

    def __init__(
        self, columns: Iterable[Iterable[str]], lines: list[str], token_line_indices: list[int]
    ) -> None:
        super().__init__(map(list, columns))
        self.lines = lines
        self.token_line_indices = token_line_indices

    def format_with_tags(self, tags: Sequence[str], column_index: int) -> str:
        """Return the sentence's lines, with `tags` in a column, which is appended if it is new."""
        lines = self.lines.copy()
        tags = tags or [EMPTY_FIELD] * len(self.token_line_indices)
        for index, tag in zip(self.token_line_indices, tags, strict=True):
            fields = _split_fields(lines[index])
            separator = "\t" if "\t" in lines[index] or len(fields) == 1 else " "
            fields[column_index : column_index + 1] = [tag]
            lines[index] = separator.join(fields)
        return "\n".join(lines) + "\n\n"


def is_conllu(text: str) -> bool:
    """Return whether `text` has the ten fields of CoNLL-U and CoNLL-X, whatever its suffix."""
    return bool(_CONLLU_FIRST_TOKEN.search(text))


def is_column(column: str) -> bool:
    """Return whether `column` can select a field, unlike the name of another table's column."""
    is_name = fold_name(column) in CONLLU_HEADER or is_numbered_field(column)
    return is_name or is_column_number(column)


def is_numbered_field(column: str | None) -> bool:
    """Return whether `column` is the name of a CoNLL field after the first, such as "field4"."""
    return bool(_NUMBERED_FIELD.fullmatch(column or ""))


def make_header(table_format: str, sentences: Sequence[Sentence]) -> list[str] | None:
    """Return the fields' names, or None if there are no `sentences`. CoNLL's are numbered."""
    if not sentences:
        return None
    if table_format == "conllu":
        return CONLLU_HEADER
    return [TOKEN_COLUMN, *(f"field{number}" for number in range(2, len(sentences[0]) + 1))]


def get_tag_index(table_format: str, width: int, target_column: str | None) -> int:
    """Return the index of the field that holds a model's tags, or `width` for a new field."""
    name = fold_name(target_column or "")
    if table_format == "conllu":
        return CONLLU_HEADER.index(name if name in CONLLU_HEADER else "upos")
    if match := _NUMBERED_FIELD.fullmatch(name):
        return min(int(match[1]) - 1, width)
    return max(width - 1, 1)


def read_sentences(source: Source, chunks: Iterable[str], table_format: str) -> Iterator[Rows]:
    """Yield the `Sentence`s that each of `chunks` completes, numbered by their first token's line.

    Lines without a token belong to the next sentence. At the end, they form one with no tokens.
    """
    non_token_pattern = _CONLLU_NON_TOKEN if table_format == "conllu" else _CONLL_NON_TOKEN
    width = len(CONLLU_HEADER) if table_format == "conllu" else 0
    lines: list[str] = []
    token_line_indices: list[int] = []
    token_fields: list[list[str]] = []
    line_number = 0
    for chunk in chain(chunks, ["\n"]):
        line_numbers = []
        sentences = []
        for line in split_lines(chunk):
            line_number += 1
            if line.strip() and not non_token_pattern.match(line):
                fields = _split_fields(line)
                width = width or len(fields)
                if len(fields) != width:
                    cause = f"expected {width} fields, got {len(fields)}"
                    raise make_row_error(source, line_number, cause)
                token_fields.append(fields)
                token_line_indices.append(len(lines))
            if line.strip() or not token_line_indices:
                lines.append(line)
                continue
            line_numbers.append(line_number - len(lines) + token_line_indices[0])
            sentences.append(Sentence(zip(*token_fields, strict=True), lines, token_line_indices))
            lines = []
            token_line_indices = []
            token_fields = []
        yield Rows(line_numbers, sentences)
    if trailing_text := "\n".join(lines).rstrip():
        sentence = Sentence([()] * (width or 1), [trailing_text], [])
        yield Rows([line_number - len(lines) + 1], [sentence])


def _split_fields(line: str) -> list[str]:
    """Split `line` at tabs or, if it has none, at runs of spaces."""
    line = line.rstrip(" \t")
    return line.split("\t") if "\t" in line else list(filter(None, line.split(" ")))
