"""The `Backend` interface on compiled kernels, which hides packing, threading and replay."""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any, cast

from charrnn.arrays import Floats, Ints, Keys
from charrnn.backends.base import (
    MIN_COMPUTE_BOUND_ROWS,
    ActiveSamples,
    AttentionArguments,
    Backend,
    ContextArguments,
    DecodingStep,
    ElementwiseFunction,
    Function,
    Recurrence,
    Resets,
    SamplingFilters,
    SamplingLoop,
    Weight,
)
from charrnn.backends.buffers import Buffers
from charrnn.backends.cpu.kernels import (
    attention,
    contexts,
    dropout,
    elementwise,
    formats,
    gemm,
    generate,
    recurrence,
    softmax,
)
from charrnn.backends.cpu.kernels import rows as row_kernels
from charrnn.backends.cpu.kernels.formats import NumberFormat
from charrnn.backends.cpu.kernels.packing import PackedMatrix, pack_matrix
from charrnn.backends.cpu.runtime.pool import ThreadPool
from charrnn.backends.cpu.runtime.replay import ReplayedFunction
from charrnn.backends.cpu.runtime.work_stealing import MIN_FLOPS_PER_CHUNK

# A thread processes its rows in micro-batches, whose saved activations should fit in the cache.
MICRO_BATCH_BYTES = 8 << 20
MIN_MICRO_BATCH_ROWS = 16  # with fewer, the GEMMs are bound by loading the weights
MAX_PREPACKED_BYTES_PER_THREAD = 4 << 20  # packed copies of more weights would not stay cached


class _ThreadLocalBuffers(threading.local, Buffers):
    """A separate `Buffers` for each thread."""


