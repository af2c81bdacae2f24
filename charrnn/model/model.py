"""A trained model's weights and metadata, with loading, saving and pickling."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from charrnn.arrays import Floats
from charrnn.backends.base import Backend, Weight
from charrnn.io import serialization
from charrnn.model.metadata import Labels, ModelMetadata
from charrnn.nn.parameters import MATMUL_ROLES, FlatParameters


def build_network(metadata: ModelMetadata) -> Any:
    """Return the network that `metadata` describes, without weights, from its task's factory."""
    return metadata.spec.build_network(metadata)


@dataclass(frozen=True)
class Model:
    """Immutable weights, and the metadata from which their network is built."""

    metadata: ModelMetadata
    parameters: FlatParameters
    statistics: dict[str, Any] = field(default_factory=dict)  # see `TaskSpec.extract_statistics`
    # Prepared weights, by back-end name and number format.
    _weight_cache: dict[Any, dict[str, Weight]] = field(
        default_factory=dict, init=False, compare=False
    )

    def bind_network(self, backend: Backend, gradient: dict[str, Floats] | None = None) -> Any:
        """Return a new network on `backend`, for one worker thread.

        Its backward pass writes to the tensors in `gradient`. All of the model's networks share its
        prepared weights, so the parameters must not change after this call.
        """
        network = build_network(self.metadata).attach_statistics(self.statistics)
        return network.bind(backend, self._prepare_weights(backend), gradient)

    def condition_on_label(self, label_id: int, backend: Backend | None = None) -> "Model":
        """Return an unlabelled language model, with `label_id`'s vector added to its embedding.

        On `backend`, it shares this model's prepared weights.
        """
        metadata = replace(self.metadata, labels=Labels())
        tensors = self.parameters.tensors
        embedding = tensors["embedding.weight"] + tensors["labels.weight"][label_id]
        layout = build_network(metadata).build_layout()
        tensors = {name: tensors[name] for name in layout} | {"embedding.weight": embedding}
        model = Model(metadata, FlatParameters.from_tensors(layout, tensors), self.statistics)
        if backend:
            model._weight_cache[backend.name, backend.number_format] = self._prepare_weights(
                backend
            ) | {"embedding.weight": Weight(backend.to_device(embedding))}
        return model

    def _prepare_weights(self, backend: Backend) -> dict[str, Weight]:
        """Return the weights on the device of `backend`, prepared for matmul and cached."""
        if (key := (backend.name, backend.number_format)) not in self._weight_cache:
            device_parameters = self.parameters.with_buffer(backend.to_device(self.parameters.flat))
            weights = {name: Weight(tensor) for name, tensor in device_parameters.tensors.items()}
            backend.prepare_weights(
                weights[name] for name in self.parameters.get_names_by_role(*MATMUL_ROLES)
            )
            self._weight_cache.setdefault(key, weights)
        return self._weight_cache[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the file's bytes, which any process or later version can verify and load."""
        with _make_temporary_path() as path:
            self.save(path)
            return _from_contents, (path.read_bytes(),)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read and validate the model file at `path`, or raise a ModelFileError."""
        with serialization.open_file(Path(path), "model", ModelMetadata) as (metadata, tensors):
            statistics = metadata.spec.extract_statistics(metadata, tensors)
            parameters = FlatParameters.from_tensors(
                build_network(metadata).build_layout(), tensors
            )
            if not parameters.is_within_bounds():
                raise ValueError("a weight's magnitude is out of range")
            return cls(metadata, parameters, statistics)

    def save(self, path: str | Path) -> None:
        """Write the model file at `path` atomically."""
        serialization.save_file(
            Path(path), "model", self.metadata, self.parameters.tensors | self.statistics
        )


def _from_contents(contents: bytes) -> Model:
    """Load a model from its file's `contents`. Pickles refer to this name and module: keep both."""
    with _make_temporary_path() as path:
        path.write_bytes(contents)
        return Model.load(path)


@contextmanager
def _make_temporary_path() -> Iterator[Path]:
    import tempfile

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield Path(directory, "pickled model")
