"""Directories in the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RESULTS_DIRECTORY = ROOT / "benchmarks/results"
