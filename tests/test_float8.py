"""Quantization with the float8 `history_dtype`."""

import jax.numpy as jnp
import numpy as np
import pytest

from fcgd_optax import past_gradients, scale_by_fcgd
from tests.support.arrays import STEP_COUNT, sample_normal
from tests.support.assertions import assert_close, raises_with_words
from tests.support.runners import run_with_scan
from tests.support.variants import compute_expected_sums

FLOAT8_OPTIONS = {"history_dtype": "float8"}


def make_state_with_gradient(grad):
    tx = scale_by_fcgd(**FLOAT8_OPTIONS)
    return tx.update(grad, tx.init(grad))[1]


def test_every_float16_is_quantized_as_documented():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        values = values[~(abs(values) > 2**15) | np.isinf(values)]
        expected = values.astype(jnp.float8_e5m2).astype(np.float32)
        state = make_state_with_gradient(values.astype(np.float32) / 4)
    assert (state.history.dtype, state.scales[1]) == (np.uint8, 0.25)
    quantized = np.asarray(state.history[1]).view(jnp.float8_e5m2)
    np.testing.assert_array_equal(quantized.astype(np.float32), expected)
    np.testing.assert_array_equal(past_gradients(state)[0], expected / 4)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FC00000])
def test_nan_is_preserved(bits):
    grad = np.array([bits, 0x3F800000], np.uint32).view(np.float32)
    np.testing.assert_array_equal(
        past_gradients(make_state_with_gradient(grad))[0], [np.nan, 1]
    )


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize(
    ("dtype", "max_magnitude"),
    [("float32", 1e-30), ("float32", float(np.finfo(np.float32).max))]
    + [("float64", 1e-250), ("float64", 1e250), ("float16", 6e4), ("bfloat16", 1e30)],
)
def test_relative_error_is_at_most_one_eighth_at_any_magnitude(
    dtype, max_magnitude, configure_jax
):
    configure_jax(jax_enable_x64=True)
    grad = (max_magnitude * np.geomspace(1, 1e-7, 999) * (-1) ** np.arange(999)).astype(
        jnp.dtype(dtype)
    )
    past = np.asarray(past_gradients(make_state_with_gradient(grad))[0], float)
    np.testing.assert_allclose(past, grad.astype(float), rtol=0.125)


def test_zero_empty_scalar_integer_and_missing_leaves_are_supported():
    grads = [
        np.zeros((STEP_COUNT, 3), np.float32),
        sample_normal(STEP_COUNT, 0, 2),
        sample_normal(STEP_COUNT),
    ]
    grads.append(np.full((STEP_COUNT, 2), 3))
    tx = scale_by_fcgd(0.5, **FLOAT8_OPTIONS)
    updates, state = run_with_scan(tx, grads)
    assert_close(updates, compute_expected_sums(grads, 0.5), 1e-6)
    updates, state = tx.update(None, state)
    assert updates is None
    assert not any(past[0].any() for past in past_gradients(state))


def test_current_gradient_is_not_quantized():
    tx, grad = scale_by_fcgd(**FLOAT8_OPTIONS), sample_normal(100)
    np.testing.assert_array_equal(tx.update(grad, tx.init(grad))[0], grad)


def test_16_bit_scales_are_rejected():
    tx, state = (
        scale_by_fcgd(**FLOAT8_OPTIONS),
        make_state_with_gradient(np.float32(1e-4)),
    )
    for dtype in ("float16", "bfloat16"):
        cast = state._replace(scales=state.scales.astype(dtype))
        with raises_with_words(
            "state.scales", dtype, "only with fcgd_optax.convert_state"
        ):
            tx.update(1.0, cast)
        with raises_with_words("state.scales", dtype):
            past_gradients(cast)


def test_entry_with_zero_scale_reads_as_zero():
    tx, grad = scale_by_fcgd(0.5, **FLOAT8_OPTIONS), sample_normal(256)
    every_byte = np.tile(np.arange(256, dtype=np.uint8), (11, 1))
    state = tx.init(grad)._replace(history=every_byte)
    assert not past_gradients(state).any()
    np.testing.assert_array_equal(tx.update(grad, state)[0], grad)
