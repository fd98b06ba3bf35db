"""Measurement of wall time and GPU time, and a description of the machine."""

import functools
import math
import os
import platform
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import cpuinfo
import jax

import fcgd_optax


@functools.cache
def describe_machine() -> dict[str, str]:
    """Returns the hardware, and the versions of Python and the main packages."""
    hardware = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        hardware = f"{cpuinfo.get_cpu_info()['brand_raw']}, {os.cpu_count()} cores"
    versions = {name: version(name) for name in ("jax", "optax", "flax")}
    versions["fcgd_optax"] = fcgd_optax.__version__
    return {"hardware": hardware, "python": platform.python_version(), **versions}


def format_machine() -> str:
    """Returns the result of `describe_machine` as one line."""
    return "; ".join(" ".join(item) for item in describe_machine().items())


def is_cpu(hardware: str) -> bool:
    """Returns whether the `hardware` from `describe_machine` is a CPU."""
    return hardware.endswith(" cores")


def time_interleaved(
    functions: Sequence[Callable[[], object]],
    round_count: int,
    min_seconds: float = 0.03,
) -> list[list[float]]:
    """Returns each function's mean wall time per call, in seconds, in each round.

    Every round times every function, so that a change in machine load affects all of
    them. Each measurement follows a warm-up call and lasts at least `min_seconds`.
    """

    def measure_mean_seconds(function: Callable[[], object], call_count: int) -> float:
        start = time.perf_counter()
        _call_and_wait(function, call_count)
        return (time.perf_counter() - start) / call_count

    for function in functions:
        _call_and_wait(function, 1)  # An eager step compiles its operations here.
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(round_count):
        for function, samples in zip(functions, seconds, strict=True):
            call_count = math.ceil(min_seconds / measure_mean_seconds(function, 1))
            samples.append(measure_mean_seconds(function, call_count))
    return seconds


def measure_device_seconds(
    function: Callable[[], object], call_count: int = 10
) -> float | None:
    """Returns the time per call for which a GPU is busy, according to `jax.profiler`.

    The result is `None` if the profiler records no GPU activity.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    _call_and_wait(function, 1)
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            _call_and_wait(function, call_count)
        (path,) = Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    return compute_busy_seconds(profile) / call_count or None


def compute_busy_seconds(profile: jax.profiler.ProfileData) -> float:
    """Returns the time for which the busiest GPU ran at least one kernel or copy."""
    max_busy_ns = 0.0
    for plane in profile.planes:
        if not plane.name.startswith("/device:GPU"):
            continue
        # A plane's other lines repeat the events of its streams.
        streams = [line for line in plane.lines if line.name.startswith("Stream")]
        intervals = [(x.start_ns, x.end_ns) for line in streams for x in line.events]
        busy_ns, previous_end = 0.0, -math.inf
        for start, end in sorted(intervals):
            busy_ns += max(0, end - max(start, previous_end))
            previous_end = max(previous_end, end)
        max_busy_ns = max(max_busy_ns, busy_ns)
    return max_busy_ns / 1e9


def _call_and_wait(function: Callable[[], object], call_count: int) -> None:
    """Queues the calls as a training loop does, and waits only for the last result."""
    for _ in range(call_count - 1):
        function()
    jax.block_until_ready(function())
