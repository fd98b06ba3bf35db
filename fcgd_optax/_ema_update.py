"""Initialization and update of the exponential moving averages (EMAs) of gradients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fcgd_optax import (
    _dtypes,
    _ema_coefficients,
    _state,
    _state_validation,
    _trees,
    _xla_ema,
)
from fcgd_optax._array_placement import (
    allocate_zeros,
    move_to_device,
    restore_placement,
)
from fcgd_optax._state import (
    MAX_SINGLE_EMA_MEMORY_SIZE,
    EmaState,
    ScaleByFcgdEmaState,
    ScaleByFcgdMultiEmaState,
)
from fcgd_optax._types import PyTree


class EmaFactors(NamedTuple):
    """The scalars of the equations. Each list has one element per EMA."""

    rates: list[jax.Array]
    decays: list[jax.Array]
    coefficients: list[jax.Array]


def advance_emas(
    g: jax.Array, averages: list[jax.Array], factors: EmaFactors
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns `D_t` and each `m_t` for one parameter, given `g_t` and each `m_{t-1}`.

    D_t = g_t + sum_k coefficient_k * m_{k,t-1}
    m_{k,t} = rate_k * g_t + decay_k * m_{k,t-1}
    """
    rates, decays, coefficients = factors
    d = sum((c * m for c, m in zip(coefficients, averages, strict=True)), start=g)
    terms = zip(rates, decays, averages, strict=True)
    return d, [rate * g + decay * m for rate, decay, m in terms]


def init_ema(
    params: PyTree, memory_size: int, accumulator_dtype: np.dtype | None
) -> EmaState:
    """Returns a state whose EMAs are zero."""

    def allocate_average(param: jax.Array) -> jax.Array:
        dtype = _get_storage_dtype(param.dtype, memory_size, accumulator_dtype)
        return allocate_zeros(param, dtype)

    params = _trees.canonicalize_params(params, accumulator_dtype)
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
    """Returns `D_t` and the next state, for a whole parameter tree."""
    _state_validation.check_ema_memory_size(state, memory_size)
    average_trees = _state.get_average_trees(state)
    gradients = _trees.flatten_gradients(
        updates, average_trees[0], accumulator_dtype, leading_axis_count=0
    )
    rates, coefficients = _ema_coefficients.compute_rates_and_coefficients(
        alpha, memory_size, perturb
    )
    factors = EmaFactors(rates, [1 - rate for rate in rates], coefficients)
    in_place_factors = _xla_ema.substitute_new_averages(*factors)

    weighted_sums, new_leaves = [], []
    old_leaves = zip(*map(jax.tree.leaves, average_trees), strict=True)
    for stored, gradient in zip(old_leaves, gradients, strict=True):
        old = [move_to_device(m) for m in stored]
        g = jnp.zeros_like(old[0]) if gradient is None else move_to_device(gradient)
        d, new = _update_leaf(
            g, old, factors, in_place_factors, memory_size, accumulator_dtype
        )
        new_leaves.append(list(map(restore_placement, new, stored)))
        if gradient is not None:
            weighted_sums.append(restore_placement(d, like=gradient))

    state = state._replace(step=optax.safe_increment(state.step))
    return (
        _state.replace_leaves(updates, weighted_sums),
        _state.replace_averages(state, new_leaves),
    )


@functools.partial(jax.jit, static_argnames=("memory_size", "accumulator_dtype"))
def _update_leaf(
    gradient: jax.Array,
    averages: list[jax.Array],
    factors: EmaFactors,
    in_place_factors: list[jax.Array],
    memory_size: int,
    accumulator_dtype: np.dtype | None,
) -> tuple[jax.Array, list[jax.Array]]:
    """Calls `advance_emas` in the accumulation dtype, and casts its results."""
    stored_dtype = averages[0].dtype
    dtype = _dtypes.get_accumulation_dtype(gradient.dtype, stored_dtype)
    storage_dtype = _get_storage_dtype(stored_dtype, memory_size, accumulator_dtype)
    if accumulator_dtype is None:
        storage_dtype = _dtypes.promote_for_range(storage_dtype, gradient)

    g, averages, factors, in_place_factors = optax.tree.cast(
        (gradient, averages, factors, in_place_factors), dtype
    )
    d, averages = advance_emas(g, averages, factors)
    if _xla_ema.should_sum_new_averages(dtype, storage_dtype, memory_size):
        d = _xla_ema.sum_new_averages(g, averages, in_place_factors)
    return (
        _dtypes.cast_to_update_dtype(d, gradient),
        [_dtypes.cast_saturating(m, storage_dtype) for m in averages],
    )


def _get_storage_dtype(
    param_dtype: np.dtype, memory_size: int, accumulator_dtype: np.dtype | None
) -> np.dtype:
    if accumulator_dtype is None and memory_size > MAX_SINGLE_EMA_MEMORY_SIZE:
        # In bfloat16, the increments of a slow EMA would be rounded to zero.
        return _dtypes.get_accumulation_dtype(param_dtype)
    return _dtypes.get_storage_dtype(param_dtype, accumulator_dtype)
