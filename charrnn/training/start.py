"""Prepares a new or fine-tuned run from the user's settings, ready for its first step."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from charrnn import rng
from charrnn.backends import open_backend
from charrnn.config.options import InMemory, Overrides
from charrnn.config.schema import (
    Architecture,
    ColumnConfig,
    DurationConfig,
    InputConfig,
    RuntimeConfig,
    TaskConfig,
    TextFormat,
    TrainingConfig,
    TrainingFileConfig,
)
from charrnn.data.dataset import Dataset
from charrnn.data.sources import Source
from charrnn.distributed import Communicator
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model, build_network
from charrnn.model.transfer import resize_parameters
from charrnn.nn.parameters import FlatParameters
from charrnn.tasks.base import Task
from charrnn.tasks.generate.network import build_language_network
from charrnn.tasks.options import reads_rows, resolve_task_options
from charrnn.tasks.supervised.statistics import CALIBRATION
from charrnn.training import scheduling
from charrnn.training.checkpoint import Origin, list_input_files
from charrnn.training.clock import Clock
from charrnn.training.cost_model import REFERENCE_SPEED
from charrnn.training.device_cost_model import measure_speed
from charrnn.training.epoch_search import search_epochs
from charrnn.training.memory import require_memory
from charrnn.training.outputs import Outputs
from charrnn.training.planner import Plan, Planner, count_requested_steps
from charrnn.training.setup import (
    Setup,
    create_batches,
    get_persistent_path,
    read_dataset,
    read_run_id,
    reject_overrides,
)
from charrnn.training.state import CrossValidation, Run, TrainerState, Trial

MIN_HOLDOUT_ROWS = 1000  # a tenth of fewer rows is too small a sample, so they are cross-validated
TIMED_FOLD_FRACTION = 0.5  # of the time budget


def prepare_new_run(
    inputs: Sequence[Source],
    overrides: Overrides,
    communicator: Communicator,
    clock: Clock,
    stack: ExitStack,
) -> Setup:
    """Read `inputs`, plan the settings that `overrides` leaves unset, and initialize the run.

    `stack` closes the back end.
    """
    files = TrainingFileConfig.from_overrides(overrides)
    input_config = InputConfig.from_overrides(overrides)
    thread_count = RuntimeConfig.from_overrides(overrides).threads
    base = communicator.broadcast(lambda: _load_base_model(files.init_from))
    if base:
        overrides = _inherit_settings(overrides, base.metadata)
    elif overrides.get("rehearsal"):
        raise SettingError(
            f"{format_option('rehearsal')} applies to fine-tuning, so it needs "
            f"{format_option('init_from')}"
        )
    overrides = resolve_task_options(overrides, inputs)
    text_format = TextFormat.from_overrides(overrides)
    core_count = thread_count or communicator.core_count
    if text_format.bytes and "encoding" in overrides:
        raise SettingError(
            f"set {format_option('bytes', True)} or {format_option('encoding')}, not both: "
            "bytes are not decoded"
        )
    if text_format.ignore and reads_rows(overrides):
        raise SettingError(
            f"{format_option('ignore')} is for a language model of plain text, "
            "not a task or a table"
        )
    minimal_config = TrainingConfig.from_overrides({"batch_size": 1, "seq_length": 1, **overrides})
    require_memory(
        build_language_network(Architecture.from_overrides(overrides), 2),
        minimal_config,
        core_count,
    )

    outputs = Outputs(files.output, files.log)
    known_labels = base.metadata.labels.names if base else ()
    dataset = read_dataset(inputs, overrides, outputs, communicator, known_labels)
    if dataset.table.columns:
        overrides = {**overrides, **dataset.table.columns.to_dict()}
    if dataset.table.task_config:
        overrides = {**overrides, **dataset.table.task_config.to_dict()}
    backend = stack.enter_context(
        open_backend(RuntimeConfig.from_overrides(overrides).device, core_count)
    )
    length = DurationConfig.from_overrides(overrides)
    base_metadata = base.metadata if base else None
    has_explicit_length = bool(length.steps or length.epochs)
    needs_folds = _needs_folds(dataset, overrides, has_explicit_length)
    if needs_folds:  # a resumed run must find the same split
        overrides = {**overrides, "val_frac": 0.0}
        dataset = dataset.replace_split(np.zeros(dataset.record_count, bool))
    task = _create_task(dataset, overrides, base_metadata, communicator)
    shared_statistics: dict[str, Any] = {}
    if base:
        prepare_rehearsal = partial(
            task.prepare_rehearsal, base, overrides.get("rehearsal"), backend
        )
        shared_statistics = communicator.broadcast(prepare_rehearsal)
        task, implied_overrides = task.adapt_to_statistics(shared_statistics, base.metadata)
        overrides = {**overrides, **implied_overrides}
    statistics = communicator.broadcast(
        lambda: task.compute_statistics(base, shared_statistics, backend.name)
    )
    elapsed_seconds = clock.end_lap()
    speed = (
        measure_speed(backend, TrainingConfig.from_overrides(overrides), communicator)
        if length.time
        else REFERENCE_SPEED
    )
    remaining_seconds = length.time and _compute_remaining_seconds(length.time, elapsed_seconds)
    planner = Planner(overrides, task, speed, base=base_metadata)

    def start_run(run_task: Task, plan: Plan) -> Run:
        run = _create_run(run_task, base, plan)
        run.statistics = statistics | run_task.compute_network_statistics(run.metadata, base)
        return run

    def choose_plan() -> tuple[Plan, list[Trial]]:
        plan = planner.make_plan(
            remaining_seconds and remaining_seconds * (1 - TIMED_FOLD_FRACTION * needs_folds)
        )
        text_bytes = dataset.corpus.codes.nbytes
        require_memory(
            task.build_network(plan.architecture), plan.training_config, core_count, text_bytes
        )
        if has_explicit_length or not task.supports_cross_validation:
            return plan, []
        return search_epochs(planner, start_run, remaining_seconds, backend, clock)

    def calibrate(supervised: Any) -> tuple[CrossValidation | None, dict[str, Any]]:
        """Return the fold result and calibration tensors of a task with no validation set."""
        from charrnn.training.cross_validation import RowCrossValidator

        validator = RowCrossValidator(
            supervised, base, _create_run, plan, shared_statistics, backend
        )
        fold_seconds = remaining_seconds * TIMED_FOLD_FRACTION if remaining_seconds else None
        run_seconds = planner.estimate_seconds(plan)
        if needs_folds and (
            result := validator.run(run_seconds, fold_seconds, has_explicit_length, clock)
        ):
            return result[0], {CALIBRATION: result[1]}
        return None, supervised.calibrate_without_validation(backend.name)

    plan, trials = communicator.broadcast(choose_plan)
    run = start_run(task, plan)
    trainer_state = run.trainer_state
    training_config = plan.training_config
    if task.metadata.spec.is_supervised and not dataset.validation_spans.total_length:
        trainer_state.cross_validation, weights = communicator.broadcast(lambda: calibrate(task))
        run.statistics |= weights
    batches = create_batches(run, task, backend.name, communicator)
    trainer_state.total_steps = (
        count_requested_steps(length, batches.epoch_length, training_config.seq_length)
        or plan.steps
    )
    trainer_state.trials = trials
    trainer_state.allows_early_stopping = not (has_explicit_length or trials)
    trainer_state.elapsed_seconds = elapsed_seconds + clock.end_lap()
    if remaining_seconds:
        trainer_state.budget_seconds = communicator.broadcast(
            lambda: elapsed_seconds + remaining_seconds
        )
        trainer_state.max_steps = None if plan.uses_full_budget else plan.steps
    allows_subsampling = training_config.val_frac is None and not files.val
    scheduling.set_intervals(
        trainer_state, training_config, task, allows_subsampling, communicator.size
    )
    trainer_state.validation_size *= task.can_validate(run.statistics)

    origin = Origin(
        model_directory=str(Path(files.output or ".").absolute().parent),
        inputs=tuple(map(get_persistent_path, inputs)),
        val=files.val and get_persistent_path(files.val),
        log=files.log and os.path.abspath(files.log),
        init_from=os.path.abspath(files.init_from) if isinstance(files.init_from, str) else None,
        input_config=input_config,
        threads=thread_count,
        digest=dataset.corpus.digest,
        files=list_input_files(dataset),
        replaced_run_id=read_run_id(outputs.model_path) if outputs.model_path else None,
    )
    return Setup(run, origin, task, batches, outputs, backend)


def _load_base_model(init_from: str | InMemory | None) -> Model | None:
    if isinstance(init_from, InMemory):
        if not isinstance(init_from.content, Model):
            raise SettingError(f"{format_option('init_from')} takes a model or its path")
        return init_from.content
    return Model.load(init_from) if init_from else None


def _needs_folds(dataset: Dataset, overrides: Overrides, has_explicit_length: bool) -> bool:
    """Return whether a supervised run has too few rows for its default validation set."""
    if not TaskConfig.from_overrides(overrides).spec.is_supervised:
        return False
    if overrides.get("val") or TrainingConfig.from_overrides(overrides).val_frac is not None:
        return False
    # In these cases the validation set serves more than calibration, so it is kept if it exists.
    if has_explicit_length or TrainingConfig.from_overrides(overrides).val_from == "end":
        return not dataset.validation_spans.total_length
    return dataset.record_count < MIN_HOLDOUT_ROWS


def _create_task(
    dataset: Dataset, overrides: Overrides, base: ModelMetadata | None, communicator: Communicator
) -> Task:
    """Return the task for `dataset`, with its vocabulary, normalization and labels."""
    task_config = TaskConfig.from_overrides(overrides)
    training_config = TrainingConfig.from_overrides(overrides)
    max_record_length = dataset.max_record_length
    vocabulary = dataset.build_vocabulary(
        training_config.min_count, base.vocabulary if base else None
    )
    if base and base.text_format.is_compatible_with(
        dataset.text_format
    ):  # it can still generate the base's records
        max_record_length = max(max_record_length, base.longest_record)
    metadata = ModelMetadata(
        Architecture(),
        dataset.text_format,
        vocabulary,
        training_config,
        max_record_length,
        "",
        task_config,
        ColumnConfig.from_overrides(overrides),
    )
    is_same_type = not base or base.label_type == dataset.table.label_type
    metadata = replace(metadata, label_type=dataset.table.label_type if is_same_type else "str")
    task_class = task_config.spec.get_task_class()
    choose_normalization = partial(
        task_class.choose_normalization,
        dataset,
        task_config,
        base,
        RuntimeConfig.from_overrides(overrides).device,
    )
    metadata = replace(metadata, normalization=communicator.broadcast(choose_normalization))
    return task_class(dataset, task_class.build_metadata(dataset, metadata, base))


def _create_run(task: Task, base: Model | None, plan: Plan) -> Run:
    """Return a run of `plan` at step 0, with random weights or those of `base`."""
    architecture = plan.architecture
    training_config = plan.training_config
    digest = task.dataset.corpus.digest
    lineage = f"{digest} {architecture} {training_config} {task.metadata.task_config} "
    lineage += f"{base and base.metadata.run_id}"
    run_id = f"{rng.derive_key(training_config.seed, lineage):016x}"
    metadata = replace(
        task.metadata, architecture=architecture, training_config=training_config, run_id=run_id
    )
    if not base:
        weights = FlatParameters.create_random(
            build_network(metadata).build_layout(), training_config.seed
        )
        task.initialize_parameters(weights)
        return Run.from_weights(metadata, weights, TrainerState(plan.steps))
    metadata = replace(metadata, is_fine_tuned=True)
    added_symbol_count = len(metadata.vocabulary) - len(base.metadata.vocabulary)
    keeps_record_type = base.metadata.text_format.is_compatible_with(metadata.text_format)
    trainer_state = TrainerState(
        plan.steps, added_symbol_count=added_symbol_count, keeps_record_type=keeps_record_type
    )
    weights = resize_parameters(base, metadata)
    task.initialize_new_rows(weights, metadata, base)
    run = Run.from_weights(metadata, weights, trainer_state)
    run.base_weights = run.weights.flat.copy()
    return run


def _compute_remaining_seconds(budget_seconds: float, elapsed_seconds: float) -> float:
    """Return the remaining budget, or a tenth of the budget if none remains."""
    if elapsed_seconds < budget_seconds:
        return budget_seconds - elapsed_seconds
    logging.getLogger(__name__).warning(
        f"reading the text took {elapsed_seconds:.1f} s, all of {format_option('time')}; "
        f"training for another {budget_seconds / 10:.1f} s"
    )
    return budget_seconds / 10


def _inherit_settings(overrides: Overrides, base: ModelMetadata) -> Overrides:
    """Return `overrides` with the settings that fine-tuning takes from `base`.

    The architecture and the task are fixed. The record type is a default.
    """
    base_name = f"the {format_option('init_from')} model"
    reject_overrides(overrides, base.architecture, base_name)
    reject_overrides(overrides, base.task_config, base_name)
    if base.spec.is_supervised or base.labels.names:  # the new input must also be a table
        overrides = {**base.task_config.to_dict(), **base.columns.to_dict(), **overrides}
    elif overrides.get("label_column"):
        raise SettingError(
            f"{format_option('label_column')} needs labels, and {base_name} has none"
        )
    if overrides.get("column"):
        overrides = {
            "records": base.text_format.records if base.text_format.records == "file" else "line",
            **overrides,
        }
    if overrides.get("bytes", base.text_format.bytes) != base.text_format.bytes:
        raise SettingError(
            f"{format_option('bytes')} must match {base_name}, which has {base.text_format.bytes}"
        )
    record_settings = (
        {} if overrides.keys() & {"records", "separator"} else base.text_format.to_dict()
    )
    overrides = {
        "ignore": base.text_format.ignore,
        **record_settings,
        **overrides,
        **base.architecture.to_dict(),
        "bytes": base.text_format.bytes,
    }
    if TextFormat.from_overrides(overrides).is_compatible_with(base.text_format):
        return overrides
    if overrides.get("rehearsal"):
        raise SettingError(
            f"{format_option('rehearsal')} needs the same record type as {base_name}"
        )
    return {**overrides, "rehearsal": 0.0}
