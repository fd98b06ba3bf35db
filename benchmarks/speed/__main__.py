"""Times the library's optimizers and Optax's Adam on JAX's default device."""

import argparse
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
from tqdm import tqdm

from benchmarks.common import cli, timing
from benchmarks.common.formatting import format_table
from benchmarks.common.paths import RESULTS_DIRECTORY
from benchmarks.speed import results
from benchmarks.speed.cases import build_cases
from benchmarks.speed.configs import load_registry
from benchmarks.speed.measure import (
    RETAINING_ALLOCATOR,
    CaseSkippedError,
    run_case,
    use_two_cpu_devices,
)
from benchmarks.speed.results import CaseResult, Run
from benchmarks.speed.tables import build_case_table


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Parses and validates the command line."""
    parser = cli.make_parser("speed", __doc__)
    cli.add_publish_option(parser, quick=True)
    cli.add_output_directory_option(parser, "outputs/speed")
    parser.add_argument(
        "--only", nargs="+", metavar="CASE", help="cases to run; default: all"
    )
    parser.add_argument(
        "--against",
        dest="baseline_revision",
        metavar="REVISION",
        help="also time the library at this git revision",
    )
    parser.add_argument(
        "--memory",
        dest="memory_limit_gb",
        type=float,
        metavar="GB",
        help="skip cases that require more memory; default: the device's limit",
    )
    args = parser.parse_args(argv)
    if args.memory_limit_gb is not None and not args.memory_limit_gb > 0:
        parser.error(
            f"--memory got {args.memory_limit_gb}; pass a positive number of gigabytes"
        )
    case_names = list(build_cases(args.quick))
    if unknown_names := set(args.only or ()) - set(case_names):
        parser.error(f"--only got {sorted(unknown_names)}; choose from {case_names}")
    if args.baseline_revision:
        try:
            load_registry(args.baseline_revision)
        except subprocess.CalledProcessError:
            parser.error(
                f"--against got {args.baseline_revision!r}; pass a git revision of "
                "this repository"
            )
    return args


def start_worker(max_task_count: int | None) -> ProcessPoolExecutor:
    """Returns a pool of one process, which is replaced after `max_task_count` tasks."""
    return ProcessPoolExecutor(
        max_workers=1,
        initializer=use_two_cpu_devices,
        max_tasks_per_child=max_task_count,
        mp_context=multiprocessing.get_context("spawn"),
    )


def main(argv: list[str] | None = None) -> None:
    """Runs the cases, and prints and saves each one when it finishes."""
    # JAX reserves most of a GPU for the first process that uses it. This process only
    # waits for the workers, which do not inherit the option.
    jax.config.update("jax_platforms", "cpu")
    args = parse_arguments(argv)
    directory = args.output_directory / "quick" if args.quick else args.output_directory
    directory.mkdir(exist_ok=True)
    with start_worker(max_task_count=1) as pool:
        machine = pool.submit(timing.describe_machine).result()
    environment = RETAINING_ALLOCATOR if timing.is_cpu(machine["hardware"]) else {}
    # Each full measurement gets a new process, because the allocator retains memory.
    with (
        mock.patch.dict(os.environ, environment),
        start_worker(max_task_count=None if args.quick else 1) as pool,
    ):
        path = results.get_results_path(directory, machine)
        print(f"Timing on {machine['hardware']}, JAX {machine['jax']}; saving {path}")
        saved_cases = results.read_cases(directory, machine)
        new_cases: dict[str, CaseResult] = {}
        progress = tqdm(args.only or build_cases(args.quick), unit="case")
        for name in progress:
            progress.set_description(name)
            try:
                new_cases[name] = run_case(
                    name,
                    args.quick,
                    args.baseline_revision,
                    args.memory_limit_gb,
                    call_in_worker=lambda *call: pool.submit(*call).result(),
                )
            except CaseSkippedError as reason:
                progress.write(f"\nSkipped {name}: {reason}")
                continue
            results.save_run(Run(machine, saved_cases | new_cases), directory)
            table = format_table(build_case_table(new_cases[name]))
            progress.write(f"\n{name}\n{table}")
    if args.quick:
        print(cli.QUICK_NOTICE)
    if args.publish:
        directory = RESULTS_DIRECTORY / "speed"
        # With --only, the other published cases are kept.
        other_cases = results.read_cases(directory, machine) if args.only else {}
        path = results.save_run(Run(machine, other_cases | new_cases), directory)
        print(f"Published {path}. {cli.PUBLISH_NOTICE}")


if __name__ == "__main__":
    main()
