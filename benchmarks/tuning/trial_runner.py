"""Runs trials of an objective, and tabulates their measurements."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import pandas as pd
from jax.stages import Wrapped
from jax.typing import ArrayLike

from benchmarks.common.formatting import round_significant
from benchmarks.data import Data
from benchmarks.optimizers import Hyperparameters, Optimizer, SearchSpace
from benchmarks.tuning.cache import Cache
from benchmarks.tuning.results import Runs, Schema, Stage

type Measurements = dict[str, ArrayLike]
# The number of significant digits of a hyperparameter, in a run and in its table.
HYPERPARAMETER_DIGIT_COUNT = 7


class Objective(NamedTuple):
    """A problem on which optimizers are tuned and compared.

    Attributes:
        title: The name in progress bars.
        measure: A jittable function of an optimizer, `data`, hyperparameters and a
            seed. Returns a scalar for each column of `schema`.
        schema: The measurements.
        data: The dataset.
        ranges: Search ranges that replace the optimizers' own, by hyperparameter name.
    """

    title: str
    measure: Callable[[Optimizer, Data, Hyperparameters, ArrayLike], Measurements]
    schema: Schema
    data: Data
    ranges: SearchSpace


class TrialRunner:
    """Compiles `objective` once per optimizer, and runs it for any hyperparameters."""

    def __init__(
        self, objective: Objective, optimizers: Mapping[str, Optimizer], cache: Cache
    ) -> None:
        self.objective, self.optimizers, self._cache = objective, optimizers, cache
        self._get_program = functools.cache(self._make_program)

    def run_trials(
        self,
        stage: Stage,
        name: str,
        trials: Mapping[str, Hyperparameters],
        seeds: Iterable[int],
        **static_options: object,
    ) -> Runs:
        """Runs the optimizer `name` with each of `trials` on each of `seeds`."""
        trials = {trial: _round_values(values) for trial, values in trials.items()}
        runs = [(trial, seed) for trial in trials for seed in seeds]
        results = self._cache.run_batch(
            self._get_program(name, **static_options),
            self.objective.data,
            [(trials[trial], seed) for trial, seed in runs],
            f"{self.objective.title}, {name}, {stage.name.lower()}",
        )
        rows = []
        for (trial, seed), result in zip(runs, results, strict=True):
            rows.append(
                {"stage": stage.value, "optimizer": name, "trial": trial, "seed": seed}
                | dict(trials[trial])
                | {
                    column: round_significant(result.outputs[column])
                    for column in self.objective.schema.get_columns(stage)
                }
                | {"machine": result.machine}
            )
        return Runs(pd.DataFrame(rows), self.objective.schema)

    def _make_program(self, name: str, **static_options: object) -> Wrapped:
        measure, optimizer = self.objective.measure, self.optimizers[name]

        def measure_run(
            data: Data, hyperparameters: Hyperparameters, seed: ArrayLike
        ) -> Measurements:
            return measure(optimizer, data, {**hyperparameters, **static_options}, seed)

        return jax.jit(measure_run)


def _round_values(hyperparameters: Hyperparameters) -> Hyperparameters:
    return {
        name: round_significant(value, HYPERPARAMETER_DIGIT_COUNT)
        for name, value in sorted(hyperparameters.items())
    }
