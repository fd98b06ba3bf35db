"""Compiles GPT-2's optimizer step for one H100 and for four, and checks the programs.

It requires the h100 extra, and no GPU. Nothing is run, so it reports no step time.

Each leaf of the exact history starts with two kernels, one for the write and one for
the sum. Float8 adds up to three, to find and store the leaf's scale. XLA then merges
kernels across leaves of the same shape, which `_xla_gpu` controls.
"""

import functools
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from benchmarks.common import cli, timing
from benchmarks.common.formatting import Rows, format_table, round_significant
from benchmarks.common.memory import count_bytes
from benchmarks.common.pairwise import cover_combinations
from benchmarks.common.paths import RESULTS_DIRECTORY
from benchmarks.speed import configs
from benchmarks.speed.cases import make_gpt2_leaves
from benchmarks.speed.configs import ADAM, ADAM_VARIANTS, OptimizerConfig
from benchmarks.speed.results import encode_config
from benchmarks.speed.step_builders import (
    MICROBATCH_COUNT,
    Carry,
    apply_update,
    get_memory_usage,
)
from fcgd_optax import _xla_gpu, state_shardings

type CallKind = Literal["donated", "not donated", "MultiSteps"]
type ShardingStrategy = Literal["ZeRO-1", "fully sharded"]
type Results = Mapping[Program, ProgramStatistics]

