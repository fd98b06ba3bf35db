"""Evaluates `adjust_hyperparameters`, from a base optimizer's best sweep trial.

The control is the base optimizer with only its `b1` or momentum converted. It shows how
much of a change in loss does not depend on the history.
"""

import enum

import numpy as np

from benchmarks.optimizers import FIXED_ALPHAS, OPTIMIZERS, Hyperparameters
from benchmarks.study.protocol import TRANSFER_SEEDS
from benchmarks.tuning import sampling
from benchmarks.tuning.results import Runs, Stage
from benchmarks.tuning.trial_runner import TrialRunner
from fcgd_optax import adjust_hyperparameters

CANDIDATES, BASES = ("FCSGD", "FCAdam"), ("Momentum", "Adam")
BASELINE_TRIAL = "baseline"


class Treatment(enum.StrEnum):
    """What is done with the base optimizer's hyperparameters."""

    UNCHANGED = enum.auto()
    ADJUSTED = enum.auto()
    CONTROL = enum.auto()

    def get_trial_name(self, alpha: float) -> str:
        return f"{self} {alpha}"


def make_hyperparameters(
    treatment: Treatment, base: str, values: Hyperparameters, alpha: float
) -> Hyperparameters:
    """Applies `treatment` to the hyperparameters `values` of the optimizer `base`."""
    if treatment == Treatment.UNCHANGED:
        return {**values, "alpha": alpha}
    adjusted = adjust_hyperparameters(alpha, **values)
    if treatment == Treatment.ADJUSTED:
        return adjusted
    # The control keeps the effective learning rate, which for SGD includes momentum.
    decay_name = "b1" if "b1" in values else "momentum"
    optimizer = OPTIMIZERS[base]
    effective_rate = values["learning_rate"] * np.asarray(optimizer.gain(values)).item()
    return sampling.set_effective_learning_rate(
        optimizer, {**values, decay_name: adjusted[decay_name]}, effective_rate
    )


def run_transfer(runner: TrialRunner, name: str, tuned: Runs) -> Runs:
    """Runs a candidate with both treatments, or a base as baseline and as control."""
    base = OPTIMIZERS[name].base
    sweep = tuned.select(stage=Stage.SWEEP, optimizer=base)
    values = sweep.get_hyperparameters(sweep.rank_trials()[0])
    trials, treatments = {}, [Treatment.ADJUSTED, Treatment.UNCHANGED]
    if name == base:
        trials, treatments = {BASELINE_TRIAL: values}, [Treatment.CONTROL]
    for treatment in treatments:
        for alpha in FIXED_ALPHAS:
            trial = treatment.get_trial_name(alpha)
            trials[trial] = make_hyperparameters(treatment, base, values, alpha)
    return runner.run_trials(Stage.TRANSFER, name, trials, TRANSFER_SEEDS)
