"""The ring buffer that stores one parameter's gradient history, in plain JAX.

The buffer has `memory_size + 1` entries. Writing the current gradient therefore
overwrites no entry that the weighted sum reads, and no stored gradient is ever moved.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fcgd_optax import _dtypes, _float8
from fcgd_optax._array_placement import allocate_zeros, get_varying_axes
from fcgd_optax._xla_devices import gather_rows


class RingBuffer(NamedTuple):
    """Gradients stacked on a leading axis, with one scale each if they are float8."""

    values: jax.Array
    scales: jax.Array | None

    @property
    def dtype(self) -> np.dtype:
        """The floating-point dtype that determines the range of the gradients."""
        return self.values.dtype if self.scales is None else self.scales.dtype


class SumTerms(NamedTuple):
    """The terms of one weighted sum, which all parameters share.

    Attributes:
        current_weight: The weight of the current gradient.
        buffer_indices: The ring buffer index of each past gradient in the sum.
        past_weights: The weight of each of those past gradients.
    """

    current_weight: jax.Array
    buffer_indices: jax.Array
    past_weights: jax.Array


def allocate_buffer(
    param: jax.Array, buffer_length: int, history_dtype: np.dtype | None
) -> RingBuffer:
    """Returns a ring buffer of zeros whose trailing axes are placed like `param`."""
    dtype = _dtypes.get_storage_dtype(param.dtype, history_dtype)
    values = allocate_zeros(param, dtype, buffer_length)
    if dtype != _dtypes.FLOAT8:
        return RingBuffer(values, None)
    # Under shard_map, `zeros_like` gives the scales the varying axes of `param`.
    scale_dtype = _dtypes.get_accumulation_dtype(param.dtype)
    return RingBuffer(values, jnp.zeros_like(param, scale_dtype, (buffer_length,)))


def get_buffer_indices(
    lags: jax.Array, newest: jax.Array, memory_size: int
) -> jax.Array:
    """Returns the indices of the gradients written `lags` steps before `newest`."""
    return (newest - lags) % (memory_size + 1)


@jax.jit
def write_and_sum(
    buffer: RingBuffer, gradient: jax.Array, newest: jax.Array, terms: SumTerms
) -> tuple[RingBuffer, jax.Array]:
    """Returns `buffer` with `gradient` at index `newest`, and the weighted sum."""
    buffer = jax.tree.map(
        lambda stack, entry: write_entry(stack, entry, newest),
        buffer,
        encode_gradient(buffer, gradient),
    )
    return buffer, compute_weighted_sum(buffer, gradient, terms)


def compute_weighted_sum(
    buffer: RingBuffer, gradient: jax.Array, terms: SumTerms
) -> jax.Array:
    """Returns the weighted sum of `gradient` and the past gradients in `buffer`."""
    current = scale_current_gradient(buffer, gradient, terms)
    past = scale_past_gradients(
        buffer, terms.buffer_indices, terms.past_weights, current.dtype
    )
    return _dtypes.cast_to_update_dtype(current + past.sum(axis=0), gradient)


def encode_gradient(
    buffer: RingBuffer, gradient: jax.Array, reduce_max: _float8.Reduction = jnp.max
) -> RingBuffer:
    """Returns `gradient` as one entry of `buffer`, with no leading axis."""
    values = _dtypes.cast_saturating(gradient, buffer.dtype)
    if buffer.scales is None:
        return RingBuffer(values, None)
    # Under shard_map, the parameter is sharded along the axes on which its values
    # vary and its scales do not. On the other axes, devices hold independent runs.
    varying_axes = get_varying_axes(gradient) & get_varying_axes(buffer.values)
    shard_axes = varying_axes - get_varying_axes(buffer.scales)
    return RingBuffer(*_float8.quantize_gradient(values, shard_axes, reduce_max))


def write_entry(stack: jax.Array, entry: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `stack` with `entry` at `index` of the leading axis."""
    return lax.dynamic_update_index_in_dim(
        stack, entry, index, 0, allow_negative_indices=False
    )


def mask_other_entries(buffer_length: int, index: jax.Array) -> jax.Array:
    """Returns a Boolean vector that is false only at `index`."""
    return jnp.arange(buffer_length, dtype=index.dtype) != index


def select_entry(
    stack: jax.Array, entry: jax.Array, is_unchanged: jax.Array
) -> jax.Array:
    """Returns `stack` with `entry` at each index where `is_unchanged` is false."""
    return jnp.where(jnp.expand_dims(is_unchanged, range(1, stack.ndim)), stack, entry)


def read_gradients(buffer: RingBuffer, indices: jax.Array) -> jax.Array:
    """Returns the gradients at `indices`, stacked, in at least float32."""
    values, scales = jax.tree.map(lambda stack: gather_rows(stack, indices), buffer)
    if scales is None:
        return values.astype(_dtypes.get_accumulation_dtype(values.dtype))
    return _float8.dequantize_gradients(values, scales)


def scale_current_gradient(
    buffer: RingBuffer, gradient: jax.Array, terms: SumTerms
) -> jax.Array:
    """Returns `gradient` times its weight, in the accumulation dtype of the sum."""
    dtype = _dtypes.get_accumulation_dtype(gradient.dtype, buffer.dtype)
    return terms.current_weight.astype(dtype) * gradient.astype(dtype)


def scale_past_gradients(
    buffer: RingBuffer, indices: jax.Array, weights: jax.Array, dtype: np.dtype
) -> jax.Array:
    """Returns the gradients at `indices` times their `weights`, stacked."""
    gradients = read_gradients(buffer, indices).astype(dtype)
    return jnp.expand_dims(weights.astype(dtype), range(1, gradients.ndim)) * gradients
