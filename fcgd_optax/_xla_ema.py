"""Computes the EMA history's `D_t` from `m_t`, so that XLA updates each EMA in place.

XLA copies `m_{t-1}` if a kernel reads it after it is overwritten (openxla/xla#20440).
Substituting `m_{t-1} = (m_t - rate * g_t) / decay` into `D_t` removes that read.
"""

import jax
import jax.numpy as jnp
import numpy as np


def should_sum_new_averages(
    accumulation_dtype: np.dtype, storage_dtype: np.dtype, memory_size: int
) -> bool:
    """Returns whether `m_t` determines `m_{t-1}`.

    It does not if it is rounded for storage, or if its decay is 0, as for one lag.
    """
    return accumulation_dtype == storage_dtype and memory_size > 1


def substitute_new_averages(
    rates: list[jax.Array], decays: list[jax.Array], coefficients: list[jax.Array]
) -> list[jax.Array]:
    """Returns the factors of `g_t` and of each `m_t` in `D_t`."""
    gradient_factor, average_factors = jnp.ones_like(coefficients[0]), []
    for rate, decay, coefficient in zip(rates, decays, coefficients, strict=True):
        average_factors.append(coefficient / decay)
        gradient_factor -= average_factors[-1] * rate
    return [gradient_factor, *average_factors]


def sum_new_averages(
    g: jax.Array, new_averages: list[jax.Array], factors: list[jax.Array]
) -> jax.Array:
    """Returns `D_t`, given the `factors` from `substitute_new_averages`."""
    first, *others = (c * x for c, x in zip(factors, [g, *new_averages], strict=True))
    return sum(others, start=first)
