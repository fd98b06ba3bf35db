"""Test inputs, and operations on pytrees of arrays."""

import jax
import jax.numpy as jnp
import numpy as np

STEP_COUNT = 25  # The default ring buffer wraps around twice.


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sample_powers_of_two(*shape, seed=0):
    """Returns gradients that every history dtype stores without rounding."""
    normal = sample_normal(*shape, seed=seed)
    return np.sign(normal) * np.exp2(np.round(2 * abs(normal)))


# Tests share these where any gradients will do, so that they share compiled programs.
KERNEL_GRADS = sample_normal(STEP_COUNT, 4, 8)
TREE_GRADS = {"w": KERNEL_GRADS, "b": sample_normal(STEP_COUNT, seed=1)}


def make_abstract_array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def index_tree(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
