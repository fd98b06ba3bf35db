"""The tuning package: its cache, hyperparameter search and statistics."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fcgd_optax
from benchmarks.common import timing
from benchmarks.ranges import Range
from benchmarks.study.final_loss import SCHEMA
from benchmarks.study.protocol import BUDGET, REFINED_BUDGET
from benchmarks.tuning import sampling, search, statistics
from benchmarks.tuning.cache import Cache
from benchmarks.tuning.comparisons import Comparison, make_family
from benchmarks.tuning.results import Runs, Stage, load_frame, save_frame
from benchmarks.tuning.statistics import Difference
from tests.benchmarks.fake_runner import QuadraticRunner
from tests.support.arrays import sample_normal


@pytest.fixture
def run_cached(tmp_path, monkeypatch):
    """Returns a function that gives a run's output and the machine that ran it."""

    def run_on_machine(machine, function, shared_input=None, x=2.0):
        monkeypatch.setattr(timing, "describe_machine", lambda: {"name": machine})
        program = jax.jit(lambda shared_input, x: {"y": function(shared_input, x)})
        (result,) = Cache(tmp_path).run_batch(program, shared_input, [(x,)], "")
        return result.outputs["y"], result.machine.removeprefix("name ")

    return run_on_machine


def test_cache_key_covers_program_inputs_and_versions(
    run_cached, tmp_path, monkeypatch
):
    def run_product(machine, alpha=0.5, data=1.0, x=2.0):
        def multiply(data, x):
            return data * x * fcgd_optax.gl_weights(alpha)[1]

        return run_cached(machine, multiply, np.float32(data), x)

    assert run_product("old") == run_product("new") == (0.5, "old")
    assert run_product("new", alpha=0.75) == (0.25, "new")
    assert run_product("new", data=2.0) == run_product("new", x=4.0) == (1, "new")
    with monkeypatch.context() as patch:
        patch.setattr("benchmarks.tuning.cache.version", lambda name: "99")
        assert run_product("upgraded") == (0.5, "upgraded")
    for path in tmp_path.rglob("output.pkl"):
        path.write_bytes(b"")
    assert run_product("again") == (0.5, "again")


@pytest.mark.parametrize("location", ["top level", "nested jit", "scan", "key"])
def test_cache_key_covers_large_closed_over_arrays(location, run_cached):
    def run_with_constant(machine, value):
        table = np.full(300, value, np.float32)
        keys = jax.random.split(jax.random.key(value), 300)

        def add_table(x):
            return (x + table).mean()

        functions = {
            "top level": add_table,
            "nested jit": jax.jit(add_table),
            "scan": lambda x: jax.lax.fori_loop(0, 1, lambda _, x: add_table(x), x),
            "key": lambda x: x + jax.random.uniform(keys[-1]),
        }
        return run_cached(machine, lambda _, x: functions[location](x))

    first = run_with_constant("first", 1)
    assert run_with_constant("edited", 2)[0] != first[0]
    assert run_with_constant("repeated", 1) == first


def test_saved_results_preserve_machine_column(tmp_path):
    frame = pd.DataFrame({"seed": range(4), "machine": list("aaba")})
    save_frame(frame, tmp_path / "runs.csv")
    assert load_frame(tmp_path / "runs.csv").machine.tolist() == list("aaba")


@pytest.mark.parametrize(
    ("search_range", "midpoint"),
    [(Range(1, 3, "linear"), 2), (Range(0.1, 10), 1), (Range(0, 0.99, "decay"), 0.9)],
)
def test_range_midpoint_and_bounds_on_each_scale(search_range, midpoint):
    assert search_range.interpolate(0.5) == pytest.approx(midpoint)
    bounds = sorted(map(search_range.interpolate, (0, 1)))
    assert bounds == pytest.approx(search_range[:2])


def test_each_hyperparameter_has_its_own_sobol_coordinate():
    rate_only = {sampling.EFFECTIVE_LEARNING_RATE: Range(1, 2)}
    space = rate_only | dict.fromkeys(["b1", "momentum", "kappa"], Range(1, 2))
    assert len(set(sampling.assign_coordinates(space).values())) == 4
    shared_points = sampling.sample_sobol_points(rate_only, 8, 0)
    assert (sampling.sample_sobol_points(space, 8, 0)[:, :5] == shared_points).all()


