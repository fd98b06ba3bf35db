"""The tables and the figure of the study."""

import functools
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator

from benchmarks import training
from benchmarks.common import plotting
from benchmarks.common.formatting import (
    Row,
    Rows,
    TableBuilder,
    format_percent_change,
    round_significant,
)
from benchmarks.optimizers import OPTIMIZERS, get_label
from benchmarks.study import comparisons, local_minima, protocol
from benchmarks.study.comparisons import Pairing
from benchmarks.study.registry import BUILT_IN, Registry
from benchmarks.study.results import (
    LOCAL_MINIMA,
    RESULTS_DIRECTORY,
    Results,
    load_results,
)
from benchmarks.tuning.comparisons import Comparison, Outcome, make_family
from benchmarks.tuning.results import Runs, Stage, load_frame
from benchmarks.tuning.sampling import get_search_space
from benchmarks.tuning.statistics import compute_paired_difference
from benchmarks.workloads import WORKLOADS

OUTCOME_COLORS = {
    Outcome.BETTER: plotting.BLUE,
    Outcome.WORSE: plotting.ORANGE,
    Outcome.EQUIVALENT: plotting.GREEN,
    Outcome.INCONCLUSIVE: "dimgrey",
}
UNDEFINED_NOTICE = (
    "An outcome is undefined if a test loss is 0 or less, because losses are compared "
    "as ratios. Use a harder task or fewer steps, or add a constant to the loss."
)


def _get_label_columns(task: str, name: str, registry: Registry = BUILT_IN) -> Row:
    return {
        "Task": registry.workloads[task].title,
        "Optimizer": get_label(name, registry.optimizers),
    }


def _get_outcome_columns(comparison: Comparison, title: str) -> Row:
    return {
        f"{title}: change in test loss": format_percent_change(
            comparison.difference.mean
        ),
        f"{title}: outcome": comparison.get_outcome(),
    }


def build_interval_table(
    family: Sequence[Comparison[Pairing]], registry: Registry = BUILT_IN
) -> Rows:
    """Yields each comparison's change in test loss, interval and outcome."""
    for comparison in family:
        task, candidate, baseline = comparison.subject
        changes = comparison.difference.mean, *comparison.compute_interval()
        mean, low, high = map(format_percent_change, changes)
        if comparison.difference.is_undefined:
            mean = low = high = "undefined"
        yield _get_label_columns(task, candidate, registry) | {
            "Baseline": get_label(baseline, registry.optimizers),
            "Change in test loss": mean,
            "95% interval, low": low,
            "95% interval, high": high,
            "Outcome": comparison.get_outcome(),
        }


def build_ablation_table() -> Rows:
    """Yields every ablation of each tuned candidate."""
    rows: dict[tuple[str, str], Row] = {}
    for comparison in comparisons.compare_ablations(load_results()):
        task, name, label = comparison.subject
        row = rows.setdefault((task, name), _get_label_columns(task, name))
        row |= _get_outcome_columns(comparison, label)
    yield from rows.values()


def build_transfer_table() -> Rows:
    """Yields the change in test loss of each treatment. A clear one is bold."""
    rows: dict[tuple[str, str, float], Row] = {}
    for comparison in comparisons.compare_transfers(load_results()):
        task, name, alpha, treatment = comparison.subject
        labels = _get_label_columns(task, name) | {"alpha": alpha}
        row = rows.setdefault((task, name, alpha), labels)
        is_clear = comparison.get_outcome() in (Outcome.BETTER, Outcome.WORSE)
        change = format_percent_change(comparison.difference.mean)
        row[f"Change in loss: {treatment}"] = f"**{change}**" if is_clear else change
    yield from rows.values()


def build_long_history_table(results: Results) -> Rows:
    """Yields each optimizer's state size and loss, relative to the long history's."""
    family = comparisons.compare_long_history(results)
    for task in protocol.LONG_HISTORY_TASKS:
        runs = results[task]
        yield _get_size_and_loss_columns(task, runs, protocol.LONG_HISTORY_CANDIDATE)
        for comparison in (x for x in family if x.subject.task == task):
            low, high = comparison.compute_interval()
            baseline = comparison.subject.baseline
            yield _get_size_and_loss_columns(task, runs, baseline) | {
                "Loss ratio (long history ÷ baseline)": _format_ratio(
                    comparison.difference.mean
                ),
                "95% interval, low": _format_ratio(low),
                "95% interval, high": _format_ratio(high),
                "Outcome": _describe_long_history_outcome(comparison.get_outcome()),
            }


def _describe_long_history_outcome(outcome: Outcome) -> str:
    is_directional = outcome in (Outcome.BETTER, Outcome.WORSE)
    return f"long history {outcome}" if is_directional else outcome


def _format_ratio(log_ratio: float) -> str:
    ratio = np.exp(log_ratio)
    return f"{ratio:.3f}" if ratio < 100 else f"{round_significant(ratio, 3):,.0f}"


