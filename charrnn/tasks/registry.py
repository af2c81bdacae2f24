"""The table of tasks. To add one, write a module that defines `SPEC` and list it here.

This is the only module of `tasks/` that lower levels may import. It imports a task by name, on
first use, so they reach that task's `TaskSpec` without depending on its code.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from charrnn.errors import SettingError, format_option

if TYPE_CHECKING:
    from charrnn.tasks.spec import TaskSpec

DEFAULT_TASK = "generate"
SPEC_MODULES = {
    "generate": "charrnn.tasks.generate.spec",
    "classify": "charrnn.tasks.classify.spec",
    "regress": "charrnn.tasks.regress.spec",
    "tag": "charrnn.tasks.tag.spec",
    "translate": "charrnn.tasks.translate.spec",
}


def get_spec(task_name: str) -> TaskSpec:
    """Return the spec of `task_name`. Raise a SettingError if it is not registered."""
    if task_name not in SPEC_MODULES:
        raise SettingError(
            f"{format_option('task')} must be one of {', '.join(SPEC_MODULES)}, "
            f"not {task_name!r:.60}"
        )
    return importlib.import_module(SPEC_MODULES[task_name]).SPEC


def find_tasks(predicate: Callable[[TaskSpec], bool]) -> list[str]:
    """Return the names of the tasks whose spec satisfies `predicate`."""
    return [task_name for task_name in SPEC_MODULES if predicate(get_spec(task_name))]


def require_task(task_name: str, predicate: Callable[[TaskSpec], bool], option: str) -> None:
    """Raise a SettingError about the formatted `option` unless the task satisfies `predicate`."""
    if not predicate(get_spec(task_name)):
        first_name, *other_names = find_tasks(predicate)
        alternatives = " or ".join([format_option("task", first_name), *other_names])
        raise SettingError(f"{option} needs {alternatives}")
