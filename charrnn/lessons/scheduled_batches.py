"""A batch source that applies scheduled sampling with the current weights of a training run."""

from typing import Any, Protocol

import numpy as np

from charrnn import rng
from charrnn.arrays import Floats
from charrnn.backends.base import Backend
from charrnn.data.packing import PackedBatch
from charrnn.lessons.scheduled_sampling import sample_inputs
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters
from charrnn.optim.schedule import compute_sampling_probability
from charrnn.tasks.base import Batches

_DECODER_END_ID = 0


class ScheduleView(Protocol):
    """The part of the trainer state that scheduled sampling reads."""

    total_steps: int


class RunView(Protocol):
    """The attributes of a training run that scheduled sampling reads. They change between steps."""

    metadata: ModelMetadata
    weights: FlatParameters
    recurrent_state: Floats  # the recurrent state of every row in the global batch

    @property
    def trainer_state(self) -> ScheduleView: ...


class ScheduledSamplingBatches(Batches):
    """Wraps `batches`, which holds the rows `rows` of each global batch of `run`."""

    def __init__(self, batches: Batches, run: RunView, rows: slice, backend: Backend) -> None:
        self.epoch_length = batches.epoch_length
        self._batches = batches
        self._run = run
        self._rows = rows
        self._backend = backend

    def get_batch(self, step: int) -> Any:
        """Return the batch for `step`, with the scheduled fraction of its inputs sampled."""
        run = self._run
        metadata = run.metadata
        training_config = metadata.training_config
        batch = self._batches.get_batch(step)
        probability = compute_sampling_probability(
            step, run.trainer_state.total_steps, training_config.scheduled_sampling
        )
        row_indices = np.arange(training_config.batch_size, dtype=np.uint64)[self._rows]
        if not (probability and len(row_indices)):
            return batch
        # "guesses" is part of the random key, so changing it changes seeded runs.
        keys = rng.draw_bits(
            np.uint64(rng.derive_key(training_config.seed, "guesses", step)), row_indices
        )
        end_id = _DECODER_END_ID if isinstance(batch, PackedBatch) else metadata.vocabulary.end_id
        network = Model(metadata, run.weights).bind_network(self._backend)
        with self._backend.enable_work_stealing(batch.inputs.size * network.flops_per_token):
            return sample_inputs(
                network, batch, run.recurrent_state[self._rows], probability, keys, end_id
            )
