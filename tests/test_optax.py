"""Optax's conventions for optimizers, and compatibility with its wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fcgd_optax import fcadam, fcadamw, fcgd, fcsgd, scale_by_fcgd
from tests.support.arrays import (
    KERNEL_GRADS,
    STEP_COUNT,
    TREE_GRADS,
    index_tree,
    sample_normal,
)
from tests.support.assertions import assert_close
from tests.support.runners import run_eagerly, run_with_scan
from tests.support.variants import (
    BFLOAT16,
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    compute_expected_sums,
    parametrize_variants,
)

PARAMS = index_tree(TREE_GRADS, 0)
parametrize_optimizers = pytest.mark.parametrize(
    "factory",
    [
        fcgd,
        lambda learning_rate: fcsgd(learning_rate, momentum=0.5),
        fcadam,
        fcadamw,
        EMA.make_adam,
        MULTI_EMA.make_adam,
    ],
    ids=["fcgd", "fcsgd", "fcadam", "fcadamw", "ema", "multi_ema"],
)


@parametrize_optimizers
@pytest.mark.parametrize(
    "minimizer", [[1.0, -2.0], [1 + 1j, -2j]], ids=["real", "complex"]
)
def test_quadratic_is_minimized(factory, minimizer):
    tx, minimizer = factory(optax.cosine_decay_schedule(0.1, 500)), jnp.array(minimizer)

    def run_step(_, carry):
        x, state = carry
        value, grad = jax.value_and_grad(lambda x: jnp.sum(abs(x - minimizer) ** 2))(x)
        update, state = tx.update(grad.conj(), state, x, value=value, unused_argument=1)
        return optax.apply_updates(x, update), state

    x, _ = jax.lax.fori_loop(0, 500, run_step, (0 * minimizer, tx.init(minimizer)))
    assert_close(x, minimizer, 1e-3)


@parametrize_optimizers
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex128"])
def test_types_are_stable_under_cond_and_multisteps(factory, dtype, configure_jax):
    configure_jax(jax_enable_x64=True)
    params = jnp.ones(2, dtype)
    for tx in (factory(0.1), optax.MultiSteps(factory(0.1), 2)):
        before = (params, tx.init(params))
        after = jax.eval_shape(
            lambda *args, tx=tx: jax.lax.cond(
                True, lambda g, s: tx.update(g, s, g), lambda *a: a, *args
            ),
            *before,
        )
        chex.assert_trees_all_equal_shapes_and_dtypes(before, after)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize(
    "after",
    [
        optax.adamw(0.1, weight_decay=0.1),
        optax.amsgrad(0.1),
        optax.lion(0.1),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)),
    ],
    ids=["adamw", "amsgrad", "lion", "decay"],
)
def test_chained_between_clipping_and_another_base(variant, after):
    clip = optax.clip_by_global_norm(1.0)
    updates, _ = run_eagerly(
        optax.chain(clip, variant.make_transform(0.5), after), TREE_GRADS
    )
    sums = variant.compute_expected_sums(run_eagerly(clip, TREE_GRADS)[0], 0.5)
    state, expected = after.init(PARAMS), []
    for t in range(STEP_COUNT):
        update, state = after.update(index_tree(sums, t), state, PARAMS)
        expected.append(update)
    assert_close([index_tree(updates, t) for t in range(STEP_COUNT)], expected)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_masked_updates_only_selected_leaves(variant):
    updates, _ = run_eagerly(
        optax.masked(variant.make_adam(0.1, alpha=0.5), {"w": True, "b": False}),
        TREE_GRADS,
    )
    assert_close(
        updates,
        {
            "w": variant.compute_expected_adam(KERNEL_GRADS, 0.5, 0.1),
            "b": TREE_GRADS["b"],
        },
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_partition_keeps_separate_states(variant):
    parts = {
        "w": variant.make_adam(0.1, alpha=0.5),
        "b": optax.chain(variant.make_transform(0.2, key=1), optax.sgd(1)),
    }
    updates, _ = run_eagerly(optax.partition(parts, {"w": "w", "b": "b"}), TREE_GRADS)
    assert_close(updates["w"], variant.compute_expected_adam(KERNEL_GRADS, 0.5, 0.1))
    assert_close(
        updates["b"], -variant.compute_expected_sums(TREE_GRADS["b"], 0.2, key=1)
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_multisteps_stores_mean_gradients(variant):
    grads = sample_normal(STEP_COUNT, 3, 4)
    updates, _ = run_with_scan(
        optax.MultiSteps(variant.make_adam(0.1, alpha=0.5), 3), grads.reshape(-1, 4)
    )
    updates = updates.reshape(grads.shape)
    assert not updates[:, :2].any()
    assert_close(
        updates[:, 2], variant.compute_expected_adam(grads.mean(axis=1), 0.5, 0.1)
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_step_skipped_by_apply_if_finite_leaves_state_unchanged(variant):
    tx, finite_grads = (
        optax.apply_if_finite(variant.make_adam(0.1, alpha=0.5), 5),
        KERNEL_GRADS,
    )
    updates, state = run_with_scan(tx, np.insert(finite_grads, [4, 15], np.nan, axis=0))
    assert_close(
        np.delete(updates, [4, 16], axis=0),
        variant.compute_expected_adam(finite_grads, 0.5, 0.1),
    )
    chex.assert_trees_all_equal(
        state.inner_state, run_with_scan(tx, finite_grads)[1].inner_state
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_map_params_maps_only_stored_gradients(variant):
    tx = variant.make_adam(0.1)
    _, state = run_eagerly(tx, TREE_GRADS)
    zeroed = optax.tree.map_params(tx, jnp.zeros_like, state)
    chex.assert_trees_all_equal(
        variant.get_stored(zeroed[0]), variant.get_stored(tx.init(PARAMS)[0])
    )
    chex.assert_trees_all_equal(zeroed[0][:-1], state[0][:-1])


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_tree_get_finds_count_of_adam(variant):
    assert (
        optax.tree.get(run_eagerly(variant.make_adam(0.1), TREE_GRADS)[1], "count")
        == STEP_COUNT
    )


@pytest.mark.parametrize("factory", [fcgd, fcsgd, fcadam, fcadamw])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key": 5},
        {"key": jax.random.key(5)},
        {"history_dtype": "bfloat16"},
        {"history_dtype": "float8"},
        {"history": "ema"},
    ],
    ids=["defaults", "int key", "typed key", "dtype name", "float8", "ema"],
)
def test_injected_hyperparameters_need_no_static_args(factory, options):
    tx = optax.inject_hyperparams(factory)(learning_rate=0.1, alpha=0.5, **options)
    updates, state = run_with_scan(tx, KERNEL_GRADS, jax.jit(tx.init)(KERNEL_GRADS[0]))
    expected, expected_state = run_eagerly(
        factory(0.1, alpha=0.5, **options), KERNEL_GRADS
    )
    assert_close(updates, expected, 1e-4)
    chex.assert_trees_all_equal(state.inner_state[0], expected_state[0])


def test_injected_alpha_can_be_changed():
    tx = optax.inject_hyperparams(fcgd, "memory_size")(1.0, 0.9, memory_size=4)
    _, state = run_with_scan(tx, KERNEL_GRADS[:10], jax.jit(tx.init)(PARAMS["w"]))
    state.hyperparams["alpha"] = jnp.float32(0.2)
    updates, _ = run_with_scan(tx, KERNEL_GRADS[10:], state)
    assert_close(updates, -compute_expected_sums(KERNEL_GRADS, 0.2, memory_size=4)[10:])


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_inject_hyperparams_supports_complex_params(variant):
    tx, grads = (
        optax.inject_hyperparams(variant.make_sgd)(1.0, 0.5),
        KERNEL_GRADS * (1 + 2j),
    )
    assert_close(
        run_with_scan(tx, grads)[0], -variant.compute_expected_sums(grads, 0.5)
    )


def test_hyperparam_dtype_keeps_alpha_exact_with_bfloat16_params():
    inject = optax.inject_hyperparams(scale_by_fcgd, hyperparam_dtype=jnp.float32)
    grads = np.array([1, 0], jnp.bfloat16)
    updates, _ = run_with_scan(inject(0.999, perturb=False), grads)
    assert_close(updates[1], 0.0005, 4e-3)


def test_static_key_is_not_deleted_by_donating_injected_state():
    key = jax.random.key(1)
    tx = optax.inject_hyperparams(fcadam, static_args="key")(0.1, key=key)
    jax.jit(tx.update, donate_argnums=1)(PARAMS, tx.init(PARAMS), PARAMS)
    assert not key.is_deleted()


def test_large_seed_can_be_injected_as_numpy_integer():
    tx = optax.inject_hyperparams(fcgd)(1.0, 0.5, key=np.uint32(2**31 + 5))
    assert_close(
        run_with_scan(tx, KERNEL_GRADS)[0],
        -compute_expected_sums(KERNEL_GRADS, 0.5, key=2**31 + 5),
    )


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, EMA, MULTI_EMA)
def test_wrappers_on_large_leaf(variant):
    tx, grads = variant.make_transform(0.5), sample_normal(13, 2**15)
    expected, _ = run_with_scan(tx, grads)
    doubled = np.repeat(grads, 2, axis=0)
    assert_close(
        run_with_scan(optax.MultiSteps(tx, 2), doubled)[0][1::2], expected, 1e-6
    )
    doubled[::2, 0] = np.nan
    assert_close(
        run_with_scan(optax.apply_if_finite(tx, 2), doubled)[0][1::2], expected, 1e-6
    )
    assert_close(run_with_scan(optax.masked(tx, [True]), [grads])[0], [expected], 1e-6)
