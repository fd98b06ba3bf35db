"""Derives the shardings of an optimizer state from those of its parameters."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import keystr, tree_leaves_with_path

from fcgd_optax import _flax
from fcgd_optax._array_placement import add_buffer_axis, get_committed_sharding
from fcgd_optax._state import is_history_state, replace_leaves
from fcgd_optax._types import PyTree

# For each container above a leaf: its type and keys, and the index of the child.
type Path = tuple[tuple[str, int], ...]
type Shape = tuple[int, ...]


def state_shardings(
    tx: optax.GradientTransformation | optax.MultiSteps, params: PyTree
) -> PyTree:
    """Returns the sharding of each leaf of `tx.init(params)`.

    A gradient history has one more axis than its parameter, so sharding rules that are
    written for the parameters do not apply to it. This function gives each history the
    sharding of its parameter, with an additional unsharded leading axis. Leaves that
    have the shape of their parameter, such as Adam's moments, get its sharding. All
    other leaves are replicated.

    Args:
        tx: Any Optax transformation, chain or wrapper.
        params: The parameters, as arrays or as `jax.ShapeDtypeStruct`s that have a
            sharding. They may be inside Flax's metadata boxes.

    Returns:
        A pytree of `jax.sharding.Sharding` with the structure of the state, for use as
        `out_shardings` or with `jax.device_put`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from fcgd_optax import fcadam, state_shardings
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "model")
        >>> params = jnp.ones(8, device=jax.NamedSharding(mesh, jax.P("model")))
        >>> tx = fcadam(1e-3)
        >>> init = jax.jit(tx.init, out_shardings=state_shardings(tx, params))
        >>> tuple(init(params)[0].history.sharding.spec)
        (None, 'model')
    """
    params = _flax.read_mutable_leaves(params)
    replicated = _get_replicated_sharding(params)
    params_by_suffix = _index_leaves_by_suffix(params)

    def find_sharding(path: Path, shape: Shape) -> Sharding:
        for start in range(len(path) + 1):  # The longest matching suffix wins.
            if (shape, path[start:]) in params_by_suffix:
                param = params_by_suffix[shape, path[start:]]
                sharding = getattr(param, "sharding", replicated)
                is_on_mesh = type(sharding) is type(replicated)
                return sharding if is_on_mesh else replicated
        return replicated

    state = jax.eval_shape(tx.init, params)
    shardings = []
    for path, node in _flatten_with_paths(_flax.unbox_tree(state)):
        if not is_history_state(node):
            shardings.append(find_sharding(path, node.shape))
            continue
        history = [
            add_buffer_axis(find_sharding(buffer_path, values.shape[1:]))
            for buffer_path, values in _flatten_with_paths(node.history)
        ]
        node = jax.tree.map(lambda _: replicated, node)
        shardings += jax.tree.leaves(node._replace(history=history))
    return replace_leaves(state, shardings)


def infer_shardings(
    tree: PyTree, neighbors: PyTree, has_buffer_axis: bool
) -> list[NamedSharding | None]:
    """Returns a sharding for each ring buffer or EMA in the unboxed `tree`.

    It is that of an array in `neighbors` with the path and the shape of the parameter,
    or `None` if no such array is committed to a mesh.
    """
    leaves_by_suffix = _index_leaves_by_suffix(_flax.read_mutable_leaves(neighbors))
    shardings = []
    for path, leaf in _flatten_with_paths(tree):
        shape = leaf.shape[1:] if has_buffer_axis else leaf.shape
        sharding = get_committed_sharding(leaves_by_suffix.get((shape, path)))
        if sharding is not None and has_buffer_axis:
            sharding = add_buffer_axis(sharding)
        shardings.append(sharding)
    return shardings


def _index_leaves_by_suffix(tree: PyTree) -> dict[tuple[Shape, Path], Any]:
    """Maps each leaf's shape and each suffix of its path to that leaf.

    A state nests copies of the parameter tree, so the path of a state leaf ends with
    the path of its parameter. Wrappers such as `optax.lookahead` nest only a subtree.
    If leaves share a suffix, the one with the shortest path is used.
    """
    entries = []
    for path, leaf in _flatten_with_paths(_flax.unbox_tree(tree)):
        for start in range(len(path) + 1):
            entries.append((start, (getattr(leaf, "shape", ()), path[start:]), leaf))
    entries.sort(key=lambda entry: entry[0], reverse=True)
    return {key: leaf for _, key, leaf in entries}


def _flatten_with_paths(node: PyTree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf or history state below `node`, in JAX's order, with its path.

    Unlike JAX's key paths, these paths identify each container. The field `mu` of
    Adam's state therefore differs from a parameter subtree that is also named `mu`.
    """
    if is_history_state(node) or jax.tree_util.all_leaves([node]):
        yield path, node
        return
    children, treedef = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    container = sys.intern(str(treedef))  # Interned, so that comparisons are O(1).
    for index, child in enumerate(children):
        yield from _flatten_with_paths(child, (*path, (container, index)))


def _get_replicated_sharding(params: PyTree) -> Sharding:
    """Returns a sharding that replicates an array on the devices of `params`."""
    shardings = []
    for path, param in tree_leaves_with_path(params):
        if getattr(param, "sharding", None) is not None:
            shardings.append(param.sharding)
        elif isinstance(param, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise ValueError(
                f"Expected a sharded parameter, but params{keystr(path)} has no "
                f"sharding; got {param!r}. Call state_shardings outside jit, with "
                "arrays or jax.ShapeDtypeStruct(shape, dtype, sharding=...)."
            )
    for sharding in shardings:
        if isinstance(sharding, NamedSharding):
            return NamedSharding(sharding.mesh, PartitionSpec())
    devices = shardings[0].device_set if shardings else jax.local_devices()
    return jax.device_put(0, next(iter(devices))).sharding
