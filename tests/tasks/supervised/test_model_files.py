"""Tests of what a supervised model's file stores, and of its validation on loading."""

from pathlib import Path

import numpy as np
import pytest

import charrnn
from charrnn import cli
from charrnn.model.model import Model
from tests.support.files import write_file
from tests.support.model_files import read_model_file, walk_json, write_model_file
from tests.support.ngrams import compute_key
from tests.support.tasks import (
    SMALL_FLAGS,
    SMALL_OPTIONS,
    SUPERVISED_TASKS,
    WORDS,
    assign_random_labels,
    train_small_model,
    train_surname_model,
    write_table,
)

SECRET = "Xk7-hunter2-Q9"


@pytest.mark.parametrize(
    "flags",
    ["--task classify", "--task tag", "--task translate", "--task translate --target-separator ,"],
)
def test_model_file_omits_strings_unique_to_one_row(run_command, flags):
    pairs = [(f"my {word} is", f"my {word} is, shared") for word in WORDS[:100]]
    secret_pair = "my key is", f"my key is, {SECRET}"
    if flags == "--task classify":
        pairs = assign_random_labels(WORDS[:100], 2)
        secret_pair = f"my key is {SECRET}", "0"
    table_path = write_table("rows.tsv", [*pairs, secret_pair, secret_pair])
    run_command(
        "train", table_path, *flags.split(), *SMALL_FLAGS, "--steps", 2, "--val-frac", 0, "-o", "m"
    )
    file_contents = [Path("m").read_bytes(), Path("m.resume").read_bytes()]
    assert not any(b"hunter" in content for content in file_contents)
    if flags.endswith(("tag", ",")):  # a tag or token that several rows share is stored
        assert b"shared" in file_contents[0]
    statistics = Model.load("m").statistics
    keys = {*statistics["inputs.counts"][:, 0].tolist(), *statistics.get("ngrams.keys", ())}
    assert keys.isdisjoint(map(compute_key, ["7-", "r2", "2-", "q9", "-hun", "key is"]))
    assert compute_key("e") in keys or compute_key("my") in keys


@pytest.mark.parametrize("flags", ["--task classify", "--column 1 --label-column 2"])
def test_model_file_omits_label_unique_to_one_row(run_command, flags):
    pairs = [*assign_random_labels(WORDS[:100], 2), *[("login", SECRET)] * 2, ("short", "n/a")]
    arguments = write_table("rows.tsv", pairs), *flags.split(), *SMALL_FLAGS, "--val-frac", 0
    summary = run_command("train", *arguments, "--steps", 2, "-o", "m").err
    assert "skipped 2 of 103 rows" in summary and "rows.tsv, line 101" in summary
    run_command("train", "--resume", "m", "--steps", 3)
    assert not any(b"hunter" in Path(name).read_bytes() for name in ("m", "m.resume"))
    assert "hunter" not in summary and "n/a" in charrnn.load("m").info()["labels"]


@pytest.mark.parametrize("flags", ["--task classify", "--column 1 --label-column 2"])
def test_model_file_omits_label_unique_to_one_validation_row(run_command, flags):
    pairs = assign_random_labels(WORDS[:150], 2)
    val_path = write_table("val.tsv", [*pairs[100:], ("login", SECRET)])
    arguments = write_table("rows.tsv", pairs[:100]), *flags.split(), *SMALL_FLAGS
    run_command("train", *arguments, "--val", val_path, "--steps", 2, "-o", "m")
    run_command("train", "--resume", "m", "--steps", 3)
    assert not any(b"hunter" in Path(name).read_bytes() for name in ("m", "m.resume"))


def test_column_of_unique_labels_needs_keep_unique_labels(run_command, run_failing_command):
    labels = [f"{SECRET}{index}" for index in [*range(97), 0, 1, 2]]
    table_path = write_table("rows.tsv", list(zip(WORDS[:100], labels, strict=True)))
    arguments = "train", table_path, "--task", "classify", *SMALL_FLAGS, "--steps", 2, "-o", "m"
    assert "94 of 100 rows" in run_failing_command(*arguments) and not Path("m").exists()
    run_command(*arguments, "--val-frac", 0.2, "--keep-unique-labels")
    run_command("train", "--resume", "m", "--steps", 3)
    assert set(charrnn.load("m").info()["labels"]) == set(labels)


@pytest.mark.parametrize("task", ["generate", "tag", "translate"])
def test_keep_unique_labels_is_rejected_without_labels(run_failing_command, task):
    arguments = write_file("lines", "word\n"), "--task", task, "--keep-unique-labels"
    message = run_failing_command("train", *arguments, status=2)
    assert "--keep-unique-labels needs labels" in message


def test_unique_labels_are_learned_when_rare_labels_recur():
    labels = [f"topic {index}" for index in np.random.default_rng(0).integers(77, size=100)]
    pairs = list(zip(WORDS[:100], labels, strict=True))
    model = charrnn.train(pairs=pairs, task="classify", **SMALL_OPTIONS, steps=2, val_frac=0)
    assert set(model.info()["labels"]) == set(labels)


def test_summary_locates_memorized_translation_target(run_command):
    secret_rows = [("login", f"{SECRET}+{SECRET[::-1]}")] * 30
    table_path = write_table("rows.tsv", [(word, word) for word in WORDS[:100]] + secret_rows)
    flags = "--task", "translate", *SMALL_FLAGS, "--val-frac", 0, "--force"
    summary = run_command("train", table_path, *flags, "--steps", 300).err
    assert "30 of 130 training rows checked. The longest is in rows.tsv, line 1" in summary
    assert "hunter" not in summary
    assert "text lacks: 0 of" in run_command("train", table_path, *flags, "--steps", 1).err


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("ngrams.labels", lambda values: values + 3),
        ("ngrams.offsets", lambda values: values[::-1].copy()),
        ("ngrams.offsets", lambda values: values * 2),
        ("ngrams.keys", np.zeros_like),
        ("ngrams.scales", lambda values: values[1:]),
        ("ngrams.bias", lambda values: values[None]),
        ("ngrams.weights", lambda values: values * 1e30),
        ("inputs.counts", lambda values: values[:, :2].copy()),
        ("inputs.bits", lambda values: values[1:]),
        ("calibration.scale", np.zeros_like),
    ],
)
def test_load_rejects_malformed_statistics(run_failing_command, name, corrupt):
    train_surname_model().save("m")
    fields, tensors = read_model_file("m")
    write_model_file("m", fields, tensors | {name: corrupt(tensors[name])})
    assert "is damaged" in run_failing_command("info", "m")


def test_corrupted_metadata_field_never_crashes_predict(run_command):
    corrupt_values = None, 0, 2**63, "", "\0", "tag", "classify", "translate", "forward", "x", []
    input_path = str(write_file("lines", "the word\n"))
    statuses = set()
    for task in SUPERVISED_TASKS:
        train_small_model(task).save("m")
        fields, tensors = read_model_file("m")
        task_fields = {name: fields[name] for name in ("problem", "labels", "bigrams", "text")}
        for node, key in walk_json(task_fields):
            original_value = node[key]
            for value in corrupt_values:
                node[key] = value
                write_model_file("m", fields, tensors)
                statuses.add(cli.run_cli(["predict", "m", input_path]))
            node[key] = original_value
    assert statuses >= {0, 1}
