"""Multi-label classification: input formats, outputs, metrics and fine-tuning."""

import json
from pathlib import Path

import numpy as np
import pytest

import charrnn
from charrnn.tasks.multilabel.task import HeldOutLabelSets
from tests.support.files import write_file
from tests.support.tasks import SMALL_FLAGS, SMALL_OPTIONS, WORDS
from tests.support.vector_tasks import list_labels, make_vector_pairs, train_vector_model

TEST_PAIRS = make_vector_pairs("label set", WORDS[1000:1200])


def test_formats_and_label_order_give_the_same_weights(run_command):
    pairs = [(word, [*list_labels(word), "word"]) for word in WORDS[:60]]
    contents = {
        "a.txt": [f"{text} __label__{' __label__'.join(labels)}" for text, labels in pairs],
        "a.jsonl": [json.dumps({"x": text, "y": labels[::-1] * 2}) for text, labels in pairs],
        "a.tsv": ["film\tgenres", *(f"{text}\t{' ; '.join(labels)};" for text, labels in pairs)],
    }
    weights = set()
    for name, lines in contents.items():
        flags = ["--target-separator", ";"] * (name == "a.tsv") + ["--val-frac", 0.1, "--force"]
        path = write_file(name, "\n".join(lines))
        result = run_command(
            "train", path, "--task", "classify", "--steps", 3, *flags, *SMALL_FLAGS
        )
        assert "warning" not in result.err
        model = charrnn.load("model.safetensors")
        assert sorted(model.info()["labels"]) == ["has-a", "has-s", "has-t", "word"]
        weights.add(model._model.parameters.flat.tobytes())
    assert len(weights) == 1


def test_metrics_match_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    model = train_vector_model("label set")
    pairs = [*TEST_PAIRS, ("toast", ["unseen"]), ("ill", ["has-a", "has-s"])]
    texts, expected = zip(*pairs, strict=True)
    names = [*model.info()["labels"], "unseen"]
    matrices = [
        [[name in labels for name in names] for labels in rows]
        for rows in (expected, model.predict(texts))
    ]
    results = model.evaluate(pairs)
    assert results["micro_f1"] == pytest.approx(metrics.f1_score(*matrices, average="micro"))
    assert results["macro_f1"] == pytest.approx(metrics.f1_score(*matrices, average="macro"))
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(*matrices))
    hits = [
        row[0].text in labels for row, labels in zip(model.top(texts, 1), expected, strict=True)
    ]
    assert results["precision_at_1"] == pytest.approx(np.mean(hits))
    assert results["micro_f1"] > 0.95


def test_predict_writes_labels_above_the_threshold(run_command):
    train_vector_model("label set").save("m")
    path = write_file("texts.txt", "rests\nwill\n")

    def run_predict(*flags):
        return run_command("predict", "m", path, *flags).out.split("\n")[:-1]

    first_line, second_line = run_predict()
    assert (sorted(first_line.split("\t")), second_line) == (["has-s", "has-t"], "")
    assert [line.count("\t") for line in run_predict("--min-probability", 0)] == [2, 2]
    assert [len(json.loads(line)["answers"]) for line in run_predict("--format", "jsonl")] == [2, 0]
    assert [line.split("\t")[0] for line in run_predict("--top", 1)] == ["rests", "will"]
    assert run_predict("--append")[1].startswith(f'"rests","{first_line}",')
    rows = '{"text": "rests", "target": ["has-t", "has-s"]}\n{"text": "rests", "target": []}\n'
    errors = run_command("eval", "m", write_file("rows.jsonl", rows), "--errors").out
    assert errors.count("\n") == 2 and '\n2,"rests","",' in errors
    assert "micro f1" in run_command("eval", "m", Path("rows.jsonl")).out


