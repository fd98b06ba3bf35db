"""Random combinations of options and JAX transformations, against the reference.

Each configuration is sampled from its own seed. For more of them, pass `--samples 500`.
"""

import contextlib
import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import scale_by_fcgd, scale_by_fcgd_ema
from tests import reference
from tests.support.arrays import sample_normal
from tests.support.assertions import assert_close
from tests.support.sharding import make_mesh

pytestmark = [pytest.mark.usefixtures("platform"), pytest.mark.optimized]

WRAPPERS = {
    "unwrapped": lambda factory, alpha: factory(alpha),
    "MultiSteps": lambda factory, alpha: optax.MultiSteps(factory(alpha), 2),
    "apply_if_finite": lambda factory, alpha: optax.apply_if_finite(factory(alpha), 3),
    "masked": lambda factory, alpha: optax.masked(factory(alpha), True),
    "inject_hyperparams": lambda factory, alpha: optax.inject_hyperparams(
        lambda alpha: factory(alpha)
    )(alpha),
}


class Configuration(NamedTuple):
    seed: int
    history_dtype: str | None
    memory_size: int
    perturb: bool
    shape: tuple[int, ...]
    loop: str
    wrapper: str
    vmap: bool
    mesh: str | None
    derivative: str | None
    has_history: bool
    alpha_from: str


def sample_configuration(seed):
    rng = random.Random(seed)
    while True:
        config = Configuration(
            seed=seed,
            history_dtype=rng.choice([None, "bfloat16", "float8"]),
            memory_size=rng.choice([1, 3, 10, 11, 22]),
            perturb=rng.choice([True, True, False]),
            shape=rng.choice([(2,), (4, 6), (2, 3, 5), (4, 2**13)]),
            loop=rng.choice(["eager", "jit", "scan", "scan"]),
            wrapper=rng.choice(list(WRAPPERS)),
            vmap=rng.choice([False, True]),
            mesh=rng.choice([None, "Auto", "Explicit", "shard_map"]),
            derivative=rng.choice([None, "forward", "reverse"]),
            has_history=rng.choice([True] * 4 + [False]),
            alpha_from=rng.choice(["factory", "factory", "update"]),
        )
        # apply_if_finite cannot branch on a per-device predicate, even around Adam.
        is_per_device = config.mesh == "shard_map" or (
            config.mesh == "Explicit" and config.vmap
        )
        if config.wrapper == "apply_if_finite" and is_per_device:
            continue
        return config if config.has_history else config._replace(history_dtype=None)


def pytest_generate_tests(metafunc):
    seeds = range(metafunc.config.getoption("samples"))
    configs = list(map(sample_configuration, seeds))
    multi_ema = {"has_history": False, "history_dtype": None, "memory_size": 1000}
    configs += [config._replace(**multi_ema) for config in configs[::4]]
    cases = []
    for config in configs:
        platform = "cuda" if config.has_history and config.seed % 2 else "native"
        cases.append(
            pytest.param(
                config, platform, id=f"{platform}-{config.seed}-{config.memory_size}"
            )
        )
    metafunc.parametrize(("config", "platform"), cases, indirect=["platform"])


def sample_gradients(config, seed):
    """Each step's maximum is a power of two, so float8 rounds as in the reference."""
    step_count = min(config.memory_size + 3, 25)
    grads = sample_normal(step_count, *config.shape, seed=seed).clip(-3.9, 3.9)
    grads.reshape(step_count, -1)[:, 0] = 4
    return (grads.T * np.float32(2) ** (np.arange(step_count) % 3)).T


