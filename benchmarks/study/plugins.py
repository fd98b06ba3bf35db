"""Loads and validates the workloads and the optimizers of a `--records` file."""

import contextlib
import math
import numbers
import runpy
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.optimizers import Optimizer, SearchSpace
from benchmarks.ranges import SCALES, Range
from benchmarks.study.final_loss import SCHEMA
from benchmarks.study.registry import BUILT_IN, Registry
from benchmarks.tuning.results import METADATA_COLUMNS
from benchmarks.tuning.sampling import EFFECTIVE_LEARNING_RATE
from benchmarks.workloads import Workload

RESERVED_HYPERPARAMETERS = (
    "learning_rate",
    EFFECTIVE_LEARNING_RATE,
    *METADATA_COLUMNS,
    *SCHEMA.get_columns(),
)
SEE_EXAMPLE = "See benchmarks/study/example.py."


class SpecificationError(Exception):
    """A workload, an optimizer or a selection of them is invalid."""


def require(condition: object, field: str, expected: str, actual: object) -> None:
    """Raises a `SpecificationError` unless `condition` is true."""
    if not condition:
        raise SpecificationError(f"{field} must be {expected}; got {actual!r}.")


@contextlib.contextmanager
def load_plugin(path: Path) -> Iterator[Registry]:
    """Yields the `WORKLOADS` and the `OPTIMIZERS` that the file at `path` defines.

    As for a script, the file's directory is on `sys.path`, until the context exits.
    """
    require(path.is_file(), "--records", "the path of a Python file", str(path))
    directory = str(path.resolve().parent)
    sys.path.insert(0, directory)
    try:
        yield _read_registry(path)
    finally:
        sys.path.remove(directory)


def _read_registry(path: Path) -> Registry:
    namespace = runpy.run_path(str(path))
    plugin = Registry(
        _read_entries(namespace, "WORKLOADS", BUILT_IN.workloads, Workload),
        _read_entries(namespace, "OPTIMIZERS", BUILT_IN.optimizers, Optimizer),
    )
    if not plugin.workloads and not plugin.optimizers:
        raise SpecificationError(
            f"--records {path} defines no new workload or optimizer. Define WORKLOADS "
            f"or OPTIMIZERS in it, as a dict by name. {SEE_EXAMPLE}"
        )
    optimizers = BUILT_IN.merge(plugin).optimizers
    known_names = list(optimizers)
    for name, optimizer in plugin.optimizers.items():
        field = f"OPTIMIZERS[{name!r}]"
        _check_space(f"{field}.space", optimizer.space)
        is_known = optimizer.base in known_names
        require(is_known, f"{field}.base", f"one of {known_names}", optimizer.base)
    hyperparameters = {"weight_decay"}.union(*(x.space for x in optimizers.values()))
    for name, workload in plugin.workloads.items():
        _check_workload(name, workload, sorted(hyperparameters))
    return plugin


def _read_entries[Entry](
    namespace: Mapping[str, object],
    variable: str,
    built_in: Mapping[str, Entry],
    entry_type: type[Entry],
) -> dict[str, Entry]:
    """Returns the entries of `variable`, except imported built-in ones."""
    entries = namespace.get(variable, {})
    require(isinstance(entries, Mapping), variable, "a dict by name", entries)
    assert isinstance(entries, Mapping)
    type_name = f"a {entry_type.__module__}.{entry_type.__name__}"
    for name, entry in entries.items():
        is_name = isinstance(name, str) and name and name == Path(name).name
        require(is_name, f"A key of {variable}", "a string without a slash", name)
        require(
            isinstance(entry, entry_type), f"{variable}[{name!r}]", type_name, entry
        )
    return {name: x for name, x in entries.items() if x is not built_in.get(name)}


def _is_positive_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) > 0


def _check_workload(name: str, workload: Workload, hyperparameters: list[str]) -> None:
    field, steps = f"WORKLOADS[{name!r}]", workload.steps
    batch_size, margin = workload.batch_size, workload.margin
    expected = "a function that returns a benchmarks.data.Data"
    require(
        callable(workload.dataset), f"{field}.dataset", expected, type(workload.dataset)
    )
    require(_is_positive_int(steps), f"{field}.steps", "a positive int", steps)
    is_valid = batch_size is None or _is_positive_int(batch_size)
    require(is_valid, f"{field}.batch_size", "a positive int or None", batch_size)
    is_valid = isinstance(margin, numbers.Real) and margin > 0
    require(is_valid, f"{field}.margin", "a positive fraction, such as 0.05", margin)
    _check_space(f"{field}.ranges", workload.ranges)
    for key in workload.ranges:
        expected = f"the hyperparameter of an optimizer, one of {hyperparameters}"
        require(key in hyperparameters, f"A key of {field}.ranges", expected, key)


def _check_space(field: str, space: SearchSpace) -> None:
    expected = "a dict from hyperparameter names to benchmarks.ranges.Range"
    require(isinstance(space, Mapping), field, expected, space)
    for name, search_range in space.items():
        expected = (
            f"none of the columns that the study sets, {RESERVED_HYPERPARAMETERS}"
        )
        require(
            name not in RESERVED_HYPERPARAMETERS, f"A key of {field}", expected, name
        )
        _check_range(f"{field}[{name!r}]", search_range)


def _check_range(field: str, search_range: Range) -> None:
    def require_range(condition: bool, expected: str) -> None:
        require(condition, field, expected, search_range)

    require_range(isinstance(search_range, Range), "a benchmarks.ranges.Range")
    low, high, scale, _ = search_range
    require_range(scale in SCALES, f"on one of the scales {SCALES}")
    is_finite = all(
        isinstance(bound, numbers.Real) and math.isfinite(bound)
        for bound in (low, high)
    )
    require_range(is_finite and low < high, "finite, with low below high")
    if scale == "log":
        require_range(low > 0, "above 0, or on the scale 'linear'")
    if scale == "decay":
        require_range(low >= 0 and high < 1, "within [0, 1), or on the scale 'linear'")
