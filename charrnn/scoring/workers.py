"""Parallel inference, with one instance of a model's network per back-end worker."""

from collections.abc import Callable, Iterable
from typing import Any

from charrnn.backends.base import Backend
from charrnn.model.model import Model


class WorkerNetworks:
    """One network per worker, built on first use. They share weights but not buffers."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self.network = model.bind_network(backend)
        self.backend = backend
        self._model = model
        self._networks = {0: self.network}

    def split_rows(
        self,
        process_rows: Callable[[Any, slice], None],
        row_count: int,
        step_count: int = 1,
        weight_count: int = 0,
    ) -> None:
        """Partition `row_count` rows among the workers, calling `process_rows(network, rows)`.

        The back end chooses the partition from `step_count`, the time steps per row, and from
        `weight_count`, the number of recurrent weights.
        """

        def run_worker(worker_index: int, rows: slice) -> None:
            if worker_index not in self._networks:
                self._networks[worker_index] = self._model.bind_network(self.backend)
            process_rows(self._networks[worker_index], rows)

        flops = row_count * step_count * self.network.flops_per_token
        self.backend.run_row_slices(run_worker, row_count, flops, weight_count)

    def run_work_queue[T](
        self, process_item: Callable[[Any, T], None], items: Iterable[T], step_count: int
    ) -> None:
        """Call `process_item(network, item)` for all `items`, with dynamic load balancing.

        Each idle worker takes the last remaining item. `step_count` estimates the time steps per
        item.
        """
        pending_items = list(items)

        def drain_queue(network: Any, _: slice) -> None:
            while pending_items:
                try:
                    item = pending_items.pop()
                except IndexError:  # another worker emptied the list after the loop's check
                    return
                process_item(network, item)

        self.split_rows(drain_queue, len(pending_items), step_count)
