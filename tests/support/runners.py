"""Ways to run a transformation on gradients that are stacked on a time axis."""

import jax
import optax
import pytest

from tests.support.arrays import index_tree, stack_trees

parametrize_jit = pytest.mark.parametrize(
    "maybe_jit", [lambda function: function, jax.jit], ids=["eager", "jit"]
)
parametrize_platforms = pytest.mark.parametrize(
    "platform", ["native", "cuda"], indirect=True
)

# Optax wrappers, each configured so that it leaves finite updates unchanged.
WRAPPERS = {
    "unwrapped": lambda tx: tx,
    "chain": lambda tx: optax.chain(optax.zero_nans(), tx),
    "named_chain": lambda tx: optax.named_chain(("fcgd", tx)),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda unused: tx)(0.1),
    "masked": lambda tx: optax.masked(
        tx, lambda params: jax.tree.map(lambda _: True, params)
    ),
    "partition": lambda tx: optax.partition(
        {"a": tx}, lambda params: jax.tree.map(lambda _: "a", params)
    ),
}
parametrize_wrappers = pytest.mark.parametrize(
    "wrapper", WRAPPERS.values(), ids=WRAPPERS
)


def run_with_scan(tx, grads, state=None):
    """Returns the stacked updates and the final state. `params` is `grads[0]`."""
    params = index_tree(grads, 0)
    if state is None:
        state = tx.init(params)

    def run_step(state, grad):
        updates, state = tx.update(grad, state, params)
        return state, updates

    state, updates = jax.lax.scan(run_step, state, grads)
    return updates, state


def run_with_loop(update_fn, grads, state):
    """Like `run_with_scan`, with one Python call of `update_fn` per step."""
    updates = []
    for step in range(len(jax.tree.leaves(grads)[0])):
        update, state = update_fn(index_tree(grads, step), state)
        updates.append(update)
    return stack_trees(updates), state


def run_eagerly(tx, grads, state=None):
    """Like `run_with_scan`, but reuses the compiled operations of earlier tests."""
    params = index_tree(grads, 0)
    if state is None:
        state = tx.init(params)
    return run_with_loop(
        lambda grad, state: tx.update(grad, state, params), grads, state
    )
