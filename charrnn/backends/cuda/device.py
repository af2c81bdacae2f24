"""One GPU: its limits, compiling and launching kernels on it, and cuBLAS."""

import threading
import time
import weakref
from functools import cache
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublas

from charrnn.backends.base import compile_times
from charrnn.backends.cuda.kernel import Source, pack_arguments
from charrnn.backends.cuda.tracing import BLOCK
from charrnn.distributed import get_local_rank
from charrnn.errors import CharRNNError, format_option

BLOCKS_PER_MULTIPROCESSOR = 8  # enough for full occupancy; kernels loop over any remaining work
_CUDA_R_32F = 0
_ZERO = np.zeros(1, np.float32)
_ONE = np.ones(1, np.float32)


def select_device() -> "Device":
    """Make this rank's GPU the thread's current one. Ranks on a host take its GPUs round-robin."""
    try:
        index = get_local_rank() % cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.Device(index).use()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        option = format_option("device", "cuda")
        raise CharRNNError(
            f"{option} found no usable GPU ({error}); it needs an NVIDIA GPU and driver 580 or "
            f"later, or an older driver with the cuda12 extra; or omit {option}"
        ) from None
    return _get_device(index)


def is_out_of_memory(error: object) -> bool:
    """Return whether `error` reports a failed allocation on the device, by CuPy, CUDA or cuBLAS."""
    if isinstance(error, cublas.cuBLASError):
        # Creating a handle reports a failed allocation as NOT_INITIALIZED.
        return error.status in (cublas.Status.ALLOC_FAILED, cublas.Status.NOT_INITIALIZED)
    if isinstance(error, cupy.cuda.runtime.CUDARuntimeError | cupy.cuda.driver.CUDADriverError):
        return error.status == 2  # cudaErrorMemoryAllocation, CUDA_ERROR_OUT_OF_MEMORY
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError)


class Device:
    """The GPU with `index`, and the kernels that have been compiled for it."""

    def __init__(self, index: int) -> None:
        attributes = cupy.cuda.Device(index).attributes
        self.multiprocessor_count: int = attributes["MultiProcessorCount"]
        # 0 rules out the persistent kernel, which needs cooperative launches.
        self.max_shared_bytes: int = (
            attributes["MaxSharedMemoryPerBlockOptin"] if attributes["CooperativeLaunch"] else 0
        )
        self._get_kernel = cache(self._compile)
        self._thread_locals = threading.local()

    def launch_kernel(
        self, source: Source, block_count: int, shared_bytes: int, leaves: list[Any]
    ) -> None:
        """Queue the kernel on the current stream, compiling it on first use."""
        block_count = min(block_count, BLOCKS_PER_MULTIPROCESSOR * self.multiprocessor_count)
        kernel = self._get_kernel(source)
        kernel((block_count,), (BLOCK,), (pack_arguments(leaves),), shared_mem=shared_bytes)

    def launch_matmul(self, accumulate: bool, uses_tf32: bool, matrices: list[Any]) -> None:
        """Queue `out = left right`, or add that to `out`.

        `matrices` are `out` (M, N), `left` (M, K) and `right` (K, N). cuBLAS stores by column, so
        it computes `outᵀ = rightᵀ leftᵀ`. It is called through NVIDIA's bindings, because CuPy's
        matmul cannot be captured.
        """
        out, left, right = matrices
        right_operation, right_stride = _get_layout(right)
        left_operation, left_stride = _get_layout(left)
        compute_types = cublas.ComputeType
        handle = self._get_blas_handle()
        cublas.set_stream(handle, cupy.cuda.get_current_stream().ptr)
        cublas.gemm_ex(
            *(handle, right_operation, left_operation, out.shape[1], len(out), len(right)),
            _ONE.ctypes.data,
            *(right.data.ptr, _CUDA_R_32F, right_stride),
            *(left.data.ptr, _CUDA_R_32F, left_stride),
            (_ONE if accumulate else _ZERO).ctypes.data,
            *(out.data.ptr, _CUDA_R_32F, _get_layout(out)[1]),
            compute_types.COMPUTE_32F_FAST_TF32 if uses_tf32 else compute_types.COMPUTE_32F,
            cublas.GemmAlgo.DEFAULT,
        )

    def _compile(self, source: Source) -> Any:
        """Return the compiled kernel. CuPy caches the machine code on disk."""
        start_time = time.monotonic()
        kernel = cupy.RawKernel(
            source.text, source.name, enable_cooperative_groups=source.is_cooperative
        )
        kernel.compile()
        if source.is_cooperative:
            kernel.max_dynamic_shared_size_bytes = self.max_shared_bytes
        compile_times.append(time.monotonic() - start_time)
        return kernel

    def _get_blas_handle(self) -> int:
        """Return this thread's cuBLAS handle. Threads cannot share one, as it stores a stream."""
        if not hasattr(self._thread_locals, "handle"):
            self._thread_locals.handle = handle = cublas.create()
            weakref.finalize(threading.current_thread(), cublas.destroy, handle).atexit = False
        return self._thread_locals.handle


_get_device = cache(Device)


def _get_layout(matrix: Any) -> tuple[int, int]:
    """Return the cuBLAS operation (T if `matrix` is stored by column) and the leading dimension."""
    row_count, column_count = matrix.shape
    row_stride, column_stride = (stride // 4 for stride in matrix.strides)
    if column_stride == 1 or column_count == 1:
        return cublas.Operation.N, row_stride if row_count > 1 else column_count
    return cublas.Operation.T, column_stride
