"""The objective whose cost is the number of steps to a target training loss."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from benchmarks import training
from benchmarks.convergence.protocol import EVALUATION_INTERVAL, EVALUATION_ROW_COUNT
from benchmarks.data import Data, Split
from benchmarks.model_interface import Variables
from benchmarks.optimizers import Hyperparameters, Optimizer
from benchmarks.training import TrainingState
from benchmarks.tuning.results import Cost, Schema
from benchmarks.tuning.trial_runner import Measurements, Objective
from benchmarks.workloads import Workload

# `steps` is infinite for a censored run. `penalized_steps` is then `max_steps` times
# the lowest loss divided by the target, so that the search can rank censored runs.
SCHEMA = Schema(
    selection_cost=Cost("penalized_steps"),
    evaluation_cost=Cost("steps", cap_column="max_steps"),
    extra_columns=("test_loss",),
)
# A run has diverged if its loss exceeds the initial loss by this factor.
DIVERGENCE_FACTOR = 1e3


class Progress(NamedTuple):
    """A training state, and the loss at each evaluation. Later losses are NaN."""

    state: TrainingState
    losses: jax.Array
    last_index: jax.Array


def train_to_target(
    workload: Workload,
    target_loss: float,
    optimizer: Optimizer,
    data: Data,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
    initial_variables: Variables,
    min_step_count: int = 0,
) -> Progress:
    """Trains at a constant learning rate until the target, divergence or the limit.

    A run that reaches the target early continues until `min_step_count`.
    """
    rows = jnp.linspace(0, len(data.train.x) - 1, EVALUATION_ROW_COUNT).astype(int)
    evaluation_rows = Split(*(jnp.asarray(array)[rows] for array in data.train))
    initial_state, run_step = training.init_training(
        workload, optimizer, data, hyperparameters, seed, initial_variables
    )
    max_index = workload.steps // EVALUATION_INTERVAL

    def record_loss(
        state: TrainingState, losses: jax.Array, index: jax.Array
    ) -> Progress:
        loss = training.compute_evaluation_loss(
            workload, state.variables, evaluation_rows
        )
        return Progress(state, losses.at[index].set(loss), index)

    def should_continue(progress: Progress) -> jax.Array:
        _, losses, index = progress
        is_stable = losses[index] < DIVERGENCE_FACTOR * losses[0]
        is_finished = (losses <= target_loss).any()
        is_finished &= index * EVALUATION_INTERVAL >= min_step_count
        return is_stable & (index < max_index) & ~is_finished

    def run_interval(progress: Progress) -> Progress:
        state, losses, index = progress
        step_indices = index * EVALUATION_INTERVAL + jnp.arange(EVALUATION_INTERVAL)
        state, _ = jax.lax.scan(run_step, state, step_indices)
        return record_loss(state, losses, index + 1)

    start = record_loss(initial_state, jnp.full(max_index + 1, jnp.nan), jnp.array(0))
    return jax.lax.while_loop(should_continue, run_interval, start)


@jax.jit
def interpolate_steps_to_target(losses: jax.Array, target_loss: float) -> jax.Array:
    """Returns the step at which the log loss first crosses the target, or infinity."""
    is_reached = losses <= target_loss
    index = jnp.argmax(is_reached)
    above = jnp.log(losses[index - 1] / target_loss)
    below = jnp.log(losses[index] / target_loss)
    steps = EVALUATION_INTERVAL * (index - 1 + above / (above - below))
    return jnp.where(is_reached.any(), jnp.where(index > 0, steps, 0), jnp.inf)


def measure_steps_to_target(
    workload: Workload,
    target_loss: float,
    optimizer: Optimizer,
    data: Data,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
) -> Measurements:
    """Returns the measurements in `SCHEMA` for one run."""
    variables = training.init_model(workload, data, seed)
    state, losses, _ = train_to_target(
        workload, target_loss, optimizer, data, hyperparameters, seed, variables
    )
    steps = interpolate_steps_to_target(losses, target_loss)
    penalty = workload.steps * (jnp.nanmin(losses) / target_loss)
    return {
        "penalized_steps": jnp.where(steps < jnp.inf, steps, penalty),
        "steps": steps,
        "max_steps": workload.steps,
        "test_loss": training.compute_evaluation_loss(
            workload, state.variables, data.test
        ),
    }


def make_objective(workload: Workload, data: Data, target_loss: float) -> Objective:
    """Returns the objective of reaching `target_loss` within `workload.steps`."""
    return Objective(
        f"{workload.title}, batch size {workload.batch_size}",
        functools.partial(measure_steps_to_target, workload, target_loss),
        SCHEMA,
        data,
        workload.ranges,
    )
