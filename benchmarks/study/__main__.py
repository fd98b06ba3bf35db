"""Compares the final losses of equally tuned optimizers. Rerun it to resume."""

import argparse
import contextlib
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from benchmarks.common import cli, plotting
from benchmarks.common.formatting import format_table
from benchmarks.data import DataError
from benchmarks.study import (
    comparisons,
    local_minima,
    protocol,
    results,
    stages,
    tables,
    transfer_rules,
)
from benchmarks.study.dry_run import validate_by_tracing
from benchmarks.study.final_loss import SCHEMA, make_objective
from benchmarks.study.plugins import SpecificationError, load_plugin
from benchmarks.study.registry import BUILT_IN, EMPTY, Registry
from benchmarks.study.selection import Selection, add_options, resolve_selection
from benchmarks.tuning import search
from benchmarks.tuning.budget import Budget
from benchmarks.tuning.cache import Cache
from benchmarks.tuning.results import Runs, concatenate_runs, save_task
from benchmarks.tuning.trial_runner import TrialRunner
from benchmarks.workloads import Workload

# The workloads of the experiments that are not named after one workload.
EXPERIMENT_WORKLOADS = {
    results.PILOT: protocol.PILOT_TASKS,
    results.LONG_HISTORY: tuple(protocol.LONG_HISTORY_TASKS),
    results.LOCAL_MINIMA: (),
}


class Study:
    """Runs the tasks of one invocation. The constructor loads and validates them."""

    def __init__(
        self, args: argparse.Namespace, registry: Registry, selection: Selection
    ) -> None:
        self.args, self.registry, self.selection = args, registry, selection
        self.cache = Cache(args.output_directory / "study")
        self.runners = {
            name: self.make_runner(registry.workloads[name])
            for task in selection.tasks
            for name in EXPERIMENT_WORKLOADS.get(task, [task])
        }
        if selection.optimizers:
            bases = [registry.optimizers[name].base for name in selection.optimizers]
            used = {x: registry.optimizers[x] for x in selection.optimizers + bases}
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
        if self.registry.workloads[task].refined:
            return protocol.REFINED_BUDGET
        return protocol.BUDGET

    def run_task(self, task: str) -> pd.DataFrame:
        """Returns the runs of a workload or of another experiment."""
        if task == results.LOCAL_MINIMA:
            return local_minima.run_experiment(self.cache, self.args.quick)
        if task == results.PILOT:
            return concatenate_runs(
                transfer_rules.run_pilot(self.runners[name], self.get_budget(name))
                for name in protocol.PILOT_TASKS
            ).frame
        if task == results.LONG_HISTORY:
            return concatenate_runs(
                stages.run_long_history(
                    self.runners[name], results.load_runs(name), self.get_budget(name)
                ).assign(task=name)
                for name in protocol.LONG_HISTORY_TASKS
            ).frame
        return self.run_workload(task).frame

    def run_workload(self, task: str) -> Runs:
        """Returns the runs of the selected optimizers and stages on one workload."""
        runner, budget = self.runners[task], self.get_budget(task)
        if self.args.transfer_only:
            return transfer_rules.replace_transfer_runs(runner, results.load_runs(task))
        if self.selection.optimizers:
            return search.tune_and_evaluate(runner, self.selection.optimizers, budget)
        workload = self.registry.workloads[task]
        return concatenate_runs(
            stages.run_all_stages(
                runner,
                lambda: self.make_runner(workload._replace(**workload.resized)),
                base,
                budget,
                evaluate_transfer=task not in protocol.PILOT_TASKS,
            )
            for base in workload.bases
        )

    def write_report(self, frames: dict[str, pd.DataFrame]) -> None:
        """Prints the comparisons, and saves the main ones as a table and a figure."""
        all_runs = {task: Runs(frame, SCHEMA) for task, frame in frames.items()}
        by_workload = {
            task: all_runs[task] for task in frames if task in self.registry.workloads
        }
        if self.selection.optimizers:
            family = comparisons.compare_with_baseline(
                by_workload, self.args.baseline, self.registry
            )
        else:
            family = comparisons.compare_with_bases(by_workload)
        if family:
            text = format_table(tables.build_interval_table(family, self.registry))
            path: Path = self.args.output_directory / "verdicts.md"
            path.write_text(text + "\n", "utf-8")
            print(f"{text}\nSaved {path}")
            figure = tables.draw_forest_plot(family, self.registry)
            plotting.save_figure(figure, path.with_suffix(".png"))
        if confirmations := comparisons.compare_confirmations(by_workload):
            print("At the second model size:")
            print(format_table(tables.build_interval_table(confirmations)))
        if results.LONG_HISTORY in all_runs and not self.args.quick:
            merged = comparisons.merge_long_history_runs(all_runs[results.LONG_HISTORY])
            print(format_table(tables.build_long_history_table(merged)))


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
