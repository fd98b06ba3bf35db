"""The distribution and the exact sequence of the masks."""

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from fcgd_optax import drop_one_lag, fcgd_masks, scale_by_fcgd, scale_by_history
from tests import reference
from tests.support.masks import (
    extract_masks,
    get_cached_masks,
    make_impulses,
    measure_masks,
)
from tests.support.runners import run_with_scan

KEY_CONSTRUCTORS = [int, np.int64, jax.random.key, jax.random.PRNGKey]


def get_dropped_lags(key=0):
    return get_cached_masks(20_000, key=key)[10:].argmin(axis=1)


def test_exactly_one_lag_is_dropped():
    assert (get_cached_masks(20_000, key=0)[10:].sum(axis=1) == 9).all()


def test_dropped_lag_is_uniform():
    assert chisquare(np.bincount(get_dropped_lags(), minlength=10)).pvalue > 1e-3


@pytest.mark.parametrize("gap", [1, 2, 10, 11])
def test_steps_are_independent(gap):
    lags = get_dropped_lags()
    pairs = np.bincount(10 * lags[:-gap] + lags[gap:], minlength=100)
    assert chisquare(pairs).pvalue > 1e-3


def test_keys_are_independent():
    pairs = np.bincount(10 * get_dropped_lags(0) + get_dropped_lags(1), minlength=100)
    assert chisquare(pairs).pvalue > 1e-3


def test_all_leaves_share_a_mask():
    grads = make_impulses(60)
    updates, _ = run_with_scan(
        scale_by_fcgd(0.5), [grads, np.stack([grads, grads], axis=1)]
    )
    for leaf in (updates[0], updates[1][:, 0], updates[1][:, 1]):
        np.testing.assert_array_equal(extract_masks(leaf), get_cached_masks(60))


def test_nothing_is_dropped_without_perturb():
    assert measure_masks(perturb=False).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"jax_enable_x64": True},
        {"jax_threefry_partitionable": False},
        {"jax_default_prng_impl": "rbg"},
        {"jax_default_prng_impl": "unsafe_rbg"},
    ],
    ids=str,
)
def test_masks_depend_only_on_the_seed(options, configure_jax):
    expected = get_cached_masks(60, key=7)
    configure_jax(**options)
    for make_key in KEY_CONSTRUCTORS:
        np.testing.assert_array_equal(measure_masks(60, key=make_key(7)), expected)


def test_largest_seed_matches_its_key_data():
    seed = 2**32 - 1
    expected = measure_masks(key=np.array([0, seed], np.uint32))
    np.testing.assert_array_equal(measure_masks(key=seed), expected)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="no Philox keys")
@pytest.mark.parametrize("impl", ["philox2x32", "philox4x32", "threefry4x32"])
def test_masks_with_philox_and_threefry4x32_keys(impl, configure_jax):
    expected, masks_of_key = (
        get_cached_masks(60, key=7),
        measure_masks(60, key=jax.random.key(7, impl=impl)),
    )
    configure_jax(jax_default_prng_impl=impl)
    np.testing.assert_array_equal(measure_masks(60, key=7), expected)
    np.testing.assert_array_equal(
        measure_masks(60, key=jax.random.PRNGKey(7)), masks_of_key
    )
    assert (masks_of_key[10:].sum(axis=1) == 9).all()


def test_reference_threefry_matches_published_test_vector():
    digest = reference.hash_threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3))
    assert digest == (0xC4923A9C, 0x483DF7A0)


@pytest.mark.parametrize("memory_size", [1, 3, 10])
@pytest.mark.parametrize("key", [0, 7, 2**32 - 1, (5, 6)])
def test_masks_match_documented_formula(key, memory_size):
    expected = reference.compute_masks(60, memory_size, key)
    key = key if isinstance(key, int) else np.array(key, np.uint32)
    np.testing.assert_array_equal(
        measure_masks(60, memory_size, key=key)[memory_size:], expected[memory_size:]
    )
    actual = fcgd_masks(60, key=key, memory_size=memory_size)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.usefixtures("strict_promotion")
def test_fcgd_masks_accepts_traced_keys_and_zero_steps():
    actual = jax.jit(jax.vmap(lambda key: fcgd_masks(9, key=key)))(np.arange(3))
    np.testing.assert_array_equal(
        actual, [reference.compute_masks(9, key=k) for k in range(3)]
    )
    assert fcgd_masks(0).shape == (0, 10)


@pytest.mark.parametrize(
    "make_key",
    [
        lambda seed: seed,
        jax.random.key,
        jax.random.PRNGKey,
        lambda seed: jax.random.key(seed, impl="rbg"),
        lambda seed: jax.random.fold_in(jax.random.key(0), seed),
    ],
    ids=["int", "key", "PRNGKey", "rbg", "fold_in"],
)
def test_drop_one_lag_is_uniform_over_seeds(make_key):
    draw_masks = jax.jit(jax.vmap(lambda seed: drop_one_lag(make_key(seed), 10)))
    masks = np.asarray(draw_masks(np.arange(1000)))
    assert (masks.sum(axis=1) == 9).all()
    assert chisquare((~masks).sum(axis=0)).pvalue > 1e-3


def test_drop_one_lag_is_uniform_over_folded_64_bit_seeds(configure_jax):
    configure_jax(jax_enable_x64=True)

    def draw_mask(seed):
        return drop_one_lag(jax.random.fold_in(jax.random.key(seed), 0), 10)

    masks = np.asarray(jax.jit(jax.vmap(draw_mask))(2**32 + np.arange(1000)))
    assert chisquare((~masks).sum(axis=0)).pvalue > 1e-3


def test_lag_mask_that_calls_drop_one_lag_gets_the_documented_masks():
    tx = scale_by_history(
        np.ones(11), lag_mask=lambda key, size: drop_one_lag(key, size), key=7
    )
    updates, state = run_with_scan(tx, make_impulses(60))
    expected = reference.compute_masks(60, key=7)
    np.testing.assert_array_equal(extract_masks(updates)[10:], expected[10:])
    np.testing.assert_array_equal(drop_one_lag(state.key, 10), expected[-1])


def test_masks_are_unchanged_when_a_hashed_key_looks_like_a_seed():
    key = (1, 3674627352)  # Found by exhaustive search.
    assert reference.hash_threefry(key, (0, 0x46434744))[0] == 0
    key = np.array(key, np.uint32)
    assert not fcgd_masks(1, key=key)[0, 0]
    for tx in (
        scale_by_fcgd(0.5),
        scale_by_history(np.ones(11), lag_mask=drop_one_lag),
    ):
        _, state = run_with_scan(tx, make_impulses(11))
        update, _ = tx.update(np.zeros(11, np.float32), state._replace(key=key))
        assert update[10] == 0  # The impulse at lag 1.
