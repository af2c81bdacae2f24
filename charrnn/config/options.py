"""Declaration, parsing and validation of settings."""

import dataclasses
import difflib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, Self, get_args, get_origin

from charrnn.errors import SettingError, format_flag, format_option

Overrides = Mapping[str, Any]  # the explicitly set options, by name

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECONDS_PER_UNIT = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
_SYNTAX_DESCRIPTIONS = {
    "DURATION": "a duration such as 90s, 20m or 2h",
    "FRACTION": "a fraction such as 0.001 or 0.1%",
}
_IN_MEMORY_SETTINGS = ("val", "exclude", "init_from")
# Other libraries' names for each option. They are suggested in errors, and never accepted.
_SYNONYMS = {
    "prime": ("prompt", "prefix", "context", "start"),
    "context": ("prime", "prompt", "prefix"),
    "length": ("max_length", "max_new_tokens", "max_tokens"),
    "count": ("n", "num_samples"),
    "match": ("regex", "pattern"),
    "learning_rate": ("lr",),
    "hidden": ("rnn_size", "units"),
    "progress": ("callback", "callbacks"),
    "val": ("validation", "validation_data"),
}


@dataclass(frozen=True)
class InMemory:
    """A substitute for a path. `content` is a text, or several that each count as a file."""

    content: Any


@dataclass(frozen=True)
class Setting:
    """One option's name, type, default, help text and constraints."""

    name: str
    value_type: type
    is_repeatable: bool  # the value is a tuple of `value_type`
    default: Any
    help: str
    is_planned: bool = False  # the planner selects the value, starting from `default`
    choices: Collection[str] = ()
    minimum: float | None = None
    above: float | None = None  # an exclusive lower bound
    maximum: float | None = None
    below: float | None = None  # an exclusive upper bound
    excludes: tuple[str, ...] = ()  # mutually exclusive settings; it overrides them in a config
    short: str = ""  # the one-letter flag
    metavar: str = ""
    heading: str = ""  # its group in the help text, if not its section's title

    @property
    def flag(self) -> str:
        return format_flag(self.name)

    @property
    def is_path(self) -> bool:
        return self.metavar in ("FILE", "MODEL", "INPUT")

    def parse(self, text: str) -> Any:
        """Convert `text`, a flag's argument or a YAML scalar, to one value."""
        try:
            if self.metavar == "DURATION":
                return _parse_duration(text)
            if self.metavar == "FRACTION" and text.endswith("%"):
                return float(text[:-1]) / 100
            if self.value_type is bool:
                return _BOOLEANS[text.lower()]
            if self.value_type is int and "e" in text.lower() and float(text).is_integer():
                return int(float(text))
            return text.lower() if self.choices else self.value_type(text)
        except (KeyError, ValueError):
            expected = _SYNTAX_DESCRIPTIONS.get(self.metavar, _TYPE_DESCRIPTIONS[self.value_type])
            raise self._make_error(expected, text) from None

    def validate_value(self, value: Any) -> None:
        """Raise a SettingError if `value` has the wrong type or violates a constraint."""
        if value is None and self.default is None:
            return
        for item in value if self.is_repeatable else [value]:
            if isinstance(item, InMemory) and self.name in _IN_MEMORY_SETTINGS:
                continue
            if type(item) is not self.value_type and (type(item), self.value_type) != (int, float):
                raise self._make_error(_TYPE_DESCRIPTIONS[self.value_type], item)
            if self.choices and item not in self.choices:
                raise self._make_error(f"one of {', '.join(self.choices)}", item)
            if self.value_type is str and not item and self.name != "prime":
                raise SettingError(f"{format_option(self.name)} must not be empty")
            if self.value_type in (int, float):
                self._validate_number(item)
            if self.metavar == "REGEX":
                compile_regex(item, format_option(self.name))

    def _validate_number(self, number: float) -> None:
        if not abs(number) < (2**64 if self.value_type is int else math.inf):  # rejects NaN too
            raise self._make_error(
                "a 64-bit integer" if self.value_type is int else "finite", number
            )
        if (
            (self.minimum is not None and number < self.minimum)
            or (self.above is not None and number <= self.above)
            or (self.maximum is not None and number > self.maximum)
            or (self.below is not None and number >= self.below)
        ):
            raise self._make_error(self._format_bounds(), number)

    def _format_bounds(self) -> str:
        bounds = {
            "at least": self.minimum,
            "above": self.above,
            "at most": self.maximum,
            "below": self.below,
        }
        return " and ".join(
            f"{relation} {bound:,}" for relation, bound in bounds.items() if bound is not None
        )

    def _make_error(self, expected: str, value: Any) -> SettingError:
        return SettingError(f"{format_option(self.name)} must be {expected}, not {value!r:.60}")


