"""Loading of model and resume files: older format versions, corruption and invalid fields."""

import json
import os
import random
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import charrnn
from charrnn.cli import run_cli
from charrnn.errors import InputError, ModelFileError, SettingError
from charrnn.io import serialization
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.training import checkpoint
from tests.support.files import ROOT, SHAKESPEARE_TEXT, write_file
from tests.support.model_files import read_model_file, walk_json, write_model_file

VERSION_1 = ROOT / "tests/stored/version-1"
# Written by 0.2.0. For each run: its `input` and training `options`, the finished model with its
# command outputs, and the resume file from an interruption after 33 of the loop's yields.
VERSION_2 = VERSION_1.with_name("version-2")
VERSION_2_RUNS = json.loads((VERSION_2 / "expected.json").read_text())


def mutate_bytes(data, generator):
    """Return the safetensors file `data` with random edits, most of them in its header."""
    header_end = 8 + int.from_bytes(data[:8], "little")
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 1, 2, 8])):
        region_end = min(len(data), generator.choice([16, header_end, header_end, 10**9]))
        offset = generator.randrange(max(1, region_end))
        span = slice(offset, offset + generator.choice([1, 1, 4, 64]))
        match generator.randrange(6):
            case 0 if data:
                data[offset] ^= 1 << generator.randrange(8)
            case 1:
                del data[offset:]
            case 2:
                del data[span]
            case 3:
                data[offset:offset] = data[span]
            case 4:
                data[span] = generator.randbytes(len(data[span]))
            case _:
                data[offset : offset + 1] = generator.choice(
                    [b"0", b"9", b"-", b" ", b'"', b"e", b"[", b"\0"]
                )
    return bytes(data)


@pytest.fixture
def model_path(run_command):
    """Copy the version 1 files to the working directory, and return the model's path."""
    shutil.copytree(VERSION_1, ".", dirs_exist_ok=True)
    return Path("model.safetensors")


def test_version_1_files_load_and_resume(run_command, model_path):
    expected = json.loads(Path("expected.json").read_text())
    assert (
        run_command("info", model_path, "--format", "json").rows[0].items()
        >= expected["info"].items()
    )
    assert run_command("eval", model_path, "text.txt", "--format", "json").rows[0] == pytest.approx(
        expected["eval"], rel=1e-5
    )
    run_command("train", "--resume", model_path)
    resumed = run_command("eval", model_path, "text.txt", "--format", "json").rows[0]
    assert resumed == pytest.approx(expected["eval_after_resume"], rel=1e-3)


@pytest.mark.parametrize("name", ["prose", "records"])
def test_resumed_version_1_run_keeps_its_validation_set(run_command, name):
    shutil.copytree(VERSION_1.with_name("version-1-held-out"), ".", dirs_exist_ok=True)
    write_file("text.txt", SHAKESPEARE_TEXT[:200_000])
    expected = json.loads(Path("expected.json").read_text())[name]
    run_command("train", "text.txt", "--resume", name)
    history = Model.load(name).metadata.history
    losses = [entry.val_loss for entry in history if entry.val_loss is not None]
    assert losses == pytest.approx(expected, rel=1e-4)


