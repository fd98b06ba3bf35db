"""Runs a workload's Linen model in training mode or in evaluation mode."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import optax

from benchmarks.data import Array, Split
from benchmarks.workloads import Workload

# The conventional names of a model's mode flag, and the flag's value during training.
TRAINING_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Variables(NamedTuple):
    """A model's variable collections, by name.

    Attributes:
        trainable: The collection `params`, which the optimizer updates.
        mutable: All other collections, such as `batch_stats`, which the model updates.
    """

    trainable: optax.Params
    mutable: optax.Params


def init_variables(model: nn.Module, key: jax.Array, inputs: Array) -> Variables:
    """Initializes `model` in training mode, in which it may have more parameters."""
    model, flags = _set_mode(model, is_training=True)
    collections = dict(model.init(_make_rngs(key), inputs, **flags))
    if "params" not in collections:
        raise ValueError(
            f"Expected a model with the collection 'params'; got {list(collections)}"
        )
    return Variables({"params": collections.pop("params")}, collections)


def compute_training_loss(
    workload: Workload, variables: Variables, batch: Split, key: jax.Array
) -> tuple[jax.Array, optax.Params]:
    """Returns the loss in training mode, and the updated mutable collections."""
    apply_model = _bind_mode(workload.model, is_training=True)
    mutable, call_indices = variables.mutable, itertools.count()

    def apply_network(inputs: jax.Array) -> jax.Array:
        nonlocal mutable  # A loss may call the network more than once.
        call_key = jax.random.fold_in(key, next(call_indices))
        outputs, mutable = apply_model(
            Variables(variables.trainable, mutable), inputs, call_key
        )
        return outputs

    loss = workload.loss(apply_network, batch)
    return loss, mutable


def compute_evaluation_loss(
    workload: Workload, variables: Variables, split: Split
) -> jax.Array:
    """Returns the loss in evaluation mode, and discards changes to any collection."""
    apply_model = _bind_mode(workload.model, is_training=False)
    key = jax.random.key(0)  # For models that also sample in evaluation mode.
    return workload.loss(lambda inputs: apply_model(variables, inputs, key)[0], split)


def _bind_mode(
    model: nn.Module, is_training: bool
) -> Callable[[Variables, jax.Array, jax.Array], tuple[jax.Array, optax.Params]]:
    """Returns a function from variables, inputs and a key to outputs and updates."""
    model, flags = _set_mode(model, is_training)

    def apply_model(
        variables: Variables, inputs: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, optax.Params]:
        return model.apply(
            variables.trainable | variables.mutable,
            inputs,
            rngs=_make_rngs(key),
            mutable=list(variables.mutable),
            **flags,
        )

    return apply_model


def _set_mode(model: nn.Module, is_training: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Returns `model` with its flag attributes set, and the flags for `__call__`."""
    flags = {name: value == is_training for name, value in TRAINING_FLAGS.items()}
    parameters = inspect.signature(model.__call__).parameters
    arguments = {name: flags[name] for name in flags if name in parameters}
    attributes: dict[str, Any] = {
        name: flags[name]
        for name in flags
        if name in model.__dataclass_fields__ and name not in arguments
    }
    return model.clone(**attributes), arguments


def _make_rngs(key: jax.Array) -> dict[str, jax.Array]:
    # Flax derives any other stream from "params". Lifted transforms such as nn.RNN
    # split only the streams that they name, so "dropout" must exist.
    return {"params": key, "dropout": jax.random.fold_in(key, 0)}
