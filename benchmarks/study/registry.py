"""The workloads and the optimizers that a study can select by name."""

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.optimizers import OPTIMIZERS, Optimizer
from benchmarks.study import long_run_protocol
from benchmarks.workloads import WORKLOADS, Workload


class Registry(NamedTuple):
    """Workloads and optimizers, by name."""

    workloads: Mapping[str, Workload]
    optimizers: Mapping[str, Optimizer]

    def merge(self, other: "Registry") -> "Registry":
        """Returns the entries of both. Where a name is in both, `other` is used."""
        return Registry(
            {**self.workloads, **other.workloads},
            {**self.optimizers, **other.optimizers},
        )


BUILT_IN = Registry({**WORKLOADS, **long_run_protocol.WORKLOADS}, OPTIMIZERS)
EMPTY = Registry({}, {})
