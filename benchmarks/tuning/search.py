"""The stages of tuning, which the package's docstring describes."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.optimizers import SearchSpace
from benchmarks.ranges import Range
from benchmarks.tuning import sampling
from benchmarks.tuning.budget import Budget
from benchmarks.tuning.results import Runs, Stage, concatenate_runs
from benchmarks.tuning.trial_runner import TrialRunner

# The effective learning rates of the sweep, by trial name.
SWEEP_GRID = {str(2.0**exponent): 2.0**exponent for exponent in range(-11, 5)}
# The search covers effective learning rates within this factor of the sweep's best.
SEARCH_RANGE_FACTOR = 10
# A best trial within this fraction of either end of a range is at its boundary.
BOUNDARY_FRACTION = 0.05


class SearchResult(NamedTuple):
    """The runs of a search and selection, and the best trial's quantile per range."""

    runs: Runs
    best_quantiles: dict[str, float]


def tune_and_evaluate(
    runner: TrialRunner, names: Sequence[str], budget: Budget
) -> Runs:
    """Runs all four stages for the named optimizers, which may have different bases."""
    tables = []
    for base, group in group_by_base(runner, names).items():
        sweep = sweep_learning_rate(runner, base, budget)
        tables += [sweep, search_and_evaluate(runner, group, sweep, budget)]
    return concatenate_runs(tables)


def replace_optimizers(
    runner: TrialRunner, names: Sequence[str], existing: Runs, budget: Budget
) -> Runs:
    """Returns `existing` with new runs of the named optimizers, on the same ranges.

    No range is expanded, because that would require repeating the other searches.
    """
    budget = budget._replace(max_expansion_count=0)
    tables = [existing.remove_optimizers(names)]
    for base, group in group_by_base(runner, names).items():
        sweep = existing.select(stage=Stage.SWEEP, optimizer=base)
        tables.append(search_and_evaluate(runner, group, sweep, budget))
    return concatenate_runs(tables)


def count_runs(runner: TrialRunner, names: Sequence[str], budget: Budget) -> int:
    """Returns the number of runs of `tune_and_evaluate`, if no range expands."""
    sweep_count = len(group_by_base(runner, names))
    sweep_run_count = len(SWEEP_GRID) * len(budget.sweep_seeds)
    return sweep_count * sweep_run_count + len(names) * budget.count_runs()


def group_by_base(runner: TrialRunner, names: Sequence[str]) -> dict[str, list[str]]:
    """Returns the names of the optimizers that have each base."""
    groups = defaultdict(list)
    for name in names:
        groups[runner.optimizers[name].base].append(name)
    return groups


def sweep_learning_rate(runner: TrialRunner, base: str, budget: Budget) -> Runs:
    """Runs the optimizer `base` over `SWEEP_GRID`, with default hyperparameters."""
    optimizer = runner.optimizers[base]
    defaults = sampling.get_defaults(optimizer, runner.objective.ranges)
    trials = {
        trial: sampling.set_effective_learning_rate(optimizer, defaults, rate)
        for trial, rate in SWEEP_GRID.items()
    }
    return runner.run_trials(Stage.SWEEP, base, trials, budget.sweep_seeds)


def search_and_evaluate(
    runner: TrialRunner, names: Sequence[str], sweep: Runs, budget: Budget
) -> Runs:
    """Runs the stages after `sweep`, for optimizers that have the same base."""
    center = SWEEP_GRID[sweep.rank_trials()[0]]
    tables = [searches := search_with_expansion(runner, names, center, budget)]
    for name in names:
        finalist_runs = searches.select(stage=Stage.SELECTION, optimizer=name)
        trials = {
            x: finalist_runs.get_hyperparameters(x) for x in finalist_runs.rank_trials()
        }
        tables.append(
            runner.run_trials(Stage.EVALUATION, name, trials, budget.evaluation_seeds)
        )
    return concatenate_runs(tables)


def search_with_expansion(
    runner: TrialRunner, names: Sequence[str], center: float, budget: Budget
) -> Runs:
    """Searches around the effective learning rate `center`, until no range expands."""
    rate_range = Range(center / SEARCH_RANGE_FACTOR, center * SEARCH_RANGE_FACTOR)
    spaces: Mapping[str, SearchSpace] = {
        name: {
            sampling.EFFECTIVE_LEARNING_RATE: rate_range,
            **sampling.get_search_space(
                runner.optimizers[name], runner.objective.ranges
            ),
        }
        for name in names
    }
    discarded: list[Runs] = []
    for expansion_count in itertools.count():
        results = [
            search_and_select(runner, name, spaces[name], budget, expansion_count)
            for name in names
        ]
        runs = concatenate_runs(result.runs for result in results)
        expanded_spaces = expand_spaces(spaces, results)
        if expanded_spaces == spaces or expansion_count == budget.max_expansion_count:
            break
        spaces = expanded_spaces
        discarded.append(runs.assign(stage=Stage.DISCARDED.value))
    return concatenate_runs([*discarded, runs])


def search_and_select(
    runner: TrialRunner,
    name: str,
    space: SearchSpace,
    budget: Budget,
    sampling_seed: int,
) -> SearchResult:
    """Runs one optimizer's search, its refinement rounds and its selection."""
    optimizer = runner.optimizers[name]
    points: dict[str, np.ndarray] = {}

    def run_points(new_points: np.ndarray) -> Runs:
        named = {str(i): point for i, point in enumerate(new_points, len(points))}
        points.update(named)
        trials = {
            trial: sampling.convert_point(optimizer, space, point)
            for trial, point in named.items()
        }
        return runner.run_trials(Stage.SEARCH, name, trials, [budget.search_seed])

    runs = run_points(
        sampling.sample_sobol_points(space, budget.trial_count, sampling_seed)
    )
    for point_count in budget.refinement_counts:
        elite = np.array([points[x] for x in runs.rank_trials()[: budget.elite_count]])
        refined_points = sampling.sample_refined_points(
            elite, point_count, sampling_seed + len(points)
        )
        runs = concatenate_runs([runs, run_points(refined_points)])

    finalists = runs.rank_trials()[: budget.finalist_count]
    trials = {trial: runs.get_hyperparameters(trial) for trial in finalists}
    finalist_runs = runner.run_trials(
        Stage.SELECTION, name, trials, budget.selection_seeds
    )
    best_point = points[finalist_runs.rank_trials()[0]]
    coordinates = sampling.assign_coordinates(space)
    return SearchResult(
        concatenate_runs([runs, finalist_runs]),
        {key: best_point[coordinate] for key, coordinate in coordinates.items()},
    )


def expand_spaces(
    spaces: Mapping[str, SearchSpace], results: Sequence[SearchResult]
) -> Mapping[str, SearchSpace]:
    """Expands a range in all `spaces` if any optimizer's best is at its boundary."""
    quantiles = defaultdict(list)
    for result in results:
        for key, quantile in result.best_quantiles.items():
            quantiles[key].append(quantile)
    return {
        name: {
            key: search_range.expand(
                at_start=min(quantiles[key]) < BOUNDARY_FRACTION,
                at_end=max(quantiles[key]) > 1 - BOUNDARY_FRACTION,
            )
            for key, search_range in space.items()
        }
        for name, space in spaces.items()
    }
