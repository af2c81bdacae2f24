"""The back-end interface in NumPy. `base.py` documents the operations."""

from collections.abc import Sequence

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, Ints, Keys
from charrnn.backends.base import Backend, ElementwiseFunction, Weight
from charrnn.backends.numpy import attention, contexts, softmax, through_time
from charrnn.backends.numpy.through_time import CellArray


class NumpyBackend(Backend):
    """The reference that the other back ends are tested against."""

    name = "numpy"
    forward_through_time = staticmethod(through_time.forward)
    backward_through_time = staticmethod(through_time.backward)
    cross_entropy = staticmethod(softmax.cross_entropy)
    attention_forward = staticmethod(attention.forward)
    attention_backward = staticmethod(attention.backward)
    extend_history = staticmethod(contexts.extend_history)
    add_context_logits = staticmethod(contexts.forward)
    context_logits_backward = staticmethod(contexts.backward)

    def gather_rows(self, out: Floats, rows: Floats, indices: Ints | None = None) -> Floats:
        out[:] = rows[: len(out)] if indices is None else rows[indices]
        return out

    def scatter_add_rows(
        self, out: Floats, rows: Floats, indices: Ints | None, accumulate: bool
    ) -> None:
        if not accumulate:
            out[:] = 0
        np.add.at(out, np.zeros(len(rows), int) if indices is None else indices, rows)

    def sum_row_squares(self, out: Floats, rows: Floats) -> Floats:
        out[: len(rows)] = np.square(rows).sum(axis=1)
        return out

    def apply_elementwise(
        self,
        function: ElementwiseFunction,
        arrays: Sequence[Floats],
        constants: Floats | None = None,
    ) -> None:
        table = np.empty((1, 0), np.float32) if constants is None else np.atleast_2d(constants)
        matrices = [array.reshape(len(table), -1) for array in arrays]
        operands = [*matrices, *table.T[:, :, None]]  # each constant is a column that broadcasts
        results = function(*(operand.view(CellArray) for operand in operands))
        for matrix, result in zip(matrices, results, strict=False):
            matrix[:] = result

    def apply_dropout(
        self, values: Floats, rate: float, key: Keys, first_row: int, batch_size: int
    ) -> None:
        t, b = np.divmod(np.arange(len(values), dtype=np.uint64), np.uint64(batch_size))
        row_keys = rng.draw_bits(key, (t << 32) + first_row + b).astype(np.uint32)
        bits = rng.draw_unit_bits(row_keys[:, None], np.arange(values.shape[1], dtype=np.uint32))
        values *= (bits >= int(rate * 2**24)) * np.float32(1 / (1 - rate))

    def linear(self, out: Floats, x: Floats, weight: Weight, bias: Floats | None = None) -> Floats:
        out[:] = x @ weight.value.T + (0 if bias is None else bias)
        return out

    def matmul(self, out: Floats, left: Floats, right: Weight, accumulate: bool = False) -> Floats:
        out[:] = left @ right.value + (out if accumulate else 0)
        return out

    def matmul_transposed(
        self, out: Floats, left: Floats, right: Floats, accumulate: bool
    ) -> Floats:
        out[:] = left.T @ right + (out if accumulate else 0)
        return out
