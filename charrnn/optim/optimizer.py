"""Applies an update rule to the flat weight buffer, in parallel across ranks and threads."""

import math
import threading
from functools import cache, partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.base import FLOPS_PER_ELEMENT_ACCESS, Backend, ElementwiseFunction
from charrnn.config.schema import TrainingConfig
from charrnn.distributed import SINGLE_PROCESS, Communicator
from charrnn.nn.parameters import FlatParameters, Role
from charrnn.optim import muon, rules


class UpdateRule(NamedTuple):
    """An optimizer's elementwise function, and the number of state values it keeps per weight."""

    function: ElementwiseFunction
    state_size: int


RULES = {
    "muon": UpdateRule(rules.adamw, 2),  # for the embedding, the head and the biases
    "adamw": UpdateRule(rules.adamw, 2),
    "rmsprop": UpdateRule(rules.rmsprop, 1),
    "sgd": UpdateRule(rules.sgd, 1),
}
# At the layers' learning rate, the head learns more slowly than they do. Doubling its rate lowered
# the validation loss by about 0.01 nats, in four trials of four; Muon for the head had no effect.
MUON_HEAD_RATE_FACTOR = 2
FLOPS_PER_WEIGHT = 3 * FLOPS_PER_ELEMENT_ACCESS  # the weight, one state value and the gradient


class Optimizer:
    """Updates `weights` in place. Each rank updates a shard of whole tensors, and has its state."""

    def __init__(
        self,
        weights: FlatParameters,
        config: TrainingConfig,
        backend: Backend,
        communicator: Communicator = SINGLE_PROCESS,
    ) -> None:
        self._weights = weights
        self._config = config
        self._backend = backend
        self._communicator = communicator
        self._shard_boundaries = compute_shard_boundaries(weights, config, communicator.size)
        start, stop = self._shard_boundaries[communicator.rank : communicator.rank + 2]
        tensor_flops = {
            name: flops
            for name, flops in _count_tensor_flops(weights, config).items()
            if start <= weights.slices[name].start < stop
        }
        self._flops = sum(tensor_flops.values())
        names = sorted(tensor_flops, key=lambda name: -tensor_flops[name])
        self._muon_names = [name for name in names if uses_muon(weights.layout[name].role, config)]
        # Captured tasks read each step's constants from these arrays: a row per matrix or group.
        self._muon_constants = np.zeros((len(self._muon_names), 3), np.float32)
        self._group_constants = np.zeros((3, len(rules.Constants._fields)), np.float32)
        self._get_muon = cache(lambda _thread_id: muon.Muon(backend))
        tasks = [
            partial(self._apply_muon, name, constants)
            for name, constants in zip(self._muon_names, self._muon_constants, strict=True)
        ]
        # The elementwise rule has three parameter groups: all before the heads, heads, and biases.
        first_role = Role.EMBEDDING if config.optimizer == "muon" else Role.HIDDEN
        offsets = [
            weights.slices[weights.get_names_by_role(role)[0]].start
            for role in (first_role, Role.HEAD, Role.BIAS)
        ]
        groups = list(starmap(slice, pairwise(np.clip([*offsets, len(weights.flat)], start, stop))))
        tasks.append(partial(self._apply_rule, groups))
        self._tasks = [backend.capture_function(task) for task in tasks]

    def update(
        self,
        state: Floats,
        gradient: FlatParameters,
        *,
        learning_rate: float,
        gradient_norm: float,
        update_count: int,
    ) -> None:
        """Update this rank's shard of the weights, then gather the other ranks' shards.

        Args:
            state: The optimizer state, (state size, parameter count), updated in place.
            gradient: The unclipped gradient. It may be overwritten.
            learning_rate: This step's learning rate.
            gradient_norm: The L2 norm of `gradient`, for clipping.
            update_count: The number of updates since `state` was zero, including this one.
        """
        config = self._config
        clip_factor = (
            min(1.0, config.grad_clip / (gradient_norm + 1e-6)) if config.grad_clip else 1.0
        )
        constants = _compute_constants(config, clip_factor, learning_rate, update_count)
        head_rate = (
            learning_rate * MUON_HEAD_RATE_FACTOR if config.optimizer == "muon" else learning_rate
        )
        head_constants = _compute_constants(config, clip_factor, head_rate, update_count)
        bias_constants = constants._replace(decay_factor=1.0)
        with np.errstate(over="ignore"):  # the training loop detects such a rate by the loss
            self._group_constants[:] = constants, head_constants, bias_constants
            for row, name in zip(self._muon_constants, self._muon_names, strict=True):
                shape = self._weights.tensors[name].shape
                scale = 0.2 * math.sqrt(max(shape) / shape[0])  # matches the size of AdamW's update
                row[:] = clip_factor, learning_rate * scale, constants.decay_factor
        self._backend.run_tasks(
            (partial(task, state, gradient) for task in self._tasks), self._flops
        )
        self._communicator.all_gather_shards(self._weights.flat, self._shard_boundaries)

    def _apply_rule(self, groups: list[slice], state: Floats, gradient: FlatParameters) -> None:
        for group, constants in zip(groups, self._group_constants, strict=True):
            arrays = [self._weights.flat[group], *state[:, group], gradient.flat[group]]
            self._backend.apply_elementwise(
                RULES[self._config.optimizer].function, arrays, constants
            )

    def _apply_muon(
        self, name: str, constants: Floats, state: Floats, gradient: FlatParameters
    ) -> None:
        """Update the matrix `name`. `constants` are the clip factor, rate and decay factor."""
        direction = gradient.tensors[name]
        momentum = state[0, self._weights.slices[name]]
        self._backend.apply_elementwise(rules.nesterov, [direction, momentum], constants[:1])
        thread_muon = self._get_muon(threading.get_ident())
        thread_muon.update_weight(self._weights.tensors[name], direction, constants[1:])


def compute_shard_boundaries(
    weights: FlatParameters, config: TrainingConfig, rank_count: int
) -> list[int]:
    """Return `rank_count` + 1 offsets that split `weights.flat` into shards of similar work.

    No tensor is split between shards.
    """
    flops = np.array(list(_count_tensor_flops(weights, config).values()))
    tensor_ranks = rank_count * (np.cumsum(flops) - flops / 2) // flops.sum()
    offsets = [*(span.start for span in weights.slices.values()), len(weights.flat)]
    return [offsets[index] for index in np.searchsorted(tensor_ranks, np.arange(rank_count + 1))]


def uses_muon(role: Role, config: TrainingConfig) -> bool:
    """Return whether Muon, rather than the elementwise rule, updates a tensor with `role`."""
    return config.optimizer == "muon" and role in (Role.HIDDEN, Role.RECURRENT)


def _count_tensor_flops(weights: FlatParameters, config: TrainingConfig) -> dict[str, int]:
    return {
        name: FLOPS_PER_WEIGHT * tensor.size
        + (muon.count_flops(*tensor.shape) if uses_muon(weights.layout[name].role, config) else 0)
        for name, tensor in weights.tensors.items()
    }


def _compute_constants(
    config: TrainingConfig, clip_factor: float, learning_rate: float, update_count: int
) -> rules.Constants:
    decay_factor = 1 - learning_rate * config.weight_decay
    corrections = (1 / (1 - beta**update_count) for beta in rules.ADAM_BETAS)
    return rules.Constants(clip_factor, learning_rate, decay_factor, *corrections)
