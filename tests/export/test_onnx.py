"""ONNX export, checked against ONNX Runtime and the documented snippets."""

import json
import re
import shutil
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import charrnn
from charrnn.api.operations import open_predictor
from charrnn.cells import CELLS
from charrnn.data.vocabulary import to_code_points
from charrnn.model.model import Model
from charrnn.nn.softmax import softmax
from tests.support import oracle
from tests.support.files import ROOT, SHAKESPEARE_TEXT, read_python_snippets, write_file
from tests.support.processes import run_subprocess
from tests.support.tasks import TASK_VARIANTS, WORDS, make_pairs, train_small_model

onnx = pytest.importorskip("onnx")


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("layers", [1, 3])
def test_language_graph_matches_oracle_for_any_batch_size_and_length(
    run_command, prose_path, cell, layers
):
    onnxruntime = pytest.importorskip("onnxruntime")
    flags = f"--cell {cell} --layers {layers} --hidden 21 --embedding 9 --steps 30"
    run_command("train", prose_path, *flags.split(), "-o", "m")
    run_command("export", "m")
    onnx.checker.check_model("model.onnx", full_check=True)
    nodes = attrgetter("graph.node")(onnx.load("model.onnx"))
    operators = [node.op_type for node in nodes]
    assert operators.count({"vanilla": "RNN"}.get(cell, cell.upper())) == layers

    session = onnxruntime.InferenceSession("model.onnx")
    model = Model.load("m")
    metadata_map = session.get_modelmeta().custom_metadata_map
    properties = {key: json.loads(value) for key, value in metadata_map.items()}
    assert json.loads(Path("model.onnx.json").read_text()) == {"producer": "charrnn", **properties}
    state_names = "hc" if cell == "lstm" else "h"
    assert [output.name for output in session.get_outputs()] == [
        "logits",
        *(f"{name}_out" for name in state_names),
    ]
    texts = [SHAKESPEARE_TEXT[offset : offset + 40] for offset in (3000, 4000, 5000)]
    ids = np.array(
        [[properties["start_id"], *map(properties["vocabulary"].index, text)] for text in texts]
    ).T
    state = dict.fromkeys(state_names, np.zeros((layers, 3, 21), np.float32))
    logit_chunks = []
    for id_chunk in (ids[:1], ids[1:]):
        logits, *final_states = session.run(None, {"ids": id_chunk, **state})
        state = dict(zip(state_names, final_states, strict=True))
        logit_chunks.append(logits)
    logits = np.concatenate(logit_chunks)
    log_probabilities = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    for row, text in enumerate(texts):
        assert_allclose(
            log_probabilities[:, row],
            oracle.compute_sequence_log_probabilities(model, ids[1:, row]),
            atol=2e-5,
        )
        probabilities = charrnn.load("m").predict(text)
        assert_allclose(
            log_probabilities[-1, row, 1:],
            np.log([probabilities[symbol] for symbol in properties["vocabulary"][1:]]),
            atol=2e-5,
        )


@pytest.mark.parametrize(("order", "text_length"), [(2, 20_000), (6, 20_000), (3, 25)])
def test_ngram_graph_matches_predictions_across_chunks(run_command, order, text_length):
    onnxruntime = pytest.importorskip("onnxruntime")
    training_text = SHAKESPEARE_TEXT[2000 : 2000 + text_length]  # 25 characters give an empty table
    model = charrnn.train(text=training_text, ngram_order=order, hidden=16, layers=1, steps=60)
    Path("book.onnx").write_bytes(model.to_onnx())
    onnx.checker.check_model("book.onnx", full_check=True)
    session = onnxruntime.InferenceSession("book.onnx")
    vocabulary = model.metadata.vocabulary
    texts = [SHAKESPEARE_TEXT[offset : offset + 24] for offset in (3000, 40_000)]
    ids = np.array([[vocabulary.start_id, *vocabulary.encode(to_code_points(t))] for t in texts]).T
    state = {
        value.name: np.zeros((value.shape[0], len(texts), value.shape[2]), np.float32)
        for value in session.get_inputs()[1:]
    }
    logit_chunks = []
    for id_chunk in np.split(ids, [1, 3, 15]):
        logits, *final_states = session.run(None, {"ids": id_chunk, **state})
        state = dict(zip(state, final_states, strict=True))
        logit_chunks.extend(logits)
    for length, logits in enumerate(logit_chunks):
        for text, actual in zip(texts, softmax(logits), strict=True):
            expected = model.predict(text[:length])
            assert_allclose(actual[1:], [expected[c] for c in vocabulary.symbols[1:]], rtol=1e-4)
    namespace = {}
    exec(read_python_snippets("export.md")[0], namespace)
    assert len(namespace["text"]) == 200


def test_documented_sampling_and_pytorch_snippets_run(run_command, prose_model, capfdbinary):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("torch")
    shutil.copy(prose_model, "book.safetensors")
    run_command("export", "book.safetensors", "-o", "book.onnx")
    sampling_snippet, *_, loading_snippet = read_python_snippets("export.md")
    model = charrnn.load(prose_model)
    namespace = {}
    exec(sampling_snippet, namespace)
    assert len(namespace["text"]) == 200 and model.score(namespace["text"]).nats_per_char < 2.6
    capfdbinary.readouterr()
    exec(loading_snippet, {})
    assert float(capfdbinary.readouterr().out) == pytest.approx(
        model.score("To be").nats_per_char, abs=1e-5
    )


