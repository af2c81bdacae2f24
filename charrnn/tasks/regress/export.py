"""A regressor's ONNX graph: from one text's code points to its number."""

from dataclasses import asdict

import numpy as np

from charrnn.errors import CharRNNError
from charrnn.export.onnx_graph import GraphBuilder
from charrnn.model.model import Model
from charrnn.tasks.classify.export import add_ensemble
from charrnn.tasks.supervised.export import serialize_graph


def export_onnx(model: Model) -> bytes:
    """Return `model` as a serialized ONNX graph, whose float32 output "value" is (1, 1)."""
    scale = model.metadata.target_scale
    assert scale
    if not 1e-30 < scale.std <= scale.std + abs(scale.mean) < 1e30:
        raise CharRNNError(
            f"the targets (mean {scale.mean:g}, standard deviation {scale.std:g}) are beyond the "
            "range of ONNX's float32 output; rescale them and train again"
        )
    graph = GraphBuilder(model)
    add_ensemble(graph, model)
    deviation = graph.add_node("Mul", "logits", np.float32(scale.std))
    graph.add_node("Add", deviation, np.float32(scale.mean), outputs=["value"])
    return serialize_graph(graph, {}, {"target_scale": asdict(scale)}, "value")
