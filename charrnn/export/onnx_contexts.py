"""The ONNX nodes that add a context table's n-gram logits to a language model's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from charrnn.data.contexts import MIN_ORDER, extend_hash
from charrnn.export.contexts import resolve_context_table
from charrnn.export.onnx_graph import GraphBuilder
from charrnn.model.model import Model

OPSET = 16  # the first in which ScatterElements can add
_END_INDEX = 2**62  # Slice clamps it to the axis's length


@dataclass(frozen=True)
class _TracedIntegers:
    """A non-negative int64 tensor, with the operations of `extend_hash`."""

    graph: GraphBuilder
    name: str

    def __add__(self, other: Any) -> "_TracedIntegers":
        return self._apply_operator("Add", other)

    __radd__ = __add__

    def __mul__(self, other: Any) -> "_TracedIntegers":
        return self._apply_operator("Mul", other)

    def __and__(self, mask: int) -> "_TracedIntegers":
        assert (mask + 1).bit_count() == 1  # OPSET has no bitwise operators
        return self._apply_operator("Mod", mask + 1)

    def _apply_operator(self, operator: str, other: Any) -> "_TracedIntegers":
        operand = other.name if isinstance(other, _TracedIntegers) else other
        return _TracedIntegers(self.graph, self.graph.add_node(operator, self.name, operand))


def add_context_logits(graph: GraphBuilder, model: Model, network_logits: str) -> None:
    """Add the outputs `logits` and `history_out`, from the inputs `ids` and `history`.

    `network_logits` (T, B, V) names the head's output.
    """
    add_node = graph.add_node
    table = resolve_context_table(model)
    contexts = _add_context_lookup(graph, model.metadata.architecture.ngram_order, table.keys)

    def add_gather(values: Any, indices: str) -> str:
        """Gather from the integers `values`, with a 0 prepended, and store them as int32."""
        gathered = add_node("Gather", np.append(0, values).astype(np.int32), indices)
        return add_node("Cast", gathered, to=TensorProto.INT64)

    # Contexts and entries are numbered from 1. Each context's entries are padded with entry 0,
    # which adds zero, to the shape (T, B, orders, slots).
    slots = np.arange(table.lengths.max(initial=1))
    first_entries = add_gather(table.lengths.cumsum() - table.lengths + 1, contexts)
    is_entry = add_node("Less", slots, add_gather(table.lengths, contexts))
    entries = add_node("Where", is_entry, add_node("Add", first_entries, slots), 0)
    order_count = table.logits.shape[1]
    logit_offsets = add_gather((table.codes + 1) * order_count, entries)
    logit_indices = add_node("Add", logit_offsets, np.arange(order_count)[:, None])
    updates = add_node("Gather", np.pad(table.logits, ((1, 0), (0, 0))).ravel(), logit_indices)
    add_node(
        "ScatterElements",
        network_logits,
        add_node("Reshape", add_gather(table.symbols, entries), [0, 0, -1]),
        add_node("Reshape", updates, [0, 0, -1]),
        outputs=["logits"],
        axis=2,
        reduction="add",
    )


def _add_context_lookup(graph: GraphBuilder, max_order: int, keys: Any) -> str:
    """Add `history_out`, and return the contexts' indices in `keys` plus 1, or 0 where none match.

    The result is (T, B, orders, 1). `history` (1, B, K) has K = `max_order` tokens, the oldest
    first. A token is a symbol id plus 1, or 0 before the start of the text.
    """
    add_node = graph.add_node
    history = add_node("Transpose", add_node("Squeeze", "history", [0]))
    history = add_node("Cast", history, to=TensorProto.INT64)
    tokens = add_node("Concat", history, add_node("Add", "ids", 1), axis=0)  # (K + T, B)
    final_history = add_node("Transpose", add_node("Slice", tokens, [-max_order], [_END_INDEX]))
    final_history = add_node("Cast", final_history, to=TensorProto.FLOAT)
    add_node("Unsqueeze", final_history, [0], outputs=["history_out"])

    context_hash: Any = 0
    order_keys = []
    for order in range(1, max_order + 1):
        oldest = add_node("Slice", tokens, [max_order + 1 - order], [1 - order or _END_INDEX])
        context_hash = extend_hash(context_hash, _TracedIntegers(graph, oldest))
        if order >= MIN_ORDER:
            key = add_node("Where", add_node("Equal", oldest, 0), -1, context_hash.name)
            order_keys.append(add_node("Unsqueeze", key, [2, 3]))
    return graph.add_lookup(add_node("Concat", *order_keys, axis=2), keys, range(1, len(keys) + 1))
