"""Pairs the members of two Optax chains, which may differ only in their histories."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import optax

from fcgd_optax._flax import is_box
from fcgd_optax._state import is_state
from fcgd_optax._types import PyTree

INJECTED_STATE_CLASSES = (
    optax.InjectStatefulHyperparamsState,
    optax.InjectHyperparamsState,
)
_MISSING = object()


class Node(NamedTuple):
    """A subtree of a state.

    Attributes:
        path: Its path from the argument of `convert_state`, for error messages.
        value: The subtree.
        names: For a member of an `optax.named_chain`, its name in each such chain.
    """

    path: str
    value: PyTree
    names: tuple[Hashable, ...] = ()

    def as_missing(self) -> "Node":
        """Returns a placeholder for a child that this node lacks."""
        return Node(f"{self.path} ({type(self.value).__name__})", _MISSING)

    def describe(self) -> str:
        if self.value is _MISSING:
            return f"{self.path} has nothing"
        if hasattr(self.value, "shape") and not is_box(self.value):
            return f"{self.path} is an array of shape {self.value.shape}"
        return f"{self.path} is of type {type(self.value).__name__}"


def make_mismatch_error(source: Node, like: Node) -> ValueError:
    if hasattr(source.value, "tx"):
        remedy = f"Pass another {type(source.value).__name__} with the new tx as like."
    else:
        remedy = (
            "Create like in the same way as opt_state, as in new_tx.init(params), with "
            "the same params, wrappers and transformations. Where one optimizer has a "
            "schedule, the other must have one too."
        )
    return ValueError(
        "opt_state and like may differ only in their gradient histories, but "
        f"{source.describe()}, where {like.describe()}. {remedy}"
    )


def flatten_one_level(node: Node) -> tuple[dict[Hashable, Node], Any]:
    """Returns the children of `node` by their keys, and the treedef that joins them."""
    children, treedef = jax.tree.flatten_with_path(
        node.value, is_leaf=lambda child: child is not node.value
    )
    return {
        path: Node(node.path + jax.tree_util.keystr(path), child)
        for path, child in children
    }, treedef


def pair_members(source: Node, like: Node) -> Iterator[tuple[Node | None, Node]]:
    """Yields each member of `like` with that of `source`, or `None` for a new history.

    Histories are paired if they lie between the same two other members.
    """
    source_groups, like_groups = _group_members(source), _group_members(like)
    for (source_histories, source_member), (like_histories, like_member) in zip(
        source_groups, like_groups, strict=False
    ):
        if not source_histories:
            yield from ((None, history) for history in like_histories)
        elif like_histories:
            for pair in zip_longest(source_histories, like_histories):
                yield _require_match(*pair, source, like)
        if source_member or like_member:
            yield _require_match(source_member, like_member, source, like)


def replace_members(chain: PyTree, members: list[PyTree]) -> PyTree:
    """Returns `chain` with the same nesting, and with other `members`."""
    treedef = jax.tree.structure(chain, is_leaf=lambda node: not _is_chain(node))
    return jax.tree.unflatten(treedef, members)


def _is_chain(node: object) -> bool:
    """Returns whether `node` is the state of `optax.chain` or `optax.named_chain`."""
    return type(node) in (tuple, OrderedDict)


def _group_members(chain: Node) -> Iterator[tuple[list[Node], Node | None]]:
    """Yields each member with the histories before it, and lastly those after all."""
    histories = []
    for path, value in jax.tree.leaves_with_path(
        chain.value, is_leaf=lambda node: not _is_chain(node)
    ):
        member_path = chain.path + jax.tree_util.keystr(path)
        if _holds_only_histories(value):
            histories.append(Node(member_path, value))
            continue
        names = tuple(key for key in path if isinstance(key, jax.tree_util.DictKey))
        yield histories, Node(member_path, value, names)
        histories = []
    yield histories, None


def _holds_only_histories(node: object) -> bool:
    """Returns whether `node` is a history, or a wrapper around nothing else."""
    if isinstance(node, (optax.MaskedState, *INJECTED_STATE_CLASSES)):
        return _holds_only_histories(node.inner_state)
    if isinstance(node, optax.PartitionState):
        groups = [group.inner_state for group in node.inner_states.values()]
        # A group without a history has the state of `optax.identity`.
        groups = [x for x in groups if not isinstance(x, optax.EmptyState)]
        return bool(groups) and all(map(_holds_only_histories, groups))
    return is_state(node)


def _require_match(
    source_member: Node | None, like_member: Node | None, source: Node, like: Node
) -> tuple[Node, Node]:
    """Returns the two members, and raises unless they have the same name and kind."""
    first, second = (
        source_member or source.as_missing(),
        like_member or like.as_missing(),
    )
    if first.names != second.names or _get_kind(first.value) != _get_kind(second.value):
        raise make_mismatch_error(first, second)
    return first, second


def _get_kind(node: object) -> object:
    """Returns the class of `node`, except that all histories or arrays are one kind."""
    if is_state(node):
        return "history"
    is_array = jax.tree_util.all_leaves([node]) and not is_box(node)
    return "array" if is_array and node is not _MISSING else type(node)
