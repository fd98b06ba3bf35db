"""Selects which combinations of a test's parameters run, as set by `--combinations`.

all     Every combination.
pairs   For a test marked `pairwise`, enough to cover every pair of parameter values.
values  Enough to cover every parameter value, for a rerun on another version of JAX.
        A test marked `version_sensitive` runs as for `pairs`.
"""

import itertools

from benchmarks.common.pairwise import cover_combinations
from tests.support.variants import EXACT, FLOAT8


def select_cases(items, combinations):
    """Returns the collected pytest `items` that should run."""
    if combinations == "all":
        return items
    items = [item for item in items if not is_redundant_cuda_case(item)]
    selected = []
    for _, group in itertools.groupby(items, lambda item: item.nodeid.split("[")[0]):
        cases = list(group)
        markers = {marker.name for marker in cases[0].iter_markers()}
        values = {case: get_parameter_values(case) for case in cases}
        if combinations == "values" and "version_sensitive" not in markers:
            cases = cover_combinations(values, size=1)
        elif "pairwise" in markers:
            cases = cover_combinations(values, size=2)
        selected += cases
    return selected


def is_redundant_cuda_case(item):
    """Returns whether a `cuda` case runs no code that other cases do not."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("platform") != "cuda":
        return False
    if item.get_closest_marker("platform_independent"):
        return True
    # The EMAs differ between platforms only by a barrier, and only CPUs sum in chunks
    # or treat bfloat16 separately.
    return params.get("variant", EXACT) not in (EXACT, FLOAT8)


def get_parameter_values(case):
    """Returns one hashable value for each `parametrize` decorator of `case`."""
    values = []
    for marker in case.iter_markers("parametrize"):
        names = [marker.args[0]] if isinstance(marker.args[0], str) else marker.args[0]
        values.append(repr([(name, case.callspec.params[name]) for name in names]))
    return values
