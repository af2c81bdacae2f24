"""`train`, `load` and `LanguageModel`."""

import copy
import pickle
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import charrnn
from charrnn.model.model import Model
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, read_log, read_python_snippets, write_file

TINY_OPTIONS = {"hidden": 16, "steps": 8}


def test_documented_example_runs(run_command, prose_path, capfdbinary):
    write_file("book.txt", prose_path.read_text())
    exec("".join(read_python_snippets("python.md")).replace('"1m"', '"1s"'), {})
    assert capfdbinary.readouterr().out.startswith(b"It was")


def test_train_matches_command_without_side_effects(run_command, prose_path, capfdbinary):
    handlers = [
        signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
    ]
    text = prose_path.read_text()
    models = [
        charrnn.train(prose_path, **TINY_OPTIONS),
        charrnn.train(text=text.replace("\n", "\r\n"), hidden=np.int64(16), steps="8"),
        charrnn.train(text=[text.encode("utf-16")], encoding="utf-16", **TINY_OPTIONS),
    ]
    assert capfdbinary.readouterr() == (b"", b"") and not list(Path().iterdir())
    assert handlers == [
        signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
    ]
    run_command("train", prose_path, "--hidden", 16, "--steps", 8)
    for model in models:
        model.save("saved")
        assert Path("saved").read_bytes() == Path("model.safetensors").read_bytes()


def test_run_on_in_memory_text_resumes(run_command):
    charrnn.train(text=SHAKESPEARE_TEXT[:999], output="m", **TINY_OPTIONS)
    assert charrnn.train(text=SHAKESPEARE_TEXT[:999], resume="m", steps=12).info()["step"] == 12


def test_samples_and_scores_match_commands(run_command, prose_path, prose_model, words_model):
    model = charrnn.load(prose_model)
    text = model.sample(prime="To", length=3000, seed=1, top_k=9)
    assert (
        text + "\n"
        == run_command(
            "sample", prose_model, "--prime", "To", "--length", 3000, "--seed", 1, "--top-k", 9
        ).out
    )
    assert "".join(islice(model.stream("To", length=-1, seed=1, top_k=9), 3)).startswith(text)
    assert (
        charrnn.load(words_model).samples(5, seed=1)
        == run_command("sample", words_model, "-n", 5, "--seed", 1).out.split()
    )

    expected = run_command("eval", prose_model, prose_path, "--format", "json").rows[0]
    assert (
        asdict(model.score(prose_path.read_text()))
        == asdict(model.score_files(prose_path))
        == expected
    )
    scores = model.score_each(["To be", "", "cafe\u0301"])
    assert scores == pytest.approx(
        [model.score("To be").bits_per_char, 0, model.score("café").bits_per_char]
    )
    # `score` treats a string as a text, even if it is an existing path.
    assert model.score(str(prose_path)).chars == len(str(prose_path))


@pytest.mark.parametrize("text", ["", "t", "thin"])
def test_predict_returns_sorted_full_distribution(words_model, text):
    probabilities = charrnn.load(words_model).predict(text)
    stored_model = Model.load(words_model)
    symbols = stored_model.metadata.vocabulary.symbols
    expected = np.exp(
        oracle.compute_sequence_log_probabilities(stored_model, map(symbols.index, text))[-1]
    )
    assert probabilities == pytest.approx(
        dict(zip([charrnn.UNKNOWN, charrnn.END, *symbols[2:]], expected, strict=True)), abs=1e-6
    )
    assert list(probabilities.values()) == sorted(probabilities.values(), reverse=True)


