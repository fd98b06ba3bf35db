"""The study's families of comparisons in log test loss."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.optimizers import FIXED_ALPHAS, OPTIMIZERS
from benchmarks.study import protocol
from benchmarks.study.registry import BUILT_IN, Registry
from benchmarks.study.results import Results
from benchmarks.study.transfer import BASELINE_TRIAL, Treatment
from benchmarks.tuning.comparisons import Comparison, make_family
from benchmarks.tuning.results import Runs, Stage
from benchmarks.tuning.statistics import Difference, compare_trials, compare_tuned


class Pairing(NamedTuple):
    """The subject of a comparison between two optimizers."""

    task: str
    candidate: str
    baseline: str


class Ablation(NamedTuple):
    """The subject of a comparison between an ablated optimizer and the tuned one."""

    task: str
    candidate: str
    label: str


class Transfer(NamedTuple):
    """The subject of a comparison between an untuned optimizer and its base."""

    task: str
    candidate: str
    alpha: float
    treatment: Treatment


def _make_comparison[Subject: (Pairing, Ablation, Transfer)](
    subject: Subject, difference: Difference, registry: Registry = BUILT_IN
) -> Comparison[Subject]:
    margin = np.log1p(registry.workloads[subject.task].margin)
    return Comparison(subject, difference, margin)


def _find_candidates(results: Results, stage: Stage) -> Iterator[tuple[str, Runs, str]]:
    """Yields the task, its runs and the name of each candidate that ran in `stage`."""
    for task, runs in results.items():
        for name in runs.select(stage=stage).list_optimizers():
            if name in protocol.CANDIDATES:
                yield task, runs, name


def _list_controls(runs: Runs, candidate: str) -> list[str]:
    """Returns the optimizers that share the base of `candidate`, except candidates."""
    return [
        name
        for name in runs.list_optimizers()
        if OPTIMIZERS[name].base == OPTIMIZERS[candidate].base
        and name in protocol.STUDIED_OPTIMIZERS
        and name not in protocol.CANDIDATES
    ]


def compare_with_baseline(
    results: Results, baseline: str | None, registry: Registry
) -> list[Comparison[Pairing]]:
    """Compares every tuned optimizer with `baseline`, or if `None`, with its base."""
    pairings = [
        Pairing(task, name, baseline or registry.optimizers[name].base)
        for task, runs in results.items()
        for name in runs.select(stage=Stage.EVALUATION).list_optimizers()
    ]
    return make_family(
        _make_comparison(
            pairing,
            compare_tuned(results[pairing.task], pairing.candidate, pairing.baseline),
            registry,
        )
        for pairing in pairings
        if pairing.candidate != pairing.baseline
    )


def compare_with_bases(results: Results) -> list[Comparison[Pairing]]:
    """Compares each tuned candidate with its tuned base."""
    return make_family(
        _make_comparison(Pairing(task, name, base), compare_tuned(runs, name, base))
        for task, runs, name in _find_candidates(results, Stage.EVALUATION)
        for base in [OPTIMIZERS[name].base]
    )


def compare_with_controls(results: Results) -> list[Comparison[Pairing]]:
    """Compares each tuned candidate with the other tuned optimizers on its base."""
    return make_family(
        _make_comparison(Pairing(task, name, other), compare_tuned(runs, name, other))
        for task, runs, name in _find_candidates(results, Stage.EVALUATION)
        for other in _list_controls(runs, name)
        if other != OPTIMIZERS[name].base
    )


def compare_confirmations(results: Results) -> list[Comparison[Pairing]]:
    """Compares each candidate with its base and controls at the second model size."""
    return make_family(
        _make_comparison(
            Pairing(task, name, other),
            compare_trials(
                runs.select(stage=Stage.CONFIRMATION, optimizer=name),
                runs.select(stage=Stage.CONFIRMATION, optimizer=other),
            ),
        )
        for task, runs, name in _find_candidates(results, Stage.CONFIRMATION)
        for other in _list_controls(runs, name)
    )


def compare_ablations(results: Results) -> list[Comparison[Ablation]]:
    """Compares each ablation of a candidate with the tuned candidate."""
    return make_family(
        _make_comparison(
            Ablation(task, name, label),
            compare_trials(
                runs.select(stage=Stage.ABLATION, optimizer=name, trial=label),
                runs.select_evaluation_runs(name),
            ),
        )
        for task, runs, name in _find_candidates(results, Stage.ABLATION)
        for label in protocol.ABLATIONS
    )


def compare_transfers(results: Results) -> list[Comparison[Transfer]]:
    """Compares each treatment of the base optimizer's values with the baseline.

    The controls form a family of their own.
    """
    candidates: list[Comparison[Transfer]] = []
    controls: list[Comparison[Transfer]] = []
    for task, task_runs, name in _find_candidates(results, Stage.TRANSFER):
        runs, base = task_runs.select(stage=Stage.TRANSFER), OPTIMIZERS[name].base
        baseline = runs.select(optimizer=base, trial=BASELINE_TRIAL)
        for alpha, treatment in itertools.product(FIXED_ALPHAS, Treatment):
            is_control = treatment == Treatment.CONTROL
            trial = runs.select(
                optimizer=base if is_control else name,
                trial=treatment.get_trial_name(alpha),
            )
            subject = Transfer(task, name, alpha, treatment)
            comparison = _make_comparison(subject, compare_trials(trial, baseline))
            (controls if is_control else candidates).append(comparison)
    return make_family(candidates) + make_family(controls)


def compare_long_history(results: Results) -> list[Comparison[Pairing]]:
    """Compares the tuned long history with each of its tuned baselines."""
    name = protocol.LONG_HISTORY_CANDIDATE
    return make_family(
        _make_comparison(Pairing(task, name, other), compare_tuned(runs, name, other))
        for task, runs in results.items()
        if task in protocol.LONG_HISTORY_TASKS
        for other in protocol.LONG_HISTORY_BASELINES
    )