def run_updates(config, alpha, grads, key):
    """Returns the updates for one sequence of gradients."""

    def get_extra_args(alpha):
        return {"alpha": alpha} if config.alpha_from == "update" else {}

    def make_transform(alpha, key):
        options = {"memory_size": config.memory_size, "perturb": config.perturb}
        factory = functools.partial(scale_by_fcgd_ema, **options)
        if config.has_history:
            factory = functools.partial(
                scale_by_fcgd, key=key, history_dtype=config.history_dtype, **options
            )
        factory_alpha = alpha if config.alpha_from == "factory" else None
        return WRAPPERS[config.wrapper](factory, factory_alpha)

    def run_step(alpha, state, grad):
        tx = make_transform(alpha, 0)
        update, state = tx.update(grad, state, **get_extra_args(alpha))
        return state, update

    alpha = jnp.asarray(alpha)
    state = make_transform(alpha, key).init(grads[0])
    if config.mesh == "shard_map":
        by_shape = {
            config.shape: P("x"),
            (config.memory_size + 1, *config.shape): P(None, "x"),
        }

        def get_spec(x):
            return P() if x.dtype == "uint32" else by_shape.get(x.shape, P())

        specs = jax.tree.map(get_spec, state), P("x")
        mapped = jax.shard_map(
            run_step, mesh=make_mesh(), in_specs=(P(), *specs), out_specs=specs
        )
        run_step = jax.jit(mapped)
    repeats = 2 if config.wrapper == "MultiSteps" else 1
    grads = jnp.repeat(grads, repeats, axis=0) if repeats > 1 else grads
    if config.loop == "scan":
        updates = jax.lax.scan(functools.partial(run_step, alpha), state, grads)[1]
        return updates[repeats - 1 :: repeats]
    if config.loop == "jit":
        run_step = jax.jit(run_step)
    # Dynamic indexing compiles one kernel, where unstacking compiles one per step.
    updates = jnp.zeros_like(grads)
    for step in range(len(grads)):
        grad = jax.lax.dynamic_index_in_dim(grads, step, keepdims=False)
        state, update = run_step(alpha, state, grad)
        updates = jax.lax.dynamic_update_index_in_dim(updates, update, step, axis=0)
    return updates[repeats - 1 :: repeats]


def compute_expected(config, alpha, grads, key, direction):
    """The updates, and their derivatives along `direction`, in float64."""
    alpha = float(alpha)
    masks = reference.compute_masks(
        len(grads), config.memory_size, int(key), config.perturb
    )
    past = reference.round_to_history_dtype(grads, config.history_dtype)

    def compute_sums(grads, alpha=alpha):
        if config.has_history:
            return reference.compute_fractional_sums(grads, alpha, masks)
        return reference.compute_ema_sums(
            grads, alpha, config.memory_size, config.perturb
        )

    derivative = reference.differentiate(functools.partial(compute_sums, past), alpha)
    cotangent = np.tensordot(compute_sums(np.eye(len(grads))).T, direction, 1)
    return {
        None: compute_sums(past) - past + grads,
        "forward": [derivative, compute_sums(direction)],
        "reverse": [np.vdot(derivative, direction), cotangent],
    }


def compute_actual(config, alpha, grads, key, direction):
    """Returns the library's results. Float8 is differentiable only in alpha."""
    if config.derivative is None:
        return run_updates(config, alpha, grads, key), []

    def run_with_alpha(alpha):
        return run_updates(config, alpha, grads, key)

    def run_with_grads(grads):
        return run_updates(config, alpha, grads, key)

    if config.derivative == "forward":
        updates, derivative = jax.jvp(run_with_alpha, (alpha,), (jnp.ones_like(alpha),))
        if config.history_dtype == "float8":
            return updates, [derivative]
        return updates, [derivative, jax.jvp(run_with_grads, (grads,), (direction,))[1]]
    if config.history_dtype == "float8":
        updates, pull_back = jax.vjp(run_with_alpha, alpha)
    else:
        updates, pull_back = jax.vjp(
            lambda *args: run_updates(config, *args, key), alpha, grads
        )
    return updates, list(pull_back(direction))


def test_random_configuration_matches_reference(config):
    runs = [
        (
            alpha,
            sample_gradients(config, seed),
            np.int32(seed),
            abs(sample_gradients(config, seed)),
        )
        for seed, alpha in enumerate(np.float32([0.2, 0.7]), 2 * config.seed)
    ][: 1 + config.vmap]
    function = functools.partial(compute_actual, config)
    args = [np.stack(x) for x in zip(*runs, strict=True)] if config.vmap else runs[0]
    function = jax.vmap(function) if config.vmap else function
    context = contextlib.nullcontext()
    if config.mesh in ("Auto", "Explicit"):
        mesh, batch = make_mesh(config.mesh), ["y"] * config.vmap
        specs = [P(*batch), P(*batch, None, "x")] * 2
        args = jax.device_put(list(args), [NamedSharding(mesh, x) for x in specs])
        context = jax.set_mesh(mesh)
    with context:
        results = (jax.jit(function) if config.loop == "scan" else function)(*args)

    for i, arguments in enumerate(runs):
        index = i if config.vmap else ...
        updates, derivatives = jax.tree.map(
            lambda x, i=index: np.asarray(x)[i], results
        )
        expected = compute_expected(config, *arguments)
        assert_close(updates, expected[None], 2e-6)
        # A bfloat16 history rounds a derivative as it rounds a gradient.
        tolerances = [2e-4, 2e-2 if config.history_dtype == "bfloat16" else 2e-6]
        for j, derivative in enumerate(derivatives):
            assert_close(derivative, expected[config.derivative][j], tolerances[j])
