"""Traces a workload and its optimizers, so that errors are raised before training."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import linen, training
from benchmarks.data import Data
from benchmarks.optimizers import OPTIMIZERS, Optimizer
from benchmarks.study.plugins import SpecificationError, require
from benchmarks.tuning import sampling
from benchmarks.workloads import Workload


def validate_by_tracing(
    task: str, workload: Workload, data: Data, optimizers: Mapping[str, Optimizer]
) -> None:
    """Raises a `SpecificationError` that names the first component that fails."""
    field = f"WORKLOADS[{task!r}]"
    _check_data(f"{field}.dataset", data)
    _check_model(field, workload, data)
    # Plain SGD always works, so a failure with it is caused by the workload.
    with _attribute_errors(
        f"{field}.model or .loss failed in training mode",
        "The loss must be differentiable, and each mutable collection must keep its "
        "structure between steps.",
    ):
        _trace_training(workload, OPTIMIZERS["SGD"], data)
    for name, optimizer in optimizers.items():
        arguments = list(sampling.get_search_space(optimizer, workload.ranges))
        with _attribute_errors(
            f"OPTIMIZERS[{name!r}].make or .gain failed",
            f"`make` must take a seed, a schedule as learning_rate, and {arguments} by "
            "name, all traced. With decays_weights, it must also take weight_decay.",
        ):
            _trace_training(workload, optimizer, data)


@contextlib.contextmanager
def _attribute_errors(description: str, remedy: str) -> Iterator[None]:
    """Reraises any exception from the user's code as a `SpecificationError`."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise SpecificationError(f"{description}: {cause}\n{remedy}") from error


def _check_data(field: str, data: Data) -> None:
    """Rejects a NaN or an infinity, including one that the cast to float32 creates."""
    expected = "a benchmarks.data.Data"
    require(isinstance(data, Data), f"The result of {field}", expected, type(data))
    for split_name, split in zip(data._fields, data[:3], strict=False):
        for path, values in jax.tree.leaves_with_path(split):
            with np.errstate(over="ignore"):
                is_finite = np.asarray(jnp.isfinite(jnp.asarray(values)))
            if not is_finite.all():
                index = tuple(np.argwhere(~is_finite)[0])
                raise SpecificationError(
                    f"{field} must return values that are finite in float32; got "
                    f"{np.asarray(values)[index]} in row {index[0]} of "
                    f"{split_name}{jax.tree_util.keystr(path)}. Remove or impute the "
                    "rows that have such values."
                )


def _check_model(field: str, workload: Workload, data: Data) -> None:
    model = workload.model
    require(
        isinstance(model, nn.Module),
        f"{field}.model",
        "an instance of flax.linen.Module (call an NNX module from one, through "
        "flax.nnx.bridge.to_linen)",
        model if isinstance(model, type) else type(model),
    )
    init_variables = functools.partial(linen.init_variables, model)
    with _attribute_errors(
        f"{field}.model failed on the training inputs",
        "Its __call__ must take one batch of inputs, and may take one of the flags "
        f"{list(linen.TRAINING_FLAGS)}.",
    ):
        variables = jax.jit(init_variables)(jax.random.key(0), data.train.x[:1])
    compute_loss = jax.jit(functools.partial(linen.compute_evaluation_loss, workload))
    with _attribute_errors(
        f"{field}.model or .loss failed in evaluation mode",
        "The loss must take the network and a split. The default loss requires one "
        "output array: logits for integer targets, and otherwise the targets' shape.",
    ):
        losses = np.array(
            [compute_loss(variables, split) for split in (data.validation, data.test)]
        )
    require(
        losses.shape == (2,) and (np.isfinite(losses) & (losses > 0)).all(),
        f"The untrained model's {field}.loss on each held-out split",
        "a positive, finite scalar, because losses are compared as ratios",
        losses.tolist(),
    )


def _trace_training(workload: Workload, optimizer: Optimizer, data: Data) -> None:
    defaults = sampling.get_defaults(optimizer, workload.ranges)
    hyperparameters = sampling.set_effective_learning_rate(optimizer, defaults, 0.01)
    train = functools.partial(training.train_with_cosine_decay, workload, optimizer)
    jax.eval_shape(train, data, hyperparameters, 0)
