"""Measurement of the optimizers in one case."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from benchmarks.common import timing
from benchmarks.common.formatting import round_significant
from benchmarks.common.memory import count_bytes, count_state_bytes
from benchmarks.speed import configs
from benchmarks.speed.cases import NAIVE_OPTIMIZERS, Case, build_cases
from benchmarks.speed.results import CaseResult, Measurement
from benchmarks.speed.step_builders import StepRunner

ROUND_COUNT, MAX_WARMUP_ROUND_COUNT = 7, 20
# The bandwidth probe reads and writes, in place, an array far larger than any cache.
PROBE_BYTES = 2**29
# By default, glibc unmaps each large buffer when it is freed, so a step that allocates
# pays for page faults every time. With these variables it retains the memory.
RETAINING_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
# The optimizers that `--against` also times at another revision.
REVISION_OPTIMIZERS = (
    configs.FCGD,
    configs.FCADAM,
    configs.FCADAM_BFLOAT16,
    configs.FCADAM_FLOAT8,
)


class CaseSkippedError(Exception):
    """The case cannot run on this machine. The message gives the reason."""


def use_two_cpu_devices() -> None:
    """Enables the sharded case on a CPU. Call it before JAX's first computation."""
    jax.config.update("jax_num_cpu_devices", 2)


def estimate_required_bytes(case: Case) -> int:
    """Returns an upper estimate of the memory of `case`, without activations."""
    shapes = case.problem.shapes
    # Each optimizer has parameters, gradients, possibly their sum, and its state.
    live_bytes = [
        3 * count_bytes(shapes) + count_state_bytes(config.make(), shapes)
        for config in case.optimizers
    ]
    # A step that is not in place allocates a second copy of those. The sequential case
    # is donated, so that only its naive implementations do so.
    is_naive = set(case.optimizers) & set(NAIVE_OPTIMIZERS)
    copy_bytes = max(live_bytes) if is_naive or not case.is_sequential else 0
    return case.state_count * (sum(live_bytes) + copy_bytes) + PROBE_BYTES


def get_available_bytes() -> int | None:
    """Returns the memory that JAX may allocate, or `None` if the device omits it."""
    if jax.default_backend() == "cpu":
        # With `RETAINING_ALLOCATOR`, fragmentation takes up to half as much again.
        return int(psutil.virtual_memory().available / 1.5)
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit")


def run_case(
    name: str,
    quick: bool = False,
    baseline_revision: str | None = None,
    memory_limit_gb: float | None = None,
    call_in_worker: Callable[..., CaseResult] = operator.call,
) -> CaseResult:
    """Measures the case `name`, and its optimizers at `baseline_revision` if given.

    `call_in_worker` runs each measurement. A sequential case has one per optimizer, and
    omits the optimizers that do not fit.

    Raises:
        CaseSkippedError: If the machine has too few devices or too little memory.
    """
    case = build_cases(quick)[name]
    optimizers = case.optimizers
    if baseline_revision:
        optimizers += tuple(
            config._replace(revision=baseline_revision)
            for config in case.optimizers
            if config in REVISION_OPTIMIZERS
        )
    arguments = measure_optimizers, name, quick, memory_limit_gb
    if not case.is_sequential:
        return call_in_worker(*arguments, optimizers)

    results = []
    for config in optimizers:
        try:
            results.append(call_in_worker(*arguments, (config,)))
        except CaseSkippedError as reason:
            if not results:  # The first optimizer is the baseline of the others.
                raise
            print(f"\nSkipped {config.label}: {reason}", flush=True)
    bandwidths = np.median([result.bytes_per_second for result in results], axis=0)
    return CaseResult(
        results[0].parameter_bytes,
        list(map(round_significant, bandwidths)),
        dict(item for result in results for item in result.measurements.items()),
    )


def measure_optimizers(
    name: str,
    quick: bool,
    memory_limit_gb: float | None,
    optimizers: tuple[configs.OptimizerConfig, ...],
) -> CaseResult:
    """Measures `optimizers` together in the case `name`, if the machine allows it."""
    case = build_cases(quick)[name]._replace(optimizers=optimizers)
    if case.device_count > jax.device_count():
        raise CaseSkippedError(f"it requires {case.device_count} devices.")
    limit_bytes = 1e9 * memory_limit_gb if memory_limit_gb else get_available_bytes()
    required_bytes = estimate_required_bytes(case)
    if limit_bytes is not None and required_bytes > limit_bytes:
        raise CaseSkippedError(
            f"it may require {required_bytes / 1e9:.2f} GB, and the limit is "
            f"{limit_bytes / 1e9:.2f} GB."
        )
    try:
        return _measure_interleaved(case, quick)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise CaseSkippedError("the device ran out of memory.") from None


def _measure_interleaved(case: Case, quick: bool) -> CaseResult:
    """Times the optimizers and the bandwidth probe in the same rounds."""
    runners = []
    for config in case.optimizers:
        if not quick:
            jax.clear_caches()  # A compile time must not benefit from earlier traces.
        runners.append(case.build_step(config, case.problem))
    probe = _build_probe(case, element_count=1024 if quick else PROBE_BYTES // 4)
    if not quick:
        _wait_until_heap_is_stable(runners)
    *wall_seconds, probe_seconds = timing.time_interleaved(
        [*runners, probe], round_count=1 if quick else ROUND_COUNT
    )
    probe_traffic_bytes = 2 * count_bytes(probe.carry)
    measurements = map(_complete_measurement, runners, wall_seconds)
    return CaseResult(
        count_bytes(case.problem.shapes),
        [round_significant(probe_traffic_bytes / seconds) for seconds in probe_seconds],
        dict(zip(case.optimizers, measurements, strict=True)),
    )


def _wait_until_heap_is_stable(runners: list[StepRunner]) -> None:
    """Runs untimed rounds until the process stops growing, which causes page faults."""
    process = psutil.Process()
    for _ in range(MAX_WARMUP_ROUND_COUNT):
        previous_bytes = process.memory_info().rss
        timing.time_interleaved(runners, round_count=1)
        if process.memory_info().rss < 1.001 * previous_bytes:
            return


def _build_probe(case: Case, element_count: int) -> StepRunner:
    """Returns an in-place increment on all the devices that `case` uses."""
    devices = jax.devices() if case.device_count > 1 else jax.devices()[:1]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))
    array = jnp.zeros(element_count // len(devices) * len(devices), device=sharding)
    return StepRunner(lambda array: array + 1, array)


def _complete_measurement(runner: StepRunner, wall_seconds: list[float]) -> Measurement:
    """Returns the times per update. On a GPU, this also profiles `runner`."""
    device_seconds = None
    if jax.default_backend() == "gpu":
        device_seconds = timing.measure_device_seconds(runner)
    return Measurement(
        [round_significant(seconds / runner.update_count) for seconds in wall_seconds],
        runner.compile_seconds and round_significant(runner.compile_seconds),
        runner.memory,
        device_seconds and round_significant(device_seconds / runner.update_count),
    )
