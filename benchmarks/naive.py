"""A naive implementation of the FCGD update, which is the baseline for speed."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fcgd_optax import gl_weights

MEMORY_SIZE = 10
# A PRNG key, and the stacked gradients of each parameter from newest to oldest.
type NaiveState = tuple[jax.Array, optax.Params]


def scale_by_naive_fcgd(
    alpha: ArrayLike, key: ArrayLike = 0
) -> optax.GradientTransformation:
    """Permutes the mask, contracts the history with the weights, and then shifts it."""

    def init_fn(params: optax.Params) -> NaiveState:
        history = jax.tree.map(lambda p: jnp.stack([0 * p] * MEMORY_SIZE), params)
        return jax.random.PRNGKey(key), history

    def update_fn(
        updates: optax.Updates, state: NaiveState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, NaiveState]:
        return _update_history(updates, state, alpha)

    return optax.GradientTransformation(init_fn, update_fn)


@jax.jit
def _update_history(
    grads: optax.Updates, state: NaiveState, alpha: ArrayLike
) -> tuple[optax.Updates, NaiveState]:
    key, history = state
    key, mask_key = jax.random.split(key)
    mask = jax.random.permutation(mask_key, jnp.arange(MEMORY_SIZE) > 0)
    weights = mask * gl_weights(alpha)[1:]
    sums = jax.tree.map(lambda g, h: g + jnp.tensordot(weights, h, 1), grads, history)
    history = jax.tree.map(
        lambda g, h: jnp.concatenate([g[None], h[:-1]]), grads, history
    )
    return sums, (key, history)
