"""The steps that tuned Adam needs to reach another optimizer's test loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.study import long_run_protocol as protocol
from benchmarks.tuning.results import Runs
from benchmarks.tuning.statistics import Difference, compare_tuned


class StepRatio(NamedTuple):
    """Adam's steps divided by the optimizer's, for an equal test loss.

    A value is 0 if it is below Adam's shortest run, and infinite if above its longest.
    """

    estimate: float
    lower_bound: float
    upper_bound: float


def compute_step_ratio(task: str, runs: Runs, name: str) -> StepRatio:
    """Returns the ratio for the optimizer `name`, from all `runs` of `task`."""
    baseline = protocol.get_baseline(task)
    step_counts = protocol.list_tuned_step_counts(task, baseline)
    candidate_runs = runs.select(step_count=protocol.STEP_COUNT)
    differences = [
        compare_tuned(candidate_runs, name, baseline, runs.select(step_count=count))
        for count in step_counts
    ]
    ratios = np.divide(step_counts, protocol.STEP_COUNT)
    return interpolate_step_ratio(ratios.tolist(), differences, protocol.FAMILY_SIZE)


def interpolate_step_ratio(
    ratios: Sequence[float], differences: Sequence[Difference], family_size: int
) -> StepRatio:
    """Returns where the differences in log loss, and their bounds, cross zero.

    `differences[i]` is the optimizer's log loss minus that of Adam with `ratios[i]`
    times the steps. The interval spans every ratio at which the difference's
    interpolated confidence interval contains zero.
    """
    means = [difference.mean for difference in differences]
    lows, highs = np.transpose([x.compute_interval(family_size) for x in differences])
    last_crossing = _find_first_crossing(np.reciprocal(ratios[::-1]), -lows[::-1])
    return StepRatio(
        _find_first_crossing(np.array(ratios), np.array(means)),
        _find_first_crossing(np.array(ratios), highs),
        1 / last_crossing if last_crossing else np.inf,
    )


def _find_first_crossing(x: np.ndarray, y: np.ndarray) -> float:
    """Returns the first `x` at which `y`, which is linear in `log(x)`, reaches zero."""
    if not (y >= 0).any():
        return np.inf
    index = np.argmax(y >= 0)
    if index == 0:
        return 0.0
    segment = slice(index - 1, index + 1)
    return float(np.exp(np.interp(0, y[segment], np.log(x[segment]))))
