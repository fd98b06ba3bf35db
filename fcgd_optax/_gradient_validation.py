"""Validation of gradients against the arrays in which a state stores them."""

import jax
import numpy as np

from fcgd_optax import _dtypes
from fcgd_optax._dtypes import format_dtype
from fcgd_optax._state_validation import CONVERT_CALL
from fcgd_optax._types import PyTree

_INIT_REMEDY = (
    "Call tx.init on the parameters that the gradients belong to, and restore a "
    "checkpoint with that state as the target."
)


def make_structure_error(updates: PyTree, stored: PyTree) -> ValueError:
    return ValueError(
        f"updates has the structure {jax.tree.structure(updates)}, but the state "
        f"expects {jax.tree.structure(stored)}. {_INIT_REMEDY}"
    )


def check_gradient_shape(
    name: str, gradient: jax.Array, stored: PyTree, leading_axis_count: int
) -> None:
    shape = jax.typeof(gradient).shape
    if not hasattr(stored, "shape"):
        raise ValueError(
            f"{name} is an array of shape {shape}, but the state expects the "
            f"structure {jax.tree.structure(stored)}. {_INIT_REMEDY}"
        )
    expected_shape = stored.shape[leading_axis_count:]
    if shape != expected_shape:
        raise ValueError(
            f"{name} has shape {shape}, but the state expects shape {expected_shape}. "
            f"{_INIT_REMEDY}"
        )


def check_gradient_dtype(
    name: str,
    gradient: jax.Array,
    storage_dtype: np.dtype,
    requested_dtype: np.dtype | None,
) -> None:
    gradient_type = jax.typeof(gradient)
    if gradient_type.dtype == jax.dtypes.float0:
        raise TypeError(
            f"{name} must have a numeric dtype; got float0, which jax.grad returns for "
            "an integer parameter. Make the parameter a float, or exclude it with "
            "optax.partition."
        )
    check_complex_storage(name, gradient_type.dtype, storage_dtype)
    float16 = np.dtype(np.float16)
    if requested_dtype is None or requested_dtype != float16:
        return
    if _dtypes.promote_for_range(float16, gradient_type) != float16:
        raise ValueError(
            f"The storage dtype 'float16' requires float16 gradients; got {name} of "
            f"dtype {gradient_type.dtype}, which could overflow or underflow. Pass "
            "'bfloat16', which has the same size, as history_dtype or "
            f"accumulator_dtype. Convert an existing history with {CONVERT_CALL}."
        )


def check_complex_storage(name: str, dtype: np.dtype, storage_dtype: np.dtype) -> None:
    """Raises if `storage_dtype` would discard the imaginary part of `dtype`."""
    if dtype.kind == "c" and storage_dtype.kind != "c":
        raise ValueError(
            f"{name} has dtype {dtype}, which requires complex storage; got "
            f"{format_dtype(storage_dtype)}, which would discard the imaginary part. "
            "Use complex parameters, with history_dtype=None or accumulator_dtype=None."
        )
