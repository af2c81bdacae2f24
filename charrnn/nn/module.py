"""The base class of all layers, which tracks their parameters, sublayers and back end."""

from collections.abc import Iterator, Mapping
from typing import Self

from charrnn.arrays import Floats
from charrnn.backends.base import Backend, Weight
from charrnn.backends.buffers import Buffers
from charrnn.nn.parameters import Layout, ParameterSpec, Role


class Parameter(Weight):
    """A tensor that a layer declares. `Layer.bind` gives it a `value` and, in training, a `grad`.

    See `ParameterSpec` for `role`, `init_scale` and `shape`.
    """

    grad: Floats | None

    def __init__(self, name: str, role: Role, init_scale: float, *shape: int) -> None:
        self.name = name
        self.spec = ParameterSpec(shape, role, init_scale)
        self.has_grad = False

    def mark_written(self) -> bool:
        """Mark `grad` as written, and return whether this write must accumulate into it.

        A step's first write overwrites the previous step's gradient, so `grad` is never zeroed.
        """
        had_grad = self.has_grad
        self.has_grad = True
        return had_grad


class Layer:
    """A node of a network. Attributes that are parameters, layers or lists of layers belong to it.

    A layer owns its buffers, so a result is valid only until the layer's next call, and each
    worker needs its own instance.
    """

    backend: Backend
    buffers: Buffers
    training: bool

    def iter_layers(self) -> Iterator["Layer"]:
        """Yield this layer and then its sublayers, depth first, in order of assignment."""
        yield self
        for attribute in vars(self).values():
            for child in attribute if isinstance(attribute, list) else [attribute]:
                if isinstance(child, Layer):
                    yield from child.iter_layers()

    def get_parameters(self) -> list[Parameter]:
        """Return the parameters of this layer and its sublayers."""
        attributes = (
            attribute for layer in self.iter_layers() for attribute in vars(layer).values()
        )
        return [attribute for attribute in attributes if isinstance(attribute, Parameter)]

    def get_zeroed_buffer(self, name: str, row_count: int, column_count: int) -> Floats:
        """Return the buffer `name`, zeroed by the back end, for accumulating gradients."""
        buffer = self.buffers.get_matrix(name, row_count, column_count)
        self.backend.scatter_add_rows(buffer, buffer[:0], None, False)
        return buffer

    def build_layout(self) -> Layout:
        """Return the specification of each parameter, in the order of the flat buffer."""
        parameters = self.get_parameters()
        parameters.sort(key=lambda parameter: parameter.spec.role.sort_key)
        return {parameter.name: parameter.spec for parameter in parameters}

    def bind(
        self,
        backend: Backend,
        weights: Mapping[str, Weight],
        gradient: Mapping[str, Floats] | None = None,
    ) -> Self:
        """Attach `backend`, and `weights` and `gradient` by parameter name. Return this layer.

        If `gradient` is not None, forward passes save activations for the backward pass. An empty
        mapping does that without computing parameter gradients.
        """
        for layer in self.iter_layers():
            layer.backend = backend
            layer.buffers = backend.create_buffers()
            layer.training = gradient is not None
        for parameter in self.get_parameters():
            parameter.value = weights[parameter.name].value
            parameter.prepared_forms = weights[parameter.name].prepared_forms
            parameter.grad = gradient[parameter.name] if gradient else None
        return self
