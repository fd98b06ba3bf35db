"""Paired differences between optimizers, and their standard errors."""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.tuning.results import Runs, Stage

RESAMPLE_COUNT = 4000


class Difference(NamedTuple):
    """The mean paired difference of a candidate from a baseline.

    Attributes:
        mean: The mean over the seeds.
        seed_error: The standard error from the evaluation seeds.
        seed_count: The number of evaluation seeds.
        selection_error: The standard error from the selection of hyperparameters.
        is_candidate_censored: Whether the cap replaced the cost of any candidate run.
        is_baseline_censored: Whether the cap replaced the cost of any baseline run.
        is_undefined: Whether a cost was 0 or less, so that `mean` has no meaning.
    """

    mean: float
    seed_error: float
    seed_count: int
    selection_error: float = 0.0
    is_candidate_censored: bool = False
    is_baseline_censored: bool = False
    is_undefined: bool = False

    def compute_interval(self, family_size: int = 1) -> tuple[float, float]:
        """Returns a 95% t-interval, Bonferroni-corrected for `family_size` of them."""
        t = stats.t.isf(0.025 / family_size, self.seed_count - 1)
        half_width = t * np.hypot(self.seed_error, self.selection_error)
        return self.mean - half_width, self.mean + half_width


def compute_paired_difference(candidate: pd.Series, baseline: pd.Series) -> Difference:
    """Compares two series that are indexed by the same seeds."""
    differences = np.asarray(candidate - baseline)
    return Difference(differences.mean(), stats.sem(differences), len(differences))


def compare_trials(candidate: Runs, baseline: Runs) -> Difference:
    """Compares the log evaluation costs of two trials that ran on the same seeds."""
    log_costs = (
        runs.get_log_costs(runs.schema.evaluation_cost).squeeze("columns")
        for runs in (candidate, baseline)
    )
    return compute_paired_difference(*log_costs)._replace(
        is_candidate_censored=candidate.count_censored() > 0,
        is_baseline_censored=baseline.count_censored() > 0,
        is_undefined=candidate.has_nonpositive_cost()
        or baseline.has_nonpositive_cost(),
    )


def compare_tuned(
    runs: Runs, candidate: str, baseline: str, baseline_runs: Runs | None = None
) -> Difference:
    """Compares the best trials of two optimizers, including the selection variance.

    The baseline's runs are in `runs`, unless `baseline_runs` is given.
    """
    baseline_runs = baseline_runs or runs
    difference = compare_trials(
        runs.select_evaluation_runs(candidate),
        baseline_runs.select_evaluation_runs(baseline),
    )
    resampled_differences = bootstrap_selected_cost(runs, candidate)
    resampled_differences -= bootstrap_selected_cost(baseline_runs, baseline)
    return difference._replace(selection_error=np.nanstd(resampled_differences))


def bootstrap_selected_cost(runs: Runs, optimizer: str) -> np.ndarray:
    """Returns the mean log evaluation cost of the best trial in each resample.

    A resample draws the search's trials and the selection seeds with replacement, and
    selects the best finalist among those drawn. If there is none, its cost is NaN. All
    optimizers get the same resamples.
    """
    runs, schema = runs.select(optimizer=optimizer), runs.schema
    selection_costs = runs.select(stage=Stage.SELECTION).get_log_costs(
        schema.selection_cost
    )
    finalists = selection_costs.columns
    trials = pd.Index(runs.select(stage=Stage.SEARCH).frame.trial)
    is_trial_drawn, seed_indices = _draw_resamples(len(trials), len(selection_costs))
    is_finalist_drawn = is_trial_drawn[:, trials.get_indexer(finalists)]

    mean_costs = selection_costs.to_numpy()[seed_indices].mean(axis=1)
    best_indices = np.where(is_finalist_drawn, mean_costs, np.inf).argmin(axis=1)
    evaluation_runs = runs.select(stage=Stage.EVALUATION)
    evaluation_costs = evaluation_runs.get_log_costs(schema.evaluation_cost).mean()
    selected_costs = evaluation_costs[finalists].to_numpy()[best_indices]
    return np.where(is_finalist_drawn.any(axis=1), selected_costs, np.nan)


@functools.cache
def _draw_resamples(trial_count: int, seed_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns which trials each bootstrap resample contains, and its seeds."""
    rng = np.random.default_rng(0)
    probabilities = np.full(trial_count, 1 / trial_count)
    counts = rng.multinomial(trial_count, probabilities, RESAMPLE_COUNT)
    return counts > 0, rng.integers(seed_count, size=(RESAMPLE_COUNT, seed_count))
