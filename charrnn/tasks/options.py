"""Selects a run's task, and validates the options that depend on it."""

from collections.abc import Sequence

from charrnn.config.options import Overrides
from charrnn.config.schema import Architecture, ColumnConfig, TaskConfig, TrainingConfig
from charrnn.data.sources import InMemoryText, Source
from charrnn.data.tables.base import PAIRS_FORMAT
from charrnn.errors import SettingError, format_option
from charrnn.lessons.options import resolve_lesson_options
from charrnn.tasks.registry import DEFAULT_TASK, find_tasks, get_spec, require_task


def resolve_task_options(overrides: Overrides, sources: Sequence[Source]) -> Overrides:
    """Return `overrides` with the task and the options that it or `sources` imply.

    Raise a SettingError for an option that the task does not accept.
    """
    enabled_options = {name for name, value in overrides.items() if value}
    implied_tasks = find_tasks(lambda spec: not spec.implying_options.isdisjoint(enabled_options))
    overrides = {"task": next(iter(implied_tasks), DEFAULT_TASK), **overrides}
    if not get_spec(overrides["task"]).is_supervised:
        overrides = _infer_label_column(overrides, sources)
    sections = TaskConfig(), ColumnConfig(), Architecture(), TrainingConfig()
    defaults = {name: value for section in sections for name, value in section.to_dict().items()}
    for name, default in defaults.items():
        if overrides.get(name, default) != default:
            _validate_option(name, overrides["task"])
    has_labels = get_spec(overrides["task"]).has_label_targets or overrides.get("label_column")
    if overrides.get("keep_unique_labels") and not has_labels:
        raise SettingError(
            f"{format_option('keep_unique_labels')} needs labels: a classifier's, "
            f"or a language model's {format_option('label_column')}"
        )
    overrides = resolve_lesson_options(overrides)
    if reads_rows(overrides) and (
        overrides.get("bytes")
        or overrides.get("separator")
        or overrides.get("records") == "paragraph"
    ):
        raise SettingError(
            "the rows of a table are always text records; omit "
            f"{format_option('bytes')}, {format_option('records')} and {format_option('separator')}"
        )
    return overrides


def reads_rows(overrides: Overrides) -> bool:
    """Return whether the run reads its input as table rows rather than as plain text."""
    return (
        TaskConfig.from_overrides(overrides).spec.is_supervised
        or ColumnConfig.from_overrides(overrides) != ColumnConfig()
    )


def _validate_option(name: str, task_name: str) -> None:
    """Raise a SettingError if some task lists the option `name` and `task_name` does not."""
    if find_tasks(lambda spec: name in spec.options):
        require_task(task_name, lambda spec: name in spec.options, format_option(name))


def _infer_label_column(overrides: Overrides, sources: Sequence[Source]) -> Overrides:
    """Default `label_column` to an in-memory table's second column, unless only `column` is set."""
    table_formats = {source.table_format for source in sources if isinstance(source, InMemoryText)}
    if not any(table_formats):
        return overrides
    is_unlabelled = overrides.get("column") and PAIRS_FORMAT not in table_formats
    default_column = None if is_unlabelled else "2"
    return {**overrides, "label_column": overrides.get("label_column") or default_column}
