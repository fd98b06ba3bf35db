"""The tables on memory and step time."""

import itertools

import jax
import numpy as np

from benchmarks import h100
from benchmarks.common import timing
from benchmarks.common.formatting import Row, Rows, TableBuilder, round_significant
from benchmarks.common.memory import count_state_bytes
from benchmarks.speed import accuracy, configs, results
from benchmarks.speed.cases import FLATTENED_OPTIMIZERS
from benchmarks.speed.configs import (
    ADAM,
    ADAM_VARIANTS,
    FCADAM,
    NAIVE_BASELINES,
    OptimizerConfig,
)
from benchmarks.speed.results import CaseResult, Machine

# The bytes per float32 parameter that a step must read or write. It reads the gradient,
# and reads and writes the parameter and each moment or EMA. With the exact history it
# also reads nine past gradients and writes one.
MIN_TRAFFIC_BYTES = {
    ADAM: 28,
    configs.FCGD: 52,
    configs.FCGD_BFLOAT16: 32,
    configs.FCGD_FLOAT8: 22,
    configs.FCGD_EMA: 20,
    configs.FCGD_LONG_EMA: 44,
    FCADAM: 68,
    configs.FCADAM_BFLOAT16: 48,
    configs.FCADAM_FLOAT8: 38,
    configs.FCADAM_EMA: 36,
    configs.FCADAM_LONG_EMA: 60,
}
# Memory bandwidth gives no lower bound for a step whose arrays may fit in a cache.
MAX_CACHE_BYTES = 2**27
# JAX allocates three quarters of a 16 GB GPU by default.
GPU_ALLOCATION_BYTES = 12e9
NOT_MEASURED = "n/a"


def compute_ratio(
    case: CaseResult, config: OptimizerConfig, baseline: OptimizerConfig
) -> float:
    """Returns the median over rounds of `config`'s wall time over `baseline`'s."""
    seconds = [case.measurements[x].wall_seconds for x in (config, baseline)]
    return float(np.median(np.divide(*seconds)))


def compute_bound_ratio(case: CaseResult, config: OptimizerConfig) -> float:
    """Returns the median over rounds of the wall time over its lower bound."""
    traffic_bytes = MIN_TRAFFIC_BYTES[config] * case.parameter_bytes / 4
    bounds = traffic_bytes / np.array(case.bytes_per_second)
    return float(np.median(case.measurements[config].wall_seconds / bounds))


def find_fastest_naive(
    case: CaseResult, config: OptimizerConfig
) -> OptimizerConfig | None:
    """Returns the naive form of `config`, with or without donation, that is faster."""
    measured = [x for x in NAIVE_BASELINES.get(config, ()) if x in case.measurements]
    return min(measured, key=lambda x: compute_ratio(case, x, config), default=None)


def select_device_times(case: CaseResult) -> CaseResult:
    """Returns `case` with each wall time replaced by the GPU time, if there is one."""
    measurements = dict(case.measurements)
    for config, measurement in case.measurements.items():
        if measurement.device_seconds:
            seconds = [measurement.device_seconds] * len(measurement.wall_seconds)
            measurements[config] = measurement._replace(wall_seconds=seconds)
    return case._replace(measurements=measurements)


def _format_ratio(
    case: CaseResult,
    config: OptimizerConfig | None,
    baseline: OptimizerConfig,
    format_spec: str = ".1f",
) -> str:
    if config not in case.measurements or baseline not in case.measurements:
        return NOT_MEASURED
    return format(compute_ratio(case, config, baseline), format_spec)


def _format_bound_ratio(
    case: CaseResult, config: OptimizerConfig, format_spec: str = ".2f"
) -> str:
    if config not in case.measurements or config not in MIN_TRAFFIC_BYTES:
        return NOT_MEASURED
    memory = case.measurements[config].memory
    if memory is None or memory.peak_bytes < MAX_CACHE_BYTES:
        return NOT_MEASURED
    return format(compute_bound_ratio(case, config), format_spec)


