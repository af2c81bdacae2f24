"""The back-end interface on a GPU. `base.py` documents the operations."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import cupy
import numpy as np

from charrnn.arrays import Floats, Ints, Keys
from charrnn.backends.base import (
    AttentionArguments,
    Backend,
    ContextArguments,
    ElementwiseFunction,
    Function,
    Recurrence,
    Resets,
    Weight,
)
from charrnn.backends.buffers import Buffers
from charrnn.backends.cuda import contexts, recurrence, softmax
from charrnn.backends.cuda import rows as row_kernels
from charrnn.backends.cuda.device import is_out_of_memory, select_device
from charrnn.backends.cuda.graphs import Call, GraphedFunction, Queue
from charrnn.backends.cuda.kernel import flatten, generate_source
from charrnn.backends.cuda.recurrence import Direction, Loop
from charrnn.backends.cuda.tracing import BLOCK, WARP
from charrnn.errors import CharRNNError, format_option

ROWS_PER_THREAD = 32  # that one thread sums for each atomic addition
ELEMENTS_PER_WARP = 2048  # of a row that one warp sums


class CudaBackend(Backend):
    """Submits traced kernels and cuBLAS matmuls to one GPU."""

    name = "cuda"
    is_accelerator = True

    def __init__(self) -> None:
        self.device = select_device()
        self._queue = Queue()
        self._uses_tf32 = False
        self._scratch = self.create_buffers()
        self._fixed_point_sums = Buffers(partial(cupy.zeros, dtype=np.uint64))
        self._no_floats = cupy.zeros(0, np.float32)
        self._no_ints = cupy.zeros(0, np.int64)

    def __exit__(self, *exception_info: object) -> None:
        if is_out_of_memory(exception_info[1]):
            free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
            raise CharRNNError(
                f"the GPU ran out of memory ({free_bytes / 1e9:.1f} of its {total_bytes / 1e9:.1f} "
                "GB are free); close other programs that use it, or lower "
                f"{format_option('batch_size')}, {format_option('seq_length')} or "
                f"{format_option('hidden')}"
            ) from None

    def with_precision(self, precision: str) -> Backend:
        other = copy.copy(self)
        other._uses_tf32 = precision == "auto"
        return other

    def to_device(self, array: Floats) -> Floats:
        return cupy.asarray(array)

    def create_buffers(self) -> Buffers:
        return Buffers(partial(cupy.zeros, dtype=np.float32))

    def get_scratch(self, row_count: int, column_count: int) -> Floats:
        return self._scratch.get_matrix("from input", row_count, column_count)

    def capture_function(self, function: Function) -> Function:
        return cast(Function, GraphedFunction(function, self._queue))

    def gather_rows(self, out: Floats, rows: Floats, indices: Ints | None = None) -> Floats:
        self._run_kernel(row_kernels.gather_rows, out.size, out, rows, self._replace_none(indices))
        return out

    def scatter_add_rows(
        self, out: Floats, rows: Floats, indices: Ints | None, accumulate: bool
    ) -> None:
        sums = self._fixed_point_sums.get_array("sums", *out.shape)
        part_size = ROWS_PER_THREAD if indices is None else 1
        thread_count = -(-len(rows) // part_size) * rows.shape[1]
        kernel_arguments = sums, rows, self._replace_none(indices), part_size
        self._run_kernel(row_kernels.scatter_add, thread_count, *kernel_arguments)
        self._run_kernel(row_kernels.take_sums, out.size, out, sums, int(accumulate))

    def sum_row_squares(self, out: Floats, rows: Floats) -> Floats:
        is_squared = 1
        if (part_count := -(-rows.shape[1] // ELEMENTS_PER_WARP)) > 1:
            sums = self._scratch.get_array("partial sums", len(rows), part_count)
            kernel_arguments = sums, rows, ELEMENTS_PER_WARP, is_squared
            self._run_kernel(row_kernels.sum_columns, WARP * sums.size, *kernel_arguments)
            rows = sums
            is_squared = 0
        kernel_arguments = out, rows, rows.shape[1], is_squared
        self._run_kernel(row_kernels.sum_columns, WARP * len(rows), *kernel_arguments)
        return out

    def apply_elementwise(
        self,
        function: ElementwiseFunction,
        arrays: Sequence[Floats],
        constants: Floats | None = None,
    ) -> None:
        table = self._no_floats if constants is None else constants
        table = table[None] if table.ndim == 1 else table
        flat = tuple(array.reshape(-1) for array in arrays)
        columns = range(table.shape[1])
        self._run_kernel(
            row_kernels.apply_elementwise, flat[0].size, function, flat, table, columns
        )

    def apply_dropout(
        self, values: Floats, rate: float, key: Keys, first_row: int, batch_size: int
    ) -> None:
        kernel_arguments = values, int(rate * 2**24), 1 / (1 - rate), key, first_row, batch_size
        self._run_kernel(row_kernels.apply_dropout, values.size, *kernel_arguments)

    def linear(self, out: Floats, x: Floats, weight: Weight, bias: Floats | None = None) -> Floats:
        if bias is not None:
            self._run_kernel(row_kernels.broadcast_row, out.size, out, bias)
        return self._run_matmul(out, x, weight.value.T, bias is not None)

    def matmul(self, out: Floats, left: Floats, right: Weight, accumulate: bool = False) -> Floats:
        return self._run_matmul(out, left, right.value, accumulate)

    def matmul_transposed(
        self, out: Floats, left: Floats, right: Floats, accumulate: bool
    ) -> Floats:
        return self._run_matmul(out, left.T, right, accumulate)

    def cross_entropy(self, logits: Floats, targets: Ints, nats: Floats, scale: Floats) -> None:
        self._run_kernel(softmax.cross_entropy, WARP * len(logits), logits, targets, nats, scale)

    def attention_forward(self, arguments: AttentionArguments, out: Floats) -> None:
        self._run_kernel(softmax.attention_forward, WARP * len(out), arguments, out)

    def attention_backward(
        self, arguments: AttentionArguments, d_out: Floats, d_queries: Floats, d_memory: Floats
    ) -> None:
        sums = self._fixed_point_sums.get_array("sums", *d_memory.shape)
        thread_count = WARP * len(d_out)
        self._run_kernel(
            softmax.attention_backward, thread_count, arguments, d_out, d_queries, sums
        )
        self._run_kernel(row_kernels.take_sums, d_memory.size, d_memory, sums, 1)

    def extend_history(self, out: Floats, ids: Ints, resets: Resets, history: Floats) -> None:
        initial = self._no_floats if resets.initial_states is None else resets.initial_states
        arguments = out, ids, resets.mask, initial, self._replace_none(resets.state_indices)
        self._run_kernel(contexts.extend_history, len(history), *arguments, history)

    def add_context_logits(self, arguments: ContextArguments, logits: Floats) -> None:
        self._run_kernel(contexts.forward, len(logits), arguments, logits)

    def context_logits_backward(
        self, arguments: ContextArguments, d_logits: Floats, d_weights: Floats
    ) -> None:
        sums = self._fixed_point_sums.get_array("sums", *d_weights.shape)
        self._run_kernel(contexts.backward, len(d_logits), arguments, d_logits, sums)
        self._run_kernel(row_kernels.take_sums, d_weights.size, d_weights, sums, 1)

    def forward_through_time(
        self, layer: Recurrence, from_input: Floats, state: Floats, outputs: Floats
    ) -> None:
        h = self._scratch.get_array("h", 2 * len(state), outputs.shape[1])
        loop = self._build_loop(
            layer, layer.is_reversed, layer.resets.initial_states, state, outputs
        )
        loop = loop._replace(from_input=from_input, operands=h, weight=layer.weight.value)
        self._run_window(recurrence.make_forward_direction(layer.cell), loop)

    def backward_through_time(
        self, layer: Recurrence, d_outputs: Floats, d_state: Floats, d_gate_sums: Floats
    ) -> None:
        is_descending = not layer.is_reversed
        loop = self._build_loop(
            layer, is_descending, layer.resets.d_initial_states, d_state, d_outputs
        )
        d_from_state = layer.cell.split_activations(layer.saved_activations)[2]
        loop = loop._replace(operands=d_from_state, weight=layer.weight.value.T)
        self._run_window(recurrence.BACKWARD, loop)
        d_gates = layer.saved_activations[:, d_state.shape[1] :][:, : d_gate_sums.shape[1]]
        self.scatter_add_rows(d_gate_sums, d_gates, layer.input_indices, False)

    def _build_loop(
        self, layer: Recurrence, is_descending: bool, initial: Any, state: Floats, outputs: Floats
    ) -> Loop:
        """Return the fields that both directions share. The caller sets the matmul's operands."""
        return Loop(
            cell=layer.cell,
            hidden=outputs.shape[1],
            first_time=len(layer.resets.mask) - 1 if is_descending else 0,
            time_increment=-1 if is_descending else 1,
            mask=layer.resets.mask,
            initial=self._no_floats if initial is None else initial,
            initial_rows=self._no_ints if initial is None else layer.resets.state_indices,
            activations=layer.saved_activations,
            state=state,
            outputs=outputs,
            bias=layer.bias,
            input_indices=self._replace_none(layer.input_indices),
            from_input=self._no_floats,
            operands=self._no_floats,
            weight=self._no_floats,
        )

    def _run_window(self, direction: Direction, loop: Loop) -> None:
        """Run all passes: in the persistent kernel if the layer suits it, or else one by one."""
        step_count, batch_size = loop.mask.shape
        sizes = loop.hidden, batch_size, len(direction.products), loop.weight.shape[1]
        limits = self.device.multiprocessor_count, self.device.max_shared_bytes
        if (
            step_count >= recurrence.MIN_PERSISTENT_STEPS
            and math.prod(sizes) <= recurrence.MAX_MULTIPLICATIONS
            and (selected := recurrence.select_tile(*sizes, *limits))
        ):
            tile, block_count, shared_bytes = selected
            arguments = block_count * BLOCK, direction, loop, tile
            self._run_kernel(recurrence.run_shared_window, *arguments, shared_bytes=shared_bytes)
            return
        products = self._scratch.get_array("products", batch_size, len(loop.weight))
        thread_count = batch_size * loop.hidden
        for i in range(step_count + 1):
            if i:
                first_row = direction.get_operand_row(loop, i, batch_size)
                operand = loop.operands[first_row:][:batch_size]
                self._run_matmul(products, operand, loop.weight.T, False)
            self._run_kernel(recurrence.run_pass, thread_count, direction, loop, i, products)

    def _run_matmul(self, out: Floats, left: Floats, right: Floats, accumulate: bool) -> Floats:
        if out.size:
            launch = partial(self.device.launch_matmul, accumulate, self._uses_tf32)
            self._queue.submit(Call(launch, [out, left, right], [0]))
        return out

    def _run_kernel(
        self, kernel: Callable[..., None], thread_count: int, *arguments: Any, shared_bytes: int = 0
    ) -> None:
        """Run the traced function `kernel` on `thread_count` threads, or enough to fill the GPU."""
        if thread_count:
            leaves: list[Any] = []
            source = generate_source(kernel, flatten(arguments, leaves))
            block_count = -(-thread_count // BLOCK)
            launch = partial(self.device.launch_kernel, source, block_count, shared_bytes)
            self._queue.submit(Call(launch, leaves, source.written))

    def _replace_none(self, indices: Ints | None) -> Ints:
        """Return `indices`, or the empty array that kernels take for None."""
        return self._no_ints if indices is None else indices