def _get_size_and_loss_columns(task: str, runs: Runs, name: str) -> Row:
    state_size = training.measure_state_size(
        WORKLOADS[task],
        OPTIMIZERS[name],
        protocol.LONG_HISTORY_TASKS[task],
        runs.get_best_hyperparameters(name),
    )
    return _get_label_columns(task, name) | {
        "State (bytes per parameter)": f"{state_size:.1f}",
        "Test loss": f"{runs.select_evaluation_runs(name).compute_mean_cost():#.4g}",
    }


def build_hyperparameter_table(results: Results, registry: Registry = BUILT_IN) -> Rows:
    """Yields what each optimizer searched, its best trial and its mean test loss."""
    for task, runs in results.items():
        for name in runs.select(stage=Stage.EVALUATION).list_optimizers():
            optimizer, workload = registry.optimizers[name], registry.workloads[task]
            searched = ["learning_rate", *get_search_space(optimizer, workload.ranges)]
            best = runs.get_best_hyperparameters(name)
            evaluation = runs.select_evaluation_runs(name)
            test_loss = f"{evaluation.compute_mean_cost():#.4g}"
            yield _get_label_columns(task, name, registry) | {
                "Test loss": "0 or less"
                if evaluation.has_nonpositive_cost()
                else test_loss,
                "Searched hyperparameters, with their selected values": ", ".join(
                    f"{key}={best[key]:.4g}" for key in searched
                ),
            }


def build_local_minima_table() -> Rows:
    """Yields the mask's effect on the rate of reaching the global basin."""
    frame = load_frame(RESULTS_DIRECTORY / f"{LOCAL_MINIMA}.csv")
    miss_rates = frame[frame.stage == local_minima.EVALUATION_STAGE].pivot(
        index="seed", columns=["problem", "method"], values="miss_rate"
    )
    family = make_family(
        Comparison(
            (problem, alpha, title),
            compute_paired_difference(
                miss_rates[problem, masked.name], miss_rates[problem, baseline.name]
            ),
            local_minima.MARGIN,
        )
        for problem in local_minima.PROBLEMS
        for alpha, masked in local_minima.MASKED.items()
        for title, baseline in [
            ("no mask", local_minima.UNMASKED[alpha]),
            ("gradient descent", local_minima.GRADIENT_DESCENT),
        ]
    )
    rows: dict[tuple[str, float], Row] = {}
    for comparison in family:
        problem, alpha, title = comparison.subject
        row = rows.setdefault((problem, alpha), {"Function": problem, "alpha": alpha})
        points = 0 - 100 * comparison.difference.mean  # Never a negative zero.
        row[f"Success rate minus {title} (percentage points)"] = f"{points:+.1f}"
        row[f"Outcome against {title}"] = comparison.get_outcome()
    yield from rows.values()


TABLES: dict[str, TableBuilder] = {
    "verdicts": lambda: build_interval_table(
        comparisons.compare_with_bases(load_results())
    ),
    "controls": lambda: build_interval_table(
        comparisons.compare_with_controls(load_results())
    ),
    "confirmations": lambda: build_interval_table(
        comparisons.compare_confirmations(load_results())
    ),
    "long-history-loss": lambda: build_long_history_table(load_results()),
    "ablations": build_ablation_table,
    "transfer": build_transfer_table,
    "hyperparameters": lambda: build_hyperparameter_table(load_results()),
    "local-minima": build_local_minima_table,
}


def draw_forest_plot(
    family: Sequence[Comparison[Pairing]] | None = None, registry: Registry = BUILT_IN
) -> Figure:
    """Plots each interval, margin and outcome; by default, the published ones."""
    family = family or comparisons.compare_with_bases(load_results())
    figure, (ax,) = plotting.make_figure(1, 1, panel_height=1.2 + 0.3 * len(family))
    figure.set_figwidth(8.5)
    label_optimizer = functools.partial(get_label, optimizers=registry.optimizers)
    labels = []
    for index, comparison in enumerate(family):
        low, high = np.exp([-comparison.margin, comparison.margin])
        band = ax.barh(index, high - low, 0.8, low, color="gainsboro")
        if color := OUTCOME_COLORS.get(comparison.get_outcome()):
            ax.hlines(index, *np.exp(comparison.compute_interval()), color=color)
            ax.plot(np.exp(comparison.difference.mean), index, "o", color=color, ms=5)
        task, *names = comparison.subject
        ratio = " ÷ ".join(map(label_optimizer, names))
        labels.append(f"{registry.workloads[task].title}: {ratio}")
    ax.axvline(1, color="black", linewidth=0.6)
    ax.set_xscale("log", base=2)
    left, right = ax.get_xlim()
    if right < 4 * left:  # The only power of two in this interval might be 1.
        ax.xaxis.set_major_locator(AutoLocator())
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_yticks(range(len(family)), labels)
    outcomes = [comparison.get_outcome() for comparison in family]
    ax.secondary_yaxis("right").set_yticks(range(len(family)), outcomes)
    ax.set_xlabel("Test loss ÷ tuned baseline's test loss (lower is better)")
    ax.invert_yaxis()
    ax.legend([band], ["Equivalence margin"], loc="upper left")
    return figure
