"""Tests whether the mask escapes local minima, on two multimodal test functions.

Each method's effective learning rate is selected on one set of starting points, and is
evaluated on another. All methods share the starting points and the seeds.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax.typing import ArrayLike

from benchmarks.common.formatting import round_significant
from benchmarks.optimizers import OPTIMIZERS, Hyperparameters
from benchmarks.tuning.cache import Cache

STEP_COUNT, QUICK_STEP_COUNT = 500, 10
# Each seed generates this many starting points, and gives one row of their means.
STARTS_PER_SEED = 100
EVALUATION_SEEDS, SEARCH_SEEDS = range(20), range(20, 28)
EFFECTIVE_LEARNING_RATES = 2.0 ** np.arange(-12, 8.5, 0.5)
ALPHAS = (0.9, 0.5)
# A change in the miss rate below this counts as equivalent.
MARGIN = 0.05
# The values of the column `stage`.
SEARCH_STAGE, EVALUATION_STAGE = "search", "evaluation"


def rastrigin(x: jax.Array) -> jax.Array:
    """Is zero at the origin, and has a local minimum near every integer point."""
    return jnp.sum(x**2 + 10 - 10 * jnp.cos(2 * jnp.pi * x))


def ackley(x: jax.Array) -> jax.Array:
    """Is zero at the origin, and nearly flat with many local minima far from it."""
    radius = jnp.sqrt(jnp.mean(x**2) + 1e-12)  # The offset keeps the gradient finite.
    oscillation = jnp.exp(jnp.mean(jnp.cos(2 * jnp.pi * x)))
    return 20 - 20 * jnp.exp(-0.2 * radius) + jnp.e - oscillation


class Problem(NamedTuple):
    """A test function, with starting points whose coordinates are within `bound`."""

    function: Callable[[jax.Array], jax.Array]
    bound: float
    dimension_count: int


class Method(NamedTuple):
    """A name in the results, a key of `OPTIMIZERS` and fixed hyperparameters."""

    name: str
    optimizer: str
    hyperparameters: Hyperparameters


PROBLEMS = {
    "Rastrigin, 2-D": Problem(rastrigin, 5.12, 2),
    "Rastrigin, 10-D": Problem(rastrigin, 5.12, 10),
    "Ackley, 2-D": Problem(ackley, 32.768, 2),
    "Ackley, 10-D": Problem(ackley, 32.768, 10),
}
QUICK_PROBLEMS = ("Rastrigin, 2-D", "Ackley, 10-D")
GRADIENT_DESCENT = Method("Gradient descent", "SGD", {})
MASKED = {alpha: Method(f"Mask, {alpha}", "FCGD", {"alpha": alpha}) for alpha in ALPHAS}
UNMASKED = {
    alpha: Method(f"No mask, {alpha}", "FCGD", {"alpha": alpha, "perturb": False})
    for alpha in ALPHAS
}


def minimize_from_starts(
    problem: Problem,
    method: Method,
    step_count: int,
    _shared_input: None,
    effective_rate: jax.Array,
    seed: jax.Array,
) -> dict[str, jax.Array]:
    """Returns the fraction of runs that miss the global basin, and their mean value."""
    function, bound, dimension_count = problem
    optimizer = OPTIMIZERS[method.optimizer]
    learning_rate = effective_rate / optimizer.gain(method.hyperparameters)
    schedule = optax.cosine_decay_schedule(learning_rate, step_count)

    def minimize_from_start(run_seed: jax.Array) -> dict[str, jax.Array]:
        tx = optimizer.make(run_seed, learning_rate=schedule, **method.hyperparameters)

        def run_step(
            _: ArrayLike, carry: tuple[jax.Array, optax.OptState]
        ) -> tuple[jax.Array, optax.OptState]:
            x, state = carry
            update, state = tx.update(jax.grad(function)(x), state)
            return x + update, state

        key = jax.random.key(run_seed)
        start = jax.random.uniform(key, (dimension_count,), float, -bound, bound)
        x, _ = jax.lax.fori_loop(0, step_count, run_step, (start, tx.init(start)))
        return {
            "miss_rate": ~jnp.all(abs(x) < 0.5),
            "final_value": jnp.fmin(function(x), function(start)),
        }

    run_seeds = seed * STARTS_PER_SEED + jnp.arange(STARTS_PER_SEED)
    return jax.tree.map(jnp.mean, jax.vmap(minimize_from_start)(run_seeds))


def tune_and_evaluate(
    problem: Problem, method: Method, step_count: int, cache: Cache
) -> pd.DataFrame:
    """Returns a row per searched rate, and per evaluation seed at the best rate."""
    program = jax.jit(
        functools.partial(minimize_from_starts, problem, method, step_count)
    )

    def run_grid(effective_rates: Iterable[float], seeds: range) -> pd.DataFrame:
        runs = list(itertools.product(map(float, effective_rates), seeds))
        results = cache.run_batch(program, None, runs, "Local minima")
        return pd.DataFrame(
            {"effective_learning_rate": rate, "seed": seed, "machine": result.machine}
            | result.outputs
            for (rate, seed), result in zip(runs, results, strict=True)
        )

    means = (
        run_grid(EFFECTIVE_LEARNING_RATES, SEARCH_SEEDS)
        .groupby("effective_learning_rate")
        .agg({"miss_rate": "mean", "final_value": "mean", "machine": "first"})
    )
    best_rate = means.sort_values(["miss_rate", "final_value"]).index[0]
    return pd.concat(
        [
            means.reset_index().assign(stage=SEARCH_STAGE),
            run_grid([best_rate], EVALUATION_SEEDS).assign(stage=EVALUATION_STAGE),
        ]
    )


def run_experiment(cache: Cache, quick: bool) -> pd.DataFrame:
    """Returns the rows of every method on every problem, or of a brief run."""
    step_count = QUICK_STEP_COUNT if quick else STEP_COUNT
    frame = pd.concat(
        tune_and_evaluate(PROBLEMS[title], method, step_count, cache).assign(
            problem=title, method=method.name
        )
        for title in (QUICK_PROBLEMS if quick else PROBLEMS)
        for method in [GRADIENT_DESCENT, *MASKED.values(), *UNMASKED.values()]
    ).reset_index(drop=True)
    measured = ["effective_learning_rate", "miss_rate", "final_value"]
    return frame.assign(**frame[measured].map(round_significant))
