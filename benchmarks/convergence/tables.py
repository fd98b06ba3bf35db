"""The tables and the figure of the convergence benchmark."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import plotting
from benchmarks.common.formatting import Row, Rows, TableBuilder
from benchmarks.convergence import stability
from benchmarks.convergence.protocol import (
    BASE_PAIRS,
    LONG_HISTORY_PAIRS,
    TEN_LAG_PAIRS,
)
from benchmarks.convergence.results import (
    Pairing,
    Results,
    build_comparisons,
    compute_speedup,
    get_censored_outcome,
    load_results,
    split_by_batch_size,
)
from benchmarks.optimizers import FIXED_ALPHAS, get_label
from benchmarks.tuning.comparisons import Comparison, Outcome
from benchmarks.workloads import WORKLOADS

# The color and the marker of each optimizer that the figure compares with SGD.
SERIES_STYLES = {
    "FCGD 0.9": (plotting.GREEN, "^"),
    "FCGD 0.5": (plotting.ORANGE, "s"),
    "FCGD 0.1": (plotting.BLUE, "o"),
    "Moving average 0.1": (plotting.SKY_BLUE, "D"),
    "FCGD long EMA": (plotting.PURPLE, "v"),
    "Momentum": ("grey", "x"),
    "Nesterov": ("black", "+"),
}


def _get_task_columns(task: str, batch_size: int) -> Row:
    return {"Task": WORKLOADS[task].title, "Batch size": batch_size}


def _compare_with_sgd(results: Results) -> list[Comparison[Pairing]]:
    """Returns the comparisons with SGD from both families, in the figure's order."""
    comparisons = [
        comparison
        for pairs in (TEN_LAG_PAIRS, LONG_HISTORY_PAIRS)
        for comparison in build_comparisons(results, pairs)
        if comparison.subject.baseline == "SGD"
    ]
    order = list(SERIES_STYLES)
    return sorted(comparisons, key=lambda c: order.index(c.subject.candidate))


def build_stability_table() -> Rows:
    """Yields each variant's stability limit on a quadratic, and its maximum speedup."""
    for variant in stability.Variant:
        limits = {
            f"Limit at alpha {alpha}": stability.compute_limit(variant, alpha)
            for alpha in FIXED_ALPHAS
        }
        speedups = {
            f"Maximum speedup at alpha {alpha}": stability.compute_max_speedup(
                variant, alpha
            )
            for alpha in FIXED_ALPHAS
        }
        cells = {name: f"{x:.2f}" for name, x in (limits | speedups).items()}
        yield {"Gradient history": variant.value, **cells}


def build_interval_table(results: Results, pairs: Sequence[tuple[str, str]]) -> Rows:
    """Yields the speedup, its interval and the outcome of each comparison."""
    for comparison in build_comparisons(results, pairs):
        task, batch_size, candidate, baseline = comparison.subject
        speedup = compute_speedup(comparison)
        yield _get_task_columns(task, batch_size) | {
            "Optimizer": get_label(candidate),
            "Baseline": get_label(baseline),
            "Speedup in steps": f"{speedup.estimate:.2f}",
            "95% interval, low": f"{speedup.lower_bound:.2f}",
            "95% interval, high": f"{speedup.upper_bound:.2f}",
            "Outcome": get_censored_outcome(comparison),
        }


def build_best_trial_table(results: Results) -> Rows:
    """Yields each optimizer's best hyperparameters and their evaluation runs."""
    for task, task_runs in results.items():
        for batch_size, runs in split_by_batch_size(task_runs).items():
            for name in runs.list_optimizers():
                best = runs.get_best_hyperparameters(name)
                evaluation = runs.select_evaluation_runs(name)
                frame = evaluation.frame
                test_loss = frame.test_loss[np.isfinite(frame.steps)].median()
                yield _get_task_columns(task, batch_size) | {
                    "Optimizer": get_label(name),
                    "Learning rate": f"{best['learning_rate']:.3g}",
                    "Searched alpha": f"{best['alpha']:.2f}" if "alpha" in best else "",
                    "Steps": f"{evaluation.compute_mean_cost():.0f}",
                    "Censored runs": evaluation.count_censored(),
                    "Test loss at the target": f"{test_loss:.3f}",
                }


def build_speedup_table() -> Rows:
    """Yields the speedups over SGD. A better one is bold, and a worse one italic."""
    rows: dict[tuple[str, int], Row] = {}
    for comparison in _compare_with_sgd(load_results()):
        task, batch_size, candidate, _ = comparison.subject
        emphasis = {Outcome.BETTER: "**", Outcome.WORSE: "*"}.get(
            get_censored_outcome(comparison), ""
        )
        row = rows.setdefault((task, batch_size), _get_task_columns(task, batch_size))
        estimate = compute_speedup(comparison).estimate
        row[get_label(candidate)] = f"{emphasis}{estimate:.2f}{emphasis}"
    yield from rows.values()


TABLES: dict[str, TableBuilder] = {
    "theory": build_stability_table,
    "speed-ups": build_speedup_table,
    "speedup-intervals": lambda: itertools.chain(
        build_interval_table(load_results(), TEN_LAG_PAIRS),
        build_interval_table(load_results(), LONG_HISTORY_PAIRS),
    ),
    "against-bases": lambda: build_interval_table(load_results(), BASE_PAIRS),
    "steps-to-target": lambda: build_best_trial_table(load_results()),
}


def draw_figure(results: Results | None = None) -> Figure:
    """Plots the speedup over SGD against the batch size; by default, as published."""
    results = results or load_results()
    comparisons = _compare_with_sgd(results)
    figure, axes = plotting.make_figure(1, len(results), 4.6, share_y=True)
    for ax, task in zip(axes, results, strict=True):
        for index, (name, (color, marker)) in enumerate(SERIES_STYLES.items()):
            speedups = {
                comparison.subject.batch_size: compute_speedup(comparison)
                for comparison in comparisons
                if comparison.subject.task == task
                and comparison.subject.candidate == name
            }
            estimates, lower_bounds, upper_bounds = np.transpose([*speedups.values()])
            # The series are offset horizontally, so that their intervals are visible.
            offset = 1.14 ** (index - len(SERIES_STYLES) // 2)
            ax.errorbar(
                offset * np.array([*speedups]),
                estimates,
                [estimates - lower_bounds, upper_bounds - estimates],
                color=color,
                marker=marker,
                linestyle="none",
                elinewidth=0.9,
                label=get_label(name),
            )
        ax.axhline(1, color="grey", linewidth=0.8)
        ax.set(title=WORKLOADS[task].title, xlabel="Batch size")
        ax.set_xscale("log", base=2)
        ax.set_yscale("log", base=2)
        ax.set_xticks([*speedups], map(str, speedups))
        ax.yaxis.set_major_formatter("{x:g}")
    axes[0].set(ylabel="Speedup: tuned SGD's steps ÷ optimizer's steps")
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(results) + 1)
    return figure
