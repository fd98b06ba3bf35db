"""Validation of arguments. A traced value is validated by shape and dtype only."""

import reprlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fcgd_optax._dtypes import FLOAT8, is_typed_key
from fcgd_optax._state import MAX_SINGLE_EMA_MEMORY_SIZE
from fcgd_optax._types import ScalarOrSchedule, VectorLike

DEFAULT_MEMORY_SIZE = 10
MAX_MEMORY_SIZE = 2**20


def check_alpha(alpha: ArrayLike, *, is_scheduled: bool = False) -> None:
    """Raises unless `alpha` is a real scalar in (0, 1], or 0 if from a schedule."""
    array = _convert_to_numeric_array(alpha)
    expectation = "alpha must be one number in (0, 1]"
    if array is None or array.dtype == bool:
        raise TypeError(
            f"{expectation}; got {alpha!r}. Pass a float such as 0.9. Only the "
            "function that creates an optimizer or transformation accepts a schedule."
            + _format_per_layer_hint("alpha", alpha)
        )
    if array.ndim:
        raise ValueError(
            f"{expectation}; got {alpha!r} of shape {array.shape}. To run several "
            "values in parallel, use jax.vmap. To give each layer its own alpha, use "
            "optax.partition."
        )
    if isinstance(alpha, jax.core.Tracer):
        return
    # optax.inject_hyperparams passes a schedule's value as an array, in the dtype of
    # the parameters, which may be complex.
    allows_zero = is_scheduled or isinstance(alpha, jax.Array)
    number = complex(np.asarray(alpha))
    is_in_range = 0 < number.real <= 1 or (allows_zero and number == 0)
    if number.imag or not is_in_range:
        raise ValueError(
            f"alpha must be in (0, 1]; got {alpha}. Pass 1 to ignore past gradients, "
            "or a smaller value to give them more weight. For any other alpha, pass "
            "its weights to scale_by_history."
        )


def parse_alpha_source(
    factory_alpha: ScalarOrSchedule | None, update_alpha: ArrayLike | None
) -> ScalarOrSchedule:
    """Returns whichever alpha is not `None`, and raises unless exactly one is."""
    if factory_alpha is not None and update_alpha is not None:
        raise ValueError(
            f"Expected alpha from one source; got update(..., alpha={update_alpha}) "
            f"for a transformation that was created with alpha={factory_alpha}. To "
            "pass alpha to update, create the transformation with alpha=None. If the "
            "argument is meant for another member of a chain, replace this "
            "transformation with optax.GradientTransformation(tx.init, tx.update), "
            "which receives no extra arguments."
        )
    if factory_alpha is not None:
        return factory_alpha
    if update_alpha is None:
        raise ValueError(
            "Expected update(..., alpha=value), because the transformation was created "
            "with alpha=None; got no alpha. If you passed one, an Optax wrapper "
            "discarded it: chain, apply_if_finite, masked, partition and "
            "inject_hyperparams forward no extra arguments to an optax.MultiSteps or "
            "to a plain optax.GradientTransformation. Make optax.MultiSteps the "
            "outermost wrapper, or replace it with "
            "optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)."
        )
    check_alpha(update_alpha)
    return update_alpha


def parse_weights(weights: VectorLike | None, *, check_values: bool) -> jax.Array:
    """Returns `weights` as a real vector, which is a NumPy array where possible."""
    vector = _convert_to_numeric_array(weights)
    if vector is None or vector.ndim != 1 or not 0 < len(vector) - 1 <= MAX_MEMORY_SIZE:
        raise ValueError(
            f"weights must be a vector of 2 to {MAX_MEMORY_SIZE + 1} numbers; got "
            f"{reprlib.repr(weights)} of shape {np.shape(vector)}. List the weight of "
            "the current gradient and then that of each lag, as in [1, 0.5]."
            + _format_per_layer_hint("weights", weights)
        )
    with np.errstate(over="ignore"):
        real_vector = vector.real.astype(jnp.result_type(float))
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (vector, real_vector))
    if check_values and not is_traced:
        is_invalid = ~np.isfinite(real_vector) | (np.imag(vector) != 0)
        if is_invalid.any():
            lag = is_invalid.argmax()
            raise ValueError(
                f"weights must be real and finite in {real_vector.dtype}; got "
                f"{vector[lag]} at lag {lag}. Correct that weight, or set it to 0."
            )
    return real_vector


def parse_lag_mask(mask: VectorLike, memory_size: int) -> jax.Array:
    """Returns the result of a `lag_mask` function as a vector."""
    vector = _convert_to_numeric_array(mask)
    if vector is None or vector.shape != (memory_size,) or jnp.iscomplexobj(vector):
        raise ValueError(
            f"lag_mask must return real numbers of shape ({memory_size},); got "
            f"{reprlib.repr(mask)}. Return one for each past gradient."
        )
    return vector


def parse_int(name: str, value: int, minimum: int, maximum: int) -> int:
    """Returns the argument `name` as a Python int in `[minimum, maximum]`."""
    message = f"{name} must be a Python int from {minimum} to {maximum}; got {value!r}."
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(
            f"{message} Pass an int that is known at compile time."
            + _format_static_args_hint(name, value)
            + _format_per_layer_hint(name, value)
        )
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{message} Pass a value in that range.")
    return int(value)


