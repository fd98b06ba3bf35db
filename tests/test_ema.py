"""Behaviour specific to `scale_by_fcgd_ema`. Other modules test it as a variant."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.signal import lfilter

import fcgd_optax
from fcgd_optax import (
    _ema_coefficients,
    fcadam,
    fcgd,
    past_gradients,
    scale_by_fcgd,
    scale_by_fcgd_ema,
)
from tests import reference
from tests.support.arrays import STEP_COUNT, make_abstract_array, sample_normal
from tests.support.assertions import assert_close, raises_with_words
from tests.support.memory import count_bytes, measure_temporary_bytes
from tests.support.runners import run_with_scan
from tests.support.variants import EMA, MULTI_EMA, parametrize_variants

GRADS = sample_normal(STEP_COUNT, 4, 3)


@pytest.mark.parametrize(
    ("memory_size", "perturb"), [(10, True), (10, False), (2, True), (1, False)]
)
def test_single_ema_has_gain_and_mean_lag_of_exact_history(memory_size, perturb):
    @jax.jit
    def compute_impulse_response(alpha):
        tx = scale_by_fcgd_ema(alpha, memory_size=memory_size, perturb=perturb)
        return run_with_scan(tx, jnp.eye(200)[0])[0]

    lags, mask_mean = np.arange(1, 200), 1 - perturb / memory_size
    for alpha in (0.01, 0.5, 0.9, 1 - 2**-12 if memory_size == 10 else 0.99):
        response = np.asarray(compute_impulse_response(alpha))
        past = mask_mean * reference.compute_weights(alpha, memory_size)[1:]
        assert response[0] == pytest.approx(1, 1e-6)
        assert response[1:].sum() == pytest.approx(past.sum(), 1e-4)
        assert response[1:] @ lags == pytest.approx(past @ lags[:memory_size], 1e-4)


def compute_step_response_error(response, alpha, memory_size, mask_mean=1, stride=1):
    """Returns the largest relative error against the float64 exact history."""
    past = reference.compute_weights(alpha, memory_size)[1:]
    expected = 1 + mask_mean * np.append(0, past.cumsum())
    steps = stride * np.arange(len(response))
    return np.max(abs(response / expected[steps.clip(max=memory_size)] - 1))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("memory_size", "perturb"), [(11, False), (11, True), (100, False), (1000, True)]
)
def test_step_response_is_within_three_percent_of_exact_history(memory_size, perturb):
    def compute_step_response(alpha):
        tx = scale_by_fcgd_ema(alpha, memory_size=memory_size, perturb=perturb)
        return run_with_scan(tx, jnp.ones(4 * memory_size, jnp.float32))[0]

    alphas = np.float32([1e-6, 0.02, 0.1, 0.3, 0.5, 0.9, 1])
    responses = np.asarray(jax.jit(jax.vmap(compute_step_response))(alphas))
    mask_mean = 1 - perturb / memory_size
    for alpha, response in zip(alphas.tolist(), responses, strict=True):
        error = compute_step_response_error(response, alpha, memory_size, mask_mean)
        assert error < 0.03, alpha


@pytest.mark.optimized
@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="millions of kernel launches"
)
@pytest.mark.parametrize("stride", [1, 1024])
def test_step_response_of_largest_memory_size_in_float32(stride):
    """Records every `stride`-th update: JAX 0.11.1 stacks outputs in quadratic time."""
    alpha, memory_size = 1e-6, 2**20  # The slowest EMA has the most weight here.
    tx = scale_by_fcgd_ema(None, memory_size=memory_size, perturb=False)

    def run_block(state, _):
        update, _ = tx.update(1.0, state, alpha=alpha)
        state = jax.lax.fori_loop(
            0, stride, lambda _, state: tx.update(1.0, state, alpha=alpha)[1], state
        )
        return state, update

    _, response = jax.lax.scan(run_block, tx.init(1.0), length=4096)
    assert (
        compute_step_response_error(response, alpha, memory_size, stride=stride) < 0.03
    )


def test_fit_is_within_three_percent_for_every_memory_size():
    """Evaluates the library's polynomials in NumPy, to avoid a compilation per size."""
    for memory_size in [*range(11, 121), 300, 999, 1001, 3000, 10_000, 10_001]:
        decays = 1 - _ema_coefficients.compute_fixed_rates(memory_size)
        assert len(decays) <= 1 + np.ceil(np.log10(memory_size))
        ema_responses = 1 - decays ** np.arange(5 * memory_size)[:, None]
        polynomials = _ema_coefficients.fit_polynomials(memory_size)
        for alpha in (0, 0.05, 0.2, 0.5, 0.8, 0.99):
            powers = (1 - alpha) ** np.arange(1, polynomials.shape[1] + 1)
            response = 1 + ema_responses @ (polynomials @ powers)
            error = compute_step_response_error(response, alpha, memory_size)
            assert error < 0.03, (memory_size, alpha)


