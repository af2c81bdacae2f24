"""The resume file. It holds a whole run, so it does not depend on the model file."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from charrnn.arrays import to_host
from charrnn.config.schema import InputConfig
from charrnn.data.dataset import Dataset
from charrnn.data.sources import STDIN, get_source_name
from charrnn.errors import ModelFileError, format_option
from charrnn.io import serialization
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.parameters import FlatParameters, count_parameters
from charrnn.optim.optimizer import RULES
from charrnn.tasks.base import build_training_network
from charrnn.training.state import MAX_ROLLBACKS, Run, TrainerState

MAX_RECORDED_FILES = 10_000  # storing more names would slow every save
MAX_PLAUSIBLE_SECONDS = 1e10


@dataclass(frozen=True)
class InputFile:
    """An input file's name and the checksum of its text."""

    name: str
    checksum: int


def list_input_files(dataset: Dataset) -> tuple[InputFile, ...]:
    """Return the input files of `dataset`, or none if there are over `MAX_RECORDED_FILES`."""
    pairs = zip(dataset.sources, dataset.corpus.files, strict=True)
    files = tuple(InputFile(get_source_name(source), file.checksum) for source, file in pairs)
    return files if len(files) <= MAX_RECORDED_FILES else ()


@dataclass(frozen=True)
class Origin:
    """A run's inputs and start-up options. Paths are absolute."""

    model_directory: str  # when the run was last started or resumed
    inputs: tuple[str, ...]  # "-" for any pipe
    val: str | None
    log: str | None
    init_from: str | None
    input_config: InputConfig
    threads: int | None
    digest: str  # of the corpus
    files: tuple[InputFile, ...]  # only so that an error can name a changed file
    replaced_run_id: str | None  # of the model that the `force` option overwrites
    infers_layout: bool = True  # a table's header and TSV quoting; False in format version 2

    def __post_init__(self) -> None:
        for path in (self.model_directory, *self.inputs, self.val, self.log, self.init_from):
            if path is not None and (not path or b"\0" in os.fsencode(path)):
                raise ValueError(f"origin has a path that is empty or contains NUL: {path!r}")

    def resolve_moved_path(self, path: str, model_path: Path) -> str:
        """Return the current location of `path`, which may have moved with `model_path`."""
        if path == STDIN:
            return path
        try:
            moved_path = os.path.normpath(
                model_path.absolute().parent / os.path.relpath(path, self.model_directory)
            )
        except ValueError:  # on another Windows drive
            return path
        return moved_path if os.path.exists(moved_path) else path


@dataclass(frozen=True)
class _Header:
    metadata: ModelMetadata
    trainer_state: TrainerState
    origin: Origin


def get_resume_path(model_path: Path) -> Path:
    return model_path.with_name(model_path.name + ".resume")


def save_checkpoint(
    model_path: Path, run: Run, origin: Origin, final_model: Model | None = None
) -> None:
    """Write the resume file, then `final_model` or the run's best model to `model_path`.

    In this order, a kill between the two writes leaves an older but complete model file.
    """
    arrays = {
        "weights": run.weights.flat,
        "optimizer_state": run.optimizer_state,
        "state": run.recurrent_state,
        "best": run.best_weights,
        "rollback": run.rollback_weights,
    }
    if run.base_weights is not None:
        arrays["base"] = run.base_weights
    serialization.save_file(
        get_resume_path(model_path),
        "resume",
        _Header(run.metadata, run.trainer_state, origin),
        {name: to_host(array) for name, array in arrays.items()} | run.statistics,
    )
    (final_model or run.get_best_model()).save(model_path)


def load_checkpoint(model_path: Path) -> tuple[Run, Origin]:
    """Load and validate the resume file that belongs to `model_path`."""
    path = get_resume_path(model_path)
    if not path.exists():
        hint = f"; {format_option('init_from')} starts a new run from the model"
        raise ModelFileError(
            f"cannot resume: {path} is missing{hint if model_path.exists() else ''}"
        )
    with serialization.open_file(path, "resume", _Header) as (header, tensors):
        metadata = header.metadata
        network = build_training_network(metadata)
        statistics = metadata.spec.extract_statistics(metadata, tensors)
        size = count_parameters(network.build_layout())
        weight_names = ["weights", "best", "rollback"]
        if "base" in tensors or metadata.training_config.rehearsal > 0:
            weight_names.append("base")
        expected_shapes = {
            **dict.fromkeys(weight_names, (size,)),
            "optimizer_state": (RULES[metadata.training_config.optimizer].state_size, size),
            "state": (metadata.training_config.batch_size, *network.state_shape),
        }
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if shapes != expected_shapes:
            raise ValueError(f"expected the tensor shapes {expected_shapes}, got {shapes}")
        arrays = {name: tensor.copy() for name, tensor in tensors.items()}
        weights = FlatParameters(network.build_layout(), arrays["weights"])
        for name in weight_names:
            if not weights.with_buffer(tensors[name]).is_within_bounds():
                raise ValueError(f"the tensor {name!r} has a value that is too large or not finite")
        _validate_trainer_state(header.trainer_state)
        run = Run(
            metadata,
            header.trainer_state,
            weights,
            optimizer_state=arrays["optimizer_state"],
            recurrent_state=arrays["state"],
            best_weights=arrays["best"],
            rollback_weights=arrays["rollback"],
            base_weights=arrays.get("base"),
            statistics=statistics,
        )
        return run, header.origin


def _validate_trainer_state(trainer_state: TrainerState) -> None:
    """Raise a ValueError that names the first field whose value is out of range."""
    step = trainer_state.step
    total_steps = trainer_state.total_steps
    max_steps = trainer_state.max_steps
    for name, value, minimum, maximum in (
        ("warmup_start_step", trainer_state.warmup_start_step, -math.inf, step),
        ("optimizer_reset_step", trainer_state.optimizer_reset_step, -math.inf, step),
        ("last_log_step", trainer_state.last_log_step, -math.inf, step),
        ("rollback_step", trainer_state.rollback_step, -math.inf, step),
        ("total_steps", total_steps, step, math.inf if max_steps is None else max_steps),
        ("rollback_count", trainer_state.rollback_count, -math.inf, MAX_ROLLBACKS + 1),
        ("early_stop_step", trainer_state.early_stop_step, -math.inf, min(total_steps - 1, step)),
        ("log_interval", trainer_state.log_interval, 1, math.inf),
        ("validation_interval", trainer_state.validation_interval, 1, math.inf),
        ("validation_stride", trainer_state.validation_stride, 1, math.inf),
        ("training_seconds", trainer_state.training_seconds, 0, MAX_PLAUSIBLE_SECONDS),
        ("elapsed_seconds", trainer_state.elapsed_seconds, 0, MAX_PLAUSIBLE_SECONDS),
        ("budget_seconds", trainer_state.budget_seconds, 0, MAX_PLAUSIBLE_SECONDS),
    ):
        if value is not None and not minimum <= value <= maximum:
            bound = f"at most {maximum}" if value > maximum else f"at least {minimum}"
            raise ValueError(f"trainer_state.{name} must be {bound}, got {value}")
