"""Small random networks and batches, and CPU back ends, for gradient and matmul tests."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from charrnn.backends import open_backend
from charrnn.backends.base import Weight
from charrnn.backends.cpu.kernels.formats import FLOAT32, FORMATS
from charrnn.cells import CELLS
from charrnn.config.schema import Architecture, TrainingConfig
from charrnn.data.window import Window
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.parameters import FlatParameters
from charrnn.training.data_parallel import DataParallel
from tests.support import oracle

parametrize_cells = pytest.mark.parametrize("cell", CELLS)
parametrize_formats = pytest.mark.parametrize(
    "number_format", FORMATS, ids=lambda number_format: number_format.name
)
DROPOUT_OPTIONS = {"dropout": 0.3, "weight_drop": 0.2, "seed": 4}


class NetworkTestCase(NamedTuple):
    """A language model with random weights, one window of data, and an initial state."""

    architecture: Architecture
    make_network: partial
    weights: FlatParameters
    window: Window
    state: np.ndarray

    def run_step(self, backend, step_index=0, **training_options):
        """Return the result of one forward and backward pass on `backend`."""
        step_count, batch_size = self.window.inputs.shape
        config = TrainingConfig(batch_size, step_count, **training_options)
        parallel = DataParallel(self.make_network, self.weights, config, backend)
        for gradient in parallel.gradients:
            gradient.flat[:] = np.nan  # the step must overwrite every element
        return parallel.forward_backward(self.window, self.state, step_index)

    def compute_oracle_loss(self, flat_weights, masks=None):
        """Return the oracle's loss and final state, for real or complex `flat_weights`."""
        weights = self.weights.with_buffer(flat_weights).tensors
        state = self.state.astype(float)
        return oracle.compute_loss(self.architecture, weights, self.window, state, masks)


def make_test_case(
    cell, layers=2, hidden=19, embedding=7, symbol_count=11, step_count=5, batch_size=13
) -> NetworkTestCase:
    """Return a case with random resets, and with some targets masked."""
    generator = np.random.default_rng(1)
    architecture = Architecture(cell, layers, hidden, embedding)
    make_network = partial(LanguageNetwork, architecture, symbol_count)
    weights = FlatParameters.create_random(make_network().build_layout(), 2)
    weights.flat *= 1.5
    window = Window(
        generator.integers(symbol_count, size=(step_count, batch_size)),
        generator.integers(-1, symbol_count, size=(step_count, batch_size)),
        generator.random((step_count, batch_size)) < 0.15,
    )
    window.targets[0, 0] = 0  # at least one target is not masked
    state = generator.uniform(-1, 1, (batch_size, *make_network().state_shape)).astype(np.float32)
    return NetworkTestCase(architecture, make_network, weights, window, state)


def open_cpu_backend(number_format=FLOAT32, thread_count=1):
    """Return a CPU back end in `number_format`, which is emulated if the processor lacks it."""
    return open_backend("cpu", thread_count).with_format(number_format)


def compute_matmul_variants(backend, left, right):
    """Return `left @ right` three times: by `matmul`, `matmul_transposed` and `linear`."""
    left, right = np.ascontiguousarray(left, "f4"), np.ascontiguousarray(right, "f4")
    results = np.full((3, len(left), right.shape[1]), np.nan, np.float32)
    backend.matmul(results[0], left, Weight(right))
    backend.matmul_transposed(results[1], left.T.copy(), right, False)
    backend.linear(results[2], left, Weight(right.T.copy()))
    return results
