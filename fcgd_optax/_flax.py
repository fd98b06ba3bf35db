"""Support for Linen's and NNX's metadata boxes, without importing Flax.

A box is a pytree node that wraps one array, such as `nn.Partitioned` or `nnx.Param`.
"""

from typing import Any

import jax

from fcgd_optax._array_placement import add_buffer_axis
from fcgd_optax._types import PyTree

# The metadata fields in which NNX stores a variable's sharding.
_NNX_SHARDING_FIELDS = ("out_sharding", "optimizer_sharding")


def add_buffer_axis_metadata(tree: PyTree) -> PyTree:
    """Prepends an unsharded axis to the sharding metadata of each box in `tree`.

    NNX boxes are modified in place, so `tree` must not share boxes with the caller's.
    """

    def update_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
        fields = filter(metadata.get, _NNX_SHARDING_FIELDS)
        return metadata | {field: add_buffer_axis(metadata[field]) for field in fields}

    def update_box(box: Any) -> object:
        if hasattr(type(box), "to_nnx_variable"):  # nnx.bridge: add_axis is a no-op.
            return box.replace(metadata=update_metadata(box.metadata))
        if hasattr(type(box), "unbox"):  # Linen.
            return box.add_axis(0, {"partition_name": None})
        if hasattr(type(box), "set_metadata"):  # NNX.
            box.set_metadata(update_metadata(box.get_metadata()))
        return box

    return jax.tree.map(update_box, tree, is_leaf=is_box)


def read_arrays(tree: PyTree) -> PyTree:
    """Returns `tree` with plain arrays in place of its boxes and references."""
    return unbox_tree(read_mutable_leaves(tree))


def unbox_tree(tree: PyTree) -> PyTree:
    """Returns `tree` with each box replaced by its content."""

    def unbox_node(node: object) -> object:
        if not is_box(node):
            return node
        children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
        return children[0] if len(children) == 1 else children

    return jax.tree.map(unbox_node, tree, is_leaf=is_box)


def read_mutable_leaves(tree: PyTree) -> PyTree:
    """Returns `tree` with each `jax.Ref` and NNX hijax variable read into an array."""

    def read_leaf(leaf: Any) -> object:
        return leaf[...] if isinstance(leaf, jax.Ref) or is_box(leaf) else leaf

    return jax.tree.map(read_leaf, tree)


def wrap_mutable_leaves(values: PyTree, like: PyTree) -> PyTree:
    """Inverts `read_mutable_leaves`, with new references and `like`'s structure."""

    def wrap_leaf(value: jax.Array, like_leaf: Any) -> object:
        if isinstance(like_leaf, jax.Ref):
            return jax.new_ref(value)
        return like_leaf.copy(value) if is_box(like_leaf) else value

    like_leaves, treedef = jax.tree.flatten(like)
    leaves = map(wrap_leaf, jax.tree.leaves(values), like_leaves)
    return jax.tree.unflatten(treedef, leaves)


def is_box(node: object) -> bool:
    node_type = type(node)
    return hasattr(node_type, "add_axis") and (
        hasattr(node_type, "unbox") or hasattr(node_type, "get_metadata")
    )
