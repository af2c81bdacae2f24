"""The communicator over MPI.

If one rank failed alone, the others would deadlock in their next collective. So every collective
starts with an all-reduce of an error flag. A failed rank takes part in that too, and then all ranks
raise its error.
"""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from charrnn import resources
from charrnn.arrays import Floats, to_host
from charrnn.distributed.communicator import Communicator
from charrnn.errors import CharRNNError

ABORT_TIMEOUT_SECONDS = 4.0  # a failed rank waits this long for the others, then aborts the job
MAX_SCALAR_COUNT = 4  # that travel with the error flag


class MpiCommunicator(Communicator):
    """A duplicate of MPI_COMM_WORLD, whose collectives propagate errors between ranks."""

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()
        self.rank = self._world.rank
        self.size = self._world.size
        self._propagated_error: CharRNNError | None = None
        if "OMPI_COMM_WORLD_SIZE" in os.environ:
            self.grace_period_seconds = (
                0.25 if "PRTE_LAUNCHED" in os.environ else 1.0
            )  # Open MPI 5, or 4
        # Ranks that the launcher has bound to disjoint cores do not compete.
        host = MPI.Get_processor_name()
        affinity = resources.get_cpu_affinity()
        self.colocated_rank_count = sum(
            other_host == host and bool(other_affinity & affinity)
            for other_host, other_affinity in self._world.allgather((host, affinity))
        )

    def all_reduce_scalars(self, *scalars: float) -> list[float]:
        return self._synchronize_errors(scalars)[: len(scalars)]

    def all_reduce(self, array: Floats) -> None:
        self._synchronize_errors()
        with _stage_on_host(array) as host_array:
            self._world.Allreduce(MPI.IN_PLACE, host_array)

    def all_gather_shards(self, array: Floats, offsets: Sequence[int]) -> None:
        if not array.size:
            return
        self._synchronize_errors()
        with _stage_on_host(array) as host_array:
            element_counts = (np.diff(offsets) * host_array[0].size).tolist()
            self._world.Allgatherv(MPI.IN_PLACE, [host_array, element_counts])

    def all_gather[T](self, value: T) -> list[T]:
        self._synchronize_errors()
        return self._world.allgather(value)

    def broadcast[T](self, compute_value: Callable[[], T]) -> T:
        value = compute_value() if self.is_root else None
        self._synchronize_errors()
        return self._world.bcast(value)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
            self._synchronize_errors()
        except CharRNNError as error:
            if error is not self._propagated_error:
                self._synchronize_errors(error=error)
            raise
        except SystemExit as exit_request:  # from a signal that cannot wait for the step to end
            self._abort_job("", exit_request.code if isinstance(exit_request.code, int) else 1)
        except BaseException:
            self._abort_job(traceback.format_exc(), 1)

    def _synchronize_errors(
        self, scalars: Sequence[float] = (), error: CharRNNError | None = None
    ) -> list[float]:
        """Sum `scalars` over all ranks, or raise the `error` of the lowest rank that passes one."""
        sums = np.zeros(MAX_SCALAR_COUNT + 1)
        sums[: len(scalars)] = scalars
        sums[-1] = error is not None
        request = self._world.Iallreduce(MPI.IN_PLACE, sums)
        deadline = time.monotonic() + ABORT_TIMEOUT_SECONDS
        while not request.Test():
            if error and time.monotonic() > deadline:
                self._abort_job(f"charrnn: error: {self._add_rank_prefix(error)}\n", 1)
            _yield_cpu()
        if sums[-1]:
            errors = self._world.allgather(error and self._add_rank_prefix(error))
            self._propagated_error = next(filter(None, errors))
            raise self._propagated_error from None
        return sums.tolist()

    def _add_rank_prefix(self, error: CharRNNError) -> CharRNNError:
        """Return `error` with this rank and host before its message, except on the root rank."""
        prefix = f"rank {self.rank} on {MPI.Get_processor_name()}"
        return error if self.is_root else type(error)(f"{prefix}: {error}")

    def _abort_job(self, message: str, exit_status: int) -> NoReturn:
        """Print `message` and kill all ranks. MPI_Abort never returns, so `cli` cannot print it."""
        print(message, end="", file=sys.stderr, flush=True)
        time.sleep(0.2)  # lets the launcher forward the message
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # suppresses MPI's abort message
        self._world.Abort(exit_status)


@contextmanager
def _stage_on_host(array: Any) -> Iterator[Floats]:
    """Yield `array` in host memory, and copy it back to any GPU. Few MPI builds are CUDA-aware."""
    host_array = to_host(array)
    yield host_array
    if host_array is not array:
        array.set(host_array)


def _yield_cpu() -> None:
    """Let other ranks run. MPI_Wait spins, which starves them if the cores are oversubscribed."""
    if sys.platform != "win32":
        os.sched_yield()
