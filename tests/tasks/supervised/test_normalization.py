"""Tests of case folding, decomposition and unknown characters."""

import unicodedata

import numpy as np
import pytest

import charrnn
from tests.support.files import write_file
from tests.support.tasks import (
    SMALL_OPTIONS,
    SUPERVISED_TASKS,
    WORDS,
    compute_accuracy,
    train_surname_model,
    write_table,
)


@pytest.mark.parametrize("task", SUPERVISED_TASKS)
def test_case_is_folded_when_targets_are_independent_of_it(task):
    generator = np.random.default_rng(0)
    texts = [word.title() if generator.random() < 0.3 else word for word in WORDS[:500]]
    targets = {
        "classify": [str("e" in word) for word in WORDS[:500]],
        "tag": [[str(character in "aeiou") for character in word] for word in WORDS[:500]],
        "translate": [[*word.upper()] for word in WORDS[:500]],
    }[task]
    options = {} if task == "classify" else {"target_separator": " "}
    pairs = list(zip(texts, targets, strict=True))
    model = charrnn.train(pairs=pairs, task=task, **options, **SMALL_OPTIONS, steps=60)
    queries = WORDS[500:550]
    for convert in (str.upper, str.title):
        assert model.top(map(convert, queries), 2) == model.top(queries, 2)


@pytest.mark.parametrize("task", SUPERVISED_TASKS)
def test_case_is_preserved_when_targets_depend_on_it(task):
    texts = [word.title() if index % 8 == 0 else word for index, word in enumerate(WORDS[:600])]
    targets = {
        "classify": [str(text.istitle()) for text in texts],
        "tag": [[str(character.isupper()) for character in text] for text in texts],
        "translate": [["name", "word"] if text.istitle() else ["word"] for text in texts],
    }[task]
    options = {} if task == "classify" else {"target_separator": " "}
    pairs = list(zip(texts, targets, strict=True))
    model = charrnn.train(pairs=pairs[:500], task=task, **options, **SMALL_OPTIONS, steps=150)
    assert compute_accuracy(model, pairs[500:]) > 0.95


def test_segmenter_preserves_case_of_rare_latin_names():
    generator = np.random.default_rng(0)
    characters = [chr(0x4E00 + offset) for offset in range(200)]
    rows = [
        ["".join(generator.choice(characters, size)) for size in generator.integers(1, 3, 30)]
        for _ in range(1500)
    ]
    for words in rows[::15]:
        words[5:5] = map(str.title, generator.choice(WORDS, 2))
    pairs = [("".join(words), " ".join(words)) for words in rows]
    model = charrnn.train(pairs=pairs, task="tag", **SMALL_OPTIONS, steps=1, val_frac=0)
    assert not model._model.metadata.normalization.folds_case


def test_case_folding_tagger_preserves_input_case():
    pairs = [(word, word.replace("e", "é").replace("o", "ø")) for word in WORDS[:500]]
    model = charrnn.train(pairs=pairs, task="tag", **SMALL_OPTIONS, steps=60)
    assert model.predict(["over", "Over", "OVER"]) == ["øvér", "Øvér", "ØVÉR"]
    assert model.evaluate([("OVER", "ØVÉR")])["symbol_accuracy"] == 1


def test_texts_of_unknown_characters_are_counted_in_one_warning(run_command):
    train_surname_model().save("m")
    input_path = write_file("lines", "Иванов\nRossini\\index\n王 明\nRossiné\\index")
    stderr = run_command("predict", "m", input_path, "--quiet").err
    assert stderr.count("2 of 4 texts consist mostly") == 1
    assert (
        "1 of 1 texts"
        in run_command("eval", "m", write_table("test.tsv", [("Иванов", "east")])).err
    )
    assert run_command("predict", "m", write_file("known", r"ROSSINI\index")).err == ""


def test_translator_generalizes_to_unseen_hangul_syllables():
    generator = np.random.default_rng(0)
    syllables = [chr(0xAC00 + 588 * initial + 28 * vowel) for initial, vowel in np.ndindex(8, 8)]
    unseen = syllables[::9]
    seen = [syllable for index, syllable in enumerate(syllables) if index % 9]

    def make_pair(text):  # each syllable gains a final consonant
        return text, "".join(chr(ord(syllable) + 4) for syllable in text)

    pairs = [make_pair("".join(generator.choice(seen, 2))) for _ in range(600)]
    model = charrnn.train(pairs=pairs, task="translate", **SMALL_OPTIONS, steps=300)
    test_pairs = [make_pair(first + second) for first in unseen for second in seen[:5]]
    assert compute_accuracy(model, test_pairs) > 0.7
    assert unicodedata.is_normalized("NFC", model.predict(unseen)[0])
