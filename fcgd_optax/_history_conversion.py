"""Converts one gradient history to another format, or creates an empty one."""

import functools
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
    _gradient_validation,
    _ring_buffer,
    _state,
    _state_sharding,
    _state_validation,
    _weights,
)
from fcgd_optax._ring_buffer import RingBuffer
from fcgd_optax._state import (
    EmaState,
    HistoryState,
    ScaleByFcgdEmaState,
    ScaleByFcgdFloat8State,
    ScaleByFcgdMultiEmaState,
    State,
)
from fcgd_optax._types import PyTree


def unwrap_state[S: State](state: S) -> S:
    """Validates `state`, and replaces its boxes and references with plain arrays."""
    state = _flax.read_arrays(state)
    _state_validation.check_metadata_fields(state)
    if _state.is_history_state(state):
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


def convert_history(wrapped_state: State, wrapped_like: State) -> State:
    """Returns `wrapped_state` in the format, dtype and boxes of `wrapped_like`."""
    state, like = unwrap_state(wrapped_state), unwrap_state(wrapped_like)
    names = _match_params(state, like)
    converted: State
    if not isinstance(state, HistoryState):
        converted = _convert_emas(names, state, like)
    elif isinstance(like, HistoryState):
        converted = _convert_ring_buffers(names, state, like)
    else:
        converted = _convert_ring_buffers_to_emas(names, state, like)
    return _flax.wrap_mutable_leaves(converted, like=wrapped_like)


def make_empty_history(wrapped_like: State, neighbors: PyTree) -> State:
    """Returns an empty history with the format and the key of `wrapped_like`.

    Each array is sharded as its parameter's state in `neighbors`, such as Adam's first
    moment, or otherwise as in `wrapped_like`.
    """
    like = unwrap_state(wrapped_like)
    # The arrays that `init` returned are reused, so that there is never a second copy.
    is_abstract = isinstance(like.step, jax.ShapeDtypeStruct | jax.core.Tracer)
    is_empty = not is_abstract and like.step == 0

    def make_zeros(array: jax.Array, sharding: jax.NamedSharding | None) -> jax.Array:
        if is_empty:
            return array if sharding is None else jax.device_put(array, sharding)
        if sharding is not None or isinstance(array, jax.ShapeDtypeStruct):
            return jnp.zeros_like(array, device=sharding)
        return _array_placement.allocate_zeros(array, array.dtype)

    def clear_tree(tree: PyTree) -> PyTree:
        has_buffer_axis = _state.is_history_state(like)
        shardings = _state_sharding.infer_shardings(tree, neighbors, has_buffer_axis)
        leaves = map(make_zeros, jax.tree.leaves(tree), shardings)
        return _state.replace_leaves(tree, list(leaves))

    zero = functools.partial(jnp.zeros, [], jnp.int32)
    fields: list[PyTree]  # The leaves of the state, in order.
    if isinstance(like, HistoryState):
        scales = jax.tree.map(jnp.zeros_like, getattr(like, "scales", None))
        fields = [zero(), zero(), like.key, clear_tree(like.history), scales]
    else:
        fields = [zero(), *map(clear_tree, _state.get_average_trees(like))]
    return _flax.wrap_mutable_leaves(fields, like=wrapped_like)


def _convert_ring_buffers(
    names: list[str], state: HistoryState, like: HistoryState
) -> HistoryState:
    """Returns `state` with the buffer length and the dtype of `like`."""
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
    return _state.replace_ring_buffers(state, buffers, history_dtype)


def _convert_buffer(
    name: str, buffer: RingBuffer, like: RingBuffer, newest: jax.Array
) -> RingBuffer:
    """Returns `buffer` with the length and dtype of `like`, and the same sharding."""
    _gradient_validation.check_complex_storage(name, buffer.dtype, like.values.dtype)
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


def _convert_ring_buffers_to_emas(
    names: list[str], state: HistoryState, like: EmaState
) -> EmaState:
    """Returns the EMAs of the stored gradients, in the dtypes of `like`."""
    if isinstance(like, ScaleByFcgdEmaState):
        # The rate of a single EMA depends on alpha and memory_size, which neither state
        # stores. For the default of ten lags it varies only from 0.25 to 0.45.
        rates = [1 / _weights.compute_mean_lag(alpha=0.5, memory_size=10)]
    else:
        rates = list(
            _ema_coefficients.compute_fixed_rates(_state.get_memory_size(like))
        )
    buffers = _state.get_ring_buffers(state)
    like_leaves = jax.tree.leaves(_state.get_average_trees(like)[0])
    averages = []
    for name, buffer, like_leaf in zip(names, buffers, like_leaves, strict=True):
        emas = _compute_emas(buffer, state.newest, rates)
        averages.append([_store_ema(name, m, buffer, like_leaf.dtype) for m in emas])
    return _state.replace_averages(like, averages)._replace(step=state.step)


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
    _gradient_validation.check_complex_storage(name, buffer.dtype, dtype)
    _check_range(name, ema, buffer.dtype, dtype)
    ema = _array_placement.restore_placement(ema.astype(dtype), like=buffer.values)
    sharding = _array_placement.get_committed_sharding(buffer.values)
    if sharding is None:
        return ema
    return jax.device_put(ema, _array_placement.remove_buffer_axis(sharding))


def _convert_emas(names: list[str], state: EmaState, like: State) -> EmaState:
    """Returns `state` in the dtypes of `like`, which must have the same EMAs."""

    def describe_format(state: State) -> str:
        if isinstance(state, ScaleByFcgdMultiEmaState):
            return f"EMAs for memory_size={_state.get_memory_size(state)}"
        return "an exact history" if _state.is_history_state(state) else "a single EMA"

    def cast_ema(name: str, ema: jax.Array, dtype: np.dtype) -> jax.Array:
        _gradient_validation.check_complex_storage(name, ema.dtype, dtype)
        _check_range(name, ema, ema.dtype, dtype)
        return ema if ema.dtype == dtype else ema.astype(dtype)

    if describe_format(state) != describe_format(like):
        raise ValueError(
            "opt_state must have an exact history to convert from; got "
            f"{describe_format(state)} from scale_by_fcgd_ema, where like has "
            f"{describe_format(like)}. {_state_validation.EMA_REMEDY}"
        )
    assert isinstance(like, EmaState)
    like_leaves = jax.tree.leaves(_state.get_average_trees(like)[0])
    leaves = zip(*map(jax.tree.leaves, _state.get_average_trees(state)), strict=True)
    averages = [
        [cast_ema(name, ema, like_leaf.dtype) for ema in emas]
        for name, emas, like_leaf in zip(names, leaves, like_leaves, strict=True)
    ]
    return _state.replace_averages(state, averages)


def _match_params(state: State, like: State) -> list[str]:
    """Returns each parameter's path and shape, which `like` must share."""

    def describe_params(state: State) -> list[str]:
        if isinstance(state, HistoryState):
            tree, leading_axis_count = state.history, 1
        else:
            tree, leading_axis_count = _state.get_average_trees(state)[0], 0
        return [
            f"params{keystr(path)} of shape {leaf.shape[leading_axis_count:]}"
            for path, leaf in tree_leaves_with_path(tree)
        ]

    names, like_names = describe_params(state), describe_params(like)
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
