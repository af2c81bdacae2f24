"""The thread pool. Tasks are Python callables, which release the GIL inside kernels."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import SimpleQueue
from typing import Any

import numpy as np

from charrnn.arrays import Ints
from charrnn.backends.cpu.codegen import gil_handoff
from charrnn.backends.cpu.runtime import denormals, work_stealing

Task = Callable[[], Any]

MIN_FLOPS_PER_THREAD = 12e6  # waking a thread takes about as long as this many operations
THREAD_START_COST = 10  # as a multiple of the cost of waking one


class ThreadPool:
    """The calling thread, plus up to `thread_count - 1` workers that start on demand.

    An idle worker spins briefly and then blocks, so it takes little from other processes.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._slots = work_stealing.allocate_slots(thread_count)
        self._caller_slot = self._slots[0]
        self._total_flops = 0.0
        self._worker_queues: list[_StealingQueue[_TaskBatch | None]] = []

    def close(self) -> None:
        for queue in self._worker_queues:
            queue.put(None)

    def partition_rows(self, row_count: int, flops: float, min_rows: int = 1) -> list[slice]:
        """Split `row_count` rows evenly among the threads that `flops` justifies.

        Each slice has at least `min_rows` rows, unless there is only one.
        """
        count = max(1, min(row_count // min_rows, self._count_useful_threads(flops)))
        return [slice(row_count * n // count, row_count * (n + 1) // count) for n in range(count)]

    def run_tasks(
        self, tasks: Iterable[Task], flops: float = math.inf, max_threads: int = 0
    ) -> None:
        """Run `tasks` on any free threads, wait for all, and raise the first error.

        Their total `flops` determines the thread count. A nonzero `max_threads` limits it.
        """
        first_task, *other_tasks = tasks
        batch = _TaskBatch(other_tasks)
        with self._wake_workers(batch, flops, max_threads or self.thread_count):
            batch.run_task(first_task)  # always on the calling thread, for cache affinity
            for _ in range(batch.task_count - batch.drain()):
                batch.completions.get(self._slots, 0)
        if batch.errors:
            raise batch.errors[0]

    def enable_work_stealing(self, flops: float = math.inf) -> AbstractContextManager[None]:
        """Wake workers to steal chunks of the caller's kernels. See `work_stealing.py`."""
        return self._wake_workers(_TaskBatch([]), flops, self.thread_count)

    def _wake_workers(
        self, batch: "_TaskBatch", flops: float, max_threads: int
    ) -> AbstractContextManager[None]:
        """Send `batch` to the workers, and return the context in which the caller is one too."""
        # Use a thread only once the cumulative work has amortized the cost of starting it.
        self._total_flops += flops
        flops = min(flops, self._total_flops / THREAD_START_COST)
        thread_count = min(max_threads, self._count_useful_threads(flops))
        while len(self._worker_queues) < thread_count - 1:
            # This call returns immediately. It compiles the kernel on the calling thread, because a
            # daemon thread could be terminated during compilation when the program exits.
            work_stealing.steal_until_changed(np.zeros(1, np.int64), 1, self._slots, 0)
            self._worker_queues.append(_StealingQueue())
            thread_index = len(self._worker_queues)
            threading.Thread(target=self._run_worker, args=[thread_index], daemon=True).start()
        for queue in self._worker_queues[: thread_count - 1]:
            queue.put(batch)
        current_slot = work_stealing.current_thread.slot
        if current_slot is self._caller_slot:
            return nullcontext()
        return _enter_worker_context(self._caller_slot if thread_count > 1 else current_slot)

    def _count_useful_threads(self, flops: float) -> int:
        return max(1, int(min(self.thread_count, flops / MIN_FLOPS_PER_THREAD)))

    def _run_worker(self, thread_index: int) -> None:
        queue = self._worker_queues[thread_index - 1]
        with _enter_worker_context(self._slots[thread_index]):
            while (batch := queue.get(self._slots, thread_index)) is not None:
                for _ in range(batch.drain()):
                    batch.completions.put(None)


class _TaskBatch:
    """The tasks of one call to `run_tasks`. After an error, the remaining tasks are skipped."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._pending_tasks = deque(tasks)
        self.task_count = len(self._pending_tasks)
        self.completions: _StealingQueue[None] = _StealingQueue()  # one for each task of a worker
        self.errors: list[BaseException] = []

    def drain(self) -> int:
        """Run pending tasks until none remain, and return how many this thread ran."""
        for completed_count in range(self.task_count):
            try:
                task = self._pending_tasks.popleft()
            except IndexError:
                return completed_count
            self.run_task(task)
        return self.task_count

    def run_task(self, task: Task) -> None:
        try:
            if not self.errors:
                task()
        except BaseException as error:
            self.errors.append(error)


class _StealingQueue[T]:
    """A single-consumer queue whose consumer steals work while it waits, and then blocks."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[T] = SimpleQueue()
        self._put_count = np.zeros(1, np.int64)

    def put(self, item: T) -> None:
        self._queue.put(item)
        self._put_count[0] += 1

    def get(self, slots: Ints, thread_index: int) -> T:
        put_count = int(self._put_count[0])
        if self._queue.empty():
            work_stealing.steal_until_changed(self._put_count, put_count, slots, thread_index)
        if self._queue.empty():  # this thread is about to block, which releases the GIL
            gil_handoff.FLAG[0] = 0
        return self._queue.get()


@contextmanager
def _enter_worker_context(slot: Ints) -> Iterator[None]:
    """Give this thread the job slot `slot` and the pool's floating-point mode."""
    previous_slot = work_stealing.current_thread.slot
    work_stealing.current_thread.slot = slot
    try:
        # The training loop detects overflow itself.
        with denormals.flush_denormals(), np.errstate(all="ignore"):
            yield
    finally:
        work_stealing.current_thread.slot = previous_slot