def test_state_copies_advance_independently(prose_model):
    model = charrnn.load(prose_model)
    state = model.state(SHAKESPEARE_TEXT[:3000])
    for state_copy in (state.copy(), copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        assert state_copy.advance("t").advance("").advance("h") is state_copy
        assert state_copy.predict() == pytest.approx(
            model.predict(SHAKESPEARE_TEXT[:3000] + "th"), abs=1e-5
        )
    assert state.predict() == model.predict(SHAKESPEARE_TEXT[:3000])


def test_scores_are_conditioned_on_context(prose_model, words_model, monkeypatch):
    monkeypatch.setattr("charrnn.scoring.prefixes.LEVEL_OVERHEAD_FLOPS", 1)
    for path, terminator in ((prose_model, "\n"), (words_model, "")):
        model = charrnn.load(path)
        texts = ["ng", "nd", "ng", "ne"]
        expected = [
            oracle.compute_nats(Model.load(path), f"ki{text}{terminator}", end=not terminator)[2:]
            for text in texts
        ]
        for context in ("ki", model.state("k").advance("i")):
            bits = [row.bits for row in model.rows(texts, context=context)]
            np.testing.assert_allclose(np.log(2) * np.array(bits), expected, atol=1e-4)
            scores = model.score_each([text + terminator for text in texts], context)
            assert scores == pytest.approx(np.mean(bits, axis=1), abs=1e-5)
            assert model.score("ng" + terminator, context).bits_per_char == pytest.approx(scores[0])
    with pytest.raises(charrnn.SettingError, match="another model"):
        charrnn.load(prose_model).score("a", context)


@pytest.mark.parametrize("per", ["char", "word", "line", "record"])
def test_rows_match_eval_command(run_command, words_model, per):
    lines = ["the king", "", "é said"]
    path = write_file("lines", "\n".join(lines))
    expected_rows = run_command(
        "eval", words_model, path, "--per", per, "--format", "json", "--above", 2
    ).rows
    rows = charrnn.load(words_model).rows(lines, per, above=2)
    for row, expected in zip(rows, expected_rows, strict=True):
        assert row[1:-1] == pytest.approx([expected[name] for name in row._fields[1:-1]], abs=1e-4)
        assert (len(row.bits), sum(row.bits)) == pytest.approx((row.chars, row.total))
    assert rows


def test_in_memory_models_and_texts_match_their_files(run_command, words_path, words_model):
    model = charrnn.load(words_model)
    words = words_path.read_text().split()
    validation_path = write_file("validation.txt", "\n".join(words[:99]))
    entries = []
    file_model = charrnn.train(
        words_path, init_from=words_model, val=validation_path, steps=8, log="log"
    )
    for val in ([validation_path.read_text()], charrnn.InMemory(validation_path.read_text())):
        tuned_model = charrnn.train(
            words_path, init_from=model, val=val, steps=8, progress=entries.append
        )
        assert tuned_model.info() == file_model.info()
    assert [(entry["step"], entry["steps"], entry["val_loss"]) for entry in entries[:8]] == [
        (line["step"], 8, line.get("val_loss")) for line in read_log("log")
    ]
    assert model.info() == charrnn.load(words_model).info()
    expected = model.samples(300, exclude=words_path, seed=1)
    assert expected != model.samples(300, seed=1)
    for exclude in (
        set(words),
        charrnn.InMemory(words),
        charrnn.InMemory(words_path.read_text()),
    ):
        assert model.samples(300, exclude=exclude, seed=1) == expected
    assert re.fullmatch("k..", model.sample(match=re.compile("K..", re.IGNORECASE)))
    pairs = [(word, len(word) > 5) for word in words[:99]]
    assert charrnn.train(pairs=pairs, val=pairs[:9], task="classify", **TINY_OPTIONS).info()[
        "val_loss"
    ]


def test_byte_model_text_round_trips(bytes_model):
    model = charrnn.load(bytes_model)
    text = model.sample(temperature=0, length=3000)
    assert "é" in text and text == "".join(model.stream(temperature=0, length=3000))
    assert model.score(text) == model.score(text.encode("utf-8", "surrogateescape"))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda model: charrnn.train(), charrnn.SettingError, "text="),
        (lambda model: charrnn.train("To be, or not to be"), charrnn.InputError, "no such file"),
        (lambda model: charrnn.train(["a.txt"]), charrnn.InputError, "one path"),
        (lambda model: charrnn.train(text=[Path("a")]), charrnn.InputError, "str or bytes"),
        (lambda model: charrnn.train(text="x" * 99, hiden=3), charrnn.SettingError, "'hidden'"),
        (
            lambda model: charrnn.train(text="x" * 99, layers=1.5),
            charrnn.SettingError,
            "an integer",
        ),
        (lambda model: charrnn.load("missing"), charrnn.ModelFileError, "no such file"),
        (lambda model: model.sample(temperature=-1), charrnn.SettingError, "temperature"),
        (lambda model: model.score("a", prime="b"), charrnn.SettingError, "mean 'context'"),
        (lambda model: model.sample(prompt="b"), charrnn.SettingError, "mean 'prime'"),
        (
            lambda model: charrnn.train(text="a", prime="b"),
            charrnn.SettingError,
            "valid options are",
        ),
        (lambda model: model.sample(exclude=["Ada"]), charrnn.InputError, "in a set"),
        (lambda model: charrnn.train(text="a", val="To be"), charrnn.InputError, "in memory"),
        (lambda model: model.rows(["a\nb"]), charrnn.InputError, "one line"),
        (lambda model: model.sample(length=-1), charrnn.SettingError, "never ends"),
        (lambda model: model.score(""), charrnn.InputError, "empty"),
        (lambda model: model.score("\ud800"), charrnn.InputError, "surrogate"),
        (lambda model: model.save("nowhere/m"), charrnn.OutputError, "no directory"),
    ],
)
def test_invalid_call_raises_package_error(prose_model, call, error, cause):
    with pytest.raises(error, match=cause):
        call(charrnn.load(prose_model))


def test_concurrent_calls_match_sequential_calls(prose_model):
    def run_operations(model, seed):
        trained_model = charrnn.train(text=SHAKESPEARE_TEXT[:2000], seed=seed, **TINY_OPTIONS)
        return (
            model.sample("a", seed=seed),
            model.score(SHAKESPEARE_TEXT[seed : seed + 5000]),
            model.predict("th"),
            trained_model.score("a"),
        )

    expected = [run_operations(charrnn.load(prose_model), seed) for seed in range(12)]
    with ThreadPoolExecutor(6) as pool:
        assert (
            list(pool.map(run_operations, [charrnn.load(prose_model)] * 12, range(12), timeout=300))
            == expected
        )


def test_package_import_defers_heavy_dependencies():
    script = "import charrnn, sys; print({'numpy', 'click', 'llvmlite'} & set(sys.modules))"
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert stdout == "set()\n"
