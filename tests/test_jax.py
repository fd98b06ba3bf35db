"""JAX's transformations, compilation and donation."""

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fcgd_optax import fcadam, fcgd, scale_by_fcgd, scale_by_history
from tests import reference
from tests.support.arrays import KERNEL_GRADS, STEP_COUNT, sample_powers_of_two
from tests.support.assertions import assert_close, raises_with_words
from tests.support.runners import (
    parametrize_jit,
    parametrize_platforms,
    run_eagerly,
    run_with_scan,
)
from tests.support.variants import (
    BFLOAT16,
    CHUNKED,
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    compute_expected_sums,
    parametrize_variants,
)

pytestmark = [
    pytest.mark.usefixtures("platform"),
    parametrize_platforms,
    pytest.mark.pairwise,
]

KEY_CONSTRUCTORS = [jnp.asarray, jax.random.key, jax.random.PRNGKey]


@pytest.mark.parametrize("make_key", KEY_CONSTRUCTORS)
def test_vmap_over_keys_alphas_and_learning_rates(make_key):
    seeds, alphas, learning_rates = np.array([[4, 5, 6], [0.2, 0.6, 1], [1, 0.1, 0.01]])
    keys = jax.vmap(make_key)(seeds.astype(np.int32))
    sweep = jax.vmap(lambda k, a, r: run_with_scan(fcgd(r, a, key=k), KERNEL_GRADS)[0])
    for i, updates in enumerate(jax.jit(sweep)(keys, alphas, learning_rates)):
        assert_close(
            updates,
            -learning_rates[i]
            * compute_expected_sums(KERNEL_GRADS, alphas[i], key=int(seeds[i])),
        )


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, CHUNKED, EMA, MULTI_EMA)
def test_vmap_over_gradients_keeps_histories_separate(variant):
    def run_updates(grads):
        return run_with_scan(variant.make_transform(0.5), grads)[0]

    batch = jnp.stack([KERNEL_GRADS, -2 * KERNEL_GRADS[::-1]])
    assert_close(
        jax.vmap(run_updates)(batch),
        np.stack(
            [run_eagerly(variant.make_transform(0.5), grads)[0] for grads in batch]
        ),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-6), ("bfloat16", 4e-3)])
def test_vmap_over_states_at_different_steps(dtype, tolerance):
    tx = scale_by_fcgd(0.5, history_dtype=dtype)
    states = [run_eagerly(tx, KERNEL_GRADS[:t])[1] for t in (3, 17)]
    states = jax.tree.map(lambda *xs: jnp.stack(xs), *states)
    updates, _ = jax.vmap(tx.update)(KERNEL_GRADS[[3, 17]], states)
    assert_close(updates, compute_expected_sums(KERNEL_GRADS, 0.5)[[3, 17]], tolerance)


@parametrize_variants(EXACT, CHUNKED, EMA, MULTI_EMA)
@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_grad_with_respect_to_alpha(variant, alpha):
    def compute_loss(alpha):
        return jnp.sum(
            run_with_scan(variant.make_transform(alpha), KERNEL_GRADS)[0] ** 2
        )

    expected = reference.differentiate(
        lambda alpha: np.sum(variant.compute_expected_sums(KERNEL_GRADS, alpha) ** 2),
        alpha,
    )
    assert_close(jax.grad(compute_loss)(alpha), expected, 1e-4)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_grad_with_respect_to_past_gradients(dtype):
    tx = scale_by_fcgd(0.5, perturb=False, history_dtype=dtype)
    derivatives = jax.grad(lambda grads: run_with_scan(tx, grads)[0][-1])(jnp.ones(11))
    assert_close(derivatives[::-1], reference.compute_weights(0.5), 1e-3)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize("params", [1.0, np.ones(2), jnp.ones(2, jnp.bfloat16)])
@pytest.mark.parametrize("alpha", [0.9, optax.linear_schedule(0.5, 1, 5)])
def test_second_step_is_not_retraced(variant, params, alpha):
    tx = variant.make_transform(alpha)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda s: tx.update(params, s)[1], n=1))
    assert step(step(step(tx.init(params)))).step == 3


