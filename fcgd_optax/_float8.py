"""Quantization to `float8_e5m2`, with one scale for each stored gradient.

A `float8_e5m2` is the upper byte of a float16, so both directions convert through
float16 and shift its bits. On a CPU, `astype` to or from `float8_e5m2` is slower than
that. It also rounds once instead of twice, so it would store other bytes than state
format 2 does for about one element in 500.
"""

from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax

# The scale maps a gradient's largest magnitude to this value, which is the largest
# power of two in float8_e5m2.
_MAX_SCALED_MAGNITUDE = 2.0**15
_FLOAT8_NAN_BITS = 0x7E
_FLOAT16_INFINITY_BITS = 0x7C00

type Reduction = Callable[[jax.Array], jax.Array]


def quantize_gradient(
    gradient: jax.Array, shard_axes: frozenset[str], reduce_max: Reduction
) -> tuple[jax.Array, jax.Array]:
    """Returns `gradient` as uint8 values and a scale shared across `shard_axes`."""
    gradient = _forbid_differentiation(gradient)
    magnitudes = jnp.where(jnp.isfinite(gradient), abs(gradient), 0)
    max_magnitude = reduce_max(magnitudes) if magnitudes.size else magnitudes.sum()
    if shard_axes:
        max_magnitude = lax.pmax(max_magnitude, tuple(sorted(shard_axes)))
    min_scale = jnp.finfo(gradient.dtype).tiny
    scale = jnp.maximum(max_magnitude / _MAX_SCALED_MAGNITUDE, min_scale)
    bits = lax.bitcast_convert_type((gradient / scale).astype(jnp.float16), jnp.uint16)
    rounded = (bits + 0x7F + (bits >> 8 & 1)) >> 8  # To nearest, with ties to even.
    is_nan = bits & 0x7FFF > _FLOAT16_INFINITY_BITS
    return jnp.where(is_nan, _FLOAT8_NAN_BITS, rounded).astype(jnp.uint8), scale


def dequantize_gradients(quantized: jax.Array, scales: jax.Array) -> jax.Array:
    """Returns stacked gradients. A scale of 0 gives zeros, even for NaN bytes."""
    scales = jnp.expand_dims(scales, range(1, quantized.ndim))
    bits = quantized.astype(jnp.uint16) * ((scales != 0).astype(jnp.uint16) << 8)
    return lax.bitcast_convert_type(bits, jnp.float16).astype(scales.dtype) * scales


@jax.custom_jvp
def _forbid_differentiation(gradient: jax.Array) -> jax.Array:
    """Returns `gradient`. JAX would differentiate the uint8 values as constants."""
    return gradient


@_forbid_differentiation.defjvp
def _raise_differentiation_error(primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        "Expected a floating-point history when differentiating with respect to past "
        "gradients; got history_dtype='float8', which stores integers. Pass "
        "history_dtype='bfloat16' or None, or apply jax.lax.stop_gradient to the "
        "gradients."
    )
