"""Selection of storage, accumulation and update dtypes, so that no value overflows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# State format 2 stores the quantized values of history_dtype="float8" as bytes.
FLOAT8 = np.dtype(np.uint8)


def is_typed_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def format_dtype(dtype: np.dtype | None) -> str | None:
    """Returns `dtype` as a user would pass it in `history_dtype`."""
    if dtype is None:
        return None
    return "float8" if dtype == FLOAT8 else dtype.name


def get_storage_dtype(
    param_dtype: np.dtype, requested_dtype: np.dtype | None
) -> np.dtype:
    """Returns the dtype in which the state stores the gradients of a parameter."""
    if requested_dtype is None:
        if param_dtype == jnp.bfloat16:
            return param_dtype
        return get_accumulation_dtype(param_dtype)
    if requested_dtype == FLOAT8 or jnp.issubdtype(param_dtype, jnp.complexfloating):
        return requested_dtype
    # A real parameter needs only the real part of a complex `requested_dtype`.
    return jnp.finfo(requested_dtype).dtype


def promote_for_range(storage_dtype: np.dtype, gradient: jax.Array) -> np.dtype:
    """Returns `storage_dtype`, promoted if `gradient`'s dtype has a larger range."""
    if jnp.issubdtype(gradient.dtype, jnp.inexact) and not gradient.weak_type:
        gradient_dtype = gradient.dtype
    else:
        gradient_dtype = np.dtype(np.float32)
    if jnp.finfo(storage_dtype).maxexp >= jnp.finfo(gradient_dtype).maxexp:
        return storage_dtype
    return get_accumulation_dtype(storage_dtype, gradient_dtype)


def get_accumulation_dtype(*dtypes: np.dtype) -> np.dtype:
    """Returns the dtype, at least float32, in which values of `dtypes` are summed."""
    float_dtypes = map(_promote_to_float, dtypes)
    high_precision = [dtype for dtype in float_dtypes if jnp.finfo(dtype).bits >= 32]
    return np.result_type(np.float32, *high_precision)


def cast_saturating(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts `array` to `dtype`, clipping finite real values to the range of `dtype`."""
    max_value = float(jnp.finfo(dtype).max)
    is_real_float = jnp.issubdtype(array.dtype, jnp.floating)
    if is_real_float and float(jnp.finfo(array.dtype).max) > max_value:
        is_infinite = jnp.isinf(array)
        array = jnp.where(is_infinite, array, jnp.clip(array, -max_value, max_value))
    return array.astype(dtype)


def cast_to_update_dtype(weighted_sum: jax.Array, gradient: jax.Array) -> jax.Array:
    """Casts `weighted_sum` to `gradient`'s dtype, but keeps an imaginary part."""
    if jnp.iscomplexobj(weighted_sum) and not jnp.iscomplexobj(gradient):
        return weighted_sum
    return cast_saturating(weighted_sum, _promote_to_float(gradient.dtype))


def _promote_to_float(dtype: np.dtype) -> np.dtype:
    """Maps integer dtypes, which would truncate a sum, to the default float dtype."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(float)
