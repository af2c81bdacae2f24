"""The classifier's network: an encoder, attention pooling and a linear head."""

import numpy as np

from charrnn.arrays import Floats
from charrnn.data.packing import PackedBatch
from charrnn.nn.attention import Attention
from charrnn.nn.embedding import Embedding
from charrnn.nn.encoder import Encoder
from charrnn.tasks.supervised.network import EncoderNetwork


class ClassifierNetwork(EncoderNetwork):
    """Pools each text's encoder outputs by attention, with one learned query.

    The query is initialized to zero, so training starts from mean pooling. With D as
    `encoder.output_size` and C as `class_count`, the parameters besides the encoder's are:

    | Parameter | Shape |
    | `head.weight`, `head.bias` | (C, D), (C,) |
    | `query.weight` | (1, D) |
    """

    def __init__(self, encoder: Encoder, class_count: int) -> None:
        super().__init__(encoder, class_count)
        self.query = Embedding("query", 1, encoder.output_size, 0.0)
        self.pooling = Attention()
        self.flops_per_token = encoder.flops_per_token  # the head runs only once per text

    def forward(self, batch: PackedBatch) -> Floats:
        """Return the pooled vectors (K * B, D) for the K slots in each of `batch`'s B rows."""
        query_ids = np.zeros(batch.start_offsets.size, np.int64)
        queries = self.query.forward(query_ids, as_table=False).values
        pooled = self.buffers.get_matrix("pooled", *queries.shape)
        memory = self.encoder.encode_sequences(batch)
        batch_size = batch.inputs.shape[1]
        return self.pooling.forward(
            queries, memory, batch_size, batch.start_offsets.ravel(), batch.lengths.ravel(), pooled
        )

    def backward(self, batch: PackedBatch, d_outputs: Floats) -> None:
        """Accumulate the query's and the encoder's gradients for `d_outputs` (K * B, D)."""
        d_queries = self.get_zeroed_buffer("d_queries", *d_outputs.shape)
        d_memory = self.get_zeroed_buffer("d_memory", batch.inputs.size, self.encoder.output_size)
        self.pooling.backward(d_outputs, d_queries, d_memory)
        self.query.backward(d_queries)
        self.encoder.backward(d_memory)
