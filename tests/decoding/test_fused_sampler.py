"""The fused sampling loop runs only the networks that it implements."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from charrnn.backends import open_backend
from charrnn.backends.base import ActiveSamples, SamplingFilters, Weight
from charrnn.cells import CELLS
from charrnn.config.schema import Architecture
from charrnn.decoding.loop import create_sampling_loop, is_fusable
from charrnn.nn.embedding import Embedding
from charrnn.nn.head import Head
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.module import Parameter
from charrnn.nn.parameters import FlatParameters, Role
from charrnn.tasks.generate.network import build_language_network

VOCABULARY_SIZE = 7
ARCHITECTURE = Architecture("lstm", 2, 8, 4)


class SuccessorNetwork(LanguageNetwork):
    """Adds a table of logits that makes token i + 1 follow token i."""

    def __init__(self):
        super().__init__(ARCHITECTURE, VOCABULARY_SIZE)
        self.table = Embedding("table", VOCABULARY_SIZE, VOCABULARY_SIZE)

    def predict_logits(self, ids, state):
        logits, state = super().predict_logits(ids, state)
        return logits + self.table.weight.value[ids], state


class CustomHead(Head):
    pass


def bind_random_weights(network, backend):
    tensors = FlatParameters.create_random(network.build_layout(), 1).tensors
    return network.bind(backend, {name: Weight(tensor) for name, tensor in tensors.items()})


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("layer_count", [1, 3])
def test_plain_network_uses_fused_loop(cell, layer_count):
    backend = open_backend("numpy")
    fused_loop = object()
    backend.build_sampling_loop = lambda *_: fused_loop
    network = build_language_network(Architecture(cell, layer_count, 8, 4), VOCABULARY_SIZE)
    assert create_sampling_loop(bind_random_weights(network, backend), [], False) is fused_loop


def test_jordan_and_labelled_networks_are_not_fusable():
    assert not is_fusable(build_language_network(Architecture("jordan", 1, 8, 4), VOCABULARY_SIZE))
    assert not is_fusable(build_language_network(ARCHITECTURE, VOCABULARY_SIZE, 3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("table", Embedding("table", VOCABULARY_SIZE, VOCABULARY_SIZE)),
        ("offset", Parameter("offset", Role.BIAS, 0.0, VOCABULARY_SIZE)),
        ("head", CustomHead("head", 8, VOCABULARY_SIZE)),
    ],
    ids=["new layer", "new parameter", "subclassed layer"],
)
def test_modified_network_is_not_fusable(name, value):
    network = build_language_network(ARCHITECTURE, VOCABULARY_SIZE)
    setattr(network, name, value)
    assert not is_fusable(network)


def test_unknown_layer_affects_samples_on_cpu_backend():
    with open_backend("cpu", 1) as backend:
        network = bind_random_weights(SuccessorNetwork(), backend)
        network.table.weight.value[:] = 100 * np.roll(np.eye(VOCABULARY_SIZE), 1, axis=1)
        streams = ActiveSamples(
            network.make_zero_state(1),
            np.array([0]),
            np.zeros(0, np.int64),
            np.ones(1, np.uint64),
            np.array([0]),
        )
        output_ids = np.full((1, 10), -1)
        run_loop = create_sampling_loop(network, [], False)
        run_loop(streams, SamplingFilters(1.0, 0, 1.0, 0.0, -1), 0, output_ids)
    assert_array_equal(output_ids[0], np.arange(1, 11) % VOCABULARY_SIZE)
