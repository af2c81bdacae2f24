"""Whole commands on every back end, and a cell that is added as one file."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from charrnn.backends.base import Backend
from charrnn.cells import CELLS
from charrnn.model.model import Model
from tests.support.devices import DEVICES
from tests.support.files import ROOT, SHAKESPEARE_TEXT, TINY_FLAGS, read_log, write_file
from tests.support.networks import make_test_case

TIMEOUT_SECONDS = 120
FLOAT32_FLAGS = "--precision", "float32"


@pytest.mark.parametrize("flags", [[], ["--records", "line", "--cell", "gru", "--ngram-order", 3]])
def test_backends_agree_on_losses_scores_and_samples(run_command, prose_path, flags):
    train_flags = [*TINY_FLAGS, *flags, *FLOAT32_FLAGS, "--steps", 20, "--log", "log", "--force"]
    train_flags += ["--dropout", 0.2, "--weight-drop", 0.1]
    sample_flags = [*FLOAT32_FLAGS, "-n", 3, "--length", 40, "--seed", 1]
    text_path = write_file("text", SHAKESPEARE_TEXT[:900])
    reference_device = DEVICES[0]  # also the name of the model that every device scores and samples
    losses = {}
    samples = {}
    for device in DEVICES:
        device_flags = "--device", device
        run_command("train", prose_path, *train_flags, "-o", device, *device_flags)
        losses[device] = [entry["train_loss"] for entry in read_log("log")]
        for eval_flags in (["--format", "json"], ["--format", "json", "--adapt"]):
            result = run_command("eval", reference_device, text_path, *eval_flags, *device_flags)
            losses[device].append(result.rows[0]["nats_per_char"])
        samples[device] = run_command("sample", reference_device, *sample_flags, *device_flags).out
    for device in DEVICES[1:]:
        assert losses[device] == pytest.approx(losses[reference_device], rel=1e-4)
        assert samples[device] == samples[reference_device]


def test_numpy_backend_does_not_import_llvmlite(run_command, prose_path):
    commands = [
        ["train", str(prose_path), "--hidden", "8", "--steps", "3"],
        [
            "train",
            str(prose_path),
            "--init-from",
            "model.safetensors",
            "--time",
            "0.5s",
            "-o",
            "tuned",
        ],
        ["sample", "model.safetensors", "--length", "9"],
        ["eval", "model.safetensors", str(write_file("text", SHAKESPEARE_TEXT[:900]))],
        ["inspect", "model.safetensors", "--length", "50"],
    ]
    script = (
        "import sys; from charrnn.cli import run_cli; "
        f"print([run_cli([*c, '--device', 'numpy']) for c in {commands}], "
        "'llvmlite' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.stdout.endswith("[0, 0, 0, 0, 0] False\n"), result.stderr


@pytest.fixture(scope="module")
def new_cell():
    runpy.run_path(str(ROOT / "tests/support/new_cell.py"))
    yield "algebraic"
    del CELLS["algebraic"]


def test_cell_defined_in_one_file_trains_and_samples(
    run_command, prose_path, backend: Backend, new_cell
):
    case = make_test_case(new_cell, hidden=37)
    direction = np.random.default_rng(0).standard_normal(len(case.weights.flat), np.float32)

    def compute_loss(step_size):
        weights = case.weights.with_buffer(case.weights.flat + step_size * direction)
        return case._replace(weights=weights).run_step(backend).loss

    expected_slope = (compute_loss(1e-3) - compute_loss(-1e-3)) / 2e-3
    assert_allclose(case.run_step(backend).gradient.flat @ direction, expected_slope, rtol=0.01)

    device_flags = "--device", backend.name
    run_command("train", prose_path, *TINY_FLAGS, "--cell", new_cell, "--steps", 200, *device_flags)
    assert Model.load("model.safetensors").metadata.val_loss < 2.7
    assert len(run_command("sample", "model.safetensors", "--length", 50, *device_flags).out) == 51
