"""Validation of output paths, and locking on file systems with and without flock."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

import charrnn
from charrnn.io import locking
from tests.support.files import TINY_FLAGS, write_file
from tests.support.processes import (
    make_patched_command,
    run_subprocess,
    start_subprocess,
    wait_for_file,
)

COMMAND_WITHOUT_FLOCK = make_patched_command(
    "import errno, fcntl; from charrnn.io import locking\n"
    "def flock(*_): raise OSError(errno.ENOSYS, 'Function not implemented')\n"
    "fcntl.flock = flock; locking.HEARTBEAT_INTERVAL_SECONDS = 0.05"
)


def disable_flock(monkeypatch, error_number=errno.ENOSYS):
    def flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("name", ["loop", "loop/m"])
def test_symlink_loop_is_reported_for_every_path_argument(
    run_failing_command, prose_path, prose_model, name
):
    os.symlink("loop", "loop")
    for arguments in (
        ["train", prose_path, "-o"],
        ["train", prose_path, "--log"],
        ["train", prose_path, "--val"],
        ["train", "--resume"],
        ["inspect", prose_model, "-o"],
        ["eval", prose_model],
    ):
        assert name in run_failing_command(*arguments, name)
    assert os.listdir() == ["loop"]


def test_output_name_length_limit_is_exact_and_checked_before_reading(
    run_command, run_failing_command, prose_path
):
    longest_name = "m" * (os.pathconf(".", "PC_NAME_MAX") - len(".resume"))
    assert "too long" in run_failing_command(
        "train", write_file("empty", ""), "-o", longest_name + "m"
    )
    run_command("train", prose_path, *TINY_FLAGS, "--steps", 2, "-o", longest_name)
    run_command("train", "--resume", longest_name, "--steps", 3)
    assert sorted(os.listdir()) == ["empty", longest_name, longest_name + ".resume"]


def test_save_does_not_replace_a_fifo(run_command, prose_model):
    os.mkfifo("pipe")
    with pytest.raises(charrnn.OutputError, match="not a regular file"):
        charrnn.load(prose_model).save("pipe")
    assert Path("pipe").is_fifo()


def test_output_suffix_of_another_format_is_reported(run_command, prose_path, prose_model):
    assert "name it m.onnx" in run_command("export", prose_model, "-o", "m.json", status=1).err
    assert "name it r.html" in run_command("inspect", prose_model, "-o", "r.PDF", status=1).err
    assert not os.listdir()
    stderr = run_command("train", prose_path, *TINY_FLAGS, "--steps", 1, "-o", "m.onnx", "-q").err
    assert "name it m.safetensors" in stderr


def test_byte_model_writes_exact_length_to_a_pipe(run_command, bytes_model):
    one_sample = run_command("sample", bytes_model, "--length", 256, "--seed", 1).raw
    two_samples = run_command("sample", bytes_model, "--length", 256, "--seed", 1, "-n", 2).raw
    assert (len(one_sample), len(two_samples)) == (256, 514)
    assert two_samples[:258] == one_sample + b"\n\n"


@pytest.mark.parametrize("error_number", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_is_exclusive_and_removed_on_release(tmp_path, monkeypatch, error_number):
    if error_number:
        disable_flock(monkeypatch, error_number)
    monkeypatch.setattr(locking, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    for _ in range(2):
        with locking.hold_lock(tmp_path / "lock"), pytest.raises(locking.LockHeldError):
            locking.hold_lock(tmp_path / "lock").__enter__()
        assert not os.listdir(tmp_path)


def test_lease_excludes_other_runs_until_holder_is_killed(run_command, prose_path, monkeypatch):
    with start_subprocess(
        "train", prose_path, *TINY_FLAGS, "--steps", 10**7, "-o", "m", command=COMMAND_WITHOUT_FLOCK
    ) as process:
        try:
            wait_for_file("m", process)
            assert (
                "another run"
                in run_subprocess("train", "--resume", "m", command=COMMAND_WITHOUT_FLOCK).err
            )
        finally:
            process.kill()
    assert Path(".m.lock").read_bytes()
    disable_flock(monkeypatch)
    monkeypatch.setattr(locking, "LEASE_TIMEOUT_SECONDS", 0.2)
    # This setting is validated only after the lock is acquired.
    assert "--steps" in run_command("train", "--resume", "m", "--steps", 1, status=2).err
    assert not Path(".m.lock").exists()
