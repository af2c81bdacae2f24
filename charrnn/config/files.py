"""Reads settings from YAML config files and presets."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from charrnn.config.options import Setting, find_setting
from charrnn.errors import SettingError, format_option

MAX_CONFIG_BYTES = 64 * 1024
_PACKAGE_DIRECTORY = Path(__file__).parent.parent


def read_config(path: str, settings: Iterable[Setting]) -> dict[str, Any]:
    """Return the values in the YAML file at `path`, each parsed and validated by its setting.

    Only the node tree is built, so no tag runs code, no alias expands, and YAML's implicit typing
    (`1e-3` as a string, `no` as a boolean) never applies.
    """
    settings_by_name = {setting.name: setting for setting in settings}
    root = _read_node_tree(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise SettingError(f"{path} must be a mapping, with lines of the form 'key: value'")
    values: dict[str, Any] = {}
    for key_node, value_node in root.value:
        try:
            if not isinstance(key_node, yaml.ScalarNode):
                raise SettingError("a key must be an option's name")
            setting = find_setting(key_node.value, settings_by_name)
            if setting.name in values:
                raise SettingError(f"{format_option(setting.name)} is set twice")
            values[setting.name] = _convert_node(value_node, setting)
        except SettingError as error:
            raise SettingError(f"{path}, line {key_node.start_mark.line + 1}: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def _read_node_tree(path: str) -> yaml.Node | None:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise SettingError(f"{path} is over {MAX_CONFIG_BYTES // 1024} KiB, the limit for a config")
    try:
        return yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        reason = error.problem
        raise SettingError(f"{path}, line {line_number}: not valid YAML: {reason}") from None
    except yaml.YAMLError:
        raise SettingError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise SettingError(f"{path} is nested too deeply to be a config") from None


def _convert_node(node: yaml.Node, setting: Setting) -> Any:
    if node.tag == "tag:yaml.org,2002:null":
        return None
    items = node.value if setting.is_repeatable and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        expected = "a scalar or a list of scalars" if setting.is_repeatable else "a scalar"
        raise SettingError(f"{format_option(setting.name)} must be {expected}")
    parsed_items = tuple(setting.parse(item.value) for item in items)
    value = parsed_items if setting.is_repeatable else parsed_items[0]
    setting.validate_value(value)
    return value


def list_presets() -> dict[str, Path]:
    """Return each preset's path by name. A wheel holds the checkout's `configs/` as `presets/`."""
    directory = _PACKAGE_DIRECTORY / "presets"
    if not directory.is_dir():
        directory = _PACKAGE_DIRECTORY.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def resolve_config_path(name: str) -> str:
    """Return the path of the file or preset `name`.

    A file takes precedence over a preset. A directory, such as one named `logs`, does not.
    """
    if os.path.exists(name) and not os.path.isdir(name):
        return name
    presets = list_presets()
    if name not in presets:
        raise SettingError(
            f"{format_option('config', name)} is neither a file nor a preset: {', '.join(presets)}"
        )
    return str(presets[name])
