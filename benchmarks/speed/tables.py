"""The tables and the figure on memory, step time and compilation."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks import h100
from benchmarks.common import plotting, timing
from benchmarks.common.formatting import Row, Rows, TableBuilder, round_significant
from benchmarks.common.memory import count_state_bytes
from benchmarks.speed import accuracy, configs, leaves, results
from benchmarks.speed.cases import PARTITIONED_OPTIMIZERS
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
NOT_MEASURED = ""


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


def _get_machine_columns(machine: Machine) -> Row:
    return {"Device": machine["hardware"], "JAX": machine["jax"]}


def _select_cases(names: Sequence[str]) -> Iterator[tuple[str, str, CaseResult]]:
    """Yields the device, name and result of those cases that are published."""
    for device, cases in results.get_cases_by_device().items():
        yield from ((device, name, cases[name]) for name in names if name in cases)


def _select_bandwidth_bound_cases(
    cpu_names: Sequence[str], gpu_name: str
) -> Iterator[tuple[str, str, CaseResult]]:
    """Yields the CPU cases, and for each GPU one case that dispatch does not limit.

    That is GPT-2's GPU time where it is published, and `gpu_name` otherwise.
    """
    for device, cases in results.get_cases_by_device().items():
        if timing.is_cpu(device):
            names = cpu_names
        else:
            names = ["GPT-2" if "GPT-2" in cases else gpu_name]
        for name in filter(cases.__contains__, names):
            yield device, name, select_device_times(cases[name])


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
            labels = _get_machine_columns(run.machine) | {"Case": name}
            yield from (labels | row for row in build_case_table(case))


def build_variants_table() -> Rows:
    """Yields each variant's state size, memory traffic and step time."""
    params = jax.ShapeDtypeStruct((10**6,), np.float32)
    cases = list(
        _select_bandwidth_bound_cases(
            ["wide transformer", "wide transformer, long EMA"],
            gpu_name="8 matrices, vmap of scan",
        )
    )
    for config in ADAM_VARIANTS:
        state_bytes = count_state_bytes(config.make(), params) / params.size
        traffic_ratio = MIN_TRAFFIC_BYTES[config] / MIN_TRAFFIC_BYTES[ADAM]
        row: Row = {
            "Optimizer": config.label,
            "State (bytes per parameter)": f"{state_bytes:.0f}",
            "Minimum bytes read and written per step ÷ Adam's": f"{traffic_ratio:.1f}",
        }
        for device, _, case in cases:
            header = f"Step time ÷ Adam's on {device}"
            row.setdefault(header, "not measured")
            if config in case.measurements:
                row[header] = _format_ratio(case, config, ADAM)
        yield row


def build_headline_table() -> Rows:
    """Yields the exact history's time against its lower bound and the naive version."""
    cases = _select_bandwidth_bound_cases(["conv net", "GPT-2"], "conv net")
    for device, name, case in cases:
        for config, naive in NAIVE_BASELINES.items():
            bound_ratio = _format_bound_ratio(case, config, ".1f")
            speedup = _format_ratio(case, naive, config)
            yield {
                "Device": device,
                "Model": name,
                "Parameters (millions)": f"{case.parameter_bytes / 4e6:.0f}",
                "Optimizer": config.label,
                "Step time ÷ memory-bandwidth lower bound": bound_ratio,
                "Speedup over the naive implementation": speedup,
            }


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


def build_calls_table() -> Rows:
    """Yields the step time of the main optimizers in the cases of the manual."""
    names = [
        "transformer",
        "conv net",
        "8 matrices, vmap of scan",
        "LSTM",
        "transformer, not donated",
        "transformer, MultiSteps",
        "training: transformer, Linen",
    ]
    optimizers = [
        configs.FCGD,
        FCADAM,
        configs.FCADAM_FLOAT8,
        configs.FCADAM_EMA,
        configs.FCADAM_LONG_EMA,
        configs.NAIVE_FCADAM,
    ]
    for device, name, case in _select_cases(names):
        labels = {"Device": device, "Case": name}
        yield {**labels, "Adam's wall time (ms)": _format_milliseconds(case, ADAM)} | {
            f"{config.label} (time ÷ Adam's)": _format_ratio(case, config, ADAM)
            for config in optimizers
        }