RESULTS_PATH = RESULTS_DIRECTORY / "h100.json"
H100_TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
"""
COLLECTIVE_PATTERN = (
    r" (all-(gather|reduce|to-all)|reduce-scatter|collective-\w+)(-start)?\("
)
EMA_OPTIMIZERS = (configs.FCADAM_EMA, configs.FCADAM_LONG_EMA)
FLOAT8_OPTIMIZERS = (configs.FCGD_FLOAT8, configs.FCADAM_FLOAT8)
AXIS_TYPES = ("Auto", "Explicit")
SHARDING_STRATEGIES: tuple[ShardingStrategy, ...] = ("ZeRO-1", "fully sharded")


class Program(NamedTuple):
    """One step to compile. It is for four GPUs if it has a `sharding`."""

    optimizer: OptimizerConfig
    param_dtype: str = "float32"
    call: CallKind = "donated"
    sharding: ShardingStrategy | None = None
    axis_type: str = "Auto"


class ProgramStatistics(NamedTuple):
    """Counts of the operations in a compiled step, and its memory on each GPU.

    Attributes:
        buffer_copy_count: The number of copies of a ring buffer.
        hash_count: The number of kernels that hash the mask's key.
        remainder_count: The number of kernels with modular arithmetic.
        merged_sum_count: The number of kernels that sum more than one large leaf.
        compile_seconds: The CPU time of tracing and compiling, over all threads.
    """

    kernel_count: int
    branch_count: int
    loop_count: int
    buffer_copy_count: int
    collective_count: int
    hash_count: int
    remainder_count: int
    merged_sum_count: int
    temporary_bytes_per_param: float
    peak_bytes_per_param: float
    compile_seconds: float


class Workaround(NamedTuple):
    """A function of `_xla_gpu`, its plain form, and a statistic that it lowers."""

    name: str
    plain: Callable[..., object]
    optimizer: OptimizerConfig
    statistic: str


WORKAROUNDS = [
    Workaround("prevent_kernel_merging", lambda x: x, configs.FCGD, "merged_sum_count"),
    Workaround(
        "reduce_max_merged", lambda x, _: x.max(), configs.FCGD_FLOAT8, "kernel_count"
    ),
    Workaround(
        "should_write_by_select", lambda _: False, configs.FCGD_FLOAT8, "kernel_count"
    ),
]
CHECKED_PROGRAMS = [
    *map(Program, ADAM_VARIANTS),
    *map(Program, (configs.FCGD, configs.FCGD_BFLOAT16, configs.FCGD_FLOAT8)),
    *(Program(config, "bfloat16") for config in (ADAM, configs.FCGD, configs.FCADAM)),
    Program(configs.FCGD._replace(memory_size=100)),
    Program(configs.FCADAM._replace(memory_size=100)),
    *(
        Program(config, sharding=sharding, axis_type=axis_type)
        for sharding in SHARDING_STRATEGIES
        for axis_type in AXIS_TYPES
        for config in ADAM_VARIANTS
    ),
]
# These have no limits, and are compiled only to publish their peak memory.
UNCHECKED_PROGRAMS = [
    *(Program(config, call="not donated") for config in ADAM_VARIANTS),
    *(Program(config, call="MultiSteps") for config in ADAM_VARIANTS),
]


def select_pairwise(programs: list[Program]) -> list[Program]:
    """Omits sharded programs, but keeps every pair of their options.

    Adam is always kept, because the limits are relative to it.
    """
    optional = {x: x for x in programs if x.sharding and x.optimizer != ADAM}
    omitted = optional.keys() - cover_combinations(optional, size=2)
    return [program for program in programs if program not in omitted]


@functools.cache
def get_abstract_gpus(gpu_count: int) -> list[jax.Device]:
    """Returns H100 devices for which JAX can compile, but on which it cannot run."""
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_TARGET_CONFIG, topology=f"1x1x{gpu_count}"
    ).devices


def make_abstract_carry(
    tx: optax.GradientTransformation, program: Program, layer_count: int
) -> Carry:
    """Returns the parameters and the state. A leaf is sharded on its last axis."""
    devices = get_abstract_gpus(4 if program.sharding else 1)
    mesh = Mesh(devices, "x", axis_types=(AxisType[program.axis_type],))
    shapes = make_gpt2_leaves(layer_count, program.param_dtype)

    def assign_shardings(is_sharded: bool) -> Iterator[jax.ShapeDtypeStruct]:
        for leaf in shapes:
            spec = PartitionSpec(*[None] * (leaf.ndim - 1), "x" if is_sharded else None)
            yield leaf.update(sharding=NamedSharding(mesh, spec))

    state = jax.tree.map(
        lambda leaf, sharding: leaf.update(sharding=sharding),
        jax.eval_shape(tx.init, shapes),
        state_shardings(tx, list(assign_shardings(program.sharding is not None))),
    )
    return list(assign_shardings(program.sharding == "fully sharded")), state


def compile_program(program: Program, layer_count: int) -> ProgramStatistics:
    """Compiles one step, and counts the operations in its optimized HLO."""
    tx = program.optimizer.make()
    if program.call == "MultiSteps":
        tx = optax.MultiSteps(tx, MICROBATCH_COUNT)
    params, state = make_abstract_carry(tx, program, layer_count)
    jitted = jax.jit(
        functools.partial(apply_update, tx),
        donate_argnums=() if program.call == "not donated" else 0,
        out_shardings=jax.tree.map(lambda leaf: leaf.sharding, (params, state)),
    )
    jax.clear_caches()
    start = time.process_time()
    compiled = jitted.lower((params, state), params).compile()
    compile_seconds = time.process_time() - start

    hlo, memory = compiled.as_text() or "", get_memory_usage(compiled)
    computations = hlo.split("\n\n")
    buffer_length = (program.optimizer.memory_size or 10) + 1
    param_count = count_bytes(params) / jnp.dtype(program.param_dtype).itemsize
    return ProgramStatistics(
        kernel_count=hlo.count(" fusion("),
        branch_count=hlo.count(" conditional("),
        loop_count=hlo.count(" while("),
        buffer_copy_count=len(re.findall(rf"\[{buffer_length},\S* copy\(", hlo)),
        collective_count=len(re.findall(COLLECTIVE_PATTERN, hlo)),
        hash_count=sum(" xor(" in text for text in computations),
        remainder_count=sum(" remainder(" in text for text in computations),
        merged_sum_count=sum(_count_large_gathers(text) > 1 for text in computations),
        temporary_bytes_per_param=round_significant(
            memory.temporary_bytes / param_count
        ),
        peak_bytes_per_param=round_significant(memory.peak_bytes / param_count),
        compile_seconds=round_significant(compile_seconds),
    )


def _count_large_gathers(computation: str) -> int:
    """Returns the number of gathers from the ring buffers of large leaves."""
    slice_shapes = re.findall(r" gather\(.*slice_sizes=\{([\d,]+)\}", computation)
    sizes = (math.prod(map(int, shape.split(","))) for shape in slice_shapes)
    return sum(size >= _xla_gpu.LARGE_LEAF_SIZE for size in sizes)


def compute_limits(program: Program, adam: ProgramStatistics) -> dict[str, float]:
    """Returns the maximum of each checked statistic, given Adam's statistics."""
    config, itemsize = program.optimizer, jnp.dtype(program.param_dtype).itemsize
    is_float8 = config in FLOAT8_OPTIMIZERS
    limits: dict[str, float] = {
        "branch_count": 0,
        "loop_count": 0,
        "buffer_copy_count": 0,
        "hash_count": 1,
        "remainder_count": 3,  # The indices are computed once, not for each leaf.
        "collective_count": adam.collective_count + is_float8,
    }
    if program.sharding:
        # Under ZeRO-1 the EMAs take more than Adam, but never a whole copy.
        ema_fractions = {configs.FCADAM_EMA: 0.5, configs.FCADAM_LONG_EMA: 0.75}
        extra_bytes = ema_fractions.get(config, 0.1) * itemsize
        limits["temporary_bytes_per_param"] = (
            adam.temporary_bytes_per_param + extra_bytes
        )
    elif is_float8:
        limits["temporary_bytes_per_param"] = itemsize
        limits["kernel_count"] = 1.8 * adam.kernel_count
    elif config.memory_size is None:
        kernel_ratio = 1.1 if config in EMA_OPTIMIZERS else 1.6
        limits["temporary_bytes_per_param"] = 0.1 * itemsize
        limits["kernel_count"] = kernel_ratio * adam.kernel_count
        limits["merged_sum_count"] = 0
    return limits


