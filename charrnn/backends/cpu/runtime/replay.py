"""Records a function's kernel calls and replays them without Python, like a CUDA graph.

Each GEMM evicts the interpreter's code and data from the cache, and threads contend for the GIL
between kernels. For a small model, that overhead would be a third of a training step.
"""

from typing import Any, NamedTuple

import numpy as np

from charrnn.arrays import Ints
from charrnn.backends.base import CapturedFunction
from charrnn.backends.cpu.codegen.jit import CallLog, kernel, recorder
from charrnn.backends.cpu.codegen.linking import call_with_block
from charrnn.backends.cpu.runtime.work_stealing import current_thread


class _Recording(NamedTuple):
    program: Ints  # (calls, 2): the addresses of each kernel and of its argument words
    result: Any
    log: CallLog  # keeps alive the objects that `program` points to


class ReplayedFunction(CapturedFunction):
    """A function whose recorded kernel calls are replayed while its arguments stay the same.

    A replay reads the current contents of the recorded arrays, and returns the same arrays. So only
    kernels may access values that change, although NumPy may allocate and slice. Any thread may
    call the function, but not concurrently, and not from inside another `ReplayedFunction`.
    """

    def replay(self, arguments: tuple[Any, ...]) -> Any:
        slot_id = id(current_thread.slot)  # a program contains the address of its thread's slot
        if recording := self.recordings.get(slot_id):
            _run_program(recording.program)
        else:
            recording = self.recordings[slot_id] = self._record_calls(arguments)
        return recording.result

    def _record_calls(self, arguments: tuple[Any, ...]) -> _Recording:
        log = recorder.log = CallLog([], [current_thread.slot])
        try:
            result = self.function(*arguments)
        finally:
            recorder.log = None
        calls = [(address, np.frombuffer(words).ctypes.data) for address, words in log.calls]
        return _Recording(np.array(calls, np.int64).reshape(-1, 2), result, log)


@kernel
def _run_program(program: Ints) -> None:
    for n in range(len(program)):
        call_with_block(program[n, 0], program[n, 1])
