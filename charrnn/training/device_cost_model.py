"""Estimates a training step's duration on a GPU, where latency matters as much as arithmetic."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from charrnn.arrays import to_host
from charrnn.backends.base import Backend, Recurrence, Resets, Weight
from charrnn.cells import CELLS
from charrnn.config.schema import TrainingConfig
from charrnn.distributed import Communicator
from charrnn.nn.network import Network
from charrnn.nn.parameters import count_parameters
from charrnn.optim import muon
from charrnn.optim.optimizer import uses_muon
from charrnn.training import cost_model

KERNELS_PER_LAYER = 14
KERNELS_PER_MUON_MATRIX = 28
OTHER_KERNEL_COUNT = 20
MATMUL_OVERHEAD_FACTOR = 2  # a layer's matmuls are narrower than the one that is timed
MIN_EFFECTIVE_ROWS = 32  # a GPU takes about as long for fewer rows
_PROBE_MATRIX_SIZE = 1024
_PROBE_STEPS = 32
_PROBE_UNITS = 32
_PROBE_REPEATS = 4


class DeviceSpeed(NamedTuple):
    """The counterpart of `cost_model.Speed` for GPUs."""

    rank_count: int
    thread_count: int  # nominal: the planner sizes the batch at a few rows per thread
    seconds_per_flop: float
    seconds_per_kernel: float  # the minimum for any kernel
    seconds_per_time_step: float  # the minimum for one layer
    exchange_seconds_per_weight: float  # for the all-reduce and the all-gather

    def estimate_step_seconds(self, network: Network, training_config: TrainingConfig) -> float:
        """Return the estimated duration of one training step of `network`."""
        layout = network.build_layout()
        layer_count = len(network.get_recurrent_layers())
        rows_per_rank = max(MIN_EFFECTIVE_ROWS, -(-training_config.batch_size // self.rank_count))
        muon_shapes = [
            shape for shape, role, _ in layout.values() if uses_muon(role, training_config)
        ]
        flops = 3 * network.flops_per_token * rows_per_rank * training_config.seq_length
        flops += sum(muon.count_flops(*shape) for shape in muon_shapes) // self.rank_count
        kernel_count = (
            KERNELS_PER_LAYER * layer_count
            + KERNELS_PER_MUON_MATRIX * len(muon_shapes)
            + OTHER_KERNEL_COUNT
        )
        return (
            MATMUL_OVERHEAD_FACTOR * flops * self.seconds_per_flop
            + kernel_count * self.seconds_per_kernel
            + 2 * layer_count * training_config.seq_length * self.seconds_per_time_step
            + count_parameters(layout) * self.exchange_seconds_per_weight
            + cost_model.STEP_OVERHEAD_SECONDS
        )


def measure_speed(
    backend: Backend, training_config: TrainingConfig, communicator: Communicator
) -> Any:
    """Return a `Speed` for a CPU or a `DeviceSpeed` for a GPU: that of the slowest rank."""
    if not backend.is_accelerator:
        return cost_model.Speed.measure(backend, training_config, communicator)
    backend = backend.with_precision(training_config.precision)
    cell = CELLS["vanilla"]
    get_array = backend.create_buffers().get_array
    left = get_array("left", _PROBE_MATRIX_SIZE, _PROBE_MATRIX_SIZE)
    out = get_array("out", _PROBE_MATRIX_SIZE, _PROBE_MATRIX_SIZE)
    x = get_array("x", _PROBE_STEPS, _PROBE_UNITS)
    h = get_array("h", _PROBE_STEPS, _PROBE_UNITS)
    resets = Resets(np.zeros((_PROBE_STEPS, 1), bool))
    state = get_array("state", 1, _PROBE_UNITS)
    layer = Recurrence(
        cell, Weight(get_array("W", _PROBE_UNITS, _PROBE_UNITS)), x[0], resets, None, h[:, :0]
    )

    def measure_seconds(function: Callable[[], Any], repeat_count: int) -> float:
        """Return the duration of one call of `function` within a captured graph."""
        captured = backend.capture_function(lambda: [function() for _ in range(repeat_count)])
        durations = []
        for _ in range(4):
            call_time = time.perf_counter()
            captured()
            to_host(state)  # waits for the device
            durations.append(time.perf_counter() - call_time)
        return min(durations) / repeat_count

    start_time = time.perf_counter()
    communicator.all_reduce(out)
    communicator.all_gather_shards(out, communicator.get_shard_offsets(len(out)))
    exchange_seconds = (
        (time.perf_counter() - start_time) / out.size if communicator.size > 1 else 0.0
    )
    local_timings = (
        measure_seconds(lambda: backend.linear(out, left, Weight(left)), _PROBE_REPEATS)
        / (2 * _PROBE_MATRIX_SIZE**3),
        measure_seconds(lambda: backend.gather_rows(h, x), 25 * _PROBE_REPEATS),
        measure_seconds(lambda: backend.forward_through_time(layer, x, state, h), _PROBE_REPEATS)
        / _PROBE_STEPS,
        exchange_seconds,
    )
    slowest_timings = np.max(communicator.all_gather(local_timings), axis=0).tolist()
    return DeviceSpeed(communicator.size, MIN_EFFECTIVE_ROWS * communicator.size, *slowest_timings)
