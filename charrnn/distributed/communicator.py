"""The collective operations of a training run, implemented for a single process."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from charrnn import resources

if TYPE_CHECKING:
    from charrnn.arrays import Floats


class Communicator:
    """A communicator of one rank, and the base class of `MpiCommunicator`.

    `all_reduce_scalars` and the methods after it are collective: every rank must call them in the
    same order.
    """

    rank = 0
    size = 1
    colocated_rank_count = 1  # ranks that share this rank's cores, itself included
    grace_period_seconds = math.inf  # from the launcher's SIGTERM to its SIGKILL

    @property
    def is_root(self) -> bool:
        """Whether this is rank 0, which alone prints, writes files and reads the clock."""
        return self.rank == 0

    @property
    def core_count(self) -> int:
        """The number of cores available to this rank."""
        return max(1, resources.count_usable_cores() // self.colocated_rank_count)

    def get_shard_offsets(self, count: int) -> list[int]:
        """Partition `count` items evenly, so that rank r has `offsets[r] : offsets[r + 1]`."""
        return [-(-count * rank // self.size) for rank in range(self.size + 1)]

    def get_shard(self, count: int) -> slice:
        """Return this rank's slice of `count` evenly partitioned items."""
        return slice(*self.get_shard_offsets(count)[self.rank : self.rank + 2])

    def all_reduce_scalars(self, *scalars: float) -> list[float]:
        """Return each of up to four `scalars`, summed over all ranks."""
        return list(scalars)

    def all_reduce(self, array: Floats) -> None:
        """Sum `array` over all ranks, in place."""

    def all_gather_shards(self, array: Floats, offsets: Sequence[int]) -> None:
        """Copy each rank r's `array[offsets[r] : offsets[r + 1]]` to all ranks, in place."""

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order."""
        return [value]

    def broadcast[T](self, compute_value: Callable[[], T]) -> T:
        """Call `compute_value` on the root rank only, and return its result on every rank."""
        return compute_value()

    def propagate_errors(self) -> AbstractContextManager[None]:
        """Return a context in which one rank's error is raised on every rank."""
        return nullcontext()
