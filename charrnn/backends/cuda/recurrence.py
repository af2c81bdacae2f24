"""The loop over time, around any cell's equations.

In either direction a window is T + 1 passes over the units. Pass i stores an operand: h going
forward, the gates' gradient going backward. Pass i + 1 starts from that operand's product with
W_hh. Two kernels run the passes:

    `run_pass`           one pass, after a cuBLAS matmul; any size
    `run_shared_window`  all passes, with W_hh in shared memory, as in persistent RNNs (Diamos et
                         al., 2016)
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from charrnn.backends.cuda.tracing import (
    BLOCK,
    BLOCK_INDEX,
    LANE,
    THREAD,
    WARP,
    Array,
    Value,
    Variable,
    declare_shared,
    grid_stride_range,
    reduce_lanes,
    select,
    synchronize,
    trace_range,
    when,
)
from charrnn.cells import Cell

# In the persistent kernel, a group of lanes shares the products of one unit for several batch rows.
LANES_PER_GROUP = 8
ROWS_PER_GROUP = 4
UNITS_PER_WARP = WARP // LANES_PER_GROUP
# Outside these limits, cuBLAS is expected to be faster than the persistent kernel.
MAX_MULTIPLICATIONS = 1 << 25  # per time step
MIN_PERSISTENT_STEPS = 4


class Loop(NamedTuple):
    """A `Recurrence` and its arrays, with N = T * B rows. An absent array is an empty one."""

    cell: Cell
    hidden: Any  # H
    first_time: Any  # 0 or T - 1
    time_increment: Any  # 1 or -1
    mask: Any  # (T, B): where the state is reset
    initial: Any  # (n, S * H): the states to reset to, or their gradients
    initial_rows: Any  # (T, B): indices into `initial`
    activations: Any  # (N, slots * H), saved for the backward pass
    state: Any  # (B, S * H), or its gradient
    outputs: Any  # (N, H), or their gradient
    bias: Any  # (G * H,)
    input_indices: Any  # (N,): rows of `from_input`
    from_input: Any  # (N or V, G * H)
    operands: Any  # each pass multiplies B rows of this by the transpose of `weight`
    weight: Any  # W_hh going forward, and its transpose going backward

    def get_time(self, i: Any) -> Any:
        return self.first_time + self.time_increment * i

    def list_columns(self, unit: Value, slot_count: int, first_slot: int = 0) -> list[Value]:
        """Return the column of `unit` in each of `slot_count` slots of H columns."""
        return [(first_slot + slot) * self.hidden + unit for slot in range(slot_count)]


class Direction(NamedTuple):
    """The parts in which the forward and the backward loop differ."""

    # (loop, pass index, batch row, unit, the unit's products)
    run_unit: Callable[[Loop, Value, Value, Value, Sequence[Value]], None]
    # (loop, pass index, batch size) -> the pass's first row in `loop.operands`
    get_operand_row: Callable[[Loop, Any, Any], Any]
    products: range  # one per product of a unit; unlike an int, a range is a compile-time constant


def _run_forward_unit(
    loop: Loop, i: Value, b: Value, unit: Value, products: Sequence[Value]
) -> None:
    """Take step i - 1, and reset the state for step i."""
    cell = loop.cell
    batch_size = loop.state.rows
    state_columns = loop.list_columns(unit, cell.state_count)
    old = tuple(loop.state[b, j] for j in state_columns)
    state = [Variable(value) for value in old]
    with when(i > 0):
        n = loop.get_time(i - 1) * batch_size + b
        gate_columns = loop.list_columns(unit, cell.gate_count)
        row = loop.input_indices.get(loop.input_indices.rows > 0, n, n)
        from_state = tuple(
            product + loop.bias[j] for product, j in zip(products, gate_columns, strict=True)
        )
        from_input = tuple(loop.from_input[row, j] for j in gate_columns)
        new, saved = cell.forward(from_input, from_state, old)
        with when(loop.activations.columns > 0):
            columns = loop.list_columns(unit, len(old + saved))
            for j, value in zip(columns, old + saved, strict=True):
                loop.activations[n, j] = value
        loop.outputs[n, unit] = new[0]
        for variable, value in zip(state, new, strict=True):
            variable.set(value)
    t = loop.get_time(i)
    has_initial = loop.initial.rows > 0
    with when(loop.mask.get(i < loop.mask.rows, (t, b), False)):
        row = loop.initial_rows.get(has_initial, (t, b), 0)
        for variable, j in zip(state, state_columns, strict=True):
            variable.set(loop.initial.get(has_initial, (row, j), 0.0))
    for variable, j in zip(state, state_columns, strict=True):
        loop.state[b, j] = variable
    loop.operands[_get_forward_row(loop, i + 1, batch_size) + b, unit] = state[0]


def _get_forward_row(loop: Loop, i: Any, batch_size: Any) -> Any:
    """Double-buffer h, because some blocks write the next one while others read the current."""
    return i % 2 * batch_size


def _run_backward_unit(
    loop: Loop, i: Value, b: Value, unit: Value, products: Sequence[Value]
) -> None:
    """Finish backpropagating through step i - 1, and backpropagate through the cell at step i."""
    cell = loop.cell
    state_columns = loop.list_columns(unit, cell.state_count)
    d_state = [Variable(loop.state[b, j]) for j in state_columns]
    d_state[0].add(products[0])
    with when(loop.mask.get(i > 0, (t := loop.get_time(i - 1), b), False)):
        for variable, j in zip(d_state, state_columns, strict=True):
            with when(loop.initial.rows > 0):
                loop.initial.add_atomically((loop.initial_rows[t, b], j), variable)
            variable.set(0.0)
    with when(i < loop.mask.rows):
        n = loop.get_time(i) * loop.state.rows + b
        # Adding 0 copies each variable, so the cell's results cannot alias `d_state`.
        d_new = d_state[0] + loop.outputs[n, unit], *(variable + 0.0 for variable in d_state[1:])
        columns = loop.list_columns(unit, cell.state_count + cell.saved_count)
        slots = tuple(loop.activations[n, j] for j in columns)
        *d_sides, d_old = cell.backward(d_new, slots[: cell.state_count], slots[cell.state_count :])
        # If d_from_input and d_from_state share their slots, the dictionary keeps only one.
        for slot, d_gates in dict(zip(cell.gradient_slots, d_sides, strict=True)).items():
            for j, value in zip(
                loop.list_columns(unit, cell.gate_count, slot), d_gates, strict=True
            ):
                loop.activations[n, j] = value
        for variable, value in zip(d_state, d_old, strict=True):
            variable.set(value)
    for variable, j in zip(d_state, state_columns, strict=True):
        loop.state[b, j] = variable


def _get_backward_row(loop: Loop, i: Any, batch_size: Any) -> Any:
    return loop.get_time(i - 1) * batch_size


BACKWARD = Direction(_run_backward_unit, _get_backward_row, range(1))


def make_forward_direction(cell: Cell) -> Direction:
    return Direction(_run_forward_unit, _get_forward_row, range(cell.gate_count))


def run_pass(direction: Direction, loop: Loop, i: Value, products: Array) -> None:
    """Run pass `i`, given the (B, products * H) matrix product of the pass before it."""
    for index in grid_stride_range(loop.state.rows * loop.hidden):
        b, unit = divmod(index, loop.hidden)
        columns = loop.list_columns(unit, len(direction.products))
        direction.run_unit(loop, i, b, unit, [products.get(i > 0, (b, j), 0.0) for j in columns])


class Tile(NamedTuple):
    """The hidden units and batch rows that one block computes."""

    unit_count: Any
    row_count: Any
    stride: Any  # between rows in shared memory


@cache
def select_tile(
    hidden: int,
    batch_size: int,
    product_count: int,
    depth: int,
    multiprocessor_count: int,
    max_shared_bytes: int,
) -> tuple[Tile, int, int] | None:
    """Return the smallest tile that needs at most one block per multiprocessor, if there is one.

    With it come the block count and each block's shared bytes. Each unit takes `product_count`
    dot products of `depth` terms.
    """
    stride = -(-depth // WARP) * WARP + LANES_PER_GROUP  # a warp's units lie in different banks
    options = []
    for unit_count in range(UNITS_PER_WARP, hidden + UNITS_PER_WARP, UNITS_PER_WARP):
        column_blocks = -(-hidden // unit_count)
        if row_blocks := multiprocessor_count // column_blocks:
            row_count = -(-batch_size // (row_blocks * ROWS_PER_GROUP)) * ROWS_PER_GROUP
            shared_bytes = 4 * (product_count * unit_count + row_count) * stride
            if shared_bytes <= max_shared_bytes:
                block_count = column_blocks * -(-batch_size // row_count)
                options.append((Tile(unit_count, row_count, stride), block_count, shared_bytes))
    return min(
        options, key=lambda x: (x[0].unit_count * x[0].row_count, x[0].row_count), default=None
    )


def run_shared_window(direction: Direction, loop: Loop, tile: Tile) -> None:
    """Run all passes, with a grid barrier after each. It needs a cooperative launch."""
    unit_count, row_count, stride = tile
    product_count = len(direction.products)
    batch_size = loop.state.rows
    depth = loop.weight.columns
    row_block, column_block = divmod(BLOCK_INDEX, (loop.hidden + unit_count - 1) // unit_count)
    first_row = row_block * row_count
    first_unit = column_block * unit_count
    weights = declare_shared(0, product_count * unit_count, stride)
    operand = declare_shared(product_count * unit_count * stride, row_count, stride)
    for index in trace_range(THREAD, product_count * unit_count * depth, BLOCK):
        j, k = divmod(index, depth)
        product = j // unit_count
        unit = first_unit + j % unit_count
        weights[j, k] = loop.weight.get(unit < loop.hidden, (product * loop.hidden + unit, k), 0.0)

    for i in trace_range(0, loop.mask.rows + 1):
        term_count = select(i > 0, depth, 0)
        source_row = direction.get_operand_row(loop, i, batch_size) + first_row
        for index in trace_range(THREAD, row_count * term_count, BLOCK):
            r, k = divmod(index, depth)
            operand[r, k] = loop.operands.get(first_row + r < batch_size, (source_row + r, k), 0.0)
        synchronize("block")
        first_task = THREAD // LANES_PER_GROUP
        task_count = unit_count * row_count // ROWS_PER_GROUP
        for task in trace_range(first_task, task_count, BLOCK // LANES_PER_GROUP):
            row_group, j = divmod(task, unit_count)
            lane = LANE % LANES_PER_GROUP
            sums = [[Variable(0.0) for _ in range(ROWS_PER_GROUP)] for _ in range(product_count)]
            for k in trace_range(lane, term_count, LANES_PER_GROUP):
                xs = [operand[row_group * ROWS_PER_GROUP + r, k] for r in range(ROWS_PER_GROUP)]
                for product, totals in enumerate(sums):
                    weight = weights[product * unit_count + j, k]
                    for total, x in zip(totals, xs, strict=True):
                        total.add(weight * x)
            products = [_reduce_to_own_row(totals, lane) for totals in sums]
            b = first_row + row_group * ROWS_PER_GROUP + lane
            unit = first_unit + j
            with when((lane < ROWS_PER_GROUP) & (b < batch_size) & (unit < loop.hidden)):
                direction.run_unit(loop, i, b, unit, products)
        synchronize("grid")


def _reduce_to_own_row(totals: Sequence[Value], lane: Value) -> Value:
    """Sum each of `totals` across the group's lanes. Lane r returns the sum of `totals[r]`."""
    result, *others = (reduce_lanes(total, lanes=LANES_PER_GROUP) for total in totals)
    for r, other in enumerate(others, 1):
        result = select(lane.equals(r), other, result)
    return result
