"""Invalid options raise a ValueError that names the Python keyword, never the flag."""

import pytest

import charrnn
from tests.support.files import ROOT

MODEL_DIRECTORY = ROOT / "tests/stored/version-2"


def assert_error_names_keywords(call, keywords):
    with pytest.raises(ValueError) as error_info:
        call(**keywords)
    message = str(error_info.value)
    assert "--" not in message
    assert all(f"{name}=" in message for name in keywords), message


@pytest.mark.parametrize(
    "keywords",
    [
        {"seq_length": 0},
        {"layers": 1.5},
        {"hidden": "many"},
        {"learning_rate": float("nan")},
        {"seed": 2**64},
        {"cell": "transformer"},
        {"time": "5"},
        {"separator": ""},
        {"ignore": "("},
        {"encoding": "klingon"},
        {"restore": "vowels"},
        {"config": "no-such-preset"},
        {"config": 3},
        {"progress": True},
        {"epochs": 1, "steps": 1},
        {"restore": "case", "target_separator": " "},
    ],
    ids="-".join,
)
def test_train_error_names_keyword(keywords):
    assert_error_names_keywords(lambda **options: charrnn.train(text="abc", **options), keywords)


@pytest.mark.parametrize(
    ("method_name", "keywords"),
    [
        ("sample", {"top_p": 2}),
        ("sample", {"match": "("}),
        ("sample", {"length": -1}),
        ("sample", {"label": "a"}),
        ("complete", {"k": 0}),
        ("complete", {"k": None}),
        ("complete", {"beam": 0}),
        ("fill", {"blank": "ab"}),
        ("score", {"precision": "float16"}),
        ("score", {"context": "a", "adapt": True}),
        ("rows", {"per": "page"}),
        ("rows", {"above": 1, "rarest": 0.1}),
        ("state", {"threads": 0}),
    ],
)
def test_method_error_names_keyword(method_name, keywords):
    method = getattr(charrnn.load(MODEL_DIRECTORY / "generate.safetensors"), method_name)
    assert_error_names_keywords(lambda **options: method("To be", **options), keywords)
