"""General matrix multiplication (GEMM), with a right operand that is packed once and reused.

This driver quantizes blocks of the left operand, and dispatches the macro-kernel in
`gemm_tiling.py`, which calls the micro-kernel in `gemm_tile.py`.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import MIN_COMPUTE_BOUND_ROWS
from charrnn.backends.buffers import Buffers
from charrnn.backends.cpu.codegen.jit import Kernel
from charrnn.backends.cpu.codegen.linking import call_kernel
from charrnn.backends.cpu.codegen.registry import register_emitter, register_helper
from charrnn.backends.cpu.kernels import gemm_tiling, quantization
from charrnn.backends.cpu.kernels.formats import FLOAT32, NumberFormat
from charrnn.backends.cpu.kernels.gemm_tiling import ROW_BLOCK
from charrnn.backends.cpu.kernels.packing import PackedMatrix
from charrnn.backends.cpu.runtime.work_stealing import current_thread, dispatch_job

# Example arguments, which select a kernel's specialization.
_EXAMPLE_MATRIX = np.empty((0, 0), np.float32)
_EXAMPLE_PANELS = np.empty((0, 0, 0), np.float32)


class GemmContext(NamedTuple):
    """The workspace and kernel addresses with which another kernel calls GEMM.

    Only the addresses depend on the number format, so the caller is compiled once for all formats.
    """

    workspace: Floats  # (1, ROW_BLOCK, words), or (1, words, ROW_BLOCK) for a transposed left
    quantized_rows: Floats  # (ROW_BLOCK, words): a view of `workspace`
    job_slot: Ints  # see `work_stealing.py`
    quantizer_address: int  # of the kernel that fills `workspace`, or 0 for float32
    macro_kernel_address: int
    driver_address: int  # of `_run_gemm`

    @classmethod
    def from_operand(
        cls, right: PackedMatrix, buffers: Buffers, is_left_transposed: bool = False
    ) -> "GemmContext":
        """Return the context for the operand `right`, with a workspace from `buffers`."""
        word_count = 0 if right.number_format is FLOAT32 else right.panels.shape[1]
        if is_left_transposed:
            workspace = buffers.get_array("gemm workspace", word_count, ROW_BLOCK)
            quantized_rows = workspace.T
        else:
            workspace = quantized_rows = buffers.get_matrix("gemm workspace", ROW_BLOCK, word_count)
        addresses = _load_kernels(right.number_format, is_left_transposed)
        return cls(workspace[None], quantized_rows, current_thread.slot, *addresses)


def matmul(
    out: Floats, left: Floats, right: PackedMatrix, addend: Floats | None, buffers: Buffers
) -> None:
    """Compute `out = addend + left @ right` for `out` (M, N), `left` (M, K) and `right` (K, N).

    `left` may be a transposed view. `addend` is a (1, N) bias, `out` itself, or None for zero.
    """
    addend = np.zeros((1, out.shape[1]), np.float32) if addend is None else addend
    is_left_transposed = left.shape[1] > 1 and left.strides[1] != left.itemsize
    context = GemmContext.from_operand(right, buffers, is_left_transposed)
    _run_gemm(out, addend, left, right.panels, 0, context)


@register_helper
def call_gemm(
    out: Floats, addend: Floats, left: Floats, panels: Floats, iteration: int, context: GemmContext
) -> None:
    """Do the same as `matmul` from inside a kernel, with the right operand's `panels`.

    The parity of `iteration` sets the order of the panels. See `gemm_tiling.py`.
    """
    call_kernel(context.driver_address, (out, addend, left, panels, iteration, context))


@Kernel
def _run_gemm(
    out: Floats, addend: Floats, left: Floats, panels: Floats, iteration: int, context: GemmContext
) -> None:
    workspace, quantized_rows, job_slot, quantizer_address, macro_kernel_address, _ = context
    # float32 needs no workspace, so all its rows form one block.
    block_size = ROW_BLOCK if quantizer_address else len(left) + 1
    for start in range(0, len(left), block_size):
        rows = left[start : start + block_size]
        block_addend = addend[min(start, len(addend) - 1) :]
        if quantizer_address:
            call_kernel(quantizer_address, (workspace, rows))
            rows = quantized_rows[: len(rows)]
        flops = 2 * max(len(rows), MIN_COMPUTE_BOUND_ROWS) * panels.size
        row_block_count = -(-len(rows) // ROW_BLOCK)
        arguments = out[start:], block_addend, rows, panels, iteration + start // block_size
        dispatch_job(job_slot, macro_kernel_address, arguments, flops, row_block_count)


@cache
def _load_kernels(number_format: NumberFormat, is_left_transposed: bool) -> tuple[int, int, int]:
    """Return the addresses of the left operand's quantizer, the macro-kernel and the driver."""
    matrix = _EXAMPLE_MATRIX
    context = GemmContext(_EXAMPLE_PANELS, matrix, current_thread.slot, 0, 0, 0)
    driver_address = _run_gemm.get_address(matrix, matrix, matrix, _EXAMPLE_PANELS, 0, context)
    if number_format is FLOAT32:
        return 0, gemm_tiling.load_macro_kernel(number_format), driver_address
    if is_left_transposed:
        emitter = partial(quantization.quantize_columns, number_format, number_format.zero_point)
    else:
        emitter = partial(quantization.quantize_rows, number_format)
    quantize = register_emitter()(emitter)

    def quantize_left(workspace: Floats, rows: Floats) -> None:
        quantize(workspace, rows)

    quantizer = Kernel(quantize_left, number_format.name, is_left_transposed)
    quantizer_address = quantizer.get_address(_EXAMPLE_PANELS, matrix)
    return quantizer_address, gemm_tiling.load_macro_kernel(number_format), driver_address
