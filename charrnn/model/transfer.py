"""Resizes a trained model's tensors to a larger vocabulary or label set, for fine-tuning."""

from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model, build_network
from charrnn.nn.parameters import FlatParameters

_INPUT_TABLES = "embedding.weight", "bigrams.weight", "rnn.weight_hh_l0"


def resize_parameters(base: Model, metadata: ModelMetadata) -> FlatParameters:
    """Return the weights of `base` in the layout of `metadata`.

    A new input symbol or bigram copies the unknown one's row. Any other new row is the mean of the
    existing rows. `Task.initialize_new_rows` then adjusts them for the task.
    """
    parameters = FlatParameters(build_network(metadata).build_layout())
    for name, base_tensor in base.parameters.tensors.items():
        tensor = parameters.tensors[name]
        if tensor.shape[1:] != base_tensor.shape[1:]:  # Jordan's context has a column per symbol
            tensor, base_tensor = tensor.T, base_tensor.T
        tensor[:] = base_tensor[0] if name in _INPUT_TABLES else base_tensor.mean(axis=0)
        tensor[: len(base_tensor)] = base_tensor
    return parameters
