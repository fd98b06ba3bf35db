"""Initialization and update of a gradient history, for a whole parameter tree."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from fcgd_optax import (
    _dtypes,
    _flax,
    _mask,
    _ring_buffer,
    _state,
    _state_validation,
    _trees,
    _xla_cpu,
    _xla_gpu,
)
from fcgd_optax._array_placement import (
    align_shardings,
    move_to_device,
    restore_placement,
)
from fcgd_optax._ring_buffer import RingBuffer, SumTerms
from fcgd_optax._state import HistoryState, ScaleByFcgdState
from fcgd_optax._types import PyTree
from fcgd_optax._xla_devices import gather_rows, prevent_recomputation


def init_history(
    params: PyTree, memory_size: int, key: ArrayLike, history_dtype: np.dtype | None
) -> HistoryState:
    """Returns a state with one empty ring buffer per parameter."""
    params = _trees.canonicalize_params(params, history_dtype)
    buffers = [
        _ring_buffer.allocate_buffer(param, memory_size + 1, history_dtype)
        for param in jax.tree.leaves(params)
    ]
    state = ScaleByFcgdState(
        step=jnp.zeros([], jnp.int32),
        newest=jnp.zeros([], jnp.int32),
        key=_mask.get_key_data(key),
        history=_flax.add_buffer_axis_metadata(params),
    )
    return _state.replace_ring_buffers(state, buffers, history_dtype)


# Jitted at module level, because optax.inject_hyperparams calls the factory on every
# update, and a function jitted inside the factory would be recompiled each time.
@functools.partial(jax.jit, static_argnames=("perturb", "history_dtype"))
def update_history(
    updates: PyTree,
    state: HistoryState,
    weights: jax.Array,
    perturb: bool,
    history_dtype: np.dtype | None,
) -> tuple[PyTree, HistoryState]:
    """Returns the weighted sum `D_t` and the next state.

    Args:
        updates: The current gradients.
        state: The state from the previous update.
        weights: `w_0 .. w_memory_size`.
        perturb: Whether to advance `state.key` and drop one lag from the sum.
        history_dtype: The storage dtype that the user requested, if any.
    """
    memory_size = len(weights) - 1
    _state_validation.check_history(state)
    _state_validation.check_history_options(state, memory_size, history_dtype)
    gradients = _trees.flatten_gradients(
        updates, state.history, history_dtype, leading_axis_count=1
    )
    old_buffers = _state.get_ring_buffers(state)
    leaves = [
        _prepare_leaf(buffer, gradient, history_dtype)
        for buffer, gradient in zip(old_buffers, gradients, strict=True)
    ]

    newest = (state.newest + 1) % (memory_size + 1)
    key, lags = state.key, jnp.arange(1, memory_size + 1, dtype=jnp.int32)
    if perturb:
        key = prevent_recomputation(_mask.advance_key(key))
        lags = _mask.get_kept_lags(key, memory_size)
    terms = SumTerms(
        current_weight=weights[0],
        buffer_indices=_ring_buffer.get_buffer_indices(lags, newest, memory_size),
        past_weights=gather_rows(weights, lags),
    )
    results = lax.platform_dependent(
        leaves,
        newest,
        terms,
        default=_xla_gpu.write_and_sum_leaves,
        cpu=_xla_cpu.write_and_sum_leaves,
    )

    buffers = [buffer for buffer, _ in results]
    buffers = jax.tree.map(restore_placement, buffers, old_buffers)
    weighted_sums = [
        restore_placement(weighted_sum, like=gradient)
        for (_, weighted_sum), gradient in zip(results, gradients, strict=True)
        if gradient is not None
    ]
    state = state._replace(
        step=optax.safe_increment(state.step), newest=newest, key=key
    )
    state = _state.replace_ring_buffers(state, buffers, history_dtype)
    return _state.replace_leaves(updates, weighted_sums), state


def _prepare_leaf(
    buffer: RingBuffer, gradient: jax.Array | None, history_dtype: np.dtype | None
) -> tuple[RingBuffer, jax.Array]:
    """Returns both in device memory with one sharding. A missing gradient is zero."""
    values, scales = jax.tree.map(move_to_device, buffer)
    if gradient is None:
        gradient = jnp.zeros_like(values[0], buffer.dtype)
    else:
        gradient = move_to_device(gradient)
    if history_dtype is None:  # The default dtype is promoted, like Adam's moments.
        values = values.astype(_dtypes.promote_for_range(values.dtype, gradient))
    values, gradient = align_shardings(values, gradient)
    if scales is not None:
        scales, _ = align_shardings(scales, gradient.sum())
    return RingBuffer(values, scales), gradient