def test_min_probability_replaces_the_threshold(run_command):
    model = train_vector_model("label set")
    model.save("m")
    # The improbable third label makes the set less probable than any of its labels.
    limit = float(model.predict_proba(["rests"]).min()) * 0.9999
    output = run_command("predict", "m", write_file("a.txt", "rests\n"), "--min-probability", limit)
    assert output.out.count("\t") == 2


def test_threshold_maximizes_micro_f1():
    # Calibrated labels: 200 with probability 0.3 are worth predicting, and 400 with 0.1 are not.
    probabilities = np.repeat([0.3, 0.1], [200, 400])
    targets = (np.arange(600) % 10 < 10 * probabilities).astype(np.float32)[:, None]
    logits = np.log(probabilities / (1 - probabilities)).astype(np.float32)[:, None]
    terms = np.dstack([logits, logits, np.ones_like(logits)])
    held_out = HeldOutLabelSets(terms, targets, np.arange(600), np.zeros(600, np.float32))
    assert 0.25 < held_out.fit_weights(np.float32([0.5, 0.5, 0, 0.5]))[3] <= 0.3


def test_hundreds_of_labels_keep_only_associated_ngram_weights():
    pairs = [(f"{word} {filler}", [word]) for word in WORDS[:260] for filler in ("the", "of", "in")]
    options = {"target_separator": ",", "steps": 1, "val_frac": 0.05}
    model = charrnn.train(pairs=pairs, task="classify", **SMALL_OPTIONS, **options)
    assert model.evaluate([(f"{word} at", [word]) for word in WORDS[:260]])["precision_at_1"] > 0.9
    # The n-grams of the fillers occur with every label, and are associated with none.
    row_lengths = np.diff(model._model.statistics["ngrams.offsets"])
    assert row_lengths.min() == 1 and row_lengths.max() < 60


def test_label_of_one_row_is_not_stored_unless_requested(run_command):
    lines = [f"__label__word __label__size-{len(word) % 2} {word}" for word in WORDS[:60]]
    path = write_file("a.txt", "\n".join([*lines, "__label__word __label__hunter2 password"]))
    flags = "--task", "classify", "--steps", 2, "--val-frac", 0.1, "--force", *SMALL_FLAGS
    assert "removed labels from 1 of 61 rows" in run_command("train", path, *flags).err
    run_command("train", "--resume", "model.safetensors", "--steps", 3)
    assert charrnn.load("model.safetensors").metadata.labels.counts[0] == 61
    assert b"hunter2" not in Path("model.safetensors").read_bytes()
    run_command("train", path, *flags, "--keep-unique-labels", "--target-separator", ",")
    assert "hunter2" in charrnn.load("model.safetensors").info()["labels"]


def test_labels_keep_their_type():
    pairs = [(word, [len(word), 0]) for word in WORDS[:40]]
    model = charrnn.train(pairs=pairs, task="classify", **SMALL_OPTIONS, steps=2)
    assert model.predict(["word"])[0][0] == 0


def test_fine_tuning_adds_a_label_and_retains_the_others():
    pairs = [(str(7919 * n), ["number"]) for n in range(100)]
    base = train_vector_model("label set")
    tuned = charrnn.train(pairs=pairs, init_from=base, steps=60, val_frac=0.1, threads=1)
    assert tuned.predict(["123456"]) == [["number"]]
    assert tuned.evaluate(TEST_PAIRS)["micro_f1"] > 0.9


def test_unsupported_combinations_are_errors():
    model = charrnn.train(pairs=[("a", ["x"]), ("b", ["y"])], task="classify", steps=1)
    pairs = [("a", ["x", "y"]), ("b", ["x"])]
    with pytest.raises(charrnn.InputError, match="the row has several labels"):
        model.evaluate(pairs)
    with pytest.raises(charrnn.SettingError, match="needs one label for each row"):
        charrnn.train(pairs=pairs, task="classify", class_weight="balanced")
    with pytest.raises(charrnn.SettingError, match="label_smoothing= applies to a softmax"):
        charrnn.train(pairs=pairs, task="classify", label_smoothing=0.1)
