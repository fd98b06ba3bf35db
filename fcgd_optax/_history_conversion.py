"""Reads one gradient history in time order, and converts it to another format."""

from itertools import zip_longest

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr, tree_leaves_with_path

from fcgd_optax import (
    _array_placement,
    _dtypes,
    _ema_coefficients,
    _flax,
    _ring_buffer,
    _state,
    _state_validation,
    _weights,
)
from fcgd_optax._ring_buffer import RingBuffer
from fcgd_optax._state import (
    EmaState,
    HistoryState,
    ScaleByFcgdEmaState,
    ScaleByFcgdFloat8State,
)
from fcgd_optax._types import PyTree


def unwrap_state(state: HistoryState) -> HistoryState:
    """Validates `state`, and replaces its boxes and references with plain arrays."""
    state = _flax.unbox_tree(_flax.read_mutable_leaves(state))
    _state_validation.check_counters_and_key(state)
    _state_validation.check_history(state)
    return state


@jax.jit
def read_lags(buffer: RingBuffer, newest: jax.Array, lags: jax.Array) -> jax.Array:
    """Returns the gradients `lags` steps before `newest`, or 0 if not in `buffer`."""
    memory_size = len(buffer.values) - 1
    buffer = jax.tree.map(_array_placement.move_to_device, buffer)
    indices = _ring_buffer.get_buffer_indices(lags, newest, memory_size)
    gradients = _ring_buffer.read_gradients(buffer, indices)
    is_stored = jnp.expand_dims(lags <= memory_size, range(1, gradients.ndim))
    return jnp.where(is_stored, gradients, 0)


def convert_history(wrapped_state: HistoryState, like: HistoryState) -> HistoryState:
    """Returns `wrapped_state` with the buffer length and the dtype of `like`."""
    state, like = unwrap_state(wrapped_state), unwrap_state(like)
    names = _match_params(state, like.history, like_leading_axis_count=1)
    buffers = [
        _convert_buffer(name, buffer, like_buffer, state.newest)
        for name, buffer, like_buffer in zip(
            names,
            _state.get_ring_buffers(state),
            _state.get_ring_buffers(like),
            strict=True,
        )
    ]
    buffer_length = len(buffers[0].values) if buffers else 1
    state = state._replace(newest=jnp.asarray(state.newest % buffer_length))
    history_dtype = _dtypes.FLOAT8 if isinstance(like, ScaleByFcgdFloat8State) else None
    # An nnx.Optimizer wraps each scale in the same type of variable as the step.
    wrappers = [
        RingBuffer(values, wrapped_state.step)
        for values in jax.tree.leaves(wrapped_state.history)
    ]
    return _flax.wrap_mutable_leaves(
        _state.replace_ring_buffers(state, buffers, history_dtype),
        like=_state.replace_ring_buffers(wrapped_state, wrappers, history_dtype),
    )


def _convert_buffer(
    name: str, buffer: RingBuffer, like: RingBuffer, newest: jax.Array
) -> RingBuffer:
    """Returns `buffer` with the length and dtype of `like`, and the same sharding."""
    _state_validation.check_complex_storage(name, buffer.dtype, like.values.dtype)
    # The map from lags to indices is its own inverse, so it gives each index's lag.
    indices = jnp.arange(like.values.shape[0], dtype=jnp.int32)
    lags = _ring_buffer.get_buffer_indices(indices, newest, len(indices) - 1)
    gradients = read_lags(buffer, newest, lags)
    _check_range(name, gradients, buffer.dtype, like.dtype)
    dtypes_only = jax.tree.map(lambda array: jnp.zeros(0, array.dtype), like)
    values, scales = _encode_gradients(dtypes_only, gradients)
    values = _array_placement.restore_placement(values, like=buffer.values)
    sharding = _array_placement.get_committed_sharding(buffer.values)
    return RingBuffer(jax.device_put(values, sharding), scales)


