"""The Grünwald–Letnikov weights, and the quantities derived from them."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fcgd_optax import _argument_validation, _xla_devices


def gl_weights(alpha: ArrayLike, memory_size: int = 10) -> jax.Array:
    """Returns the Grünwald–Letnikov weights of the current and the past gradients.

        w_0 = 1,   w_j = (1 - (alpha + 1) / (j + 1)) * w_{j-1}

    The denominator is `j + 1`, as in Zhou, Zhao and Huang (2023), whereas the textbook
    recursion divides by `j`. These weights are therefore positive, and those of past
    gradients are 0 at `alpha=1`.

    Args:
        alpha: Fractional order in (0, 1]. It may be traced.
        memory_size: Number of past gradients.

    Returns:
        The vector `w_0 .. w_memory_size`, where `w_j` multiplies the gradient from `j`
        updates earlier.

    Examples:
        >>> from fcgd_optax import gl_weights
        >>> gl_weights(0.5, memory_size=2).tolist()
        [1.0, 0.25, 0.125]
    """
    _argument_validation.check_alpha(alpha)
    return compute_weights(alpha, _argument_validation.parse_memory_size(memory_size))


def expected_gain(
    alpha: ArrayLike, memory_size: int = 10, perturb: bool = True
) -> jax.Array:
    """Returns the mean factor by which `scale_by_fcgd` multiplies a constant gradient.

        gain = 1 + E[c_j] * sum_{j=1..memory_size} w_j

    The mean of the mask, `E[c_j]`, is `1 - 1 / memory_size`, or 1 without `perturb`.
    The factor applies once the history is full, after `memory_size` updates.

    Args:
        alpha: Fractional order in (0, 1]. It may be traced.
        memory_size: Number of past gradients.
        perturb: Whether each update drops one random past gradient.

    Returns:
        The gain, a scalar that is at least 1.

    Examples:
        >>> from fcgd_optax import expected_gain
        >>> print(f"{expected_gain(0.5):.4f}")
        1.5973
    """
    _argument_validation.check_alpha(alpha)
    _argument_validation.check_perturb(perturb)
    memory_size = _argument_validation.parse_memory_size(memory_size)
    return compute_gain(alpha, memory_size, perturb)


def compute_gain(alpha: ArrayLike, memory_size: int, perturb: bool) -> jax.Array:
    """Returns `expected_gain`, without validating the arguments."""
    past_weights = compute_weights(alpha, memory_size)[1:]
    return 1 + compute_mask_mean(memory_size, perturb) * past_weights.sum()


def compute_mask_mean(memory_size: int, perturb: bool) -> float:
    """Returns the probability that an update keeps a given past gradient."""
    return 1 - 1 / memory_size if perturb else 1


@functools.partial(jax.jit, static_argnames=("memory_size", "start_lag"))
def compute_weights(
    alpha: ArrayLike, memory_size: int, start_lag: int = 0
) -> jax.Array:
    """Returns `w_j / w_start_lag` for `j >= start_lag`, without validating `alpha`."""
    j = jnp.arange(start_lag + 1, memory_size + 1, dtype=float)
    # Equal to 1 - (alpha + 1) / (j + 1), without cancellation as alpha approaches 1.
    factors = (j - jnp.real(alpha).astype(float)) / (j + 1)
    return jnp.pad(_xla_devices.cumprod(factors), (1, 0), constant_values=1)


def compute_mean_lag(alpha: ArrayLike, memory_size: int) -> jax.Array:
    """Returns `sum(j * w_j) / sum(w_j)` over `j >= 1`, or its limit at `alpha=1`."""
    relative_weights = compute_weights(alpha, memory_size, start_lag=1)
    lags = jnp.arange(1.0, memory_size + 1)
    return (lags * relative_weights).sum() / relative_weights.sum()
