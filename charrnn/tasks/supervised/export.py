"""The ONNX nodes and metadata that all supervised tasks share."""

from dataclasses import asdict
from typing import Any

import numpy as np
from onnx import TensorProto

from charrnn.data.normalization import Normalization
from charrnn.export.onnx_graph import GraphBuilder, Shapes

OPSET = 16  # the first in which scatter operators can accumulate
SLICE_END = 2**62  # as the end of a Slice, it selects to the end of the axis
_NORMALIZED_RANGE = 0x30000  # no later code point has a case or a decomposition


def serialize_graph(
    graph: GraphBuilder,
    extra_inputs: Shapes,
    extra_properties: dict[str, Any],
    output_name: str = "logits",
) -> bytes:
    """Serialize `graph`, which maps "text" and the integer `extra_inputs` to `output_name`."""
    metadata = graph.metadata
    properties = {
        **metadata.task_config.to_dict(),
        "labels": metadata.labels.names,
        **asdict(metadata.normalization),
        "never_doubled": metadata.labels.never_doubled,
        **extra_properties,
    }
    inputs: Shapes = {"text": ("characters",), **extra_inputs}
    outputs: Shapes = {output_name: ("predictions", len(metadata.labels.names))}
    return graph.serialize(inputs, {}, outputs, OPSET, properties)


def add_encoder(graph: GraphBuilder, max_characters: int = SLICE_END) -> tuple[str, str]:
    """Add nodes that encode the first `max_characters` of the input "text".

    Return the names of the symbol ids (T,) and of the encoder's outputs (T, D).
    """
    text = graph.add_node("Slice", "text", [0], [max_characters])
    text = add_normalization(graph, text, graph.metadata.normalization)
    return _add_encoder_layers(graph, graph.add_node("Concat", text, [0], axis=0))


def add_normalization(graph: GraphBuilder, code_points: str, normalization: Normalization) -> str:
    """Add nodes that apply `normalization` to `code_points` by lookup. Return their output."""
    if normalization == Normalization():
        return code_points
    replacements = {
        point: [*map(ord, text)]
        for point in range(_NORMALIZED_RANGE)
        if (text := normalization.apply(chr(point))) != chr(point)
    }
    width = max(map(len, replacements.values()))
    table = [row + [-1] * (width - len(row)) for row in ([], *replacements.values())]
    rows = graph.add_lookup(code_points, replacements, range(1, len(table)))
    replaced = graph.add_node("Gather", np.array(table, np.int32), rows)
    replaced = graph.add_node("Cast", replaced, to=TensorProto.INT64)
    is_unchanged = graph.add_node("Unsqueeze", graph.add_node("Equal", rows, 0), [1])
    keeps_input = graph.add_node("And", is_unchanged, np.arange(width) == 0)
    result = graph.add_node(
        "Where", keeps_input, graph.add_node("Unsqueeze", code_points, [1]), replaced
    )
    result = graph.add_node("Reshape", result, [-1])
    return graph.add_node("Compress", result, graph.add_node("GreaterOrEqual", result, 0), axis=0)


def _add_encoder_layers(graph: GraphBuilder, code_points: str) -> tuple[str, str]:
    """Add the embeddings and recurrent layers. Return the ids (T,) and the outputs (T, D)."""
    metadata = graph.metadata
    vocabulary = metadata.vocabulary
    ids_by_point = {
        ord(symbol or "\0"): symbol_id
        for symbol_id, symbol in enumerate(vocabulary.symbols)
        if symbol_id != vocabulary.unknown_id
    }
    ids = graph.add_lookup(code_points, ids_by_point, ids_by_point.values())
    x = graph.add_node("Gather", graph.weights["embedding.weight"], ids)
    if metadata.bigrams:
        previous_points = graph.add_node(
            "Concat", [0], graph.add_node("Slice", code_points, [0], [-1]), axis=0
        )
        keys = graph.add_node("Add", graph.add_node("Mul", previous_points, 1 << 21), code_points)
        rows = graph.add_lookup(keys, metadata.bigrams, range(1, len(metadata.bigrams) + 1))
        x = graph.add_node(
            "Add", x, graph.add_node("Gather", graph.weights["bigrams.weight"], rows)
        )
    x = graph.add_node("Unsqueeze", x, [1])
    for layer_index in range(metadata.architecture.layers):
        x = graph.add_recurrent_layer("rnn", layer_index, x)
    return ids, graph.add_node("Squeeze", x, [1])


def add_attention(graph: GraphBuilder, queries: object, memory: str) -> str:
    """Add dot-product attention of `queries` (Q, D) over `memory` (T, D). Return (Q, D)."""
    scores = graph.add_node("MatMul", queries, graph.add_node("Transpose", memory))
    return graph.add_node("MatMul", graph.add_node("Softmax", scores, axis=1), memory)