@pytest.mark.parametrize("command", ["export", "inspect"])
def test_existing_output_and_input_are_not_overwritten(run_command, command, prose_model):
    model = write_file("m", prose_model.read_bytes())
    assert "also an input" in run_command(command, model, "-o", model, "--force", status=1).err
    existing_path = write_file("existing", "content")
    assert "--force" in run_command(command, model, "-o", existing_path, status=1).err
    assert model.read_bytes() == prose_model.read_bytes()


def test_missing_onnx_error_names_extra(run_command, prose_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "[onnx]" in run_command("export", prose_model, status=1).err


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("task_variant", TASK_VARIANTS)
def test_supervised_graph_matches_predictor_logits(task_variant, cell):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = train_small_model(task_variant, cell=cell)
    onnx.checker.check_model(onnx.load_from_string(graph := model.to_onnx()), full_check=True)
    session = onnxruntime.InferenceSession(graph)
    pairs = [*make_pairs(task_variant)[:5], ("é", "é"), ("ab" * 150,) * 2]
    with open_predictor(model._model, {}) as predictor:
        expected = predictor.compute_target_logits(*zip(*pairs, strict=True))
    for (text, _), (logits, target_ids) in zip(pairs, expected, strict=True):
        inputs = {"text": np.array([*map(ord, text)])}
        inputs |= {"written": target_ids[:-1]} if isinstance(model, charrnn.Translator) else {}
        assert_allclose(session.run(None, inputs)[0], logits, rtol=1e-4, atol=2e-4)


def test_version_2_classifier_graph_matches_probabilities():
    model = charrnn.load(ROOT / "tests/stored/version-2/classify.safetensors")
    session = pytest.importorskip("onnxruntime").InferenceSession(model.to_onnx())
    for text in ("Lord", "KING é"):
        weights = np.exp(session.run(None, {"text": np.array([*map(ord, text)])})[0][0])
        probabilities = dict(zip(model.info()["labels"], weights / weights.sum(), strict=True))
        assert probabilities == pytest.approx(dict(model.top([text], 100)[0]), abs=1e-4)


def make_restoration_pairs():
    lines = [
        f"{first.title()} {second.replace('e', 'é')}, {third}."
        for first, second, third in np.reshape(WORDS[:900], (-1, 3))
    ]
    return [(line.lower().translate(str.maketrans("é", "e", ",.")), line) for line in lines]


SNIPPET_CASES = {
    "folding classifier": ([(word, str(word < "m")) for word in WORDS[:600]], {"task": "classify"}),
    "cased classifier": (make_pairs("classify")[:600], {"task": "classify"}),
    "restoration": (make_restoration_pairs(), {"restore": "accents,case,punctuation"}),
    "edits": (
        [(word, word.replace("a", " a").replace("o", "ø")) for word in WORDS[:600]],
        {"task": "tag"},
    ),
    "tags": (
        [(word, [str(letter in "aeiou") for letter in word]) for word in WORDS[:600]],
        {"task": "tag", "target_separator": " "},
    ),
    "characters": (
        [(word.replace("i", "í"), word.replace("e", "é")) for word in WORDS[:600]],
        {"task": "translate", "steps": 300},
    ),
    "tokens": (
        [(word, [*word.upper()]) for word in WORDS[:600]],
        {"task": "translate", "target_separator": " "},
    ),
}


@pytest.mark.parametrize("case", SNIPPET_CASES)
def test_documented_snippets_reproduce_predict(run_command, case):
    pytest.importorskip("onnxruntime")
    pairs, options = SNIPPET_CASES[case]
    options = {"hidden": 24, "layers": 1, "embedding": 16, "steps": 120} | options
    model = charrnn.train(pairs=pairs, **options)
    model.save("m")
    run_command("export", "m")
    namespace = {}
    exec("\n".join(read_python_snippets("export.md")[1:-1]), namespace)
    texts = [*WORDS[700:720], *filter(str.strip, SHAKESPEARE_TEXT[3000:4000].splitlines())]
    texts += [
        "BOAT",
        "Oar",
        " ba a\ta ",
        "maßer",
        "re\u0301el, ÉTÉ ; x",
        "한국어 ΟΔΟΣ",
        "a - b...",
        "!",
    ]
    expected = model.predict(texts, beam=1)
    assert list(map(namespace[model.info()["task"]], texts)) == expected
    assert expected != texts and len(set(expected)) > 1


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_documented_javascript_encodes_unknown_characters(run_command, prose_model, bytes_model):
    page = (ROOT / "docs/export.md").read_text("utf-8")
    _, snippet = re.findall(r"```js\n(.*?)```", page, re.DOTALL)
    for path, text in ((prose_model, "Tö 𝄞"), (bytes_model, "Tö 𝄞".encode().decode("latin-1"))):
        run_command("export", path, "-o", "book.onnx", "--force")
        stubs = """import fs from "node:fs";
            const fetch = (name) => ({json: () => JSON.parse(fs.readFileSync(name))});
            const ort = {InferenceSession: {create() {}}};"""
        script = write_file(
            "page.mjs", f'{stubs}\n{snippet}console.log(JSON.stringify(encode("Tö 𝄞")))'
        )
        vocabulary = Model.load(path).metadata.vocabulary
        expected = [vocabulary.start_id, *vocabulary.encode(to_code_points(text)).tolist()]
        assert json.loads(run_subprocess(script, command=["node"]).out) == expected