@pytest.mark.parametrize("best_rate", [1e-4, 1.0, 300.0])
def test_search_range_expands_until_it_contains_optimum(best_rate):
    runner = QuadraticRunner({"SGD": best_rate})
    runs = search.search_with_expansion(runner, ["SGD"], 1.0, BUDGET)
    actual = runs.get_best_hyperparameters("SGD")["learning_rate"]
    assert actual == pytest.approx(best_rate, 0.1)
    assert len(runs.select(stage=Stage.SEARCH).frame) == BUDGET.trial_count
    assert (Stage.DISCARDED in set(runs.frame.stage)) == (best_rate != 1)


def test_optimizers_with_same_base_get_equal_ranges_and_trials():
    runner = QuadraticRunner({"SGD": 50.0, "FCGD": 1.0})
    runs = search.search_with_expansion(runner, ["SGD", "FCGD"], 1.0, BUDGET)
    counts = runs.frame.groupby(["stage", "optimizer"]).size().unstack()
    assert counts.SGD.equals(counts.FCGD)
    assert Stage.DISCARDED in counts.index
    trials = runs.select(stage=Stage.SEARCH, optimizer="FCGD").frame
    assert trials.learning_rate.max() > 30


def test_added_optimizer_gets_existing_range_without_expansion():
    runner = QuadraticRunner({"SGD": 1.0, "FCGD": 1000.0})
    existing = search.tune_and_evaluate(runner, ["SGD"], BUDGET)
    added = search.replace_optimizers(runner, ["FCGD"], existing, BUDGET)
    added = added.select(optimizer="FCGD")
    assert len(added.frame) == len(existing.exclude("stage", [Stage.SWEEP]).frame)
    assert 5 < added.frame.learning_rate.max() <= search.SEARCH_RANGE_FACTOR


def test_refinement_samples_near_optimum():
    runner = QuadraticRunner({"SGD": 1.0})
    runs = search.search_with_expansion(runner, ["SGD"], 1.0, REFINED_BUDGET)
    trials = runs.select(stage=Stage.SEARCH).frame
    assert len(trials) == 2 * BUDGET.trial_count
    assert trials.learning_rate[BUDGET.trial_count :].between(0.7, 1.4).all()


@pytest.mark.parametrize("family_size", [1, 12])
def test_intervals_match_scipy_paired_t_test(family_size):
    candidate, baseline = sample_normal(10).astype(float), sample_normal(10, seed=1) / 3
    result = stats.ttest_rel(candidate, baseline)
    difference = statistics.compute_paired_difference(candidate, baseline)
    family = make_family([Comparison(None, difference, 0.05)] * family_size)
    expected = result.confidence_interval(1 - 0.05 / family_size)
    assert family[0].compute_interval() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mean", "selection_error", "outcome"),
    [
        (0.03, 0, "equivalent"),
        (0.049, 0, "worse"),
        (-0.2, 0, "better"),
        (-0.2, 0.1, "inconclusive"),
    ],
)
def test_interval_determines_test_outcome(mean, selection_error, outcome):
    difference = Difference(mean, 0.001, 20, selection_error)
    assert Comparison(None, difference, 0.05, 12).get_outcome() == outcome


def test_bootstrap_selects_second_best_when_best_is_not_sampled():
    rows = [{"stage": Stage.SEARCH, "trial": str(i)} for i in range(128)]
    for i in (0, 1):
        rows.append(
            {"stage": Stage.SELECTION, "trial": str(i), "validation_loss": 1 + i}
        )
        rows.append(
            {"stage": Stage.EVALUATION, "trial": str(i), "test_loss": np.exp(i)}
        )
    runs = Runs(pd.DataFrame(rows), SCHEMA).assign(
        optimizer="Adam", seed=0, initial_validation_loss=1e9, initial_test_loss=1e9
    )
    costs = statistics.bootstrap_selected_cost(runs, "Adam")
    p_absent = (1 - 1 / 128) ** 128
    assert np.mean(costs == 0) == pytest.approx(1 - p_absent, abs=0.03)
    assert np.mean(costs == 1) == pytest.approx(p_absent * (1 - p_absent), abs=0.03)


def test_diverged_run_has_initial_loss_of_same_split():
    frame = pd.DataFrame({"test_loss": [np.nan, np.inf, 9, 1], "seed": range(4)})
    runs = Runs(frame, SCHEMA).assign(
        trial="0", initial_validation_loss=0.1, initial_test_loss=np.e
    )
    assert runs.get_log_costs(SCHEMA.evaluation_cost)["0"].tolist() == [1, 1, 1, 0]
    assert runs.count_censored() == 3
