"""The base class of the networks that encode a whole text."""

from abc import abstractmethod

from charrnn.arrays import Floats
from charrnn.data.packing import PackedBatch
from charrnn.model.metadata import ModelMetadata
from charrnn.nn.encoder import Encoder
from charrnn.nn.head import Head
from charrnn.nn.network import Network


def build_encoder(metadata: ModelMetadata) -> Encoder:
    """Return the encoder that `metadata` describes, without weights."""
    direction_count = 2 if metadata.task_config.direction == "both" else 1
    symbol_count = len(metadata.vocabulary)
    return Encoder.create_for_sequences(
        metadata.architecture, direction_count, symbol_count, len(metadata.bigrams)
    )


class EncoderNetwork(Network):
    """An encoder and a softmax head. A subclass computes the head's inputs from the encoder."""

    state_shape = 0, 0  # no recurrent state is carried between batches

    def __init__(self, encoder: Encoder, class_count: int) -> None:
        self.encoder = encoder
        self.head = Head("head", encoder.output_size, class_count)
        self.flops_per_token = encoder.flops_per_token + 2 * encoder.output_size * class_count

    @abstractmethod
    def forward(self, batch: PackedBatch) -> Floats:
        """Return the head's inputs (N, D), one row for each element of `batch.targets`."""

    @abstractmethod
    def backward(self, batch: PackedBatch, d_outputs: Floats) -> None:
        """Backpropagate `d_outputs` (N, D), the gradient of the result of `forward`."""

    def forward_backward(
        self, batch: PackedBatch, state: Floats, scale: Floats
    ) -> tuple[Floats, Floats]:
        losses, d_outputs = self.head.forward_backward(
            self.forward(batch), batch.targets.ravel(), scale
        )
        self.backward(batch, d_outputs)
        return losses, state
