"""Optimizers that the library is compared with, where Optax's need configuration."""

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


def make_muon(
    seed: ArrayLike,
    learning_rate: optax.Schedule,
    b1: ArrayLike,
    b2: ArrayLike,
    adam_learning_rate_ratio: ArrayLike,
    weight_decay: ArrayLike,
) -> optax.GradientTransformation:
    """Muon for the kernels of a Linen model, and NAdamW for its other parameters.

    Muon's updates are scaled to the typical magnitude of AdamW's, so the two can share
    their ranges for the learning rate and the weight decay.
    """
    return optax.contrib.muon(
        learning_rate,
        beta=b1,
        weight_decay=weight_decay,
        adam_learning_rate=lambda step: adam_learning_rate_ratio * learning_rate(step),
        adam_b1=b1,
        adam_b2=b2,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(
            get_matrix_axes, params
        ),
        consistent_rms=0.2,
    )


def get_matrix_axes(
    path: jax.tree_util.KeyPath, param: jax.Array
) -> MuonDimensionNumbers | None:
    """Returns the input and output axes of a kernel, or `None` for other parameters."""
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    if not name.endswith("/kernel") or param.ndim < 2:
        return None
    axes = tuple(range(param.ndim))
    # These attention kernels have the shape (input, heads, features per head).
    if name.endswith(("/query/kernel", "/key/kernel", "/value/kernel")):
        return MuonDimensionNumbers(axes[:1], axes[1:])
    return MuonDimensionNumbers(axes[:-1], axes[-1:])
