"""`gl_weights` and `expected_gain`."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from scipy.special import binom

from fcgd_optax import expected_gain, gl_weights, scale_by_fcgd
from tests.support.runners import run_with_scan


@hypothesis.given(st.floats(1e-3, 1), st.sampled_from([1, 10, 200]))
@hypothesis.example(1 - 2**-20, 10)
def test_weights_match_binomial_closed_form(alpha, size):
    alpha, j = float(np.float32(alpha)), np.arange(size + 1)
    closed_form = (-1.0) ** j * binom(alpha, j + 1) / alpha
    np.testing.assert_allclose(gl_weights(alpha, size), closed_form, rtol=2e-5)


@pytest.mark.parametrize("one", [1, 1.0, np.float16(1), np.array(1.0)])
def test_past_weights_are_zero_at_alpha_one(one):
    assert gl_weights(one).tolist() == [1] + [0] * 10
    assert expected_gain(one) == 1


def test_bfloat16_alpha_gives_float32_weights():
    weights = gl_weights(jax.numpy.bfloat16(0.5))
    np.testing.assert_array_equal(weights, gl_weights(0.5), strict=True)


@pytest.mark.parametrize(
    ("alpha", "gain"), [(0.1, 2.5003), (0.5, 1.5973), (0.9, 1.0879)]
)
def test_expected_gain_matches_documented_values(alpha, gain):
    assert float(expected_gain(alpha)) == pytest.approx(gain, abs=1e-4)


@pytest.mark.parametrize("perturb", [True, False])
@pytest.mark.parametrize("size", [1, 4])
def test_expected_gain_is_the_mean_update_on_a_constant_gradient(size, perturb):
    tx = scale_by_fcgd(0.3, memory_size=size, perturb=perturb)
    updates, _ = run_with_scan(tx, np.ones(20_000, np.float32))
    mean = np.mean(np.asarray(updates, float)[size:])
    assert mean == pytest.approx(float(expected_gain(0.3, size, perturb)), rel=2e-3)
