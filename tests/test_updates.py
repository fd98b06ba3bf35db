"""The updates against the float64 reference."""

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fcgd_optax import fcadam, fcadamw, fcgd, fcsgd, scale_by_fcgd
from tests import reference
from tests.support.arrays import STEP_COUNT, index_tree, sample_normal
from tests.support.assertions import assert_close
from tests.support.runners import (
    parametrize_jit,
    run_eagerly,
    run_with_loop,
    run_with_scan,
)
from tests.support.variants import (
    BFLOAT16,
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    compute_expected_sums,
    parametrize_variants,
)

GRADS = {"w": sample_normal(50, 4, 8), "b": sample_normal(50, seed=1)}


@hypothesis.given(
    alpha=st.floats(0.01, 1),
    key=st.integers(0, 2**32 - 1),
    memory_size=st.sampled_from([1, 2, 10, 11, 12, 21, 33]),
    perturb=st.booleans(),
    shape=st.lists(st.integers(0, 3), max_size=3),
)
def test_random_options_match_reference(alpha, shape, **options):
    grads = sample_normal(3 * options["memory_size"] + 5, *shape)
    updates, _ = run_with_scan(scale_by_fcgd(alpha, **options), grads)
    assert_close(updates, compute_expected_sums(grads, alpha, **options), 1e-6)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.usefixtures("strict_promotion")
