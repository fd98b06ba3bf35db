"""The largest stable learning rate on a quadratic, and the speedup that it allows.

For a curvature `L`, an optimizer is stable while `learning_rate * L` is below a limit,
which is 2 for gradient descent. In an ill-conditioned problem, the largest curvature
bounds the learning rate, and progress along the smallest is proportional to
`learning_rate * gain`. The maximum speedup over gradient descent is `limit * gain / 2`.
"""

import enum
import functools

import numpy as np
from scipy import optimize

from benchmarks.optimizers import LONG_MEMORY_SIZE
from fcgd_optax import _ema_coefficients, expected_gain, gl_weights


class Variant(enum.Enum):
    """A gradient history in front of plain SGD. The value is its label in tables."""

    MASKED = "Exact, 10 lags"
    UNMASKED = "Exact, 10 lags, no mask"
    EMA = "EMA, 10 lags"
    LONG_EMA = "EMA, 1,000 lags"

    @property
    def memory_size(self) -> int:
        """The number of lags."""
        return LONG_MEMORY_SIZE if self == Variant.LONG_EMA else 10


def build_transitions(
    variant: Variant, alpha: float, learning_rate: float
) -> list[np.ndarray]:
    """Returns the equally likely matrices that advance the state, at curvature 1."""
    if variant in (Variant.EMA, Variant.LONG_EMA):
        return [_build_ema_transition(alpha, variant.memory_size, learning_rate)]
    weights = np.asarray(gl_weights(alpha), float)
    if variant == Variant.UNMASKED:
        return [_build_history_transition(weights, learning_rate)]
    masks = 1 - np.eye(len(weights))[1:]
    return [_build_history_transition(weights * mask, learning_rate) for mask in masks]


def _build_history_transition(weights: np.ndarray, learning_rate: float) -> np.ndarray:
    """The state is the current iterate, followed by the past iterates."""
    matrix = np.eye(len(weights), k=-1)
    matrix[0] = np.eye(len(weights))[0] - learning_rate * weights
    return matrix


def _build_ema_transition(
    alpha: float, memory_size: int, learning_rate: float
) -> np.ndarray:
    """The state is the current iterate, followed by the EMAs."""
    rates, coefficients = _get_rates_and_coefficients(alpha, memory_size)
    matrix = np.diag([1.0, *(1 - rates)])
    matrix[0] -= learning_rate * np.append(1, coefficients)
    matrix[1:, 0] = rates
    return matrix


@functools.cache
def _get_rates_and_coefficients(alpha: float, memory_size: int) -> np.ndarray:
    scalars = _ema_coefficients.compute_rates_and_coefficients(
        alpha, memory_size, perturb=True
    )
    return np.array(scalars, float)


@functools.cache
def compute_limit(variant: Variant, alpha: float) -> float:
    """Returns the largest `learning_rate * L` for which the mean square decays."""

    def compute_growth_rate(learning_rate: float) -> float:
        transitions = build_transitions(variant, alpha, learning_rate)
        second_moment = np.mean([np.kron(a, a) for a in transitions], axis=0)
        return abs(np.linalg.eigvals(second_moment)).max() - 1

    return optimize.brentq(compute_growth_rate, 0.1, 10, xtol=1e-6)


def compute_max_speedup(variant: Variant, alpha: float) -> float:
    """Returns the largest possible speedup over optimally tuned gradient descent."""
    gain = expected_gain(alpha, variant.memory_size, variant != Variant.UNMASKED)
    return compute_limit(variant, alpha) * float(gain) / 2
