"""Every kind of tree, leaf and dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fcgd_optax import fcadam, fcadamw, fcgd, fcsgd, scale_by_fcgd
from tests.support.arrays import STEP_COUNT, index_tree, sample_normal, stack_trees
from tests.support.assertions import assert_close, raises_with_words
from tests.support.runners import run_with_loop, run_with_scan
from tests.support.variants import (
    EMA,
    EXACT,
    MULTI_EMA,
    EmaVariant,
    compute_expected_sums,
    parametrize_variants,
)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize("tree", [{}, (), None, {"a": None, "b": []}])
def test_trees_without_leaves(variant, tree):
    tx = variant.make_adam(0.1)
    assert tx.update(tree, tx.init(tree))[0] == tree


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_scalar_numpy_none_and_empty_leaves(variant):
    def make_tree(x):
        return [float(x), np.full(2, x, float), None, jnp.zeros((0, 3))]

    tx, grads = (
        variant.make_transform(0.5),
        [make_tree(x) for x in sample_normal(STEP_COUNT)],
    )
    state, updates = tx.init(grads[0]), []
    for grad in grads:
        update, state = tx.update(grad, state)
        updates.append(update)
    assert_close(
        stack_trees(updates), variant.compute_expected_sums(stack_trees(grads), 0.5)
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
)
def test_update_and_state_dtypes(variant, dtype, configure_jax):
    configure_jax(jax_enable_x64=True)
    grads = sample_normal(STEP_COUNT, 50) + 1j * sample_normal(STEP_COUNT, 50, seed=1)
    grads = (grads if "complex" in dtype else grads.real).astype(jnp.dtype(dtype))
    updates, state = run_with_scan(variant.make_transform(0.3), grads)
    assert updates.dtype == dtype
    is_promoted = dtype == "float16" or (dtype == "bfloat16" and variant is MULTI_EMA)
    assert variant.get_stored(state).dtype == ("float32" if is_promoted else dtype)
    info = jnp.finfo(dtype)
    # A 16-bit sum is rounded once, at the end, and any other at each addition.
    tolerance = float(info.eps) * (0.51 if info.bits == 16 else 4)
    if variant is EMA and dtype == "bfloat16":
        tolerance *= 2  # The EMA is rounded as well.
    assert_close(updates, variant.compute_expected_sums(grads, 0.3), tolerance)


def test_bfloat16_gradients_are_summed_in_float32():
    # Each past term is below half an ulp of 1 in bfloat16; together they are not.
    grads = np.array([2.0**-7] * 10 + [1], jnp.bfloat16)
    updates, _ = run_with_scan(scale_by_fcgd(0.1, perturb=False), grads)
    assert updates[-1] == 1 + 2 * 2.0**-7


@pytest.mark.parametrize("factory", [fcgd, fcsgd, fcadam, fcadamw])
def test_optimizers_forward_history_dtype(factory):
    state = factory(0.1, history_dtype=jnp.bfloat16).init(jnp.ones(2))
    assert state[0].history.dtype == jnp.bfloat16


@parametrize_variants(EXACT, EMA)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_float16_storage_rejects_gradients_with_larger_range(variant, dtype):
    tx = variant.with_storage_dtype("float16").make_transform()
    with raises_with_words("'float16'", dtype, "'bfloat16'", "convert_state"):
        tx.update(jnp.ones(2, dtype), tx.init(jnp.ones(2)))


def test_float16_history_is_exact_for_float16_gradients():
    grads = sample_normal(STEP_COUNT, 50).astype(np.float16)
    updates, state = run_with_scan(scale_by_fcgd(0.3, history_dtype="float16"), grads)
    assert state.history.dtype == jnp.float16
    np.testing.assert_array_equal(updates, run_with_scan(scale_by_fcgd(0.3), grads)[0])


def test_bfloat16_history_rounds_only_past_gradients():
    dtype, grads = jnp.bfloat16, sample_normal(STEP_COUNT, 50)
    updates, _ = run_with_scan(scale_by_fcgd(0.3, history_dtype=dtype), grads)
    stored = grads.astype(dtype).astype(float)
    assert updates.dtype == jnp.float32
    assert_close(updates, compute_expected_sums(stored, 0.3) - stored + grads, 1e-6)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_float32_gradients_with_bfloat16_params(variant):
    tx, grads = variant.make_transform(0.3), sample_normal(STEP_COUNT, 5)
    updates, state = run_with_scan(tx, grads, tx.init(jnp.zeros(5, jnp.bfloat16)))
    assert updates.dtype == jnp.float32
    stored_dtype = jnp.float32 if variant is MULTI_EMA else jnp.bfloat16
    assert variant.get_stored(state).dtype == stored_dtype
    assert_close(updates, variant.compute_expected_sums(grads, 0.3), 4e-3)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_integer_parameters_are_not_truncated(variant, dtype):
    tx, grads = (
        variant.make_transform(0.5),
        (5 * sample_normal(STEP_COUNT, 3)).astype(dtype),
    )
    updates, _ = run_with_scan(tx, grads, tx.init(np.arange(3)))
    assert_close(updates, variant.compute_expected_sums(grads, 0.5))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_real_gradient_keeps_imaginary_part_of_history(variant):
    tx = variant.make_transform(0.5, perturb=False)
    _, state = tx.update(4j, tx.init(0j))
    expected = variant.compute_expected_sums(np.array([4j, 1]), 0.5, perturb=False)[1]
    assert_close(
        tx.update(1.0, state)[0], expected, 2e-7 * isinstance(variant, EmaVariant)
    )


def test_complex_history_dtype_stores_real_params_as_real():
    history = scale_by_fcgd(history_dtype="complex64").init([1.0, 1j]).history
    assert [stored.dtype for stored in history] == [jnp.float32, jnp.complex64]


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_none_gradient_is_stored_as_zero(variant):
    tx, grads = variant.make_transform(0.5), sample_normal(STEP_COUNT, 3)
    _, state = run_with_loop(tx.update, grads[:12], tx.init(grads[0]))
    update, state = tx.update(None, state)
    assert update is None
    updates, _ = run_with_loop(tx.update, grads[13:], state)
    grads[12] = 0
    assert_close(
        updates, index_tree(variant.compute_expected_sums(grads, 0.5), slice(13, None))
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_prng_key_in_params_has_no_history(variant):
    assert variant.get_stored(
        variant.make_transform().init({"rng": jax.random.key(0)})
    ) == {"rng": None}


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize(
    ("param", "grad", "magnitude"),
    [
        ("float16", "float32", 1e5),
        ("float16", "float32", 1e-8),
        ("float8_e4m3fn", "float32", 500),
        ("float8_e4m3fn", "float16", 1e-4),
        ("float16", "bfloat16", 2.0**100),
        ("bfloat16", "float32", float(np.finfo(np.float32).max)),
        ("int8", "float32", 1e30),
        ("float32", "float64", 1e300),
        ("bfloat16", "float64", 1e-300),
        ("complex64", "float64", 1e300),
    ],
)
def test_default_storage_dtype_has_range_of_gradients(
    variant, param, grad, magnitude, configure_jax
):
    configure_jax(jax_enable_x64=True)
    tx, grads = (
        variant.make_transform(0.1, perturb=False),
        np.array([magnitude, 0, 0], jnp.dtype(grad)),
    )
    updates, _ = run_with_loop(tx.update, grads, tx.init(jnp.zeros((), param)))
    assert_close(
        updates[1:], variant.compute_expected_sums(grads, 0.1, perturb=False)[1:], 4e-3
    )


def test_gradient_beyond_float16_range_with_float16_params():
    tx, grads = optax.apply_if_finite(fcgd(1e-3), 3), np.float32([1e5, 1, 1])
    updates, _ = run_with_scan(tx, grads, tx.init(jnp.zeros((), jnp.float16)))
    np.testing.assert_allclose(updates, [-100, -5.0, -1.83], rtol=3e-3)


@pytest.mark.pairwise
@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_sum_saturates_at_range_of_gradient_dtype(variant, dtype, sign):
    grads = np.full(3, sign * float(jnp.finfo(dtype).max), jnp.dtype(dtype))
    updates, _ = run_with_scan(variant.make_transform(0.1), grads)
    np.testing.assert_array_equal(updates, grads, strict=True)


@pytest.mark.parametrize("factory", [fcgd, functools.partial(fcsgd, momentum=0.0)])
def test_large_float16_gradients_give_finite_updates(factory):
    updates, _ = run_with_scan(factory(1e-3), np.float16([63000, 63000]))
    np.testing.assert_allclose(updates, [-63, -66.15], rtol=0.011)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_infinite_float16_gradient_propagates(variant):
    updates, _ = run_with_scan(
        variant.make_transform(perturb=False), np.float16([np.inf, 1])
    )
    assert np.isposinf(updates).all()
