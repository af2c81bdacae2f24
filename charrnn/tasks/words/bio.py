"""BIO tags, which encode spans: B-x begins a span with the label x, I-x continues it, O is outside.

A target, and a prediction's text, is a sentence's tags with a space between them.
"""

import bisect
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from charrnn.tasks.words.tokenizer import Bounds

OUTSIDE = "O"
_NO_LABEL = "_"  # of the spans of the bare tags B and I, as in seqeval
_SPACE_IN_TAG = "\N{NO-BREAK SPACE}"
_BIO_TAG = re.compile(r"O|[BI](?:-.+)?")
_SPAN_TAG = re.compile(r"O|[BIESLU]-.+")  # BIO, IOB1, BIOES or BILOU


class Span(NamedTuple):
    """A labelled range of tokens or of characters. `end` is exclusive."""

    start: int
    end: int
    label: str


def join_tags(tags: Iterable[str]) -> str:
    """Return `tags` as a target. White space within a tag becomes a no-break space."""
    return " ".join(_SPACE_IN_TAG.join(tag.split()) for tag in tags)


def split_tags(target: str) -> list[str]:
    """Invert `join_tags`."""
    return [tag.replace(_SPACE_IN_TAG, " ") for tag in target.split(" ") if tag]


def is_bio(tag_names: Sequence[str]) -> bool:
    """Return whether the tag set `tag_names` encodes spans in BIO."""
    return all(map(_BIO_TAG.fullmatch, tag_names)) and any(name[0] == "B" for name in tag_names)


def can_follow(tag: str, previous_tag: str) -> bool:
    """Return whether the BIO `tag` is valid after `previous_tag`: an I tag must continue a span."""
    return tag[0] != "I" or (previous_tag != OUTSIDE and previous_tag[1:] == tag[1:])


def extract_spans(tags: Sequence[str]) -> list[Span]:
    """Return the token spans of `tags` in BIO, IOB1, BIOES or BILOU, by conlleval's rules.

    An I tag that continues no span begins one.
    """
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, label = tag[0], tag[2:] or _NO_LABEL
        if is_open and prefix in "IEL" and label == spans[-1].label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif tag != OUTSIDE:
            spans.append(Span(index, index + 1, label))
        is_open = prefix in "BI"
    return spans


def encode_spans(spans: Iterable[Span], token_count: int) -> list[str]:
    """Return the BIO tags of the token `spans`. A token in two spans belongs to the first."""
    tags = [OUTSIDE] * token_count
    for start, end, label in spans:
        free_indices = [index for index in range(start, end) if tags[index] == OUTSIDE]
        for index in free_indices:
            tags[index] = f"B-{label}" if index == free_indices[0] else f"I-{label}"
    return tags


def convert_to_bio(tags: list[str]) -> list[str]:
    """Return `tags` in BIO if all are span tags of some scheme, and otherwise unchanged."""
    if all(map(_SPAN_TAG.fullmatch, tags)):
        return encode_spans(extract_spans(tags), len(tags))
    return tags


def extract_character_spans(tags: Sequence[str], bounds: Sequence[Bounds]) -> list[Span]:
    """Return the spans of `tags` in characters, for tokens at `bounds`."""
    return [
        Span(bounds[start][0], bounds[end - 1][1], label)
        for start, end, label in extract_spans(tags)
    ]


def encode_character_spans(spans: Iterable[Span], bounds: Sequence[Bounds]) -> list[str]:
    """Return BIO tags for tokens at `bounds`. A span includes every token that it overlaps."""
    starts = [start for start, _ in bounds]
    ends = [end for _, end in bounds]
    token_spans = (
        Span(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end), label)
        for start, end, label in spans
    )
    return encode_spans(token_spans, len(bounds))
