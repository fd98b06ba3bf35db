"""The checkpoint libraries, each as a function that saves and one that restores."""

import pickle
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import flax.serialization
import orbax.checkpoint as ocp


class Serializer(NamedTuple):
    """`save(path, state)` and `restore(path, like)`."""

    save: Callable
    restore: Callable


def save_with_orbax(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


def restore_with_orbax(path, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


SERIALIZERS = {
    "orbax": Serializer(save_with_orbax, restore_with_orbax),
    "flax": Serializer(
        lambda path, state: path.write_bytes(flax.serialization.to_bytes(state)),
        lambda path, like: flax.serialization.from_bytes(like, path.read_bytes()),
    ),
    "equinox": Serializer(eqx.tree_serialise_leaves, eqx.tree_deserialise_leaves),
    "pickle": Serializer(
        lambda path, state: path.write_bytes(pickle.dumps(state)),
        lambda path, like: pickle.loads(path.read_bytes()),
    ),
}
