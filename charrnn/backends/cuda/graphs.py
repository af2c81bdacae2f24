"""Calls go to the GPU one by one, or are recorded and replayed as a CUDA graph.

Either way the host's arrays, such as a batch's symbols, are uploaded without synchronizing.
Everything is launched in order on the default stream. A second stream is used only for capturing.
"""

from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Any, NamedTuple

import cupy
import numpy as np

from charrnn.backends.base import CapturedFunction

UPLOAD_ALIGNMENT = 16  # bytes


class Call(NamedTuple):
    """One kernel launch or matmul."""

    launch: Callable[[list[Any]], None]  # takes the arguments, with every array on the device
    arguments: list[Any]
    written: Collection[int]  # indices into `arguments`


class Queue:
    """Launches calls immediately or, during `record`, collects them for a graph."""

    def __init__(self) -> None:
        self._recorded: list[Call] | None = None

    def submit(self, call: Call) -> None:
        host_results = [index for index in call.written if is_on_host(call.arguments[index])]
        if self._recorded is not None:
            if host_results:
                raise TypeError("a captured function may write only to arrays on the device")
            self._recorded.append(call)
            return
        arguments = [cupy.asarray(x) if is_on_host(x) else x for x in call.arguments]
        call.launch(arguments)
        for index in host_results:
            call.arguments[index][...] = arguments[index].get()

    def record(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> "Graph":
        """Return the graph of the calls that `function(*arguments)` submits.

        Nothing is launched meanwhile, so the function's allocations stay out of the graph.
        """
        self._recorded = calls = list[Call]()
        try:
            result = function(*arguments)
        finally:
            self._recorded = None
        return Graph(calls, result)


class Graph:
    """A CUDA graph of `calls`. It holds references to all arrays whose addresses it contains."""

    def __init__(self, calls: list[Call], result: Any) -> None:
        self._calls = calls
        self._result = result
        # The host's arrays are concatenated in one block, so that a single transfer uploads them.
        host_arrays = {id(x): x for call in calls for x in call.arguments if is_on_host(x)}
        sources = list(host_arrays.values())
        sizes = [-(-source.nbytes // UPLOAD_ALIGNMENT) * UPLOAD_ALIGNMENT for source in sources]
        *offsets, byte_count = accumulate(sizes, initial=0)
        self._host_block = np.zeros(byte_count, np.uint8)
        self._device_block = cupy.zeros(byte_count, np.uint8)

        def split_block(block: Any) -> list[Any]:
            return [
                block[offset : offset + source.nbytes].view(source.dtype).reshape(source.shape)
                for offset, source in zip(offsets, sources, strict=True)
            ]

        self._uploads = list(zip(split_block(self._host_block), sources, strict=True))
        uploaded = dict(zip(host_arrays, split_block(self._device_block), strict=True))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for call in calls:
                    call.launch([uploaded.get(id(x), x) for x in call.arguments])
            finally:
                self._graph = stream.end_capture()

    def launch(self) -> Any:
        """Upload the host arrays' current values, launch the graph, and return its result."""
        for view, source in self._uploads:
            view[...] = source
        if self._uploads:
            # `asarray` has copied the host block when it returns, so that may be overwritten.
            self._device_block[...] = cupy.asarray(self._host_block)
        if self._calls:
            self._graph.launch()
        return self._result


class GraphedFunction(CapturedFunction):
    """A function that is replayed as a CUDA graph."""

    def __init__(self, function: Callable[..., Any], queue: Queue) -> None:
        super().__init__(function)
        self._queue = queue

    def replay(self, arguments: tuple[Any, ...]) -> Any:
        if not self.recordings:
            self.recordings["graph"] = self._queue.record(self.function, arguments)
        return self.recordings["graph"].launch()


def is_on_host(argument: Any) -> bool:
    return isinstance(argument, np.ndarray)
