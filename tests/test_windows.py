"""Windows-specific behaviour. `make test-windows` runs these tests under Wine."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import charrnn
from charrnn.io import atomic
from charrnn.training import checkpoint
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file
from tests.support.processes import kill_on_timeout, run_subprocess, start_subprocess, wait_for_file

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def read_saved_step(model_path):
    return checkpoint.load_checkpoint(Path(model_path))[0].trainer_state.step


def test_commands_succeed_with_output_redirected_to_nul(run_command, prose_path):
    redirections = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    for arguments in (
        ["train", prose_path, *TINY_FLAGS, "--steps", 30, "-o", "m", "--log", "NUL"],
        ["sample", "m"],
        ["eval", "m", prose_path],
        ["inspect", "m", "--length", 50],
    ):
        with start_subprocess(*arguments, **redirections) as process, kill_on_timeout(process, 600):
            assert process.wait(600) == 0, arguments
    assert read_saved_step("m") == 30 and Path("report.html").exists()


def test_resume_finds_input_on_another_drive(run_command):
    text_path = Path(__file__).parent / "stored/version-1/text.txt"
    if text_path.drive == Path.cwd().drive:
        pytest.skip("the checkout and the temporary directory are on one drive")
    run_command("train", text_path, *TINY_FLAGS, "--steps", 3, "-o", "m")
    run_command("train", "--resume", "m", "--steps", 5)
    assert read_saved_step("m") == 5


def test_wildcards_are_expanded_in_inputs_only(run_command, run_failing_command):
    for name in ("tunes [old]/b.abc", "tunes [old]/a.abc", "tunes [old]/c.txt"):
        write_file(name, SHAKESPEARE_TEXT[:500] + "*")
    run_command("train", "tunes [old]/*.abc", *TINY_FLAGS, "--steps", 3, "-o", "m")
    run_command("train", "--resume", "m", "--steps", 4)
    rows = run_command("eval", "m", "tunes [old]/?.abc", "--per", "file", "--format", "json").rows
    assert [Path(row["file"]).name for row in rows] == ["a.abc", "b.abc"]
    assert run_subprocess("sample", "m", "--prime", "*", "--length", 0).out == "*\n"
    assert "*.mid: no such file" in run_failing_command("eval", "m", "*.mid")


def test_sample_exits_silently_on_closed_pipe(prose_model):
    with (
        start_subprocess("sample", prose_model, "--length", -1) as process,
        kill_on_timeout(process),
    ):
        assert len(process.stdout.read(3000)) == 3000
        process.stdout.close()
        assert (process.wait(120), process.stderr.read()) == (0, b"")


def test_save_retries_until_reader_closes_file(run_command, prose_model, monkeypatch):
    monkeypatch.setattr(atomic, "REPLACE_TIMEOUT_SECONDS", 60)
    model = charrnn.load(prose_model)
    threading.Timer(0.5, write_file("m", "old").open().close).start()
    model.save("m")
    assert Path("m").read_bytes() == prose_model.read_bytes()


def test_training_progress_is_kept_while_reader_holds_model_open(
    run_command, prose_path, monkeypatch
):
    monkeypatch.setattr(atomic, "REPLACE_TIMEOUT_SECONDS", 0.1)
    run_command("train", prose_path, *TINY_FLAGS, "--steps", 3, "-o", "m", "--val-frac", 0)
    with open("m"):
        stderr = run_command("train", "--resume", "m", "--steps", 50, status=1).err
    assert "training continues" in stderr and "close it, then use --resume m" in stderr
    assert read_saved_step("m") == 50
    run_command("train", "--resume", "m")
    assert charrnn.load("m").info()["step"] == 50 and sorted(os.listdir()) == ["m", "m.resume"]


def test_output_lock_excludes_other_runs_until_holder_is_killed(
    run_command, run_failing_command, prose_path
):
    with start_subprocess(
        "train", prose_path, *TINY_FLAGS, "--steps", 10**7, "-o", "m", "-q"
    ) as process:
        try:
            wait_for_file("m", process)
            assert "another run" in run_failing_command("train", "--resume", "m")
        finally:
            process.kill()
    run_command("train", prose_path, *TINY_FLAGS, "--steps", 2, "-o", "m", "--force")


@pytest.mark.parametrize("name", ["NUL", "a?b", "directory/"])
def test_invalid_windows_file_name_is_rejected(run_failing_command, prose_path, name):
    assert "cannot write" in run_failing_command("train", prose_path, "-o", name, "--force")


def test_printed_command_uses_windows_quoting():
    from charrnn.cli.console import format_shell_command

    assert format_shell_command(["--resume", r"C:\a\m", "my m&m"]) == r'--resume C:\a\m "my m&m"'
