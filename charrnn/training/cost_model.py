"""Estimates a training step's duration on a CPU, from the network and the machine's speed."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from charrnn.backends.base import MIN_COMPUTE_BOUND_ROWS, Backend, Weight
from charrnn.config.schema import TrainingConfig
from charrnn.distributed import Communicator
from charrnn.nn.network import Network
from charrnn.nn.parameters import count_parameters
from charrnn.optim import muon
from charrnn.optim.optimizer import uses_muon

MATMUL_OVERHEAD_FACTOR = 1.02
MUON_OVERHEAD_FACTOR = 1.3
# The work other than matmuls, in float32 matmul operations that would take the same time.
FLOPS_PER_UNIT = 650  # for each hidden unit and character
FLOPS_PER_WEIGHT = 240
STEP_OVERHEAD_SECONDS = 4e-4
_PROBE_SIZE = 256  # the rows and columns of the matrices that are timed


class Speed(NamedTuple):
    """The measured or assumed speed of the CPUs of all ranks."""

    thread_count: int  # of all ranks
    flops_per_second: float  # one thread's float32 matmul speed, with all threads running
    precision_speedup: float = 1.0  # of matmuls at the training precision, relative to float32
    exchange_seconds_per_weight: float = 0.0  # for the all-reduce and the all-gather

    @classmethod
    def measure(
        cls, backend: Backend, training_config: TrainingConfig, communicator: Communicator
    ) -> "Speed":
        """Measure every rank's speed, in about 50 ms, and assume the slowest for all ranks."""
        speed = _measure_matmul_speed(backend)
        training_backend = backend.with_precision(training_config.precision)
        speedup = (
            _measure_matmul_speed(training_backend) / speed
            if training_backend.number_format != "float32"
            else 1.0
        )
        weights = np.zeros(4 * _PROBE_SIZE**2, np.float32)

        def exchange_weights() -> None:
            communicator.all_reduce(weights)
            communicator.all_gather_shards(weights, communicator.get_shard_offsets(len(weights)))

        seconds_per_weight = _measure_seconds(exchange_weights) / len(weights)
        local_speed = cls(backend.worker_count, speed, max(speedup, 1.0), seconds_per_weight)
        slowest = min(communicator.all_gather(local_speed), key=_get_total_speed)
        return slowest._replace(thread_count=slowest.thread_count * communicator.size)

    def estimate_step_seconds(self, network: Network, training_config: TrainingConfig) -> float:
        """Return the estimated duration of one training step of `network`."""
        shard_count = min(self.thread_count, training_config.batch_size)
        layout = network.build_layout()
        rows_per_shard = max(
            MIN_COMPUTE_BOUND_ROWS / 2, -(-training_config.batch_size // shard_count)
        )
        flops_per_character = (
            MATMUL_OVERHEAD_FACTOR * 3 * network.flops_per_token / self.precision_speedup
        )
        flops_per_character += FLOPS_PER_UNIT * sum(
            layer.hidden_size for layer in network.get_recurrent_layers()
        )
        flops_per_character += network.lookup_flops_per_token
        weight_count = count_parameters(layout)
        flops = (
            rows_per_shard * training_config.seq_length * flops_per_character
            + FLOPS_PER_WEIGHT * weight_count
        )
        muon_flops = [
            muon.count_flops(*shape) / self.precision_speedup
            for shape, role, _ in layout.values()
            if uses_muon(role, training_config)
        ]
        flops += MUON_OVERHEAD_FACTOR * max([*muon_flops, sum(muon_flops) / self.thread_count])
        return (
            flops / self.flops_per_second
            + self.exchange_seconds_per_weight * weight_count
            + STEP_OVERHEAD_SECONDS
        )


# Two AVX2 cores. A plan without a time budget assumes them, so it is the same on every machine.
REFERENCE_SPEED = Speed(2, 96e9)


def _get_total_speed(speed: Speed) -> float:
    return speed.thread_count * speed.flops_per_second


def _measure_matmul_speed(backend: Backend) -> float:
    """Return one thread's matmul operations per second, with all threads running."""
    matrix = Weight(np.ones((_PROBE_SIZE, _PROBE_SIZE), np.float32))
    repeat_count = 12
    backend.prepare_weights([matrix])

    def run_matmuls() -> None:
        out = backend.create_buffers().get_matrix("out", _PROBE_SIZE, _PROBE_SIZE)
        for _ in range(repeat_count):
            backend.linear(out, matrix.value, matrix)

    seconds = _measure_seconds(lambda: backend.run_tasks([run_matmuls] * backend.worker_count))
    return repeat_count * 2 * _PROBE_SIZE**3 / seconds


def _measure_seconds(function: Callable[[], None]) -> float:
    """Return the second shortest duration of ten calls of `function`."""
    durations = []
    for _ in range(10):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return sorted(durations)[1]
