"""The training loop of all benchmarks. It is pure, so it can be jitted and vmapped."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from benchmarks.common.memory import count_bytes, count_state_bytes
from benchmarks.data import Data, Split
from benchmarks.model_interface import PyTree, Variables
from benchmarks.models import Network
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
    return Variables(
        *workload.get_model().init(model_key, jnp.asarray(data.train.x[:1]))
    )


def compute_training_loss(
    workload: Workload, variables: Variables, batch: Split, key: jax.Array
) -> tuple[jax.Array, PyTree]:
    """Returns the loss in training mode, and the model's updated state."""
    model, (params, state) = workload.get_model(), variables
    call_indices = itertools.count()

    def apply_network(inputs: jax.Array) -> jax.Array:
        nonlocal state  # A loss may call the network more than once.
        call_key = jax.random.fold_in(key, next(call_indices))
        outputs, state = model.apply(params, state, call_key, inputs, True)
        return outputs

    loss = workload.loss(apply_network, batch)
    return loss, state


def make_evaluation_network(workload: Workload, variables: Variables) -> Network:
    """Returns the function from inputs to outputs in evaluation mode."""
    model = workload.get_model()
    key = jax.random.key(0)  # For models that also sample in evaluation mode.
    return lambda inputs: model.apply(*variables, key, inputs, False)[0]


def compute_evaluation_loss(
    workload: Workload, variables: Variables, split: Split
) -> jax.Array:
    """Returns the loss in evaluation mode."""
    return workload.loss(make_evaluation_network(workload, variables), split)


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
        params, model_state = state.variables
        batch = sample_batch(step_index)
        key = jax.random.fold_in(model_key, step_index + 1)

        def compute_loss(params: optax.Params) -> tuple[jax.Array, optax.Params]:
            variables = Variables(params, model_state)
            return compute_training_loss(workload, variables, batch, key)

        grads, new_model_state = jax.grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = tx.update(grads, state.optimizer_state, params)
        variables = Variables(optax.apply_updates(params, updates), new_model_state)
        return TrainingState(variables, optimizer_state), None

    optimizer_state = tx.init(initial_variables.params)
    return TrainingState(initial_variables, optimizer_state), run_step


def make_schedule(
    workload: Workload, hyperparameters: Hyperparameters
) -> Hyperparameters:
    """Replaces the learning rate with a linear warmup and a cosine decay to 0.

    The hyperparameters `warmup_fraction` and `decay_exponent` replace the workload's
    warmup and raise the cosine to a power. They are removed from the result.
    """
    others = dict(hyperparameters)
    peak, warmup_steps = others.pop("learning_rate"), workload.warmup_steps
    if "warmup_fraction" in others:
        warmup_steps = others.pop("warmup_fraction") * workload.steps
    exponent = others.pop("decay_exponent", 1.0)
    decay = optax.cosine_decay_schedule(1.0, workload.steps, exponent=exponent)

    def get_learning_rate(step_index: jax.Array) -> jax.Array:
        warmup = jnp.minimum(1.0, (step_index + 1) / jnp.maximum(warmup_steps, 1))
        return peak * decay(step_index) * warmup

    return others | {"learning_rate": get_learning_rate}


def init_scheduled_training(
    workload: Workload,
    optimizer: Optimizer,
    data: Data,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
) -> tuple[TrainingState, TrainingStep]:
    """Calls `init_training` with a new model, and with `make_schedule`'s schedule."""
    scheduled = make_schedule(workload, hyperparameters)
    variables = init_model(workload, data, seed)
    return init_training(workload, optimizer, data, scheduled, seed, variables)


def train_with_cosine_decay(
    workload: Workload,
    optimizer: Optimizer,
    data: Data,
    hyperparameters: Hyperparameters,
    seed: ArrayLike,
) -> tuple[Variables, Variables]:
    """Returns the initial and the final variables."""
    initial, run_step = init_scheduled_training(
        workload, optimizer, data, hyperparameters, seed
    )
    final, _ = jax.lax.scan(run_step, initial, jnp.arange(workload.steps))
    return initial.variables, final.variables


def measure_state_size(
    workload: Workload,
    optimizer: Optimizer,
    inputs: jax.ShapeDtypeStruct,
    hyperparameters: Hyperparameters,
) -> float:
    """Returns the optimizer's state size, in bytes per float32 parameter."""
    params, _ = jax.eval_shape(workload.get_model().init, jax.random.key(0), inputs)
    scheduled = make_schedule(workload, hyperparameters)
    tx = _make_transformation(workload, optimizer, scheduled, seed=0)
    return 4 * count_state_bytes(tx, params) / count_bytes(params)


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
