"""The benchmark cases. Each is a parameter tree, a kind of step and some optimizers."""

from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.models import ConvNet, Forecaster, Transformer
from benchmarks.speed import configs
from benchmarks.speed.configs import ADAM, FCADAM, FCGD, OptimizerConfig
from benchmarks.speed.step_builders import (
    MICROBATCH_COUNT,
    VMAP_RUN_COUNT,
    Problem,
    StepBuilder,
    Wrapper,
    build_accumulation_step,
    build_haiku_step,
    build_linen_step,
    build_nnx_step,
    build_scan_step,
    build_sharded_step,
    build_single_step,
    build_vmap_step,
    make_problem,
)

MINIMAL_OPTIMIZERS = (ADAM, FCADAM, configs.FCADAM_EMA, configs.FCADAM_LONG_EMA)
SGD_OPTIMIZERS = (FCGD, configs.FCGD_EMA, configs.FCGD_LONG_EMA)
CORE_OPTIMIZERS = (*MINIMAL_OPTIMIZERS, configs.FCADAM_FLOAT8, *SGD_OPTIMIZERS)
NAIVE_OPTIMIZERS = (*configs.NAIVE_BASELINES[FCGD], *configs.NAIVE_BASELINES[FCADAM])
DEFAULT_OPTIMIZERS = (*CORE_OPTIMIZERS, *NAIVE_OPTIMIZERS)
MEMORY_OPTIMIZERS = (*DEFAULT_OPTIMIZERS, configs.FCADAM_BFLOAT16)
ALL_OPTIMIZERS = (
    *MEMORY_OPTIMIZERS,
    configs.FCGD_BFLOAT16,
    configs.FCGD_FLOAT8,
    FCADAM._replace(weight_decay=1e-4),
    OptimizerConfig("SGD", custom_mask=True),
)
LONG_HISTORY_OPTIMIZERS = (
    *(FCGD._replace(memory_size=size) for size in (10, 100, 1000)),
    configs.FCGD_LONG_EMA,
)
FLATTENED_OPTIMIZERS = (
    ADAM,
    ADAM._replace(flatten="small"),
    FCADAM,
    FCADAM._replace(flatten="small"),
    FCADAM._replace(flatten="all"),
)


class Case(NamedTuple):
    """One comparison of step times.

    Attributes:
        problem: The parameter tree.
        build_step: Builds the step of one optimizer.
        optimizers: The optimizers to compare.
        state_count: The number of states that each step updates.
        device_count: The number of devices that the case requires.
        is_sequential: Whether only one optimizer is in memory at a time. Otherwise
            their measurements are interleaved.
    """

    problem: Problem
    build_step: StepBuilder = build_single_step
    optimizers: tuple[OptimizerConfig, ...] = DEFAULT_OPTIMIZERS
    state_count: int = 1
    device_count: int = 1
    is_sequential: bool = False


def make_small_leaves(leaf_count: int) -> list[jax.ShapeDtypeStruct]:
    """Returns abstract leaves of 77 shapes, each with fewer than 300 elements."""
    shapes = [(8 + index % 7, 8 + index % 11) for index in range(leaf_count)]
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def make_gpt2_leaves(
    layer_count: int = 12, dtype: str = "float32"
) -> list[jax.ShapeDtypeStruct]:
    """Returns the abstract parameters of GPT-2, which number 124 million."""
    width = 768
    embeddings = [(50257, width), (1024, width)]
    kernels = [
        (width, 3 * width),
        (width, width),
        (width, 4 * width),
        (4 * width, width),
    ]
    biases = [shape[1:] for shape in kernels]
    layer_norm = [(width,), (width,)]
    layer = kernels + biases + 2 * layer_norm
    shapes = embeddings + layer_norm + layer_count * layer
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _omit_donation_variants(
    optimizers: tuple[OptimizerConfig, ...],
) -> tuple[OptimizerConfig, ...]:
    """Returns the optimizers that remain distinct in a case that never donates."""
    return tuple(config for config in optimizers if config.is_donated)


