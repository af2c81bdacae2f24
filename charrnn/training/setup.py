"""Set-up that is common to starting a run and resuming one."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from charrnn.backends.base import Backend
from charrnn.config.options import InMemory, Overrides, Section
from charrnn.config.schema import (
    ColumnConfig,
    DurationConfig,
    InputConfig,
    TaskConfig,
    TextFormat,
    TrainingConfig,
    TrainingFileConfig,
)
from charrnn.data.dataset import Dataset, load_dataset
from charrnn.data.sources import STDIN, Source, expand_inputs, is_regular_file, resolve_path
from charrnn.distributed import SINGLE_PROCESS, Communicator
from charrnn.errors import InputError, ModelFileError, SettingError, format_option
from charrnn.model.model import Model
from charrnn.tasks.base import Batches, Task
from charrnn.tasks.options import reads_rows
from charrnn.training.checkpoint import Origin
from charrnn.training.outputs import Outputs
from charrnn.training.state import Run


class Setup(NamedTuple):
    """The components of a job that is ready for its next step."""

    run: Run
    origin: Origin
    task: Task
    batches: Batches
    outputs: Outputs
    backend: Backend


def read_dataset(
    inputs: Sequence[Source],
    overrides: Overrides,
    outputs: Outputs,
    communicator: Communicator,
    known_labels: Sequence[str] = (),
    infers_layout: bool = True,
) -> Dataset:
    """Check that `outputs` are writable, then load `inputs`.

    Raise InputError unless all ranks have the same text and settings.
    """
    files = TrainingFileConfig.from_overrides(overrides)
    input_config = InputConfig.from_overrides(overrides)
    val = overrides.get("val")
    if [*inputs, val].count(STDIN) > 1:
        raise SettingError("standard input can be read only once")
    if STDIN in [*inputs, val] and communicator.size > 1:
        raise SettingError("standard input reaches only one rank; save the text to a file")
    val_sources = expand_inputs([val] if val else [], input_config, outputs.find_previous_outputs())
    if val and not val_sources:
        raise InputError(f"{format_option('val')} contains no text")
    # Exclude validation files that lie inside a training directory.
    excluded_paths = outputs.find_previous_outputs() | {
        resolve_path(source) for source in val_sources if isinstance(source, str)
    }
    sources = expand_inputs(inputs, input_config, excluded_paths)
    all_sources: list[Any] = [*sources, *val_sources]
    if files.init_from and not files.resume:
        all_sources.append(files.init_from)
    communicator.broadcast(
        lambda: outputs.check_writable(all_sources, files.force, bool(files.resume))
    )
    dataset = _load_sources(sources, val_sources, overrides, known_labels, infers_layout)

    settings = [
        section.from_overrides(overrides)
        for section in (TaskConfig, TextFormat, TrainingConfig, DurationConfig)
    ]
    root_inputs, *other_inputs = communicator.all_gather((dataset.corpus.digest, settings))
    for rank, rank_inputs in enumerate(other_inputs, 1):
        if rank_inputs != root_inputs:
            difference = (
                "read different text"
                if rank_inputs[0] != root_inputs[0]
                else "have different settings"
            )
            raise InputError(f"ranks 0 and {rank} {difference}; all ranks must match")
    return dataset


def _load_sources(
    sources: Sequence[Source],
    val_sources: Sequence[Source],
    overrides: Overrides,
    known_labels: Sequence[str],
    infers_layout: bool,
) -> Dataset:
    """Load plain text or table rows. `known_labels` and `infers_layout` apply to rows."""
    input_config = InputConfig.from_overrides(overrides)
    training_config = TrainingConfig.from_overrides(overrides)
    if not reads_rows(overrides):
        text_format = TextFormat.from_overrides(overrides)
        return load_dataset(sources, val_sources, text_format, input_config, training_config)
    from charrnn.data.examples import load_examples

    return load_examples(
        sources,
        val_sources,
        TaskConfig.from_overrides(overrides),
        ColumnConfig.from_overrides(overrides),
        input_config,
        training_config,
        known_labels,
        bool(overrides.get("resume")),
        infers_layout,
        bool(overrides.get("keep_unique_labels")),
    )


def create_batches(
    run: Run, task: Task, device: str, communicator: Communicator = SINGLE_PROCESS
) -> Batches:
    """Return this rank's rows of the run's batches."""
    batch_size = run.metadata.training_config.batch_size
    if batch_size < communicator.size:
        logging.getLogger(__name__).warning(
            f"{format_option('batch_size', batch_size)} leaves "
            f"some of the {communicator.size} ranks idle"
        )
    return task.build_batches(
        run.metadata, run.get_base_model(), communicator.get_shard(batch_size), device
    )


def reject_overrides(overrides: Overrides, stored: Section, owner: str) -> None:
    """Raise SettingError if `overrides` changes a value in `stored`, the section of `owner`."""
    for name, value in stored.to_dict().items():
        if overrides.get(name, value) != value:
            stored_text = "none set" if value in (None, ()) else repr(value)
            raise SettingError(
                f"{format_option(name, overrides[name])} conflicts with {owner}, "
                f"which has {stored_text}"
            )


def get_persistent_path(source: Source | InMemory) -> str:
    """Return a path that reopens `source`, or "-" for a pipe or a text in memory."""
    if not isinstance(source, str):
        return STDIN
    is_persistent = source != STDIN and (is_regular_file(source) or os.path.isdir(source))
    return os.path.abspath(source) if is_persistent else STDIN


def read_run_id(model_path: Path) -> str | None:
    """Return the run id in `model_path`: None if there is no file, "" if it is not a model."""
    if not model_path.exists():
        return None
    try:
        return Model.load(model_path).metadata.run_id
    except ModelFileError:
        return ""
