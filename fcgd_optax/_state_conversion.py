"""`convert_state`, which pairs each node of an optimizer state with one of another."""

from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from fcgd_optax import _chains, _flax, _history_conversion, _state
from fcgd_optax._chains import Node
from fcgd_optax._state_validation import check_not_serialized
from fcgd_optax._types import PyTree

# The numeric arguments of a history, which `optax.inject_hyperparams` stores beside
# those of the base optimizer.
_HISTORY_HYPERPARAMETERS = ("alpha", "key")


def convert_state[OptState](opt_state: PyTree, like: OptState) -> OptState:
    """Adds, converts or removes the gradient history of a run, and continues that run.

    The result has the structure of `like`. For each position in a chain or wrapper:

    - A history that only `like` has starts empty, with the key of `like`.
    - A history that only `opt_state` has is dropped.
    - A history that both have is converted to the `memory_size` and dtype of `like`, or
      to its EMAs. It keeps its step, its key and its most recent gradients.
    - Any other state, such as Adam's moments, a schedule's count or an injected
      hyperparameter, must have the same class and shapes in both. It keeps the values
      of `opt_state`, without a copy.

    The nesting of chains is ignored, and shardings are preserved. Each Flax
    `TrainState` or `nnx.Optimizer` takes its transformation from `like`, and keeps its
    parameters and its step.

    A conversion to `"float8"` scales each leaf of each gradient by its largest element,
    and rounds elements below 2**-32 times that to zero, without an error.

    Args:
        opt_state: The state of any Optax optimizer, a `TrainState`, an `nnx.Optimizer`,
            or a pytree that contains them.
        like: The corresponding new object, such as `new_tx.init(params)`. Unless an
            exact history or an injected hyperparameter is added, it may be abstract,
            as from `jax.eval_shape(new_tx.init, params)`.

    Returns:
        A state for the new optimizer.

    Raises:
        ValueError: If the two differ in anything but their histories, if a stored value
            is outside the exponent range of the new dtype, or if EMAs would have to
            become an exact history or EMAs with other rates.

    Examples:
        >>> import optax
        >>> from fcgd_optax import convert_state, fcadam, past_gradients
        >>> adam, tx = optax.adam(0.1), fcadam(0.1)
        >>> _, state = adam.update(1.0, adam.init(0.0))
        >>> state = convert_state(state, like=tx.init(0.0))
        >>> _, state = tx.update(2.0, state)
        >>> print(optax.tree.get(state, "count"))
        2
        >>> state = convert_state(state, like=fcadam(0.1, memory_size=2).init(0.0))
        >>> past_gradients(state).tolist()
        [2.0, 0.0]
    """
    check_not_serialized("opt_state", opt_state)
    check_not_serialized("like", like)
    return _convert_chain(Node("opt_state", opt_state), Node("like", like), boxes={})


def _convert_chain(source: Node, like: Node, boxes: dict[int, Any]) -> PyTree:
    """Converts a chain, where any other node counts as a chain of one member.

    `boxes` has the result for each Flax box so far, by the box's `id`, so that an NNX
    variable that two modules share remains shared.
    """
    members = []
    for source_member, like_member in list(_chains.pair_members(source, like)):
        if source_member is None:
            members.append(_add_histories(like_member, neighbors=source.value))
        else:
            members.append(_convert_member(source_member, like_member, boxes))
    return _chains.replace_members(like.value, members)


def _convert_member(source: Node, like: Node, boxes: dict[int, Any]) -> PyTree:
    """Converts a history, an array, a box, or a container that is not a chain."""
    if _state.is_state(like.value):
        return _history_conversion.convert_history(source.value, like.value)
    if _flax.is_box(like.value):
        if id(source.value) not in boxes:
            boxes[id(source.value)] = _keep_arrays(source, like)
        return boxes[id(source.value)]
    if jax.tree_util.all_leaves([like.value]):
        return _keep_arrays(source, like)

    if isinstance(like.value, _chains.INJECTED_STATE_CLASSES):
        source = _align_injected_hyperparameters(source, like)
    source_children, _ = _chains.flatten_one_level(source)
    like_children, treedef = _chains.flatten_one_level(like)
    for source_key, like_key in zip_longest(source_children, like_children):
        if source_key != like_key:
            raise _chains.make_mismatch_error(
                source_children.get(source_key, source.as_missing()),
                like_children.get(like_key, like.as_missing()),
            )
    children = (
        _convert_chain(source_children[key], like_child, boxes)
        for key, like_child in like_children.items()
    )
    return jax.tree.unflatten(treedef, children)


def _keep_arrays(source: Node, like: Node) -> PyTree:
    """Returns the arrays of `source`, in new boxes and references like `like`'s."""
    arrays, like_arrays = (_flax.read_arrays(node.value) for node in (source, like))
    if jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, like_arrays):
        raise _chains.make_mismatch_error(
            source._replace(value=arrays), like._replace(value=like_arrays)
        )
    return _flax.wrap_mutable_leaves(arrays, like=like.value)


def _add_histories(like: Node, neighbors: PyTree) -> PyTree:
    """Returns a member that holds only histories, with each of them empty."""

    def add_node(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        node_path = like.path + jax.tree_util.keystr(path)
        if not _state.is_state(node):
            return _take_concrete(Node(node_path, node))
        if _state.is_history_state(node):
            _take_concrete(Node(f"{node_path}.key", node.key))
        return _history_conversion.make_empty_history(node, neighbors)

    return jax.tree.map_with_path(add_node, like.value, is_leaf=_state.is_state)


def _align_injected_hyperparameters(source: Node, like: Node) -> Node:
    """Adds or removes the arguments of a history, so that `source` matches `like`."""
    fields = {}
    for field in {"hyperparams", "hyperparams_states"} & set(like.value._fields):
        values = fields[field] = dict(getattr(source.value, field))
        like_values = getattr(like.value, field)
        for name in _HISTORY_HYPERPARAMETERS:
            if name not in like_values:
                values.pop(name, None)
            elif name not in values:
                path = f"{like.path}.{field}[{name!r}]"
                values[name] = _take_concrete(Node(path, like_values[name]))
    return source._replace(value=source.value._replace(**fields))


def _take_concrete(like: Node) -> PyTree:
    """Returns a value of `like` that `opt_state` lacks, in new references."""
    arrays = _flax.read_mutable_leaves(like.value)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arrays)):
        raise ValueError(
            f"{like.path} must be an array, because opt_state has no such value; got "
            "an abstract array. Pass like=new_tx.init(params), without jax.eval_shape."
        )
    return _flax.wrap_mutable_leaves(arrays, like=like.value)
