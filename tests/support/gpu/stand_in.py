"""A fake GPU: the subset of CuPy and cuBLAS that charrnn may use, implemented on the CPU.

Like CuPy's, its arrays cannot be mixed with NumPy's. Kernels are compiled from the same source as
for a GPU, and run by `emulator.h`. Every operation on the device is logged in `gpu.events`.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections import deque
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

EMULATOR = Path(__file__).with_name("emulator.h")
COMPILE_TIMEOUT_SECONDS = 120
ATTRIBUTES = {
    "MultiProcessorCount": 4,
    "MaxSharedMemoryPerBlockOptin": 65536,
    "CooperativeLaunch": 1,
}
gpu = SimpleNamespace(
    device_count=2,
    selected_index=None,
    max_allocation_bytes=2**40,
    blas_status=0,  # if nonzero, matmuls fail with this status
    events=deque(maxlen=100_000),
    sources={},  # each compiled kernel's name, by its source
)
_launch_counter = count()


class _ThreadState(threading.local):
    stream = SimpleNamespace(ptr=0, captured=None)


_current = _ThreadState()
_handle_streams = {}


class OutOfMemoryError(MemoryError):
    pass


class StatusError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class CUDARuntimeError(StatusError):
    pass


class BlasError(StatusError):
    pass


def _log_event(event):
    assert _current.stream.captured is None, f"{event} while a graph is captured"
    gpu.events.append(event)


def _enqueue(stream, work):
    """Call `work` now, or add it to the graph that `stream` is capturing."""
    assert stream is _current.stream, "launched on a stream that is not current"
    if stream.captured is not None:
        stream.captured.append(work)
    else:
        _log_event("kernel")
        work()


class DeviceArray:
    """A fake `cupy.ndarray`."""

    __array_ufunc__ = None

    def __init__(self, values):
        self._values = np.asarray(values)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "strides", "itemsize", "size", "ndim", "nbytes"):
            return getattr(self._values, name)
        if name in ("reshape", "ravel", "view", "copy", "min", "max"):
            return lambda *arguments: self._wrap_result(getattr(self._values, name)(*arguments))
        raise AttributeError(name)

    def _wrap_result(self, values):
        if np.size(values) and not np.may_share_memory(values, self._values):
            _log_event("copy")
        return DeviceArray(values)

    T = property(lambda self: DeviceArray(self._values.T))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        assert not any(isinstance(part, np.ndarray | list) for part in parts), (
            "the index is a host array"
        )
        return DeviceArray(self._values[index])

    def __setitem__(self, index, value):
        assert isinstance(value, DeviceArray | int | float), "the value is a host array"
        _log_event("copy")
        self._values[index] = getattr(value, "_values", value)

    def __array__(self, *_, **__):
        raise TypeError("a device array was used as a host array")

    def __bool__(self):
        return bool(float(self))

    def __float__(self):
        return float(self.get())

    def __array_function__(self, function, _, arguments, keywords):
        if function is np.empty:
            return _allocate(*arguments, np.nan)
        if function in (np.empty_like, np.zeros_like):
            return _allocate(self.shape, self.dtype, 0 if function is np.zeros_like else np.nan)
        return NotImplemented

    def __deepcopy__(self, _):
        return self.copy()

    def get(self):
        _log_event("wait")
        return np.array(self._values, order="C")

    def set(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        assert self._values.flags.c_contiguous
        _log_event("wait")
        self._values[...] = values


def _allocate(shape, dtype, fill_value):
    if np.prod(shape) * np.dtype(dtype).itemsize > gpu.max_allocation_bytes:
        raise OutOfMemoryError
    _log_event("allocation")
    return DeviceArray(np.full(shape, fill_value, dtype))


def zeros(shape, dtype):
    return _allocate(shape, dtype, 0)


def asarray(array):
    if isinstance(array, DeviceArray):
        return array
    _log_event("upload")
    return DeviceArray(np.array(array, order="F" if array.flags.fnc else "C"))


class Stream:
    def __init__(self, non_blocking):
        assert non_blocking  # or work on the default stream would break the capture
        self.ptr = id(self)
        self.captured = None

    def __enter__(self):
        self._previous_stream = _current.stream
        _current.stream = self
        return self

    def __exit__(self, *_):
        _current.stream = self._previous_stream

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        nodes = self.captured
        self.captured = None

        def launch():
            _log_event("graph")
            for work in nodes:
                work()

        return SimpleNamespace(launch=launch)


class Device:
    attributes = ATTRIBUTES

    def __init__(self, device):
        self.id = device

    def use(self):
        gpu.selected_index = self.id


def _count_devices():
    if not gpu.device_count:
        raise CUDARuntimeError(100)  # cudaErrorNoDevice
    return gpu.device_count


@cache
def _compile_kernel(code, name):
    """Return the shared library that runs the kernel `name`. It is cached on disk."""
    code = code.replace('extern "C" ', "")  # GCC cannot make such a function a coroutine
    text = f"""{EMULATOR.read_text()}{code}
