"""Adapts a Linen module to the explicit `Model` interface."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax.nnx import bridge

from benchmarks.model_interface import Model, PyTree

# The conventional names of a module's mode flag, and the flag's value during training.
TRAINING_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_REMEDY = (
    "Pass the model as a benchmarks.model_interface.Model(init, apply), whose apply "
    "receives the mode. See docs/measuring.md."
)


def adapt_module(module: nn.Module) -> Model:
    """Returns `module` as a `Model`, whose state is every collection but `params`.

    The mode is passed through the flags of `module` that are in `TRAINING_FLAGS`.
    `apply` raises a `ValueError` if the mode does not reach a submodule.
    """
    return Model(functools.partial(_init, module), functools.partial(_apply, module))


def _init(
    module: nn.Module, key: jax.Array, inputs: jax.Array
) -> tuple[PyTree, PyTree]:
    """Initializes `module` in training mode, in which it may have more parameters."""
    module, flags = _set_mode(module, is_training=True)
    rngs = {"params": key, "dropout": jax.random.fold_in(key, 0)}
    collections = dict(module.init(rngs, inputs, **flags))
    if "params" not in collections:
        raise ValueError(
            f"Expected a model with the collection 'params'; got {list(collections)}"
        )
    return {"params": collections.pop("params")}, collections


def _apply(
    module: nn.Module,
    params: PyTree,
    state: PyTree,
    key: jax.Array,
    inputs: jax.Array,
    is_training: bool,
) -> tuple[jax.Array, PyTree]:
    module, flags = _set_mode(module, is_training)
    has_flag = bool(flags or TRAINING_FLAGS.keys() & module.__dataclass_fields__.keys())
    check_mode = functools.partial(_check_mode, is_training, has_flag)
    # Flax would derive a missing stream from "params", which a lifted transform such as
    # nn.scan does not split. Without "params", Flax names each stream that it needs.
    streams = ["dropout"]
    while True:
        rngs = {name: jax.random.fold_in(key, i) for i, name in enumerate(streams)}
        try:
            with nn.intercept_methods(check_mode):
                return module.apply(
                    params | state, inputs, rngs=rngs, mutable=list(state), **flags
                )
        except flax.errors.InvalidRngError as error:
            match = re.search(r'needs PRNG for "(.+?)"', str(error))
            if match is None or match[1] in streams:
                raise
            streams.append(match[1])


def _set_mode(module: nn.Module, is_training: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Returns `module` with its flag attributes set, and the flags for `__call__`."""
    flags = {name: value == is_training for name, value in TRAINING_FLAGS.items()}
    parameters = inspect.signature(module.__call__).parameters
    arguments = {name: flags[name] for name in flags if name in parameters}
    attributes: dict[str, Any] = {
        name: flags[name]
        for name in flags
        if name in module.__dataclass_fields__ and name not in arguments
    }
    return module.clone(**attributes), arguments


def _check_mode(
    is_training: bool,
    has_flag: bool,
    call_method: Callable[..., object],
    args: tuple,
    kwargs: dict[str, Any],
    context: nn.module.InterceptorContext,
) -> object:
    """Calls a submodule's method, unless it would run in the wrong mode.

    A model that has a flag may set a submodule's flag against the mode explicitly, as
    for a frozen BatchNorm.
    """
    class_name = type(context.module).__name__
    if isinstance(context.module, bridge.ToLinen):
        raise ValueError(f"Cannot set the mode of a bridged NNX module. {_REMEDY}")
    for name, value, is_explicit in _find_flags(context, args, kwargs):
        is_opposite = value is (TRAINING_FLAGS[name] != is_training)
        if is_opposite and not (has_flag and is_explicit):
            mode = "training" if is_training else "evaluation"
            raise ValueError(
                f"Expected {class_name} to run in {mode} mode; got {name}={value}, "
                "which the model does not set from a flag of its own __call__. "
                + _REMEDY
            )
    return call_method(*args, **kwargs)


def _find_flags(
    context: nn.module.InterceptorContext, args: tuple, kwargs: dict[str, Any]
) -> Iterator[tuple[str, object, bool]]:
    """Yields each flag of a call, its value, and whether the caller supplied it."""
    signature = inspect.signature(context.orig_method)
    passed = signature.bind(*args, **kwargs).arguments
    fields = context.module.__dataclass_fields__
    for name in TRAINING_FLAGS:
        if passed.get(name) is not None:
            yield name, passed[name], True
        elif name in fields:
            value = getattr(context.module, name)
            yield name, value, value is not fields[name].default
        elif name in signature.parameters:
            yield name, signature.parameters[name].default, False
