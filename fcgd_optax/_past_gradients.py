"""Reads the exact history of an optimizer state in time order."""

import jax
import jax.numpy as jnp

from fcgd_optax import _state
from fcgd_optax._history_conversion import read_lags, unwrap_state
from fcgd_optax._state_validation import check_not_serialized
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
    check_not_serialized("opt_state", opt_state)
    nodes = jax.tree.leaves_with_path(opt_state, _state.is_state)
    states = {
        f"opt_state{jax.tree_util.keystr(path)}": node
        for path, node in nodes
        if _state.is_history_state(node)
    }
    if not states and any(_state.is_state(node) for _, node in nodes):
        raise ValueError(
            "opt_state must contain an exact gradient history; got the state of "
            "scale_by_fcgd_ema, which stores no past gradients. Use scale_by_fcgd or "
            "history='exact', or read the moving averages from the state directly."
        )
    if not states:
        raise ValueError(
            "opt_state must contain a gradient history, but there is no history in "
            f"this {type(opt_state).__name__}. Pass the state of an fcgd_optax "
            "optimizer or transformation."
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
