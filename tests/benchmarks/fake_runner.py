"""A `TrialRunner` that computes losses from a formula instead of training."""

import numpy as np
import pandas as pd

from benchmarks.optimizers import OPTIMIZERS
from benchmarks.study.final_loss import SCHEMA
from benchmarks.tuning.results import Runs
from benchmarks.tuning.trial_runner import Objective
from tests.support.arrays import sample_normal


class QuadraticRunner:
    """Has a known best learning rate for each optimizer, and FCGD's `improvement`."""

    objective = Objective("Quadratic", None, SCHEMA, None, ranges={})
    optimizers = OPTIMIZERS

    def __init__(self, best_rates, improvement=0.0):
        self.best_rates, self.improvement = best_rates, improvement

    def run_trials(self, stage, name, trials, seeds, **static_options):
        mean_loss = 1 - self.improvement * (name == "FCGD")
        frame = pd.DataFrame(
            {"stage": stage, "optimizer": name, "trial": trial, "seed": seed}
            | {"test_loss": mean_loss + sample_normal(1, seed=seed)[0] / 100}
            | hyperparameters
            for trial, hyperparameters in trials.items()
            for seed in seeds
        )
        return Runs(frame, SCHEMA).assign(
            validation_loss=1
            + np.log(frame.learning_rate / self.best_rates[name]) ** 2,
            initial_validation_loss=1e9,
            initial_test_loss=1e9,
        )
