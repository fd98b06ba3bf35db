"""The tables and the figure of the comparison on long runs."""

import functools
import math

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import plotting
from benchmarks.common.formatting import Row, Rows, TableBuilder, format_hyperparameters
from benchmarks.optimizers import get_label
from benchmarks.study import long_run_protocol as protocol
from benchmarks.study.results import Results, load_runs
from benchmarks.study.step_ratio import compute_step_ratio
from benchmarks.tuning.comparisons import Comparison
from benchmarks.tuning.results import Runs, Stage
from benchmarks.tuning.statistics import compare_tuned


@functools.cache
def load_results() -> Results:
    """Returns the published runs."""
    return {task: load_runs(task) for task in protocol.WORKLOADS}


def _format_step_ratio(task: str, ratio: float) -> str:
    step_counts = protocol.list_tuned_step_counts(task, protocol.get_baseline(task))
    if ratio == 0:
        return f"under {step_counts[0] / protocol.STEP_COUNT:g}"
    if math.isinf(ratio):
        return f"over {step_counts[-1] / protocol.STEP_COUNT:g}"
    return f"{ratio:.2f}"


def _get_ratio_columns(task: str, runs: Runs, name: str) -> Row:
    headers = "Step ratio", "95% interval, low", "95% interval, high"
    cells = (_format_step_ratio(task, x) for x in compute_step_ratio(task, runs, name))
    return dict(zip(headers, cells, strict=True))


def _get_cost(runs: Runs, name: str, column: str) -> float:
    return runs.select(stage=Stage.TIMING, optimizer=name).frame[column].item()


def _compute_time_ratio(task: str, runs: Runs, name: str) -> float:
    baseline_seconds = _get_cost(runs, protocol.get_baseline(task), "step_seconds")
    return _get_cost(runs, name, "step_seconds") / baseline_seconds


def _list_compared_optimizers(runs: Runs) -> dict[str, str]:
    """Returns each optimizer's name by its label, with only the better form of Muon."""
    names = [x for x in runs.list_optimizers() if x not in protocol.MUON_FORMS]
    muon = min(protocol.MUON_FORMS, key=runs.compute_selection_cost)
    labels = {name: get_label(name) for name in names} | {"FCAdam": "FCAdam, 10 lags"}
    return {label: name for name, label in labels.items()} | {"Muon": muon}


def build_recipe_table(tasks: tuple[str, ...]) -> Rows:
    """Yields the recipe's step ratio and its cost per step on each of `tasks`."""
    for task in tasks:
        runs = load_results()[task]
        time_ratio = _compute_time_ratio(task, runs, protocol.RECIPE)
        yield {
            "Task": protocol.WORKLOADS[task].title,
            **_get_ratio_columns(task, runs, protocol.RECIPE),
            "Time per step ÷ Adam's": f"{time_ratio:.2f}",
        }


def build_optimizer_table() -> Rows:
    """Yields each optimizer's step ratio on each main task, and its median costs."""
    rows: dict[str, Row] = {}
    costs: dict[str, list[tuple[float, float]]] = {}
    for task in protocol.MAIN_TASKS:
        runs = load_results()[task]
        for label, name in _list_compared_optimizers(runs).items():
            ratio = _format_step_ratio(
                task, compute_step_ratio(task, runs, name).estimate
            )
            row = rows.setdefault(label, {"Optimizer": label})
            row[f"{protocol.WORKLOADS[task].title}: step ratio"] = ratio
            costs.setdefault(label, []).append(
                (
                    _compute_time_ratio(task, runs, name),
                    _get_cost(runs, name, "state_bytes"),
                )
            )
    for label, row in rows.items():
        time_ratio, state_bytes = np.median(costs[label], axis=0)
        yield row | {
            "Time per step ÷ Adam's": f"{time_ratio:.1f}",
            "State (bytes per parameter)": f"{state_bytes:.0f}",
        }


def build_detail_table(results: Results) -> Rows:
    """Yields every measurement, and each optimizer's comparison with the recipe."""
    for task, all_runs in results.items():
        runs = all_runs.select(step_count=protocol.STEP_COUNT)
        for name in runs.list_optimizers():
            difference = compare_tuned(runs, name, protocol.RECIPE)
            margin = np.log1p(protocol.WORKLOADS[task].margin)
            comparison = Comparison(name, difference, margin, protocol.FAMILY_SIZE)
            test_loss = runs.select_evaluation_runs(name).compute_mean_cost()
            microseconds = 1e6 * _get_cost(runs, name, "step_seconds")
            yield {
                "Task": protocol.WORKLOADS[task].title,
                "Optimizer": get_label(name),
                "Test loss": f"{test_loss:#.4g}",
                **_get_ratio_columns(task, all_runs, name),
                "Outcome against the recipe": comparison.get_outcome(),
                "Time per step (µs)": f"{microseconds:.0f}",
                "Hyperparameters": format_hyperparameters(
                    runs.get_best_hyperparameters(name)
                ),
            }


TABLES: dict[str, TableBuilder] = {
    "recipe": lambda: build_recipe_table(protocol.MAIN_TASKS),
    "recipe-limits": lambda: build_recipe_table(protocol.LIMIT_TASKS),
    "long-run-optimizers": build_optimizer_table,
    "long-run-details": lambda: build_detail_table(load_results()),
}


def draw_figure() -> Figure:
    """Plots each optimizer's test loss against the length of the run."""
    figure, axes = plotting.make_figure(2, 2, panel_height=3.7)
    colors = "black", plotting.BLUE, plotting.SKY_BLUE, "grey", plotting.PURPLE
    for ax, task in zip(axes, protocol.MAIN_TASKS, strict=True):
        runs = load_results()[task]
        for (label, name), color, marker in zip(
            _list_compared_optimizers(runs).items(),
            (*colors, plotting.GREEN, plotting.ORANGE),
            "oDsx^v+",
            strict=False,
        ):
            losses = {
                count: runs.select(step_count=count).select_evaluation_runs(name)
                for count in protocol.list_tuned_step_counts(task, name)
            } | {
                count: runs.select(
                    stage=Stage.CONFIRMATION, optimizer=name, step_count=count
                )
                for count in protocol.list_untuned_step_counts(task, name)
            }
            counts = sorted(losses)
            means = [losses[count].compute_mean_cost() for count in counts]
            width = 2.2 if name in (protocol.RECIPE, "Adam") else 1
            ax.loglog(
                counts, means, color=color, marker=marker, ms=5, lw=width, label=label
            )
        counts = protocol.list_tuned_step_counts(task, "Adam")
        ax.set_xticks(counts, [f"{count:,}" for count in counts])
        ax.set_xticks([], minor=True)
        ax.set(title=protocol.WORKLOADS[task].title, xlabel="Steps in the run")
        ax.set(ylabel="Test loss (normalized MSE)")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3
    )
    return figure
