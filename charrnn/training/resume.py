"""Prepares a run from its resume file, so that it is ready for its next step."""

import dataclasses
import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from charrnn.backends import open_backend
from charrnn.backends.base import Backend
from charrnn.config.options import InMemory, Overrides
from charrnn.config.schema import DurationConfig, InputConfig, RuntimeConfig, TrainingFileConfig
from charrnn.data.dataset import Dataset
from charrnn.data.sources import STDIN, Source
from charrnn.distributed import Communicator
from charrnn.errors import (
    DivergedError,
    InputError,
    ModelFileError,
    OutputError,
    SettingError,
    format_option,
    select_wording,
)
from charrnn.tasks.base import Batches, Task, build_training_network
from charrnn.training import checkpoint, scheduling
from charrnn.training.checkpoint import Origin
from charrnn.training.clock import Clock
from charrnn.training.cost_model import REFERENCE_SPEED, Speed
from charrnn.training.device_cost_model import measure_speed
from charrnn.training.memory import require_memory
from charrnn.training.outputs import Outputs
from charrnn.training.planner import Planner, count_requested_steps
from charrnn.training.setup import (
    Setup,
    create_batches,
    get_persistent_path,
    read_dataset,
    read_run_id,
    reject_overrides,
)
from charrnn.training.state import MAX_ROLLBACKS, Run


def prepare_resumed_run(
    inputs: Sequence[Source],
    overrides: Overrides,
    communicator: Communicator,
    clock: Clock,
    stack: ExitStack,
) -> Setup:
    """Load the resume file, reread its inputs and check that they and the settings match.

    `stack` closes the back end. `clock` is unused; the signature is that of `prepare_new_run`.
    """
    files = TrainingFileConfig.from_overrides(overrides)
    model_path = Path(files.resume or "")
    run, origin = communicator.broadcast(lambda: checkpoint.load_checkpoint(model_path))
    metadata = run.metadata
    sections = (
        metadata.architecture,
        metadata.text_format,
        metadata.training_config,
        metadata.task_config,
        metadata.columns,
    )
    for section in sections:
        reject_overrides(overrides, section, "the run being resumed")
    _reject_path_overrides(overrides, {"output": str(model_path), "init_from": origin.init_from})
    if run.trainer_state.rollback_count > MAX_ROLLBACKS:
        raise DivergedError(
            f"that run diverged; start again with a lower {format_option('learning_rate')}"
        )
    if not files.force and read_run_id(model_path) not in (
        None,
        metadata.run_id,
        origin.replaced_run_id,
    ):
        raise OutputError(
            f"{model_path} and its resume file belong to different runs; "
            f"{format_option('force', True)} replaces the model"
        )

    input_hint = select_wording("as INPUT", "as an argument of train()")
    val_hint = f"with {format_option('val')}"
    inputs = inputs or [
        _resolve_input_path(path, origin, model_path, input_hint) for path in origin.inputs
    ]
    val = files.val or (
        origin.val and _resolve_input_path(origin.val, origin, model_path, val_hint)
    )
    log = files.log or (origin.log and origin.resolve_moved_path(origin.log, model_path))
    if log and not files.log and not os.path.isfile(log):
        logging.getLogger(__name__).warning(
            "the log %s no longer exists; %s starts a new one", log, format_option("log")
        )
        log = None
    input_config = InputConfig.from_overrides({**origin.input_config.to_dict(), **overrides})
    thread_count = RuntimeConfig.from_overrides({"threads": origin.threads, **overrides}).threads

    outputs = Outputs(str(model_path), log)
    core_count = thread_count or communicator.core_count
    require_memory(build_training_network(metadata), metadata.training_config, core_count)
    stored_values = {
        name: value
        for section in (*sections, input_config)
        for name, value in section.to_dict().items()
    }
    dataset = read_dataset(
        inputs,
        {**overrides, **stored_values, "val": val},
        outputs,
        communicator,
        metadata.labels.names,
        origin.infers_layout,
    )
    if dataset.corpus.digest != origin.digest:
        raise InputError(
            f"the text has changed since the run began{_format_input_difference(origin, dataset)}; "
            "provide the original text, or start a new run from the model with "
            f"{format_option('init_from', str(model_path))}"
        )
    task = metadata.spec.get_task_class()(dataset, metadata)
    backend = stack.enter_context(
        open_backend(RuntimeConfig.from_overrides(overrides).device, core_count)
    )
    if upgraded_statistics := task.upgrade_statistics(run.statistics, backend.name):
        run.statistics = upgraded_statistics
        _recompute_validation_losses(run, task, backend)
    try:
        task.validate_statistics(run.statistics)
        spans = dataset.validation_spans.select_evenly(run.trainer_state.validation_stride)
        if run.trainer_state.validation_size > spans.total_length:
            raise ValueError(
                f"trainer_state.validation_size must be at most {spans.total_length}, "
                f"got {run.trainer_state.validation_size}"
            )
    except InputError:
        raise
    except ValueError as error:
        raise ModelFileError(
            f"{checkpoint.get_resume_path(model_path)} is damaged: {error}"
        ) from None
    batches = create_batches(run, task, backend.name, communicator)
    length = DurationConfig.from_overrides(overrides)
    run.trainer_state.max_check_characters = task.final_check_size * communicator.size
    speed = (
        measure_speed(backend, metadata.training_config, communicator)
        if length.time
        else REFERENCE_SPEED
    )
    _set_length(run, length, batches, task, speed, communicator)

    origin = dataclasses.replace(
        origin,
        model_directory=str(model_path.absolute().parent),
        inputs=tuple(map(get_persistent_path, inputs)),
        val=val and get_persistent_path(val),
        log=log and os.path.abspath(log),
        input_config=input_config,
        threads=thread_count,
        files=checkpoint.list_input_files(dataset),
    )
    return Setup(run, origin, task, batches, outputs, backend)


