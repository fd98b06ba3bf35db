"""The repository's root directory, and Python subprocesses that run in it."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*args: object) -> str:
    """Runs Python with `args`, asserts that it succeeds, and returns its stdout."""
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
