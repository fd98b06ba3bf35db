"""The rates and coefficients with which a few EMAs approximate a gradient history.

    D_t = g_t + sum_k coefficient_k * m_{k,t-1}
    m_{k,t} = (1 - rate_k) * m_{k,t-1} + rate_k * g_t

Up to ten lags, one EMA matches the gain and the mean lag of the history. For more lags,
the rates are fixed, and the coefficients are fitted to the history's step response.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fcgd_optax import _weights
from fcgd_optax._state import MAX_SINGLE_EMA_MEMORY_SIZE
from fcgd_optax._xla_devices import prevent_recomputation

# Several EMAs treat a smaller alpha as this value. Here their step response is within
# 20% of the exact one. The error then grows rapidly, and can reverse the update's sign.
_MIN_FITTED_ALPHA = -0.5
# The terms above this degree are under 0.01% of the step response, for any supported
# memory_size and alpha.
_POLYNOMIAL_DEGREE = 48


def compute_rates_and_coefficients(
    alpha: ArrayLike, memory_size: int, perturb: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the scalars `rate_k` and `coefficient_k` of each EMA."""
    if memory_size <= MAX_SINGLE_EMA_MEMORY_SIZE:
        rate = 1 / _weights.compute_mean_lag(alpha, memory_size)
        return [rate], [_weights.compute_gain(alpha, memory_size, perturb) - 1]
    alpha = jnp.real(alpha).astype(float)
    # Unlike `jnp.maximum`, this has the full derivative at the limit itself.
    beta = 1 - jnp.where(alpha < _MIN_FITTED_ALPHA, _MIN_FITTED_ALPHA, alpha)
    # The second derivative of `beta ** 1.0` would be NaN at alpha = 1.
    powers = jnp.append(beta, beta ** jnp.arange(2.0, _POLYNOMIAL_DEGREE + 1))
    polynomials = jnp.asarray(fit_polynomials(memory_size), float)
    mask_mean = _weights.compute_mask_mean(memory_size, perturb)
    coefficients = mask_mean * (polynomials * powers[None]).sum(axis=1)
    rates = [jnp.asarray(rate, float) for rate in compute_fixed_rates(memory_size)]
    return rates, list(prevent_recomputation(coefficients))


def compute_fixed_rates(memory_size: int) -> np.ndarray:
    """Returns the rates of the EMAs for more than ten lags, from fastest to slowest.

    They define the meaning of state format 4, so they must never change.
    """
    ema_count = 1 + math.ceil(math.log10(memory_size))
    time_constants = np.geomspace(1.2, (memory_size - 4) / 3, ema_count)
    # With decays that are exact in float32, a rate and its decay sum to exactly 1.
    decays = np.exp(-1 / time_constants).astype(np.float32)
    return 1 - decays.astype(np.float64)


@functools.cache
def fit_polynomials(memory_size: int) -> np.ndarray:
    """Returns `A` such that `coefficient_k = sum_p A[k, p] * (1 - alpha)**(p + 1)`.

    The coefficients minimize the squared relative error of the step response at
    logarithmically spaced lags, subject to having the exact gain. That fit is linear in
    the step response, so it can be applied to each power of `1 - alpha` in advance.
    """
    inside = np.geomspace(1, memory_size, 24)
    beyond = np.geomspace(memory_size, 4 * memory_size, 8)
    lags = np.unique(np.concatenate([inside, beyond]).round().astype(int))
    exact_response = _expand_step_response(np.minimum(lags, memory_size))
    ema_responses = 1 - (1 - compute_fixed_rates(memory_size)) ** lags[:, None]
    # The relative error is largest at alpha = 0, where every power of 1 - alpha is 1.
    scale = 1 / (1 + exact_response.sum(axis=1, keepdims=True))

    # The coefficients sum to the final response, which determines the last of them.
    final_response = exact_response[-1:]
    slowest = ema_responses[:, -1:]
    others, *_ = np.linalg.lstsq(
        scale * (ema_responses[:, :-1] - slowest),
        scale * (exact_response - slowest * final_response),
    )
    return np.concatenate([others, final_response - others.sum(axis=0)])


def _expand_step_response(lags: np.ndarray) -> np.ndarray:
    """Returns `S` such that `w_1 + ... + w_lags[i] = sum_p S[i, p] * beta**(p + 1)`.

    With `beta = 1 - alpha`, the weights are

        w_j = beta / (j * (j + 1)) * prod_{i=1..j-1} (1 + beta / i)

    All terms of the expansion are positive, so evaluating it causes no cancellation.
    """
    j = np.arange(1.0, lags.max() + 1)
    product_term = np.ones_like(j)  # The factor of beta**p in the product, for each j.
    columns = []
    for _ in range(_POLYNOMIAL_DEGREE):
        columns.append(np.cumsum(product_term / (j * (j + 1)))[lags - 1])
        product_term = np.append(0, np.cumsum(product_term / j)[:-1])
    return np.stack(columns, axis=1)
