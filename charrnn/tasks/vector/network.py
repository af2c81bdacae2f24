"""The classifier's network, with a head of independent outputs."""

from charrnn.arrays import Floats
from charrnn.backends.base import ElementwiseFunction
from charrnn.data.packing import PackedBatch
from charrnn.model.metadata import ModelMetadata
from charrnn.nn.vector_head import VectorHead
from charrnn.tasks.classify.network import ClassifierNetwork
from charrnn.tasks.supervised.network import build_encoder


class VectorNetwork(ClassifierNetwork):
    """Maps each text to one output for each of the labels of `metadata`."""

    head: VectorHead

    def __init__(self, metadata: ModelMetadata, loss_function: ElementwiseFunction) -> None:
        output_count = len(metadata.labels.names)
        super().__init__(build_encoder(metadata), output_count)
        self.head = VectorHead("head", self.encoder.output_size, output_count, loss_function)

    def forward_backward(
        self, batch: PackedBatch, state: Floats, scale: Floats
    ) -> tuple[Floats, Floats]:
        targets = batch.target_values.reshape(-1, self.head.class_count)
        losses, d_pooled = self.head.backpropagate_loss(
            self.forward(batch), targets, batch.target_weights.reshape(-1, 1), scale
        )
        self.backward(batch, d_pooled)
        return losses, state
