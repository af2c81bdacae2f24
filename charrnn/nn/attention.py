"""Dot-product attention: each query takes a weighted mean of one sequence's encoder outputs."""

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import AttentionArguments
from charrnn.nn.module import Layer


class Attention(Layer):
    """Attention without parameters. The memory rows are both the keys and the values."""

    def forward(
        self,
        queries: Floats,
        memory: Floats,
        batch_size: int,
        start_offsets: Ints,
        lengths: Ints,
        out: Floats,
    ) -> Floats:
        """Fill and return `out` (Q, D), the context vectors of `queries` (Q, D).

        `memory` (T * batch_size, D) is time-major. Query q attends to `lengths[q]` of its rows,
        which begin at `start_offsets[q]` and are `batch_size` apart.
        """
        weights = self.buffers.get_matrix("weights", len(queries), len(memory) // batch_size)
        self.arguments = AttentionArguments(
            queries, memory, start_offsets, lengths, batch_size, weights
        )
        self.backend.attention_forward(self.arguments, out)
        return out

    def backward(self, d_out: Floats, d_queries: Floats, d_memory: Floats) -> None:
        """Backpropagate `d_out` (Q, D) into `d_queries` (Q, D) and `d_memory` (N, D).

        Both are accumulated, because other layers also read the queries and the memory.
        """
        self.backend.attention_backward(self.arguments, d_out, d_queries, d_memory)
