"""The optimizers that the registry builds, against independent computations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from benchmarks import baselines, training
from benchmarks.models import MLP, Transformer
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.study import long_run_protocol
from benchmarks.tuning import sampling
from fcgd_optax import fcadamw
from tests.support.arrays import sample_normal
from tests.support.assertions import assert_close
from tests.support.examples import SETUP_CODE, read_example
from tests.support.runners import run_with_scan
from tests.support.variants import EMA


def test_ema_control_is_chained_with_adam():
    grads = sample_normal(30, 3)
    tx = OPTIMIZERS["Moving average"].make(
        0, alpha=0.3, learning_rate=1, weight_decay=0
    )
    assert_close(run_with_scan(tx, grads)[0], EMA.compute_expected_adam(grads, 0.3, 1))


def test_textbook_weights_are_binomial_and_masked():
    updates, _ = run_with_scan(baselines.scale_by_textbook_weights(0.5, 0), jnp.eye(11))
    actual, lags = np.asarray(updates[-1, ::-1]), np.arange(11)
    assert (actual == 0).sum() == 1
    assert_close(actual, (actual != 0) * (-1.0) ** lags * special.binom(0.5, lags))


@pytest.mark.parametrize("name", ["Nesterov", "FCGD long EMA", "Moving average 0.1"])
def test_effective_learning_rate_is_update_for_constant_gradient(name):
    optimizer = OPTIMIZERS[name]
    defaults = sampling.get_defaults(optimizer, {})
    tx = optimizer.make(
        0, **sampling.set_effective_learning_rate(optimizer, defaults, 2)
    )
    assert run_with_scan(tx, np.ones(4000, np.float32))[0][-1] == pytest.approx(
        -2, 1e-3
    )


def test_scheduled_alpha_is_linear_over_the_run():
    grads = sample_normal(20, 3)
    tx = OPTIMIZERS["FCAdam scheduled"].make(
        0, step_count=20, alpha=0.7, final_alpha=-0.3, learning_rate=1, weight_decay=0
    )
    expected_tx = fcadamw(
        1,
        alpha=lambda step: 0.7 - step / 20,
        weight_decay=0,
        history="ema",
        memory_size=1000,
    )
    assert_close(run_with_scan(tx, grads)[0], run_with_scan(expected_tx, grads)[0])


def test_ademamix_warms_up_slow_ema():
    tx = OPTIMIZERS["AdEMAMix"].make(
        0, step_count=10, b3=0.99, slow_ema_weight=5, learning_rate=1
    )
    # For a constant gradient of 1, both of Adam's corrected moments are 1.
    fractions = np.arange(10) / 10
    slow_ema = 1 - np.cumprod(1 - 1 / (10 + 90 * fractions))
    updates, _ = run_with_scan(tx, np.ones(10, np.float32))
    np.testing.assert_allclose(-updates, 1 + 5 * fractions * slow_ema, rtol=1e-4)


def test_muon_orthogonalizes_every_kernel_including_attention():
    model = Transformer(layers=1, width=8, vocabulary=5, heads=2)
    params = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 3), int))
    matrix_shapes = {}
    for path, param in jax.tree.leaves_with_path(params):
        if axes := baselines.get_matrix_axes(path, param):
            sizes = [np.take(param.shape, x).prod() for x in axes]
            matrix_shapes[path[-2].key] = tuple(sizes)
    expected = {"Dense_0": (8, 32), "Dense_1": (32, 8), "Dense_2": (8, 5)}
    assert matrix_shapes == expected | dict.fromkeys(
        ["query", "key", "value", "out"], (8, 8)
    )


def test_paper_ademamix_warms_up_the_half_life_from_b1():
    tx = OPTIMIZERS["AdEMAMix paper"].make(
        0, step_count=10, b1=0.5, b3=0.99, slow_ema_weight=5, learning_rate=1
    )
    fractions, start, end = np.arange(10) / 10, np.log(0.5), np.log(0.99)
    b3 = np.exp(start * end / ((1 - fractions) * end + fractions * start))
    updates, _ = run_with_scan(tx, np.ones(10, np.float32))
    expected = 1 + 5 * fractions * (1 - np.cumprod(b3))
    np.testing.assert_allclose(-updates, expected, rtol=1e-4)


def find_muon_leaves(name, params):
    """Returns whether Muon updates each leaf. Adam's rate is 0, so it updates none."""
    tx = OPTIMIZERS[name].make(
        0,
        learning_rate=lambda step: 1.0,
        b1=0.9,
        b2=0.9,
        adam_learning_rate_ratio=0.0,
        weight_decay=0.0,
    )
    grads = jax.tree.map(lambda x: sample_normal(*x.shape), params)
    updates, _ = jax.jit(tx.update)(grads, tx.init(grads), grads)
    return [bool(leaf.any()) for leaf in jax.tree.leaves(updates)]


def test_muon_updates_boxed_and_renamed_matrices():
    matrix = np.zeros((3, 3))
    params = {
        "b": matrix[0],
        "kernel": nn.Partitioned(matrix, ("x", None)),
        "w": matrix,
    }
    assert find_muon_leaves("Muon", params) == [False, True, True]
    with pytest.raises(ValueError, match="requires a weight matrix.*embedding"):
        find_muon_leaves("Muon", {"embedding": matrix, "b": matrix[0]})


def test_hidden_muon_leaves_the_input_and_output_layers_to_adam():
    params = jax.eval_shape(MLP((3, 3, 3)).init, jax.random.key(0), np.zeros((1, 3)))
    assert find_muon_leaves("Muon hidden", params)[1::2] == [False, True, False]


def test_documented_recipe_is_the_benchmarked_one():
    namespace = {}
    exec(SETUP_CODE + read_example("tuning.md", "Long regression runs"), namespace)
    workload = long_run_protocol.WORKLOADS["elevation"]
    assert namespace["step_count"] == workload.steps
    scheduled = training.make_schedule(workload, {"learning_rate": 0.002})
    tx = OPTIMIZERS[long_run_protocol.RECIPE].make(
        0, step_count=workload.steps, **scheduled
    )
    grads = sample_normal(workload.steps, 3)
    # Optax's warmup starts at 0 and delays the decay, so the schedules differ slightly.
    assert_close(
        run_with_scan(namespace["optimizer"], grads)[0],
        run_with_scan(tx, grads)[0],
        0.02,
    )