def parse_memory_size(memory_size: int | None) -> int:
    if memory_size is None:
        return DEFAULT_MEMORY_SIZE
    return parse_int("memory_size", memory_size, 1, MAX_MEMORY_SIZE)


def check_perturb(perturb: bool) -> None:
    if not isinstance(perturb, bool | np.bool_):
        raise TypeError(
            f"perturb must be True or False; got {perturb!r}. Pass True to mask one "
            "past gradient on each update, or False to keep all of them."
            + _format_per_layer_hint("perturb", perturb)
        )


def parse_history_dtype(value: DTypeLike | None) -> np.dtype | None:
    """Returns the storage dtype of a ring buffer, or `None` for the default."""
    if isinstance(value, str) and value == "float8":
        return FLOAT8
    return _parse_float_dtype("history_dtype", value, alternatives="None, 'float8'")


def parse_ema_dtype(
    name: str, value: DTypeLike | None, memory_size: int
) -> np.dtype | None:
    """Returns the storage dtype of the EMAs, or `None` for the default."""
    dtype = _parse_float_dtype(name, value, alternatives="None")
    if dtype is None or memory_size <= MAX_SINGLE_EMA_MEMORY_SIZE:
        return dtype
    if jnp.finfo(dtype).bits < 32:
        raise ValueError(
            f"{name} must have at least 32 bits for an EMA history of more than "
            f"{MAX_SINGLE_EMA_MEMORY_SIZE} lags; got {value!r} with "
            f"memory_size={memory_size}. In 16 bits a slow EMA stalls, because its "
            "increments are rounded to zero. Pass None or 'float32'."
        )
    return dtype


def _parse_float_dtype(
    name: str, value: DTypeLike | None, alternatives: str
) -> np.dtype | None:
    """Returns the argument `name` as a dtype of at least 16 bits, or `None`."""
    if value is None:
        return None
    if _is_float_dtype(value):
        return jax.dtypes.canonicalize_dtype(value)
    raise ValueError(
        f"{name} must be {alternatives} or a floating-point dtype of at least 16 bits, "
        f"such as 'bfloat16'; got {value!r}. Pass one of those."
        + _format_static_args_hint(name, value)
        + _format_per_layer_hint(name, value)
    )


def check_decay_rate(name: str, value: ArrayLike) -> None:
    _check_scalar_range(name, value, limit=1, example=0.9)


def check_nonnegative(name: str, value: ArrayLike) -> None:
    _check_scalar_range(name, value, limit=np.inf, example=0.001)


def _check_scalar_range(name: str, value: Any, limit: float, example: float) -> None:
    """Raises unless the argument `name` is a real scalar in `[0, limit)`."""
    message = (
        f"{name} must be one number in [0, {limit}); got {value!r}. Pass the value "
        f"that was tuned for the base optimizer, as a float such as {example}."
    )
    array = _convert_to_numeric_array(value)
    if array is None or array.ndim or array.dtype.kind in "bc":
        raise TypeError(message)
    if not isinstance(value, jax.core.Tracer) and not 0 <= np.asarray(value) < limit:
        raise ValueError(message)


def check_key(key: ArrayLike) -> None:
    """Raises unless `key` is one integer seed, typed key or legacy key."""
    if isinstance(key, Integral) and not isinstance(key, bool):
        if not 0 <= int(key) < 2**32:
            raise ValueError(f"key must be in [0, 2**32); got {key}. Pass key % 2**32.")
        return
    shape, dtype = getattr(key, "shape", None), getattr(key, "dtype", bool)
    is_scalar = shape == () and (is_typed_key(key) or jnp.issubdtype(dtype, np.integer))
    is_key_data = shape in ((1,), (2,), (4,)) and dtype == jnp.uint32
    if not is_scalar and not is_key_data:
        raise TypeError(
            f"key must be one int, jax.random.key or jax.random.PRNGKey; got {key!r}. "
            "Pass a seed such as 0. To run several keys in parallel, use jax.vmap."
            + _format_per_layer_hint("key", key)
        )


def _is_float_dtype(value: DTypeLike) -> bool:
    if isinstance(value, jax.Array):  # jnp.dtype would return the array's own dtype.
        return False
    try:
        return jnp.finfo(jnp.dtype(value)).bits >= 16
    except (TypeError, ValueError):
        return False


def _convert_to_numeric_array(value: Any) -> Any:
    """Returns `value` as an array of numbers or Booleans, or else `None`."""
    has_jax_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    try:
        array = jnp.asarray(value) if has_jax_array else np.asarray(value)
    except (TypeError, ValueError):
        return None
    is_numeric = jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    return array if is_numeric else None


def _format_static_args_hint(name: str, value: object) -> str:
    """Returns a remedy if `optax.inject_hyperparams` may have made `value` an array."""
    if isinstance(value, jax.Array):
        return (
            f" Under optax.inject_hyperparams, add static_args='{name}'. If a trainer "
            "calls inject_hyperparams for you, give it a wrapper function that takes "
            "only the learning rate, such as lambda learning_rate: "
            f"fcadam(learning_rate, {name}=...)."
        )
    return ""


def _format_per_layer_hint(name: str, value: object) -> str:
    """Returns a remedy if `value` appears to hold one value per layer."""
    is_container = not jax.tree_util.all_leaves([value]) and value is not None
    if isinstance(value, Mapping) or (is_container and not isinstance(value, list)):
        return (
            f" To give each layer its own {name}, create one transformation per layer "
            "and combine them with optax.partition."
        )
    return ""
