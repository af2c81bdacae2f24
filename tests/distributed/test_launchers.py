"""Detection of the world size from the environment variables of MPI launchers and Slurm."""

import fcntl
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support.processes import TIMEOUT_SECONDS, run_subprocess

PROGRAMS_PATH = Path(__file__).with_name("programs.py")
SLURM_TASK = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_TASK_PID": "1"}
SRUN_SHELL = SLURM_TASK | {"SLURM_PTY_PORT": "40000"}
PMI = {"PMI_RANK": "0", "PMI_SIZE": "4"}


def detect_world_size(variables, has_terminal, program="print_world_size", *arguments):
    """Run `program` with the environment `variables`, and a controlling terminal if requested."""
    master_descriptor, terminal_descriptor = pty.openpty()
    try:
        stdout = subprocess.check_output(
            [sys.executable, PROGRAMS_PATH, program, *arguments],
            stdin=terminal_descriptor,
            env=os.environ | variables,
            start_new_session=True,
            preexec_fn=lambda: has_terminal and fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            timeout=TIMEOUT_SECONDS,
        )
    finally:
        os.close(master_descriptor)
        os.close(terminal_descriptor)
    return int(stdout)


@pytest.mark.parametrize(
    ("variables", "has_terminal", "expected_size"),
    [
        (SLURM_TASK, False, 4),
        (SRUN_SHELL, True, 1),
        (SRUN_SHELL | PMI, True, 1),
        (SRUN_SHELL | PMI, False, 4),
        (SRUN_SHELL | PMI | {"PMI_SIZE": "3", "MPI_LOCALNRANKS": "3"}, True, 3),
        (SRUN_SHELL | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, True, 2),
    ],
    ids=["task", "shell", "shell with PMI", "nested srun", "nested MPICH", "nested Open MPI"],
)
def test_interactive_srun_shell_is_distinguished_from_ranks(variables, has_terminal, expected_size):
    assert detect_world_size(variables, has_terminal) == expected_size


def test_srun_task_with_terminal_is_a_rank():
    assert detect_world_size(SRUN_SHELL, True, "print_world_size_as_slurm_task") == 4


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_process_of_a_rank_has_world_size_one(start_method):
    assert detect_world_size(SLURM_TASK, False, "print_world_size_in_worker", start_method) == 1


def test_help_does_not_initialize_mpi():
    result = run_subprocess("train", "--help", env=os.environ | SLURM_TASK)
    assert (result.status, result.err) == (0, "") and "--hidden" in result.out
