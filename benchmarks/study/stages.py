"""The stages of the published study on one workload."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks.optimizers import OPTIMIZERS
from benchmarks.study import protocol, transfer
from benchmarks.tuning import search
from benchmarks.tuning.budget import Budget
from benchmarks.tuning.results import Runs, Stage, concatenate_runs
from benchmarks.tuning.statistics import compare_tuned
from benchmarks.tuning.trial_runner import TrialRunner


def run_task(
    task: str,
    runner: TrialRunner,
    make_resized_runner: Callable[[], TrialRunner],
    budget: Budget,
    names: Sequence[str],
    published: Runs | None = None,
) -> Runs:
    """Runs every stage of the named optimizers. The others' runs are `published`."""
    added_names = list(names)
    if published is None:
        added_names = [x for x in names if x not in protocol.STUDIED_OPTIMIZERS]
        studied_names = [x for x in names if x not in added_names]
        published = search.tune_and_evaluate(runner, studied_names, budget)
    tuned = search.replace_optimizers(runner, added_names, published, budget)

    all_runs = [tuned]
    for name in names:
        if name in protocol.CANDIDATES:
            all_runs += run_ablations(runner, name, tuned, budget)
        has_transfer = name in transfer.CANDIDATES + transfer.BASES
        if has_transfer and task in protocol.TRANSFER_TASKS:
            all_runs.append(transfer.run_transfer(runner, name, tuned))
    all_runs += run_confirmations(make_resized_runner, tuned)
    return concatenate_runs(all_runs)


def run_confirmations(
    make_resized_runner: Callable[[], TrialRunner], tuned: Runs
) -> Iterator[Runs]:
    """Yields the missing runs at the second size, for each base that was beaten."""
    names = [x for x in tuned.list_optimizers() if x in protocol.STUDIED_OPTIMIZERS]
    confirmed_names = tuned.select(stage=Stage.CONFIRMATION).list_optimizers()
    for candidate in (name for name in names if name in protocol.CANDIDATES):
        base = OPTIMIZERS[candidate].base
        group = [name for name in names if OPTIMIZERS[name].base == base]
        is_better = compare_tuned(tuned, candidate, base).compute_interval()[1] < 0
        if not is_better and not set(group) & set(confirmed_names):
            continue
        runner = make_resized_runner()
        for name in (name for name in group if name not in confirmed_names):
            trials = {"tuned": tuned.get_best_hyperparameters(name)}
            yield runner.run_trials(
                Stage.CONFIRMATION, name, trials, protocol.CONFIRMATION_SEEDS
            )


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