def _format_milliseconds(case: CaseResult, config: OptimizerConfig) -> str:
    milliseconds = 1e3 * np.median(case.measurements[config].wall_seconds)
    return f"{round_significant(milliseconds, 3):,g}"


def _describe_device(machine: Machine) -> str:
    return f"{machine['hardware']} (version {machine['fcgd_optax']})"


def _get_cpu_cases() -> dict[str, CaseResult]:
    runs = results.load_results()
    return next(run.cases for run in runs if timing.is_cpu(run.machine["hardware"]))


def build_case_table(case: CaseResult) -> Rows:
    """Yields all measurements of one case."""
    for config, measurement in case.measurements.items():
        row: Row = {
            "Optimizer": config.label,
            "Wall time (ms)": _format_milliseconds(case, config),
            "Wall time ÷ Adam's": _format_ratio(case, config, ADAM, ".2f"),
            "Wall time ÷ lower bound": _format_bound_ratio(case, config),
            "Speedup over naive": _format_ratio(
                case, find_fastest_naive(case, config), config, ".2f"
            ),
        }
        if measurement.device_seconds:
            device_case = select_device_times(case)
            row["GPU time (ms)"] = _format_milliseconds(device_case, config)
            row["GPU time ÷ lower bound"] = _format_bound_ratio(device_case, config)
        for other in case.measurements:
            if other.revision and other._replace(revision=None) == config:
                header = f"Wall time ÷ that at {other.revision}"
                row[header] = _format_ratio(case, config, other, ".2f")
        if measurement.memory:
            peak = 4 * measurement.memory.peak_bytes / case.parameter_bytes
            row["Compile time (s)"] = f"{measurement.compile_seconds:.1f}"
            row["Peak memory (bytes per parameter)"] = f"{peak:.0f}"
        yield row


def build_timings_table() -> Rows:
    """Yields all measurements of every published case."""
    for run in results.load_results():
        for name, case in run.cases.items():
            labels: Row = {"Device": _describe_device(run.machine), "Case": name}
            yield from (labels | row for row in build_case_table(case))


def build_cost_table() -> Rows:
    """Yields each variant's state size, and its time for the transformer on a CPU."""
    params = jax.ShapeDtypeStruct((10**6,), np.float32)
    case = _get_cpu_cases()["transformer"]
    for config in ADAM_VARIANTS:
        state_bytes = count_state_bytes(config.make(), params) / params.size
        yield {
            "Optimizer": config.label,
            "Bytes per parameter": f"{state_bytes:.0f}",
            "Step time (ms)": _format_milliseconds(case, config),
            "Time ÷ Adam's": _format_ratio(case, config, ADAM),
        }


def build_naive_speedup_table() -> Rows:
    """Yields the exact history's time against its lower bound and the naive version."""
    for machine, cases in results.load_results():
        # Without GPU times, only the conv net is not limited by dispatch on the host.
        names = (
            ["transformer", "conv net", "GPT-2"] if "GPT-2" in cases else ["conv net"]
        )
        for name, config in itertools.product(names, NAIVE_BASELINES):
            case = select_device_times(cases[name])
            row: Row = {
                "Device": _describe_device(machine),
                "Model": name,
                "Optimizer": config.label,
                "Time ÷ lower bound": _format_bound_ratio(case, config, ".1f"),
            }
            for naive in NAIVE_BASELINES[config]:
                call = "donated" if naive.is_donated else "not donated"
                row[f"Speedup over naive, {call}"] = _format_ratio(case, naive, config)
            yield row


