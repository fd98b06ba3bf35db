"""The stages of the published study on one workload."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.study import protocol, transfer_rules
from benchmarks.tuning import search
from benchmarks.tuning.budget import Budget
from benchmarks.tuning.results import Runs, Stage, concatenate_runs
from benchmarks.tuning.statistics import compare_tuned
from benchmarks.tuning.trial_runner import TrialRunner


def run_all_stages(
    runner: TrialRunner,
    make_resized_runner: Callable[[], TrialRunner],
    base: str,
    budget: Budget,
    evaluate_transfer: bool,
) -> Runs:
    """Returns the runs of every studied optimizer that has this `base`."""
    names = search.group_by_base(runner, protocol.STUDIED_OPTIMIZERS)[base]
    candidates = [name for name in names if name in protocol.CANDIDATES]
    tuned = search.tune_and_evaluate(runner, names, budget)
    all_runs = [tuned]
    for name in candidates:
        all_runs += run_ablations(runner, name, tuned, budget)
        if evaluate_transfer and name in transfer_rules.DECAY_NAMES:
            all_runs.append(transfer_rules.evaluate_transfer(runner, name, tuned))

    differences = (compare_tuned(tuned, name, base) for name in candidates)
    if any(difference.compute_interval()[1] < 0 for difference in differences):
        resized_runner = make_resized_runner()
        for name in names:
            trials = {"tuned": tuned.get_best_hyperparameters(name)}
            all_runs.append(
                resized_runner.run_trials(
                    Stage.CONFIRMATION, name, trials, protocol.CONFIRMATION_SEEDS
                )
            )
    return concatenate_runs(all_runs)


def run_ablations(
    runner: TrialRunner, name: str, tuned: Runs, budget: Budget
) -> Iterator[Runs]:
    """Yields the best trial with each ablation, at the same effective learning rate."""
    best, compute_gain = (
        tuned.get_best_hyperparameters(name),
        runner.optimizers[name].gain,
    )
    for label, options in protocol.ABLATIONS.items():
        gain_ratio = np.divide(compute_gain(best), compute_gain({**best, **options}))
        learning_rate = best["learning_rate"] * float(gain_ratio)
        trials = {label: {**best, "learning_rate": learning_rate}}
        yield runner.run_trials(
            Stage.ABLATION, name, trials, budget.evaluation_seeds, **options
        )


def run_long_history(runner: TrialRunner, published: Runs, budget: Budget) -> Runs:
    """Returns the runs of the long history and of its unpublished baselines."""
    names = [protocol.LONG_HISTORY_CANDIDATE, *protocol.LONG_HISTORY_BASELINES]
    new_names = [name for name in names if name not in protocol.STUDIED_OPTIMIZERS]
    return search.add_optimizers(runner, new_names, published, budget)
