"""The state classes, as specified in docs/api.md, and access to their leaves."""

from typing import NamedTuple, TypeGuard, get_args

import jax
import numpy as np

from fcgd_optax import _flax
from fcgd_optax._dtypes import FLOAT8
from fcgd_optax._ring_buffer import RingBuffer
from fcgd_optax._types import PyTree

# Up to this many lags, the EMA history has one EMA (format 3), and otherwise several.
MAX_SINGLE_EMA_MEMORY_SIZE = 10


class ScaleByFcgdState(NamedTuple):
    """State of `scale_by_fcgd` and `scale_by_history` (format 1).

    Attributes:
        step: Number of updates so far, an int32 that only schedules read. It is not
            named `count`, so that `optax.tree.get(state, "count")` finds Adam's.
        newest: Ring buffer index of the most recent gradient, an int32.
        key: Threefry key data that determined the most recent mask, a uint32[2].
        history: One ring buffer per parameter, of shape
            `(memory_size + 1, *param.shape)`. `past_gradients` reads it in time order.
    """

    step: jax.Array
    newest: jax.Array
    key: jax.Array
    history: PyTree


class ScaleByFcgdFloat8State(NamedTuple):
    """State with `history_dtype="float8"` (format 2).

    Attributes:
        step: Number of updates so far, an int32.
        newest: Ring buffer index of the most recent gradient, an int32.
        key: Threefry key data that determined the most recent mask, a uint32[2].
        history: One ring buffer per parameter, of `float8_e5m2` bits stored as uint8.
        scales: For each parameter, the scale factor of each ring buffer entry.
    """

    step: jax.Array
    newest: jax.Array
    key: jax.Array
    history: PyTree
    scales: PyTree


class ScaleByFcgdEmaState(NamedTuple):
    """State of `scale_by_fcgd_ema` with up to ten lags (format 3).

    Attributes:
        step: Number of updates so far, an int32.
        average: Exponential moving average of the gradients, shaped as the parameters.
    """

    step: jax.Array
    average: PyTree


class ScaleByFcgdMultiEmaState(NamedTuple):
    """State of `scale_by_fcgd_ema` with more than ten lags (format 4).

    Attributes:
        step: Number of updates so far, an int32.
        averages: A dict with one key, such as `"memory_size_1000"`. Its value is a
            tuple of exponential moving averages from fastest to slowest, each shaped as
            the parameters. The memory size determines their decay rates, and the key
            makes it part of the pytree structure, where it is known under `jit`.
    """

    step: jax.Array
    averages: dict[str, tuple[PyTree, ...]]


HistoryState = ScaleByFcgdState | ScaleByFcgdFloat8State
EmaState = ScaleByFcgdEmaState | ScaleByFcgdMultiEmaState
State = HistoryState | EmaState

# A pickle stores its class's module, so new pickles name the public package. Pickles
# of format 1 name `_transform` and those of format 2 name this module.
for _state_class in get_args(State):
    _state_class.__module__ = "fcgd_optax"


def is_state(node: object) -> TypeGuard[State]:
    return isinstance(node, State)


def is_history_state(node: object) -> TypeGuard[HistoryState]:
    return isinstance(node, HistoryState)


def get_ring_buffers(state: HistoryState) -> list[RingBuffer]:
    """Returns the ring buffer of each parameter, in the order of the tree's leaves."""
    values = jax.tree.leaves(state.history)
    if isinstance(state, ScaleByFcgdState):
        return [RingBuffer(stack, None) for stack in values]
    scales = jax.tree.leaves(state.scales)
    return [RingBuffer(*pair) for pair in zip(values, scales, strict=True)]


def replace_ring_buffers(
    state: HistoryState, buffers: list[RingBuffer], history_dtype: np.dtype | None
) -> HistoryState:
    """Returns `state` with `buffers`, in the state class for `history_dtype`."""
    history = replace_leaves(state.history, [buffer.values for buffer in buffers])
    if history_dtype != FLOAT8:
        return ScaleByFcgdState(state.step, state.newest, state.key, history)
    scales = replace_leaves(
        _flax.unbox_tree(history), [buffer.scales for buffer in buffers]
    )
    return ScaleByFcgdFloat8State(state.step, state.newest, state.key, history, scales)


def format_averages_key(memory_size: int) -> str:
    return f"memory_size_{memory_size}"


def get_memory_size(state: ScaleByFcgdMultiEmaState) -> int:
    """Inverts `format_averages_key` for the key of `state.averages`."""
    (key,) = state.averages
    return int(key.removeprefix("memory_size_"))


def get_average_trees(state: EmaState) -> tuple[PyTree, ...]:
    """Returns each EMA, as a pytree with the structure of the parameters."""
    if isinstance(state, ScaleByFcgdEmaState):
        return (state.average,)
    (trees,) = state.averages.values()
    return trees


def replace_averages(state: EmaState, averages: list[list[jax.Array]]) -> EmaState:
    """Returns `state` with `averages[i][k]` as EMA `k` of parameter `i`."""
    trees = tuple(
        replace_leaves(tree, [param_averages[k] for param_averages in averages])
        for k, tree in enumerate(get_average_trees(state))
    )
    if isinstance(state, ScaleByFcgdEmaState):
        return state._replace(average=trees[0])
    return state._replace(averages=dict.fromkeys(state.averages, trees))


def replace_leaves(tree: PyTree, leaves: list) -> PyTree:
    """Returns a pytree with the structure of `tree` and the given `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
