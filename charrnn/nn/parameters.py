"""All parameters in one flat buffer, with views that have PyTorch's names and shapes."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple, Self

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, allocate_aligned_zeros

# Far above any trained weight, and low enough that no sum in a network can overflow.
MAX_WEIGHT_MAGNITUDE = 60_000


class Role(Enum):
    """Selects a tensor's position in the buffer, its initializer and its update rule."""

    HIDDEN, RECURRENT, EMBEDDING, HEAD, BIAS = range(5)

    @property
    def sort_key(self) -> int:
        """Equal for HIDDEN and RECURRENT, so that each layer's two matrices are adjacent."""
        return max(self.value, 1)


MATMUL_ROLES = Role.HIDDEN, Role.RECURRENT, Role.HEAD


class ParameterSpec(NamedTuple):
    """A parameter without its value."""

    shape: tuple[int, ...]
    role: Role
    # The bound of the uniform initializer, or the standard deviation of an embedding's normal one.
    init_scale: float


Layout = dict[str, ParameterSpec]  # by parameter name, in buffer order


def count_parameters(layout: Layout) -> int:
    """Return the number of scalars in `layout`."""
    return sum(math.prod(spec.shape) for spec in layout.values())


class FlatParameters:
    """Weights, or values with the same `layout`, such as their gradient.

    `flat` is the buffer, which defaults to zeros. `tensors` maps each parameter name to its view,
    and `slices` to its range in `flat`.
    """

    def __init__(self, layout: Layout, flat: Floats | None = None) -> None:
        self.layout = layout
        self.flat = allocate_aligned_zeros(count_parameters(layout)) if flat is None else flat
        self.slices: dict[str, slice] = {}
        self.tensors: dict[str, Floats] = {}
        offset = 0
        for name, spec in layout.items():
            size = math.prod(spec.shape)
            self.slices[name] = slice(offset, offset + size)
            self.tensors[name] = self.flat[self.slices[name]].reshape(spec.shape)
            offset += size

    @classmethod
    def create_random(cls, layout: Layout, seed: int) -> Self:
        """Return the initial weights for `seed`."""
        parameters = cls(layout)
        generator = np.random.default_rng(rng.derive_key(seed, "weights"))
        generator.random(dtype=np.float32, out=parameters.flat)
        for tensor, spec in zip(parameters.tensors.values(), layout.values(), strict=True):
            if spec.role is Role.EMBEDDING:
                tensor[:] = spec.init_scale * generator.standard_normal(tensor.shape, np.float32)
            else:
                tensor -= 0.5
                tensor *= 2 * spec.init_scale
        return parameters

    @classmethod
    def from_tensors(cls, layout: Layout, tensors: Mapping[str, Floats]) -> Self:
        """Copy `tensors` into a new buffer. Raise ValueError unless they match `layout` exactly."""
        for name in (*layout, *tensors):
            expected = f"shape {layout[name].shape}" if name in layout else "no tensor"
            actual = f"shape {tensors[name].shape}" if name in tensors else "no tensor"
            if actual != expected:
                raise ValueError(
                    "its tensors do not match its architecture and vocabulary: "
                    f"for {name!r:.60}, expected {expected}, got {actual}"
                )
        return cls(layout, np.concatenate([tensors[name].ravel() for name in layout]))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the buffer, for other ranks. Pickled views would become separate copies."""
        return FlatParameters, (self.layout, self.flat)

    def with_buffer(self, flat: Floats | None = None) -> Self:
        """Return the same layout over the buffer `flat`, or over zeros."""
        return type(self)(self.layout, flat)

    def get_names_by_role(self, *roles: Role) -> list[str]:
        """Return the names of the parameters that have one of `roles`."""
        return [name for name, spec in self.layout.items() if spec.role in roles]

    def is_within_bounds(self) -> bool:
        """Return whether every value is within ±MAX_WEIGHT_MAGNITUDE, which NaN is not."""
        return (
            float(self.flat.min()) > -MAX_WEIGHT_MAGNITUDE
            and float(self.flat.max()) < MAX_WEIGHT_MAGNITUDE
        )
