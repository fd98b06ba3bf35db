"""Assertions on results and on error messages."""

import re

import jax
import numpy as np
import pytest


def assert_close(actual, expected, tolerance=2e-5):
    """Compares two pytrees in float64, relative to each leaf's largest magnitude."""

    def assert_leaf_close(actual, expected):
        actual = np.asarray(actual).astype(complex)
        expected = np.asarray(expected).astype(complex)
        atol = tolerance * abs(expected).max(initial=0)
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=atol, equal_nan=False, strict=True
        )

    jax.tree.map(assert_leaf_close, actual, expected)


def raises_with_words(*words):
    """Expects a `TypeError` or `ValueError` whose message has `words` in this order."""
    pattern = "(?s)" + ".*".join(map(re.escape, words))
    return pytest.raises((TypeError, ValueError), match=pattern)