@pytest.mark.parametrize("memory_size", [11, 1000])
def test_schedule_may_continue_below_zero(memory_size):
    schedule = optax.linear_schedule(0.7, -0.5, STEP_COUNT - 1)
    updates, _ = run_with_scan(
        scale_by_fcgd_ema(schedule, memory_size=memory_size), GRADS
    )
    alphas = np.linspace(0.7, -0.5, STEP_COUNT)
    assert_close(updates, reference.compute_ema_sums(GRADS, alphas, memory_size))


def test_gain_below_zero_is_that_of_the_exact_history():
    tx = scale_by_fcgd_ema(
        lambda step: -jnp.sign(step) / 2, memory_size=100, perturb=False
    )
    updates, _ = run_with_scan(tx, np.ones(1000, np.float32))
    assert updates[-1] == pytest.approx(
        reference.compute_weights(-0.5, 100).sum(), 1e-4
    )


@pytest.mark.parametrize(
    ("memory_size", "effective_alpha"), [(10, -1), (11, -0.5), (1000, -0.5)]
)
def test_several_emas_treat_a_lower_alpha_as_the_limit(memory_size, effective_alpha):
    tx = scale_by_fcgd_ema(lambda step: -jnp.sign(step), memory_size=memory_size)
    grads = np.ones(STEP_COUNT, np.float32)
    updates, _ = run_with_scan(tx, grads)
    alphas = effective_alpha * np.sign(np.arange(STEP_COUNT))
    assert_close(updates, reference.compute_ema_sums(grads, alphas, memory_size))
    assert updates.min() > 0.99


def test_fit_is_within_twenty_percent_at_the_lower_limit_of_alpha():
    for memory_size in [*range(11, 121), 300, 1000, 1001, 10_000, 100_000, 10**6]:
        steps = np.unique(np.geomspace(1, 5 * memory_size, 500).astype(int))
        decays = 1 - _ema_coefficients.compute_fixed_rates(memory_size)
        polynomials = _ema_coefficients.fit_polynomials(memory_size)
        coefficients = polynomials @ 1.5 ** np.arange(1, polynomials.shape[1] + 1)
        actual = 1 + (1 - decays ** steps[:, None]) @ coefficients
        expected = reference.compute_weights(-0.5, memory_size).cumsum()
        np.testing.assert_allclose(actual, expected[steps.clip(max=memory_size)], 0.2)


def test_cost_of_update_grows_only_with_the_number_of_emas():
    def count_flops_per_ema(memory_size):
        tx = scale_by_fcgd_ema(None, memory_size=memory_size)
        state = tx.init(1.0)
        update = jax.jit(tx.update).lower(1.0, state, alpha=0.5).compile()
        return update.cost_analysis()["flops"] / len(jax.tree.leaves(state.averages))

    assert 0 < count_flops_per_ema(100_000) <= count_flops_per_ema(11)


@pytest.mark.parametrize("make_transform", [scale_by_fcgd, scale_by_fcgd_ema])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_derivative_with_respect_to_alpha_for_one_lag(differentiate, make_transform):
    def compute_second_update(alpha):
        tx = make_transform(alpha, memory_size=1, perturb=False)
        return tx.update(1.0, tx.update(1.0, tx.init(0.0))[1])[0]

    assert differentiate(compute_second_update)(0.5) == pytest.approx(-0.5)


