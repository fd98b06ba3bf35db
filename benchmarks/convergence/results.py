"""The published runs of the convergence benchmark, and the comparisons between them."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.common import paths
from benchmarks.convergence.protocol import MARGIN, TARGET_LOSSES
from benchmarks.convergence.time_to_target import SCHEMA
from benchmarks.tuning.comparisons import Comparison, Outcome, make_family
from benchmarks.tuning.results import Runs, load_frame
from benchmarks.tuning.statistics import compare_tuned

RESULTS_DIRECTORY = paths.RESULTS_DIRECTORY / "convergence"
# The runs of each task, by its name in `WORKLOADS`.
type Results = Mapping[str, Runs]


class Pairing(NamedTuple):
    """The subject of a comparison: two optimizers, on one task at one batch size."""

    task: str
    batch_size: int
    candidate: str
    baseline: str


class Speedup(NamedTuple):
    """The baseline's steps divided by the candidate's, with its interval."""

    estimate: float
    lower_bound: float
    upper_bound: float


@functools.cache
def load_results() -> Results:
    """Returns the published runs."""
    return {
        task: Runs(load_frame(RESULTS_DIRECTORY / f"{task}.csv"), SCHEMA)
        for task in TARGET_LOSSES
    }


def split_by_batch_size(runs: Runs) -> dict[int, Runs]:
    """Returns the runs at each batch size, from the smallest to the largest."""
    sizes = sorted(set(runs.frame.batch_size))
    return {size: runs.select(batch_size=size) for size in sizes}


def build_comparisons(
    results: Results, pairs: Sequence[tuple[str, str]]
) -> list[Comparison[Pairing]]:
    """Returns one family that compares each pair wherever its candidate has run."""
    return make_family(
        Comparison(
            Pairing(task, batch_size, candidate, baseline),
            compare_tuned(runs, candidate, baseline),
            np.log1p(MARGIN),
        )
        for task, task_runs in results.items()
        for batch_size, runs in split_by_batch_size(task_runs).items()
        for candidate, baseline in pairs
        if candidate in runs.list_optimizers()
    )


def compute_speedup(comparison: Comparison[Pairing]) -> Speedup:
    """Converts a difference in the logarithm of the steps to a speedup."""
    low, high = comparison.compute_interval()
    return Speedup(*np.exp([-comparison.difference.mean, -high, -low]))


def get_censored_outcome(comparison: Comparison[Pairing]) -> Outcome:
    """Returns the outcome, except that an optimizer with a censored run never wins."""
    outcome, difference = comparison.get_outcome(), comparison.difference
    if outcome == Outcome.BETTER and difference.is_candidate_censored:
        return Outcome.INCONCLUSIVE
    if outcome == Outcome.WORSE and difference.is_baseline_censored:
        return Outcome.INCONCLUSIVE
    return outcome
