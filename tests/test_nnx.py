"""Flax NNX: training, and its sharding metadata."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.nnx import bridge
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import convert_state, fcadam, past_gradients, state_shardings
from tests.support.arrays import KERNEL_GRADS
from tests.support.assertions import assert_close, raises_with_words
from tests.support.sharding import (
    assert_has_param_sharding,
    make_mesh,
    parametrize_axis_types,
)
from tests.support.training import (
    INPUTS,
    assert_kernel_trained,
    assert_training_matches_reference,
    compute_mse,
)
from tests.support.variants import (
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    parametrize_variants,
)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_training_matches_reference(variant):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.tanh)
    optimizer = nnx.Optimizer(model, variant.make_adam(0.05, 0.5), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: compute_mse(m(INPUTS)))(model)
        optimizer.update(model, grads)
        return loss, grads

    assert_training_matches_reference(
        variant,
        lambda: train_step(model, optimizer),
        lambda: nnx.state(model, nnx.Param),
    )


@parametrize_variants(EXACT, FLOAT8, EMA, MULTI_EMA)
@parametrize_axis_types
def test_state_has_partitioning_of_params(variant, axis_type):
    mesh, eye = make_mesh(axis_type), np.eye(4, dtype=np.float32)
    init = nnx.with_partitioning(nnx.initializers.normal(), (None, "y"))

    def create_model_and_optimizer():
        model = nnx.Linear(4, 8, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(
            model, variant.make_adam(0.1, alpha=0.5), wrt=nnx.Param
        )
        state = nnx.state((model, optimizer))
        shardings = nnx.get_named_sharding(state, mesh)
        apply_sharding = (
            jax.lax.with_sharding_constraint if axis_type == "Auto" else jax.device_put
        )
        nnx.update((model, optimizer), apply_sharding(state, shardings))
        return model, optimizer

    @nnx.jit
    def train_step(model, optimizer, g):
        optimizer.update(model, nnx.grad(lambda m: jnp.sum(g * m(eye)))(model))

    with jax.set_mesh(mesh):
        model, optimizer = (
            nnx.jit(create_model_and_optimizer)
            if axis_type == "Auto"
            else create_model_and_optimizer
        )()
        start = np.array(model.kernel[...])
        for grad in KERNEL_GRADS:
            train_step(model, optimizer, grad)
    (stored,) = jax.tree.leaves(variant.get_stored(optimizer.opt_state[0]))
    assert_has_param_sharding(stored, mesh, P(None, "y"))
    assert_kernel_trained(variant, start, *jax.tree.leaves(nnx.state(model)))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_boxed_state_works_without_nnx_optimizer(variant):
    init = nnx.with_partitioning(nnx.initializers.normal(), (None, "y"))
    tx = variant.make_adam(0.1, alpha=0.5)
    with jax.set_mesh(make_mesh()):
        model = nnx.Linear(4, 8, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        params = nnx.state(model)
        start, state = jax.tree.leaves(params)[0], tx.init(params)
        for grad in KERNEL_GRADS:
            updates, state = tx.update(
                jax.tree.structure(params).unflatten([grad]), state
            )
            params = optax.apply_updates(params, updates)
    assert_kernel_trained(variant, np.array(start), *jax.tree.leaves(params))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize(
    "kind", [tuple, lambda n: P(*n), lambda n: NamedSharding(make_mesh(), P(*n))]
)
def test_optimizer_sharding_metadata_applies_to_state(variant, kind):
    mesh = make_mesh()
    names = {"optimizer_sharding": kind(("x", "y")), "mesh": mesh}
    model = nnx.Linear(4, 8, kernel_metadata=names, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, variant.make_adam(0.1), wrt=nnx.Param)
    assert_has_param_sharding(
        variant.get_stored(optimizer.opt_state[0])["kernel"].get_value(),
        mesh,
        P("x", "y"),
    )
    assert model.kernel.optimizer_sharding == names["optimizer_sharding"]


@pytest.mark.parametrize("with_layout", [False, True])
def test_buffer_axis_preserves_memory_kind_and_layout(with_layout):
    from jax.experimental.layout import Format, Layout

    def make_placement(spec, order):
        sharding = NamedSharding(make_mesh(), spec, memory_kind="pinned_host")
        return Format(Layout(order), sharding) if with_layout else sharding

    param = nnx.Param(
        jnp.ones((4, 8)), optimizer_sharding=make_placement(P("x"), (1, 0))
    )
    stored = fcadam(0.1).init(param)[0].history
    assert stored.optimizer_sharding == make_placement(P(None, "x"), (0, 2, 1))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_state_has_partitioning_of_bridged_model(variant):
    mesh, tx = make_mesh(), variant.make_adam(0.1)
    init = nnx.with_partitioning(nnx.initializers.normal(), ("x", "y"))
    model = bridge.to_linen(nnx.Linear, 4, 8, kernel_init=init)
    with jax.set_mesh(mesh):
        params = model.init(jax.random.key(0), INPUTS)["params"]
        shardings = nn.get_sharding(tx.init(params), mesh)
        state = jax.jit(tx.init, out_shardings=shardings)(params)
        _, state = jax.jit(tx.update)(params, state)
    assert_has_param_sharding(
        variant.get_stored(state[0])["kernel"].value, mesh, P("x", "y")
    )


@pytest.mark.parametrize("dtypes", [(None, "float8"), ("float8", None)], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        {"ref": False},
        {"ref": True},
        {"hijax": True},
        {"ref": True, "hijax": True},
    ],
    ids=str,
)
def test_state_utilities_support_each_variable_type(kind, dtypes):
    def make_constant_model(value):
        fill = nnx.initializers.constant(value)
        return nnx.Linear(4, 4, kernel_init=fill, bias_init=fill, rngs=nnx.Rngs(0))

    def get_past_gradient_means(optimizer):
        leaves = jax.tree.leaves(past_gradients(optimizer.opt_state))
        return {tuple(x[:3].reshape(3, -1).mean(axis=1).tolist()) for x in leaves}

    def get_structure_and_types(state):
        return jax.tree.structure(state), list(map(type, jax.tree.leaves(state)))

    tx = fcadam(0.1, history_dtype=dtypes[0])
    new_tx = fcadam(0.1, memory_size=3, history_dtype=dtypes[1])
    with nnx.var_defaults(**kind):
        model = make_constant_model(0)
        old, new = (nnx.Optimizer(model, x, wrt=nnx.Param) for x in (tx, new_tx))
        old.update(model, make_constant_model(1))
        converted = convert_state(old.opt_state, new.opt_state)
        # Otherwise its checkpoint could not be restored onto a fresh optimizer.
        assert get_structure_and_types(converted) == get_structure_and_types(
            new.opt_state
        )
        new.opt_state = converted
        new.update(model, make_constant_model(2))
        assert (get_past_gradient_means(old), get_past_gradient_means(new)) == (
            {(1, 0, 0)},
            {(2, 1, 0)},
        )
        assert old.opt_state[0].step[...] == old.opt_state[1][0].count[...] == 1
        shardings = state_shardings(tx, nnx.state(model, nnx.Param))
    assert len(jax.tree.leaves(shardings)) == len(jax.tree.leaves(old.opt_state))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_state_shardings_match_state_of_variables(variant):
    tx, params = variant.make_adam(0.1), nnx.state(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    state = jax.jit(tx.init, out_shardings=state_shardings(tx, params))(params)
    assert jax.jit(tx.update)(params, state)[1][0].step == 1


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_optimizer_update_passes_alpha(variant):
    model = nnx.Linear(4, 8, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, variant.make_sgd(1.0, None), wrt=nnx.Param)
    start, alphas = np.array(model.kernel[...]), np.linspace(0.1, 1, len(KERNEL_GRADS))

    @nnx.jit
    def train_step(model, optimizer, g, alpha):
        grads = nnx.grad(lambda m: jnp.sum(g * m.kernel[...]))(model)
        optimizer.update(model, grads, alpha=alpha)

    for grad, alpha in zip(KERNEL_GRADS, alphas, strict=True):
        train_step(model, optimizer, grad, alpha)
    assert_close(
        model.kernel[...],
        start - variant.compute_expected_sums(KERNEL_GRADS, alphas).sum(0),
    )


def test_state_utilities_reject_nnx_state_with_a_working_remedy():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer, restored = (
        nnx.Optimizer(model, fcadam(0.1), wrt=nnx.Param) for _ in range(2)
    )
    optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    state = nnx.state(optimizer)
    with raises_with_words("State", "nnx.update(optimizer, state)", "opt_state"):
        past_gradients(state)
    with raises_with_words("like", "nnx.update(optimizer, state)", "opt_state"):
        convert_state(optimizer.opt_state, state)
    nnx.update(restored, state)
    assert past_gradients(restored.opt_state)["kernel"][0].all()


@parametrize_variants(EMA, MULTI_EMA)
@pytest.mark.parametrize(
    "variable_options",
    [
        {"ref": False},
        {"ref": True},
        {"hijax": True},
    ],
    ids=str,
)
def test_optimizer_converts_to_emas_but_not_back(variable_options, variant):
    with nnx.var_defaults(**variable_options):
        model, grads = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        exact, from_start, ema = (
            nnx.Optimizer(model, tx, wrt=nnx.Param)
            for tx in (fcadam(0.1), *[variant.make_adam(0.1, 0.5)] * 2)
        )
        exact.update(model, grads)
        from_start.update(model, grads)
        whole = convert_state(exact, like=ema)
        assert jax.tree.structure(whole) == jax.tree.structure(ema)
        ema.opt_state = convert_state(exact.opt_state, like=ema.opt_state)
        for optimizer in (from_start, ema, whole):
            optimizer.update(model, grads)
        expected, *actual = (
            [leaf[...] for leaf in jax.tree.leaves(optimizer.opt_state[0])]
            for optimizer in (from_start, ema, whole)
        )
        assert_close(actual, [expected, expected])
        assert (exact.step[...], exact.opt_state[0].step[...]) == (1, 1)
        assert whole.step[...] == 2
        with raises_with_words("opt_state", "cannot be recovered"):
            convert_state(ema.opt_state, like=exact.opt_state)


def test_state_of_another_memory_size_is_rejected_after_nnx_update():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer, saved = (
        nnx.Optimizer(model, fcadam(0.1, history="ema", memory_size=n), wrt=nnx.Param)
        for n in (1000, 200)
    )
    nnx.update(optimizer, nnx.state(saved))
    with raises_with_words("one memory_size", "memory_size_200", "nnx.update"):
        optimizer.update(model, nnx.state(model))
    with raises_with_words("one memory_size", "memory_size_200"):
        convert_state(optimizer, like=saved)
