"""Measures the masks that a transformation applies, from its updates alone."""

import functools

import numpy as np

from fcgd_optax import scale_by_fcgd
from tests.support.arrays import STEP_COUNT
from tests.support.runners import run_eagerly, run_with_scan


def make_impulses(step_count, memory_size=10):
    """Returns one-hot gradients, so that each lag affects a separate element."""
    buffer_length = memory_size + 1
    return np.eye(buffer_length, dtype=np.float32)[
        np.arange(step_count) % buffer_length
    ]


def extract_masks(updates):
    """Returns the masks from the updates for `make_impulses`.

    A lag that precedes the first step counts as kept.
    """
    step_count, buffer_length = updates.shape
    t, j = np.arange(step_count)[:, None], np.arange(1, buffer_length)
    return (np.asarray(updates)[t, (t - j) % buffer_length] != 0) | (j > t)


def measure_masks(step_count=STEP_COUNT, memory_size=10, **options):
    tx = scale_by_fcgd(0.5, memory_size=memory_size, **options)
    run_updates = run_eagerly if step_count < 100 else run_with_scan
    return extract_masks(run_updates(tx, make_impulses(step_count, memory_size))[0])


get_cached_masks = functools.cache(measure_masks)