def _parse_duration(text: str) -> float:
    """Return the seconds in `text`, such as "1h30m". A number without a unit is a ValueError."""
    *parts, remainder = re.split(r"([a-z]+)", text.lower())
    if remainder.strip() or not parts:
        raise ValueError(text)
    return sum(
        float(amount) * _SECONDS_PER_UNIT[unit]
        for amount, unit in zip(parts[::2], parts[1::2], strict=True)
    )


def compile_regex(pattern: str, option: str, is_bytes: bool = False) -> re.Pattern[str]:
    """Compile `pattern`, or raise a SettingError that names the formatted `option`.

    If `is_bytes`, each character of `pattern` represents one byte.
    """
    try:
        return re.compile(pattern, re.ASCII if is_bytes else re.NOFLAG)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise SettingError(f"{option} is not a regular expression: {error}") from None


def define_setting(default: Any, help: str, is_planned: bool = False, **attributes: Any) -> Any:
    """Return a field of a `Section`. `attributes` are further fields of `Setting`."""
    make_setting = partial(Setting, default=default, help=help, is_planned=is_planned, **attributes)
    return dataclasses.field(default=default, metadata={"make_setting": make_setting})


def find_setting(
    name: str, settings: Mapping[str, Setting], extra_names: Collection[str] = ()
) -> Setting:
    """Return the setting `name`, in flag or keyword spelling, or raise a SettingError.

    The error suggests a similar name from `settings` or `extra_names`, the caller's own parameters.
    """
    key = name.lower().lstrip("-").replace("-", "_")
    if key in settings:
        return settings[key]
    valid_names = [*extra_names, *settings]
    suggestions = (
        [candidate for candidate in valid_names if key in _SYNONYMS.get(candidate, ())]
        or difflib.get_close_matches(key, valid_names, n=1, cutoff=0.75)
        or [
            candidate
            for candidate in valid_names
            if len(key) > 3 and (key in candidate or candidate in key.split("_"))
        ]
    )
    if suggestions:
        hint = f"did you mean {suggestions[0]!r}?"
    else:
        hint = f"valid options are {', '.join(sorted(valid_names))}"
    raise SettingError(f"unknown option {name!r:.60}; {hint}")


def make_conflict_error(name: str, other_name: str) -> SettingError:
    """Return the error for two mutually exclusive options that are both set."""
    return SettingError(f"set {format_option(name)} or {format_option(other_name)}, not both")


@dataclass(frozen=True)
class Section:
    """A group of related settings, validated on construction."""

    title: ClassVar[str]  # its heading in the help text

    def __post_init__(self) -> None:
        for setting in self.get_settings():
            setting.validate_value(getattr(self, setting.name))

    @classmethod
    @cache
    def get_settings(cls) -> tuple[Setting, ...]:
        """Return a `Setting` for each field, in declaration order."""
        settings = []
        for field in dataclasses.fields(cls):
            value_type = (get_args(field.type) or [field.type])[0]
            is_repeatable = get_origin(field.type) is tuple
            settings.append(field.metadata["make_setting"](field.name, value_type, is_repeatable))
        return tuple(settings)

    @classmethod
    def from_overrides(cls, overrides: Overrides) -> Self:
        """Build the section from its entries in `overrides`, with defaults for other fields."""
        settings = cls.get_settings()
        for setting in settings:
            for excluded_name in setting.excludes:
                if overrides.get(setting.name) and overrides.get(excluded_name):
                    raise make_conflict_error(setting.name, excluded_name)
        names = [setting.name for setting in settings if setting.name in overrides]
        return cls(**{name: overrides[name] for name in names})

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
