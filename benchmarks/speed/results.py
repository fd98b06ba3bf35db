"""The records of measurements, and their files: one per device and JAX version."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common.paths import RESULTS_DIRECTORY
from benchmarks.speed.configs import OptimizerConfig

# The result of `timing.describe_machine`.
type Machine = Mapping[str, str]


class MemoryUsage(NamedTuple):
    """The memory of a compiled step. The peak includes its arguments and outputs."""

    temporary_bytes: int
    peak_bytes: int


class Measurement(NamedTuple):
    """The measurements of one optimizer in one case.

    Attributes:
        wall_seconds: The wall time per update, in each round.
        compile_seconds: The time to trace and compile. An eager step has none.
        memory: The compiler's memory analysis. An eager step has none.
        device_seconds: The time per update for which the GPU ran kernels.
    """

    wall_seconds: list[float]
    compile_seconds: float | None
    memory: MemoryUsage | None
    device_seconds: float | None = None


class CaseResult(NamedTuple):
    """The measurements of one case, and the memory bandwidth in each round."""

    parameter_bytes: int
    bytes_per_second: list[float]
    measurements: dict[OptimizerConfig, Measurement]


class Run(NamedTuple):
    """The results on one machine, by the name of their case."""

    machine: Machine
    cases: dict[str, CaseResult]


def get_results_path(directory: Path, machine: Machine) -> Path:
    """Returns the path of the results for the device and JAX version of `machine`."""
    device = "-".join(re.findall(r"\w+", machine["hardware"].lower()))
    return directory / f"{device}-jax-{machine['jax']}.json"


def read_cases(directory: Path, machine: Machine) -> dict[str, CaseResult]:
    """Returns the cases saved for `machine` with this version of the library."""
    path = get_results_path(directory, machine)
    saved = _read_run(path) if path.exists() else Run({}, {})
    is_current = saved.machine.get("fcgd_optax") == machine["fcgd_optax"]
    return saved.cases if is_current else {}


def save_run(run: Run, directory: Path) -> Path:
    """Writes `run`, replacing any file of the same device and JAX version."""
    cases = {name: _encode_case(case) for name, case in run.cases.items()}
    text = json.dumps({"machine": run.machine, "cases": cases}, separators=(",", ":"))
    path = get_results_path(directory, run.machine)
    path.write_text(text + "\n", "utf-8")
    return path


@functools.cache
def load_results() -> list[Run]:
    """Returns the published runs."""
    return list(map(_read_run, sorted(RESULTS_DIRECTORY.glob("speed/*.json"))))


def encode_config(config: OptimizerConfig) -> dict[str, object]:
    """Returns the fields of `config` that are not the default, for a JSON file."""
    defaults = config._field_defaults
    fields = config._asdict().items()
    return {name: value for name, value in fields if value != defaults.get(name)}


def _encode_case(case: CaseResult) -> dict[str, object]:
    measurements = [
        {"optimizer": encode_config(config)}
        | measurement._asdict()
        | {"memory": measurement.memory and measurement.memory._asdict()}
        for config, measurement in case.measurements.items()
    ]
    return case._asdict() | {"measurements": measurements}


def _decode_case(fields: dict[str, Any]) -> CaseResult:
    measurements = {}
    for record in fields.pop("measurements"):
        config, memory = record.pop("optimizer"), record.pop("memory")
        measurements[OptimizerConfig(**config)] = Measurement(
            **record, memory=memory and MemoryUsage(**memory)
        )
    return CaseResult(**fields, measurements=measurements)


def _read_run(path: Path) -> Run:
    fields = json.loads(path.read_bytes())
    cases = {name: _decode_case(case) for name, case in fields["cases"].items()}
    return Run(fields["machine"], cases)
