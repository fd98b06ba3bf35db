"""`scale_by_history` against NumPy's and SciPy's filters."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.signal import lfilter

from fcgd_optax import drop_one_lag, gl_weights, scale_by_fcgd, scale_by_history
from tests import reference
from tests.support.arrays import sample_normal
from tests.support.assertions import assert_close
from tests.support.masks import extract_masks, make_impulses
from tests.support.runners import (
    parametrize_jit,
    run_eagerly,
    run_with_loop,
    run_with_scan,
)

GRADS = sample_normal(40, 3)


@hypothesis.given(st.sampled_from([2, 3, 11, 12, 35]), st.integers(0, 99))
def test_constant_weights_compute_a_convolution(length, seed):
    weights = sample_normal(length, seed=seed)
    updates, _ = run_eagerly(scale_by_history(weights), GRADS)
    assert_close(updates, lfilter(weights, 1, GRADS, axis=0))
    assert_close(updates[:, 0], np.convolve(GRADS[:, 0], weights)[:40])


@pytest.mark.usefixtures("strict_promotion")
@parametrize_jit
@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, jnp.array, lambda w: lambda _: w]
)
def test_weights_accept_sequences_arrays_and_schedules(convert, maybe_jit):
    tx = scale_by_history(convert([2, -1, 3]))
    updates, _ = run_with_loop(
        maybe_jit(tx.update), GRADS, maybe_jit(tx.init)(GRADS[0])
    )
    assert_close(updates, lfilter([2, -1, 3], 1, GRADS, axis=0))


def test_weight_schedule_receives_the_step():
    updates, _ = run_with_scan(scale_by_history(lambda step: [1, step]), GRADS)
    assert_close(updates[1:], GRADS[1:] + np.arange(1, 40)[:, None] * GRADS[:-1])


def test_injected_weights_can_be_changed():
    tx = optax.inject_hyperparams(scale_by_history)(np.array([1.0, 0.0]))
    _, state = tx.update(1.0, tx.init(0.0))
    state.hyperparams["weights"] = jnp.array([0.0, 3.0])
    assert tx.update(5.0, state)[0] == 3


@pytest.mark.parametrize("history_dtype", [None, "bfloat16", "float8"])
def test_gl_weights_with_drop_one_lag_equal_scale_by_fcgd(history_dtype):
    options = {"key": 7, "history_dtype": history_dtype}
    history_tx = scale_by_history(
        reference.compute_weights(0.3), lag_mask=drop_one_lag, **options
    )
    assert_close(
        run_eagerly(history_tx, GRADS),
        run_eagerly(scale_by_fcgd(0.3, **options), GRADS),
        1e-6,
    )


def test_lag_mask_receives_a_new_key_on_each_step():
    def measure_bernoulli_masks(key):
        def draw_bernoulli_mask(key, memory_size):
            return jax.random.bernoulli(key, 0.7, (memory_size,))

        tx = scale_by_history(np.ones(11), lag_mask=draw_bernoulli_mask, key=key)
        return extract_masks(run_with_scan(tx, make_impulses(2000))[0])[10:]

    masks = measure_bernoulli_masks(1)
    assert masks.mean(axis=0) == pytest.approx(0.7, abs=0.04)
    assert (masks == measure_bernoulli_masks(jax.random.key(1))).all()
    assert (masks == measure_bernoulli_masks(2)).mean() == pytest.approx(
        0.7**2 + 0.3**2, abs=0.02
    )


@pytest.mark.parametrize("memory_size", [1, 3, 10])
@pytest.mark.parametrize("key", [0, 7, jax.random.key(5)], ids=["0", "7", "typed"])
def test_drop_one_lag_produces_masks_of_scale_by_fcgd(key, memory_size):
    tx = scale_by_history(gl_weights(0.5, memory_size), lag_mask=drop_one_lag, key=key)
    actual = extract_masks(run_eagerly(tx, make_impulses(60, memory_size))[0])
    expected = reference.compute_masks(
        60, memory_size, key if isinstance(key, int) else 5
    )
    np.testing.assert_array_equal(actual[memory_size:], expected[memory_size:])