def test_eager_injected_steps_compile_once(caplog):
    tx, params = optax.inject_hyperparams(fcadam)(0.1, alpha=0.5), jnp.ones(17)
    state, compiled = tx.init(params), []
    with jax.log_compiles():
        for alpha in (0.5, 0.6, 0.7):
            state.hyperparams["alpha"] = jnp.float32(alpha)
            caplog.clear()
            _, state = tx.update(params, state, params)
            compiled.append("Compiling" in caplog.text)
    assert compiled == [True, False, False]


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_factory_called_under_jit_leaks_no_tracer(variant):
    transforms = []
    jax.jit(lambda: transforms.append(variant.make_transform(0.5)))()
    assert_close(
        run_with_scan(transforms[0], KERNEL_GRADS)[0],
        variant.compute_expected_sums(KERNEL_GRADS, 0.5),
    )


@pytest.mark.parametrize("make_key", KEY_CONSTRUCTORS)
@parametrize_jit
def test_donation_does_not_delete_key_or_params(make_key, maybe_jit):
    key, leaf = make_key(3), jnp.ones(2)
    params, transform = [leaf, leaf], scale_by_fcgd(key=key)
    tx = optax.chain(transform, transform)
    step = jax.jit(tx.update, donate_argnums=1)
    results = []
    for _ in range(2):
        state = maybe_jit(tx.init)(params)
        results.append(step(params, state))
        assert state[0].history[0].is_deleted()
    assert not key.is_deleted()
    assert not leaf.is_deleted()
    chex.assert_trees_all_equal(*results)


def test_scalars_and_numpy_state_work_with_jit_disabled():
    tx = scale_by_fcgd(0.5, perturb=False)
    with jax.disable_jit():
        _, state = tx.update(4.0, tx.init(0.0))
        assert tx.update(1.0, jax.device_get(state))[0] == 2


@pytest.mark.platform_independent
@parametrize_variants(EXACT, BFLOAT16, FLOAT8, CHUNKED, EMA, MULTI_EMA)
def test_export_with_symbolic_shape(variant):
    tx = variant.make_adam(0.1, alpha=0.5)
    grads = jax.ShapeDtypeStruct(
        (STEP_COUNT, *jax.export.symbolic_shape("rows, 12")), jnp.float32
    )
    run_updates = jax.jit(lambda grads: run_with_scan(tx, grads)[0])
    exported = jax.export.export(run_updates, platforms=["cpu", "cuda", "tpu"])(grads)
    for rows in (1, 8):
        grads = sample_powers_of_two(STEP_COUNT, rows, 12)
        assert_close(
            exported.call(grads), variant.compute_expected_adam(grads, 0.5, 0.1)
        )


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_grad_with_respect_to_weights_and_mask(differentiate):
    def compute_last_update(x):
        tx = scale_by_history([x[0], x[1], 2.0], lag_mask=lambda *_: [1, x[2]])
        return run_with_scan(tx, KERNEL_GRADS[:, 0, 0])[0][-1]

    derivatives = jax.jit(differentiate(compute_last_update))(jnp.zeros(3))
    assert_close(derivatives, KERNEL_GRADS[:-4:-1, 0, 0] * [1, 1, 2])


def compute_last_float8_update(alpha, grads):
    return run_with_scan(FLOAT8.make_transform(alpha, perturb=False), grads)[0][-1]


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_float8_rejects_grad_with_respect_to_past_gradients(differentiate):
    with raises_with_words("float8", "bfloat16", "stop_gradient"):
        differentiate(compute_last_float8_update, 1)(0.5, jnp.ones(11))


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_float8_grad_with_respect_to_alpha_is_exact(differentiate):
    def compute_with_stop_gradient(a):
        return compute_last_float8_update(
            a, jax.lax.stop_gradient(2 * a * jnp.ones(11))
        )

    expected = reference.differentiate(
        lambda a: reference.compute_weights(a).sum(), 0.5
    )
    assert_close(differentiate(compute_with_stop_gradient)(0.5), expected)