@pytest.mark.parametrize(
    ("memory_size", "ema_count"), [(11, 3), (100, 3), (101, 4), (1000, 4), (1001, 5)]
)
def test_multi_ema_state_has_documented_layout(memory_size, ema_count):
    tx = scale_by_fcgd_ema(0.5, memory_size=memory_size)
    _, state = run_with_scan(tx, {"w": GRADS})
    ((key, averages),) = state.averages.items()
    assert (state.step, key) == (STEP_COUNT, f"memory_size_{memory_size}")
    time_constants = np.geomspace(1.2, (memory_size - 4) / 3, ema_count)
    decays = np.exp(-1 / time_constants).astype(np.float32).astype(float)
    expected = [{"w": lfilter([1 - d], [1, -d], GRADS, axis=0)[-1]} for d in decays]
    assert_close(averages, tuple(expected), 1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_slow_emas_do_not_stall_with_16_bit_params(dtype):
    tx = scale_by_fcgd_ema(0.1, memory_size=1000, perturb=False)
    updates, _ = run_with_scan(tx, jnp.ones(3000, dtype))
    assert updates.dtype == dtype
    assert compute_step_response_error(np.asarray(updates, float), 0.1, 1000) < 0.03


@pytest.mark.parametrize("dtype", ["bfloat16", jnp.float16])
def test_16_bit_accumulator_is_rejected_above_ten_lags(dtype):
    with raises_with_words("accumulator_dtype", "memory_size=11", "stall", "float32"):
        scale_by_fcgd_ema(memory_size=11, accumulator_dtype=dtype)
    with raises_with_words("history_dtype", "memory_size=11", "stall", "float32"):
        fcadam(0.1, history="ema", memory_size=11, history_dtype=dtype)


def test_state_of_another_memory_size_is_rejected():
    tx = scale_by_fcgd_ema(memory_size=1000)
    with raises_with_words("memory_size is 1000", "memory_size=200", "convert_state"):
        tx.update(1.0, scale_by_fcgd_ema(memory_size=200).init(1.0))
    with raises_with_words("ScaleByFcgdMultiEmaState", "got ScaleByFcgdEmaState"):
        tx.update(1.0, scale_by_fcgd_ema().init(1.0))


@pytest.mark.parametrize(
    ("name", "base", "base_options"),
    [
        ("fcgd", optax.sgd, {}),
        ("fcsgd", optax.sgd, {"momentum": 0.5, "accumulator_dtype": "bfloat16"}),
        ("fcadam", optax.adam, {"b1": 0.5}),
        ("fcadamw", optax.adamw, {"weight_decay": 0.3}),
    ],
)
def test_history_argument_selects_ema(name, base, base_options):
    options = {"memory_size": 4, "perturb": False}
    config = {"learning_rate": 0.1, "alpha": 0.3, "history": "ema", "key": 5}
    config |= {"history_dtype": "bfloat16"} | options | base_options
    chain = optax.chain(
        scale_by_fcgd_ema(0.3, accumulator_dtype="bfloat16", **options),
        base(0.1, **base_options),
    )
    chex.assert_trees_all_equal(
        run_with_scan(getattr(fcgd_optax, name)(**config), GRADS),
        run_with_scan(chain, GRADS),
    )


def test_state_holds_the_ema_of_the_gradients():
    w = reference.compute_weights(0.5)[1:]
    ema = optax.ema(1 - w.sum() / (np.arange(1, 11) @ w), debias=False)
    _, state = run_with_scan(scale_by_fcgd_ema(0.5), GRADS)
    assert state.step == STEP_COUNT
    assert_close(state.average, run_with_scan(ema, GRADS)[1].ema, 1e-6)


def test_ema_is_updated_at_alpha_one():
    alphas = np.float32([1] * 20 + [0.2] * 5)
    tx = scale_by_fcgd_ema(lambda step: jnp.asarray(alphas)[step])
    assert_close(
        run_with_scan(tx, GRADS)[0], reference.compute_ema_sums(GRADS, alphas), 1e-6
    )


@pytest.mark.parametrize(("variant", "byte_count"), [(EMA, 12), (MULTI_EMA, 24)])
def test_state_size_with_adam(variant, byte_count):
    state = jax.eval_shape(variant.make_adam(0.1).init, make_abstract_array(100, 100))
    assert count_bytes(state) == byte_count * 100**2 + 8


@pytest.mark.version_sensitive
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="CPU only")
@pytest.mark.parametrize("factory", [fcgd, fcadam])
@pytest.mark.parametrize(("memory_size", "limit_bytes"), [(10, 400), (1000, 1100)])
def test_donated_step_has_no_temporary_memory(memory_size, limit_bytes, factory):
    """The limits leave room only for the scalars and the table of coefficients."""
    params = [
        make_abstract_array(*shape) for shape in [(256, 256), (3, 3, 64, 64), (256,)]
    ]
    tx = factory(0.1, history="ema", memory_size=memory_size)
    assert measure_temporary_bytes(tx, params) < limit_bytes
    assert measure_temporary_bytes(tx, params, use_scan=True) < 0.01 * count_bytes(
        params
    )


