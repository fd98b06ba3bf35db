"""The study of final loss: its stages, comparisons and transfer rules."""

import jax
import numpy as np
import pandas as pd
import pytest
from benchmarks.study.transfer_rules import DecayRule, LearningRateRule

from benchmarks.study import comparisons, local_minima, stages, tables, transfer_rules
from benchmarks.study.final_loss import SCHEMA
from benchmarks.study.protocol import BUDGET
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
    runs = stages.run_all_stages(
        QuadraticRunner(best_rates, improvement),
        lambda: QuadraticRunner(best_rates),
        "SGD",
        BUDGET,
        evaluate_transfer=False,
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
    ("name", "base_values", "learning_rate_rule"),
    [
        (
            "FCAdam",
            {"learning_rate": 0.01, "b1": 0.9, "b2": 0.99, "weight_decay": 0.0},
            LearningRateRule.DIVIDE_BY_GAIN,
        ),
        (
            "FCSGD",
            {"learning_rate": 0.1, "momentum": 0.9},
            LearningRateRule.PRESERVE_EFFECTIVE_RATE,
        ),
    ],
)
def test_adjust_hyperparameters_is_the_rule_that_the_pilot_selected(
    name, base_values, learning_rate_rule
):
    rule = transfer_rules.select_rule(name)
    assert rule == (DecayRule.DIVIDE_BY_GAIN, learning_rate_rule)
    expected = transfer_rules.apply_rule(rule, name, base_values, 0.3)
    actual = transfer_rules.apply_library_rule(name, base_values, 0.3)
    assert actual == pytest.approx(expected)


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