@parametrize_jit
def test_updates_match_reference_over_four_buffer_wraparounds(variant, maybe_jit):
    tx = variant.make_transform(0.3)
    updates, _ = run_with_loop(
        maybe_jit(tx.update), GRADS, maybe_jit(tx.init)(index_tree(GRADS, 0))
    )
    assert_close(updates, variant.compute_expected_sums(GRADS, 0.3), 1e-6)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_large_leaves_match_reference(variant):
    grads = [sample_normal(STEP_COUNT, 2**15, seed=seed) for seed in range(3)]
    assert_close(
        run_with_scan(variant.make_transform(0.3), grads)[0],
        variant.compute_expected_sums(grads, 0.3),
        1e-6,
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_updates_continue_after_step_saturates(variant):
    tx, max_step = variant.make_transform(0.3), np.iinfo(np.int32).max
    state = tx.init(index_tree(GRADS, 0))._replace(step=jnp.int32(max_step - 3))
    updates, state = run_eagerly(tx, GRADS, state)
    assert state.step == max_step
    assert_close(updates, variant.compute_expected_sums(GRADS, 0.3), 1e-6)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_schedule_starts_at_step_zero(variant):
    updates, _ = run_with_scan(
        variant.make_transform(optax.linear_schedule(0.1, 1.0, 49)), GRADS
    )
    assert_close(
        updates, variant.compute_expected_sums(GRADS, np.linspace(0.1, 1, 50)), 1e-6
    )


@pytest.mark.parametrize(
    ("candidate", "oracle", "options"),
    [
        (fcgd, reference.apply_sgd, {}),
        (fcsgd, reference.apply_sgd, {"momentum": 0.8}),
        (fcsgd, reference.apply_sgd, {"momentum": 0.8, "nesterov": True}),
        (fcadam, reference.apply_adam, {}),
        (
            fcadam,
            reference.apply_adam,
            {"b1": 0.7, "b2": 0.9, "eps": 0.1, "eps_root": 0.3},
        ),
    ],
)
@pytest.mark.parametrize(
    "history_options", [{"key": 3, "memory_size": 4}, {"perturb": False}]
)
def test_optimizers_match_reference(candidate, oracle, options, history_options):
    updates, _ = run_eagerly(
        candidate(0.1, alpha=0.4, **options, **history_options), GRADS
    )
    sums = compute_expected_sums(GRADS, 0.4, **history_options)
    expected = jax.tree.map(lambda d: oracle(d, 0.1, **options), sums)
    assert_close(updates, expected)


@parametrize_variants(
    EXACT, BFLOAT16, FLOAT8, EMA, MULTI_EMA, EMA.with_storage_dtype("bfloat16")
)
def test_alpha_one_returns_the_gradient(variant):
    updates, _ = run_eagerly(variant.make_transform(1), GRADS)
    chex.assert_trees_all_equal(updates, GRADS)


@pytest.mark.parametrize(
    ("candidate", "base", "options"),
    [
        (fcgd, optax.sgd, {}),
        (fcsgd, optax.sgd, {"momentum": 0.9, "accumulator_dtype": "bfloat16"}),
        (fcadam, optax.adam, {}),
        (fcadam, optax.adam, {"nesterov": True, "mu_dtype": "bfloat16"}),
        (fcadamw, optax.adamw, {}),
        (fcadamw, optax.adamw, {"weight_decay": 0.3, "mask": {"w": True, "b": False}}),
        (fcadamw, optax.adamw, {"b1": 0.5, "b2": 0.7, "eps": 0.1, "eps_root": 0.2}),
        (fcadamw, optax.adamw, {"nesterov": True, "mu_dtype": "bfloat16"}),
    ],
)
def test_alpha_one_equals_base_optimizer(candidate, base, options):
    def run_updates(tx):
        return run_with_loop(
            lambda g, s: tx.update(g, s, g), GRADS, tx.init(index_tree(GRADS, 0))
        )[0]

    chex.assert_trees_all_equal(
        run_updates(candidate(0.1, alpha=1, **options)),
        run_updates(base(0.1, **options)),
    )


def test_nan_affects_only_ten_later_updates():
    grads = sample_normal(STEP_COUNT)
    grads[2] = np.nan
    updates, _ = run_eagerly(scale_by_fcgd(perturb=False), grads)
    assert np.flatnonzero(np.isnan(updates)).tolist() == list(range(2, 13))


@pytest.mark.parametrize(
    "history_options", [{"key": 3, "memory_size": 4}, {"perturb": False}]
)
def test_weight_decay_is_decoupled(history_options):
    updates, _ = run_eagerly(
        fcadamw(0.1, alpha=0.4, weight_decay=0.3, **history_options), GRADS
    )
    adam = EXACT.compute_expected_adam(GRADS, 0.4, 0.1, **history_options)
    assert_close(updates, jax.tree.map(lambda u, g: u - 0.03 * g[0], adam, GRADS))


@pytest.mark.pairwise
@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize("inject", [lambda f: f, optax.inject_hyperparams])
@parametrize_jit
def test_schedule_may_decay_to_zero(variant, inject, maybe_jit):
    tx, grads = (
        inject(lambda alpha: variant.make_transform(alpha))(
            optax.cosine_decay_schedule(0.9, 3)
        ),
        sample_normal(6, 2),
    )
    updates, _ = run_with_loop(maybe_jit(tx.update), grads, tx.init(grads[0]))
    assert_close(
        updates, variant.compute_expected_sums(grads, [0.9, 0.675, 0.225, 0, 0, 0])
    )


@parametrize_jit
def test_schedule_that_leaves_range_is_consistent_under_jit(maybe_jit):
    tx, grads = scale_by_fcgd(lambda step: step / 2), sample_normal(5, 2)
    updates, _ = run_with_loop(maybe_jit(tx.update), grads, tx.init(grads[0]))
    assert_close(updates, compute_expected_sums(grads, [0, 0.5, 1, 1.5, 2]))


@pytest.mark.pairwise
@pytest.mark.parametrize("history_dtype", [None, "bfloat16", "float8"])
@pytest.mark.parametrize("leaf_size", [2, 2**15])
@pytest.mark.parametrize("nonfinite", [np.inf, -np.inf, np.nan])
def test_dropped_lag_is_not_read(nonfinite, leaf_size, history_dtype):
    grads = np.ones((STEP_COUNT, leaf_size), np.float32)
    grads[2, 0] = nonfinite
    updates, _ = run_with_scan(scale_by_fcgd(0.5, history_dtype=history_dtype), grads)
    is_read = np.zeros(STEP_COUNT, bool)
    is_read[2:13] = [True, *reference.compute_masks(STEP_COUNT)[3:13].diagonal()]
    assert not is_read[2:13].all()
    np.testing.assert_array_equal(updates[is_read, 0], np.float32(nonfinite))
    finite_sums = compute_expected_sums(np.ones(STEP_COUNT), 0.5)
    assert_close(updates[~is_read, 0], finite_sums[~is_read])
    assert_close(updates[:, -1], finite_sums)
