"""Command-line options that several commands share."""

import argparse
from pathlib import Path

QUICK_NOTICE = "--quick only checks for errors. Its results are not meaningful."
PUBLISH_NOTICE = "To update the docs, run: python -m benchmarks.report"


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """Returns the parser of `python -m benchmarks.<command>`."""
    return argparse.ArgumentParser(
        f"python -m benchmarks.{command}", description=description
    )


def add_publish_option(
    parser: argparse.ArgumentParser, *, quick: bool = False
) -> argparse._MutuallyExclusiveGroup:
    """Adds `--publish`, and `--quick` if `quick` is true.

    Returns:
        A group to which the caller can add other options that exclude `--publish`.
    """
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--publish",
        action="store_true",
        help="replace the raw results in benchmarks/results",
    )
    if quick:
        group.add_argument(
            "--quick",
            action="store_true",
            help="run a reduced benchmark that only checks for errors",
        )
    return group


def add_output_directory_option(parser: argparse.ArgumentParser, default: str) -> None:
    """Adds `--work`, which is stored as `output_directory`."""
    parser.add_argument(
        "--work",
        dest="output_directory",
        type=parse_output_directory,
        default=default,
        metavar="DIRECTORY",
        help="directory for all output files; default: %(default)s",
    )


def add_dataset_option(parser: argparse.ArgumentParser, option: str) -> None:
    """Adds `--<option>`, which names a local copy of a downloadable dataset."""
    parser.add_argument(
        f"--{option}",
        type=Path,
        metavar="PATH",
        help="local copy of this dataset; default: download it",
    )


def parse_output_directory(text: str) -> Path:
    """Creates the directory that an option names, and returns its path."""
    try:
        Path(text).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{error}; choose another directory") from None
    return Path(text)
