"""Each compiler workaround is effective, preserves results and affects one backend.

The tests marked `still_needed` fail once XLA performs as well without a workaround,
which can then be removed. They run only with `-m still_needed`. For the workarounds
in `_xla_gpu`, `python -m benchmarks.h100` makes both checks.
"""

import contextlib
import functools
import re
import signal
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import (
    _dtypes,
    _jax_compat,
    _ring_buffer,
    _xla_cpu,
    _xla_devices,
    _xla_ema,
    _xla_gpu,
    fcadam,
    fcgd,
    scale_by_fcgd,
)
from tests.support.arrays import STEP_COUNT, make_abstract_array, sample_normal
from tests.support.assertions import assert_close
from tests.support.memory import count_bytes, measure_temporary_bytes
from tests.support.process import ROOT
from tests.support.runners import run_with_scan
from tests.support.sharding import make_mesh
from tests.support.variants import (
    BFLOAT16,
    CHUNKED,
    EXACT,
    FLOAT8,
    parametrize_variants,
)

pytestmark = [
    pytest.mark.version_sensitive,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="CPU only"),
]
LEAF, LEAVES = make_abstract_array(512, 512), [make_abstract_array(256, 256)] * 16
BFLOAT16_OPTIONS = {"history_dtype": "bfloat16"}
FLOAT8_OPTIONS = {"history_dtype": "float8"}
JAX_VERSION = jax.__version_info__
# Part of the key of JAX's caches. Clearing them instead would slow down later tests.
REPLACEMENT_CONTEXT = jax.make_user_context()


@pytest.fixture
def replace_attribute(monkeypatch):
    """Returns a function that replaces a module attribute and forces retracing."""
    with contextlib.ExitStack() as stack:

        def set_attribute(name, value, module=_xla_cpu):
            monkeypatch.setattr(module, name, value)
            stack.enter_context(REPLACEMENT_CONTEXT(object()))

        yield set_attribute


class Workaround(NamedTuple):
    """A workaround, its plain equivalent, and a step whose temporary memory it limits.

    `limit` is a multiple of the size of `params`.
    """

    name: str
    plain: object
    tx: object
    limit: float
    params: object = LEAF
    batch_size: int | None = None
    is_required: bool = True
    module: object = _xla_cpu
    use_scan: bool = False

    def is_within_limit(self):
        actual = measure_temporary_bytes(
            self.tx, self.params, self.use_scan, self.batch_size
        )
        return actual <= self.limit * count_bytes(self.params)


def sum_in_one_chunk(buffer, grad, terms):
    past = _ring_buffer.scale_past_gradients(
        buffer, terms.buffer_indices, terms.past_weights, jnp.float32
    )
    return _dtypes.cast_to_update_dtype(grad + _xla_cpu.reduce_sum_fused(past), grad)


WORKAROUNDS = [
    Workaround("serialize_leaf_kernels", lambda *args: args, fcadam(0.1), 0.25, LEAVES),
    Workaround("sum_in_chunks", sum_in_one_chunk, fcgd(0.1, memory_size=40), 2.01),
    Workaround("reduce_sum_fused", lambda x: x.sum(0), fcgd(0.1), 0.01),
    Workaround("reduce_max_fused", jnp.max, fcgd(0.1, **FLOAT8_OPTIONS), 0.5, LEAVES),
    Workaround(
        "should_sum_before_write",
        lambda *_: False,
        optax.MultiSteps(fcadam(0.1), 4),
        3.01,
    )
    if _jax_compat.XLA_ORDERS_WRITE_AFTER_READS
    else Workaround(
        "should_sum_before_write",
        lambda *_: False,
        optax.MultiSteps(fcadam(0.1, **FLOAT8_OPTIONS), 4),
        4,
        LEAVES,
    ),
    Workaround(
        "add_dependency_on_sum",
        lambda entry, *_: entry,
        fcgd(0.1, **FLOAT8_OPTIONS),
        1.3,
        is_required=not _jax_compat.XLA_ORDERS_WRITE_AFTER_READS,
    ),
    Workaround(
        "write_entry_by_select",
        _ring_buffer.write_entry,
        fcgd(0.1, **BFLOAT16_OPTIONS),
        1.6,
        batch_size=4,
        is_required=JAX_VERSION < (0, 11, 2),
    ),
    Workaround(
        "should_sum_new_averages",
        lambda *_: False,
        fcgd(0.1, history="ema", memory_size=1000),
        0.01,
        module=_xla_ema,
        use_scan=True,
    ),
]
parametrize_workarounds = pytest.mark.parametrize(
    "workaround", WORKAROUNDS, ids=lambda x: x.name
)


