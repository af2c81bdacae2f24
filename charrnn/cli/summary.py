"""The plan that `train` prints before the first step, and the summary after the last."""

import math

import numpy as np

from charrnn.cli import console
from charrnn.config.schema import TrainingConfig
from charrnn.data.dataset import Dataset
from charrnn.data.examples import MIN_VALIDATION_ROWS
from charrnn.data.sources import get_source_name
from charrnn.errors import format_flag
from charrnn.model.model import Model
from charrnn.tasks.generate.diagnostics import compare_losses
from charrnn.training import diagnostics, scheduling
from charrnn.training.job import Job
from charrnn.training.state import TrainerState

LISTED_FILE_COUNT = 3
MAX_CELL_CHARACTERS = 60
SUGGESTED_TIME_FACTOR = 5  # the suggested --time, as a multiple of this run's


def format_plan(job: Job) -> str:
    """Describe `job`'s dataset, model size, length and hyperparameters."""
    dataset = job.dataset
    metadata = job.run.metadata
    trainer_state = job.run.trainer_state
    epochs = (
        trainer_state.total_steps * metadata.training_config.seq_length / job.batches.epoch_length
    )
    records_note = f" in {dataset.record_count:,} records" if dataset.record_count else ""
    estimate_note = "about " if _is_time_limited(trainer_state) else ""
    resume_note = f", resuming from step {trainer_state.step:,}" if trainer_state.step else ""
    return (
        f"Text: {len(dataset.corpus):,} characters{records_note}, "
        f"{dataset.validation_spans.total_length:,} held out as the validation set, "
        f"{len(metadata.vocabulary):,} symbols\n"
        f"{_format_largest_files(dataset)}{_format_first_row(job)}"
        f"Plan: {len(job.run.weights.flat):,} parameters, {estimate_note}"
        f"{epochs:.3g} epochs{resume_note}\n  {_format_hyperparameter_flags(job)}"
    )


def format_summary(job: Job) -> str:
    """Describe the finished `job`: saved weights, loss trend, memorization and the next command."""
    trainer_state = job.run.trainer_state
    model: Model = job.run.get_best_model()
    base_model = job.run.get_base_model()
    metadata = model.metadata
    lines = [_format_saved_weights(model, trainer_state)]
    if _is_time_limited(trainer_state):
        lines.append(f"The same run without a time limit:\n  {_format_hyperparameter_flags(job)}")
    if trainer_state.early_stop_step is not None:
        lines.append(
            "Early stopping shortened the run, because the model had begun to overfit "
            "(to memorize the training text)."
        )
    if not trainer_state.cross_validation:
        lines.append(format_advice(trainer_state))
    if base_model and metadata.labels.names:
        label_count = len(metadata.labels.names)
        label_note = "" if metadata.spec.has_numeric_targets else f" Labels now: {label_count:,}."
        lines.append(f"Symbols gained: {trainer_state.added_symbol_count:,}.{label_note}")
        if metadata.spec.is_supervised and not metadata.training_config.rehearsal:
            lines.append("Rehearsal was off, so the new rows' conventions replace the old ones.")
    elif base_model:
        lines.append(_format_fine_tuning_losses(job, base_model))
    max_characters = scheduling.get_memorization_check_size(trainer_state) // job.communicator.size
    memorization_lines = job.task.describe_memorization(
        model, max_characters, job.origin.input_config, job.backend
    )
    lines += map(console.escape_to_single_line, memorization_lines)
    command_name = "predict" if metadata.spec.is_supervised else "sample"
    next_command = console.format_shell_command(
        ["charrnn", command_name, str(job.outputs.model_path)]
    )
    return "\n".join([*lines, f"Next:\n  {next_command}"])


def format_advice(trainer_state: TrainerState) -> str:
    """Return a sentence on whether a longer run would help, from `trainer_state`'s loss curves."""
    trend = diagnostics.compute_trend(trainer_state)
    if trend is None:
        if trainer_state.validation_size:
            reason = "The validation loss was measured only once"
        else:
            reason = "There is no validation set"
        return f"{reason}, so this run cannot show whether a longer one would do better."
    # A length is in epochs for cross-validation, and in steps otherwise.
    earlier_length, earlier_loss = trend.first_point
    later_length, later_loss = trend.second_point
    if trend.is_from_trials:
        evidence = (
            f"Cross-validation gave a loss of {earlier_loss:.3f} for {earlier_length:.3g} epochs "
            f"and {later_loss:.3f} for {later_length:.3g}"
        )
    else:
        evidence = (
            f"The validation loss went from {earlier_loss:.3f} at step {earlier_length:,} "
            f"to {later_loss:.3f} at step {later_length:,}"
        )
    if trend.direction == "rising":
        return f"{evidence}, so this model overfits: it needs more text, not more epochs."
    if trend.direction == "level":
        return f"{evidence}, which shows no gain from training longer."
    if trainer_state.budget_seconds and not _is_time_limited(
        trainer_state
    ):  # it hit the epoch limit first
        return f"{evidence}, so more --epochs may do better."
    run_seconds = max(trainer_state.elapsed_seconds, trainer_state.budget_seconds or 0)
    minutes = math.ceil(SUGGESTED_TIME_FACTOR * run_seconds / 60) or 1
    return f"{evidence}, so a longer run may do better, such as --time {minutes}m."


