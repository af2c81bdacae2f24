"""Multi-process training. MPI is imported only if a launcher has started several ranks."""

import os
import sys
from functools import cache

from charrnn.distributed.communicator import Communicator
from charrnn.errors import CharRNNError

__all__ = [
    "SINGLE_PROCESS",
    "Communicator",
    "get_communicator",
    "get_local_rank",
    "get_rank_and_size",
]

SINGLE_PROCESS = Communicator()

# The variables of Open MPI, the MPICH family and srun. Slurm's come last, because mpiexec may
# itself launch through srun.
_RANK_AND_SIZE_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANK_VARIABLES = "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"
_MPIEXEC_VARIABLES = {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"}


def get_rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the world size, from the launcher's environment variables."""
    if os.environ.get("CHARRNN_MPI") == "0":
        return 0, 1
    for rank_variable, size_variable in _RANK_AND_SIZE_VARIABLES:
        is_set = rank_variable in os.environ and size_variable in os.environ
        if is_set and not (_is_interactive_srun_shell() or _is_worker_process()):
            return int(os.environ[rank_variable]), int(os.environ[size_variable])
    return 0, 1


def get_local_rank() -> int:
    """Return this process's index among the ranks on its host or, if unknown, its global rank."""
    rank, size = get_rank_and_size()
    if size > 1:
        for variable in _LOCAL_RANK_VARIABLES:
            if variable in os.environ:
                return int(os.environ[variable])
    return rank


def _is_interactive_srun_shell() -> bool:
    """Return whether the shell of `srun --pty` started this process, which only inherits its rank.

    Tasks that are launched from that shell inherit SLURM_PTY_PORT too, but not its terminal.
    """
    is_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" not in os.environ or is_task or os.environ.keys() & _MPIEXEC_VARIABLES:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _is_worker_process() -> bool:
    """Return whether multiprocessing or joblib started this process. Its parent may be a rank."""
    module = sys.modules.get("multiprocessing.process")
    return module is not None and module.parent_process() is not None


def get_communicator() -> Communicator:
    """Return the communicator of all launched ranks. With several, the first call is collective."""
    _, size = get_rank_and_size()
    return SINGLE_PROCESS if size == 1 else _initialize_mpi(size)


@cache
def _initialize_mpi(expected_size: int) -> Communicator:
    hint = "for separate runs, set CHARRNN_MPI=0"
    try:
        from charrnn.distributed.mpi import MpiCommunicator
    except (ImportError, RuntimeError):  # mpi4py raises RuntimeError if it finds no MPI library
        raise CharRNNError(
            f"training on {expected_size} ranks needs mpi4py and an MPI library: pip install "
            f"mpi4py, and also mpich if the machine has no MPI ({hint})"
        ) from None
    communicator = MpiCommunicator()
    if communicator.size != expected_size:
        raise CharRNNError(
            f"the launcher started {expected_size} ranks, but MPI's world size is "
            f"{communicator.size}; use the mpiexec of the MPI library that mpi4py loads, or "
            f"srun --mpi=pmi2 or --mpi=pmix ({hint})"
        )
    return communicator
