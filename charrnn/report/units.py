"""Selects the hidden units that the report shows, and measures gate saturation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats
from charrnn.config.schema import Architecture
from charrnn.errors import SettingError, format_option

MAX_SELECTED_UNITS = 32
MAX_UNITS_PER_FEATURE = 4
MIN_CORRELATION = 0.35
AUTOCORRELATION_LAG = 10  # characters
_OPENING_BRACKETS = "([{（【"
_CLOSING_BRACKETS = ")]}）】"
_OPENING_QUOTES = "“«「『"
_CLOSING_QUOTES = "”»」』"


class SelectedUnit(NamedTuple):
    """A hidden unit and the reason for showing it."""

    unit_index: int
    reason: str  # the name of the correlated text feature, "slow" or "asked for"
    signal: str  # the state component that correlates: "h" or "c"
    correlation: float


def parse_requested_units(values: Sequence[str], architecture: Architecture) -> list[list[int]]:
    """Return each layer's unit indices from `values`, comma-separated lists of `[LAYER:]UNIT`."""
    requested: list[list[int]] = [[] for _ in range(architecture.layers)]
    for item in (part.strip() for value in values for part in value.split(",")):
        layer, _, unit = item.rpartition(":")
        is_valid_unit = unit.isdecimal() and int(unit) < architecture.hidden
        is_valid_layer = not layer or (layer.isdecimal() and int(layer) < architecture.layers)
        if not (is_valid_unit and is_valid_layer):
            raise SettingError(
                f"{format_option('units')} takes LAYER:UNIT or UNIT, with a layer below "
                f"{architecture.layers} and a unit below {architecture.hidden}, not {item!r}"
            )
        for unit_indices in [requested[int(layer)]] if layer else requested:
            unit_indices.append(int(unit))
    return requested


def extract_text_features(text: str) -> dict[str, Floats]:
    """Return the value of each interpretable feature after each character of `text`."""
    rows = []
    is_quoted = False
    bracket_depth = column = word_length = 0
    for previous, character in zip(" " + text, text, strict=False):
        if previous == character == "\n":  # an unclosed quote or bracket ends with its paragraph
            is_quoted = False
            bracket_depth = 0
        is_quoted = character in _OPENING_QUOTES or (
            is_quoted != (character == '"') and character not in _CLOSING_QUOTES
        )
        depth_change = (character in _OPENING_BRACKETS) - (character in _CLOSING_BRACKETS)
        bracket_depth = max(0, bracket_depth + depth_change)
        column = 0 if character == "\n" else column + 1
        word_length = word_length + 1 if character.isalpha() else 0
        rows.append(
            (
                is_quoted,
                bracket_depth,
                column,
                word_length,
                character.isupper(),
                character.isdigit(),
            )
        )
    names = "quotes", "brackets", "line position", "word position", "capitals", "digits"
    return dict(zip(names, np.array(rows, np.float32).T, strict=True))


def select_informative_units(
    signals: dict[str, Floats], features: dict[str, Floats], requested_indices: list[int]
) -> list[SelectedUnit]:
    """Return the requested units, those most correlated with `features`, then the slowest ones."""
    states = {name: _standardize(signals[name]) for name in "hc" if name in signals}
    correlated_units = []
    for feature_name, values in features.items():
        standardized = _standardize(values)
        candidates = [
            SelectedUnit(index, feature_name, name, float(correlation))
            for name, state in states.items()
            for index, correlation in enumerate(standardized @ state / len(state))
            if abs(correlation) >= MIN_CORRELATION
        ]
        ranked = _deduplicate_units(sorted(candidates, key=lambda unit: -abs(unit.correlation)))
        correlated_units += ranked[:MAX_UNITS_PER_FEATURE]

    name, state = list(states.items())[-1]
    lagged_products = state[AUTOCORRELATION_LAG:] * state[:-AUTOCORRELATION_LAG]
    autocorrelations = lagged_products.sum(axis=0) / len(state)
    slow_units = [
        SelectedUnit(int(index), "slow", name, float(autocorrelations[index]))
        for index in np.argsort(-autocorrelations)
    ]
    requested_units = [SelectedUnit(index, "asked for", "h", 0.0) for index in requested_indices]
    informative_units = _deduplicate_units(correlated_units + slow_units)[:MAX_SELECTED_UNITS]
    return _deduplicate_units(requested_units + informative_units)


def compute_saturation(values: Floats, is_sigmoid: bool) -> tuple[Floats, Floats]:
    """Return each unit's fractions of steps in the lowest and in the highest tenth of its range."""
    normalized = values if is_sigmoid else (values + 1) / 2
    is_low = normalized < 0.1
    is_high = normalized > 0.9
    return is_low.mean(axis=0, dtype=np.float32), is_high.mean(axis=0, dtype=np.float32)


def _standardize(values: Floats) -> Floats:
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-3)


def _deduplicate_units(units: list[SelectedUnit]) -> list[SelectedUnit]:
    """Keep the first entry for each unit index."""
    units_by_index: dict[int, SelectedUnit] = {}
    for unit in units:
        units_by_index.setdefault(unit.unit_index, unit)
    return list(units_by_index.values())
