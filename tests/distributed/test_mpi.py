"""Data-parallel training with several ranks under MPICH's mpiexec."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from charrnn.config.schema import Architecture, TrainingConfig
from charrnn.model.model import Model
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.parameters import FlatParameters
from charrnn.optim.optimizer import compute_shard_boundaries
from charrnn.training import checkpoint
from tests.support.files import SHAKESPEARE_TEXT, read_log, write_file
from tests.support.processes import (
    COMMAND,
    TIMEOUT_SECONDS,
    collect_result,
    kill_on_timeout,
    run_subprocess,
    wait_for_file,
)
from tests.support.tasks import SUPERVISED_TASKS, make_pairs, write_table

PROGRAMS_COMMAND = [sys.executable, Path(__file__).with_name("programs.py")]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
pytest.importorskip("mpi4py")
pytestmark = pytest.mark.skipif(not MPIEXEC.exists(), reason="MPICH's mpiexec is not installed")
MODEL_FLAGS = [
    "--layers",
    2,
    "--hidden",
    40,
    "--batch-size",
    7,
    "--seq-length",
    16,
    "--dropout",
    0.2,
]
MODEL_FLAGS += ["--weight-drop", 0.1, "--learning-rate", 0.01]
LONG_RUN_FLAGS = [*MODEL_FLAGS, "--steps", 600, "--val-frac", 0]


def start_mpi_training(*groups, command=COMMAND):
    """Start `command train` under mpiexec. Each of `groups` is a rank count, then arguments."""
    arguments = []
    for rank_count, *train_arguments in groups:
        arguments += [":", "-n", rank_count, *command, "train", *train_arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([MPIEXEC, *map(str, arguments[1:])], **pipes)


def wait_for_ranks(process, timeout_seconds=TIMEOUT_SECONDS):
    return collect_result(process, timeout_seconds=timeout_seconds)


def train_with_mpi(*groups):
    """Train with `groups` of ranks, expect success, and return standard error."""
    result = wait_for_ranks(start_mpi_training(*groups))
    assert (result.status, result.raw) == (0, b""), result.err
    return result.err


def train_expecting_error(*groups, status=1):
    """Train with `groups` of ranks, expect exactly one error message, and return it."""
    result = wait_for_ranks(start_mpi_training(*groups))
    assert (result.status, result.raw) == (status, b""), result.err
    assert result.err.count("charrnn: error: ") == 1 and "Traceback" not in result.err
    return result.err.splitlines()[-1]


def find_rank_pid(rank, process):
    """Return the process id of `rank`, a child of the proxy that the mpiexec `process` starts."""
    (proxy,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    for pid in Path(f"/proc/{proxy}/task/{proxy}/children").read_text().split():
        if f"PMI_RANK={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            return int(pid)
    raise AssertionError(f"rank {rank} is not running")


requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")


@pytest.mark.parametrize(
    ("rank_count", "flags"),
    [
        (2, []),
        (3, ["--records", "line", "--cell", "gru"]),
        (3, ["--optimizer", "adamw", "--batch-size", 2, "--precision", "float32"]),
    ],
)
def test_multi_rank_training_matches_single_process(run_command, prose_path, rank_count, flags):
    arguments = [prose_path, *MODEL_FLAGS, "--steps", 100, *flags]
    run_command("train", *arguments, "-o", "one", "--log", "one.log")
    stderr = train_with_mpi([rank_count, *arguments, "-o", "many", "--log", "many.log"])
    assert stderr.count("Plan:") == stderr.count("Trained for") == 1
    assert ("ranks idle" in stderr) == ("--batch-size" in flags)
    expected_log = read_log("one.log")
    actual_log = read_log("many.log")
    for key in ("train_loss", "grad_norm"):
        assert actual_log[0][key] == pytest.approx(expected_log[0][key], rel=1e-3)
    assert [entry["chars"] for entry in actual_log] == [entry["chars"] for entry in expected_log]
    for key in ("train_loss", "val_loss"):
        assert actual_log[-1][key] == pytest.approx(expected_log[-1][key], abs=0.005)


@requires_linux
def test_sigterm_to_one_rank_stops_all_and_resume_is_bit_identical(run_command, prose_path):
    train_with_mpi([2, prose_path, *LONG_RUN_FLAGS, "-o", "uninterrupted"])
    process = start_mpi_training([2, prose_path, *LONG_RUN_FLAGS, "-o", "m"])
    wait_for_file("m", process)
    os.kill(find_rank_pid(1, process), signal.SIGTERM)
    result = wait_for_ranks(process)
    assert result.status == 143 and result.err.count("charrnn train --resume m\n") == 1
    assert checkpoint.load_checkpoint(Path("m"))[0].trainer_state.step < 600
    train_with_mpi([2, "--resume", "m"])
    assert Path("m").read_bytes() == Path("uninterrupted").read_bytes()


@requires_linux
def test_sigkill_to_one_rank_stops_all_and_any_world_size_resumes(run_command, prose_path):
    process = start_mpi_training([2, prose_path, *MODEL_FLAGS, "--steps", 10**6, "-o", "m"])
    wait_for_file("m", process)
    os.kill(find_rank_pid(1, process), signal.SIGKILL)
    assert wait_for_ranks(process, timeout_seconds=10).status != 0
    train_with_mpi([3, "--resume", "m", "--steps", 40])
    run_command("train", "--resume", "m", "--steps", 80)
    assert Model.load("m").metadata.step == 80


def test_ranks_agree_on_time_budget_and_divergence(run_command, prose_path):
    stderr = train_with_mpi([2, prose_path, "--time", "2s", "-o", "timed"])
    state = checkpoint.load_checkpoint(Path("timed"))[0].trainer_state
    assert state.step == state.total_steps and stderr.count("Plan:") == 1
    divergent_flags = [*MODEL_FLAGS, "--steps", 200, "--optimizer", "sgd", "--learning-rate", 1e30]
    assert "diverged" in train_expecting_error([2, prose_path, *divergent_flags])


def test_error_on_any_rank_is_reported_once(run_command, prose_path):
    other_path = write_file("other.txt", SHAKESPEARE_TEXT[:9000])
    assert "ranks 0 and 2 read different text" in train_expecting_error(
        [2, prose_path], [1, other_path]
    )
    assert "different settings" in train_expecting_error(
        [1, prose_path], [1, prose_path, "--seed", 1]
    )
    assert (
        "rank 1 on " in (message := train_expecting_error([1, prose_path], [2, "missing.txt"]))
        and "missing" in message
    )
    assert "exists" in train_expecting_error([2, prose_path, "-o", other_path])
    assert "--hidden must be" in train_expecting_error([2, prose_path, "--hidden", 0], status=2)
    assert "standard input" in train_expecting_error([2, "-"], status=2)
    assert os.listdir() == ["other.txt"]


def test_failed_rank_aborts_job_when_another_is_blocked(run_command, prose_path):
    os.mkfifo("unwritten_fifo")
    assert "missing.txt" in train_expecting_error(
        [1, prose_path, "--config", "unwritten_fifo"], [1, prose_path, "--config", "missing.txt"]
    )


def test_missing_mpi4py_error_names_package_to_install(run_command, prose_path, monkeypatch):
    write_file("hidden/mpi4py.py", "raise ImportError")
    monkeypatch.setenv("PYTHONPATH", "hidden")
    assert "pip install mpi4py" in train_expecting_error([2, prose_path])
    assert (
        run_subprocess("train", prose_path, "--steps", 1).status == 0
    )  # one process never imports it


def test_world_size_mismatch_is_rejected_unless_mpi_is_disabled(run_command, prose_path):
    slurm_environment = os.environ | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    assert (
        "started 4 ranks, but MPI's world size is 1"
        in run_subprocess("train", prose_path, env=slurm_environment).err
    )
    assert (
        run_subprocess(
            "train", prose_path, "--steps", 1, env=slurm_environment | {"CHARRNN_MPI": "0"}
        ).status
        == 0
    )


@requires_linux
def test_rank_blocked_in_mpi_init_warns_and_handles_sigterm(run_command, prose_path):
    process = start_mpi_training(
        [2, prose_path], command=[*PROGRAMS_COMMAND, "run_cli_with_blocked_rank"]
    )
    try:
        with kill_on_timeout(process):
            assert b"set CHARRNN_MPI=0" in process.stderr.readline()
    finally:
        os.kill(find_rank_pid(0, process), signal.SIGTERM)
    assert wait_for_ranks(process, timeout_seconds=30).status != 0 and not os.listdir()


@requires_linux
def test_last_complete_step_is_saved_when_sigkill_follows_sigterm(run_command, prose_path):
    arguments = [prose_path, *MODEL_FLAGS, "--steps", 12, "--val-frac", 0]
    train_with_mpi([2, *arguments, "-o", "uninterrupted"])
    command = [*PROGRAMS_COMMAND, "run_cli_with_blocked_step"]
    process = start_mpi_training([2, *arguments, "-o", "m"], command=command)
    wait_for_file("blocked", process)
    root_pid = find_rank_pid(0, process)
    deadline = time.monotonic() + 20
    assert Model.load("m").metadata.step == 1
    os.kill(root_pid, signal.SIGTERM)
    while Model.load("m").metadata.step == 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(root_pid, signal.SIGKILL)
    wait_for_ranks(process)
    assert checkpoint.load_checkpoint(Path("m"))[0].trainer_state.step == 5
    train_with_mpi([2, "--resume", "m"])
    assert Path("m").read_bytes() == Path("uninterrupted").read_bytes()


def test_colocated_ranks_divide_host_cores():
    command = [MPIEXEC, "-n", "2", *PROGRAMS_COMMAND, "print_core_counts"]
    stdout = subprocess.check_output(command, timeout=TIMEOUT_SECONDS)
    rank_core_count, host_core_count = map(int, stdout.split())
    assert rank_core_count == max(1, host_core_count // 2)


@pytest.mark.parametrize("rank_count", [1, 2, 3, 5, 64])
def test_optimizer_shards_align_with_tensors_and_balance_matrices(rank_count):
    weights = FlatParameters(LanguageNetwork(Architecture("lstm", 3, 64, 64), 50).build_layout())
    offsets = compute_shard_boundaries(weights, TrainingConfig(), rank_count)
    starts = [tensor_slice.start for tensor_slice in weights.slices.values()]
    assert (offsets[0], offsets[-1], len(offsets)) == (0, len(weights.flat), rank_count + 1)
    assert offsets == sorted(offsets) and set(offsets[:-1]) <= {*starts, offsets[-1]}
    assert np.histogram(starts[:6], offsets)[0].max() == -(-6 // rank_count)


@pytest.mark.parametrize(
    ("task", "flags"),
    [*((task, ["--task", task]) for task in SUPERVISED_TASKS), ("", ["--label-column", 2])],
)
def test_multi_rank_training_matches_single_process_for_every_task(run_command, task, flags):
    arguments = [
        write_table("rows.tsv", make_pairs(task)[:600]),
        *flags,
        *MODEL_FLAGS,
        "--steps",
        20,
        "--precision",
        "float32",
    ]
    run_command("train", *arguments, "-o", "one")
    train_with_mpi([2, *arguments, "-o", "many"])
    expected_loss, actual_loss = (Model.load(name).metadata.val_loss for name in ("one", "many"))
    assert actual_loss == pytest.approx(expected_loss, abs=1e-3)
