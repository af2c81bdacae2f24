"""Estimates the factor by which each step multiplies a small perturbation of the state."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.arrays import Floats
from charrnn.report.probe import Probe

MAX_DECIMALS = 3
KRYLOV_SIZES = 16, 32, 64, 128, 256  # the Arnoldi iterations after which convergence is tested
CONVERGENCE_TOLERANCE = 1e-4
BREAKDOWN_RATIO = 1e-5  # a smaller relative residual is float32 rounding error
BLOCK_STEPS = 60  # each block of an aperiodic orbit gives one observation of the growth rate
MIN_NORM = 1e-30


class RadiusEstimate(NamedTuple):
    """A growth factor per step, and an estimate of its absolute error."""

    value: float
    error: float

    def count_reliable_decimals(self) -> int:
        """Return the largest number of decimals for which `error` is within the rounding error."""
        return sum(self.error <= 0.5 / 10**count for count in range(1, MAX_DECIMALS + 1))


def compute_cycle_radius(probe: Probe, symbol_id: int, states: Floats) -> RadiusEstimate:
    """Return the spectral radius, per step, of the Jacobian of the cycle `states` (P, L, S * H).

    This is the Arnoldi iteration. Power iteration would need thousands of steps, because the
    largest eigenvalues of a gated cell are close together.
    """
    basis = np.zeros((KRYLOV_SIZES[-1] + 1, states[0].size))
    hessenberg = np.zeros((len(basis), len(basis)))
    basis[0] = _draw_direction(states[0].size)
    radius = math.inf
    for size in range(1, len(basis)):
        vector, growth_factors = _backpropagate_direction(probe, symbol_id, states, basis[size - 1])
        for _ in range(2):  # the second Gram-Schmidt pass removes the first one's rounding error
            coefficients = basis[:size] @ vector
            vector -= coefficients @ basis[:size]
            hessenberg[:size, size - 1] += coefficients * growth_factors.prod()
        residual_norm = np.linalg.norm(vector)
        is_exact = residual_norm < BREAKDOWN_RATIO  # the basis spans an invariant subspace
        hessenberg[size, size - 1] = residual_norm * growth_factors.prod()
        if is_exact or size in KRYLOV_SIZES:
            eigenvalues, eigenvectors = np.linalg.eig(hessenberg[:size, :size])
            index = np.abs(eigenvalues).argmax()
            magnitude = abs(eigenvalues[index])
            residual = hessenberg[size, size - 1] * abs(eigenvectors[-1, index])
            previous_radius = radius
            radius, upper_radius = np.array([magnitude, magnitude + residual]) ** (1 / len(states))
            error = 0.0 if is_exact else max(abs(radius - previous_radius), upper_radius - radius)
            if error < CONVERGENCE_TOLERANCE:
                break
        basis[size] = vector / residual_norm
    return RadiusEstimate(float(radius), float(error))


def compute_mean_growth(probe: Probe, symbol_id: int, states: Floats) -> RadiusEstimate:
    """Return the geometric mean growth along the aperiodic `states`, with two standard errors.

    The first two blocks only align the direction with the one that grows fastest.
    """
    direction = _draw_direction(states[0].size)
    _, growth_factors = _backpropagate_direction(probe, symbol_id, states, direction)
    block_rates = np.log(growth_factors).reshape(-1, BLOCK_STEPS)[2:].mean(axis=1)
    growth = math.exp(block_rates.mean())
    standard_error = growth * float(block_rates.std(ddof=1)) / math.sqrt(len(block_rates))
    return RadiusEstimate(growth, 2 * standard_error)


def _draw_direction(size: int) -> NDArray[np.float64]:
    """Return a random unit vector that depends only on `size`."""
    direction = np.random.default_rng(0).standard_normal(size)
    return direction / np.linalg.norm(direction)


def _backpropagate_direction(
    probe: Probe, symbol_id: int, states: Floats, direction: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Backpropagate the flat unit vector `direction` through the steps that start from `states`.

    Return the normalized result, and each step's growth factor, in float64.
    """
    inputs = np.array([symbol_id])
    no_resets = np.zeros(1, bool)
    growth_factors = []
    for state in states[::-1, None]:
        d_state = direction.astype(np.float32).reshape(state.shape)
        direction = probe.backward_step(inputs, state, no_resets, d_state)[0].ravel().astype(float)
        growth_factors.append(np.linalg.norm(direction) + MIN_NORM)
        direction /= growth_factors[-1]
    return direction, np.array(growth_factors)