def _recompute_validation_losses(run: Run, task: Any, backend: Backend) -> None:
    """Replace an older version's validation losses, which later ones cannot be compared with."""
    trainer_state = run.trainer_state
    best_model = run.get_best_model()
    trainer_state.validation_size *= task.can_validate(run.statistics)
    if trainer_state.validation_size and trainer_state.best_loss is not None:
        held_out = task.predict_held_out(best_model, trainer_state.validation_size, backend)
        trainer_state.best_loss = task.compute_loss(held_out)
    else:
        trainer_state.best_loss = None
    trainer_state.history = [
        dataclasses.replace(
            entry,
            val_loss=trainer_state.best_loss if entry.step == trainer_state.best_step else None,
        )
        for entry in trainer_state.history
    ]


def _format_input_difference(origin: Origin, dataset: Dataset) -> str:
    """Return a parenthetical that names a changed file, or an empty string if that is unknown.

    Files are matched by checksum, since they may have moved.
    """
    old_files = origin.files
    new_files = checkpoint.list_input_files(dataset)
    if not (old_files and new_files):
        return ""
    for files, other_files, difference in (
        (new_files, old_files, "is new or has changed"),
        (old_files, new_files, "is missing"),
    ):
        unmatched_counts = Counter(file.checksum for file in other_files)
        names = []
        for file in files:
            unmatched_counts[file.checksum] -= 1
            if unmatched_counts[file.checksum] < 0:
                names.append(file.name)
        if names:
            suffix = f", and likewise {len(names) - 1:,} more" if len(names) > 1 else ""
            return f" ({names[0]} {difference}{suffix})"
    return " (its files are in a different order)"


def _reject_path_overrides(overrides: Overrides, stored_values: dict[str, str | None]) -> None:
    for name, path in stored_values.items():
        if isinstance(overrides.get(name), InMemory):
            raise SettingError(f"{format_option(name)} conflicts with {format_option('resume')}")
        if name in overrides and os.path.realpath(overrides[name]) != (
            path and os.path.realpath(path)
        ):
            option = format_option(name, overrides[name])
            raise SettingError(f"{option} conflicts with {format_option('resume')}")


def _set_length(
    run: Run,
    length: DurationConfig,
    batches: Batches,
    task: Task,
    speed: Speed,
    communicator: Communicator,
) -> None:
    """Apply `length` to a resumed run. Steps, epochs and time count from the run's start."""
    trainer_state = run.trainer_state
    metadata = run.metadata
    dataset = task.dataset
    seq_length = metadata.training_config.seq_length
    total_steps = count_requested_steps(length, batches.epoch_length, seq_length)
    max_steps = None
    if length.time and length.time != trainer_state.budget_seconds:
        if length.time <= trainer_state.elapsed_seconds:
            raise SettingError(
                f"{format_option('time')} counts from the run's start, and the run has already "
                f"used {trainer_state.elapsed_seconds:,.0f} s; set a longer time"
            )
        step_seconds = speed.estimate_step_seconds(
            build_training_network(metadata), metadata.training_config
        )
        total_steps = trainer_state.step + math.ceil(
            (length.time - trainer_state.elapsed_seconds) / step_seconds
        )
        if not trainer_state.validation_size:  # overfitting would go undetected
            if trainer_state.trials:
                max_steps = trainer_state.max_steps or trainer_state.total_steps
            else:
                default_length = DurationConfig(
                    epochs=Planner({}, task, speed).compute_default_epochs(True)
                )
                default_steps = count_requested_steps(
                    default_length, batches.epoch_length, seq_length
                )
                max_steps = max(default_steps, trainer_state.total_steps)
            total_steps = max_steps
            if max_steps <= trainer_state.step:
                raise SettingError(
                    f"{format_option('time')} cannot extend this run: it has no validation set to "
                    f"detect overfitting, and step {trainer_state.step:,} has reached the limit "
                    f"of {max_steps:,}. Use {format_option('epochs')} or {format_option('steps')} "
                    "to override the limit"
                )
    elif not total_steps or (
        total_steps == trainer_state.total_steps and not trainer_state.budget_seconds
    ):
        return
    elif total_steps <= trainer_state.step:
        raise SettingError(
            f"{format_option('steps')} and {format_option('epochs')} count from the run's start, "
            f"and it is at step {trainer_state.step:,} already; the new length must be "
            f"greater, got {total_steps:,} steps"
        )
    trainer_state.total_steps = total_steps
    trainer_state.budget_seconds = length.time
    trainer_state.warmup_start_step = trainer_state.step
    trainer_state.max_steps = max_steps
    # The trials and the folds measured a run of another length.
    trainer_state.trials = []
    trainer_state.cross_validation = None
    trainer_state.allows_early_stopping = length.time is not None
    trainer_state.early_stop_step = None
    allows_subsampling = trainer_state.validation_size < dataset.validation_spans.total_length
    scheduling.set_intervals(
        trainer_state, metadata.training_config, task, allows_subsampling, communicator.size
    )
    trainer_state.validation_size *= task.can_validate(run.statistics)


def _resolve_input_path(path: str, origin: Origin, model_path: Path, hint: str) -> str:
    """Return the current path of the input `path`. `hint` tells the user how to pass it."""
    if path == STDIN:
        raise InputError(
            f"the run read standard input or a pipe; provide the same text again {hint} "
            "(- is standard input)"
        )
    if not os.path.exists(current_path := origin.resolve_moved_path(path, model_path)):
        raise InputError(
            f"the run's input {path} no longer exists; if it has moved, provide its new path {hint}"
        )
    return current_path
