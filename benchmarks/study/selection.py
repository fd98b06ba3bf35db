"""The study's command-line options, and the tasks and optimizers that they select."""

import argparse
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import cli
from benchmarks.study.plugins import SpecificationError, require
from benchmarks.study.protocol import PILOT_TASKS
from benchmarks.study.registry import BUILT_IN, Registry
from benchmarks.study.results import LOCAL_MINIMA, LONG_HISTORY, PILOT


class Selection(NamedTuple):
    """What to run. Without `optimizers`, that is every stage of the published study."""

    tasks: list[str]
    optimizers: list[str] | None = None


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds the study's options to `parser`."""
    cli.add_publish_option(parser, quick=True)
    parser.add_argument(
        "--records",
        dest="plugin_path",
        type=Path,
        metavar="FILE",
        help="a file that defines WORKLOADS or OPTIMIZERS, like study/example.py",
    )
    parser.add_argument(
        "--tasks",
        nargs="+",
        metavar="NAME",
        help="default: the workloads in --records, or else all",
    )
    parser.add_argument(
        "--optimizers",
        nargs="+",
        metavar="NAME",
        help="default: the optimizers in --records, or else FCAdam",
    )
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="the optimizer to compare with; default: each optimizer's base",
    )
    parser.add_argument(
        "--guide-only",
        dest="transfer_only",
        action="store_true",
        help="rerun only the evaluation of adjust_hyperparameters",
    )
    for workload in BUILT_IN.workloads.values():
        if workload.download:
            cli.add_dataset_option(parser, workload.download.option)
    cli.add_output_directory_option(parser, "outputs")


def resolve_selection(args: argparse.Namespace, plugin: Registry) -> Selection:
    """Applies the defaults of `--tasks` and `--optimizers`, and validates both."""
    is_custom = bool(args.plugin_path or args.optimizers or args.baseline)
    for option, is_set in (
        ("--publish", args.publish),
        ("--guide-only", args.transfer_only),
    ):
        if is_set and (is_custom or args.quick):
            raise SpecificationError(
                f"{option} applies only to the published study. Omit it, or omit "
                "--quick, --records, --optimizers and --baseline."
            )
    registry = BUILT_IN.merge(plugin)
    known_tasks = list(registry.workloads)
    if args.transfer_only:
        known_tasks = [task for task in known_tasks if task not in PILOT_TASKS]
    elif not is_custom:
        known_tasks = [PILOT, *known_tasks, LONG_HISTORY, LOCAL_MINIMA]

    default_tasks = known_tasks
    if plugin.workloads:
        default_tasks = list(plugin.workloads)
    elif args.quick:
        default_tasks = ["digits"] if is_custom else ["digits", LOCAL_MINIMA]
    tasks = list(dict.fromkeys(args.tasks or default_tasks))
    for task in tasks:
        require(task in known_tasks, "--tasks", f"among {known_tasks}", task)
    if not is_custom:
        return Selection(tasks)
    names = args.optimizers or list(plugin.optimizers) or ["FCAdam"]
    return Selection(tasks, _add_baselines(names, args.baseline, registry))


def _add_baselines(
    names: list[str], baseline: str | None, registry: Registry
) -> list[str]:
    """Returns the optimizers that `names` are compared with, followed by `names`."""
    known_names = list(registry.optimizers)
    for name in names:
        require(name in known_names, "--optimizers", f"among {known_names}", name)
    is_known = baseline is None or baseline in known_names
    require(is_known, "--baseline", f"one of {known_names}", baseline)
    baselines = [baseline or registry.optimizers[name].base for name in names]
    if names == baselines:
        raise SpecificationError(
            f"Each of {names} would be compared with itself. Pass other --optimizers, "
            "or another --baseline."
        )
    return list(dict.fromkeys([*baselines, *names]))
