"""Formatting of numbers and Markdown tables."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import SupportsFloat

from tabulate import tabulate

# One row of a table, as a mapping from column header to cell.
type Row = dict[str, object]
type Rows = Iterator[Row]
type TableBuilder = Callable[[], Iterable[Row]]


def round_significant(value: SupportsFloat, digit_count: int = 5) -> float:
    """Rounds to `digit_count` significant digits, which keeps result files small."""
    return float(f"{float(value):.{digit_count}g}")


def format_percent_change(log_ratio: float) -> str:
    """Formats the logarithm of a ratio as a signed percentage, such as `-5.0%`."""
    percent = 100 * math.expm1(log_ratio)
    decimal_count = 0 if abs(percent) >= 100 else 1
    return f"{percent:+,.{decimal_count}f}%"


def format_hyperparameters(hyperparameters: Mapping[str, float]) -> str:
    """Formats the nonzero hyperparameters as `name=value`, in alphabetical order."""
    items = sorted(hyperparameters.items())
    return ", ".join(f"{name}={value:.4g}" for name, value in items if value)


def format_table(rows: Iterable[Row]) -> str:
    """Formats `rows` as a Markdown table, without reformatting any cell."""
    return tabulate(list(rows), "keys", "github", disable_numparse=True)
