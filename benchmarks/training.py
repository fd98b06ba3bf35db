"""The training loop of all benchmarks. It is pure, so it can be jitted and vmapped."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from benchmarks import linen
from benchmarks.common.memory import count_elements, count_state_bytes
from benchmarks.data import Data, Split
from benchmarks.linen import Variables
from benchmarks.optimizers import Hyperparameters, Optimizer
from benchmarks.workloads import Workload


class TrainingState(NamedTuple):
    """Everything that a training step changes."""

    variables: Variables
    optimizer_state: optax.OptState


# Takes the state and the step index, and has the signature that `lax.scan` requires.
type TrainingStep = Callable[[TrainingState, jax.Array], tuple[TrainingState, None]]


def init_model(workload: Workload, data: Data, seed: ArrayLike) -> Variables:
    """Returns the initial variables, which are the same for every optimizer."""
    model_key, _ = _derive_keys(seed)
    return linen.init_variables(workload.model, model_key, data.train.x[:1])


def init_training(
    workload: Workload,
    optimizer: Optimizer,
    data: Data,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
    initial_variables: Variables,
) -> tuple[TrainingState, TrainingStep]:
    """Returns the initial state and the training step.

    A seed gives every optimizer the same batches and dropout masks.
    """
    x, y = jax.device_put(data.train)
    model_key, batch_key = _derive_keys(seed)
    tx = _make_transformation(workload, optimizer, hyperparameters, seed)

    def sample_batch(step_index: jax.Array) -> Split:
        if workload.batch_size is None:
            return Split(x, y)
        key = jax.random.fold_in(batch_key, step_index)
        rows = jax.random.randint(key, (workload.batch_size,), 0, len(x))
        return Split(x[rows], y[rows])

    def run_step(
        state: TrainingState, step_index: jax.Array
    ) -> tuple[TrainingState, None]:
        params, mutable = state.variables
        batch = sample_batch(step_index)
        key = jax.random.fold_in(model_key, step_index + 1)

        def compute_loss(params: optax.Params) -> tuple[jax.Array, optax.Params]:
            variables = Variables(params, mutable)
            return linen.compute_training_loss(workload, variables, batch, key)

        grads, new_mutable = jax.grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = tx.update(grads, state.optimizer_state, params)
        variables = Variables(optax.apply_updates(params, updates), new_mutable)
        return TrainingState(variables, optimizer_state), None

    optimizer_state = tx.init(initial_variables.trainable)
    return TrainingState(initial_variables, optimizer_state), run_step


def train_with_cosine_decay(
    workload: Workload,
    optimizer: Optimizer,
    data: Data,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
) -> tuple[Variables, Variables]:
    """Returns the initial and the final variables. The learning rate decays to 0."""
    decay = optax.cosine_decay_schedule(1.0, workload.steps)

    def get_learning_rate(step_index: ArrayLike) -> jax.Array:
        return hyperparameters["learning_rate"] * decay(step_index)

    scheduled = {**hyperparameters, "learning_rate": get_learning_rate}
    variables = init_model(workload, data, seed)
    initial, run_step = init_training(
        workload, optimizer, data, scheduled, seed, variables
    )
    final, _ = jax.lax.scan(run_step, initial, jnp.arange(workload.steps))
    return initial.variables, final.variables


def measure_state_size(
    workload: Workload,
    optimizer: Optimizer,
    inputs: jax.ShapeDtypeStruct,
    hyperparameters: Hyperparameters,
) -> float:
    """Returns the optimizer's state size, in bytes per parameter of the model."""
    init_variables = functools.partial(linen.init_variables, workload.model)
    params = jax.eval_shape(init_variables, jax.random.key(0), inputs).trainable
    schedule = optax.constant_schedule(hyperparameters["learning_rate"])
    tx = _make_transformation(
        workload, optimizer, {**hyperparameters, "learning_rate": schedule}, seed=0
    )
    return count_state_bytes(tx, params) / count_elements(params)


def _derive_keys(seed: ArrayLike) -> jax.Array:
    """Returns the keys for the model and for sampling batches."""
    return jax.random.split(jax.random.key(seed))


def _make_transformation(
    workload: Workload,
    optimizer: Optimizer,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
) -> optax.GradientTransformation:
    if optimizer.takes_step_count:
        return optimizer.make(seed, step_count=workload.steps, **hyperparameters)
    return optimizer.make(seed, **hyperparameters)
