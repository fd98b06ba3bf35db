"""The published runs of the study."""

import functools
from collections.abc import Mapping

from benchmarks.common import paths
from benchmarks.study.final_loss import SCHEMA
from benchmarks.tuning.results import Runs, load_frame
from benchmarks.workloads import WORKLOADS

RESULTS_DIRECTORY = paths.RESULTS_DIRECTORY / "study"
# The task that is not a workload.
LOCAL_MINIMA = "surfaces"
# The runs of each task, by the name of its workload.
type Results = Mapping[str, Runs]


def load_runs(name: str) -> Runs:
    """Returns the published runs of a workload."""
    return Runs(load_frame(RESULTS_DIRECTORY / f"{name}.csv"), SCHEMA)


@functools.cache
def load_results() -> Results:
    """Returns the published runs of every workload in `workloads.py`."""
    return {task: load_runs(task) for task in WORKLOADS}
