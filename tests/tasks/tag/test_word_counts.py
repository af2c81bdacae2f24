"""Tests of a tagger's counts of tags by word and word pair."""

import math
from functools import cache

import numpy as np
import pytest

import charrnn
from charrnn.api.operations import open_predictor
from charrnn.tasks.tag.word_counts import WordCounter
from tests.support.files import read_python_snippets
from tests.support.model_files import read_model_file, write_model_file
from tests.support.tasks import SMALL_FLAGS, SMALL_OPTIONS, WORDS, compute_accuracy, write_table

SECRET = "xk7-hunter2-q9"


def make_word_pair_rows(row_count, words=WORDS[100:160], seed=0):
    """Return rows in which each word pair determines whether its first word is capitalized."""
    words = [word for word in words if word.isascii()]
    generator = np.random.default_rng(0)
    phrases = [
        f"{word.title() if generator.random() < 0.5 else word} {next_word}"
        for word in words
        for next_word in generator.choice(words, 4, replace=False)
    ]
    choices = np.random.default_rng(seed).choice(phrases, (row_count, 3))
    return [(line.lower(), line) for line in map(", ".join, choices)]


@cache
def train_word_pair_model():
    pairs = make_word_pair_rows(600) + [(f"{SECRET} {SECRET}",) * 2] * 2
    return charrnn.train(pairs=pairs, task="tag", **SMALL_OPTIONS, steps=60)


def test_tagger_learns_tags_that_depend_on_word_pairs():
    model = train_word_pair_model()
    pairs = make_word_pair_rows(200, seed=1)
    texts = [text for text, _ in pairs[:5]]
    assert compute_accuracy(model, pairs) > 0.9
    assert model.predict(texts) == [model.predict([text])[0] for text in texts]


def test_word_counts_omit_words_unique_to_one_row():
    model = train_word_pair_model()._model
    counter = WordCounter(model.metadata)
    stored_keys = model.statistics["words.counts"][:, 0]
    secret_keys, shared_keys = (
        counter.compute_keys(counter.encode_texts([text]))[0]
        for text in (SECRET, make_word_pair_rows(1)[0][0])
    )
    assert np.isin(shared_keys, stored_keys).all()
    assert not np.isin(secret_keys[:-1], stored_keys).any()


@pytest.mark.parametrize("options", [{}, {"val_frac": 0}])
def test_fine_tuning_preserves_word_counts(options):
    base = train_word_pair_model()
    old_pairs = make_word_pair_rows(200, seed=1)
    new_pairs = make_word_pair_rows(600, WORDS[200:260])
    new_pairs[0] = "\t!é", "\t!É"  # extends the vocabulary
    tuned = charrnn.train(pairs=new_pairs[:500], init_from=base, epochs=2, threads=1, **options)
    assert compute_accuracy(tuned, old_pairs) >= compute_accuracy(base, old_pairs) - 0.03
    assert compute_accuracy(tuned, new_pairs[500:]) > 0.8


def test_resuming_preserves_word_counts(run_command):
    table_path = write_table("rows.tsv", make_word_pair_rows(600))
    run_command("train", table_path, "--task", "tag", *SMALL_FLAGS, "--steps", 30, "-o", "m")
    run_command("train", "--resume", "m", "--steps", 60)
    assert compute_accuracy(charrnn.load("m"), make_word_pair_rows(200, seed=1)) > 0.9
    assert "validation.words.counts" not in read_model_file("m")[1]


def test_word_counts_are_not_stored_unless_they_lower_the_loss():
    generator = np.random.default_rng(0)
    texts = list(map(" ".join, generator.choice(WORDS[100:300], (500, 3))))
    pairs = [(text, generator.choice(["a", "b"], len(text)).tolist()) for text in texts]
    model = charrnn.train(pairs=pairs, task="tag", target_separator=" ", **SMALL_OPTIONS, steps=5)
    assert "words.counts" not in model._model.statistics
    assert model.info()["val_loss"] > math.log(2) - 0.01


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("words.counts", lambda values: values + np.uint32([0, 100, 0])),
        ("words.counts", lambda values: values[::-1].copy()),
        ("words.counts", lambda values: values.repeat(2, axis=0)),
        ("words.counts", lambda values: values[:, :2].copy()),
        ("words.counts", lambda values: values[:0]),
        ("words.counts", lambda values: values.astype(np.float32)),
        ("words.counts", np.ravel),
        ("words.scale", np.zeros_like),
        ("words.scale", lambda values: values[None]),
    ],
)
def test_load_rejects_malformed_word_tensors(run_failing_command, name, corrupt):
    train_word_pair_model().save("m")
    fields, tensors = read_model_file("m")
    write_model_file("m", fields, tensors | {name: corrupt(tensors[name])})
    message = run_failing_command("info", "m")
    assert "is damaged" in message and name in message


def test_onnx_graph_includes_word_counts(run_command):
    pytest.importorskip("onnxruntime")
    model = train_word_pair_model()
    model.save("m")
    run_command("export", "m")
    namespace = {}
    exec("\n".join(read_python_snippets("export.md")[1:-1]), namespace)
    texts = [text for text, _ in make_word_pair_rows(5, seed=1)]
    texts += [f" {texts[0]}", texts[1].replace(" ", "  "), f"{texts[2]}☃ 7.", "a"]
    assert list(map(namespace["tag"], texts)) == model.predict(texts)
    with open_predictor(model._model, {}) as predictor:
        results = predictor.compute_target_logits(texts, texts)
    for text, (expected, _) in zip(texts, results, strict=True):
        logits = namespace["compute_logits"](text)
        np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=2e-4)
