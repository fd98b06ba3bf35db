"""The stages of the comparison on long runs, which `long_run_protocol` specifies."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from benchmarks import training
from benchmarks.common import timing
from benchmarks.common.formatting import round_significant
from benchmarks.data import Data
from benchmarks.optimizers import OPTIMIZERS, Hyperparameters
from benchmarks.study import long_run_protocol as protocol
from benchmarks.tuning import search
from benchmarks.tuning.results import Runs, Stage, concatenate_runs
from benchmarks.tuning.trial_runner import TrialRunner
from benchmarks.workloads import Workload


def run_task(
    task: str,
    make_runner: Callable[[Workload], TrialRunner],
    names: Sequence[str],
    published: Runs | None = None,
) -> Runs:
    """Runs every stage of the named optimizers. The others' runs are `published`."""
    workload, baseline = protocol.WORKLOADS[task], protocol.get_baseline(task)

    @functools.cache
    def get_runner(step_count: int) -> TrialRunner:
        return make_runner(workload._replace(steps=step_count))

    runner = get_runner(workload.steps)
    if published is None:
        budget = protocol.get_budget(task, baseline)
        published = search.sweep_learning_rate(runner, baseline, budget)
        published = published.assign(step_count=workload.steps)
    sweep = published.select(stage=Stage.SWEEP)

    tables = [published.remove_optimizers(names).exclude("stage", [Stage.TIMING])]
    for name in names:
        budget = protocol.get_budget(task, name)
        for step_count in protocol.list_tuned_step_counts(task, name):
            runs = search.search_and_evaluate(
                get_runner(step_count), [name], sweep, budget
            )
            tables.append(runs.assign(step_count=step_count))
        for step_count in protocol.list_untuned_step_counts(task, name):
            trials = {"tuned": runs.get_best_hyperparameters(name)}
            untuned = get_runner(step_count).run_trials(
                Stage.CONFIRMATION, name, trials, protocol.UNTUNED_SEEDS
            )
            tables.append(untuned.assign(step_count=step_count))
    runs = concatenate_runs(tables)
    tuned = runs.select(step_count=workload.steps)
    return concatenate_runs(
        [runs, time_optimizers(workload, runner.objective.data, tuned)]
    )


def time_optimizers(workload: Workload, data: Data, tuned: Runs) -> Runs:
    """Returns each optimizer's state size, and the wall time of a training step."""
    names, data = tuned.list_optimizers(), jax.device_put(data)
    best = [tuned.get_best_hyperparameters(name) for name in names]
    programs = [
        functools.partial(
            jax.jit(functools.partial(_run_timed_steps, workload, name)), data, values
        )
        for name, values in zip(names, best, strict=True)
    ]
    seconds = timing.time_interleaved(programs, protocol.TIMING_ROUND_COUNT)
    inputs = jax.ShapeDtypeStruct(data.train.x[:1].shape, data.train.x.dtype)
    rows = [
        {
            "stage": Stage.TIMING.value,
            "optimizer": name,
            "step_count": workload.steps,
            "step_seconds": round_significant(
                np.median(times) / protocol.TIMED_STEP_COUNT
            ),
            "state_bytes": round_significant(
                training.measure_state_size(workload, OPTIMIZERS[name], inputs, values)
            ),
            "machine": timing.format_machine(),
        }
        for name, values, times in zip(names, best, seconds, strict=True)
    ]
    return Runs(pd.DataFrame(rows), tuned.schema)


def _run_timed_steps(
    workload: Workload, name: str, data: Data, hyperparameters: Hyperparameters
) -> training.TrainingState:
    state, run_step = training.init_scheduled_training(
        workload, OPTIMIZERS[name], data, hyperparameters, seed=0
    )
    return jax.lax.scan(run_step, state, jnp.arange(protocol.TIMED_STEP_COUNT))[0]
