"""Analyzes the orbit of the recurrent state under a constant input symbol."""

from typing import NamedTuple

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.report.probe import Probe
from charrnn.report.spectral_radius import RadiusEstimate, compute_cycle_radius, compute_mean_growth

STEP_COUNT = 800
MEASURED_STEPS = 480  # the final steps, over which decay and growth are measured
MAX_PERIOD = 60
TAIL_STEPS = 2 * MAX_PERIOD  # the final steps, which are plotted and tested for periodicity
TOLERANCE = 1e-3  # values that differ by less count as equal
# An orbit decays if each block of TAIL_STEPS moves less than this fraction of the previous block.
MAX_DECAY_RATIO = 0.98


class Orbit(NamedTuple):
    """The long-run behaviour of the state when `symbol_id` is the input at every step."""

    symbol_id: int
    period: int  # of h: 1 at a fixed point, and 0 if h is aperiodic
    is_decaying: bool  # h is aperiodic, and its step distances shrink
    has_cell_drift: bool  # h is periodic, but a memory cell is not
    # The spectral radius of one step's Jacobian; on an aperiodic orbit, the mean growth per step.
    radius: RadiusEstimate
    step_distances: dict[str, Floats]  # (STEP_COUNT,) each: the L2 change per step of h and of c
    trajectory: Floats  # (TAIL_STEPS,): h of the unit with the largest range
    predicted_id: int  # by the network alone, after the last step


def compute_orbits(probe: Probe, symbol_ids: Ints) -> list[Orbit]:
    """Return the orbit from the zero state for each of `symbol_ids`."""
    paths = probe.record_constant_input(symbol_ids, STEP_COUNT)
    predicted_ids = probe.compute_network_logits(paths[:, -1, -1].copy()).argmax(axis=1)

    orbits = []
    for index, path in enumerate(paths):
        components = {
            name: values.reshape(len(path), -1) for name, values in probe.split_state(path).items()
        }
        distances = {
            name: np.linalg.norm(np.diff(values, axis=0), axis=1)
            for name, values in components.items()
        }
        tail = components["h"][-TAIL_STEPS:]
        period = _find_period(tail)
        block_means = distances["h"][-MEASURED_STEPS:].reshape(-1, TAIL_STEPS).mean(axis=1)
        is_shrinking = bool((block_means[1:] < MAX_DECAY_RATIO * block_means[:-1]).all())
        is_decaying = not period and is_shrinking
        has_cell_drift = period > 0 and _compute_lag_error(path[-TAIL_STEPS:], period) >= TOLERANCE
        orbits.append(
            Orbit(
                symbol_id=int(symbol_ids[index]),
                period=period,
                is_decaying=is_decaying,
                has_cell_drift=has_cell_drift,
                radius=_estimate_radius(probe, symbol_ids[index], path, period, is_decaying),
                step_distances=distances,
                trajectory=tail[:, np.ptp(tail, axis=0).argmax()],
                predicted_id=int(predicted_ids[index]),
            )
        )
    return orbits


def _estimate_radius(
    probe: Probe, symbol_id: int, path: Floats, period: int, is_decaying: bool
) -> RadiusEstimate:
    """Return the spectral radius at the end of `path` or, if it has none, the mean growth."""
    if period:
        return compute_cycle_radius(probe, symbol_id, path[-period:])
    if not is_decaying:
        return compute_mean_growth(probe, symbol_id, path[-MEASURED_STEPS:])
    # The state is still approaching its fixed point, so the radius is still changing too.
    earlier, final = (
        compute_cycle_radius(probe, symbol_id, path[[step]]) for step in (-MEASURED_STEPS, -1)
    )
    return RadiusEstimate(final.value, final.error + abs(final.value - earlier.value))


def _find_period(path: Floats) -> int:
    """Return the smallest lag at which `path` repeats, or 0 if there is none up to `MAX_PERIOD`."""
    amplitude = _compute_lag_error(path, 1)
    if amplitude < TOLERANCE:
        return 1
    # A small damped oscillation also nearly repeats, so the tolerance scales with the amplitude.
    tolerance = min(TOLERANCE, amplitude / 100)
    lags = range(2, MAX_PERIOD + 1)
    return next((lag for lag in lags if _compute_lag_error(path, lag) < tolerance), 0)


def _compute_lag_error(path: Floats, lag: int) -> float:
    """Return the largest difference between values of `path` a multiple of `lag` steps apart."""
    cycles = path[len(path) % lag :].reshape(len(path) // lag, -1)
    return float(np.ptp(cycles, axis=0).max())
