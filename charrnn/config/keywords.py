"""Converts Python keywords to overrides, and merges overrides with a config file."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from charrnn.config.options import Overrides, Section, Setting, find_setting
from charrnn.errors import SettingError, format_option

Sections = Sequence[type[Section]]


def index_settings(sections: Sections) -> dict[str, Setting]:
    """Return the settings of `sections`, keyed by name."""
    return {setting.name: setting for section in sections for setting in section.get_settings()}


def resolve_overrides(
    overrides: Overrides, config_name: str | None, sections: Sections
) -> Overrides:
    """Merge `overrides` over the file or preset `config_name`, and validate against `sections`."""
    if config_name is not None:
        from charrnn.config.files import read_config, resolve_config_path

        settings = index_settings(sections)
        excluded_names = {excluded for name in overrides for excluded in settings[name].excludes}
        config = read_config(resolve_config_path(config_name), settings.values())
        config = {name: value for name, value in config.items() if name not in excluded_names}
        overrides = {**config, **overrides}
    for section in sections:
        section.from_overrides(overrides)
    return overrides


def parse_keywords(keywords: Mapping[str, Any], sections: Sections, *extra_names: str) -> Overrides:
    """Convert `keywords` to validated overrides of `sections`. A value of None means unset.

    `extra_names` are the caller's own parameters, which an unknown keyword's error may suggest.
    """
    settings = index_settings(sections)
    overrides = {}
    for name, value in keywords.items():
        if value is not None and name != "config":
            setting = find_setting(name, settings, extra_names)
            overrides[setting.name] = convert_keyword(setting, value)
    config = keywords.get("config")
    if not isinstance(config, str | os.PathLike | None):
        raise SettingError(
            f"{format_option('config')} must be a path or a preset's name, not {config!r:.60}"
        )
    return resolve_overrides(overrides, None if config is None else os.fspath(config), sections)


def convert_keyword(setting: Setting, value: Any) -> Any:
    """Convert `value` to the type of `setting` where possible, without validating it."""
    if not setting.is_repeatable:
        return _convert_scalar(setting, value)
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_convert_scalar(setting, item) for item in items)


def _convert_scalar(setting: Setting, value: Any) -> Any:
    """Parse a string or path as a flag's argument, and convert patterns and NumPy scalars."""
    if isinstance(value, str | os.PathLike):
        return setting.parse(os.fspath(value))
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        flags = "".join(letter for letter in "aimsx" if value.flags & getattr(re, letter.upper()))
        return f"(?{flags}){value.pattern}" if flags else value.pattern
    if setting.metavar == "COLUMN":
        return str(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    is_integer = isinstance(value, numbers.Integral) and setting.value_type is not float
    return int(value) if is_integer else float(value)  # type: ignore[call-overload]
