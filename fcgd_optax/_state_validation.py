"""Validation of a state, and of its consistency with the options and the gradients."""

from types import UnionType
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from fcgd_optax import _dtypes, _flax, _jax_compat, _state
from fcgd_optax._argument_validation import is_typed_key
from fcgd_optax._dtypes import format_dtype
from fcgd_optax._state import (
    EmaState,
    HistoryState,
    ScaleByFcgdFloat8State,
    ScaleByFcgdMultiEmaState,
    State,
)
from fcgd_optax._types import PyTree

_INIT_REMEDY = (
    "Call tx.init on the parameters that the gradients belong to, and restore a "
    "checkpoint with that state as the target."
)
_CONVERT_CALL = "fcgd_optax.convert_state(opt_state, like=tx.init(params))"


def check_argument_order(updates: PyTree, params: PyTree) -> None:
    """Raises if an optimizer state was passed to `update` in another position."""
    for name, value in (("updates", updates), ("params", params)):
        if any(map(_state.is_state, jax.tree.leaves(value, is_leaf=_state.is_state))):
            raise TypeError(
                "Expected the argument order tx.update(updates, state, params); got "
                f"the optimizer state as {name}. Pass the gradients first and the "
                "state second."
            )


def check_update_arguments(
    updates: PyTree, state: Any, params: PyTree, state_type: type | UnionType
) -> None:
    """Runs the checks that must precede the jitted part of `update`."""
    state_classes = get_args(state_type) or (state_type,)
    if not isinstance(state, state_classes):
        check_argument_order(updates, params)
        expected = " or ".join(state_class.__name__ for state_class in state_classes)
        raise TypeError(
            f"Expected state of type {expected}; got {type(state).__name__}. Create "
            "the state with tx.init(params), or restore a checkpoint with "
            "tx.init(params) as the target. To continue from an exact history with "
            f"other options, call {_CONVERT_CALL}."
        )
    check_counters_and_key(state)
    if isinstance(state, ScaleByFcgdFloat8State) and _is_unchecked_shard_map():
        raise ValueError(
            "history_dtype='float8' requires check_vma=True in shard_map; got "
            "check_vma=False, under which a checkpoint would keep the scales of only "
            "one shard. Pass check_vma=True, call update outside the shard_map, or "
            "pass history_dtype='bfloat16'."
        )


def _is_unchecked_shard_map() -> bool:
    """Returns whether the caller is traced by `shard_map(check_vma=False)`."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    if not axes or _jax_compat.get_varying_axes(*map(jax.lax.axis_index, axes)):
        return False
    # pmap does not check either, but it returns the scales of every device.
    return not _jax_compat.is_inside_pmap()


def check_counters_and_key(state: State) -> None:
    """Raises unless `step`, and any `newest` and `key`, have the documented types."""

    def check_field(field: str, shape: tuple[int, ...], kind: str, name: str) -> None:
        array = getattr(state, field)
        if not hasattr(array, "dtype"):
            array = np.asarray(array)
        if array.shape != shape or getattr(array.dtype, "kind", None) != kind:
            raise _make_state_error(field, name, array)

    check_field("step", (), "i", "an int32 scalar")
    if _state.is_history_state(state):
        check_field("newest", (), "i", "an int32 scalar")
        check_field("key", (2,), "u", "uint32 of shape (2,)")


def check_history(state: HistoryState) -> None:
    """Raises unless each ring buffer has a valid dtype, shape and sharding."""
    for values, scales in _state.get_ring_buffers(state):
        value_kind = jnp.inexact if scales is None else jnp.uint8
        if not values.ndim or not jnp.issubdtype(values.dtype, value_kind):
            expected = "stacked floating-point arrays, or uint8 arrays with scales"
            raise _make_state_error("history", expected, values)
        _check_leading_axis_unsharded("history", values)
        if scales is None:
            continue
        shape = values.shape[:1]
        if scales.shape != shape or scales.dtype not in (np.float32, np.float64):
            raise _make_state_error("scales", f"float32 of shape {shape}", scales)
        _check_leading_axis_unsharded("scales", scales)
    for key_data in jax.tree.leaves(state.key):
        _check_leading_axis_unsharded("key", key_data)


def _check_leading_axis_unsharded(field: str, array: jax.Array) -> None:
    """Raises if an Explicit mesh splits axis 0, which the update has to index."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return
    if sharding.shard_shape(array.shape)[0] != array.shape[0]:
        raise ValueError(
            f"state.{field} must not be sharded on axis 0, which is not a parameter "
            f"axis; got {sharding.spec} for shape {array.shape}. Apply sharding rules "
            "to the parameters only, then call jax.device_put(opt_state, "
            "fcgd_optax.state_shardings(tx, params))."
        )


