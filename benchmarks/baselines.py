"""Optimizers that the library is compared with, where Optax's need configuration."""

import re

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from optax.contrib import MuonDimensionNumbers

import fcgd_optax


def scale_by_textbook_weights(
    alpha: ArrayLike, key: ArrayLike
) -> optax.GradientTransformation:
    """The masked FCGD update, with the denominator `j` instead of `j + 1`."""
    weights = jnp.cumprod(jnp.append(1.0, 1 - (alpha + 1) / jnp.arange(1, 11)))

    def draw_mask(key: jax.Array, memory_size: int) -> jax.Array:
        return jnp.arange(memory_size) != jax.random.randint(key, (), 0, memory_size)

    return fcgd_optax.scale_by_history(weights, lag_mask=draw_mask, key=key)


def make_ademamix(
    seed: ArrayLike,
    step_count: int,
    b3: ArrayLike,
    slow_ema_weight: ArrayLike,
    **hyperparameters: ArrayLike,
) -> optax.GradientTransformation:
    """AdEMAMix, with its slow EMA warmed up over the whole run.

    The slow EMA's weight rises linearly from 0 to `slow_ema_weight`, and its time
    constant from 10 steps to `1 / (1 - b3)`.
    """
    time_constant = optax.linear_schedule(10.0, 1 / (1 - b3), step_count)
    return optax.contrib.ademamix(
        b3=lambda step: 1 - 1 / time_constant(step),
        alpha=optax.linear_schedule(0.0, slow_ema_weight, step_count),
        **hyperparameters,
    )


def make_paper_ademamix(
    seed: ArrayLike,
    step_count: int,
    b1: ArrayLike,
    b3: ArrayLike,
    slow_ema_weight: ArrayLike,
    **hyperparameters: ArrayLike,
) -> optax.GradientTransformation:
    """AdEMAMix with the warmup of Pagliardini et al. (2024), over the whole run.

    The slow EMA's weight rises linearly from 0, and its half-life from that of `b1`.
    """
    time_constant = optax.linear_schedule(
        -1 / jnp.log(b1), -1 / jnp.log(b3), step_count
    )
    return optax.contrib.ademamix(
        b1=b1,
        b3=lambda step: jnp.exp(-1 / time_constant(step)),
        alpha=optax.linear_schedule(0.0, slow_ema_weight, step_count),
        **hyperparameters,
    )


def make_muon(
    seed: ArrayLike,
    learning_rate: optax.Schedule,
    b1: ArrayLike,
    b2: ArrayLike,
    adam_learning_rate_ratio: ArrayLike,
    weight_decay: ArrayLike,
    is_hidden_only: bool = False,
) -> optax.GradientTransformation:
    """Muon for the weight matrices of a model, and NAdamW for its other parameters.

    Muon's updates are scaled to the typical magnitude of AdamW's, so the two can share
    their ranges for the learning rate and the weight decay. With `is_hidden_only`,
    NAdamW also updates the first and the last matrix of the parameter tree, which in
    `models.MLP` are the input and the output layer.
    """

    def make_for_tree(tree: optax.Params) -> optax.GradientTransformation:
        return optax.contrib.muon(
            learning_rate,
            beta=b1,
            weight_decay=weight_decay,
            adam_learning_rate=lambda t: adam_learning_rate_ratio * learning_rate(t),
            adam_b1=b1,
            adam_b2=b2,
            adam_weight_decay=weight_decay,
            muon_weight_dimension_numbers=select_matrices(tree, is_hidden_only),
            consistent_rms=0.2,
        )

    # Optax would call a function with the masked tree too, which has other ends.
    return optax.GradientTransformation(
        lambda params: make_for_tree(params).init(params),
        lambda grads, *args: make_for_tree(grads).update(grads, *args),
    )


def select_matrices(params: optax.Params, is_hidden_only: bool) -> optax.Params:
    """Returns the axes of each parameter that Muon updates, and `None` for others."""
    paths_and_params, treedef = jax.tree.flatten_with_path(params)
    axes = [get_matrix_axes(*item) for item in paths_and_params]
    indices = [index for index, item in enumerate(axes) if item is not None]
    if is_hidden_only and indices:
        axes[indices[0]] = axes[indices[-1]] = None
    if not any(axes):
        shapes = {jax.tree_util.keystr(k): x.shape for k, x in paths_and_params}
        raise ValueError(
            f"Muon requires a weight matrix to update; got the parameters {shapes}. "
            "Choose another optimizer."
        )
    return jax.tree.unflatten(treedef, axes)


def get_matrix_axes(
    path: jax.tree_util.KeyPath, param: jax.Array
) -> MuonDimensionNumbers | None:
    """Returns the input and output axes of a weight matrix, and otherwise `None`."""
    name = jax.tree_util.keystr(path, simple=True, separator="/").lower()
    if param.ndim < 2 or re.search(r"embed|(^|/)(bias|scale)(/|$)", name):
        return None
    axes = tuple(range(param.ndim))
    # These attention kernels have the shape (input, heads, features per head).
    if re.search(r"(^|/)(query|key|value)/kernel", name):
        return MuonDimensionNumbers(axes[:1], axes[1:])
    return MuonDimensionNumbers(axes[:-1], axes[-1:])
