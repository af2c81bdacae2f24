"""End-to-end tests of classification, tagging, translation and label-conditioned generation."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import charrnn
from charrnn.tasks.tag import predictor as tag_predictor
from charrnn.tasks.translate.metrics import compute_edit_distance
from tests.support.files import read_log, write_file
from tests.support.processes import kill_on_timeout, start_subprocess
from tests.support.tasks import (
    SUPERVISED_TASKS,
    TASK_VARIANTS,
    WORDS,
    make_pairs,
    train_accurate_model,
    train_small_model,
    write_table,
)
from tests.support.training import train_until_yield

pytestmark = pytest.mark.usefixtures("use_one_thread")


@pytest.mark.parametrize("task", SUPERVISED_TASKS)
def test_model_learns_task_and_commands_match_python_api(run_command, task):
    model = train_accurate_model(task)
    model.save("m")
    test_pairs = make_pairs(task, WORDS[2000:2300])
    test_path = write_table("test.tsv", test_pairs)
    metrics = model.evaluate(test_pairs)
    assert metrics["accuracy"] > 0.9
    assert metrics["examples"] == 300
    assert run_command("eval", "m", test_path, "--format", "json").rows == [metrics]
    assert f"{metrics['accuracy']:.4f}" in run_command("eval", "m", test_path).out

    texts = [test_pairs[0][0], "", test_pairs[1][0], " "]
    input_path = write_file("lines", "\ufeff" + "\r\n".join(texts))
    predictions = model.predict(texts)
    assert run_command("predict", "m", input_path).out.split("\n") == [*predictions, ""]
    assert predictions[1::2] == ["", ""]
    assert pickle.loads(pickle.dumps(model)).predict(texts) == predictions
    assert model.predict(texts, device="numpy") == predictions

    candidates = model.top(texts, 2)[0]
    assert candidates[0].text == predictions[0]
    assert sum(candidate.probability for candidate in candidates) <= 1 + 1e-6
    rows = run_command("predict", "m", input_path, "--top", 2, "--format", "jsonl").rows
    candidate_texts = [candidate.text for candidate in candidates]
    assert [entry["text"] for entry in rows[0]["answers"]] == candidate_texts
    assert rows[1]["answers"] == []
    expected_line = f"{texts[0]}\t{candidates[0].probability:.4g}\t{predictions[0]}\n"
    assert run_command("predict", "m", input_path, "--top", 2).out.startswith(expected_line)
    assert f"task           {task}" in run_command("info", "m").out


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_prediction_is_independent_of_batching(variant):
    model = train_small_model(variant)
    texts = [*WORDS[700:760], "x" * 300, "é"]
    expected = [model.top([text], 3, threads=1)[0] for text in texts]
    assert model.top(texts, 3, threads=2) == expected


@pytest.mark.parametrize("variant", [*SUPERVISED_TASKS, "labelled"])
def test_resumed_run_is_bitwise_identical_and_detects_changed_input(run_command, variant):
    pairs = make_pairs(variant)[:600]
    input_paths = [str(write_table("rows.tsv", pairs))]
    options = TASK_VARIANTS.get(variant, {"label_column": "2"})
    options = options | {"hidden": 12, "steps": 60, "dropout": 0.2, "batch_size": 7, "threads": 2}
    train_until_yield(input_paths, options | {"output": "reference", "log": "reference.log"}, None)
    train_until_yield(input_paths, options | {"output": "resumed", "log": "resumed.log"}, 25)
    run_command("train", "--resume", "resumed")
    assert Path("resumed").read_bytes() == Path("reference").read_bytes()
    assert read_log("resumed.log") == read_log("reference.log")

    write_table("rows.tsv", [*pairs[:-1], (pairs[-1][0], WORDS[599] + "s")])
    result = run_command("train", "--resume", "resumed", status=1)
    assert "rows.tsv is new or has changed" in result.err


def test_defaults_learn_100_examples_and_fine_tuning_adds_label(run_command):
    training_path = write_table("few.tsv", make_pairs("classify")[:100])
    run_command("train", training_path, "--task", "classify", "-o", "m")
    test_pairs = make_pairs("classify", WORDS[500:700])
    assert charrnn.load("m").evaluate(test_pairs)["accuracy"] > 0.95

    number_pairs = [(str(7 * index**2), "number") for index in range(90)]
    run_command(
        "train", write_table("more.tsv", number_pairs[:60]), "--init-from", "m", "-o", "tuned"
    )
    tuned_model = charrnn.load("tuned")
    assert tuned_model.info()["labels"] == ["loud", "soft", "number"]
    assert tuned_model.evaluate(number_pairs[60:])["accuracy"] > 0.9
    assert tuned_model.evaluate(test_pairs)["accuracy"] > 0.9


@pytest.mark.parametrize("task", ["tag", "translate"])
def test_fine_tuning_learns_new_tags_and_tokens(run_command, task):
    train_accurate_model(task).save("m")
    pairs = [(text, target + "!") for text, target in make_pairs(task)]
    run_command("train", write_table("more.tsv", pairs[:300]), "--init-from", "m", "-o", "tuned")
    assert charrnn.load("tuned").evaluate(pairs[2000:2100])["accuracy"] > 0.8


def test_probabilities_are_calibrated_under_label_noise(run_command):
    flips = (np.random.default_rng(0).random(len(WORDS)) < 0.25).tolist()
    pairs = [(word, "ab"[(word[0] < "m") ^ flip]) for word, flip in zip(WORDS, flips, strict=True)]
    model = charrnn.train(pairs=pairs[:3000], task="classify", hidden=32, epochs=10)
    confidence = np.mean([prediction.probability for (prediction,) in model.top(WORDS[3000:], 1)])
    assert confidence == pytest.approx(model.evaluate(pairs[3000:])["accuracy"], abs=0.05)
    model.save("m")
    input_path = write_file("lines", "zeal\n")
    assert run_command("predict", "m", input_path, "--min-probability", 0.99).out == "\n"


def test_classifier_metrics_include_precision_recall_and_confusions():
    pairs = [("AB", "loud"), ("CD", "soft"), ("ef", "soft"), ("gh", "new")]
    metrics = train_accurate_model("classify").evaluate(pairs)
    by_label = {row["label"]: row for row in metrics["labels"]}
    assert metrics["accuracy"] == 0.5
    assert metrics["macro_f1"] == pytest.approx((2 / 3 + 0.5) / 3)
    assert (by_label["loud"]["precision"], by_label["loud"]["recall"]) == (0.5, 1)
    assert by_label["soft"]["confused_with"] == [{"label": "loud", "examples": 1}]


def test_translation_is_correct_if_it_matches_any_reference():
    pairs = [("lord", "no"), ("lord", "ordlay"), ("king", "ingka")]
    metrics = train_accurate_model("translate").evaluate(pairs)
    assert metrics["examples"] == 2
    assert metrics["accuracy"] == 0.5
    assert metrics["symbol_error_rate"] == 1 / 11
    assert compute_edit_distance("kitten", "sitting") == 3


def test_unknown_characters_are_copied_to_output():
    tagger = train_accurate_model("tag")
    assert tagger.predict(["  日本 théè\U0001f600 with "]) == ["  日本 T-héè\U0001f600 wiT-h "]
    translator = train_accurate_model("translate")
    assert translator.predict(["maßer", "sørd"]) == ["aßermay", "ørdsay"]


def test_tagging_long_line_in_chunks_matches_single_pass(monkeypatch):
    model = train_accurate_model("tag")
    text = "".join(WORDS[:500])
    (chunked_prediction,) = model.predict([text])
    assert chunked_prediction.count("T-h") >= 0.9 * text.count("th") > 10
    monkeypatch.setattr(tag_predictor, "CHUNK_LENGTH", 10**6)
    assert model.predict([text]) == [chunked_prediction]


@pytest.mark.usefixtures("use_one_fold")
def test_target_separator_delimits_tags_and_tokens():
    pairs = [
        (word, " ".join("V" if letter in "aeiou" else "CC" for letter in word))
        for word in WORDS[:400]
    ]
    model = charrnn.train(pairs=pairs, task="tag", target_separator=" ", hidden=16)
    assert model.predict(["queen"]) == ["CC V V V CC"]
    assert model.evaluate([("lord", ["CC", "V", "CC", "V"])])["symbol_accuracy"] == 0.75
    model = charrnn.train(pairs=pairs, task="translate", target_separator=" ", hidden=32, epochs=60)
    assert model.predict(["lord"]) == ["CC V CC CC"]


@pytest.mark.usefixtures("use_one_fold")
def test_restoration_trains_on_clean_text_and_preserves_existing_marks(run_command):
    choose = np.random.default_rng(0).choice
    lines = [
        f"{choose(['Zoé', 'Il', 'Éric'])} {choose(['était', 'va', 'reste'])} "
        f"à {choose(['Paris', 'Nîmes'])}, déjà."
        for _ in range(300)
    ]
    clean_path = write_file("clean.txt", "\n".join(lines))
    flags = "--restore", "accents,case,punctuation", "--hidden", 24
    run_command("train", clean_path, *flags, "-o", "m")
    input_path = write_file("lines", "eric etait a paris deja\nzoe VA a nîmes; deja!\n")
    expected_output = "Éric était à Paris, déjà.\nZoé VA à Nîmes; déjà!\n"
    assert run_command("predict", "m", input_path).out == expected_output
    assert run_command("eval", "m", clean_path, "--format", "json").rows[0]["accuracy"] == 1


def test_language_model_conditions_on_label(run_command, run_failing_command):
    pairs = make_pairs("classify")[:1500]
    csv_rows = "".join(f"{text},{label}\n" for text, label in pairs)
    table_path = write_file("rows.csv", "Word,Voice\n" + csv_rows)
    column_flags = "--column", "word", "--label-column", "voice"
    run_command("train", table_path, *column_flags, "--hidden", 48, "--epochs", 5, "-o", "m")
    words = run_command("sample", "m", "--label", "SOFT", "-n", 5000, "--seed", 1).out.split()
    assert np.mean([word.islower() for word in words]) > 0.9

    arguments = "sample", "m", "--seed", 1, "--format", "jsonl", "--unique"
    samples = run_command(*arguments, "-n", 900).rows
    assert np.mean([row["label"] == "loud" for row in samples]) == pytest.approx(2 / 3, abs=0.05)
    assert np.mean([row["text"].isupper() == (row["label"] == "loud") for row in samples]) > 0.9
    assert len({row["text"] for row in samples}) == 900
    assert run_command(*arguments, "-n", 5).rows == samples[:5]

    model = charrnn.load("m")
    (metrics,) = run_command("eval", "m", table_path, "--format", "json").rows
    assert metrics["nats_per_char"] == pytest.approx(model.evaluate(pairs).nats_per_char)
    soft_loss = model.score("lord", label="soft").nats_per_char
    assert soft_loss < model.score("lord", label="loud").nats_per_char - 1

    greedy_flags = "--unique", "--temperature", 0, "--seed", 1
    result = run_command("sample", "m", "-n", 99, *greedy_flags, status=1)
    assert result.out
    assert f"found only {len(result.out.split())} of 99" in result.err
    assert "nearest are soft" in run_failing_command("sample", "m", "--label", "sotf", status=2)
    assert "--label" in run_command("export", "m", status=2).err


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("a\tx\nb\tx\n", "--task classify", "line 1: this and every other row has the label 'x'"),
        ("a x\nb y\n", "--task translate", "line 1: the row ends before column 2"),
        ("a\tA\nxyz\tMOTS INCONNUS\n", "--task tag", "line 2: the target is too unlike"),
        (
            "ab\tx,y\nabc\tx,y\n",
            "--task tag --target-separator ,",
            "line 2: there are 2 tags for 3",
        ),
        ("a\ta\nb\tb\n", "--task tag", "nothing to learn"),
        (
            f"a\tb\n{'a' * 501}\tb\n",
            "--task translate",
            "line 2: a text or its translation is longer",
        ),
    ],
)
def test_invalid_example_error_names_cause(run_failing_command, content, flags, cause):
    assert cause in run_failing_command("train", write_file("rows.tsv", content), *flags.split())


def test_unsupported_inputs_and_options_are_rejected(run_command, run_failing_command, prose_path):
    train_accurate_model("translate").save("m")
    result = run_command("predict", "m", write_file("long", "lord\n" + "a" * 501), status=1)
    assert result.out == "ordlay\n"
    assert "long, line 2 has over 500" in result.err
    for arguments, expected_text in (
        (("sample", "m"), "predict"),
        (("predict", "m", prose_path, "--blank", "_"), "language models"),
        (("train", prose_path, "--attention", "none"), "--task translate"),
        (("train", prose_path, "--init-from", "m", "--task", "tag"), "--task"),
    ):
        assert expected_text in run_failing_command(*arguments, status=2)


def test_predict_writes_each_line_before_stdin_closes(run_command):
    train_accurate_model("classify").save("m")
    process = start_subprocess("predict", "m", bufsize=0)
    with kill_on_timeout(process), process:
        for line, expected_line in ((b"ONE\n", b"loud\n"), (b"\n", b"\n"), (b"two\n", b"soft\n")):
            process.stdin.write(line)
            assert process.stdout.readline() == expected_line