def build_peak_table() -> Rows:
    """Yields the peak memory of each variant, and the model size that fits 16 GB."""
    programs = h100.load_results()
    calls: dict[h100.CallKind, str] = {
        "donated": "Donated",
        "not donated": "Not donated",
        "MultiSteps": "Donated `MultiSteps`",
    }
    for config in ADAM_VARIANTS:
        row: Row = {"Optimizer": config.label}
        for call, title in calls.items():
            peak = programs[h100.Program(config, call=call)].peak_bytes_per_param
            row[f"{title} (bytes per parameter)"] = f"{peak:.0f}"
        peak = programs[h100.Program(config)].peak_bytes_per_param
        max_millions = GPU_ALLOCATION_BYTES / peak / 1e6
        yield row | {
            "Parameters that fit a 16 GB GPU (millions)": f"{max_millions:.0f}"
        }


def build_step_time_table() -> Rows:
    """Yields the step time of FCAdam's variants in the cases of the manual."""
    titles = {
        "training: transformer, Linen": "Training a transformer",
        "training: LSTM, Linen": "Training an LSTM",
        "GPT-2": "Optimizer alone, GPT-2",
        "conv net": "Optimizer alone, conv net",
        "transformer": "Optimizer alone, transformer",
        "transformer, not donated": "Optimizer alone, transformer, not donated",
    }
    variants = {
        "Exact": FCADAM,
        "Float8": configs.FCADAM_FLOAT8,
        "10-lag EMA": configs.FCADAM_EMA,
        "1,000-lag EMA": configs.FCADAM_LONG_EMA,
    }
    for machine, cases in results.load_results():
        for name in filter(cases.__contains__, titles):
            yield {
                "Device": _describe_device(machine),
                "Step": titles[name],
                "Adam (ms)": _format_milliseconds(cases[name], ADAM),
                **{
                    f"{title} ÷ Adam": _format_ratio(cases[name], config, ADAM)
                    for title, config in variants.items()
                },
            }


def build_flatten_table() -> Rows:
    """Yields the CPU step time with and without `optax.flatten`, on three trees."""
    trees = "500 leaves", "8 matrices and 500 leaves", "transformer"
    for config in FLATTENED_OPTIMIZERS:
        yield {
            "Optimizer": config._replace(flatten=None).label,
            "Flattened leaves": config.flatten or "none",
            **{
                f"Time ÷ Adam's: {tree}": _format_ratio(
                    _get_cpu_cases()[f"{tree}, flattened"], config, ADAM, ".2f"
                )
                for tree in trees
            },
        }


def build_sharding_table() -> Rows:
    """Yields the programs that were compiled for four H100s."""
    programs = h100.load_results().items()
    return h100.build_table({x: statistics for x, statistics in programs if x.sharding})


def build_distance_table(is_long: bool) -> Rows:
    """Yields the distances from the exact history of more than ten lags, or of ten."""
    return accuracy.build_distance_table(
        [
            record
            for record in accuracy.load_results().distances
            if (record["memory_size"] > accuracy.DEFAULT_MEMORY_SIZE) == is_long
        ]
    )


def build_machine_table() -> Rows:
    """Yields the hardware and software of each published run."""
    for machine, cases in results.load_results():
        bandwidth = np.median([case.bytes_per_second for case in cases.values()])
        yield {
            "Device": _describe_device(machine),
            "JAX": machine["jax"],
            "Python": machine["python"],
            "Optax": machine["optax"],
            "Flax": machine["flax"],
            "Memory bandwidth (GB/s)": f"{bandwidth / 1e9:.0f}",
        }


TABLES: dict[str, TableBuilder] = {
    "costs": build_cost_table,
    "naive-speedups": build_naive_speedup_table,
    "peak": build_peak_table,
    "accuracy": lambda: accuracy.build_error_table(
        accuracy.load_results().rounding_errors
    ),
    "distances": lambda: build_distance_table(is_long=False),
    "long-distances": lambda: build_distance_table(is_long=True),
    "step-times": build_step_time_table,
    "flatten": build_flatten_table,
    "timings": build_timings_table,
    "sharded-programs": build_sharding_table,
    "speed-machine": build_machine_table,
}
