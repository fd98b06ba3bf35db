"""Compares the final losses of tuned optimizers. Rerun it to resume."""

import argparse
import contextlib

import pandas as pd
from tqdm import tqdm

from benchmarks.common import cli, plotting
from benchmarks.common.formatting import Rows, format_table
from benchmarks.data import DataError
from benchmarks.study import (
    comparisons,
    local_minima,
    long_run_protocol,
    long_run_tables,
    long_runs,
    protocol,
    results,
    stages,
    tables,
)
from benchmarks.study.dry_run import validate_by_tracing
from benchmarks.study.final_loss import SCHEMA, make_objective
from benchmarks.study.plugins import SpecificationError, load_plugin
from benchmarks.study.registry import BUILT_IN, EMPTY, Registry
from benchmarks.study.selection import (
    Selection,
    add_options,
    list_published_optimizers,
    resolve_selection,
)
from benchmarks.tuning import search
from benchmarks.tuning.budget import Budget
from benchmarks.tuning.cache import Cache
from benchmarks.tuning.results import Runs, save_task
from benchmarks.tuning.trial_runner import TrialRunner
from benchmarks.workloads import Workload


class Study:
    """Runs the tasks of one invocation. The constructor loads and validates them."""

    def __init__(
        self, args: argparse.Namespace, registry: Registry, selection: Selection
    ) -> None:
        self.args, self.registry, self.selection = args, registry, selection
        self.cache = Cache(args.output_directory / "study")
        self.runners = {
            task: self.make_runner(registry.workloads[task])
            for task in selection.tasks
            if task in registry.workloads
        }
        if selection.is_custom:
            names = selection.optimizers or []
            bases = [registry.optimizers[name].base for name in names]
            used = {name: registry.optimizers[name] for name in names + bases}
            for task, runner in self.runners.items():
                workload, data = registry.workloads[task], runner.objective.data
                validate_by_tracing(task, workload, data, used)

    def make_runner(self, workload: Workload) -> TrialRunner:
        """Loads the data of `workload`, and returns its runner."""
        if self.args.quick:
            workload = workload._replace(steps=protocol.QUICK_STEP_COUNT)
        path = workload.download and vars(self.args).get(workload.download.option)
        objective = make_objective(workload, workload.load_data(path))
        return TrialRunner(objective, self.registry.optimizers, self.cache)

    def get_budget(self, task: str) -> Budget:
        """Returns the budget of each optimizer on the workload `task`."""
        if self.args.quick:
            return protocol.QUICK_BUDGET
        return protocol.get_budget(self.registry.workloads[task], self.args.trial_count)

    def count_runs(self) -> int:
        """Returns the number of runs of a custom study, if no range expands."""
        names = self.selection.optimizers or []
        return sum(
            search.count_runs(runner, names, self.get_budget(task))
            for task, runner in self.runners.items()
        )

    def run_task(self, task: str) -> pd.DataFrame:
        """Returns the runs of the selected optimizers, with any published others."""
        if task not in self.runners:
            return local_minima.run_experiment(self.cache, self.args.quick)
        runner, workload = self.runners[task], self.registry.workloads[task]
        budget, selected = self.get_budget(task), self.selection.optimizers
        if self.selection.is_custom:
            return search.tune_and_evaluate(runner, selected or [], budget).frame

        names, published = list_published_optimizers(task), None
        if selected:
            names = [name for name in names if name in selected]
            published = results.load_runs(task)
        if task in long_run_protocol.WORKLOADS:
            return long_runs.run_task(task, self.make_runner, names, published).frame

        def make_resized_runner() -> TrialRunner:
            return self.make_runner(workload._replace(**workload.resized))

        return stages.run_task(
            task, runner, make_resized_runner, budget, names, published
        ).frame

    def write_report(self, frames: dict[str, pd.DataFrame]) -> None:
        """Prints and saves the selected hyperparameters and the main comparisons."""
        all_runs = {task: Runs(frames[task], SCHEMA) for task in self.runners}
        if self.selection.is_custom:
            family = comparisons.compare_with_baseline(
                all_runs, self.args.baseline, self.registry
            )
        else:
            if long_tasks := [x for x in all_runs if x in long_run_protocol.WORKLOADS]:
                long_results = {task: all_runs.pop(task) for task in long_tasks}
                self.write_table(
                    "long-runs", long_run_tables.build_detail_table(long_results)
                )
            family = comparisons.compare_with_bases(all_runs)
        if not family:
            return
        self.write_table(
            "hyperparameters",
            tables.build_hyperparameter_table(all_runs, self.registry),
        )
        self.write_table("verdicts", tables.build_interval_table(family, self.registry))
        if any(comparison.difference.is_undefined for comparison in family):
            print(tables.UNDEFINED_NOTICE)
        figure = tables.draw_forest_plot(family, self.registry)
        plotting.save_figure(figure, self.args.output_directory / "verdicts.png")

    def write_table(self, name: str, rows: Rows) -> None:
        """Prints a table, and saves it as `<name>.md`."""
        text, path = format_table(rows), self.args.output_directory / f"{name}.md"
        path.write_text(text + "\n", "utf-8")
        print(f"\n{text}\nSaved {path}")


def main(argv: list[str] | None = None) -> None:
    """Runs the selected tasks, saves each when it ends, and writes the report."""
    parser = cli.make_parser("study", __doc__)
    add_options(parser)
    args = parser.parse_args(argv)
    directories = [args.output_directory]
    if args.publish:
        directories.append(results.RESULTS_DIRECTORY)

    with contextlib.ExitStack() as stack:
        try:
            plugin = EMPTY
            if args.plugin_path:
                plugin = stack.enter_context(load_plugin(args.plugin_path))
            study = Study(args, BUILT_IN.merge(plugin), resolve_selection(args, plugin))
        except (DataError, SpecificationError) as error:
            parser.exit(1, f"{error}\n")
        if study.selection.is_custom:
            print(
                f"Starting {study.count_runs():,} training runs, and more if a search "
                "range expands. --trials changes their number."
            )
        frames = {}
        for task in tqdm(study.selection.tasks, desc="Study", unit="task"):
            frames[task] = study.run_task(task)
            save_task(frames[task], task, directories)
        study.write_report(frames)
    if args.quick:
        print(cli.QUICK_NOTICE)
    if args.publish:
        print(cli.PUBLISH_NOTICE)


if __name__ == "__main__":
    main()
