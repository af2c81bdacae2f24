"""The commands as subprocesses: pipes, locales, terminals and start-up imports."""

import os
import pty
import signal
import sys
from contextlib import suppress

import pytest

from charrnn import __version__
from tests.support.files import TINY_FLAGS, write_file
from tests.support.processes import (
    TIMEOUT_SECONDS,
    kill_on_timeout,
    run_subprocess,
    start_subprocess,
)

C_LOCALE = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def run_in_terminal(*arguments):
    """Run a command on a pseudoterminal, assert that it succeeds, and return all of its output."""
    controller_descriptor, terminal_descriptor = pty.openpty()
    process = start_subprocess(
        *arguments,
        stdout=terminal_descriptor,
        stderr=terminal_descriptor,
        env=os.environ | {"COLUMNS": "120"},
    )
    os.close(terminal_descriptor)
    output = b""
    with kill_on_timeout(process), suppress(OSError):  # Linux reports end of file as EIO here
        while chunk := os.read(controller_descriptor, 65536):
            output += chunk
    os.close(controller_descriptor)
    process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, output
    return output.decode()


def test_arguments_and_output_are_utf8_in_c_locale(run_command):
    text_path = write_file("詩.txt", "春風又綠😀\n" * 50)
    run_command("train", text_path, "--records", "line", "--steps", 60, "-o", "詩")
    result = run_subprocess("sample", "詩", "--prime", "春風", "--temperature", 0, env=C_LOCALE)
    assert result == (0, "春風又綠😀\n".encode(), "")
    result = run_subprocess("eval", "詩", "詩.txt", "--per", "file", env=C_LOCALE)
    assert result.out.endswith("\t詩.txt\n")


@pytest.mark.parametrize("model_fixture", ["prose_model", "words_model"])
def test_endless_sample_exits_cleanly_when_stdout_closes(model_fixture, request):
    model_path = request.getfixturevalue(model_fixture)
    with (
        start_subprocess("sample", model_path, "--length", -1) as process,
        kill_on_timeout(process),
    ):
        assert len(process.stdout.read(3000)) == 3000
        process.stdout.close()
        assert (process.wait(timeout=20), process.stderr.read()) == (0, b"")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_eval_streams_each_line_until_signal(words_model, signal_number):
    with (
        start_subprocess("eval", words_model, "--per", "line", bufsize=0) as process,
        kill_on_timeout(process),
    ):
        for line in (b"one\n", b"two\n"):
            process.stdin.write(line)
            assert process.stdout.readline().endswith(b"\t" + line)
        process.send_signal(signal_number)
        assert (process.wait(timeout=20), process.stderr.read()) == (128 + signal_number, b"")


def test_control_characters_are_escaped_only_on_terminal(bytes_model):
    arguments = "sample", bytes_model, "--temperature", 0, "--length", 36
    assert b"a\x1b[2J\x00\xff\xc3\xa9\x07\r\n" in run_subprocess(*arguments).raw
    terminal_output = run_in_terminal(*arguments)
    assert "a\\x1b[2J\\x00\\xffé\\x07" in terminal_output
    assert not set(terminal_output) & set("\x1b\0\x07")


def test_train_shows_progress_bar_only_on_terminal(run_command, prose_path):
    arguments = "train", prose_path, *TINY_FLAGS, "--steps", 1500, "--force"
    terminal_output = run_in_terminal(*arguments)
    for expected_text in ("%|", "loss", "chars/s", "left", ", validation ", "  | "):
        assert expected_text in terminal_output
    result = run_command(*arguments)
    assert result.raw == b"" and "\r" not in result.err and ", validation " in result.err


def test_training_completes_when_stderr_closes(run_command, prose_path):
    with (
        start_subprocess("train", prose_path, *TINY_FLAGS, "--steps", 50) as process,
        kill_on_timeout(process),
    ):
        process.stderr.close()
        assert process.wait(timeout=TIMEOUT_SECONDS) == 0
    assert run_command("info", "model.safetensors", "--format", "json").rows[0]["step"] == 50


def test_help_info_and_usage_errors_do_not_import_numba(prose_model):
    commands = [
        ["--help"],
        ["--version"],
        ["train", "-h"],
        ["info", str(prose_model)],
        ["train", "x", "--hidden", "0"],
    ]
    script = (
        "import sys; from charrnn.cli import run_cli; "
        f"statuses = [run_cli(arguments) for arguments in {commands}]; "
        "print(statuses, 'llvmlite' in sys.modules or 'numba' in sys.modules)"
    )
    stdout = run_subprocess(command=[sys.executable, "-c", script]).out
    assert stdout.endswith("[0, 0, 0, 0, 2] False\n")
    assert __version__ in stdout and "Examples:" in stdout


def test_shell_completion_suggests_flags_and_choices(run_command):
    assert "_CHARRNN_COMPLETE=zsh_complete" in run_command("completion", "zsh").out
    for command_line, expected_completion in [
        ("charrnn train --hid", "--hidden"),
        ("charrnn train --cell g", "gru"),
    ]:
        environment = os.environ | {
            "_CHARRNN_COMPLETE": "bash_complete",
            "COMP_WORDS": command_line,
            "COMP_CWORD": str(command_line.count(" ")),
        }
        assert run_subprocess(env=environment).out == f"plain,{expected_completion}\n"
