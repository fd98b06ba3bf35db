"""The objective whose cost is the loss after a fixed number of steps."""

import functools

from jax.typing import ArrayLike

from benchmarks.data import Data
from benchmarks.optimizers import Hyperparameters, Optimizer
from benchmarks.training import compute_evaluation_loss, train_with_cosine_decay
from benchmarks.tuning.results import Cost, Schema
from benchmarks.tuning.trial_runner import Measurements, Objective
from benchmarks.workloads import Workload

# A run that diverges counts as the untrained model.
SCHEMA = Schema(
    selection_cost=Cost("validation_loss", cap_column="initial_validation_loss"),
    evaluation_cost=Cost("test_loss", cap_column="initial_test_loss"),
)


def measure_final_loss(
    workload: Workload,
    optimizer: Optimizer,
    data: Data,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
) -> Measurements:
    """Returns the measurements in `SCHEMA` for one run."""
    initial, final = train_with_cosine_decay(
        workload, optimizer, data, hyperparameters, seed
    )
    compute_loss = functools.partial(compute_evaluation_loss, workload)
    return {
        "initial_validation_loss": compute_loss(initial, data.validation),
        "validation_loss": compute_loss(final, data.validation),
        "initial_test_loss": compute_loss(initial, data.test),
        "test_loss": compute_loss(final, data.test),
    }


def make_objective(workload: Workload, data: Data) -> Objective:
    """Returns the objective of minimizing the final loss of `workload`."""
    measure = functools.partial(measure_final_loss, workload)
    return Objective(workload.title, measure, SCHEMA, data, workload.ranges)
