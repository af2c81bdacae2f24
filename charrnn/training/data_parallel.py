"""Computes one step's gradient, with the batch's rows sharded across ranks and workers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats, to_host
from charrnn.backends.base import MIN_COMPUTE_BOUND_ROWS, Backend, Weight
from charrnn.config.schema import TrainingConfig
from charrnn.distributed import SINGLE_PROCESS, Communicator
from charrnn.nn.dropout import Dropout
from charrnn.nn.network import Network
from charrnn.nn.parameters import MATMUL_ROLES, FlatParameters, Role
from charrnn.optim import rules

_NORM_CHUNK_SIZE = 1 << 14  # the gradient norm is summed in chunks, so workers can divide them


class StepResult(NamedTuple):
    """The result of the forward and backward passes over one batch."""

    loss: float  # nats per prediction
    gradient: FlatParameters  # valid until the next step
    gradient_norm: float
    state: Floats  # the recurrent state after the batch
    character_count: int


class DataParallel:
    """Runs the forward and backward passes in parallel, each worker on its own rows.

    A batch's `shard(rows)` is a named tuple of arrays, in which negative `targets` are padding. A
    batch that does not have one character per target has a `character_count`.
    """

    def __init__(
        self,
        make_network: Callable[[], Network],
        weights: FlatParameters,
        training_config: TrainingConfig,
        backend: Backend,
        communicator: Communicator = SINGLE_PROCESS,
    ) -> None:
        self.training_config = training_config
        self.backend = backend
        self.communicator = communicator
        self.rows = communicator.get_shard(training_config.batch_size)
        network = make_network()
        row_count = self.rows.stop - self.rows.start
        flops_per_row = 3 * training_config.seq_length * network.flops_per_token
        bytes_per_row = training_config.seq_length * network.count_activation_bytes()
        self.shards = backend.plan_shards(
            row_count, flops_per_row, network.count_recurrent_weights(), bytes_per_row
        )
        self._flops = max(row_count, MIN_COMPUTE_BOUND_ROWS) * flops_per_row

        # Weight drop gives the layers masked copies of the recurrent matrices.
        self._weights = weights
        self._weight_drop_names = (
            weights.get_names_by_role(Role.RECURRENT) if training_config.weight_drop else []
        )
        self._layer_weights = {name: Weight(tensor) for name, tensor in weights.tensors.items()}
        self._layer_weights |= {
            name: Weight(backend.create_buffers().get_array(name, *weights.tensors[name].shape))
            for name in self._weight_drop_names
        }
        self.gradients = [
            weights.with_buffer(backend.create_buffers().get_array("gradient", len(weights.flat)))
            for _ in self.shards
        ]
        self._networks = [
            make_network().bind(backend, self._layer_weights, gradient.tensors)
            for gradient in self.gradients
        ]

        # Values that change between steps are passed in arrays, so that calls can be captured.
        self._loss_constants = np.array([0, training_config.label_smoothing], np.float32)
        key_counts = {
            "dropout": len(_get_dropout_layers(network)),
            "weight drop": len(self._weight_drop_names),
        }
        self._keys = {
            purpose: np.zeros((count, 1), np.uint64) for purpose, count in key_counts.items()
        }
        self._groups: dict[int, tuple[Any, Floats, Callable[..., tuple[Floats, Floats]]]] = {}
        self._captured_prepare_weights = backend.capture_function(self._prepare_weights)
        self._captured_add_gradients = backend.capture_function(self._add_gradients)
        self._captured_sum_squares = backend.capture_function(self._sum_squares)

    def forward_backward(self, batch: Any, state: Floats, step: int) -> StepResult:
        """Return the loss and gradient over all ranks. No argument is modified.

        `batch` and the recurrent `state` hold this rank's rows. `step` seeds the dropout masks.
        """
        for purpose, keys in self._keys.items():
            for index, key in enumerate(keys):
                key[0] = rng.derive_key(self.training_config.seed, purpose, step, index)
        local_target_count = int(np.count_nonzero(batch.targets >= 0))
        target_count, character_count = map(
            int,
            self.communicator.all_reduce_scalars(
                local_target_count, getattr(batch, "character_count", local_target_count)
            ),
        )
        self._loss_constants[0] = 1 / max(target_count, 1)
        nats: list[list[Floats]] = [[] for _ in self.shards]
        new_state = np.empty_like(state)

        def run_worker(worker: int) -> None:
            for rows in self.shards[worker]:
                group_nats, new_state[rows] = self._run_group(worker, rows, batch, state)
                nats[worker].append(group_nats)

        with self.backend.enable_work_stealing(self._flops):
            if len(state):
                self._captured_prepare_weights()
                self.backend.run_tasks(
                    (partial(run_worker, index) for index in range(len(self.shards))), self._flops
                )
            else:  # more ranks than rows
                self.gradients[0].flat[:] = 0
            self._captured_add_gradients()
            self.communicator.all_reduce(self.gradients[0].flat)
            # This copy to the host is the step's only device synchronization.
            squared_norm = _sum_on_host(self._captured_sum_squares())
            loss = sum(
                sum(_sum_on_host(group_nats) / max(target_count, 1) for group_nats in worker_nats)
                for worker_nats in nats
            )
            loss, squared_norm = self.communicator.all_reduce_scalars(loss, squared_norm)
        return StepResult(
            loss, self.gradients[0], math.sqrt(squared_norm), new_state, character_count
        )

    def _run_group(
        self, worker: int, rows: slice, batch: Any, state: Floats
    ) -> tuple[Floats, Floats]:
        """Return the losses and the new state of `rows`.

        The inputs are copied to persistent arrays, because a captured call reuses its arguments.
        """
        shard = batch.shard(rows)
        if rows.start not in self._groups:
            batch_buffer = shard._make(array.copy() for array in shard)
            captured: Any = partial(self._run_passes, worker, rows)
            if self._networks[worker].is_capturable:
                captured = self.backend.capture_function(captured)
            self._groups[rows.start] = batch_buffer, state[rows].copy(), captured
        batch_buffer, state_buffer, run_passes = self._groups[rows.start]
        for destination, source in zip(batch_buffer, shard, strict=True):
            destination[:] = source
        state_buffer[:] = state[rows]
        return run_passes(batch_buffer, state_buffer)

    def _run_passes(
        self, worker: int, rows: slice, batch: Any, state: Floats
    ) -> tuple[Floats, Floats]:
        network = self._networks[worker]
        first_row = self.rows.start + rows.start
        # A worker's first group overwrites its gradient, and later groups accumulate into it.
        for parameter in network.get_parameters():
            parameter.has_grad = rows != self.shards[worker][0]
        for layer, key in zip(_get_dropout_layers(network), self._keys["dropout"], strict=True):
            layer.rate = getattr(self.training_config, layer.option_name)
            layer.key = key
            layer.first_row = first_row
        return network.forward_backward(batch, state, self._loss_constants)

    def _prepare_weights(self) -> None:
        for name in self._weight_drop_names:
            self.backend.gather_rows(self._layer_weights[name].value, self._weights.tensors[name])
        self._apply_weight_drop(
            {name: weight.value for name, weight in self._layer_weights.items()}
        )
        self.backend.prepare_weights(
            map(self._layer_weights.__getitem__, self._weights.get_names_by_role(*MATMUL_ROLES)),
            True,
        )

    def _add_gradients(self) -> None:
        """Sum the workers' gradients into the first, in a fixed order for reproducibility."""
        total, *others = self.gradients
        for other in others:
            self.backend.apply_elementwise(rules.add, [total.flat, other.flat])
        self._apply_weight_drop(total.tensors)

    def _apply_weight_drop(self, tensors: dict[str, Floats]) -> None:
        for name, key in zip(self._weight_drop_names, self._keys["weight drop"], strict=True):
            self.backend.apply_dropout(tensors[name], self.training_config.weight_drop, key, 0, 1)

    def _sum_squares(self) -> Floats:
        """Return the sum of squares of each chunk of this rank's shard of the gradient."""
        values = self.gradients[0].flat[self.communicator.get_shard(len(self._weights.flat))]
        chunk_count, remainder = divmod(len(values), _NORM_CHUNK_SIZE)
        sums = np.empty(chunk_count + 1, np.float32, like=values)
        self.backend.sum_row_squares(
            sums, values[remainder:].reshape(chunk_count, _NORM_CHUNK_SIZE)
        )
        self.backend.sum_row_squares(sums[chunk_count:], values[None, :remainder])
        return sums


def _sum_on_host(values: Floats) -> float:
    return float(to_host(values).sum(dtype=np.float64))


def _get_dropout_layers(network: Network) -> list[Dropout]:
    return [layer for layer in network.iter_layers() if isinstance(layer, Dropout)]
