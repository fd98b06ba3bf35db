"""Small training problems, and assertions that a framework trained on them."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.arrays import KERNEL_GRADS, STEP_COUNT, sample_normal, stack_trees
from tests.support.assertions import assert_close
from tests.support.runners import run_eagerly

INPUTS = sample_normal(32, 4)
TARGETS = np.tanh(INPUTS @ sample_normal(4, 4, seed=1))


def compute_mse(outputs):
    return jnp.mean((outputs - TARGETS) ** 2)


def assert_training_matches_reference(variant, run_step, get_params):
    """Calls `run_step`, which uses `variant.make_adam(0.05, 0.5)`, repeatedly.

    `run_step()` returns the loss and the gradients.
    """
    initial_params = jax.tree.map(np.array, jax.tree.leaves(get_params()))
    losses, grads = zip(*(run_step() for _ in range(STEP_COUNT)), strict=True)
    stacked_grads = stack_trees([jax.tree.leaves(grad) for grad in grads])
    updates = variant.compute_expected_adam(stacked_grads, 0.5, 0.05)
    expected = [
        param + update.sum(axis=0)
        for param, update in zip(initial_params, updates, strict=True)
    ]
    assert_close(jax.tree.leaves(get_params()), expected, 1e-4)
    assert losses[-1] < 0.5 * losses[0]


def assert_kernel_trained(variant, initial_kernel, final_kernel):
    """Asserts the result of `variant.make_adam(0.1, 0.5)` on `KERNEL_GRADS`."""
    if variant.is_low_precision:  # The rounding must equal that on a single device.
        updates, _ = run_eagerly(variant.make_adam(0.1, 0.5), KERNEL_GRADS)
    else:
        updates = variant.compute_expected_adam(KERNEL_GRADS, 0.5, 0.1)
    assert_close(final_kernel, initial_kernel + np.sum(updates, axis=0))
