"""A classifier's ONNX graph: from one text's code points to the logits of its labels."""

import numpy as np
from onnx import TensorProto

from charrnn.data import ngrams
from charrnn.data.normalization import Normalization
from charrnn.export.onnx_graph import GraphBuilder
from charrnn.model.model import Model
from charrnn.tasks.classify.predictor import MAX_NETWORK_CHARACTERS, get_feature_set
from charrnn.tasks.supervised.export import (
    SLICE_END,
    add_attention,
    add_encoder,
    add_normalization,
    serialize_graph,
)
from charrnn.tasks.supervised.ngram_model import MAX_CHARACTERS, FeatureSet, NgramModel


def export_onnx(model: Model) -> bytes:
    """Return `model` as a serialized ONNX graph."""
    graph = GraphBuilder(model)
    add_ensemble(graph, model)
    return serialize_graph(graph, {}, {})


def add_ensemble(graph: GraphBuilder, model: Model) -> None:
    """Add the nodes that compute "logits" (1, outputs): the network's plus the n-gram model's."""
    _, memory = add_encoder(graph, MAX_NETWORK_CHARACTERS)
    pooled = add_attention(graph, graph.weights["query.weight"], memory)
    head_logits = graph.add_linear("head", pooled)
    graph.add_node("Add", head_logits, _add_ngram_logits(graph, model), outputs=["logits"])


def _add_boundary_marks(graph: GraphBuilder, features: FeatureSet) -> str:
    """Add the nodes of `FeatureSet.mark_text`, and return the name of the marked code points."""
    text = graph.add_node("Slice", "text", [0], [MAX_CHARACTERS])
    if features is FeatureSet.VERSION_2:
        return graph.add_node("Concat", [0], text, [0], axis=0)
    folded = add_normalization(graph, text, Normalization(folds_case=True))
    variants = [folded] if features is FeatureSet.FOLDED else [text, folded]
    parts = (part for variant in variants for part in ([0, ord(" ")], variant, [ord(" "), 0]))
    return graph.add_node("Concat", *parts, axis=0)


def _add_ngram_keys(graph: GraphBuilder, code_points: str) -> str:
    """Add the rolling hash of `code_points`, and return the name of the distinct n-gram keys."""
    add_node = graph.add_node
    hashes = add_node("Mul", code_points, 0)
    keys = []
    for order in range(ngrams.MAX_ORDER):
        prefix_hashes = add_node("Slice", hashes, [0], [-1 if order else SLICE_END])
        total = add_node(
            "Add",
            add_node("Mul", prefix_hashes, ngrams.MULTIPLIER),
            add_node("Slice", code_points, [order], [SLICE_END]),
        )
        hashes = add_node("Mod", add_node("Add", total, 1), ngrams.MODULUS)
        mixed = add_node("Mod", add_node("Mul", hashes, ngrams.MULTIPLIER), ngrams.MODULUS)
        keys.append(add_node("Add", add_node("Mul", add_node("Div", mixed, 4), 8), order))
    return add_node("Unique", add_node("Concat", *keys, axis=0))


def _add_ngram_logits(graph: GraphBuilder, model: Model) -> str:
    """Add the nodes of `NgramModel.compute_logits`, and return the name of the logits."""
    add_node = graph.add_node
    features = get_feature_set(model.metadata)
    matrix = NgramModel.from_tensors(model.statistics, features, "numpy").matrix
    keys = _add_ngram_keys(graph, _add_boundary_marks(graph, features))

    # The sparse matrix has a row for each known n-gram. Unknown ones map to an empty row 0.
    row_offsets = matrix.offsets[:-1].astype(np.int64)
    row_lengths = np.diff(matrix.offsets.astype(np.int64))
    rows = graph.add_lookup(keys, matrix.keys, range(1, len(row_lengths) + 1))
    offsets = add_node("Gather", np.append(0, row_offsets)[:, None], rows)
    lengths = add_node("Gather", np.append(0, row_lengths)[:, None], rows)

    # Rows are padded to equal length with entry -1, which selects an appended zero weight.
    columns = np.arange(row_lengths.max(initial=1))
    is_in_row = add_node("Less", columns, lengths)
    entries = add_node("Where", is_in_row, add_node("Add", offsets, columns), -1)
    scales = add_node("Gather", np.append(np.float32(0), matrix.scales)[:, None], rows)
    if features is not FeatureSet.VERSION_2:
        norm = add_node("Add", add_node("ReduceL2", scales), np.float32(1e-6))
        scales = add_node("Div", scales, norm)
    weights = add_node("Gather", np.append(matrix.weights, np.float32(0)), entries)
    values = add_node("Reshape", add_node("Mul", weights, scales), [-1])
    labels = add_node("Gather", np.append(matrix.labels, 0).astype(np.int32), entries)
    indices = add_node("Cast", add_node("Reshape", labels, [-1]), to=TensorProto.INT64)
    return add_node("ScatterElements", matrix.bias, indices, values, reduction="add")