def _is_time_limited(trainer_state: TrainerState) -> bool:
    """Return whether the time budget, rather than the step limit, determines the step count."""
    return (
        trainer_state.budget_seconds is not None
        and trainer_state.total_steps != trainer_state.max_steps
    )


def _format_saved_weights(model: Model, trainer_state: TrainerState) -> str:
    """Return a sentence with the training time, the saved step and `model`'s validation loss."""
    prefix = f"Trained for {trainer_state.training_seconds:.1f} s and saved"
    metadata = model.metadata
    loss = metadata.val_loss
    if loss is None:
        return f"{prefix} the last weights."
    loss_text = f"a validation loss of {metadata.spec.format_loss(loss, metadata)}"
    if trainer_state.cross_validation:
        return (
            f"{prefix} the last weights. Cross-validation on "
            f"{trainer_state.cross_validation.row_count:,} rows gave {loss_text}."
        )
    return f"{prefix} the weights of step {trainer_state.best_step:,}, with {loss_text}."


def _format_largest_files(dataset: Dataset) -> str:
    """Return a line with the largest files' percentages of `dataset`, or "" for a single file."""
    sizes = np.diff([file.stop for file in dataset.corpus.files], prepend=0)
    if len(sizes) < 2:
        return ""
    entries = []
    for index in np.argsort(-sizes, kind="stable")[:LISTED_FILE_COUNT]:
        name = console.escape_to_single_line(get_source_name(dataset.sources[index]))
        entries.append(f"{name} ({sizes[index] / sizes.sum():.0%})")
    return f"  in {len(sizes):,} files, the largest {', '.join(entries)}\n"


def _format_first_row(job: Job) -> str:
    """Return a line that shows how the first row was parsed, or "" if there are no targets."""
    table = job.dataset.table
    if not table.targets:
        return ""
    metadata = job.run.metadata
    cells = filter(None, (job.dataset.get_row_text(0), table.targets[0]))
    parts = [" → ".join(repr(cell[:MAX_CELL_CHARACTERS]) for cell in cells)]
    if metadata.labels.names:
        parts.append(f"{len(metadata.labels.names):,} {metadata.spec.label_noun}")
    if metadata.normalization.folds_case:
        parts.append("letter case is ignored")
    return f"  the first read as {'; '.join(parts)}\n"


def _format_hyperparameter_flags(job: Job) -> str:
    """Return the flags that reproduce `job`'s hyperparameters and step count."""
    metadata = job.run.metadata
    trainer_state = job.run.trainer_state
    values = {**metadata.architecture.to_dict(), **metadata.training_config.to_dict()}
    del values["val_frac"], values["val_from"], values["min_count"]
    for name in ("precision", "rehearsal", "label_smoothing", "gradient", "scheduled_sampling"):
        if values[name] == getattr(TrainingConfig, name):  # the default
            del values[name]
    if not values["ngram_order"]:
        del values["ngram_order"], values["ngram_dropout"]
    if trainer_state.cross_validation and job.dataset.record_count >= 10 * MIN_VALIDATION_ROWS:
        values["val_frac"] = 0  # --steps alone would hold out a validation set
    values["steps"] = trainer_state.total_steps
    return " ".join(f"{format_flag(name)} {value}" for name, value in values.items())


def _format_fine_tuning_losses(job: Job, base_model: Model) -> str:
    """Return a line that compares the losses of `base_model` and `job`'s fine-tuned model."""
    trainer_state = job.run.trainer_state
    text_losses, sample_losses = compare_losses(
        base_model,
        job.run.get_best_model(),
        job.dataset,
        job.backend,
        trainer_state.keeps_record_type,
    )
    text_name = "validation set" if job.dataset.validation_spans.total_length else "new text"
    sentence = (
        f"Fine-tuning changed the loss from {text_losses[0]:.3f} to {text_losses[1]:.3f} "
        f"on the {text_name}"
    )
    if sample_losses:
        sentence += (
            f", and from {sample_losses[0]:.3f} to {sample_losses[1]:.3f} "
            "on the base model's samples"
        )
    return f"{sentence}. Symbols gained: {trainer_state.added_symbol_count:,}."
