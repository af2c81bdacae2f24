"""Checkpoints, and resuming a run after a stop, a signal or a change to its files."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from charrnn.cells import CELLS
from charrnn.model.model import Model
from charrnn.training import checkpoint
from charrnn.training import job as job_module
from charrnn.training.job import open_job
from tests.support.files import ROOT, SHAKESPEARE_TEXT, TINY_FLAGS, read_log, write_file
from tests.support.processes import (
    TIMEOUT_SECONDS,
    kill_on_timeout,
    run_subprocess,
    start_subprocess,
    wait_for_file,
)
from tests.support.training import train_until_yield

DROPOUT_SETTINGS = {
    "dropout": 0.2,
    "weight_drop": 0.2,
    "hidden": 20,
    "batch_size": 5,
    "seq_length": 9,
}


@pytest.fixture
def stopped_run(run_command):
    """Start a run of 40 steps on text.txt, and stop it midway."""
    write_file("text.txt", SHAKESPEARE_TEXT[:8000])
    train_until_yield(
        ["text.txt"], DROPOUT_SETTINGS | {"steps": 40, "output": "m", "log": "log"}, 15
    )


# Each cell, optimizer and record type occurs at least once; their saved states are independent.
@pytest.mark.parametrize(
    ("cell", "optimizer", "records"),
    [
        *((cell, "muon", records) for cell in CELLS for records in ("none", "paragraph")),
        ("lstm", "adamw", "none"),
        ("gru", "rmsprop", "paragraph"),
        ("vanilla", "sgd", "none"),
    ],
)
def test_run_stopped_at_any_yield_resumes_bit_exactly(run_command, cell, optimizer, records):
    inputs = [str(write_file("text.txt", SHAKESPEARE_TEXT[:3000]))]
    overrides = DROPOUT_SETTINGS | {
        "cell": cell,
        "optimizer": optimizer,
        "records": records,
        "steps": 90,
        "val_frac": 0.03,
    }
    train_until_yield(inputs, overrides | {"output": "whole", "log": "whole.log"}, None)
    train_until_yield(inputs, overrides | {"output": "resumed", "log": "resumed.log"}, 0)
    for yield_index in (1, 22, 0, 1, 37, None):
        train_until_yield([], {"resume": "resumed"}, yield_index)
    assert Path("resumed").read_bytes() == Path("whole").read_bytes()
    assert read_log("resumed.log") == read_log("whole.log")
    assert (
        checkpoint.load_checkpoint(Path("resumed"))[0].weights.flat.tobytes()
        == checkpoint.load_checkpoint(Path("whole"))[0].weights.flat.tobytes()
    )


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_signal_saves_and_prints_resume_command(run_command, prose_path, signal_number):
    settings = [prose_path, "--hidden", 64, "--batch-size", 16, "--dropout", 0.1, "--steps", 250]
    run_command("train", *settings, "-o", "whole")
    with (
        start_subprocess(
            "train",
            *settings,
            "-o",
            "my model",
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        ) as process,
        kill_on_timeout(process),
    ):
        wait_for_file("my model", process)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert 0 < checkpoint.load_checkpoint(Path("my model"))[0].trainer_state.step < 250
    if signal_number != signal.SIGKILL:
        assert process.returncode == 128 + signal_number
        assert stderr.decode().endswith("  charrnn train --resume 'my model'\n")
    run_command("train", "--resume", "my model")
    assert Path("my model").read_bytes() == Path("whole").read_bytes()


def test_random_kills_lose_no_checkpoint():
    script = [sys.executable, ROOT / "scripts/kill_runs.py", "--kills", "8"]
    result = subprocess.run(script, capture_output=True, text=True, timeout=5 * TIMEOUT_SECONDS)
    assert "Nothing was lost" in result.stdout, result.stderr


def test_checkpoints_are_saved_at_first_step_then_at_time_intervals(
    run_command, prose_path, monkeypatch
):
    now = [0.0]
    saved_steps = []
    monkeypatch.setattr(job_module.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(
        checkpoint,
        "save_checkpoint",
        lambda _, run, *__: saved_steps.append(run.trainer_state.step),
    )
    with open_job(
        [str(prose_path)], DROPOUT_SETTINGS | {"steps": 60, "val_frac": 0, "output": "m"}
    ) as job:
        for _ in job.run_steps():
            now[0] += 1
    assert saved_steps == [1, 26, 51, 60]


@pytest.mark.usefixtures("stopped_run")
class TestStoppedRun:
    def read_saved_step(self, model="m"):
        return checkpoint.load_checkpoint(Path(model))[0].trainer_state.step

    def test_finished_run_can_be_extended(self, run_command, run_failing_command):
        run_command("train", "--resume", "m")
        finished_bytes = Path("m").read_bytes()
        assert "finished" in run_command("train", "--resume", "m").err
        assert Path("m").read_bytes() == finished_bytes
        assert "step 40 already" in run_failing_command(
            "train", "--resume", "m", "--steps", 30, status=2
        )
        run_command("train", "--resume", "m", "--steps", 70)
        assert [line["step"] for line in read_log("log")] == list(range(1, 71))
        run_command("train", "--resume", "m", "--epochs", 1)
        assert self.read_saved_step() == 169  # 7,600 characters in windows of 5 by 9

    def test_changed_input_is_rejected(self, run_failing_command):
        write_file("text.txt", SHAKESPEARE_TEXT[:7999] + "?")
        assert "text.txt is new or has changed" in run_failing_command("train", "--resume", "m")

    def test_moved_input_is_accepted_and_its_path_stored(self, run_command, run_failing_command):
        Path("text.txt").rename("moved.txt")
        assert "text.txt no longer exists" in run_failing_command("train", "--resume", "m")
        run_command("train", "moved.txt", "--resume", "m")
        run_command("train", "--resume", "m", "--steps", 45)
        assert self.read_saved_step() == 45

    def test_paths_resolve_after_directory_move(self, run_command):
        Path("elsewhere").mkdir()
        for name in ("m", "m.resume", "text.txt", "log"):
            shutil.move(name, "elsewhere")
        run_command("train", "--resume", "elsewhere/m")
        assert read_log("elsewhere/log")[-1]["step"] == 40

    @pytest.mark.parametrize(
        "flags",
        ["--hidden 21", "--seed 1", "--records line", "--bytes", "--output n", "--val-frac 0"],
    )
    def test_conflicting_option_is_rejected_by_name(self, run_failing_command, flags):
        assert flags.split()[0] in run_failing_command(
            "train", "--resume", "m", *flags.split(), status=2
        )

    def test_unchanged_options_are_accepted(self, run_command):
        flags = ["--hidden", 20, "--dropout", 0.2, "-o", "m", "--log", "log"]
        run_command("train", "text.txt", "--resume", "m", *flags)
        assert self.read_saved_step() == 40

    def test_resume_needs_only_resume_file(self, run_command, run_failing_command):
        Path("m").unlink()
        run_command("train", "--resume", "m")
        assert Model.load("m").metadata.step == 40
        Path("m.resume").unlink()
        assert "--init-from" in run_failing_command("train", "--resume", "m")

    def test_model_of_another_run_is_not_overwritten(self, run_failing_command, prose_model):
        shutil.copy(prose_model, "m")
        assert "--force" in run_failing_command("train", "--resume", "m")
        assert Path("m").read_bytes() == prose_model.read_bytes()

    def test_log_path_with_other_content_is_rejected(self, run_failing_command):
        write_file("log", "not a log")
        assert "log exists" in run_failing_command("train", "--resume", "m")

    def test_forced_run_resumes_after_kill_between_file_writes(self, run_command):
        old_model_bytes = Path("m").read_bytes()
        train_until_yield(
            ["text.txt"],
            DROPOUT_SETTINGS | {"steps": 9, "seed": 1, "output": "m", "force": True},
            1,
        )
        write_file("m", old_model_bytes)
        run_command("train", "--resume", "m")
        assert Model.load("m").metadata.training_config.seed == 1


def test_plan_names_largest_files_and_resume_error_names_changed_file(
    run_command, run_failing_command
):
    for index, size in enumerate([500, 6000, 1000, 2500]):
        write_file(f"book/{index}.txt", SHAKESPEARE_TEXT[index * 7000 :][:size])
    stderr = run_command("train", "book", *TINY_FLAGS, "--steps", 2, "-o", "m").err
    assert "4 files, the largest book/1.txt (60%), book/3.txt (25%), book/2.txt (10%)" in stderr
    extra_path = write_file("book/notes.md", "more")
    assert "notes.md is new or has changed" in run_failing_command("train", "--resume", "m")
    extra_path.unlink()
    Path("book/2.txt").unlink()
    assert "book/2.txt is missing" in run_failing_command("train", "--resume", "m")


def test_resume_requires_piped_input_again(run_command, run_failing_command):
    text = SHAKESPEARE_TEXT[:3000].encode()
    assert (
        run_subprocess("train", "-", *TINY_FLAGS, "--steps", 5, "-o", "m", input=text).status == 0
    )
    assert "standard input" in run_failing_command("train", "--resume", "m", "--steps", 9)
    assert run_subprocess("train", "-", "--resume", "m", "--steps", 9, input=text).status == 0
    assert Model.load("m").metadata.step == 9


def test_second_run_on_same_output_is_rejected(run_failing_command, prose_path):
    with start_subprocess(
        "train", prose_path, *TINY_FLAGS, "--steps", 10**7, "-o", "m", "-q"
    ) as process:
        try:
            wait_for_file("m", process)
            assert "another run" in run_failing_command("train", prose_path, "-o", "m", "--force")
            assert "another run" in run_failing_command("train", "--resume", "m")
        finally:
            process.kill()
