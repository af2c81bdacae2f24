"""Update rules for a single weight. The back end applies them elementwise.

A rule takes the weight, its optimizer state, its gradient and the fields of `Constants`, and
returns the new weight and state.
"""

from typing import NamedTuple

from charrnn.cells.cell import Number, Numbers

ADAM_BETAS = (0.9, 0.99)
RMSPROP_DECAY = 0.95
SGD_MOMENTUM = 0.9
MUON_MOMENTUM = 0.95
EPSILON = 1e-8


class Constants(NamedTuple):
    clip_factor: Number  # scales the gradient
    learning_rate: Number
    decay_factor: Number  # 1 - learning_rate * weight_decay
    m_correction: Number  # Adam's bias corrections, because its moments start at zero
    v_correction: Number


def adamw(weight: Number, m: Number, v: Number, gradient: Number, *constants: Number) -> Numbers:
    """Apply AdamW. `m` and `v` are moving averages of the gradient and of its square."""
    clip_factor, learning_rate, decay_factor, m_correction, v_correction = Constants(*constants)
    gradient = gradient * clip_factor
    m = m + (1 - ADAM_BETAS[0]) * (gradient - m)
    v = v + (1 - ADAM_BETAS[1]) * (gradient * gradient - v)
    update = m * m_correction / ((v * v_correction).sqrt() + EPSILON)
    return weight * decay_factor - learning_rate * update, m, v


def rmsprop(weight: Number, v: Number, gradient: Number, *constants: Number) -> Numbers:
    clip_factor, learning_rate, decay_factor, _, _ = Constants(*constants)
    gradient = gradient * clip_factor
    v = v + (1 - RMSPROP_DECAY) * (gradient * gradient - v)
    return weight * decay_factor - learning_rate * gradient / (v.sqrt() + EPSILON), v


def sgd(weight: Number, velocity: Number, gradient: Number, *constants: Number) -> Numbers:
    clip_factor, learning_rate, decay_factor, _, _ = Constants(*constants)
    velocity = SGD_MOMENTUM * velocity + gradient * clip_factor
    return weight * decay_factor - learning_rate * velocity, velocity


def nesterov(gradient: Number, momentum: Number, clip_factor: Number) -> Numbers:
    """Return the direction that Muon orthogonalizes, and the new momentum."""
    gradient = gradient * clip_factor
    momentum = gradient + MUON_MOMENTUM * (momentum - gradient)
    return gradient + MUON_MOMENTUM * (momentum - gradient), momentum


def add(total: Number, addend: Number) -> Numbers:
    return (total + addend,)