def assert_json_matches(actual, expected, tolerance):
    """Compare floats within `tolerance`, and allow objects in `actual` to have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_json_matches(actual[key], value, tolerance)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_matches(actual_item, expected_item, tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    else:
        assert actual == expected


def assert_matches_version_2_model(cli, name, tolerance):
    """Compare the model `name` in the working directory with the one that 0.2.0 finished."""
    path = f"{name}.safetensors"
    expected = VERSION_2_RUNS[name]
    fields, tensors = read_model_file(VERSION_2 / path)
    assert fields["format_version"] == 2

    info = cli("info", path, "--format", "json").rows[0]
    assert_json_matches(info, expected["info"] | {"history": fields["history"]}, tolerance)
    charrnn.load(path).save("saved")
    saved_tensors = safetensors.numpy.load_file("saved")
    if "ngrams.counts" in tensors:  # their coefficients are checked through the predictions
        tensors["inputs.counts"] = tensors.pop("ngrams.counts")
        del tensors["ngrams.weights"]
    for tensor_name, tensor in tensors.items():
        assert_allclose(saved_tensors[tensor_name], tensor, tolerance, tolerance)

    evaluation = cli("eval", path, expected["input"], "--format", "json").rows[0]
    assert_json_matches(evaluation, expected["eval"], tolerance)
    if "predict" in expected:
        rows = cli("predict", path, "queries.txt", "--top", 2, "--format", "jsonl").rows
        assert_json_matches(rows, expected["predict"], tolerance)
    if "rarest_lines" in expected:
        flags = "--per", "line", "--rarest", "10%", "--format", "json"
        rows = cli("eval", path, expected["input"], *flags).rows
        assert [row["line"] for row in rows] == expected["rarest_lines"]


def assert_matches_version_2_network(cli, name, tolerance):
    """Compare as above, except for validation and calibration, which leaked targets in 0.2.0."""
    path = f"{name}.safetensors"
    expected = VERSION_2_RUNS[name]
    fields, tensors = read_model_file(VERSION_2 / path)
    history = [entry | {"val_loss": None} for entry in fields["history"]]
    info = cli("info", path, "--format", "json").rows[0]
    assert (info["val_loss"] is None) == (expected["info"]["val_loss"] is None)
    info |= {"val_loss": None, "history": [entry | {"val_loss": None} for entry in info["history"]]}
    assert_json_matches(info, expected["info"] | {"val_loss": None, "history": history}, tolerance)

    parameters = Model.load(path).parameters.tensors
    head_scale = np.linalg.norm(tensors["head.weight"]) / np.linalg.norm(parameters["head.weight"])
    for tensor_name, tensor in parameters.items():
        scale = head_scale if tensor_name.startswith("head.") else 1
        assert_allclose(tensor * scale, tensors[tensor_name], tolerance, tolerance)
    evaluation = cli("eval", path, expected["input"], "--format", "json").rows[0]
    assert evaluation["accuracy"] >= expected["eval"]["accuracy"] - 0.01


@pytest.mark.parametrize("name", VERSION_2_RUNS)
def test_version_2_model_loads_completely(run_command, name):
    shutil.copytree(VERSION_2, ".", dirs_exist_ok=True)
    assert_matches_version_2_model(run_command, name, tolerance=1e-4)


@pytest.mark.parametrize("name", VERSION_2_RUNS)
def test_interrupted_version_2_run_finishes_with_the_stored_model(run_command, name):
    shutil.copytree(VERSION_2, ".", dirs_exist_ok=True)
    path = Path(f"{name}.safetensors")
    path.unlink()
    fields, _ = read_model_file(checkpoint.get_resume_path(path))
    assert 0 < fields["progress"]["step"] < fields["progress"]["steps"]
    run_command("train", "--resume", path)
    if name.startswith("generate"):
        assert_matches_version_2_model(run_command, name, tolerance=2e-3)
    else:
        assert_matches_version_2_network(run_command, name, tolerance=2e-3)


@pytest.mark.parametrize("file_type", ["model", "resume"])
def test_mutated_file_is_rejected_or_loads_unchanged(model_path, file_type):
    def load_contents():
        if file_type == "model":
            model = Model.load(model_path)
            return model.metadata, model.parameters.flat.tobytes()
        state, origin = checkpoint.load_checkpoint(model_path)
        arrays = (
            state.weights.flat,
            state.optimizer_state,
            state.recurrent_state,
            state.best_weights,
            state.rollback_weights,
        )
        return state.metadata, state.trainer_state, origin, [array.tobytes() for array in arrays]

    path = model_path if file_type == "model" else checkpoint.get_resume_path(model_path)
    original = path.read_bytes()
    expected = load_contents()
    generator = random.Random(0)
    rejection_count = 0
    for _ in range(10_000):
        path.unlink()
        path.write_bytes(mutate_bytes(original, generator))
        try:
            assert load_contents() == expected
        except ModelFileError:
            rejection_count += 1
    assert rejection_count > 9500


@pytest.mark.parametrize("file_type", ["model", "resume"])
@pytest.mark.parametrize("is_migrated", [False, True])
def test_load_validates_fields_when_checksum_matches(model_path, file_type, is_migrated):
    if is_migrated:
        checkpoint.save_checkpoint(model_path, *checkpoint.load_checkpoint(model_path))
    model_bytes = model_path.read_bytes()
    path = model_path if file_type == "model" else checkpoint.get_resume_path(model_path)
    fields, tensors = read_model_file(path)
    if file_type == "model":
        commands = [
            ["sample", "--length", "5", str(model_path)],
            ["eval", str(model_path), "text.txt"],
        ]
    else:
        commands = [["train", "-q", "--resume", str(model_path)]]
    statuses = set()
    nodes = list(walk_json(fields))
    if file_type == "resume" and not is_migrated:
        # The other cases cover the metadata's migration, and resuming with invalid metadata.
        metadata_ids = {id(node) for node, _ in walk_json(fields["description"])}
        nodes = [(node, key) for node, key in nodes if id(node) not in metadata_ids]
    for node, key in nodes:
        original_value = node[key]
        for value in (None, -1, 0, 3, 10**12, 1e308, "", "\0", "gru", [], {}, True):
            node[key] = value
            model_path.write_bytes(model_bytes)
            write_model_file(path, fields, tensors)
            if value != 10**12 or key not in ("steps", "total_steps"):  # would not finish
                statuses.update(run_cli(command) for command in commands)
        node[key] = original_value
    assert statuses >= {0, 1}


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda fields, tensors: fields.update(format_version=99), "upgrade charrnn"),
        (lambda fields, tensors: fields["architecture"].update(hidden=4000), "do not match"),
        (lambda fields, tensors: fields["vocabulary"]["symbols"].append("ж"), "do not match"),
        (lambda fields, tensors: fields["vocabulary"].update(start_id=999), "symbol"),
        (lambda fields, tensors: fields["text"].update(bytes=True), "does not suit"),
        (lambda fields, tensors: tensors.pop("head.bias"), "do not match"),
        (lambda fields, tensors: tensors.update(extra=np.zeros(1, np.float32)), "do not match"),
        (
            lambda fields, tensors: tensors.update(
                {"head.bias": tensors["head.bias"].astype(float)}
            ),
            "has dtype F64, expected F32",
        ),
        (lambda fields, tensors: tensors["head.bias"].fill(np.nan), "not finite"),
        (lambda fields, tensors: tensors["head.bias"].fill(1e30), "magnitude is out of range"),
    ],
)
def test_inconsistent_model_is_rejected_with_the_cause(
    run_failing_command, model_path, corrupt, cause
):
    fields, tensors = read_model_file(model_path)
    corrupt(fields, tensors)
    write_model_file(model_path, fields, tensors)
    assert cause in run_failing_command("sample", model_path)


@pytest.mark.parametrize(
    ("raised_type", "expected_type"),
    [(ValueError, ModelFileError), (SettingError, ModelFileError), (InputError, InputError)],
)
def test_validation_errors_are_reported_as_damage_but_input_errors_propagate(
    model_path, raised_type, expected_type
):
    with pytest.raises(expected_type), serialization.open_file(model_path, "model", ModelMetadata):
        raise raised_type("cause")


def test_non_model_files_are_rejected_with_the_cause(run_failing_command, model_path):
    safetensors.numpy.save_file({"x": np.zeros(3)}, "foreign")
    assert "not one that charrnn wrote" in run_failing_command("info", "foreign")
    assert "not a model file" in run_failing_command("info", checkpoint.get_resume_path(model_path))
    for content in (b"", b"some text, and not a model", model_path.read_bytes()[:-1]):
        assert "not a charrnn model file, or is damaged" in run_failing_command(
            "info", write_file("other", content)
        )
    assert "no such file" in run_failing_command("info", "missing")


def test_model_file_omits_input_path_and_text_and_has_default_permissions(prose_path, prose_model):
    data = prose_model.read_bytes()
    assert prose_path.name.encode() not in data and prose_path.read_bytes()[:30] not in data
    assert stat.S_IMODE(prose_model.stat().st_mode) == stat.S_IMODE(prose_path.stat().st_mode)


def test_save_preserves_symlink_and_permissions(model_path):
    model_path.chmod(0o600)
    os.symlink(model_path, "link")
    Model.load(model_path).save("link")
    assert Path("link").is_symlink() and stat.S_IMODE(model_path.stat().st_mode) == 0o600