def _make_state_error(
    field: str, expected: str, actual: jax.Array | np.ndarray
) -> ValueError:
    return ValueError(
        f"state.{field} must be {expected}; got {actual.dtype} of shape "
        f"{actual.shape}. The state may have been cast or averaged, stacked for vmap, "
        "or restored with its fields in another order. Restore it with "
        "tx.init(params) as the target, and change its dtype only with "
        "fcgd_optax.convert_state."
    )


def check_history_options(
    state: HistoryState, memory_size: int, history_dtype: np.dtype | None
) -> None:
    """Raises unless `state` was created with this `memory_size` and `history_dtype`."""
    for values in jax.tree.leaves(state.history):
        if len(values) != memory_size + 1:
            raise ValueError(
                f"memory_size is {memory_size}, but the state was created with "
                f"memory_size={len(values) - 1}. Pass that value, or convert the "
                f"state with {_CONVERT_CALL}."
            )
        if history_dtype is None:
            is_compatible = values.itemsize >= 2
        else:
            expected_dtype = _dtypes.get_storage_dtype(values.dtype, history_dtype)
            is_compatible = values.dtype == expected_dtype
        if not is_compatible:
            raise ValueError(
                f"history_dtype is {format_dtype(history_dtype)!r}, but the state's "
                f"history has dtype {format_dtype(values.dtype)}. Convert the state "
                f"with {_CONVERT_CALL}."
            )


def check_ema_memory_size(state: EmaState, memory_size: int) -> None:
    """Raises if the EMAs of `state` have the decay rates of another `memory_size`."""
    if not isinstance(state, ScaleByFcgdMultiEmaState):
        return
    state_memory_size = _state.get_memory_size(state)
    if state_memory_size != memory_size:
        raise ValueError(
            f"memory_size is {memory_size}, but the state was created with "
            f"memory_size={state_memory_size}, whose EMAs have other decay rates. Pass "
            "that value, or create a new state with tx.init(params)."
        )


def canonicalize_params(params: PyTree, requested_dtype: np.dtype | None) -> PyTree:
    """Returns a new tree with a JAX array like each parameter, or `None` for a key."""

    def canonicalize_leaf(param: jax.Array) -> jax.Array | None:
        if is_typed_key(param):
            return None
        if not isinstance(param, jax.Array):
            param = jnp.zeros_like(param)
        if requested_dtype is not None:
            check_complex_storage("A parameter", param.dtype, requested_dtype)
        return param

    return jax.tree.map(canonicalize_leaf, params)


def flatten_gradients(
    updates: PyTree,
    stored: PyTree,
    requested_dtype: np.dtype | None,
    leading_axis_count: int,
) -> list[jax.Array | None]:
    """Returns the validated gradient for each leaf of `stored`.

    Args:
        updates: The gradients. `None` may replace any subtree, as in Equinox.
        stored: The state's arrays, with the structure of the parameters.
        requested_dtype: The storage dtype that the user requested, if any.
        leading_axis_count: How many more axes a stored array has than its parameter.

    Returns:
        One gradient per leaf of `stored`, with `None` where it is missing.
    """
    updates, stored = _flax.unbox_tree(updates), _flax.unbox_tree(stored)
    treedef: Any  # JAX's PyTreeDef is opaque to mypy.
    paths_and_gradients, treedef = jax.tree_util.tree_flatten_with_path(
        updates, is_leaf=lambda node: node is None
    )
    try:
        subtrees = treedef.flatten_up_to(stored)
    except ValueError as error:
        raise ValueError(
            f"updates has the structure {jax.tree.structure(updates)}, but the state "
            f"expects {jax.tree.structure(stored)}. {_INIT_REMEDY}"
        ) from error
    gradients = []
    for (path, gradient), subtree in zip(paths_and_gradients, subtrees, strict=True):
        if gradient is not None:
            name = f"updates{jax.tree_util.keystr(path)}"
            _check_gradient_shape(name, gradient, subtree, leading_axis_count)
            _check_gradient_dtype(name, gradient, subtree.dtype, requested_dtype)
        gradients += [gradient] * len(jax.tree.leaves(subtree))
    return gradients


def _check_gradient_shape(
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


def _check_gradient_dtype(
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
            f"accumulator_dtype. Convert an existing history with {_CONVERT_CALL}."
        )


def check_complex_storage(name: str, dtype: np.dtype, storage_dtype: np.dtype) -> None:
    """Raises if `storage_dtype` would discard the imaginary part of `dtype`."""
    if dtype.kind == "c" and storage_dtype.kind != "c":
        raise ValueError(
            f"{name} has dtype {dtype}, which requires complex storage; got "
            f"{format_dtype(storage_dtype)}, which would discard the imaginary part. "
            "Use complex parameters, with history_dtype=None or accumulator_dtype=None."
        )
