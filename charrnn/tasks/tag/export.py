"""A tagger's ONNX graph: from one text's code points to the logits at each position."""

import numpy as np
from onnx import TensorProto

from charrnn.data.ngrams import MODULUS, MULTIPLIER
from charrnn.export.onnx_graph import GraphBuilder
from charrnn.model.model import Model
from charrnn.tasks.supervised.calibration import FORBIDDEN_LOGIT
from charrnn.tasks.supervised.export import SLICE_END, add_encoder, serialize_graph
from charrnn.tasks.tag.predictor import find_forbidden_edits
from charrnn.tasks.tag.word_counts import CONTEXT_WEIGHTS, WordCounter, WordTable


def export_onnx(model: Model) -> bytes:
    """Return `model` as a serialized ONNX graph."""
    graph = GraphBuilder(model)
    symbol_ids, memory = add_encoder(graph)
    is_forbidden = graph.add_node("Gather", find_forbidden_edits(model.metadata), symbol_ids)
    mask = graph.add_node("Where", is_forbidden, np.float32(FORBIDDEN_LOGIT), np.float32(0))
    logits = graph.add_linear("head", memory)
    if table := WordTable.from_tensors(model.statistics):
        logits = _add_word_logits(graph, table, symbol_ids, logits)
    graph.add_node("Add", logits, mask, outputs=["logits"])
    return serialize_graph(graph, {}, {})


def _add_word_keys(graph: GraphBuilder, symbol_ids: str) -> list[str]:
    """Add the nodes of `WordCounter.compute_keys` for one text, and return the keys' names."""
    add_node = graph.add_node

    def multiply_modulo(left: str, right: str | int = MULTIPLIER) -> str:
        return add_node("Mod", add_node("Mul", left, right), MODULUS)

    def shift_right(values: str, first: object) -> str:
        return add_node("Concat", first, add_node("Slice", values, [0], [-1]), axis=0)

    masks = WordCounter(graph.metadata).symbol_classes
    is_letter, is_space = (add_node("Gather", mask, symbol_ids) for mask in masks)
    continues = add_node(
        "Or", is_space, add_node("And", is_letter, shift_right(is_letter, [False]))
    )
    is_start = add_node(
        "Concat", [True], add_node("Not", add_node("Slice", continues, [1], [SLICE_END])), axis=0
    )
    word_indices = add_node(
        "Sub", add_node("CumSum", add_node("Cast", is_start, to=TensorProto.INT64), 0), 1
    )
    positions = add_node(
        "CumSum", add_node("Add", add_node("Mul", symbol_ids, 0), 1), 0, exclusive=1
    )
    starts = add_node("Compress", positions, is_start, axis=0)
    offsets = add_node("Sub", positions, add_node("Gather", starts, word_indices))
    terms = add_node("Add", add_node("Mul", add_node("Add", offsets, 1), MULTIPLIER), symbol_ids)
    terms = add_node("Mod", terms, MODULUS)
    terms = add_node("Where", is_space, 0, multiply_modulo(multiply_modulo(terms, terms), terms))
    sums = add_node(
        "ScatterElements", add_node("Mul", starts, 0), word_indices, terms, reduction="add"
    )
    word_hashes = add_node("Mod", sums, MODULUS)
    previous_hashes = shift_right(word_hashes, add_node("Slice", word_hashes, [-1], [SLICE_END]))
    next_hashes = add_node("Concat", add_node("Slice", word_hashes, [1], [SLICE_END]), [0], axis=0)
    keys = []
    for context, neighbour_hashes in enumerate((0, previous_hashes, next_hashes)):
        hashes = add_node(
            "Mod", add_node("Add", multiply_modulo(word_hashes), neighbour_hashes), MODULUS
        )
        hashes = add_node("Gather", multiply_modulo(hashes), word_indices)
        suffixes = add_node("Add", add_node("Mul", offsets, 3), context)
        keys.append(multiply_modulo(add_node("Add", hashes, suffixes)))
    return keys


def _add_word_logits(graph: GraphBuilder, table: WordTable, symbol_ids: str, logits: str) -> str:
    """Add the nodes of `WordCounter.compute_logits`, and return the name of the summed logits."""
    add_node = graph.add_node
    columns = np.arange(table.lengths.max())
    keys = add_node(
        "Concat",
        *(add_node("Unsqueeze", key, [1]) for key in _add_word_keys(graph, symbol_ids)),
        axis=1,
    )
    # Keys that `table` lacks map to an empty row 0.
    rows = graph.add_lookup(keys, table.keys, range(1, len(table.keys) + 1))
    starts, lengths = (
        add_node("Gather", np.append(0, values)[:, None], rows)
        for values in (table.starts, table.lengths)
    )
    # Rows are padded to equal length with entry -1, which selects an appended zero weight.
    entries = add_node(
        "Where", add_node("Less", columns, lengths), add_node("Add", starts, columns), -1
    )
    weights = add_node("Gather", np.append(table.weights, np.float32(0)), entries)
    weights = add_node("Mul", weights, np.array(CONTEXT_WEIGHTS, np.float32)[:, None])
    tag_ids = add_node("Gather", np.append(table.tag_ids, 0), entries)
    tag_ids, weights = (add_node("Flatten", values) for values in (tag_ids, weights))
    return add_node("ScatterElements", logits, tag_ids, weights, axis=1, reduction="add")