@parametrize_workarounds
def test_temporary_memory_is_within_limit(workaround):
    assert workaround.is_within_limit()


@pytest.mark.still_needed
@parametrize_workarounds
def test_temporary_memory_exceeds_limit_without_workaround(
    workaround, replace_attribute
):
    assert workaround.is_within_limit()
    if not workaround.is_required:
        pytest.skip("required only before this version of JAX")
    replace_attribute(workaround.name, workaround.plain, workaround.module)
    assert not workaround.is_within_limit()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8"])
@pytest.mark.parametrize("terms", [9, 10, 11, 12, 20])
def test_low_precision_buffer_is_not_copied_at_chunk_boundary(terms, dtype):
    tx = fcadam(0.1, memory_size=terms + 1, history_dtype=dtype)
    assert measure_temporary_bytes(tx, LEAF) <= 2.51 * count_bytes(LEAF)


@pytest.mark.still_needed
def test_zeros_like_does_not_propagate_sharding(replace_attribute):
    replace_attribute("make_sharded_zeros", jnp.zeros_like, _xla_devices)
    param = jax.device_put(sample_normal(4), NamedSharding(make_mesh(), P("x")))
    assert jax.jit(scale_by_fcgd().init)(param).history.sharding.is_fully_replicated


@pytest.mark.still_needed
def test_plain_indexing_fails_under_vmap_on_an_explicit_mesh():
    with jax.set_mesh(make_mesh("Explicit")):
        lags = jax.device_put(np.int32([[0], [3]]), P("x"))

        def vmap_gather(gather):
            return jax.vmap(gather, (None, 0))(jnp.arange(4.0), lags)

        assert vmap_gather(_xla_devices.gather_rows).tolist() == [[0], [3]]
        with pytest.raises(Exception, match="out_sharding|not found in mesh"):
            vmap_gather(lambda x, i: x[i])


@pytest.mark.still_needed
@pytest.mark.skipif(JAX_VERSION != (0, 11, 2), reason="required only on JAX 0.11.2")
def test_plain_cumprod_crashes_the_compiler():
    def get_exit_code(cumprod):
        code = f"""
import sys, jax.numpy, pytest
from fcgd_optax import _xla_devices
_xla_devices.cumprod = {cumprod}.cumprod
selection = "native and alpha_through_shard_map"
sys.exit(pytest.main(["-n0", "tests/test_sharding.py", "-k", selection]))
"""
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=ROOT, capture_output=True).returncode

    assert get_exit_code("_xla_devices") == 0
    assert get_exit_code("jax.numpy") == -signal.SIGSEGV


def test_loop_computes_buffer_indices_once():
    """LLVM does not vectorize a float8 sum that contains the modular arithmetic."""
    tx, leaves = fcadam(0.1, **FLOAT8_OPTIONS), LEAVES[:4]

    def run_scan(state, grads):
        def run_step(carry, _):
            updates, state = tx.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(run_step, (grads, state), length=4)

    program = jax.jit(run_scan).lower(jax.eval_shape(tx.init, leaves), leaves).compile()
    kernels = program.as_text().split("\n\n")
    sums = [text for text in kernels if re.search(r"u8\[9,\S* gather\(", text)]
    assert sums
    assert not any(" remainder(" in text for text in sums)