def _pass_traced_alpha(
    tx: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """Wraps `tx` so that each update gets an alpha that is computed on the device."""

    def update_fn(
        grads: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        alpha = jax.nn.sigmoid(jax.tree.leaves(grads)[0].ravel()[0])
        return tx.update(grads, state, params, alpha=alpha)

    return optax.GradientTransformation(tx.init, update_fn)


@cache
def build_cases(quick: bool) -> dict[str, Case]:
    """Returns every case by name. With `quick`, each is reduced to a smoke test."""
    rng = np.random.default_rng(0)
    series = rng.standard_normal((64, 25, 7), np.float32)
    tokens = rng.integers(256, size=(64, 17), dtype=np.int32)
    side, widths = (2, (4,)) if quick else (32, (64, 128, 256, 512, 1024, 512))
    images = rng.standard_normal((64, side, side, 3), np.float32)
    text = tokens[:, :-1], tokens[:, 1:]

    lstm = make_problem(Forecaster(64), series[:, :-1], series[:, -1])
    convnet = make_problem(ConvNet(widths), images, tokens[:, 0] % 10)
    transformer = make_problem(Transformer(6, 384), *text)
    matrices = [jax.ShapeDtypeStruct((384, 384), jnp.float32)] * 8
    small_leaves = make_small_leaves(500)

    eager = partial(build_single_step, eager=True)
    wrappers: dict[str, Wrapper] = {
        "clipped": partial(optax.chain, optax.clip_by_global_norm(1.0)),
        "apply_if_finite": partial(optax.apply_if_finite, max_consecutive_errors=5),
    }
    multi_steps = partial(optax.MultiSteps, every_k_schedule=MICROBATCH_COUNT)
    cases = {
        "transformer": Case(transformer, optimizers=ALL_OPTIMIZERS),
        "conv net": Case(convnet),
        "GPT-2": Case(
            Problem(make_gpt2_leaves()),
            optimizers=(*configs.ADAM_VARIANTS, FCGD, *NAIVE_OPTIMIZERS),
            is_sequential=True,
        ),
        "LSTM": Case(lstm, optimizers=ALL_OPTIMIZERS),
        "500 leaves": Case(
            Problem(small_leaves), optimizers=MINIMAL_OPTIMIZERS + SGD_OPTIMIZERS
        ),
        "500 leaves, flattened": Case(
            Problem(small_leaves), optimizers=FLATTENED_OPTIMIZERS
        ),
        "transformer, flattened": Case(transformer, optimizers=FLATTENED_OPTIMIZERS),
        "8 matrices and 500 leaves, flattened": Case(
            Problem(matrices + small_leaves), optimizers=FLATTENED_OPTIMIZERS
        ),
        "transformer, scan": Case(transformer, partial(build_scan_step, length=4)),
        "LSTM, scan": Case(lstm, partial(build_scan_step, length=200), ALL_OPTIMIZERS),
        "LSTM, vmap of scan": Case(
            lstm, partial(build_vmap_step, length=50), state_count=VMAP_RUN_COUNT
        ),
        "8 matrices, vmap of scan": Case(
            Problem(matrices),
            partial(build_vmap_step, length=4),
            state_count=VMAP_RUN_COUNT,
        ),
        "transformer, not donated": Case(
            transformer,
            partial(build_single_step, donate=False),
            _omit_donation_variants(MEMORY_OPTIMIZERS),
        ),
        "transformer, MultiSteps": Case(
            transformer,
            partial(build_single_step, wrapper=multi_steps),
            MEMORY_OPTIMIZERS,
        ),
        "transformer, eager": Case(
            transformer, eager, _omit_donation_variants(DEFAULT_OPTIMIZERS)
        ),
        "LSTM, eager": Case(lstm, eager, _omit_donation_variants(ALL_OPTIMIZERS)),
        "LSTM, eager, injected": Case(
            lstm,
            partial(eager, inject=True),
            _omit_donation_variants(DEFAULT_OPTIMIZERS),
        ),
        "transformer, injected": Case(
            transformer, partial(build_single_step, inject=True), CORE_OPTIMIZERS
        ),
        "transformer, alpha for each update": Case(
            transformer,
            partial(build_single_step, wrapper=_pass_traced_alpha, alpha=None),
            CORE_OPTIMIZERS,
        ),
        **{
            f"transformer, {name}": Case(
                transformer,
                partial(build_single_step, wrapper=wrapper),
                CORE_OPTIMIZERS,
            )
            for name, wrapper in wrappers.items()
        },
        "transformer, sharded": Case(
            transformer, build_sharded_step, CORE_OPTIMIZERS, device_count=2
        ),
        "long memory": Case(Problem(matrices[:2]), optimizers=LONG_HISTORY_OPTIMIZERS),
    }
    if quick:
        transformer = make_problem(Transformer(0, 12), *text)
    training_cases = {
        "training: LSTM, Linen": Case(lstm, build_linen_step, CORE_OPTIMIZERS),
        "training: transformer, Linen": Case(
            transformer, build_linen_step, CORE_OPTIMIZERS
        ),
        "training: transformer, microbatch": Case(
            transformer,
            partial(build_accumulation_step, use_scan=False),
            MINIMAL_OPTIMIZERS,
        ),
        "training: transformer, summed in scan": Case(
            transformer,
            partial(build_accumulation_step, use_scan=True),
            MINIMAL_OPTIMIZERS,
        ),
        "training: conv net, NNX": Case(convnet, build_nnx_step, MINIMAL_OPTIMIZERS),
        "training: conv net, Haiku": Case(
            convnet, build_haiku_step, MINIMAL_OPTIMIZERS
        ),
    }
    if quick:
        return _reduce_cases(cases, training_cases)
    return cases | training_cases


def _reduce_cases(
    update_cases: dict[str, Case], training_cases: dict[str, Case]
) -> dict[str, Case]:
    """Returns cases that run every step builder and every optimizer on tiny trees."""
    shapes = (2, 3), (configs.SMALL_LEAF_SIZE,)
    problem = Problem([jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes])
    cases = {
        name: case._replace(problem=problem) for name, case in update_cases.items()
    } | training_cases
    covered: set[OptimizerConfig] = set()
    for name, case in cases.items():
        optimizers = [x for x in case.optimizers if x == FCADAM or x not in covered]
        covered.update(optimizers)
        cases[name] = case._replace(optimizers=tuple(optimizers) or (ADAM,))
    return cases
