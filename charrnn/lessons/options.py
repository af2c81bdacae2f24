"""The option rules of Jordan's network, real-time recurrent learning and scheduled sampling."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from charrnn.config.options import Overrides
from charrnn.errors import SettingError, format_option
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.registry import require_task


class Lesson(NamedTuple):
    """The option that enables a method, and the method's effect on other options."""

    option_name: str
    option_value: str | None  # None stands for any nonzero value
    required_options: Overrides  # any other value is an error
    default_options: Overrides  # these replace the planner's choices

    def is_enabled(self, options: Mapping[str, Any]) -> bool:
        value = options.get(self.option_name)
        return bool(value) if self.option_value is None else value == self.option_value

    def format_option(self) -> str:
        if self.option_value is None:
            return format_option(self.option_name)
        return format_option(self.option_name, self.option_value)


# A task supports those that its `TaskSpec.lessons` names.
LESSONS = {
    "jordan": Lesson(
        "cell", "jordan", {"layers": 1, "gradient": "bptt", "ngram_order": 0}, {"hidden": 128}
    ),
    "rtrl": Lesson(
        "gradient",
        "rtrl",
        {"dropout": 0.0, "ngram_order": 0},
        {
            "layers": 1,
            "hidden": 16,
            "embedding": 8,
            "weight_drop": 0.0,
            "weight_decay": 0.03,
            "precision": "float32",
        },
    ),
    "scheduled_sampling": Lesson("scheduled_sampling", None, {"ngram_order": 0}, {}),
}


def resolve_lesson_options(overrides: Overrides) -> Overrides:
    """Return `overrides` with the options that its lessons imply. It must name the task.

    Raise a SettingError if a lesson conflicts with the task or with another option.
    """
    for lesson_name, lesson in LESSONS.items():
        if lesson.is_enabled(overrides):
            overrides = _apply_lesson(lesson_name, overrides)
    if overrides.get("label_column") and LESSONS["rtrl"].is_enabled(overrides):
        raise SettingError(f"a model with labels needs {format_option('gradient', 'bptt')}")
    return overrides


def validate_stored_lessons(metadata: ModelMetadata) -> None:
    """Raise a ValueError if `metadata` names a cell or gradient that its task does not support."""
    options = {"cell": metadata.architecture.cell, "gradient": metadata.training_config.gradient}
    for lesson_name, lesson in LESSONS.items():
        if lesson.is_enabled(options) and lesson_name not in metadata.spec.lessons:
            raise ValueError(
                f"{lesson.option_name} {lesson.option_value!r} does not suit "
                f"its task, {metadata.task_config.task!r}"
            )


def _apply_lesson(lesson_name: str, overrides: Overrides) -> Overrides:
    lesson = LESSONS[lesson_name]
    require_task(
        overrides["task"], lambda spec: lesson_name in spec.lessons, lesson.format_option()
    )
    overrides = {**lesson.default_options, **lesson.required_options, **overrides}
    for name, required_value in lesson.required_options.items():
        if overrides[name] != required_value:
            raise SettingError(
                f"{lesson.format_option()} needs {format_option(name, required_value)}"
            )
    return overrides