def test_fcadam_reads_ring_buffer_once():
    tx = fcadam(0.1)
    run_step = jax.jit(tx.update, donate_argnums=1)
    program = run_step.lower(LEAF, jax.eval_shape(tx.init, LEAF)).compile().as_text()
    readers = re.findall(r"(?m)^%fused.*f32\[11,512,512\].*-> f32\[512,512\]", program)
    assert len(readers) == 1


def write_and_sum_without_workarounds(leaves, newest, terms):
    return [_ring_buffer.write_and_sum(*leaf, newest, terms) for leaf in leaves]


def assert_workarounds_preserve_results(module, variant, replace_attribute):
    grads = [
        sample_normal(STEP_COUNT, 2**15),
        sample_normal(STEP_COUNT, 2, 3),
        sample_normal(STEP_COUNT),
        sample_normal(STEP_COUNT, 0),
    ]
    tx = variant.make_transform(0.3)
    updates, state = run_with_scan(tx, grads)
    plain_update = mock.Mock(wraps=write_and_sum_without_workarounds)
    replace_attribute("write_and_sum_leaves", lambda *args: plain_update(*args), module)
    plain_updates, plain_state = run_with_scan(tx, grads)
    plain_update.assert_called()
    assert_close(updates, plain_updates, 1e-6)
    assert_close(state, plain_state, 0)


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, CHUNKED)
def test_cpu_update_matches_plain_update(variant, replace_attribute):
    assert_workarounds_preserve_results(_xla_cpu, variant, replace_attribute)


@parametrize_variants(EXACT, FLOAT8)
@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_gpu_update_matches_plain_update(variant, platform, replace_attribute):
    replace_attribute("LARGE_LEAF_SIZE", 2**15, _xla_gpu)
    assert_workarounds_preserve_results(_xla_gpu, variant, replace_attribute)


@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_gpu_update_of_large_leaves_supports_vmap_and_grad(platform, replace_attribute):
    grads = [sample_normal(3, 4), sample_normal(3, 4, seed=1)]

    def compute_derivatives():
        def compute_loss(alpha):
            updates, _ = run_with_scan(scale_by_fcgd(alpha, perturb=False), grads)
            return optax.tree.norm(updates)

        return jax.jit(jax.vmap(jax.grad(compute_loss)))(np.float32([0.2, 0.7]))

    expected = compute_derivatives()
    replace_attribute("LARGE_LEAF_SIZE", 4, _xla_gpu)
    assert expected.all()
    assert_close(compute_derivatives(), expected)


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, CHUNKED)
def test_other_backends_compile_no_cpu_workaround(variant):
    tx = variant.make_transform(perturb=False)
    args = LEAF, jax.eval_shape(tx.init, LEAF)

    def export_program(platform):
        exported = jax.export.export(jax.jit(tx.update), platforms=[platform])(*args)
        return exported.mlir_module()

    assert "stablehlo.sqrt" in export_program("cpu")
    assert "@_write_and_sum_on_cpu" in export_program("cpu")
    for platform in ("cuda", "tpu"):
        assert not re.search(
            "@_write_and_sum_on_cpu|stablehlo.(sqrt|while)", export_program(platform)
        )
    assert "optimization_barrier" in export_program("cuda")
    assert "optimization_barrier" not in export_program("tpu") + export_program("cpu")


def test_training_step_temporary_memory_is_close_to_adam():
    def measure_training_step(tx):
        def compute_loss(layers, x):
            return functools.reduce(lambda x, w: jnp.tanh(x @ w), layers, x).sum()

        def run_step(layers, state, x):
            updates, state = tx.update(jax.grad(compute_loss)(layers, x), state)
            return optax.apply_updates(layers, updates), state

        args = LEAVES, jax.eval_shape(tx.init, LEAVES), make_abstract_array(64, 256)
        compiled = jax.jit(run_step, donate_argnums=(0, 1)).lower(*args).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert (
        measure_training_step(fcadam(0.1))
        <= measure_training_step(optax.adam(0.1)) + count_bytes(LEAVES) / 4
    )
