"""Trains an LSTM on CO2 with FCGD, FCSGD, FCAdam and their base optimizers."""

import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tqdm.contrib.concurrent import thread_map

from benchmarks import training
from benchmarks.common import plotting
from benchmarks.common.formatting import Row, format_hyperparameters, format_table
from benchmarks.convergence import protocol
from benchmarks.convergence.results import load_results
from benchmarks.convergence.time_to_target import (
    interpolate_steps_to_target,
    train_to_target,
)
from benchmarks.data import Data
from benchmarks.model_interface import Variables
from benchmarks.optimizers import FIXED_ALPHAS, OPTIMIZERS, Hyperparameters, get_label
from benchmarks.tuning.results import Runs
from benchmarks.workloads import WORKLOADS

TASK, SEEDS = "co2", range(600, 608)
TARGET_LOSS = protocol.TARGET_LOSSES[TASK]
# Every run takes the plotted steps. It continues only if it has not reached the target.
PLOTTED_STEP_COUNT = 500
WORKLOAD = WORKLOADS[TASK]._replace(
    batch_size=protocol.BASE_COMPARISON_BATCH_SIZE, steps=1000
)


class Result(NamedTuple):
    """One optimizer's training losses, as an array of seeds by evaluations."""

    name: str
    hyperparameters: Hyperparameters
    losses: np.ndarray


def select_optimizers(tuned: Runs) -> list[str]:
    """Returns each base optimizer and its candidate. FCGD has its best fixed alpha."""
    fcgd = min(
        (f"FCGD {alpha}" for alpha in FIXED_ALPHAS), key=tuned.compute_selection_cost
    )
    return ["SGD", fcgd, "Momentum", "FCSGD", "Adam", "FCAdam"]


@jax.jit
def init_model(data: Data, seed: int) -> Variables:
    """Is compiled once for all optimizers, because LSTM initializers compile slowly."""
    return training.init_model(WORKLOAD, data, seed)


def train_on_seeds(data: Data, tuned: Runs, name: str) -> Result:
    """Trains with the hyperparameters that the convergence benchmark selected."""
    hyperparameters = tuned.get_best_hyperparameters(name)
    train = jax.jit(
        functools.partial(
            train_to_target,
            WORKLOAD,
            TARGET_LOSS,
            OPTIMIZERS[name],
            min_step_count=PLOTTED_STEP_COUNT,
        )
    )
    losses = [
        np.asarray(train(data, hyperparameters, seed, init_model(data, seed)).losses)
        for seed in SEEDS
    ]
    return Result(name, hyperparameters, np.stack(losses))


def format_steps(step_count: float) -> str:
    """Formats the steps to the target, which are infinite if it was not reached."""
    return f"{step_count:.0f}" if np.isfinite(step_count) else f"over {WORKLOAD.steps}"


def summarize_result(data: Data, result: Result) -> Row:
    """Returns the table row of one optimizer."""
    steps = np.array(
        [interpolate_steps_to_target(losses, TARGET_LOSS) for losses in result.losses]
    )
    state_size = training.measure_state_size(
        WORKLOAD,
        OPTIMIZERS[result.name],
        jax.ShapeDtypeStruct(data.train.x.shape, data.train.x.dtype),
        result.hyperparameters,
    )
    return {
        "Optimizer": get_label(result.name),
        "Hyperparameters": format_hyperparameters(result.hyperparameters),
        "Median steps": format_steps(float(np.median(steps))),
        "Minimum": format_steps(steps.min()),
        "Maximum": format_steps(steps.max()),
        "State (bytes per parameter)": f"{state_size:.0f}",
    }


def plot_losses(results: list[Result], path: Path) -> None:
    """Saves one panel per pair of optimizers, with the median and range over seeds."""
    figure, axes = plotting.make_figure(1, 3, panel_height=3.8, share_y=True)
    steps = np.arange(0, PLOTTED_STEP_COUNT + 1, protocol.EVALUATION_INTERVAL)
    styles = (plotting.ORANGE, "--"), (plotting.BLUE, "-")
    for ax, pair in zip(axes, itertools.batched(results, 2, strict=True), strict=True):
        for result, (color, linestyle) in zip(pair, styles, strict=True):
            # A run that diverged keeps its lowest loss.
            lowest = np.fmin.accumulate(result.losses[:, : len(steps)], axis=1)
            median, label = np.median(lowest, axis=0), get_label(result.name)
            ax.plot(steps, median, color=color, linestyle=linestyle, label=label)
            ax.fill_between(
                steps, lowest.min(0), lowest.max(0), color=color, alpha=0.2, lw=0
            )
        ax.axhline(TARGET_LOSS, color="black", linestyle=":", label="Target")
        ax.set(xlabel="Step", yscale="log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter("{x:g}")
        ax.legend()
    axes[0].set(ylabel="Lowest training loss (normalized MSE)")
    figure.suptitle(f"Mauna Loa CO2: median and range of {len(SEEDS)} seeds")
    plotting.save_figure(figure, path)


def run_comparison(figure_path: Path) -> None:
    """Prints the steps to the target loss, and saves the loss curves."""
    data = jax.device_put(WORKLOAD.load_data())
    tuned = load_results()[TASK].select(batch_size=WORKLOAD.batch_size)
    # XLA cannot use several cores for so small a model, so optimizers run in parallel.
    results = thread_map(
        functools.partial(train_on_seeds, data, tuned),
        select_optimizers(tuned),
        max_workers=os.cpu_count(),
        desc="Forecasting CO2",
        unit="optimizer",
    )
    print(
        f"\nThe paper's optimizers on a short run. Steps to a training loss of "
        f"{TARGET_LOSS} on CO2, at batch size {WORKLOAD.batch_size}, over "
        f"{len(SEEDS)} seeds:"
    )
    print(format_table(summarize_result(data, result) for result in results))
    plot_losses(results, figure_path)