extern "C" int get_argument_size() {{ return sizeof(Arguments); }}
extern "C" int run(Arguments* arguments, int block_count, int block_size, float* memory,
                   int float_count, int is_flipped) {{
  return emulate({name}, arguments, block_count, block_size, memory, float_count, is_flipped);
}}"""
    cache_directory = Path(__file__).with_name("__pycache__")
    library = cache_directory / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        cache_directory.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory) as build_directory:
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-o", f"{build_directory}/kernel.so"]
            command = ["g++", *flags, "-x", "c++", "-"]
            subprocess.run(
                command, input=text.encode(), check=True, timeout=COMPILE_TIMEOUT_SECONDS
            )
            os.replace(f"{build_directory}/kernel.so", library)
    return ctypes.CDLL(str(library))


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, code, name, enable_cooperative_groups=False):
        assert enable_cooperative_groups or "SYNC_GRID()" not in code
        self._code = code
        self._name = name
        self._is_cooperative = enable_cooperative_groups

    def compile(self):
        _log_event("compilation")
        gpu.sources[self._code] = self._name
        _compile_kernel(self._code, self._name)

    def __call__(self, grid, block, args, shared_mem=0):
        (block_count,) = grid
        (block_size,) = block
        (arguments,) = args
        library = _compile_kernel(self._code, self._name)
        assert arguments.size == 1 and arguments.nbytes == library.get_argument_size() <= 4096
        assert block_count > 0 and shared_mem <= self.max_dynamic_shared_size_bytes
        assert block_count <= ATTRIBUTES["MultiProcessorCount"] or not self._is_cooperative
        argument_bytes = arguments.tobytes()

        def work():
            memory = np.full(block_count * shared_mem // 4, np.nan, np.float32)
            shared = ctypes.c_void_p(memory.ctypes.data), shared_mem // 4
            fault = library.run(
                argument_bytes, block_count, block_size, *shared, next(_launch_counter) % 2
            )
            assert not fault, f"{self._name}: {['out of bounds', 'threads diverged'][fault - 1]}"

        _enqueue(_current.stream, work)


def _set_stream(handle, stream_id):
    assert stream_id == _current.stream.ptr
    _handle_streams[handle] = _current.stream


def _view_matrix(address, rows, columns, stride, is_transposed=False):
    """Return the column-major matrix at `address`, as (`rows`, `columns`) after any transpose."""
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    assert stride >= max(1, rows) and address % 4 == 0, "invalid stride or alignment"
    size = (columns - 1) * stride + rows
    memory = (ctypes.c_float * size).from_address(address)
    matrix = np.ndarray((rows, columns), np.float32, memory, strides=(4, 4 * stride))
    return matrix.T if is_transposed else matrix


def _gemm_ex(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb, beta, c, ctype, ldc,
    compute_type, algo,
):  # fmt: skip
    if gpu.blas_status:
        raise BlasError(gpu.blas_status)
    assert atype == btype == ctype == 0
    alpha_value, beta_value = (
        ctypes.c_float.from_address(address).value for address in (alpha, beta)
    )
    operands = _view_matrix(a, m, k, lda, transa), _view_matrix(b, k, n, ldb, transb)
    out = _view_matrix(c, m, n, ldc)
    uses_tf32 = compute_type == cublas.ComputeType.COMPUTE_32F_FAST_TF32
    bit_mask = ~0x1FFF if uses_tf32 else -1  # TF32 drops 13 bits of the mantissa

    def work():
        left, right = ((x.view(np.int32) & bit_mask).view(np.float32) for x in operands)
        with np.errstate(all="ignore"):
            out[:] = alpha_value * left @ right + (beta_value * out if beta_value else 0)

    _enqueue(_handle_streams[handle], work)


cupy = SimpleNamespace(
    zeros=zeros,
    asarray=asarray,
    RawKernel=RawKernel,
    cuda=SimpleNamespace(
        Stream=Stream,
        Device=Device,
        driver=SimpleNamespace(CUDADriverError=CUDARuntimeError),
        get_current_stream=lambda: _current.stream,
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        runtime=SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDeviceCount=_count_devices,
            memGetInfo=lambda: (10**9, 8 * 10**9),
        ),
    ),
)
cublas = SimpleNamespace(
    create=count(1).__next__,
    destroy=lambda handle: _handle_streams.pop(handle),
    set_stream=_set_stream,
    gemm_ex=_gemm_ex,
    cuBLASError=BlasError,
    Status=SimpleNamespace(NOT_INITIALIZED=1, ALLOC_FAILED=3),
    Operation=SimpleNamespace(N=0, T=1),
    ComputeType=SimpleNamespace(COMPUTE_32F=68, COMPUTE_32F_FAST_TF32=77),
    GemmAlgo=SimpleNamespace(DEFAULT=-1),
)


def install():
    """Make `import cupy` and `import nvmath.bindings` return the fakes."""
    sys.modules |= {"cupy": cupy, "nvmath.bindings": SimpleNamespace(cublas=cublas)}