def test_map_params_resets_a_row_of_the_state():
    tx = EMA.make_adam(0.1, 0.5)

    def reset_row(leaf):
        return leaf.at[1].set(0)

    edited = optax.tree.map_params(tx, reset_row, run_with_scan(tx, GRADS)[1])
    chex.assert_trees_all_equal(
        edited, run_with_scan(tx, GRADS * np.float32([[1], [0], [1], [1]]))[1]
    )


def test_bfloat16_accumulator_gives_float32_updates():
    updates, state = run_with_scan(
        scale_by_fcgd_ema(0.3, accumulator_dtype="bfloat16"), GRADS
    )
    assert (updates.dtype, state.average.dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(updates, reference.compute_ema_sums(GRADS, 0.3), 2**-8)


def test_restored_ema_is_cast_to_accumulator_dtype():
    tx = scale_by_fcgd_ema(accumulator_dtype="bfloat16")
    _, state = tx.update(GRADS[0], run_with_scan(scale_by_fcgd_ema(), GRADS)[1])
    assert state.average.dtype == jnp.bfloat16


def test_ema_rejects_float8():
    with raises_with_words("accumulator_dtype", "bfloat16", "got 'float8'"):
        scale_by_fcgd_ema(accumulator_dtype="float8")
    with raises_with_words("history_dtype", "bfloat16", "got 'float8'"):
        fcadam(0.1, history="ema", history_dtype="float8")


def test_inject_hyperparams_needs_no_static_args():
    tx = optax.inject_hyperparams(scale_by_fcgd_ema)(0.9, accumulator_dtype="float32")
    state = tx.init(GRADS[0])
    state.hyperparams["alpha"] = jnp.float32(0.2)
    assert_close(
        run_with_scan(tx, GRADS, state)[0], reference.compute_ema_sums(GRADS, 0.2)
    )


@parametrize_variants(EMA, MULTI_EMA)
def test_past_gradients_rejects_ema_state(variant):
    with raises_with_words("opt_state", "scale_by_fcgd_ema", "no past gradients"):
        past_gradients(variant.make_adam(0.1).init(1.0))


def test_exact_and_ema_reject_each_others_state():
    with raises_with_words("ScaleByFcgdEmaState", "init"):
        scale_by_fcgd().update(1.0, scale_by_fcgd_ema().init(1.0))
    with raises_with_words("ScaleByFcgdState", "init"):
        scale_by_fcgd_ema().update(1.0, scale_by_fcgd().init(1.0))


@pytest.mark.parametrize("alpha", [0.9, 0.1])
@pytest.mark.parametrize(
    ("param_dtype", "accumulator_dtype", "grad"),
    [
        ("bfloat16", None, GRADS[0]),
        ("bfloat16", None, sample_normal(1000).astype(jnp.bfloat16)),
        ("float32", "bfloat16", GRADS[0]),
        ("float16", "float16", sample_normal(1000).astype(np.float16)),
        ("float64", "float32", np.float64([1e60, 1e-60, 1 / 3])),
        ("complex128", "complex64", np.complex128([1e60j, 1 / 3])),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_rounding_of_stored_ema_does_not_affect_current_term(
    param_dtype, accumulator_dtype, grad, alpha, configure_jax
):
    configure_jax(jax_enable_x64=True)
    tx = scale_by_fcgd_ema(alpha, accumulator_dtype=accumulator_dtype)
    update, _ = tx.update(grad, tx.init(jnp.zeros(grad.shape, param_dtype)))
    np.testing.assert_array_equal(update, grad, strict=True)


@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_second_derivative_with_respect_to_alpha(alpha):
    def compute_second_update(alpha):
        tx = MULTI_EMA.make_transform(alpha)
        return tx.update(0.0, tx.update(1.0, tx.init(0.0))[1])[0]

    below, middle, above = (
        MULTI_EMA.compute_expected_sums(np.array([1.0, 0.0]), alpha + h)[1]
        for h in (-1e-3, 0, 1e-3)
    )
    actual = jax.jit(jax.hessian(compute_second_update))(alpha)
    assert_close(actual, (below - 2 * middle + above) / 1e-6, 1e-3)