def convert_history_to_emas(wrapped_state: HistoryState, like: EmaState) -> EmaState:
    """Returns the EMAs of the stored gradients, with the boxes and dtypes of `like`."""
    state = unwrap_state(wrapped_state)
    like_arrays = _flax.unbox_tree(_flax.read_mutable_leaves(like))
    like_tree = _state.get_average_trees(like_arrays)[0]
    names = _match_params(state, like_tree, like_leading_axis_count=0)
    if isinstance(like, ScaleByFcgdEmaState):
        # The rate of a single EMA depends on alpha, which neither state stores. For ten
        # lags it varies only from 0.25 to 0.45, so use that of a central alpha.
        rates = [1 / _weights.compute_mean_lag(alpha=0.5, memory_size=10)]
    else:
        rates = list(
            _ema_coefficients.compute_fixed_rates(_state.get_memory_size(like))
        )
    buffers, like_leaves = _state.get_ring_buffers(state), jax.tree.leaves(like_tree)
    averages = []
    for name, buffer, like_leaf in zip(names, buffers, like_leaves, strict=True):
        emas = _compute_emas(buffer, state.newest, rates)
        averages.append([_store_ema(name, m, buffer, like_leaf.dtype) for m in emas])
    converted = _state.replace_averages(like_arrays, averages)._replace(step=state.step)
    return _flax.wrap_mutable_leaves(converted, like=like)


@jax.jit
def _compute_emas(
    buffer: RingBuffer, newest: jax.Array, rates: list[jax.Array]
) -> list[jax.Array]:
    """Runs the EMAs over `buffer`, one entry at a time so as not to copy it."""

    def read_gradient(lag: jax.Array) -> jax.Array:
        return read_lags(buffer, newest, lag[None])[0]

    def add_gradient(
        emas: list[jax.Array], lag: jax.Array
    ) -> tuple[list[jax.Array], None]:
        g = read_gradient(lag)
        return [m + rate * (g - m) for rate, m in zip(rates, emas, strict=True)], None

    lags = jnp.arange(len(buffer.values), dtype=jnp.int32)[::-1]
    oldest = read_gradient(lags[0])
    rates = [rate.astype(oldest.dtype) for rate in rates]
    return jax.lax.scan(add_gradient, [rate * oldest for rate in rates], lags[1:])[0]


def _store_ema(
    name: str, ema: jax.Array, buffer: RingBuffer, dtype: np.dtype
) -> jax.Array:
    """Returns `ema` in `dtype`, with the placement of an entry of `buffer`."""
    _state_validation.check_complex_storage(name, buffer.dtype, dtype)
    _check_range(name, ema, buffer.dtype, dtype)
    ema = _array_placement.restore_placement(ema.astype(dtype), like=buffer.values)
    sharding = _array_placement.get_committed_sharding(buffer.values)
    if sharding is None:
        return ema
    return jax.device_put(ema, _array_placement.remove_buffer_axis(sharding))


def _match_params(
    state: HistoryState, like_tree: PyTree, like_leading_axis_count: int
) -> list[str]:
    """Returns each parameter's path and shape, which `like_tree` must share."""

    def describe_params(tree: PyTree, leading_axis_count: int) -> list[str]:
        return [
            f"params{keystr(path)} of shape {leaf.shape[leading_axis_count:]}"
            for path, leaf in tree_leaves_with_path(tree)
        ]

    names = describe_params(state.history, 1)
    like_names = describe_params(like_tree, like_leading_axis_count)
    for name, like_name in zip_longest(names, like_names, fillvalue="no parameter"):
        if name != like_name:
            raise ValueError(
                f"like has {like_name}, where opt_state has {name}. Pass "
                "like=new_tx.init(params), with the same params."
            )
    return names


def _check_range(
    name: str, gradients: jax.Array, old_dtype: np.dtype, new_dtype: np.dtype
) -> None:
    """Raises if a cast to `new_dtype` could do more than round `gradients`."""
    new_info = jnp.finfo(new_dtype)
    if new_info.maxexp >= jnp.finfo(old_dtype).maxexp:
        return
    round_trip = _dtypes.cast_saturating(gradients, new_dtype).astype(gradients.dtype)
    tolerance = float(new_info.eps) * abs(gradients)
    is_out_of_range = jnp.any(abs(round_trip - gradients) > tolerance)
    if isinstance(is_out_of_range, jax.core.Tracer) or is_out_of_range:
        raise ValueError(
            f"like has dtype {new_dtype}, which could overflow or flush to zero the "
            f"{old_dtype} history of {name}. Pass a history_dtype with the range of "
            f"{old_dtype}; 'bfloat16' has that of float32. If all stored values are "
            "in range, call convert_state outside jit, where it can verify them."
        )


_encode_gradients = jax.jit(jax.vmap(_ring_buffer.encode_gradient, in_axes=(None, 0)))
