"""The study's command-line options, and the tasks and optimizers that they select."""

import argparse
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import cli
from benchmarks.study import long_run_protocol, protocol
from benchmarks.study.plugins import SpecificationError, require
from benchmarks.study.registry import BUILT_IN, Registry
from benchmarks.study.results import LOCAL_MINIMA
from benchmarks.workloads import WORKLOADS


class Selection(NamedTuple):
    """What to run.

    Attributes:
        tasks: The names of the tasks.
        optimizers: The names of the optimizers. `None` means all published ones.
        is_custom: Whether to tune and compare them, instead of running the stages of
            the published study.
    """

    tasks: list[str]
    optimizers: list[str] | None
    is_custom: bool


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
        help="default: the optimizers in --records, or else FCAdam. With "
        "--publish, only their published rows are replaced",
    )
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="the optimizer to compare with; default: each optimizer's base",
    )
    parser.add_argument(
        "--trials",
        dest="trial_count",
        type=int,
        metavar="COUNT",
        help=f"trials per optimizer; default: {protocol.BUDGET.trial_count}",
    )
    for workload in WORKLOADS.values():
        if workload.download:
            cli.add_dataset_option(parser, workload.download.option)
    cli.add_output_directory_option(parser, "outputs")


def list_published_optimizers(task: str) -> list[str]:
    """Returns the optimizers that the published study runs on `task`."""
    if task in long_run_protocol.WORKLOADS:
        return long_run_protocol.list_optimizers(task)
    return protocol.list_optimizers(task) if task in WORKLOADS else []


def resolve_selection(args: argparse.Namespace, plugin: Registry) -> Selection:
    """Applies the defaults of `--tasks` and `--optimizers`, and validates both."""
    if args.trial_count is not None:
        require(args.trial_count >= 2, "--trials", "at least 2", args.trial_count)
        if args.quick:
            raise SpecificationError("--trials is not allowed with --quick; omit one.")
    is_custom = bool(args.plugin_path or args.baseline or args.trial_count)
    if is_custom and args.publish:
        raise SpecificationError(
            "--publish applies only to the published study. Omit it, or omit "
            "--records, --baseline and --trials."
        )
    if is_custom or (args.optimizers and not args.publish):
        return _resolve_custom_selection(args, plugin)

    known_tasks = [*BUILT_IN.workloads, LOCAL_MINIMA]
    default_tasks = ["digits", LOCAL_MINIMA] if args.quick else known_tasks
    tasks = _resolve_tasks(args.tasks or default_tasks, known_tasks)
    if args.optimizers:
        known_names = sorted({x for t in tasks for x in list_published_optimizers(t)})
        for name in args.optimizers:
            require(name in known_names, "--optimizers", f"among {known_names}", name)
        names = set(args.optimizers)
        tasks = [task for task in tasks if names & {*list_published_optimizers(task)}]
    return Selection(tasks, args.optimizers, is_custom=False)


def _resolve_custom_selection(args: argparse.Namespace, plugin: Registry) -> Selection:
    registry = BUILT_IN.merge(plugin)
    default_tasks = list(plugin.workloads or (["digits"] if args.quick else WORKLOADS))
    tasks = _resolve_tasks(args.tasks or default_tasks, list(registry.workloads))
    default_name = "Adam" if args.baseline == "FCAdam" else "FCAdam"
    names = args.optimizers or list(plugin.optimizers) or [default_name]
    return Selection(tasks, _add_baselines(names, args.baseline, registry), True)


def _resolve_tasks(tasks: list[str], known_tasks: list[str]) -> list[str]:
    for task in tasks:
        require(task in known_tasks, "--tasks", f"among {known_tasks}", task)
    return list(dict.fromkeys(tasks))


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
