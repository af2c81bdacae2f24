"""Programs that the distributed tests start: `python programs.py FUNCTION [ARGUMENT...]`."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

from charrnn import distributed

BLOCK_SECONDS = 600  # longer than any test waits


def print_world_size():
    print(distributed.get_rank_and_size()[1])


def print_world_size_as_slurm_task():
    os.environ["SLURM_TASK_PID"] = str(os.getpid())
    print_world_size()


def print_world_size_in_worker():
    """The argument is multiprocessing's start method."""
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.apply_async(distributed.get_rank_and_size).get(timeout=60)[1])


def print_core_counts():
    communicator = distributed.get_communicator()
    if communicator.is_root:
        print(communicator.core_count, distributed.SINGLE_PROCESS.core_count)


def run_cli_with_blocked_rank():
    """Run the command line, except on rank 1, which never initializes MPI."""
    from charrnn import cli

    cli.JOIN_TIMEOUT_SECONDS = 0.3
    if os.environ["PMI_RANK"] == "1":
        time.sleep(BLOCK_SECONDS)
    cli.main()


def run_cli_with_blocked_step():
    """Run the command line as under Open MPI, with a step 6 that lasts until the ranks are killed.

    That step first creates the file `blocked`.
    """
    from charrnn import cli
    from charrnn.training import job
    from charrnn.training.data_parallel import DataParallel

    original_forward_backward = DataParallel.forward_backward
    original_needs_snapshot = job.Job._needs_snapshot

    def forward_backward(self, batch, state, step):
        if step == 6:
            Path("blocked").touch()
            time.sleep(BLOCK_SECONDS)
        return original_forward_backward(self, batch, state, step)

    distributed.Communicator.grace_period_seconds = BLOCK_SECONDS
    job.MIN_SNAPSHOT_INTERVAL_RATIO = 0
    DataParallel.forward_backward = forward_backward
    job.Job._needs_snapshot = lambda self, _: original_needs_snapshot(self, BLOCK_SECONDS)
    cli.main()


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
