"""`past_gradients` and `convert_state`, which act on whole optimizer states."""

import re

import jax
import jax.numpy as jnp
from jax.tree_util import keystr, tree_leaves_with_path

from fcgd_optax import _flax, _state
from fcgd_optax._history_conversion import (
    convert_history,
    convert_history_to_emas,
    read_lags,
    unwrap_state,
)
from fcgd_optax._state import (
    HistoryState,
    ScaleByFcgdMultiEmaState,
    State,
    is_history_state,
)
from fcgd_optax._types import PyTree


def past_gradients(opt_state: PyTree) -> PyTree:
    """Returns the past gradients that the next update will sum, newest first.

    Args:
        opt_state: The state of any chain or wrapper that contains one exact history.
            In Flax, this is the `opt_state` attribute of a `TrainState` or an
            `nnx.Optimizer`. EMA states are not supported.

    Returns:
        A pytree with the structure of the parameters. Each leaf has the shape
        `(memory_size, *param.shape)` and at least 32 bits. Row `j - 1` is the gradient
        at lag `j`, or zero if fewer than `j` updates have run. The leaves keep the
        state's Flax wrappers, which `nnx.as_pure` removes in NNX.

    Raises:
        ValueError: If `opt_state` contains no gradient history, or more than one.

    Examples:
        >>> from fcgd_optax import fcadam, past_gradients
        >>> tx = fcadam(0.1, memory_size=3)
        >>> _, state = tx.update(2.0, tx.init(0.0))
        >>> past_gradients(state).tolist()
        [2.0, 0.0, 0.0]
    """
    states = {
        path: state
        for path, state in _find_states("opt_state", opt_state).items()
        if is_history_state(state)
    }
    if not states:
        raise ValueError(
            "opt_state must contain an exact gradient history; got the state of "
            "scale_by_fcgd_ema, which stores no past gradients. Use scale_by_fcgd or "
            "history='exact', or read the moving averages from the state directly."
        )
    if len(states) > 1:
        raise ValueError(
            f"opt_state must contain one gradient history; got {len(states)} "
            f"histories, at {', '.join(states)}. Pass one of those."
        )
    (wrapped_state,) = states.values()
    state = unwrap_state(wrapped_state)
    gradients = []
    for buffer in _state.get_ring_buffers(state):
        lags = jnp.arange(len(buffer.values) - 1, dtype=jnp.int32)
        gradients.append(read_lags(buffer, state.newest, lags))
    return _state.replace_leaves(wrapped_state.history, gradients)


def convert_state[OptState](opt_state: OptState, like: PyTree) -> OptState:
    """Converts an exact history to another `memory_size` or dtype, or to EMAs.

    The most recent gradients are kept in order, and lags that were never stored are
    zero. EMAs are initialized as if they had received only the stored gradients. The
    step, the key, the shardings and the states of other transformations, such as Adam's
    moments, are unchanged.

    A conversion to `"float8"` scales each leaf of each gradient by its largest element,
    and rounds elements below 2**-32 times that to zero, without an error.

    Args:
        opt_state: The state to convert, of any chain or wrapper. It may also be a Flax
            `TrainState` or `nnx.Optimizer`.
        like: The corresponding object for the new optimizer, such as
            `new_tx.init(params)` or `jax.eval_shape(new_tx.init, params)`. Only its
            structure, shapes and dtypes are read.

    Returns:
        A state for the new optimizer that continues the run.

    Raises:
        ValueError: If the two states are for different parameters or chains, if a
            stored value is outside the exponent range of the new dtype, or if the
            conversion starts from EMAs, from which past gradients cannot be recovered.

    Examples:
        >>> from fcgd_optax import convert_state, fcadam, past_gradients
        >>> tx, short_tx = fcadam(0.1), fcadam(0.1, memory_size=2)
        >>> _, state = tx.update(2.0, tx.init(0.0))
        >>> past_gradients(convert_state(state, like=short_tx.init(0.0))).tolist()
        [2.0, 0.0]
        >>> ema_tx = fcadam(0.1, history="ema")
        >>> state = convert_state(state, like=ema_tx.init(0.0))
        >>> updates, state = ema_tx.update(2.0, state)
    """
    sources, targets = _find_states("opt_state", opt_state), _find_states("like", like)
    if len(sources) != len(targets):
        raise ValueError(
            f"like has histories at {', '.join(targets)}, but opt_state has them at "
            f"{', '.join(sources)}. Create like with the same chain of transformations."
        )
    remaining_targets = iter(targets.values())

    def convert_node(node: PyTree) -> PyTree:
        if _state.is_state(node):
            target = next(remaining_targets)
            if not isinstance(node, HistoryState):
                _check_same_emas(node, target)
            elif isinstance(target, HistoryState):
                return convert_history(node, target)
            else:
                return convert_history_to_emas(node, target)
        return _copy_mutable_leaves(node)

    converted = jax.tree.map(convert_node, opt_state, is_leaf=_state.is_state)
    if hasattr(like, "tx") and type(like) is type(opt_state):
        # Flax keeps the transformation in the pytree structure, so take the new one.
        return _state.replace_leaves(like, jax.tree.leaves(converted))
    return converted


def _find_states(name: str, tree: PyTree) -> dict[str, State]:
    """Returns this library's states in the argument `name`, keyed by their paths."""
    nodes = tree_leaves_with_path(tree, _state.is_state)
    states = {name + keystr(path): x for path, x in nodes if _state.is_state(x)}
    if states:
        return states
    if any(re.search(r"\['(newest|averages?)'\]", keystr(path)) for path, _ in nodes):
        raise ValueError(
            f"{name} must contain the state objects that tx.init returns; got a "
            f"{type(tree).__name__} in which they are plain mappings, as in "
            "nnx.state(optimizer) or a checkpoint restored without a target. In NNX, "
            "call nnx.update(optimizer, state) and pass optimizer.opt_state. "
            "Otherwise, restore the checkpoint with tx.init(params) as the target."
        )
    raise ValueError(
        f"{name} must contain a gradient history, but there is no history in this "
        f"{type(tree).__name__}. Pass the state of an fcgd_optax optimizer or "
        "transformation."
    )


def _copy_mutable_leaves(tree: PyTree) -> PyTree:
    """Returns `tree` with new references, which can be updated independently."""
    return _flax.wrap_mutable_leaves(_flax.read_mutable_leaves(tree), like=tree)


def _check_same_emas(state: State, like: State) -> None:
    """Raises unless `like` has the same EMAs as `state`, which cannot be converted."""

    def describe_format(state: State) -> str:
        if isinstance(state, ScaleByFcgdMultiEmaState):
            return f"EMAs for memory_size={_state.get_memory_size(state)}"
        return "an exact history" if is_history_state(state) else "a single EMA"

    if describe_format(state) != describe_format(like):
        raise ValueError(
            "opt_state must have an exact history to convert from; got "
            f"{describe_format(state)} from scale_by_fcgd_ema, where like has "
            f"{describe_format(like)}. An EMA is a weighted sum, from which past "
            "gradients cannot be recovered. Continue with the same options, or replace "
            "that part of the state with the corresponding part of new_tx.init(params)."
        )
