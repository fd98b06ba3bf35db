"""Sizes of pytrees and optimizer states, computed without allocating them."""

import jax
import optax


def count_bytes(tree: optax.Params) -> int:
    """Returns the total size of a pytree of arrays or of `ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_state_bytes(tx: optax.GradientTransformation, params: optax.Params) -> int:
    """Returns the size of `tx.init(params)`."""
    return count_bytes(jax.eval_shape(tx.init, params))
