"""A spin lock in front of the GIL, so that threads can hand it over without sleeping.

A thread that returns from a kernel while another holds the GIL is descheduled, and waking it can
take longer than a kernel runs. The thread that runs Python therefore also holds `FLAG`, and a
thread that returns from a kernel first spins for a bounded time until `FLAG` is released.
"""

import numpy as np
from llvmlite import ir

from charrnn.backends.cpu.codegen.flow import emit_loop, emit_pause
from charrnn.backends.cpu.codegen.vectors import INT64, Value

MAX_SPINS = 8000  # a few tenths of a millisecond
FLAG = np.zeros(16, np.int64)[8:9]  # padded against false sharing
FLAG_ADDRESS: int = FLAG.ctypes.data


def emit_acquire(builder: ir.IRBuilder, flag: ir.Value) -> None:
    """Emit a compare-and-swap loop that sets `flag`, or gives up after `MAX_SPINS` attempts."""
    done = builder.append_basic_block("done")
    for _ in emit_loop(Value(builder, INT64(MAX_SPINS))):
        exchange = builder.cmpxchg(flag, INT64(0), INT64(1), "monotonic")
        with builder.if_then(builder.extract_value(exchange, 1)):
            builder.branch(done)
        emit_pause(builder)
    builder.branch(done)
    builder.position_at_end(done)