def find_limit_violations(results: Results) -> Iterator[str]:
    """Yields a message for each statistic of a checked program that exceeds a limit."""
    for program, statistics in results.items():
        if program in UNCHECKED_PROGRAMS:
            continue
        adam = results[program._replace(optimizer=ADAM)]
        if program.sharding:
            # XLA schedules the same all-gathers differently for each axis type, which
            # alone changes Adam's temporary memory under ZeRO-1.
            adam_bytes = max(
                results[
                    program._replace(optimizer=ADAM, axis_type=axis_type)
                ].temporary_bytes_per_param
                for axis_type in AXIS_TYPES
            )
            adam = adam._replace(temporary_bytes_per_param=adam_bytes)
        for name, limit in compute_limits(program, adam).items():
            if (actual := getattr(statistics, name)) > limit:
                yield f"Expected {name} <= {limit:g}; got {actual} for {program}"
        has_mask = program.optimizer not in (ADAM, *EMA_OPTIMIZERS)
        if has_mask and statistics.hash_count == 0:
            yield f"Expected one kernel that hashes the key; got none for {program}"


def find_obsolete_workarounds(results: Results, layer_count: int) -> Iterator[str]:
    """Yields a message for each workaround without which XLA performs as well."""
    for name, plain, optimizer, statistic in WORKAROUNDS:
        program = Program(optimizer)
        with mock.patch.object(_xla_gpu, name, plain):
            actual = getattr(compile_program(program, layer_count), statistic)
        if actual <= getattr(results[program], statistic):
            yield f"Remove _xla_gpu.{name}: {statistic} is {actual} without it"


def build_table(results: Results) -> Rows:
    """Yields the main statistics of each program."""
    for program, statistics in results.items():
        yield {
            "Optimizer": program.optimizer.label,
            "Parameter dtype": program.param_dtype,
            "Call": program.call,
            "Sharding": program.sharding or "none",
            "Mesh axis type": program.axis_type,
            "Kernels": statistics.kernel_count,
            "Collectives": statistics.collective_count,
            "Temporary memory (bytes per parameter)": (
                f"{statistics.temporary_bytes_per_param:.2f}"
            ),
            "Compile time (CPU seconds)": f"{statistics.compile_seconds:.1f}",
        }


def save_results(results: Results) -> None:
    """Replaces the published results."""
    records = [
        {
            "program": program._asdict()
            | {"optimizer": encode_config(program.optimizer)},
            "statistics": statistics._asdict(),
        }
        for program, statistics in results.items()
    ]
    fields = {"machine": timing.describe_machine(), "programs": records}
    RESULTS_PATH.write_text(json.dumps(fields, indent=1) + "\n", "utf-8")


@functools.cache
def load_results() -> Results:
    """Returns the published results."""
    results = {}
    for record in json.loads(RESULTS_PATH.read_bytes())["programs"]:
        config = OptimizerConfig(**record["program"].pop("optimizer"))
        program = Program(config, **record["program"])
        results[program] = ProgramStatistics(**record["statistics"])
    return results


def main(argv: list[str] | None = None) -> None:
    """Prints the statistics, and exits with an error if one exceeds its limit."""
    parser = cli.make_parser("h100", __doc__)
    cli.add_publish_option(parser).add_argument(
        "--layers",
        dest="layer_count",
        type=int,
        default=12,
        metavar="COUNT",
        help="number of transformer layers; default: %(default)s",
    )
    parser.add_argument(
        "--pairwise",
        action="store_true",
        help="compile each sharded optimizer for two of the four combinations of "
        "sharding strategy and axis type",
    )
    args = parser.parse_args(argv)
    if args.pairwise and args.publish:
        parser.error("--pairwise is not allowed with --publish; omit one of them")
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # Loads the CUDA plugin.
    try:
        get_abstract_gpus(1)
    except NotImplementedError as error:
        parser.error(f'{error}. On Linux: pip install ".[h100]"')
    compile_program(Program(ADAM), 1)  # Keeps XLA's start-up out of Adam's time.
    programs = CHECKED_PROGRAMS + (UNCHECKED_PROGRAMS if args.publish else [])
    if args.pairwise:
        programs = select_pairwise(programs)
    results = {
        program: compile_program(program, args.layer_count)
        for program in tqdm(programs, unit="program")
    }
    print(format_table(build_table(results)))
    if args.publish:
        save_results(results)
        print(f"Published {RESULTS_PATH}. {cli.PUBLISH_NOTICE}")
    failures = [
        *find_limit_violations(results),
        *find_obsolete_workarounds(results, args.layer_count),
    ]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
