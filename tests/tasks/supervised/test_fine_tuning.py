"""Tests of fine-tuning with rehearsal."""

import math
from pathlib import Path

import numpy as np
import pytest

import charrnn
from charrnn import InMemory
from charrnn.data.tables.frames import convert_pairs
from charrnn.training.job import open_job
from tests.support.files import ROOT
from tests.support.tasks import (
    SMALL_OPTIONS,
    SUPERVISED_TASKS,
    WORDS,
    assign_random_labels,
    compute_accuracy,
    make_pairs,
    make_surname_pairs,
    train_accurate_model,
    train_surname_model,
    write_table,
)
from tests.support.training import train_until_yield

pytestmark = pytest.mark.usefixtures("use_one_thread")

LATIN_TO_GREEK = str.maketrans("abcdefghijklmnopqrstuvwxyz", "αβγδεζηθικλμνξοπρστυφχψωϊϋ")


def test_rehearsal_retains_old_labels_while_learning_new_label():
    base = train_surname_model()
    old_pairs = make_surname_pairs(WORDS[2000:2300])
    new_pairs = make_surname_pairs(WORDS[1200:2000], {"west": ("ez", "son")})
    tuned = charrnn.train(pairs=new_pairs[:500], init_from=base, epochs=4, threads=1)
    assert compute_accuracy(tuned, old_pairs) >= compute_accuracy(base, old_pairs) - 0.03 > 0.9
    assert compute_accuracy(tuned, new_pairs[500:]) > 0.9
    unrehearsed = charrnn.train(
        pairs=new_pairs[:500], init_from=base, epochs=4, rehearsal=0, threads=1
    )
    assert compute_accuracy(unrehearsed, old_pairs) < compute_accuracy(tuned, old_pairs) - 0.1


def test_validation_excludes_training_rows_of_base_model():
    pairs = assign_random_labels(WORDS, 10)
    base = charrnn.train(pairs=pairs[:600], task="classify", **SMALL_OPTIONS, epochs=2)
    tuned = charrnn.train(pairs=pairs[:1200], init_from=base, epochs=1, seed=1, rehearsal=0)
    assert tuned.info()["val_loss"] > math.log(10) - 0.1
    repeated = charrnn.train(pairs=pairs[:600], init_from=base, epochs=1, seed=1, rehearsal=0)
    assert repeated.info()["val_loss"] is None


@pytest.mark.parametrize("task", ["tag", "translate"])
def test_fine_tuning_learns_new_script_and_retains_old_script(task):
    base = train_accurate_model(task)
    old_pairs = make_pairs(task, WORDS[2000:2300])
    greek_words = [
        word.translate(LATIN_TO_GREEK) for word in WORDS if word.isascii() and len(word) < 6
    ]
    new_pairs = [(text, text.replace("ε", "ε·")) for text in greek_words]
    tuned = charrnn.train(pairs=new_pairs[:450], init_from=base, epochs=12, threads=1)
    assert compute_accuracy(tuned, old_pairs) >= compute_accuracy(base, old_pairs) - 0.03
    assert compute_accuracy(tuned, new_pairs[450:]) > 0.85


def test_fine_tuning_on_same_distribution_does_not_degrade_metrics():
    flips = np.random.default_rng(0).random(len(WORDS)) < 0.2
    pairs = [
        (word, "ab"[("e" in word) ^ flip]) for word, flip in zip(WORDS, flips.tolist(), strict=True)
    ]
    base = charrnn.train(pairs=pairs[:1500], task="classify", **SMALL_OPTIONS, epochs=6)
    tuned = charrnn.train(pairs=pairs[1500:1600], init_from=base, threads=1)
    base_metrics = base.evaluate(pairs[1600:])
    tuned_metrics = tuned.evaluate(pairs[1600:])
    assert tuned_metrics["accuracy"] > base_metrics["accuracy"] - 0.01
    assert tuned_metrics["nats"] < base_metrics["nats"] + 0.02


def test_fine_tuning_version_2_classifier_retains_accuracy():
    directory = ROOT / "tests/stored/version-2"
    base = charrnn.load(directory / "classify.safetensors")
    number_pairs = [(str(7919 * index), "number") for index in range(100)]
    tuned = charrnn.train(pairs=number_pairs[:60], init_from=base, threads=1)
    base_metrics = base.evaluate_files(directory / "labels.csv")
    tuned_metrics = tuned.evaluate_files(directory / "labels.csv")
    assert tuned_metrics["accuracy"] >= base_metrics["accuracy"] - 0.03
    assert compute_accuracy(tuned, number_pairs[60:]) > 0.9


def test_labelled_language_model_retains_old_labels():
    old_pairs = [(word, "short" if len(word) < 6 else "long") for word in WORDS[:2000]]
    base = charrnn.train(pairs=old_pairs[:1500], **SMALL_OPTIONS, epochs=8)
    new_pairs = [(str(7919 * index), "number") for index in range(600)]
    options = {"init_from": base, "epochs": 15, "threads": 1}
    rehearsed = charrnn.train(pairs=new_pairs[:500], **options)
    unrehearsed = charrnn.train(pairs=new_pairs[:500], rehearsal=0, **options)
    base_loss = base.evaluate(old_pairs[1500:]).nats_per_char
    rehearsed_increase = rehearsed.evaluate(old_pairs[1500:]).nats_per_char - base_loss
    unrehearsed_increase = unrehearsed.evaluate(old_pairs[1500:]).nats_per_char - base_loss
    assert rehearsed_increase < min(0.1, unrehearsed_increase / 2)
    assert rehearsed.evaluate(new_pairs[500:]).nats_per_char < 3


@pytest.mark.parametrize("task", SUPERVISED_TASKS)
def test_resumed_fine_tuning_is_bitwise_identical(run_command, task):
    train_accurate_model(task).save("base")
    input_paths = [str(write_table("rows.tsv", make_pairs(task)[2000:2450]))]
    options = {"init_from": "base", "steps": 12, "batch_size": 5, "threads": 2}
    train_until_yield(input_paths, options | {"output": "reference"}, None)
    train_until_yield(input_paths, options | {"output": "resumed"}, 5)
    run_command("train", "--resume", "resumed")
    assert Path("resumed").read_bytes() == Path("reference").read_bytes()
    assert charrnn.load("reference").info()["rehearsal"] >= 0.5


@pytest.mark.parametrize("task", SUPERVISED_TASKS)
def test_rank_batch_equals_shard_of_rehearsal_batch(task):
    source = convert_pairs(make_pairs(task)[2000:2020])
    options = {
        "init_from": InMemory(train_accurate_model(task)._model),
        "steps": 1,
        "batch_size": 8,
    }
    with open_job([source], options | {"val_frac": 0}) as job:
        run = job.run
        full_batch = job.batches.get_batch(3)
        assert run.metadata.training_config.rehearsal == 0.75
        for rows in (slice(0, 1), slice(1, 4), slice(4, 8)):
            rank_batch = job.task.build_batches(
                run.metadata, run.get_base_model(), rows, "cpu"
            ).get_batch(3)
            assert all(map(np.array_equal, rank_batch, full_batch.shard(rows)))
