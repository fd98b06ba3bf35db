"""`optax.flatten` around the optimizers, as the manual uses it for small leaves."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import fcadam, fcadamw, past_gradients, scale_by_fcgd
from tests.support.arrays import STEP_COUNT, index_tree, sample_normal
from tests.support.assertions import assert_close
from tests.support.runners import run_with_scan
from tests.support.sharding import COLLECTIVE, make_mesh
from tests.support.variants import BFLOAT16, EXACT, MULTI_EMA, parametrize_variants

GRADS = {
    "kernel": sample_normal(STEP_COUNT, 4, 8),
    "bias": sample_normal(STEP_COUNT, 8, seed=1),
    "gain": sample_normal(STEP_COUNT, seed=2),
}


def flatten_small_leaves(tx):
    def label_leaves(params):
        return jax.tree.map(lambda p: "small" if p.size < 16 else "large", params)

    return optax.partition({"small": optax.flatten(tx), "large": tx}, label_leaves)


def clip_before(tx):
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def select_matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


parametrize_recipes = pytest.mark.parametrize(
    "flatten", [optax.flatten, flatten_small_leaves], ids=["all", "small"]
)


@parametrize_variants(EXACT, BFLOAT16, MULTI_EMA)
@parametrize_recipes
def test_flattening_preserves_updates(variant, flatten):
    tx = variant.make_adam(0.1, 0.5)
    expected, _ = run_with_scan(clip_before(tx), GRADS)
    actual, _ = run_with_scan(clip_before(flatten(tx)), GRADS)
    assert_close(actual, expected)


@parametrize_recipes
def test_flattening_preserves_nnx_training(flatten):
    def train_model(tx):
        model = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, clip_before(tx), wrt=nnx.Param)

        @nnx.jit(donate_argnums=(0, 1))
        def run_step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model))

        for x in sample_normal(12, 5, 4):
            run_step(model, optimizer, x)
        return jax.tree.leaves(nnx.state(model))

    tx = fcadam(0.1, alpha=0.5)
    assert_close(train_model(flatten(tx)), train_model(tx))


@parametrize_recipes
def test_flattening_forwards_alpha(flatten):
    def run_two_updates(tx, **extra_args):
        state = tx.init(index_tree(GRADS, 0))
        _, state = tx.update(index_tree(GRADS, 0), state, **extra_args)
        return tx.update(index_tree(GRADS, 1), state, **extra_args)[0]

    actual = run_two_updates(flatten(scale_by_fcgd(None, perturb=False)), alpha=0.5)
    assert_close(actual, run_two_updates(scale_by_fcgd(0.5, perturb=False)))


def test_weight_decay_mask_must_be_outside_flatten():
    adamw = fcadamw(0.1, weight_decay=0.5, mask=select_matrices)
    without_decay, _ = run_with_scan(fcadam(0.1), GRADS)
    assert_close(run_with_scan(optax.flatten(adamw), GRADS)[0], without_decay)

    tx = optax.chain(
        optax.flatten(optax.chain(scale_by_fcgd(), optax.scale_by_adam())),
        optax.add_decayed_weights(0.5, mask=select_matrices),
        optax.scale_by_learning_rate(0.1),
    )
    expected, _ = run_with_scan(adamw, GRADS)
    assert_close(run_with_scan(tx, GRADS)[0], expected)
    assert_close(run_with_scan(flatten_small_leaves(adamw), GRADS)[0], expected)


def test_flattened_leaves_share_one_float8_scale():
    def store_gradients(tx):
        grads = [np.float32([1]), np.float32([2**-29]), np.float32([2**-33])]
        state = tx.update(grads, tx.init(grads))[1]
        return np.concatenate([x[0] for x in jax.tree.leaves(past_gradients(state))])

    tx = scale_by_fcgd(history_dtype="float8")
    assert store_gradients(tx).tolist() == [1, 2**-29, 2**-33]
    assert store_gradients(optax.flatten(tx)).tolist() == [1, 2**-29, 0]


def test_only_flattening_sharded_leaves_adds_collectives():
    def has_collectives(tx):
        mesh = make_mesh()
        shardings = {"kernel": P(None, "x"), "bias": P(), "gain": P()}
        grads = {
            name: jax.device_put(GRADS[name][0], NamedSharding(mesh, spec))
            for name, spec in shardings.items()
        }
        compiled = jax.jit(tx.update).lower(grads, tx.init(grads)).compile()
        return bool(COLLECTIVE.search(compiled.as_text()))

    assert has_collectives(optax.flatten(fcadam(0.1)))
    assert not has_collectives(flatten_small_leaves(fcadam(0.1)))
