"""The ways in which users call an optimizer, each built as a step that can be timed."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.data import Split
from benchmarks.models import compute_output_loss
from benchmarks.speed.configs import ALPHA, LEARNING_RATE, OptimizerConfig
from benchmarks.speed.results import MemoryUsage

type Carry = tuple[optax.Params, optax.OptState]
type Wrapper = Callable[[optax.GradientTransformation], optax.GradientTransformation]
type StepBuilder = Callable[[OptimizerConfig, Problem], StepRunner]

MICROBATCH_COUNT = 4
VMAP_RUN_COUNT = 8


class Problem(NamedTuple):
    """Abstract parameters and, for a whole training step, their model and a batch."""

    shapes: optax.Params
    model: nn.Module | None = None
    batch: Split | None = None

    def allocate_arrays(self) -> optax.Params:
        """Returns new random arrays of these shapes, as parameters or gradients."""
        values = np.random.default_rng(0).standard_normal(1009, np.float32) / 50
        return jax.tree.map(
            lambda leaf: jnp.array(np.resize(values, leaf.shape)), self.shapes
        )

    def get_model_and_batch(self) -> tuple[nn.Module, Split]:
        """Returns the model, and the batch on the default device."""
        if self.model is None or self.batch is None:
            raise ValueError("A training step requires a Problem from make_problem.")
        return self.model, jax.device_put(self.batch)


def make_problem(model: nn.Module, x: np.ndarray, y: np.ndarray) -> Problem:
    """Returns the problem of training `model` on one batch."""
    return Problem(jax.eval_shape(model.init, jax.random.key(0), x), model, Split(x, y))


def get_memory_usage(compiled: jax.stages.Compiled) -> MemoryUsage:
    """Returns the memory that the compiler allocates for a program."""
    analysis = compiled.memory_analysis()
    if analysis is None:
        raise RuntimeError("This backend does not report the memory of a program.")
    live_bytes = (
        analysis.argument_size_in_bytes
        + analysis.output_size_in_bytes
        - analysis.alias_size_in_bytes
    )
    temporary_bytes = analysis.temp_size_in_bytes
    return MemoryUsage(temporary_bytes, peak_bytes=live_bytes + temporary_bytes)


class StepRunner:
    """Runs `carry = step(carry, *arguments)` on each call.

    Args:
        step: The function to run.
        carry: The initial value of its first argument.
        *arguments: Its other arguments, which never change.
        update_count: The number of optimizer updates in one call of `step`.
        jit: The function that compiles `step`, or `None` to run it eagerly.
        donate: Whether the compiled step donates `carry`.
    """

    def __init__(
        self,
        step: Callable[..., object],
        carry: object,
        *arguments: object,
        update_count: int = 1,
        jit: Callable[..., Any] | None = jax.jit,
        donate: bool = True,
    ) -> None:
        self.step, self.carry, self.arguments = step, carry, arguments
        self.update_count = update_count
        self.compile_seconds: float | None = None
        self.memory: MemoryUsage | None = None
        if jit:
            start = time.perf_counter()
            jitted = jit(step, donate_argnums=(0,) if donate else ())
            self.step = compiled = jitted.lower(carry, *arguments).compile()
            self.compile_seconds = time.perf_counter() - start
            self.memory = get_memory_usage(compiled)

    def __call__(self) -> object:
        self.carry = self.step(self.carry, *self.arguments)
        return self.carry


def apply_update(
    tx: optax.GradientTransformation, carry: Carry, grads: optax.Updates
) -> Carry:
    """Returns the parameters and the optimizer state after one update."""
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _scan_updates(
    tx: optax.GradientTransformation, length: int, carry: Carry, grads: optax.Updates
) -> Carry:
    def run_iteration(carry: Carry, _: None) -> tuple[Carry, None]:
        return apply_update(tx, carry, grads), None

    return jax.lax.scan(run_iteration, carry, length=length)[0]


def _init_carry(tx: optax.GradientTransformation, params: optax.Params) -> Carry:
    return params, tx.init(params)


def _make_gradient_fn(
    apply_fn: Callable[..., object],
) -> Callable[[optax.Params, Split], optax.Updates]:
    def compute_loss(params: optax.Params, batch: Split) -> jax.Array:
        outputs = jnp.asarray(apply_fn(params, batch.x))
        return compute_output_loss(outputs, jnp.asarray(batch.y))

    return jax.grad(compute_loss)


def build_single_step(
    config: OptimizerConfig,
    problem: Problem,
    wrapper: Wrapper | None = None,
    inject: bool = False,
    eager: bool = False,
    donate: bool = True,
    alpha: float | None = ALPHA,
) -> StepRunner:
    """Builds one update per call. `inject` applies `optax.inject_hyperparams`."""
    make = optax.inject_hyperparams(config.make) if inject else config.make
    tx = make(LEARNING_RATE, alpha, 0)
    if wrapper:
        tx = wrapper(tx)
    return StepRunner(
        functools.partial(apply_update, tx),
        _init_carry(tx, problem.allocate_arrays()),
        problem.allocate_arrays(),
        jit=None if eager else jax.jit,
        donate=donate and config.is_donated,
    )


def build_scan_step(
    config: OptimizerConfig, problem: Problem, length: int
) -> StepRunner:
    """Builds a `lax.scan` of `length` updates."""
    tx = config.make()
    return StepRunner(
        functools.partial(_scan_updates, tx, length),
        _init_carry(tx, problem.allocate_arrays()),
        problem.allocate_arrays(),
        update_count=length,
        donate=config.is_donated,
    )


def build_vmap_step(
    config: OptimizerConfig, problem: Problem, length: int
) -> StepRunner:
    """Builds a `vmap` of that scan over learning rates, alphas and seeds."""

    def init_run(*hyperparameters: jax.Array) -> Carry:
        return _init_carry(config.make(*hyperparameters), problem.allocate_arrays())

    def scan_run(
        carry: Carry, grads: optax.Updates, *hyperparameters: jax.Array
    ) -> Carry:
        return _scan_updates(config.make(*hyperparameters), length, carry, grads)

    hyperparameters = (
        LEARNING_RATE * jnp.ones(VMAP_RUN_COUNT),
        jnp.linspace(0.1, 0.9, VMAP_RUN_COUNT),
        jnp.arange(VMAP_RUN_COUNT),
    )
    carry = jax.vmap(init_run)(*hyperparameters)
    return StepRunner(
        jax.vmap(scan_run),
        carry,
        jax.tree.map(jnp.copy, carry[0]),
        *hyperparameters,
        update_count=length * VMAP_RUN_COUNT,
        donate=config.is_donated,
    )


def build_sharded_step(config: OptimizerConfig, problem: Problem) -> StepRunner:
    """Builds one update, with each leaf sharded on its first axis if that divides."""
    tx, mesh = config.make(), Mesh(np.array(jax.devices()), "x")

    def shard_leaf(leaf: jax.Array) -> jax.Array:
        spec = PartitionSpec(None if len(leaf) % mesh.size else "x")
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    params = jax.tree.map(shard_leaf, problem.allocate_arrays())
    grads = jax.tree.map(shard_leaf, problem.allocate_arrays())
    step = functools.partial(apply_update, tx)
    # The first update gives the scalars in the state their final shardings.
    carry = jax.jit(step, donate_argnums=0)(_init_carry(tx, params), grads)
    return StepRunner(step, carry, grads)


def build_accumulation_step(
    config: OptimizerConfig, problem: Problem, use_scan: bool
) -> StepRunner:
    """Builds a training step on microbatches, with `optax.microbatch` or a scan."""
    tx, (model, batch) = config.make(), problem.get_model_and_batch()
    microbatch_size = len(batch.x) // MICROBATCH_COUNT
    compute_gradient = _make_gradient_fn(model.apply)

    def accumulate_with_scan(params: optax.Params, batch: Split) -> optax.Updates:
        def add_gradient(total: optax.Updates, x: Split) -> tuple[optax.Updates, None]:
            return optax.tree.add(total, compute_gradient(params, x)), None

        microbatches = jax.tree.map(
            lambda x: x.reshape(-1, microbatch_size, *x.shape[1:]), batch
        )
        zeros = optax.tree.zeros_like(params)
        total, _ = jax.lax.scan(add_gradient, zeros, microbatches)
        return optax.tree.scale(1 / MICROBATCH_COUNT, total)

    accumulate = accumulate_with_scan
    if not use_scan:
        mean = optax.microbatching.AccumulationType.MEAN
        accumulate = optax.microbatch(compute_gradient, 1, microbatch_size, mean)

    def run_step(carry: Carry, batch: Split) -> Carry:
        return apply_update(tx, carry, accumulate(carry[0], batch))

    return StepRunner(run_step, _init_carry(tx, problem.allocate_arrays()), batch)


def build_linen_step(config: OptimizerConfig, problem: Problem) -> StepRunner:
    """Builds a training step on a `TrainState`."""
    model, batch = problem.get_model_and_batch()
    compute_gradient = _make_gradient_fn(model.apply)

    def run_step(state: TrainState, batch: Split) -> TrainState:
        return state.apply_gradients(grads=compute_gradient(state.params, batch))

    state = TrainState.create(
        apply_fn=model.apply, params=problem.allocate_arrays(), tx=config.make()
    )
    return StepRunner(run_step, state.replace(step=jnp.int32(0)), batch)


def build_haiku_step(config: OptimizerConfig, problem: Problem) -> StepRunner:
    """Builds a training step of a `ConvNet` that is rewritten in Haiku."""
    tx, (linen_model, batch) = config.make(), problem.get_model_and_batch()

    def apply_layers(x: jax.Array) -> jax.Array:
        for width in linen_model.widths:
            x = jax.nn.relu(hk.Conv2D(width, 3, stride=2)(x))
        return hk.Linear(10)(x.reshape(len(x), -1))

    model = hk.transform(apply_layers)
    compute_gradient = _make_gradient_fn(lambda params, x: model.apply(params, None, x))

    def run_step(carry: Carry, batch: Split) -> Carry:
        return apply_update(tx, carry, compute_gradient(carry[0], batch))

    params = jax.jit(model.init)(jax.random.key(0), batch.x)
    return StepRunner(run_step, _init_carry(tx, params), batch)


def build_nnx_step(config: OptimizerConfig, problem: Problem) -> StepRunner:
    """Builds a training step of a `ConvNet` that is rewritten in NNX."""
    linen_model, batch = problem.get_model_and_batch()
    rngs, widths = nnx.Rngs(0), linen_model.widths
    layers: list[Callable[[jax.Array], jax.Array]] = []
    for input_width, width in zip((3, *widths), widths, strict=False):
        layers += [nnx.Conv(input_width, width, (3, 3), 2, rngs=rngs), nnx.relu]
    head = nnx.Linear(widths[-1], 10, rngs=rngs)
    model = nnx.Sequential(*layers, lambda x: x.reshape(len(x), -1), head)

    def run_step(
        carry: tuple[nnx.Optimizer, nnx.Sequential], batch: Split
    ) -> tuple[nnx.Optimizer, nnx.Sequential]:
        def compute_loss(model: nnx.Sequential) -> jax.Array:
            return compute_output_loss(model(batch.x), jnp.asarray(batch.y))

        optimizer, model = carry
        optimizer.update(model, nnx.grad(compute_loss)(model))
        return carry

    optimizer = nnx.Optimizer(model, config.make(), wrt=nnx.Param)
    return StepRunner(run_step, (optimizer, model), batch, jit=nnx.jit)
