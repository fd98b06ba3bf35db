"""The stability limits, and the time-to-target benchmark."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks import training
from benchmarks.convergence import results, stability, time_to_target
from benchmarks.convergence.stability import Variant
from benchmarks.data import Data, Split
from benchmarks.models import MLP
from benchmarks.optimizers import FIXED_ALPHAS, OPTIMIZERS
from benchmarks.tuning.cache import Cache
from benchmarks.tuning.comparisons import Comparison
from benchmarks.tuning.results import Stage
from benchmarks.tuning.statistics import Difference
from benchmarks.tuning.trial_runner import TrialRunner
from benchmarks.workloads import Workload
from fcgd_optax import fcgd

FCGD_OPTIONS = {
    Variant.MASKED: {},
    Variant.UNMASKED: {"perturb": False},
    Variant.EMA: {"history": "ema"},
    Variant.LONG_EMA: {"history": "ema", "memory_size": 1000},
}
# Only a bias is learned, so the loss of SGD is (1 - 2 * learning_rate) ** (2 * steps).
BIAS_SPLIT = Split(np.zeros((4, 1), np.float32), np.ones((4, 1), np.float32))
BIAS_DATA = Data(BIAS_SPLIT, BIAS_SPLIT, BIAS_SPLIT)
BIAS_WORKLOAD = Workload("Bias", None, MLP((1,)), steps=100)


def compute_iterates(tx, curvature, step_count):
    def run_step(carry, _):
        x, state = carry
        update, state = tx.update(curvature * x, state)
        return (x + update, state), x

    x = jnp.ones_like(curvature)
    return jax.lax.scan(run_step, (x, tx.init(x)), length=step_count)[1]


@pytest.mark.optimized
@pytest.mark.parametrize("variant", Variant)
def test_library_is_stable_below_each_limit_and_unstable_above(variant):
    run_count, step_count, gap = 1, 600, 0.002
    if variant == Variant.MASKED:  # Rare runs dominate the mean square.
        run_count, step_count, gap = 20_000, 60, 0.02

    @jax.jit
    def compute_growth(learning_rate, alpha):
        def run_with_key(key):
            tx = fcgd(learning_rate, alpha, key=key, **FCGD_OPTIONS[variant])
            return compute_iterates(tx, 1.0, step_count)

        squares = (jax.vmap(run_with_key)(jnp.arange(run_count)) ** 2).mean(axis=0)
        return squares[-10:].mean() / squares[step_count // 2 :][:10].mean()

    for alpha in FIXED_ALPHAS:
        limit = stability.compute_limit(variant, alpha)
        assert compute_growth((1 - gap) * limit, alpha) < 1
        assert compute_growth((1 + gap) * limit, alpha) > 1


@pytest.mark.parametrize("variant", Variant)
def test_predicted_speedup_matches_low_curvature_direction(variant):
    # The prediction applies when the halving time is much longer than the history.
    curvature = 1e-4 if variant.memory_size == 10 else 3e-6

    def count_steps_to_halve(tx):
        return int(
            np.argmax(compute_iterates(tx, curvature, int(0.4 / curvature)) < 0.5)
        )

    tx = fcgd(stability.compute_limit(variant, 0.1), 0.1, **FCGD_OPTIONS[variant])
    speedup = count_steps_to_halve(optax.sgd(2.0)) / count_steps_to_halve(tx)
    assert speedup == pytest.approx(stability.compute_max_speedup(variant, 0.1), 0.01)


def run_four_learning_rates(directory, stage):
    objective = time_to_target.make_objective(BIAS_WORKLOAD, BIAS_DATA, 0.1)
    rates = {"fast": 0.01, "slow": 0.004, "slower": 0.002, "diverges": 2.0}
    trials = {name: {"learning_rate": rate} for name, rate in rates.items()}
    runner = TrialRunner(objective, OPTIMIZERS, Cache(directory))
    return runner.run_trials(stage, "SGD", trials, [0])


def test_time_to_target_counts_steps_and_censored_runs(tmp_path):
    runs = run_four_learning_rates(tmp_path, Stage.EVALUATION)
    expected_steps = np.log(0.1) / np.log(0.98) / 2
    assert runs.frame.steps[0] == pytest.approx(expected_steps, 1e-3)
    assert runs.frame.test_loss[0] == pytest.approx(0.98**120, 1e-3)
    assert runs.rank_trials() == ["fast", "slow", "slower", "diverges"]
    assert runs.count_censored() == 3
    assert runs.exclude("trial", ["fast"]).compute_mean_cost() == pytest.approx(100)


def test_selection_stage_reuses_cache_and_omits_evaluation_columns(tmp_path):
    run_four_learning_rates(tmp_path, Stage.EVALUATION)
    frame = run_four_learning_rates(tmp_path, Stage.SEARCH).frame
    assert len(list(tmp_path.rglob("output.pkl"))) == 1
    assert not {"steps", "test_loss"} & set(frame.columns)


@pytest.mark.parametrize(("min_step_count", "expected"), [(0, 60), (20, 60), (80, 80)])
def test_run_continues_until_target_and_min_step_count(min_step_count, expected):
    variables = training.init_model(BIAS_WORKLOAD, BIAS_DATA, 0)
    arguments = OPTIMIZERS["SGD"], BIAS_DATA, {"learning_rate": 0.01}, 0, variables
    progress = time_to_target.train_to_target(
        BIAS_WORKLOAD, 0.1, *arguments, min_step_count
    )
    assert 10 * progress.last_index == expected


@pytest.mark.parametrize(
    ("censored", "mean", "outcome"),
    [
        (None, -1, "better"),
        ("baseline", -1, "better"),
        ("candidate", -1, "inconclusive"),
        ("candidate", 1, "worse"),
        ("baseline", 1, "inconclusive"),
        ("baseline", 0, "inconclusive"),
        (None, 0, "equivalent"),
    ],
)
def test_censored_optimizer_is_never_reported_faster(censored, mean, outcome):
    difference = Difference(
        mean,
        0.01,
        12,
        is_candidate_censored=censored == "candidate",
        is_baseline_censored=censored == "baseline",
    )
    assert results.get_censored_outcome(Comparison(None, difference, 0.1)) == outcome
