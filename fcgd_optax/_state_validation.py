"""Validation of a state, and of its consistency with the options."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from fcgd_optax import _dtypes, _jax_compat, _state
from fcgd_optax._array_placement import get_varying_axes
from fcgd_optax._dtypes import format_dtype
from fcgd_optax._state import (
    EmaState,
    HistoryState,
    ScaleByFcgdFloat8State,
    ScaleByFcgdMultiEmaState,
    State,
)
from fcgd_optax._types import PyTree

CONVERT_CALL = (
    "fcgd_optax.convert_state(opt_state, like=tx.init(params)); for a TrainState or an "
    "nnx.Optimizer, pass the whole object, and a new one as like"
)
EMA_REMEDY = (
    "Past gradients cannot be recovered from EMAs. Continue with the options that "
    "created the state. To restart only the history, call fcgd_optax.convert_state "
    "twice: first to the base optimizer's state, and then to the new state."
)


def check_chain_state(updates: PyTree, state: Any, params: PyTree) -> None:
    """Raises unless `state` is a pair, before `optax.chain` raises without a remedy."""
    if not isinstance(state, tuple | list) or len(state) != 2:
        _check_argument_order(updates, params)
        raise _make_state_type_error("(history_state, base_optimizer_state)", state)


def _make_state_type_error(expected: str, state: Any) -> TypeError:
    remedy = (
        "To continue from the state of the base optimizer, such as optax.adam, or from "
        f"an exact history with other options, call {CONVERT_CALL}."
    )
    actual = type(state).__name__
    if type(state) is tuple:
        actual = f"({', '.join(type(member).__name__ for member in state)})"
    return TypeError(
        f"Expected state of type {expected}; got {actual}. Create the state with "
        "tx.init(params), or restore a checkpoint with tx.init(params) as the target. "
        + (EMA_REMEDY if isinstance(state, EmaState) else remedy)
    )


def _check_argument_order(updates: PyTree, params: PyTree) -> None:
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
        _check_argument_order(updates, params)
        expected = " or ".join(state_class.__name__ for state_class in state_classes)
        raise _make_state_type_error(expected, state)
    check_metadata_fields(state)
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
    if not axes or get_varying_axes(*map(jax.lax.axis_index, axes)):
        return False
    # pmap does not check either, but it returns the scales of every device.
    return not _jax_compat.is_inside_pmap()


def check_metadata_fields(state: State) -> None:
    """Raises unless `step`, and any `newest`, `key` and `memory_size`, are valid."""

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
    if isinstance(state, ScaleByFcgdMultiEmaState) and len(state.averages) != 1:
        raise ValueError(
            f"state.averages must hold the EMAs of one memory_size; got the keys "
            f"{list(state.averages)}, as after nnx.update with the state of another "
            "memory_size. Create the optimizer with the memory_size of that state."
        )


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
                f"state with {CONVERT_CALL}."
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
                f"with {CONVERT_CALL}."
            )


def check_not_serialized(name: str, tree: PyTree) -> None:
    """Raises if `tree` has a state whose class was replaced by a plain mapping."""
    field_sets = [set(state_class._fields) for state_class in get_args(State)]

    def is_serialized_state(node: object) -> bool:
        return isinstance(node, Mapping) and set(node) in field_sets

    if any(map(is_serialized_state, jax.tree.leaves(tree, is_serialized_state))):
        raise ValueError(
            f"{name} must contain the state objects that tx.init returns; got a "
            f"{type(tree).__name__} in which they are plain mappings, as in "
            "nnx.state(optimizer) or a checkpoint restored without a target. In NNX, "
            "call nnx.update(optimizer, state) and pass the optimizer or its "
            "opt_state. Otherwise, restore the checkpoint with tx.init(params) as the "
            "target."
        )


def check_ema_memory_size(state: EmaState, memory_size: int) -> None:
    """Raises if the EMAs of `state` have the decay rates of another `memory_size`."""
    if not isinstance(state, ScaleByFcgdMultiEmaState):
        return
    state_memory_size = _state.get_memory_size(state)
    if state_memory_size != memory_size:
        raise ValueError(
            f"memory_size is {memory_size}, but the state was created with "
            f"memory_size={state_memory_size}, whose EMAs have other decay rates. "
            + EMA_REMEDY
        )
