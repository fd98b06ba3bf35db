"""`update(..., alpha=a)` supplies alpha if and only if the factory's is `None`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fcgd_optax import fcadam, fcadamw, fcgd, fcsgd, scale_by_history
from tests import reference
from tests.support.arrays import KERNEL_GRADS, STEP_COUNT
from tests.support.assertions import assert_close, raises_with_words
from tests.support.runners import WRAPPERS, parametrize_jit, parametrize_wrappers
from tests.support.variants import (
    EMA,
    EXACT,
    MULTI_EMA,
    compute_expected_sums,
    parametrize_variants,
)

ALPHAS = np.linspace(0.1, 1, STEP_COUNT)


def run_with_alphas(tx, maybe_jit=jax.jit):
    step = maybe_jit(
        lambda g, state, a: tx.update(g, state, 0 * g, alpha=a, unused_argument=1)
    )
    state, updates = tx.init(KERNEL_GRADS[0]), []
    for grad, alpha in zip(KERNEL_GRADS, ALPHAS.tolist(), strict=True):
        update, state = step(grad, state, alpha)
        updates.append(update)
    return np.stack(updates)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_jit
def test_update_alpha_is_used(variant, maybe_jit):
    assert_close(
        run_with_alphas(variant.make_transform(None), maybe_jit),
        variant.compute_expected_sums(KERNEL_GRADS, ALPHAS),
    )


@pytest.mark.pairwise
@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_jit
@parametrize_wrappers
@pytest.mark.parametrize(
    "alpha", [0.9, optax.constant_schedule(0.9)], ids=["0.9", "schedule"]
)
def test_second_source_of_alpha_is_rejected(variant, alpha, wrapper, maybe_jit):
    with raises_with_words("one source", "created with alpha=", "alpha=None"):
        run_with_alphas(wrapper(variant.make_transform(alpha)), maybe_jit)


def test_update_alpha_of_none_counts_as_omitted():
    tx = EXACT.make_transform(0.5, perturb=False)
    _, state = tx.update(1.0, tx.init(1.0), alpha=None)
    assert tx.update(0.0, state, alpha=None)[0] == 0.25


def test_remedy_for_alpha_that_is_meant_for_another_member():
    def scale_by_alpha(updates, state, params=None, *, alpha, **extra_args):
        return alpha * updates, state

    other = optax.GradientTransformationExtraArgs(optax.identity().init, scale_by_alpha)
    tx = EXACT.make_transform(0.5)
    with raises_with_words(
        "another member", "GradientTransformation(tx.init, tx.update)"
    ):
        run_with_alphas(optax.chain(tx, other))
    assert_close(
        run_with_alphas(
            optax.chain(optax.GradientTransformation(tx.init, tx.update), other)
        ),
        ALPHAS[:, None, None] * compute_expected_sums(KERNEL_GRADS, 0.5),
    )


@pytest.mark.parametrize(
    ("factory", "base"),
    [
        (fcgd, reference.apply_sgd),
        (fcsgd, reference.apply_sgd),
        (fcadam, reference.apply_adam),
        (fcadamw, reference.apply_adam),
    ],
)
def test_update_alpha_reaches_each_optimizer(factory, base):
    assert_close(
        run_with_alphas(factory(0.1, alpha=None)),
        base(compute_expected_sums(KERNEL_GRADS, ALPHAS), 0.1),
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_wrappers
def test_update_alpha_passes_through_each_wrapper(variant, wrapper):
    assert_close(
        run_with_alphas(wrapper(variant.make_transform(None))),
        variant.compute_expected_sums(KERNEL_GRADS, ALPHAS),
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize(
    "alpha", [0, 1.5, np.nan, "0.9", jnp.ones(2), jnp.float32(2)], ids=repr
)
def test_invalid_update_alpha_is_rejected(variant, alpha):
    with raises_with_words("alpha must be", "(0, 1]", "got"):
        variant.make_transform(None).update(
            1.0, variant.make_transform().init(1.0), alpha=alpha
        )


def test_error_for_alpha_above_one_names_scale_by_history():
    with raises_with_words("alpha", "1.5", "scale_by_history"):
        fcgd(0.1, 1.5)


def test_scale_by_history_ignores_update_alpha():
    assert_close(
        run_with_alphas(scale_by_history([1, 1]))[1:],
        KERNEL_GRADS[1:] + KERNEL_GRADS[:-1],
    )


@parametrize_jit
@pytest.mark.parametrize("history", ["exact", "ema"])
@pytest.mark.parametrize("factory", [fcgd, fcsgd, fcadam, fcadamw])
def test_alpha_none_requires_update_alpha(factory, history, maybe_jit):
    tx = factory(0.1, alpha=None, history=history)
    with raises_with_words("alpha=None", "got no alpha", "wrapper discarded it"):
        maybe_jit(tx.update)(1.0, tx.init(1.0), 1.0)


@pytest.mark.parametrize(
    "name", ["chain", "apply_if_finite", "masked", "partition", "inject_hyperparams"]
)
def test_alpha_none_detects_wrapper_that_discards_alpha(name):
    tx, wrapper = EXACT.make_transform(None), WRAPPERS[name]
    multi_steps = optax.MultiSteps(tx, 1)
    for inner in (multi_steps, optax.GradientTransformation(tx.init, tx.update)):
        with raises_with_words("discarded", name, "MultiSteps"):
            run_with_alphas(wrapper(inner))
    # The two remedies that the error names.
    converted = optax.GradientTransformationExtraArgs(
        multi_steps.init, multi_steps.update
    )
    for fixed in (optax.MultiSteps(wrapper(tx), 1), wrapper(converted)):
        assert_close(
            run_with_alphas(fixed), compute_expected_sums(KERNEL_GRADS, ALPHAS)
        )