class CpuBackend(Backend):
    """Runs the operations on up to `thread_count` threads. `Backend` documents each of them."""

    name = "cpu"

    def __init__(self, thread_count: int) -> None:
        self.worker_count = thread_count
        self._pool = ThreadPool(thread_count)
        self._scratch = _ThreadLocalBuffers()
        self._max_prepacked_bytes = math.inf
        self._format = formats.FLOAT32

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def with_precision(self, precision: str) -> Backend:
        return self.with_format(formats.TRAINING_FORMAT if precision == "auto" else formats.FLOAT32)

    def for_inference(self, precision: str | None) -> Backend:
        return self.with_format(formats.INFERENCE_FORMAT) if precision == "int8" else self

    def with_format(self, number_format: NumberFormat) -> "CpuBackend":
        """Return a back end that shares this thread pool, with GEMMs in `number_format`."""
        backend = copy.copy(self)
        backend._format = number_format
        backend.number_format = number_format.name
        return backend

    def get_scratch(self, row_count: int, column_count: int) -> Floats:
        return self._scratch.get_matrix("from input", row_count, column_count)

    def prepare_weights(self, matrices: Iterable[Weight], training: bool = False) -> None:
        matrices = list(matrices)
        if sum(weight.value.nbytes for weight in matrices) > self._max_prepacked_bytes:
            return  # each GEMM packs its operand instead, which saves two copies of the weights
        for weight in matrices:
            buffers = weight.prepared_forms.setdefault("buffers", Buffers())
            weight.prepared_forms["Wᵀ"] = pack_matrix(weight.value.T, self._format, buffers, "Wᵀ")
            if training:
                weight.prepared_forms["W"] = pack_matrix(weight.value, self._format, buffers, "W")

    def plan_shards(
        self,
        row_count: int,
        flops_per_row: int,
        recurrent_weight_count: int,
        saved_bytes_per_row: int,
    ) -> list[list[slice]]:
        total_flops = max(row_count, MIN_COMPUTE_BOUND_ROWS) * flops_per_row
        shards = []
        for shard in self._pool.partition_rows(
            row_count, total_flops, _get_min_thread_rows(recurrent_weight_count)
        ):
            size = shard.stop - shard.start
            cached_count = round(size * saved_bytes_per_row / MICRO_BATCH_BYTES)
            count = max(1, min(size // MIN_MICRO_BATCH_ROWS, cached_count))
            boundaries = (shard.start + size * n // count for n in range(count + 1))
            shards.append([slice(start, stop) for start, stop in pairwise(boundaries)])
        # With a single micro-batch, each packed matrix would be used only once.
        is_reused = sum(map(len, shards)) > 1
        self._max_prepacked_bytes = MAX_PREPACKED_BYTES_PER_THREAD * len(shards) if is_reused else 0
        return shards

    def run_row_slices(
        self,
        job: Callable[[int, slice], None],
        row_count: int,
        flops: int,
        recurrent_weight_count: int = 0,
    ) -> None:
        min_rows = _get_min_thread_rows(recurrent_weight_count)
        row_slices = self._pool.partition_rows(row_count, flops, min_rows)
        # A thread without rows is woken only if it can steal columns of a large matrix.
        max_threads = self.worker_count if min_rows > 1 else len(row_slices)
        tasks = (partial(job, index, row_slice) for index, row_slice in enumerate(row_slices))
        self._pool.run_tasks(tasks, flops, max_threads)

    def run_tasks(self, tasks: Iterable[Callable[[], Any]], flops: float = math.inf) -> None:
        self._pool.run_tasks(tasks, flops)

    def enable_work_stealing(self, flops: float) -> AbstractContextManager[None]:
        return self._pool.enable_work_stealing(flops)

    def capture_function(self, function: Function) -> Function:
        return cast(Function, ReplayedFunction(function))

    def gather_rows(self, out: Floats, rows: Floats, indices: Ints | None = None) -> Floats:
        return row_kernels.gather_rows(out, rows, indices)

    def scatter_add_rows(
        self, out: Floats, rows: Floats, indices: Ints | None, accumulate: bool
    ) -> None:
        row_kernels.scatter_add_rows(out, rows, indices, accumulate)

    def sum_row_squares(self, out: Floats, rows: Floats) -> Floats:
        return row_kernels.sum_row_squares(out, rows)

    def apply_elementwise(
        self,
        function: ElementwiseFunction,
        arrays: Sequence[Floats],
        constants: Floats | None = None,
    ) -> None:
        elementwise.apply_elementwise(function, arrays, constants)

    def apply_dropout(
        self, values: Floats, rate: float, key: Keys, first_row: int, batch_size: int
    ) -> None:
        dropout.apply_dropout(values, rate, key, first_row, batch_size)

    def linear(self, out: Floats, x: Floats, weight: Weight, bias: Floats | None = None) -> Floats:
        addend = None if bias is None else bias[None]
        gemm.matmul(out, x, self._get_packed(weight, "Wᵀ"), addend, self._scratch)
        return out

    def matmul(self, out: Floats, left: Floats, right: Weight, accumulate: bool = False) -> Floats:
        gemm.matmul(
            out, left, self._get_packed(right, "W"), out if accumulate else None, self._scratch
        )
        return out

    def matmul_transposed(
        self, out: Floats, left: Floats, right: Floats, accumulate: bool
    ) -> Floats:
        return self.matmul(out, left.T, Weight(right), accumulate)

    def cross_entropy(self, logits: Floats, targets: Ints, nats: Floats, scale: Floats) -> None:
        softmax.compute_cross_entropy(logits, targets, nats, scale)

    def forward_through_time(
        self, layer: Recurrence, from_input: Floats, state: Floats, outputs: Floats
    ) -> None:
        weight = self._get_packed(layer.weight, "Wᵀ")
        recurrence.forward(layer, weight, from_input, state, outputs, self._scratch)

    def backward_through_time(
        self, layer: Recurrence, d_outputs: Floats, d_state: Floats, d_gate_sums: Floats
    ) -> None:
        weight = self._get_packed(layer.weight, "W")
        recurrence.backward(layer, weight, d_outputs, d_state, d_gate_sums, self._scratch)

    def attention_forward(self, arguments: AttentionArguments, out: Floats) -> None:
        attention.forward(arguments, out)

    def attention_backward(
        self, arguments: AttentionArguments, d_out: Floats, d_queries: Floats, d_memory: Floats
    ) -> None:
        attention.backward(arguments, d_out, d_queries, d_memory)

    def extend_history(self, out: Floats, ids: Ints, resets: Resets, history: Floats) -> None:
        initial = history[:0] if resets.initial_states is None else resets.initial_states
        state_indices = ids if resets.state_indices is None else resets.state_indices
        contexts.extend_history(out, ids, resets.mask, initial, state_indices, history)

    def add_context_logits(self, arguments: ContextArguments, logits: Floats) -> None:
        contexts.forward(arguments, logits)

    def context_logits_backward(
        self, arguments: ContextArguments, d_logits: Floats, d_weights: Floats
    ) -> None:
        contexts.backward(arguments, d_logits, d_weights)

    def build_sampling_loop(
        self, decoding_step: DecodingStep, allow_quantization: bool
    ) -> SamplingLoop:
        has_contexts = decoding_step.contexts is not None
        sampling_kernel = generate.build_sampling_kernel(decoding_step.cell, has_contexts)
        number_format = formats.INFERENCE_FORMAT if allow_quantization else self._format
        network = self._get_packed_network(decoding_step, number_format)
        network = network._replace(contexts=decoding_step.contexts or 0)

        def run_loop(
            samples: ActiveSamples, filters: SamplingFilters, position: int, output_ids: Ints
        ) -> int:
            scratch = generate.StepBuffers.allocate(
                network, number_format, len(samples.state), self._scratch
            )
            return int(sampling_kernel(network, samples, scratch, filters, position, output_ids))

        return run_loop

    def _get_packed_network(
        self, decoding_step: DecodingStep, number_format: NumberFormat
    ) -> generate.PackedNetwork:
        """Return the weights of `decoding_step` in the sampling kernel's layout, and cache them."""
        (input_weight, input_bias), *other_layers = decoding_step.linear_layers
        head_weight, _ = decoding_step.linear_layers[-1]
        network_cache = head_weight.prepared_forms
        key = ("network", number_format)
        if key not in network_cache:
            biases = [bias.copy() for _, bias in other_layers]
            biases[-1][decoding_step.banned_ids] = -math.inf
            matrices = [
                pack_matrix(weight.value.T, number_format, Buffers(), "")
                for weight, _ in other_layers
            ]
            placeholder_table = input_bias[None]
            network_cache[key] = generate.PackedNetwork.from_matrices(
                placeholder_table, matrices, biases
            )
        # The input table is cached separately, because each label has a different embedding.
        embedding = decoding_step.embedding
        if "table" not in embedding.prepared_forms:
            table = Buffers().get_array("table", len(embedding.value), len(input_bias))
            self.linear(table, embedding.value, input_weight, input_bias)
            embedding.prepared_forms["table"] = table
        return network_cache[key]._replace(input_table=embedding.prepared_forms["table"])

    def _get_packed(self, weight: Weight, form: str) -> PackedMatrix:
        """Return `weight` as "W" or "Wᵀ". Unless it is prepacked, pack it into scratch memory."""
        matrix = weight.value if form == "W" else weight.value.T
        return weight.prepared_forms.get(form) or pack_matrix(
            matrix, self._format, self._scratch, "right operand"
        )


def _get_min_thread_rows(weight_count: int) -> int:
    """Return the minimum rows per thread, for a recurrent matrix of `weight_count` elements.

    Below it, partitioning a large matrix's columns among the threads is faster.
    """
    return (
        MIN_COMPUTE_BOUND_ROWS
        if MIN_COMPUTE_BOUND_ROWS * weight_count >= 2 * MIN_FLOPS_PER_CHUNK
        else 1
    )
