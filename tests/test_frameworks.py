"""Training in Linen, Haiku and Equinox matches the reference's updates."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

from fcgd_optax import fcadam
from tests.support.arrays import STEP_COUNT, sample_normal
from tests.support.assertions import assert_close
from tests.support.process import run_python
from tests.support.runners import run_eagerly
from tests.support.training import (
    INPUTS,
    assert_training_matches_reference,
    compute_mse,
)
from tests.support.variants import EMA, EXACT, MULTI_EMA, parametrize_variants


def create_linen_state(variant, dtype=None):
    layers = [nn.Dense(4, dtype=dtype), nn.tanh]
    model = nn.Sequential(layers)
    params = model.init(jax.random.key(0), INPUTS)
    return TrainState.create(
        apply_fn=model.apply, params=params, tx=variant.make_adam(0.05, 0.5)
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_linen_training_matches_reference(variant):
    state = create_linen_state(variant)

    @jax.jit
    def train_step(state):
        loss, grads = jax.value_and_grad(
            lambda p: compute_mse(state.apply_fn(p, INPUTS))
        )(state.params)
        return state.apply_gradients(grads=grads), (loss, grads)

    def run_step():
        nonlocal state
        state, loss_and_grads = train_step(state)
        return loss_and_grads

    assert_training_matches_reference(variant, run_step, lambda: state.params)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_linen_training_with_dynamic_scale_matches_reference(variant):
    # So large a scale overflows float16, and the first steps are rolled back.
    scale = DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**24))
    state = create_linen_state(variant, jnp.float16)
    skipped_count = 0

    @jax.jit
    def train_step(state, scale):
        value_and_grad = scale.value_and_grad(
            lambda p: compute_mse(state.apply_fn(p, INPUTS))
        )
        scale, finite, loss, grads = value_and_grad(state.params)
        new = state.apply_gradients(grads=grads)
        state = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, state)
        return state, scale, finite, (loss, grads)

    def run_step():
        nonlocal state, scale, skipped_count
        state, scale, finite, loss_and_grads = train_step(state, scale)
        skipped_count += not finite
        return loss_and_grads if finite else run_step()

    assert_training_matches_reference(variant, run_step, lambda: state.params)
    assert skipped_count > 0


def assert_functional_training_matches(
    variant, value_and_grad, params, state, apply_updates
):
    @eqx.filter_jit(donate="all-except-first")
    def train_step(value_and_grad, params, state):
        loss, grads = value_and_grad(params)
        updates, state = variant.make_adam(0.05, 0.5).update(grads, state)
        return apply_updates(params, updates), state, (loss, grads)

    def run_step():
        nonlocal params, state
        params, state, loss_and_grads = train_step(value_and_grad, params, state)
        return loss_and_grads

    assert_training_matches_reference(
        variant, run_step, lambda: eqx.filter(params, eqx.is_inexact_array)
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_haiku_training_matches_reference(variant):
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4])(x)))
    params = model.init(jax.random.key(0), INPUTS)
    value_and_grad = jax.value_and_grad(lambda p: compute_mse(model.apply(p, INPUTS)))
    assert_functional_training_matches(
        variant,
        value_and_grad,
        params,
        variant.make_adam(0.05, 0.5).init(params),
        optax.apply_updates,
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_equinox_training_matches_reference(variant):
    model = eqx.nn.MLP(4, 4, width_size=0, depth=0, key=jax.random.key(0))
    value_and_grad = eqx.filter_value_and_grad(
        lambda m: compute_mse(jax.vmap(m)(INPUTS))
    )
    state = variant.make_adam(0.05, 0.5).init(eqx.filter(model, eqx.is_array))
    assert_functional_training_matches(
        variant, value_and_grad, model, state, eqx.apply_updates
    )


def test_library_imports_no_framework():
    code = "import sys, fcgd_optax; fcgd_optax.fcadam(1).init(1.0); print(*sys.modules)"
    modules = set(run_python("-c", code).split())
    assert "fcgd_optax" in modules
    assert not modules & {"flax", "haiku", "equinox", "orbax"}


def test_float8_supports_linen_haiku_and_equinox_trees():
    tx, key = fcadam(0.1, alpha=0.5, history_dtype="float8"), jax.random.key(0)
    for params in [
        nn.Dense(4).init(key, INPUTS),
        hk.transform(lambda x: hk.Linear(4)(x)).init(key, INPUTS),
        eqx.filter(eqx.nn.MLP(4, 4, width_size=0, depth=0, key=key), eqx.is_array),
    ]:
        grads = jax.tree.map(lambda p: sample_normal(STEP_COUNT, *p.shape), params)
        plain = run_eagerly(tx, jax.tree.leaves(grads))[0]
        assert_close(jax.tree.leaves(run_eagerly(tx, grads)[0]), plain, 0)
