"""Aligns the caller's parameter and gradient trees with the leaves of a state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fcgd_optax import _flax, _gradient_validation
from fcgd_optax._dtypes import is_typed_key
from fcgd_optax._types import PyTree


def canonicalize_params(params: PyTree, requested_dtype: np.dtype | None) -> PyTree:
    """Returns a new tree with a JAX array like each parameter, or `None` for a key."""

    def canonicalize_leaf(param: jax.Array) -> jax.Array | None:
        if is_typed_key(param):
            return None
        if not isinstance(param, jax.Array):
            param = jnp.zeros_like(param)
        if requested_dtype is not None:
            _gradient_validation.check_complex_storage(
                "A parameter", param.dtype, requested_dtype
            )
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
        raise _gradient_validation.make_structure_error(updates, stored) from error
    gradients = []
    for (path, gradient), subtree in zip(paths_and_gradients, subtrees, strict=True):
        if gradient is not None:
            name = f"updates{jax.tree_util.keystr(path)}"
            _gradient_validation.check_gradient_shape(
                name, gradient, subtree, leading_axis_count
            )
            _gradient_validation.check_gradient_dtype(
                name, gradient, subtree.dtype, requested_dtype
            )
        gradients += [gradient] * len(jax.tree.leaves(subtree))
    return gradients
