"""The study of final loss: its stages, comparisons and transfer rules."""

import re

import jax
import numpy as np
import pandas as pd
import pytest

from benchmarks.optimizers import Optimizer
from benchmarks.study import comparisons, local_minima, stages, tables, transfer
from benchmarks.study.final_loss import SCHEMA
from benchmarks.study.protocol import BUDGET
from benchmarks.study.registry import BUILT_IN, Registry
from benchmarks.study.step_ratio import interpolate_step_ratio
from benchmarks.tuning import search
from benchmarks.tuning.comparisons import Comparison
from benchmarks.tuning.results import Runs, Stage
from benchmarks.tuning.statistics import Difference
from tests.benchmarks.fake_runner import QuadraticRunner


@pytest.mark.parametrize(
    ("improvement", "expected_confirmations"), [(0.3, ["equivalent"]), (-0.3, [])]
)
def test_only_an_improvement_is_confirmed_at_second_size(
    improvement, expected_confirmations
):
    best_rates = {"SGD": 1.0, "FCGD": 1.0}
    runs = stages.run_task(
        "co2",
        QuadraticRunner(best_rates, improvement),
        lambda: QuadraticRunner(best_rates),
        BUDGET,
        ["SGD", "FCGD"],
    )
    (comparison,) = comparisons.compare_with_bases({"co2": runs})
    assert comparison.get_outcome() == ("better" if improvement > 0 else "worse")
    confirmations = comparisons.compare_confirmations({"co2": runs})
    assert [x.get_outcome() for x in confirmations] == expected_confirmations


@pytest.mark.parametrize(
    ("candidate_loss", "baseline_loss", "outcome"),
    [
        (0.99, 0.99, "equivalent"),
        (np.nan, np.nan, "inconclusive"),
        (np.inf, 7.0, "inconclusive"),
        (0.99, np.nan, "inconclusive"),
        (np.nan, 0.99, "inconclusive"),
        (0.5, np.nan, "better"),
    ],
)
def test_diverged_optimizers_are_never_equivalent(
    candidate_loss, baseline_loss, outcome
):
    frame = pd.DataFrame(
        {"stage": stage, "optimizer": name, "seed": seed, "test_loss": loss}
        for name, loss in [("FCAdam", candidate_loss), ("Adam", baseline_loss)]
        for stage in (Stage.SELECTION, Stage.EVALUATION, Stage.CONFIRMATION)
        for seed in range(3)
    )
    searches = frame.drop_duplicates("optimizer").assign(stage=Stage.SEARCH)
    runs = Runs(pd.concat([searches, frame], ignore_index=True), SCHEMA).assign(
        trial="0", validation_loss=0.5, initial_validation_loss=1, initial_test_loss=1
    )
    for compare in comparisons.compare_with_bases, comparisons.compare_confirmations:
        (comparison,) = compare({"co2": runs})
        assert comparison.get_outcome() == outcome


@pytest.mark.parametrize(
    ("base", "values", "expected"),
    [
        (
            "Adam",
            {"b1": 0.9, "weight_decay": 0.1},
            {"b1": 0.5635, "learning_rate": 0.01},
        ),
        # The step on a constant gradient stays 0.01 / (1 - 0.9).
        ("Momentum", {"momentum": 0.9}, {"momentum": 0.5635, "learning_rate": 0.04365}),
    ],
)
def test_transfer_control_converts_only_the_momentum(base, values, expected):
    actual = transfer.make_hyperparameters(
        transfer.Treatment.CONTROL, base, values | {"learning_rate": 0.01}, alpha=0.5
    )
    assert actual == pytest.approx(values | expected, 1e-3)


def test_report_lists_what_each_optimizer_searched():
    fixed = Optimizer(None, {}, base="SGD")
    registry = BUILT_IN.merge(Registry({}, {"Fixed": fixed}))
    runner = QuadraticRunner({"Fixed": 1.0, "FCGD": 1.0, "SGD": 1.0})
    runner.optimizers = registry.optimizers
    runs = search.tune_and_evaluate(runner, ["Fixed", "FCGD"], BUDGET)
    rows = tables.build_hyperparameter_table({"co2": runs}, registry)
    searched = [re.findall(r"(\w+)=", list(row.values())[-1]) for row in rows]
    assert searched == [["learning_rate"], ["learning_rate", "alpha"]]


def test_rerun_replaces_only_the_selected_optimizer():
    def run_task(improvement, names, published=None):
        runner = QuadraticRunner({"SGD": 1.0, "FCGD": 1.0}, improvement)
        return stages.run_task("co2", runner, lambda: runner, BUDGET, names, published)

    published = run_task(0.1, ["SGD", "FCGD"])
    actual, expected = (
        run_task(0.3, ["FCGD"], published),
        run_task(0.3, ["SGD", "FCGD"]),
    )
    for name in ("SGD", "FCGD"):
        frames = (
            x.select(optimizer=name).frame.reset_index(drop=True)
            for x in (actual, expected)
        )
        pd.testing.assert_frame_equal(*frames)


@pytest.mark.parametrize(
    ("true_ratio", "error", "expected"),
    [
        (1.5, 0, (1.5, 1.5, 1.5)),
        (1.5, 0.1, (1.5, 1.5 * np.exp(-0.392), 1.5 * np.exp(0.392))),
        (2.5, 0.1, (2.5, 2.5 * np.exp(-0.392), np.inf)),
        (4, 0, (np.inf, np.inf, np.inf)),
        (0.4, 0.1, (0, 0, 0.4 * np.exp(0.392))),
        (0.3, 0, (0, 0, 0)),
    ],
)
def test_step_ratio_inverts_a_power_law_without_extrapolating(
    true_ratio, error, expected
):
    ratios = [0.5, 1, 2, 3]  # Adam's loss is proportional to ratio ** -0.5.
    differences = [Difference(np.log(x / true_ratio) / 2, error, 10**6) for x in ratios]
    assert interpolate_step_ratio(ratios, differences, 1) == pytest.approx(
        expected, 1e-3
    )


@pytest.mark.parametrize(
    ("function", "value_at_ones"),
    [(local_minima.rastrigin, 2), (local_minima.ackley, 3.6253849)],
)
def test_multimodal_functions_match_known_values(function, value_at_ones):
    values = jax.vmap(function)(np.array([[0.0, 0.0], [1.0, 1.0]]))
    np.testing.assert_allclose(values, [0, value_at_ones], atol=1e-5)


@pytest.mark.parametrize("error", [0.001, 0.1, 0.3, 0.5, 5])
def test_forest_plot_has_ticks_for_any_interval_width(error):
    pairing = comparisons.Pairing("co2", "FCAdam", "Adam")
    comparison = Comparison(pairing, Difference(0, error, 12), np.log1p(0.05))
    axis = tables.draw_forest_plot([comparison]).axes[0].xaxis
    low, high = axis.get_view_interval()
    assert sum(low <= tick <= high for tick in axis.get_majorticklocs()) >= 2
