"""The training loop, for any task."""

from collections.abc import Iterator
from functools import partial

from charrnn.backends.base import Backend
from charrnn.distributed import Communicator
from charrnn.lessons.scheduled_batches import ScheduledSamplingBatches
from charrnn.model.metadata import LogEntry
from charrnn.optim.optimizer import Optimizer
from charrnn.tasks.base import Batches, Task, build_training_network
from charrnn.training import scheduling
from charrnn.training.data_parallel import DataParallel
from charrnn.training.state import Run


def train(
    run: Run,
    task: Task,
    batches: Batches,
    backend: Backend,
    communicator: Communicator,
    allows_rollback: bool = True,
) -> Iterator[LogEntry | None]:
    """Train, yielding at least once a step. At each yield `run` can be saved and resumed."""
    trainer_state = run.trainer_state
    config = run.metadata.training_config
    training_backend = backend.with_precision(config.precision)
    run.move_to(backend)
    make_network = partial(build_training_network, run.metadata, run.statistics)
    network = DataParallel(make_network, run.weights, config, training_backend, communicator)
    optimizer = Optimizer(run.weights, config, training_backend, communicator)
    if config.scheduled_sampling:
        batches = ScheduledSamplingBatches(batches, run, network.rows, backend)
    state = run.recurrent_state[network.rows]
    while True:
        step = trainer_state.step
        batch = batches.get_batch(step)
        loss, grad, norm, new_state, character_count = network.forward_backward(batch, state, step)
        if not run.check_stability(loss, norm, task.compute_uniform_loss(), communicator):
            if not allows_rollback:
                return
            run.roll_back()
            continue

        entry = None
        if scheduling.is_entry_due(trainer_state):
            val_loss = None
            if scheduling.is_validation_due(trainer_state):
                model = run.get_latest_model()
                spans = task.dataset.validation_spans.select_evenly(trainer_state.validation_stride)
                size = trainer_state.validation_size
                val_loss = yield from task.compute_validation_loss(
                    model, spans, size, backend, communicator
                )
            entry = run.add_log_entry(val_loss, task.get_loss_tolerance)
            scheduling.apply_early_stopping(trainer_state)
        is_last = step == trainer_state.total_steps
        yield entry
        if is_last:
            return

        rate = run.peak_rate * scheduling.get_rate_fraction(trainer_state, step + 1)
        trainer_state.learning_rate = rate
        count = step + 1 - trainer_state.optimizer_reset_step
        optimizer.update(
            run.optimizer_state, grad, learning_rate=rate, gradient_norm=norm, update_count=count
        )
        state[:] = new_state  # the next batch starts from this recurrent state
        run.record_update(loss, norm, character_count)
