"""Cached supervised models and their reports' data."""

import base64
from functools import cache

import numpy as np

import charrnn
from tests.support.reports import parse_report_data
from tests.support.tasks import TASK_VARIANTS, WORDS, make_pairs

TEXTS = ["thee", "Жathering", "a", "wéek"]
TOKEN_TARGET_CASES = {
    "named tags": {"task": "tag", "target_separator": " "},
    "tokens": {"task": "translate", "target_separator": " "},
}


def _make_label(text):
    """Return one of four labels, from the letters of `text` and the parity of its length."""
    letter = "t" if "t" in text and "e" not in text else "e"
    return letter * (1 + len(text) % 2)


@cache
def get_trained_model(case_name):
    pairs = make_pairs(case_name, WORDS[:600])
    if case_name == "classify":
        pairs = [(text, _make_label(text)) for text in WORDS[:600]]
    elif case_name in TOKEN_TARGET_CASES:
        pairs = [
            (text, " ".join("vowel" if character in "aeiou" else "no" for character in text))
            for text in WORDS[:600]
        ]
    layer_count = 1 if case_name == "named tags" else 2
    settings = {"layers": layer_count, "hidden": 12, "embedding": 8, "steps": 100}
    return charrnn.train(
        pairs=pairs, **(TASK_VARIANTS | TOKEN_TARGET_CASES)[case_name], **settings, threads=1
    )


@cache
def get_report_data(case_name):
    return parse_report_data(get_trained_model(case_name).report(text="\n".join(TEXTS)))


def decode_quantized(text):
    """Invert `encode_quantized`, returning a flat array."""
    return np.frombuffer(base64.b64decode(text), np.int8) / 127
