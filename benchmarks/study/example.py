"""A custom workload and a custom optimizer. Copy this file anywhere, edit it, and run:

python -m benchmarks.study --records example.py --trials 32
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_diabetes

import fcgd_optax
from benchmarks.data import Data, split_in_order
from benchmarks.optimizers import BETAS, Optimizer
from benchmarks.ranges import Range
from benchmarks.workloads import Workload


def load_data() -> Data:
    """Disease progression in 442 patients (Efron et al., 2004), split 60/20/20."""
    table = np.column_stack(load_diabetes(return_X_y=True)).astype(np.float32)
    training_rows = table[: int(0.6 * len(table))]
    table = (table - training_rows.mean(axis=0)) / training_rows.std(axis=0)
    return split_in_order(table[:, :-1], table[:, -1:], 0.6, 0.8)


class Regressor(nn.Module):
    """An MLP. The study passes `train=True` in training and `False` in evaluation."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Dense(16)(x)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(x))
        return nn.Dense(1)(x)


def make_adaptive_fcadam(
    seed: jax.Array,
    learning_rate: optax.Schedule,
    kappa: jax.Array,
    b1: jax.Array,
    b2: jax.Array,
) -> optax.GradientTransformation:
    """FCAdam whose `alpha` decreases as the gradient's norm falls below `kappa`."""
    tx = fcgd_optax.fcadam(learning_rate, alpha=None, b1=b1, b2=b2, key=seed)

    def update_fn(
        grads: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        norm = optax.tree.norm(grads)
        return tx.update(grads, state, params, alpha=norm / (norm + kappa))

    return optax.GradientTransformation(tx.init, update_fn)


WORKLOADS = {"diabetes": Workload("Diabetes", load_data, Regressor(), steps=300)}
OPTIMIZERS = {
    "Adaptive": Optimizer(
        make_adaptive_fcadam, BETAS | {"kappa": Range(0.1, 10, "log")}, base="Adam"
    )
}
