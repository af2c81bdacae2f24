"""Builds click options from the declared settings, and validates the values that users pass."""

import glob
import os
import sys
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from charrnn.config.keywords import Sections, index_settings, resolve_overrides
from charrnn.config.options import Overrides, Setting
from charrnn.errors import SettingError, format_flag

_CONFIG_HELP = "Read options from a YAML file, or a preset of that name. Flags take precedence."


class PathType(click.ParamType):  # type: ignore[type-arg]
    """A path. Converts an argument, which `main` decoded as UTF-8, to the file system encoding."""

    name = "path"

    def convert(self, value: Any, param: Any, ctx: Any) -> str:
        return os.fsdecode(value.encode("utf-8", "surrogateescape"))

    def shell_complete(self, ctx: Any, param: Any, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


class _SettingType(PathType):
    """Parses and completes the value of `setting`, which may be a path."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if self.setting.is_path:
            return super().convert(value, param, ctx)
        return self.setting.parse(value)

    def shell_complete(self, ctx: Any, param: Any, incomplete: str) -> list[CompletionItem]:
        if self.setting.is_path:
            return super().shell_complete(ctx, param, incomplete)
        return [
            CompletionItem(choice)
            for choice in self.setting.choices
            if choice.startswith(incomplete)
        ]


class SettingsCommand(click.Command):
    """A command with one option for each setting of `sections`.

    Its callback receives the positional arguments and `overrides`: the validated values that the
    user set with flags or with `--config`.
    """

    def __init__(self, *arguments: Any, sections: Sections, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.sections = sections
        self.settings = index_settings(sections)
        self.params += map(_build_option, self.settings.values())
        if len(sections) > 1:
            self.params.append(
                click.Option(
                    ["--config"], type=PathType(), metavar="FILE|PRESET", help=_CONFIG_HELP
                )
            )

    def invoke(self, ctx: click.Context) -> Any:
        values = {name: ctx.params.pop(name) for name in self.settings}
        explicit_values = {
            name: value
            for name, value in values.items()
            if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
        }
        if sys.platform == "win32" and "inputs" in ctx.params:
            ctx.params["inputs"] = expand_wildcards(ctx.params["inputs"])
        config_name = ctx.params.pop("config", None)
        ctx.params["overrides"] = resolve_overrides(explicit_values, config_name, self.sections)
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the options' help, grouped under their sections' headings."""
        headings_by_name = {
            setting.name: setting.heading or section.title
            for section in self.sections
            for setting in section.get_settings()
        }
        records_by_heading: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                heading = headings_by_name.get(option.name or "", "General")
                records_by_heading.setdefault(heading, []).append(record)
        for heading, records in records_by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def expand_wildcards(patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Expand * and ? in `patterns`, which Windows' shells do not. Keep a pattern with no match.

    Click's own expansion would also apply to text options such as --prime.
    """
    paths: list[str] = []
    for pattern in patterns:
        matches = []
        if "*" in pattern or "?" in pattern:
            matches = sorted(glob.glob(pattern.replace("[", "[[]"), recursive=True))
        paths += matches or [pattern]
    return tuple(paths)


def define_command(name: str, sections: Sections) -> Callable[[Callable[..., Any]], click.Command]:
    """Return a decorator that makes a function the `SettingsCommand` called `name`."""
    return click.command(name, cls=SettingsCommand, sections=sections)


def reject_language_options(overrides: Overrides, *names: str) -> None:
    """Raise a SettingError if `overrides` has any of `names`, which only language models accept."""
    for name in names:
        if name in overrides:
            hint = "; use predict for this model's output on each row" if name == "per" else ""
            raise SettingError(f"{format_flag(name)} is for language models{hint}")


def _build_option(setting: Setting) -> click.Option:
    declarations = [*filter(None, [setting.short]), setting.flag, setting.name]
    if setting.value_type is bool:
        return click.Option(declarations, is_flag=True, help=setting.help)
    default = "automatic" if setting.is_planned else setting.default
    notes = [f"default: {default}"] if default not in (None, "", ()) else []
    if setting.is_repeatable:
        notes.append("repeatable")
    metavar = (
        setting.metavar or "|".join(setting.choices) or ("N" if setting.value_type is int else "X")
    )
    help_text = f"{setting.help}  [{'; '.join(notes)}]" if notes else setting.help
    return click.Option(
        declarations,
        type=_SettingType(setting),
        multiple=setting.is_repeatable,
        metavar=metavar,
        help=help_text,
    )
