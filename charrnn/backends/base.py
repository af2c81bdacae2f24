"""The back-end interface: the operations that layers, optimizers and samplers may call.

`numpy/` is the reference implementation. Shapes use these letters:

    T  time steps in a window     H  hidden units     G  gates of the cell
    B  batch size                 L  layers           S  state vectors of the cell
    N  T * B rows, time-major     V  symbols or classes

Operations write into arrays that the caller owns, and those that return an array return `out`.
A matrix may have any row stride, but its rows are contiguous unless the operation says otherwise.
An array that is written must not overlap any other argument, except where the operation allows it.
Arrays that are only read may overlap each other. Indices are not checked against bounds.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self, TypeVar

from charrnn.arrays import Bools, Floats, Ints, Keys
from charrnn.backends.buffers import Buffers
from charrnn.cells import Cell
from charrnn.data.contexts import ContextTable

ElementwiseFunction = Callable[
    ..., tuple[Any, ...]
]  # limited to the arithmetic of `cells.cell.Number`
Function = TypeVar("Function", bound=Callable[..., Any])

# Work is measured in floating-point operations. Reading and writing one element takes as long as
# this many take in a matmul.
FLOPS_PER_ELEMENT_ACCESS = 20
# A matmul with fewer rows is bound by loading the weights, and takes as long as one with this many.
MIN_COMPUTE_BOUND_ROWS = 4
compile_times: list[float] = []  # seconds of each compilation, which time budgets exclude


class Weight:
    """A weight array, with a cache of the forms that a back end derives from it, such as packed."""

    def __init__(self, value: Floats) -> None:
        self.value = value
        self.prepared_forms: dict[Any, Any] = {}


class Resets(NamedTuple):
    """The steps before which a row's state is reset, to zero or to one of n initial states."""

    mask: Bools  # (T, B)
    initial_states: Floats | None = None  # (n, L, S * H); None resets to zero
    state_indices: Ints | None = None  # (T, B): indices into `initial_states`
    d_initial_states: Floats | None = None  # (n, L, S * H): the backward pass accumulates into it


class Recurrence(NamedTuple):
    """The arguments that one layer's forward and backward passes over one window share."""

    cell: Cell
    weight: Weight  # W_hh, (G * H, H)
    bias: Floats  # b_hh, (G * H,)
    resets: Resets  # with this layer's initial states only, (n, S * H)
    input_indices: Ints | None  # (N,): row indices into `from_input`, if that is a lookup table
    saved_activations: Floats  # (N, cell.slot_count * H), or (N, 0) if no backward pass follows
    is_reversed: bool = False  # runs from the last step to the first


class AttentionArguments(NamedTuple):
    """Query n attends to `memory[start_offsets[n] + stride * i]` for i in `range(lengths[n])`."""

    queries: Floats  # (Q, D)
    memory: Floats  # (N, D): both the keys and the values
    start_offsets: Ints  # (Q,)
    lengths: Ints  # (Q,)
    stride: int
    weights: Floats  # (Q, maximum length): the attention weights, kept for the backward pass


class ContextArguments(NamedTuple):
    """The lookups of N positions in a context table, for orders from 2 to K."""

    table: ContextTable
    weights: Floats  # of shape `data.contexts.get_weight_shape(K)`
    histories: Floats  # (N, K): the latest symbol ids plus 1, newest first; 0 before a text's start
    gates: Floats  # (N, K - 1): the factor of each order's weights
    excluded_ids: Ints  # (N,): a successor whose count is reduced by 1, or -1


class SamplingFilters(NamedTuple):
    """The parameters that turn logits into a sampling distribution, and the stop condition."""

    inverse_temperature: float  # 1 / temperature
    top_k: int  # 0 keeps all symbols
    top_p: float
    min_p: float
    end_id: int  # the symbol that ends a sample, or -1


class ActiveSamples(NamedTuple):
    """B unfinished samples and their n recurrent states. If `state_indices` is empty, n is B."""

    state: Floats  # (n, L, S * H): the state before reading `last_ids`
    last_ids: Ints  # (n,): the next input symbols
    state_indices: (
        Ints  # (B,): each sample's index into `state`, if samples share states; else empty
    )
    keys: Keys  # (B,): each sample's random key
    batch_indices: Ints  # (B,): each sample's row in the output


class DecodingStep(NamedTuple):
    """One step of a language model: as a function, and as parameters for a fused kernel."""

    step: Callable[[Ints, Floats], tuple[Floats, Floats]]  # (ids, state) -> (logits, new state)
    cell: Cell
    embedding: Weight
    # The (weight, bias) of each layer's ih and hh, and then of the head.
    linear_layers: Sequence[tuple[Weight, Floats]]
    banned_ids: list[int]  # symbols that are never sampled
    # For one position, if the network has n-gram logits. The state's last layer is the history.
    contexts: ContextArguments | None = None


SamplingLoop = Callable[
    [ActiveSamples, SamplingFilters, int, Ints], int
]  # see `Backend.build_sampling_loop`


