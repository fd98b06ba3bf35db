"""Traces a workload and its optimizers, so that errors are raised before training."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import models, training
from benchmarks.data import Data, Split
from benchmarks.model_interface import Model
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


def _get_splits(data: Data) -> dict[str, Split]:
    return {"train": data.train, "validation": data.validation, "test": data.test}


def _check_data(field: str, data: Data) -> None:
    """Rejects unequal row counts, and values that are not finite in float32."""
    for split_name, split in _get_splits(data).items():
        x_count, y_count = (len(values) if values.ndim else 0 for values in split)
        if x_count != y_count or not x_count:
            raise SpecificationError(
                f"{field} must return one target for each input, and at least one row; "
                f"got {x_count} inputs and {y_count} targets in the {split_name} split."
            )
        for name, values in split._asdict().items():
            is_numeric = values.dtype.kind not in "OSUMm"
            require(is_numeric, f"{split_name}.{name}", "numeric", values.dtype)
            with np.errstate(over="ignore"):
                is_finite = np.asarray(jnp.isfinite(jnp.asarray(values)))
            if not is_finite.all():
                index = tuple(np.argwhere(~is_finite)[0])
                raise SpecificationError(
                    f"{field} must return values that are finite in float32; got "
                    f"{values[index]} in row {index[0]} of {split_name}.{name}. Remove "
                    "or impute the rows that have such values."
                )


def _check_labels(field: str, data: Data, class_count: int) -> None:
    """Rejects an integer target that is not the index of a logit."""
    for split_name, (_, labels) in _get_splits(data).items():
        invalid = labels[(labels < 0) | (labels >= class_count)]
        if np.issubdtype(labels.dtype, np.integer) and invalid.size:
            raise SpecificationError(
                f"{field} must return labels from 0 to {class_count - 1}, because the "
                f"model has {class_count} logits; got {invalid[0]} in the {split_name} "
                "split. Number the classes from 0, or use float targets to regress."
            )


def _check_model(field: str, workload: Workload, data: Data) -> None:
    model = workload.model
    require(
        isinstance(model, Model | nn.Module),
        f"{field}.model",
        "an instance of flax.linen.Module, or for NNX or Haiku, of "
        "benchmarks.model_interface.Model",
        model if isinstance(model, type) else type(model),
    )
    with _attribute_errors(
        f"{field}.model failed on the training inputs",
        "A Linen module's __call__ must take one batch of inputs, and may take a mode "
        "flag such as train. A Model's init must return (params, state), and its apply "
        "(outputs, state).",
    ):
        variables = jax.jit(functools.partial(training.init_model, workload))(data, 0)
        network = training.make_evaluation_network(workload, variables)
        outputs = jax.eval_shape(network, data.train.x[:1])
    has_class_axis = isinstance(outputs, jax.ShapeDtypeStruct) and outputs.ndim > 1
    if workload.loss is models.compute_supervised_loss and has_class_axis:
        _check_labels(f"{field}.dataset", data, class_count=outputs.shape[-1])
    compute_loss = jax.jit(
        functools.partial(training.compute_evaluation_loss, workload)
    )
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
