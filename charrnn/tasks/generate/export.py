"""ONNX export of a language model."""

from charrnn.export import onnx_contexts
from charrnn.export.onnx_graph import GraphBuilder, Shapes
from charrnn.model.model import Model

OPSET = 14  # old enough for runtimes in games and browsers


def export_onnx(model: Model) -> bytes:
    """Return a serialized graph from `ids` (T, B) and a state to `logits` (T, B, V) and a state.

    Each part of the state, such as `h` and `c`, has shape (layers, B, H). A model with an n-gram
    table has one more part, `history` (1, B, K).
    """
    metadata = model.metadata
    architecture = metadata.architecture
    layers = range(architecture.layers)
    graph = GraphBuilder(model)
    x = graph.add_node("Gather", graph.weights["embedding.weight"], "ids")
    for state in graph.state_names:
        graph.add_node("Split", state, outputs=[f"{state}{layer}" for layer in layers], axis=0)
    for layer in layers:
        initial_states = [f"{state}{layer}" for state in graph.state_names]
        final_states = [f"{name}_out" for name in initial_states]
        x = graph.add_recurrent_layer("rnn", layer, x, initial_states, final_states)
    for state in graph.state_names:
        layer_states = [f"{state}{layer}_out" for layer in layers]
        graph.add_node("Concat", *layer_states, outputs=[f"{state}_out"], axis=0)

    state_shape = architecture.layers, "batch", architecture.hidden
    state_shapes: Shapes = dict.fromkeys(graph.state_names, state_shape)
    if architecture.ngram_order:
        onnx_contexts.add_context_logits(graph, model, graph.add_linear("head", x))
        state_shapes["history"] = 1, "batch", architecture.ngram_order
    else:
        graph.add_linear("head", x, ["logits"])
    output_shapes: Shapes = {"logits": ("time", "batch", len(metadata.vocabulary))}
    output_shapes |= {f"{name}_out": shape for name, shape in state_shapes.items()}
    return graph.serialize(
        {"ids": ("time", "batch")},
        state_shapes,
        output_shapes,
        onnx_contexts.OPSET if architecture.ngram_order else OPSET,
        metadata.text_format.to_dict(),
    )