class CapturedFunction(ABC):
    """The result of `Backend.capture_function`. It is replayed while its arguments are the same."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.recordings: dict[Any, Any] = {}
        self._arguments: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._arguments is None or not all(map(operator.is_, arguments, self._arguments)):
            # A first call is not recorded, because buffers grow and kernels compile during it.
            self._arguments = arguments
            self.recordings = {}
            return self.function(*arguments)
        return self.replay(arguments)

    @abstractmethod
    def replay(self, arguments: tuple[Any, ...]) -> Any:
        """Run the entry of `recordings`, first recording `function(*arguments)` if it has none."""


class Backend(ABC):
    """The arithmetic on one device. As a context manager, it releases its threads on exit."""

    name: str  # the value of the `device` option
    worker_count = 1
    is_accelerator = False  # has separate memory, and runs operations asynchronously
    number_format = "float32"  # of prepared weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def with_precision(self, precision: str) -> "Backend":
        """Return a back end for training. If `precision` is "auto", matmuls may round operands."""
        return self

    def for_inference(self, precision: str | None) -> "Backend":
        """Return a back end for inference. `precision` is None unless it was set explicitly."""
        return self

    def to_device(self, array: Floats) -> Floats:
        """Return `array`, copied to the device if it is not there. `arrays.to_host` is the inverse.

        Operations also accept host arrays, which they upload and, if written, download.
        """
        return array

    def create_buffers(self) -> Buffers:
        """Return a new, empty set of buffers that allocates on the device."""
        return Buffers()

    def get_scratch(self, row_count: int, column_count: int) -> Floats:
        """Return an uninitialized matrix that is valid until this worker's next call."""
        return self.create_buffers().get_matrix("scratch", row_count, column_count)

    def prepare_weights(self, matrices: Iterable[Weight], training: bool = False) -> None:
        """Cache `matrices` in the layout for `linear` and, if `training`, in that for `matmul`.

        Once a matrix has been prepared, it must be prepared again after each change to its value.
        """
        return

    # Parallelism. By default, a single worker runs everything in order.

    def plan_shards(
        self,
        row_count: int,
        flops_per_row: int,
        recurrent_weight_count: int,
        saved_bytes_per_row: int,
    ) -> list[list[slice]]:
        """Return, for each worker, the slices of a batch that it processes one after another.

        Args:
            row_count: The batch size.
            flops_per_row: The work for one row of the batch.
            recurrent_weight_count: The number of elements in one W_hh.
            saved_bytes_per_row: The size of one row's saved activations.
        """
        return [[slice(0, row_count)]]

    def run_row_slices(
        self,
        job: Callable[[int, slice], None],
        row_count: int,
        flops: int,
        recurrent_weight_count: int = 0,
    ) -> None:
        """Call `job(worker_index, row_slice)` on a partition of `row_count` rows, and wait.

        `flops` is the work for all rows, and `recurrent_weight_count` is as in `plan_shards`.
        """
        job(0, slice(0, row_count))

    def run_tasks(self, tasks: Iterable[Callable[[], Any]], flops: float = math.inf) -> None:
        """Run the independent `tasks`, whose total work is `flops`, and wait for all of them."""
        for task in tasks:
            task()

    def enable_work_stealing(self, flops: float) -> AbstractContextManager[None]:
        """Let idle workers take parts of the operations in a block whose total work is `flops`."""
        return nullcontext()

    def capture_function(self, function: Function) -> Function:
        """Wrap `function`, so that calls with the same arguments may be replayed without Python.

        A replay repeats only the back-end operations. In `function`, therefore, only they may read
        or write values that change between calls, and they may write only to arrays on the device.
        """
        return function

    # Arithmetic.

    @abstractmethod
    def gather_rows(self, out: Floats, rows: Floats, indices: Ints | None = None) -> Floats:
        """Compute `out[i] = rows[indices[i]]` for `out` (M, D), `rows` (R, D) and `indices` (M,).

        If `indices` is None, the first M rows are copied in order.
        """

    @abstractmethod
    def scatter_add_rows(
        self, out: Floats, rows: Floats, indices: Ints | None, accumulate: bool
    ) -> None:
        """Compute `out[indices[i]] += rows[i]` for `out` (M, D), `rows` (R, D) and `indices` (R,).

        If `indices` is None, every row is added to `out[0]`. If `accumulate` is False, `out` is
        zeroed first.
        """

    @abstractmethod
    def sum_row_squares(self, out: Floats, rows: Floats) -> Floats:
        """Compute `out[i] = sum(rows[i] ** 2)` for `rows` (R, D) and `out` (R,), of any stride."""

    @abstractmethod
    def apply_elementwise(
        self,
        function: ElementwiseFunction,
        arrays: Sequence[Floats],
        constants: Floats | None = None,
    ) -> None:
        """Call `function(*elements, *constants)` at each index of `arrays`, in place.

        Args:
            function: Returns k values, which replace the elements of the first k arrays.
            arrays: Contiguous arrays of the same size.
            constants: (C,) for all elements, or (R, C) for the R rows of each array.
        """

    @abstractmethod
    def apply_dropout(
        self, values: Floats, rate: float, key: Keys, first_row: int, batch_size: int
    ) -> None:
        """Zero each element with probability `rate`, and scale the others by 1 / (1 - `rate`).

        Args:
            values: (T * batch_size, H), changed in place.
            rate: The dropout probability, below 1.
            key: (1,), the random key. The same key gives the same mask on every back end.
            first_row: The index of this shard's first row in the whole batch, so that the mask
                does not depend on the sharding.
            batch_size: The number of rows in this shard.
        """

    @abstractmethod
    def linear(self, out: Floats, x: Floats, weight: Weight, bias: Floats | None = None) -> Floats:
        """Compute `out` (M, D) = `x` (M, K) `weight`ᵀ + `bias` (D,), for `weight` (D, K)."""

    @abstractmethod
    def matmul(self, out: Floats, left: Floats, right: Weight, accumulate: bool = False) -> Floats:
        """Compute `out` (M, D) = `left` (M, K) `right` (K, D). If `accumulate`, add it to `out`.

        Either operand may be a transposed view.
        """

    @abstractmethod
    def matmul_transposed(
        self, out: Floats, left: Floats, right: Floats, accumulate: bool
    ) -> Floats:
        """Compute `out` (M, D) = `left`ᵀ `right`, for `left` (K, M) and `right` (K, D).

        If `accumulate`, the result is added to `out`.
        """

    @abstractmethod
    def cross_entropy(self, logits: Floats, targets: Ints, nats: Floats, scale: Floats) -> None:
        """Compute each row's loss, and overwrite `logits` with the gradient.

        Args:
            logits: (N, V). They become the gradient of `scale[0] * sum(nats)` or, if `scale[0]`
                is 0, unnormalized probabilities in the rows that have a target.
            targets: (N,). A row with a negative target has zero loss and zero gradient.
            nats: (N,), set to `-log softmax(logits)[target]`.
            scale: (2,): the gradient's scale, and the label smoothing, which affects only the
                gradient. They are in an array so that a replay reads their current values.
        """

    @abstractmethod
    def forward_through_time(
        self, layer: Recurrence, from_input: Floats, state: Floats, outputs: Floats
    ) -> None:
        """Run one recurrent layer over a window.

        Args:
            layer: Each row of its `saved_activations` is set to the previous state, followed by
                the values that the cell saves.
            from_input: W_ih x + b_ih, (N, G * H), or a table that `layer.input_indices` indexes.
                If it is not a table, it may alias the d_from_input columns of `saved_activations`.
            state: (B, S * H), advanced in place from the initial state to the final one.
            outputs: (N, H), set to h at each step.
        """

    @abstractmethod
    def backward_through_time(
        self, layer: Recurrence, d_outputs: Floats, d_state: Floats, d_gate_sums: Floats
    ) -> None:
        """Backpropagate through the window that `forward_through_time` ran with `layer`.

        Args:
            layer: In its `saved_activations`, the gate gradients overwrite the values that the
                cell saved. `Cell.split_activations` returns views of them.
            d_outputs: (N, H), the gradient of `outputs`.
            d_state: (B, S * H), changed in place from the final state's gradient to the initial's.
            d_gate_sums: (R, cell.gate_gradient_count * H), set to the gate gradients summed by
                `layer.input_indices`. If those are None, R is 1 and the sum is over all rows.
        """

    @abstractmethod
    def attention_forward(self, arguments: AttentionArguments, out: Floats) -> None:
        """Compute dot-product attention.

        `arguments.weights` is set to softmax(query · memory row), up to each query's length, and
        `out` (Q, D) to the weighted sums of the memory rows.
        """

    @abstractmethod
    def attention_backward(
        self, arguments: AttentionArguments, d_out: Floats, d_queries: Floats, d_memory: Floats
    ) -> None:
        """Accumulate into `d_queries` (Q, D) and `d_memory` (N, D), given `d_out` (Q, D).

        `arguments` must be as `attention_forward` left them.
        """

    @abstractmethod
    def extend_history(self, out: Floats, ids: Ints, resets: Resets, history: Floats) -> None:
        """Push `ids` (T, B) into `history` (B, K), and write each step's result to `out` (N, K).

        See `ContextArguments.histories`. `resets.initial_states` are histories too, (n, K).
        """

    @abstractmethod
    def add_context_logits(self, arguments: ContextArguments, logits: Floats) -> None:
        """Add the weight of each successor of each position's contexts to `logits` (N, V)."""

    @abstractmethod
    def context_logits_backward(
        self, arguments: ContextArguments, d_logits: Floats, d_weights: Floats
    ) -> None:
        """Add the gradient of `arguments.weights` for `d_logits` (N, V) to `d_weights`."""

    def build_sampling_loop(
        self, decoding_step: DecodingStep, allow_quantization: bool
    ) -> SamplingLoop | None:
        """Return a fused sampling loop for `decoding_step`, or None to select the generic loop.

        If `allow_quantization` is True, the loop may use a lower-precision number format.

        `loop(samples, filters, position, sampled_ids)` fills `sampled_ids` (samples, steps), where
        `position` symbols have been sampled before. It moves the unfinished samples to the front
        of `samples`, and returns their count. If samples share states, it takes a single step and
        changes only `samples.state`.
        """
        return None
