"""A word tagger's ONNX graph: from one sentence's padded words to the logits of each."""

import numpy as np
from onnx import TensorProto

from charrnn.data.ngrams import MODULUS
from charrnn.data.normalization import Normalization
from charrnn.export.onnx_graph import GraphBuilder, Shapes
from charrnn.model.model import Model
from charrnn.tasks.supervised.export import OPSET, add_normalization
from charrnn.tasks.words import features
from charrnn.tasks.words.decoding import compute_transition_scores
from charrnn.tasks.words.features import FEATURE_COUNT, MAX_WORD_LENGTH


def export_onnx(model: Model) -> bytes:
    """Return `model` as a serialized graph. "words" has code points, followed by zeros."""
    graph = GraphBuilder(model)
    metadata = model.metadata
    lengths = graph.add_node("ReduceSum", graph.add_node("Sign", "words"), [1], keepdims=0)
    flat_points = graph.add_node("Reshape", "words", [-1])
    folded_points = add_normalization(graph, flat_points, Normalization(folds_case=True))
    folded_words = graph.add_node("Reshape", folded_points, [-1, MAX_WORD_LENGTH])

    vectors = graph.add_node(
        "Add",
        _add_character_encoder(
            graph, folded_words if metadata.normalization.folds_case else "words", lengths
        ),
        _add_feature_embeddings(graph, folded_words, lengths),
    )
    x = graph.add_node("Unsqueeze", vectors, [1])
    for layer_index in range(metadata.architecture.layers):
        x = graph.add_recurrent_layer("sentence", layer_index, x)
    head_inputs = graph.add_node("Concat", graph.add_node("Squeeze", x, [1]), vectors, axis=1)
    graph.add_linear("head", head_inputs, outputs=["logits"])

    inputs: Shapes = {"words": ("word_count", MAX_WORD_LENGTH)}
    outputs: Shapes = {"logits": ("word_count", len(metadata.labels.names))}
    transition_scores = compute_transition_scores(model)
    properties = {
        **metadata.task_config.to_dict(),
        "labels": metadata.labels.names,
        "transitions": None if transition_scores is None else transition_scores.tolist(),
    }
    return graph.serialize(inputs, {}, outputs, OPSET, properties)


def _add_character_encoder(graph: GraphBuilder, words: str, lengths: str) -> str:
    """Add the RNN over each of `words` (W, MAX_WORD_LENGTH). Return its final states (W, 2H)."""
    symbols = graph.metadata.vocabulary.symbols
    ids_by_point = {ord(symbol): index for index, symbol in enumerate(symbols) if symbol}
    ids = graph.add_lookup(graph.add_node("Transpose", words), ids_by_point, ids_by_point.values())
    graph.add_recurrent_layer(
        "rnn",
        0,
        graph.add_node("Gather", graph.weights["embedding.weight"], ids),
        final_states=["final_states"],
        lengths=graph.add_node("Cast", lengths, to=TensorProto.INT32),
    )
    return graph.add_node("Flatten", graph.add_node("Transpose", "final_states", perm=[1, 0, 2]))


def _add_feature_embeddings(graph: GraphBuilder, folded_words: str, lengths: str) -> str:
    """Add `compute_feature_keys` and the lookup of its keys. Return the embeddings' sum (W, 2H)."""
    reversed_words = graph.add_node(
        "ReverseSequence", folded_words, lengths, batch_axis=0, time_axis=1
    )
    hashes = graph.add_node(
        "Concat",
        graph.add_node("MatMul", folded_words, features.build_hash_matrix(features.PREFIX_LENGTHS)),
        graph.add_node(
            "MatMul", reversed_words, features.build_hash_matrix(features.SUFFIX_LENGTHS)
        ),
        axis=1,
    )
    keys = graph.add_node("Mul", graph.add_node("Mod", hashes, MODULUS), FEATURE_COUNT)
    keys = graph.add_node("Add", keys, np.arange(FEATURE_COUNT))
    known_keys = graph.metadata.word_features
    ids = graph.add_lookup(keys, known_keys, range(1, len(known_keys) + 1))
    embeddings = graph.add_node("Gather", graph.weights["features.weight"], ids)
    return graph.add_node("ReduceSum", embeddings, [1], keepdims=0)
