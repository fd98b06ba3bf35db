"""Counts the steps that tuned optimizers need to reach a loss. Rerun it to resume."""

import argparse
from pathlib import Path

from tqdm import tqdm

from benchmarks.common import cli, plotting
from benchmarks.common.formatting import format_table
from benchmarks.convergence import protocol, results, tables
from benchmarks.convergence.protocol import MAX_STEPS_BY_BATCH_SIZE, TARGET_LOSSES
from benchmarks.convergence.time_to_target import make_objective
from benchmarks.data import ETTH1, Data, DataError
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.tuning import search
from benchmarks.tuning.cache import Cache
from benchmarks.tuning.results import Runs, concatenate_runs, save_task
from benchmarks.tuning.trial_runner import TrialRunner
from benchmarks.workloads import WORKLOADS


def parse_arguments(
    parser: argparse.ArgumentParser, argv: list[str] | None
) -> argparse.Namespace:
    """Adds the options to `parser`, and returns their validated values."""
    cli.add_publish_option(parser, quick=True)
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=TARGET_LOSSES,
        help="default: all, or digits with --quick",
    )
    parser.add_argument(
        "--optimizers",
        nargs="+",
        choices=protocol.list_optimizers(protocol.BASE_COMPARISON_BATCH_SIZE),
        metavar="NAME",
        help="run only these, and reuse the other published runs: %(choices)s",
    )
    cli.add_dataset_option(parser, ETTH1.option)
    cli.add_output_directory_option(parser, "outputs/convergence")
    args = parser.parse_args(argv)
    if args.quick and args.optimizers:
        parser.error("--optimizers requires the full budget; omit --quick.")
    return args


def run_task(task: str, data: Data, args: argparse.Namespace) -> Runs:
    """Returns the runs of one task at every batch size."""
    budget, step_limits = protocol.BUDGET, MAX_STEPS_BY_BATCH_SIZE
    target_loss = TARGET_LOSSES[task]
    if args.quick:
        budget, target_loss = protocol.QUICK_BUDGET, protocol.QUICK_TARGET_LOSSES[task]
        step_limits = protocol.QUICK_MAX_STEPS_BY_BATCH_SIZE
    cache = Cache(args.output_directory / "cache")
    all_runs = []
    for batch_size, max_steps in step_limits.items():
        workload = WORKLOADS[task]._replace(batch_size=batch_size, steps=max_steps)
        objective = make_objective(workload, data, target_loss)
        runner = TrialRunner(objective, OPTIMIZERS, cache)
        names = protocol.list_optimizers(batch_size)
        if args.optimizers:
            published = results.load_results()[task].select(batch_size=batch_size)
            names = [name for name in names if name in args.optimizers]
            runs = search.replace_optimizers(runner, names, published, budget)
        else:
            runs = search.tune_and_evaluate(runner, names, budget)
        all_runs.append(runs.assign(batch_size=batch_size))
    return concatenate_runs(all_runs)


def write_report(task_results: results.Results, output_directory: Path) -> None:
    """Prints the tables, and saves them and the figure."""
    families = protocol.TEN_LAG_PAIRS, protocol.LONG_HISTORY_PAIRS, protocol.BASE_PAIRS
    all_tables = [
        tables.build_stability_table(),
        tables.build_best_trial_table(task_results),
        *(tables.build_interval_table(task_results, pairs) for pairs in families),
    ]
    text = "\n\n".join(map(format_table, all_tables))
    (path := output_directory / "steps.md").write_text(text + "\n", "utf-8")
    print(f"{text}\nSaved {path}")
    plotting.save_figure(tables.draw_figure(task_results), path.with_suffix(".png"))


def main(argv: list[str] | None = None) -> None:
    """Runs the selected tasks, saves each when it ends, and writes the report."""
    parser = cli.make_parser("convergence", __doc__)
    args = parse_arguments(parser, argv)
    tasks = args.tasks or (["digits"] if args.quick else TARGET_LOSSES)
    try:
        datasets = {task: WORKLOADS[task].load_data(args.etth1) for task in tasks}
    except DataError as error:
        parser.exit(1, f"{error}\n")

    directories = [args.output_directory]
    if args.publish:
        directories.append(results.RESULTS_DIRECTORY)
    task_results = {}
    for task, data in tqdm(datasets.items(), desc="Convergence", unit="task"):
        task_results[task] = run_task(task, data, args)
        save_task(task_results[task].frame, task, directories)
    write_report(task_results, args.output_directory)
    if args.quick:
        print(cli.QUICK_NOTICE)
    if args.publish:
        print(cli.PUBLISH_NOTICE)


if __name__ == "__main__":
    main()
