"""Initialization and update of the exponential moving averages (EMAs) of gradients."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fcgd_optax import _dtypes, _ema_coefficients, _state, _state_validation
from fcgd_optax._argument_validation import MAX_SINGLE_EMA_MEMORY_SIZE
from fcgd_optax._array_placement import (
    allocate_zeros,
    move_to_device,
    restore_placement,
)
from fcgd_optax._state import EmaState, ScaleByFcgdEmaState, ScaleByFcgdMultiEmaState
from fcgd_optax._types import PyTree


def init_ema(
    params: PyTree, memory_size: int, accumulator_dtype: np.dtype | None
) -> EmaState:
    """Returns a state whose EMAs are zero."""

    def allocate_average(param: jax.Array) -> jax.Array:
        dtype = _get_storage_dtype(param.dtype, memory_size, accumulator_dtype)
        return allocate_zeros(param, dtype)

    params = _state_validation.canonicalize_params(params, accumulator_dtype)
    step = jnp.zeros([], jnp.int32)
    if memory_size <= MAX_SINGLE_EMA_MEMORY_SIZE:
        return ScaleByFcgdEmaState(step, jax.tree.map(allocate_average, params))
    rates = _ema_coefficients.compute_fixed_rates(memory_size)
    averages = tuple(jax.tree.map(allocate_average, params) for _ in rates)
    return ScaleByFcgdMultiEmaState(
        step, {_state.format_averages_key(memory_size): averages}
    )


@functools.partial(
    jax.jit, static_argnames=("memory_size", "perturb", "accumulator_dtype")
)
def update_ema(
    updates: PyTree,
    state: EmaState,
    alpha: ArrayLike,
    memory_size: int,
    perturb: bool,
    accumulator_dtype: np.dtype | None,
) -> tuple[PyTree, EmaState]:
    """Returns `D_t = g_t + sum_k coefficient_k * m_{k,t-1}` and the next state."""
    _state_validation.check_ema_memory_size(state, memory_size)
    average_trees = _state.get_average_trees(state)
    gradients = _state_validation.flatten_gradients(
        updates, average_trees[0], accumulator_dtype, leading_axis_count=0
    )
    rates, coefficients = _ema_coefficients.compute_rates_and_coefficients(
        alpha, memory_size, perturb
    )
    ema_factors = [(rate, 1 - rate) for rate in rates]
    factors_for_old = [jnp.ones_like(coefficients[0]), *coefficients]
    factors_for_new = _substitute_new_averages(rates, coefficients)

    weighted_sums, new_leaves = [], []
    old_leaves = zip(*map(jax.tree.leaves, average_trees), strict=True)
    for stored, gradient in zip(old_leaves, gradients, strict=True):
        old = [move_to_device(m) for m in stored]
        g = jnp.zeros_like(old[0]) if gradient is None else move_to_device(gradient)
        dtype = _get_storage_dtype(old[0].dtype, memory_size, accumulator_dtype)
        if accumulator_dtype is None:
            dtype = _dtypes.promote_for_range(dtype, g)
        unrounded = [
            _combine_linearly(factors, [g, m])
            for factors, m in zip(ema_factors, old, strict=True)
        ]
        new = [_dtypes.cast_saturating(m, dtype) for m in unrounded]
        new_leaves.append(list(map(restore_placement, new, stored)))
        if gradient is None:
            continue
        # If nothing reads m_{t-1} after it is overwritten, XLA updates it in place. But
        # m_t cannot replace it if m_t is rounded, or if its decay is 0, as for one lag.
        if dtype == unrounded[0].dtype and memory_size > 1:
            d = _combine_linearly(factors_for_new, [g, *new])
        else:
            d = _combine_linearly(factors_for_old, [g, *old])
        d = _dtypes.cast_to_update_dtype(d, g)
        weighted_sums.append(restore_placement(d, like=gradient))

    state = state._replace(step=optax.safe_increment(state.step))
    return (
        _state.replace_leaves(updates, weighted_sums),
        _state.replace_averages(state, new_leaves),
    )


def _get_storage_dtype(
    param_dtype: np.dtype, memory_size: int, accumulator_dtype: np.dtype | None
) -> np.dtype:
    if accumulator_dtype is None and memory_size > MAX_SINGLE_EMA_MEMORY_SIZE:
        # In bfloat16, the increments of a slow EMA would be rounded to zero.
        return _dtypes.get_accumulation_dtype(param_dtype)
    return _dtypes.get_storage_dtype(param_dtype, accumulator_dtype)


def _substitute_new_averages(
    rates: Sequence[jax.Array], coefficients: Sequence[jax.Array]
) -> list[jax.Array]:
    """Returns the factors of `g_t` and of each `m_t` in `D_t`.

    They follow from substituting `m_{t-1} = (m_t - rate * g_t) / (1 - rate)`.
    """
    gradient_factor, average_factors = jnp.ones_like(coefficients[0]), []
    for rate, coefficient in zip(rates, coefficients, strict=True):
        average_factors.append(coefficient / (1 - rate))
        gradient_factor -= average_factors[-1] * rate
    return [gradient_factor, *average_factors]


@jax.jit
def _combine_linearly(
    factors: Sequence[jax.Array], arrays: Sequence[jax.Array]
) -> jax.Array:
    """Returns `sum(factor * array)`, in the accumulation dtype of `arrays`."""
    dtype = _dtypes.get_accumulation_dtype(*(array.dtype for array in arrays))
    first, *others = (
        factor.astype(dtype) * array.astype(dtype)
        for factor, array in zip(factors, arrays, strict=True)
    )
    return sum(others, start=first)
