"""Log failures, blocked readers, errors during a run, and signals to a blocked run."""

import os
import signal
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

import charrnn
from charrnn.errors import OutputError
from charrnn.optim.optimizer import Optimizer
from charrnn.scoring.scorer import Scorer
from charrnn.training import checkpoint, job, log
from charrnn.training.data_parallel import DataParallel
from tests.support.files import TINY_FLAGS, read_log
from tests.support.processes import (
    kill_on_timeout,
    make_patched_command,
    run_subprocess,
    start_subprocess,
    wait_for_file,
)

SMALL_SETTINGS = {"hidden": 8, "batch_size": 4, "seq_length": 8, "steps": 40}
ENDLESS_RUN_FLAGS = [*TINY_FLAGS, "--steps", 10**7]


def read_saved_step(model="model.safetensors"):
    return checkpoint.load_checkpoint(Path(model))[0].trainer_state.step


@pytest.fixture
def full_pipe():
    """Yield the write descriptor of a full pipe that is never read."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n")
    os.set_blocking(writer, True)
    yield writer
    os.close(reader)
    os.close(writer)


def stop_with_signal(process, signal_number=signal.SIGTERM):
    """Send a signal, assert that `process` exits by it, and return its standard error."""
    process.send_signal(signal_number)
    try:
        _, stderr = process.communicate(timeout=25)
    finally:
        process.kill()
    assert process.returncode == 128 + signal_number
    return (stderr or b"").decode()


def inject_error(monkeypatch, owner, name, call_number, error):
    """Patch the function `name` of `owner` to raise `error` on call `call_number`, from 1."""
    function = getattr(owner, name)
    call_counter = count(1)

    def call_or_raise(*arguments, **keywords):
        if next(call_counter) == call_number:
            raise error
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call_or_raise)


def test_broken_log_pipe_does_not_stop_training(run_command, prose_path):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_subprocess(
        "train", prose_path, *TINY_FLAGS, "--steps", 300, "--log", "/dev/stdout", stdout=writer
    )
    os.close(writer)
    assert (result.status, result.err.count("training continues"), read_saved_step()) == (0, 1, 300)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_log_disk_does_not_stop_training(run_command, prose_path):
    stderr = run_command(
        "train", prose_path, *TINY_FLAGS, "--steps", 30, "--log", "/dev/full", "-q"
    ).err
    assert stderr.count("No space left") == 1 and read_saved_step() == 30


def test_fifo_log_receives_every_line_and_needs_no_reader(run_command, prose_path, monkeypatch):
    os.mkfifo("read")
    os.mkfifo("unread")
    with (
        start_subprocess(
            "train", prose_path, *TINY_FLAGS, "--steps", 30, "--log", "read"
        ) as process,
        kill_on_timeout(process),
    ):
        assert [line["step"] for line in read_log("read")] == list(range(1, 31))
        assert process.wait(timeout=60) == 0
    monkeypatch.setattr(log, "CLOSE_TIMEOUT_SECONDS", 0.01)
    stderr = run_command(
        "train", prose_path, *TINY_FLAGS, "--steps", 20, "--log", "unread", "--force"
    ).err
    assert "no process is reading the log" in stderr and read_saved_step() == 20


def test_log_to_redirected_stdout_preserves_earlier_output(run_command, prose_path):
    with open("all", "w") as output:
        print("{}", file=output, flush=True)
        run_subprocess(
            "train", prose_path, *TINY_FLAGS, "--steps", 3, "--log", "/dev/stdout", stdout=output
        )
    assert [line.get("step") for line in read_log("all")] == [None, 1, 2, 3]


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_signal_saves_and_exits_when_output_pipe_is_full(
    run_command, prose_path, full_pipe, stream
):
    flags = ["-q", "--log", "/dev/stdout"]
    # Print a warning after the second step. It blocks if standard error is the full pipe.
    command = make_patched_command(
        "from charrnn.cli import console, progress\n"
        "def show(self, _):\n"
        "    if self.trainer_state.step == 2:\n"
        "        open('warns', 'w'); console.print_to_stderr('a warning')\n"
        "progress.ProgressDisplay.show_step = show"
    )
    process = start_subprocess(
        "train", prose_path, *ENDLESS_RUN_FLAGS, *flags, command=command, **{stream: full_pipe}
    )
    wait_for_file("warns", process)
    stop_with_signal(process)
    assert read_saved_step() >= 3


def test_signal_exits_when_step_hangs(run_command, prose_path):
    command = make_patched_command(
        "import time; from charrnn.cli import signals; from charrnn.optim import optimizer\n"
        "signals.MIN_STOP_TIMEOUT_SECONDS = signals.STOP_TIMEOUT_STEPS = 0\n"
        "optimizer.Optimizer.update = lambda *_, **__: (open('stuck', 'w'), time.sleep(600))"
    )
    process = start_subprocess("train", prose_path, *ENDLESS_RUN_FLAGS, command=command)
    wait_for_file("stuck", process)
    assert "stuck" in stop_with_signal(process)


def test_sigusr1_saves_checkpoint(run_command, prose_path):
    process = start_subprocess("train", prose_path, *ENDLESS_RUN_FLAGS)
    wait_for_file("model.safetensors", process)
    stderr = stop_with_signal(process, signal.SIGUSR1)
    assert f"saved at step {read_saved_step():,}" in stderr


@pytest.mark.parametrize(
    ("owner", "name", "call_number", "error"),
    [
        (DataParallel, "forward_backward", 8, MemoryError),
        (DataParallel, "forward_backward", 8, KeyboardInterrupt),
        (Scorer, "score", 1, MemoryError),
    ],
)
def test_error_saves_checkpoint_that_resumes_bit_exactly(
    run_command, prose_path, monkeypatch, owner, name, call_number, error
):
    charrnn.train(prose_path, output="whole", **SMALL_SETTINGS)
    inject_error(monkeypatch, owner, name, call_number, error)
    with pytest.raises(error):
        charrnn.train(prose_path, output="m", **SMALL_SETTINGS)
    history = charrnn.load("whole").info()["history"]
    validation_steps = [entry["step"] for entry in history if entry["val_loss"]]
    assert read_saved_step("m") == (
        call_number - 1 if owner is DataParallel else validation_steps[0]
    )
    charrnn.train(resume="m")
    assert Path("m").read_bytes() == Path("whole").read_bytes()


def test_error_in_caller_saves_checkpoint(run_command, prose_path):
    with (
        pytest.raises(ZeroDivisionError),
        job.open_job([str(prose_path)], SMALL_SETTINGS | {"output": "m"}) as training_job,
    ):
        for _ in training_job.run_steps():
            1 / (training_job.run.trainer_state.step - 7)
    assert read_saved_step("m") == 7


def test_partial_update_is_not_saved(run_command, prose_path, monkeypatch):
    inject_error(monkeypatch, Optimizer, "update", 8, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(prose_path, output="m", val_frac=0, **SMALL_SETTINGS)
    assert read_saved_step("m") == 1


@pytest.mark.parametrize(("call_number", "status"), [(1, 1), (2, 0)])
def test_only_first_checkpoint_failure_is_fatal(
    run_command, prose_path, monkeypatch, call_number, status
):
    monkeypatch.setattr(job, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(job, "MIN_SAVE_INTERVAL_RATIO", 0)
    inject_error(monkeypatch, checkpoint, "save_checkpoint", call_number, OutputError("over quota"))
    assert (
        "over quota"
        in run_command("train", prose_path, *TINY_FLAGS, "--steps", 9, "-q", status=status).err
    )
    assert read_saved_step() == (1 if status else 9)
