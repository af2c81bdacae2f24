"""The tagger's network: an encoder, and a linear head at every position."""

from charrnn.arrays import Floats
from charrnn.data.packing import PackedBatch
from charrnn.tasks.supervised.network import EncoderNetwork


class TaggerNetwork(EncoderNetwork):
    """Classifies the encoder's output at each of a batch's T * B positions.

    With D as `encoder.output_size` and C tags, the only parameters besides the encoder's are
    `head.weight` (C, D) and `head.bias` (C,).
    """

    def forward(self, batch: PackedBatch) -> Floats:
        """Return the encoder's outputs (T * B, D) for `batch`."""
        return self.encoder.encode_sequences(batch)

    def backward(self, batch: PackedBatch, d_outputs: Floats) -> None:
        """Accumulate the encoder's gradients for `d_outputs` (T * B, D)."""
        self.encoder.backward(d_outputs)
