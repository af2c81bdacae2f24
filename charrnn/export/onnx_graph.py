"""Builds an ONNX graph, node by node."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from charrnn.errors import CharRNNError
from charrnn.model.model import Model
from charrnn.version import __version__

# For each cell: the ONNX operator, the indices of its gates in PyTorch's order (iofc in ifgo, zrh
# in rzn), and the operator's attributes.
RECURRENT_OPERATORS: dict[str, tuple[str, list[int], dict[str, int]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "vanilla": ("RNN", [0], {}),
}
Shapes = dict[str, Sequence[int | str]]


class GraphBuilder:
    """Accumulates the nodes and constants of one model's graph. Tensors are referred to by name."""

    def __init__(self, model: Model) -> None:
        self.metadata = model.metadata
        self.weights = model.parameters.tensors
        if (cell := self.metadata.architecture.cell) not in RECURRENT_OPERATORS:
            raise CharRNNError(f"ONNX has no operator for the cell {cell}")
        self.state_names = "hc" if cell == "lstm" else "h"
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_node(
        self, operator: str, *inputs: Any, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Add an `operator` node with `attributes`, and return the name of its first output.

        Each of `inputs` is a tensor's name, or else a constant's value. Without `outputs`, the node
        has one output with a generated name.
        """
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        outputs = outputs or [f"{operator.lower()}{len(self._nodes)}"]
        self._nodes.append(helper.make_node(operator, input_names, outputs, **attributes))
        return outputs[0]

    def add_linear(self, name: str, x: str, outputs: Sequence[str] = ()) -> str:
        """Add `x Wᵀ + b` with the weights of the linear layer `name`."""
        product = self.add_node("MatMul", x, self.weights[f"{name}.weight"].T)
        return self.add_node("Add", product, self.weights[f"{name}.bias"], outputs=outputs)

    def add_lookup(self, keys: str, table_keys: Any, table_values: Any) -> str:
        """Map each element of `keys` from `table_keys` to `table_values`, or else to 0."""
        attributes: Any = {
            "keys_int64s": [-1, *map(int, table_keys)],
            "values_int64s": [0, *map(int, table_values)],
        }
        return self.add_node(
            "LabelEncoder", keys, domain="ai.onnx.ml", default_int64=0, **attributes
        )

    def add_recurrent_layer(
        self,
        name: str,
        layer_index: int,
        x: str,
        initial_states: Sequence[str] = (),
        final_states: Sequence[str] = (),
        lengths: str = "",
    ) -> str:
        """Add one layer of the stack `name`, in all its directions.

        It maps `x` (T, B, input size) to (T, B, directions * H). `initial_states` and
        `final_states` name the state tensors, in the order of `state_names`. `lengths` names the
        rows' lengths (B,), if some are shorter than T.
        """
        operator, gate_order, attributes = RECURRENT_OPERATORS[self.metadata.architecture.cell]
        suffixes = [
            suffix
            for suffix in (f"l{layer_index}", f"l{layer_index}_reverse")
            if f"{name}.weight_hh_{suffix}" in self.weights
        ]
        hidden_size = self.weights[f"{name}.weight_hh_l{layer_index}"].shape[1]

        def reorder_gates(tensor: Any) -> Any:
            gates = tensor.reshape(len(gate_order), hidden_size, -1)
            return gates[gate_order].reshape(tensor.shape)

        def stack_directions(tensor_name: str) -> Any:
            tensors = (self.weights[f"{name}.{tensor_name}_{suffix}"] for suffix in suffixes)
            return np.stack([reorder_gates(tensor) for tensor in tensors])

        matrices = (
            stack_directions("weight_ih"),
            stack_directions("weight_hh"),
            np.hstack([stack_directions("bias_ih"), stack_directions("bias_hh")]),
        )
        direction = "bidirectional" if len(suffixes) > 1 else "forward"
        node_attributes: Any = {"direction": direction, **attributes}
        outputs = [f"{name}{layer_index}", *final_states]
        y = self.add_node(
            operator,
            x,
            *matrices,
            lengths,
            *initial_states,
            outputs=outputs,
            hidden_size=hidden_size,
            **node_attributes,
        )
        return self.add_node(
            "Reshape",
            self.add_node("Transpose", y, perm=[0, 2, 1, 3]),
            [0, 0, len(suffixes) * hidden_size],
        )

    def serialize(
        self,
        integer_inputs: Shapes,
        float_inputs: Shapes,
        outputs: Shapes,
        opset_version: int,
        properties: dict[str, Any],
    ) -> bytes:
        """Return the serialized ONNX model, with the named input and output shapes.

        Its metadata holds the vocabulary and `properties`, each value encoded as JSON.
        """

        def declare_tensors(shapes: Shapes, element_type: int = TensorProto.FLOAT) -> list[Any]:
            return [
                helper.make_tensor_value_info(name, element_type, shape)
                for name, shape in shapes.items()
            ]

        inputs = declare_tensors(integer_inputs, TensorProto.INT64) + declare_tensors(float_inputs)
        graph = helper.make_graph(
            self._nodes, "charrnn", inputs, declare_tensors(outputs), self._constants
        )
        opsets = [
            helper.make_opsetid(domain, 2 if domain else opset_version)
            for domain in sorted({node.domain for node in self._nodes})
        ]
        onnx_model = helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="charrnn",
            producer_version=__version__,
        )
        properties = {**self.metadata.vocabulary.to_dict(), **properties}
        helper.set_model_props(
            onnx_model, {key: json.dumps(value) for key, value in properties.items()}
        )
        return onnx_model.SerializeToString()

    def _add_constant(self, value: Any) -> str:
        array = np.array(value, order="C")
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name
