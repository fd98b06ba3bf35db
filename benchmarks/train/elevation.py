"""Fits the elevation map with the recipe, and with Adam at two run lengths."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import gmean
from tqdm.contrib.concurrent import thread_map

from benchmarks import regression_data, training
from benchmarks.common import plotting
from benchmarks.common.formatting import Row, format_hyperparameters, format_table
from benchmarks.data import Data
from benchmarks.model_interface import Variables
from benchmarks.optimizers import OPTIMIZERS, Hyperparameters, get_label
from benchmarks.study import long_run_protocol as protocol
from benchmarks.study.results import load_runs
from benchmarks.workloads import Workload

TASK, SEEDS = "elevation", range(800, 806)
WORKLOAD = protocol.WORKLOADS[TASK]
EVALUATION_COUNT = 40
# Each optimizer, its multiple of the workload's steps, and its line style.
RUN_STYLES = {
    ("Adam", 1): (plotting.ORANGE, "--"),
    (protocol.RECIPE, 1): (plotting.BLUE, "-"),
    ("Adam", 2): ("black", ":"),
}


class Result(NamedTuple):
    """One optimizer's runs.

    Attributes:
        losses: The geometric mean over the seeds of the test loss at each evaluation.
        errors: The first seed's absolute error at each point of the map, in meters.
    """

    name: str
    step_count: int
    hyperparameters: Hyperparameters
    losses: np.ndarray
    errors: np.ndarray

    @property
    def label(self) -> str:
        return f"{get_label(self.name)}, {self.step_count:,} steps"


def train_with_evaluations(
    workload: Workload,
    name: str,
    hyperparameters: Hyperparameters,
    data: Data,
    seed: int,
) -> tuple[Variables, jax.Array]:
    """Returns the final variables, and the test loss at equal intervals."""
    state, run_step = training.init_scheduled_training(
        workload, OPTIMIZERS[name], data, hyperparameters, seed
    )

    def run_interval(
        state: training.TrainingState, step_indices: jax.Array
    ) -> tuple[training.TrainingState, jax.Array]:
        state, _ = jax.lax.scan(run_step, state, step_indices)
        return state, training.compute_evaluation_loss(
            workload, state.variables, data.test
        )

    intervals = jnp.arange(workload.steps).reshape(EVALUATION_COUNT, -1)
    state, losses = jax.lax.scan(run_interval, state, intervals)
    return state.variables, losses


def train_on_seeds(data: Data, name: str, multiple: int) -> Result:
    """Trains with the hyperparameters that the study selected for this run length."""
    tuned = load_runs(TASK).select(step_count=multiple * protocol.STEP_COUNT)
    hyperparameters = tuned.get_best_hyperparameters(name)
    workload = WORKLOAD._replace(steps=multiple * WORKLOAD.steps)
    train = jax.jit(
        functools.partial(train_with_evaluations, workload, name, hyperparameters)
    )
    variables, losses = zip(*(train(data, seed) for seed in SEEDS), strict=True)

    heights = regression_data.load_elevation()
    network = training.make_evaluation_network(workload, variables[0])
    outputs = jax.jit(network)(regression_data.encode_pixels(*heights.shape))
    predicted = heights.mean() + heights.std() * np.reshape(outputs, heights.shape)
    errors = abs(predicted - heights)
    return Result(name, workload.steps, hyperparameters, gmean(losses), errors)


def draw_figure(results: list[Result]) -> Figure:
    """Draws the loss curves, and below them the map of each optimizer's errors."""
    figure = Figure(figsize=(11, 7.2), layout="constrained")
    axes = figure.subplot_mosaic([["loss"] * 3, [result.label for result in results]])
    max_error = np.quantile(results[0].errors, 0.99)
    for result, (color, linestyle) in zip(results, RUN_STYLES.values(), strict=True):
        steps = np.linspace(0, result.step_count, EVALUATION_COUNT + 1)[1:]
        axes["loss"].semilogy(
            steps, result.losses, linestyle, color=color, label=result.label
        )
        ax = axes[result.label]
        image = ax.imshow(result.errors, vmin=0, vmax=max_error, cmap="magma")
        ax.set_title(
            f"{result.label}\nMean error: {result.errors.mean():.1f} m", size=10
        )
        ax.set_axis_off()
    axes["loss"].set(xlabel="Step", ylabel="Test loss (normalized MSE)")
    axes["loss"].set_title(f"Jacksboro fault: geometric mean of {len(SEEDS)} seeds")
    axes["loss"].yaxis.set_major_formatter("{x:g}")
    axes["loss"].yaxis.set_minor_formatter("{x:g}")
    axes["loss"].legend()
    figure.colorbar(image, ax=ax, label="Absolute error of one seed (m)", shrink=0.8)
    return figure


def run_comparison(figure_path: Path) -> None:
    """Prints the test losses, and saves the loss curves and the error maps."""
    data = jax.device_put(WORKLOAD.load_data())
    results = thread_map(
        lambda run: train_on_seeds(data, *run),
        list(RUN_STYLES),
        max_workers=os.cpu_count(),
        desc="Fitting the elevation map",
        unit="optimizer",
    )
    print(f"\nThe recipe. Test loss on an elevation map, over {len(SEEDS)} seeds:")
    rows: list[Row] = [
        {
            "Optimizer": result.label,
            "Hyperparameters": format_hyperparameters(result.hyperparameters),
            "Test loss": f"{result.losses[-1]:.4f}",
        }
        for result in results
    ]
    print(format_table(rows))
    plotting.save_figure(draw_figure(results), figure_path)
