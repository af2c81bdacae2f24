"""Traced values, which emit a line of CUDA C++ for each operation, and control flow around them.

A kernel is a Python function of one GPU thread. Calling it on these values generates its source,
so cells, update rules and random number generators run on the GPU without a second implementation.
"""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

WARP = 32  # threads per warp
BLOCK = 256  # threads per block
PRELUDE = """
#ifndef EXPECT  // an emulator defines it, to check bounds
#define EXPECT(condition)
#endif
template <class T> struct Array {
  T* data;
  int rows, columns, row_stride, column_stride;
  __device__ T& operator()(int row, int column = 0) const {
    EXPECT(0 <= row && row < rows && 0 <= column && column < columns);
    return data[row * row_stride + column * column_stride];
  }
};
"""


class _Trace(threading.local):
    lines: list[str]
    written: set[str]  # the names of the arrays that were stored to


trace = _Trace()


def start_trace() -> None:
    trace.lines = []
    trace.written = set()


def _format_operand(value: Any) -> str:
    """Return the C++ name of a traced `value`, or the literal of a Python number."""
    if isinstance(value, Value):
        return value.name
    if isinstance(value, np.uint64):
        return f"{value}ull"
    return f"({value!r}f)" if isinstance(value, float) else f"({value:d})"


def emit(line: str, *values: Any) -> None:
    """Append the format string `line`, filled with `values`, to the kernel's source."""
    trace.lines.append(line.format(*map(_format_operand, values)))


def compute(expression: str, *values: Any) -> "Value":
    """Emit a constant that holds the format string `expression`, and return it."""
    name = f"v{len(trace.lines)}"
    emit(f"const auto {name} = {expression};", *values)
    return Value(name)


def _make_operators(symbol: str) -> tuple[Callable[..., "Value"], Callable[..., "Value"]]:
    """Return the method for the binary operator `symbol`, and its reflected method."""
    template = f"{{}} {symbol} {{}}"
    return (lambda a, b: compute(template, a, b)), (lambda b, a: compute(template, a, b))


class Value:
    """A scalar of the type that C++ infers. Integer division assumes non-negative operands."""

    def __init__(self, name: str) -> None:
        self.name = name

    __add__, __radd__ = _make_operators("+")
    __sub__, __rsub__ = _make_operators("-")
    __mul__, __rmul__ = _make_operators("*")
    __truediv__, __rtruediv__ = __floordiv__, __rfloordiv__ = _make_operators("/")
    __mod__, __xor__, __and__ = (_make_operators(symbol)[0] for symbol in "%^&")
    __lshift__, __rshift__ = (_make_operators(symbol)[0] for symbol in ("<<", ">>"))
    __lt__, __gt__ = _make_operators("<")
    __le__, __ge__ = _make_operators("<=")
    equals = _make_operators("==")[0]

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known at trace time; use when() or select()")

    def __neg__(self) -> "Value":
        return compute("-{}", self)

    def __divmod__(self, other: Any) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __pow__(self, power: int) -> Any:
        product = reduce(operator.mul, [self] * abs(power), 1.0)
        return product if power >= 0 else 1.0 / product

    def cast(self, cpp_type: str) -> "Value":
        return compute(f"({cpp_type}){{}}", self)

    def tanh(self) -> "Value":
        return compute("tanhf({})", self)

    def exp(self) -> "Value":
        return compute("expf({})", self)

    def log(self) -> "Value":
        return compute("logf({})", self)

    def sqrt(self) -> "Value":
        return compute("sqrtf({})", self)


def select(condition: Value, then: Any, otherwise: Any) -> Value:
    return compute("{} ? {} : {}", condition, then, otherwise)


def maximum(left: Any, right: Any) -> Value:
    return compute("fmaxf({}, {})", left, right)


class Variable(Value):
    """A mutable scalar. Each use reads its value at that point of the kernel."""

    def __init__(self, initial: Any, cpp_type: str = "float") -> None:
        super().__init__(f"v{len(trace.lines)}")
        emit(cpp_type + " {} = {};", self, initial)

    def set(self, value: Any) -> None:
        emit("{} = {};", self, value)

    def add(self, value: Any) -> None:
        emit("{} += {};", self, value)


class Array:
    """A matrix or a column vector, with any strides."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = Value(f"{name}.rows")
        self.columns = Value(f"{name}.columns")

    def __getitem__(self, index: Any) -> Value:
        return compute("{}", self._refer(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        trace.written.add(self.name)
        emit("{} = {};", self._refer(index), value)

    def get(self, condition: Value, index: Any, otherwise: Any) -> Value:
        """Read the element at `index` only if `condition` holds, and else return `otherwise`."""
        return select(condition, self._refer(index), otherwise)

    def add_atomically(self, index: Any, value: Value) -> None:
        trace.written.add(self.name)
        emit("atomicAdd(&{}, {});", self._refer(index), value)

    def _refer(self, index: Any) -> Value:
        """Return a C++ reference to the element at `index`."""
        indices = index if isinstance(index, tuple) else (index,)
        return Value(f"{self.name}({', '.join(map(_format_operand, indices))})")


def declare_shared(offset: Any, rows: Any, stride: Any) -> Array:
    """Return a (`rows`, `stride`) matrix that starts `offset` floats into shared memory."""
    name = Value(f"v{len(trace.lines)}")
    emit("EXPECT({} + {} * {} <= shared_float_count);", offset, rows, stride)
    declaration = "const Array<float> {0}{{shared_memory + {1}, {2}, {3}, {3}, 1}};"
    emit(declaration, name, offset, rows, stride)
    return Array(name.name)


THREAD = Value("(int)threadIdx.x")
BLOCK_INDEX = Value("(int)blockIdx.x")
_BLOCK_COUNT = Value("(int)gridDim.x")
LANE = Value(f"(int)(threadIdx.x % {WARP})")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit an `if` around the block, which Python always runs."""
    emit("if ({}) {{", condition)
    yield
    emit("}}")


def trace_range(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """Emit a `for` around the caller's loop body, which Python runs once."""
    index = Value(f"v{len(trace.lines)}")
    emit("for (int {0} = {1}; {0} < {2}; {0} += {3}) {{", index, start, stop, step)
    yield index
    emit("}}")


def grid_stride_range(count: Any) -> Iterator[Value]:
    """Distribute `range(count)` over all threads of the grid."""
    return trace_range(BLOCK_INDEX * BLOCK + THREAD, count, _BLOCK_COUNT * BLOCK)


def warp_stride_range(count: Any) -> Iterator[Value]:
    """Distribute `range(count)` over the warps. All lanes of a warp get the same index."""
    warp_index = (BLOCK_INDEX * BLOCK + THREAD) // WARP
    return trace_range(warp_index, count, _BLOCK_COUNT * (BLOCK // WARP))


def lane_stride_range(count: Any) -> Iterator[Value]:
    """Distribute `range(count)` over the lanes of a warp."""
    return trace_range(LANE, count, WARP)


def reduce_lanes(value: Value, combine: Any = operator.add, lanes: int = WARP) -> Value:
    """Reduce `value` in each group of `lanes` lanes, for all of them. The whole warp must call."""
    while lanes := lanes // 2:
        value = combine(value, compute("__shfl_xor_sync(0xffffffffu, {}, {})", value, lanes))
    return value


def synchronize(group: str) -> None:
    """Emit a barrier for `group`, after which its threads see each other's writes."""
    calls = {"warp": "__syncwarp", "block": "__syncthreads", "grid": "SYNC_GRID"}
    emit(f"{calls[group]}();")