def build_flatten_table() -> Rows:
    """Yields the step time with and without `optax.flatten`, on three trees."""
    trees = "500 leaves", "8 matrices and 500 leaves", "transformer"
    for device, cases in results.get_cases_by_device().items():
        cases = {
            tree: cases[key] for tree in trees if (key := f"{tree}, flattened") in cases
        }
        for config in PARTITIONED_OPTIMIZERS if cases else ():
            yield {
                "Device": device,
                "Optimizer": config._replace(flatten=None).label,
                "Flattened leaves": config.flatten or "none",
                **{
                    f"Step time ÷ Adam's: {tree}": _format_ratio(
                        case, config, ADAM, ".2f"
                    )
                    for tree, case in cases.items()
                },
            }


def build_compilation_table() -> Rows:
    """Yields the kernel count and compile time of each variant for one H100."""
    for config in ADAM_VARIANTS:
        statistics = h100.load_results()[h100.Program(config)]
        yield {
            "Optimizer": config.label,
            "Kernels": statistics.kernel_count,
            "Compile time (CPU seconds)": f"{statistics.compile_seconds:.1f}",
        }


def build_leaves_table() -> Rows:
    """Yields the published results of `benchmarks.speed.leaves`."""
    for machine, measurements in leaves.load_results():
        for row in leaves.build_table(measurements):
            yield _get_machine_columns(machine) | row


def build_h100_table(is_sharded: bool) -> Rows:
    """Yields the donated programs that were compiled for four H100s, or for one."""
    return h100.build_table(
        {
            program: statistics
            for program, statistics in h100.load_results().items()
            if program.call == "donated" and bool(program.sharding) == is_sharded
        }
    )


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
        yield _get_machine_columns(machine) | {
            "Python": machine["python"],
            "Optax": machine["optax"],
            "Flax": machine["flax"],
            "Memory bandwidth (GB/s)": f"{bandwidth / 1e9:.0f}",
        }


TABLES: dict[str, TableBuilder] = {
    "forms": build_variants_table,
    "headline": build_headline_table,
    "peak": build_peak_table,
    "accuracy": lambda: accuracy.build_error_table(
        accuracy.load_results().rounding_errors
    ),
    "distances": lambda: build_distance_table(is_long=False),
    "long-distances": lambda: build_distance_table(is_long=True),
    "calls": build_calls_table,
    "flatten": build_flatten_table,
    "compilation": build_compilation_table,
    "timings": build_timings_table,
    "leaves": build_leaves_table,
    "h100": lambda: build_h100_table(is_sharded=False),
    "four-cards": lambda: build_h100_table(is_sharded=True),
    "speed-machine": build_machine_table,
}


def draw_figure() -> Figure:
    """Draws the step time of each optimizer and its lower bound, on each device."""
    panels = list(_select_bandwidth_bound_cases(["GPT-2"], gpu_name="conv net"))
    figure, axes = plotting.make_figure(len(panels), 1, panel_height=3)
    figure.set_figwidth(8)
    colors = {ADAM: "grey", configs.NAIVE_FCADAM: plotting.ORANGE}
    for ax, (device, name, case) in zip(axes, panels, strict=True):
        for config in (*ADAM_VARIANTS, configs.NAIVE_FCADAM):
            if config not in case.measurements:
                continue
            milliseconds = 1e3 * np.median(case.measurements[config].wall_seconds)
            color = colors.get(config, plotting.SKY_BLUE)
            bar = ax.barh(config.label, milliseconds, color=color)
            ax.bar_label(bar, [_format_milliseconds(case, config)], padding=4)
            if config in MIN_TRAFFIC_BYTES:
                bound = milliseconds / compute_bound_ratio(case, config)
                (marker,) = ax.plot(bound, config.label, "k|", markersize=14)
        millions = case.parameter_bytes / 4e6
        ax.set_title(f"{name}, {millions:.0f} million parameters, on {device}")
        ax.set_xlabel("Step time (ms)")
        ax.margins(x=0.1)
        ax.invert_yaxis()
        ax.legend([marker], ["Memory-bandwidth lower bound"], loc="upper right")
    return figure
