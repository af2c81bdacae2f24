"""A translator's ONNX graph: from code points and the tokens so far to next-token logits."""

from charrnn.export.onnx_graph import GraphBuilder
from charrnn.model.model import Model
from charrnn.tasks.supervised.export import (
    SLICE_END,
    add_attention,
    add_encoder,
    serialize_graph,
)
from charrnn.tasks.translate.predictor import get_max_tokens


def export_onnx(model: Model) -> bytes:
    """Return `model` as a serialized ONNX graph."""
    graph = GraphBuilder(model)
    _, memory = add_encoder(graph)
    graph.add_linear("head", _add_decoder(graph, memory), ["logits"])
    properties = {
        "longest_record": model.metadata.longest_record,
        "max_tokens": get_max_tokens(model.metadata),
    }
    return serialize_graph(graph, {"written": ("tokens",)}, properties)


def _add_decoder(graph: GraphBuilder, memory: str) -> str:
    """Add the decoder and its attention over `memory`, and return the name of the head's input."""
    hidden_size = graph.metadata.architecture.hidden
    forward_h = graph.add_node("Slice", memory, [-1, 0], [SLICE_END, hidden_size])
    # This slice is empty for a unidirectional encoder.
    backward_h = graph.add_node("Slice", memory, [0, hidden_size], [1, SLICE_END])
    h = graph.add_node("Unsqueeze", graph.add_node("Concat", forward_h, backward_h, axis=1), [0])
    previous_ids = graph.add_node("Concat", [0], "written", axis=0)
    embeddings = graph.add_node("Gather", graph.weights["target_embedding.weight"], previous_ids)
    x = graph.add_node("Unsqueeze", embeddings, [1])
    outputs = graph.add_node("Squeeze", graph.add_recurrent_layer("decoder", 0, x, [h]), [1])
    if "combine.weight" not in graph.weights:
        return outputs
    concatenated = graph.add_node("Concat", add_attention(graph, outputs, memory), outputs, axis=1)
    return graph.add_node("Tanh", graph.add_linear("combine", concatenated))
