"""On four devices, the state has its parameter's sharding and the same results."""

import contextlib
import functools
import re

import chex
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import (
    convert_state,
    drop_one_lag,
    fcadam,
    gl_weights,
    past_gradients,
    scale_by_fcgd,
    scale_by_history,
    state_shardings,
)
from tests import reference
from tests.support.arrays import (
    KERNEL_GRADS,
    STEP_COUNT,
    index_tree,
    sample_normal,
    sample_powers_of_two,
    stack_trees,
)
from tests.support.assertions import assert_close, raises_with_words
from tests.support.checkpoints import restore_with_orbax, save_with_orbax
from tests.support.runners import (
    parametrize_jit,
    parametrize_platforms,
    run_eagerly,
    run_with_loop,
    run_with_scan,
)
from tests.support.sharding import (
    COLLECTIVE,
    assert_has_param_sharding,
    make_mesh,
    parametrize_axis_types,
)
from tests.support.training import assert_kernel_trained
from tests.support.variants import (
    BFLOAT16,
    CHUNKED,
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    EmaVariant,
    parametrize_variants,
)

pytestmark = [
    pytest.mark.usefixtures("platform"),
    parametrize_platforms,
    pytest.mark.pairwise,
]

SPECS = {"rows": P("x"), "columns": P(None, "y"), "both": P("y", "x"), "whole": P()}
GRADS = {name: sample_normal(STEP_COUNT, 4, 8, seed=i) for i, name in enumerate(SPECS)}
# Each leaf has its own kernels to compile. One sharded leaf and one replicated leaf
# suffice for a test that does not compare partition specs.
TWO_LEAF_GRADS = {name: GRADS[name] for name in ("both", "whole")}


def shard_tree(tree, mesh):
    return {k: jax.device_put(tree[k], NamedSharding(mesh, SPECS[k])) for k in tree}


@parametrize_variants(EXACT, BFLOAT16, CHUNKED, EMA, MULTI_EMA)
@parametrize_axis_types
@parametrize_jit
def test_state_has_sharding_of_params(variant, axis_type, maybe_jit):
    mesh, tx = make_mesh(axis_type), variant.make_adam(0.1, alpha=0.5)
    params = shard_tree(index_tree(GRADS, 0), mesh)
    expected = variant.compute_expected_adam(GRADS, 0.5, 0.1)
    with jax.set_mesh(mesh):
        first = maybe_jit(tx.init)(params)
        step = jax.jit(tx.update)
        updates, last = run_with_loop(
            lambda g, s: step(shard_tree(g, mesh), s), GRADS, first
        )
        assert not COLLECTIVE.search(step.lower(params, last).compile().as_text())
    for name, spec in SPECS.items():
        assert_has_param_sharding(variant.get_stored(first[0])[name], mesh, spec)
        assert_has_param_sharding(variant.get_stored(last[0])[name], mesh, spec)
    assert_close(updates, expected, 1e-2 if variant.is_low_precision else 2e-5)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_axis_types
@parametrize_jit
def test_no_mesh_context_is_needed(variant, axis_type, maybe_jit):
    mesh, tx = make_mesh(axis_type), variant.make_transform(0.5)
    state = maybe_jit(tx.init)(shard_tree(index_tree(TWO_LEAF_GRADS, 0), mesh))
    step = maybe_jit(tx.update)
    updates, state = run_with_loop(
        lambda g, s: step(shard_tree(g, mesh), s), TWO_LEAF_GRADS, state
    )
    assert_has_param_sharding(variant.get_stored(state)["both"], mesh, SPECS["both"])
    assert_close(updates, variant.compute_expected_sums(TWO_LEAF_GRADS, 0.5))


@pytest.mark.platform_independent
def test_infinite_parameters_start_with_an_empty_history():
    assert not scale_by_fcgd().init(jnp.array([np.inf, np.nan])).history.any()


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_explicit_types_agree_between_init_and_update(variant):
    mesh, tx = make_mesh("Explicit"), variant.make_adam(0.1)
    with jax.set_mesh(mesh):
        params = optax.tree.cast(
            shard_tree(index_tree(TWO_LEAF_GRADS, 0), mesh), jnp.bfloat16
        )
        first = tx.init(params)
        states = [first, jax.jit(tx.init)(params), tx.update(params, first)[1]]
        states.append(jax.jit(tx.update)(params, first)[1])
    types = [jax.tree.map(jax.typeof, state) for state in states]
    assert types == [types[0]] * 4


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize(("state_spec", "grad_spec"), [(P("x"), P()), (P(), P("x"))])
def test_explicit_sharding_of_gradients_may_differ_from_state(
    variant, state_spec, grad_spec
):
    mesh, tx, grads = make_mesh("Explicit"), variant.make_transform(0.5), KERNEL_GRADS
    expected = variant.compute_expected_sums(grads, 0.5)

    def shard_array(x, spec):
        return jax.device_put(x, NamedSharding(mesh, spec))

    with jax.set_mesh(mesh):
        state = tx.init(shard_array(grads[0], state_spec))
        updates, state = run_with_loop(
            lambda g, s: tx.update(shard_array(g, grad_spec), s), grads, state
        )
    assert_has_param_sharding(variant.get_stored(state), mesh, P("x"))
    assert_close(updates, expected)


@parametrize_variants(EXACT, FLOAT8, EMA, MULTI_EMA)
@pytest.mark.parametrize("box", [nn.with_partitioning, nn.with_logical_partitioning])
def test_state_has_linen_partitioning_of_params(variant, box):
    mesh, eye = make_mesh(), np.eye(4, dtype=np.float32)
    model = nn.Dense(8, kernel_init=box(nn.initializers.normal(), ("x", "y")))
    tx = variant.make_adam(0.1, alpha=0.5)

    def create_state():
        params = model.init(jax.random.key(0), eye)["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    def train_step(state, g):
        grads = jax.grad(lambda p: jnp.sum(g * model.apply({"params": p}, eye)))
        return state.apply_gradients(grads=grads(state.params))

    shardings = nn.get_sharding(jax.eval_shape(create_state), mesh)
    state = jax.jit(create_state, out_shardings=shardings)()
    step = jax.jit(train_step, in_shardings=(shardings, None), out_shardings=shardings)
    start = np.array(state.params["kernel"].value)
    for grad in KERNEL_GRADS:
        state = step(state, grad)
    assert_has_param_sharding(
        variant.get_stored(state.opt_state[0])["kernel"].value, mesh, P("x", "y")
    )
    assert_kernel_trained(variant, start, state.params["kernel"].value)


@parametrize_variants(EXACT, BFLOAT16, EMA, MULTI_EMA)
@pytest.mark.parametrize("mapper", ["pmap", "shard_map"])
def test_replicas_stay_identical(variant, mapper):
    tx, grads = variant.make_adam(0.1, alpha=0.5), sample_normal(STEP_COUNT, 4, 3)

    def update(grad, state):
        return tx.update(jax.lax.pmean(grad, "x"), state)

    def update_shard(grad, state):
        return index_tree(update(*index_tree((grad, state), 0)), None)

    if mapper == "pmap":
        step = jax.pmap(update, "x", devices=jax.devices("cpu"))
    else:
        specs = {"in_specs": P("x"), "out_specs": P("x")}
        step = jax.jit(
            jax.shard_map(update_shard, mesh=make_mesh(shape=(4, 1)), **specs)
        )
    states = jax.tree.map(lambda x: np.stack([x] * 4), tx.init(grads[0, 0]))
    updates, states = run_with_loop(step, grads, states)
    states = jax.device_get(states)
    chex.assert_trees_all_equal(
        *((updates[:, i], index_tree(states, i)) for i in range(4))
    )
    assert_close(
        updates[:, 0],
        variant.compute_expected_adam(grads.mean(axis=1), 0.5, 0.1),
        1e-2 if variant.is_low_precision else 2e-5,
    )


@parametrize_variants(EXACT, CHUNKED, EMA, MULTI_EMA)
def test_sharded_parameters_under_shard_map(variant):
    tx, grads = variant.make_transform(0.5), KERNEL_GRADS
    run_updates = jax.shard_map(
        lambda grads: run_with_scan(tx, grads)[0],
        mesh=make_mesh(),
        in_specs=P(None, "x", "y"),
        out_specs=P(None, "x", "y"),
    )
    assert_close(jax.jit(run_updates)(grads), variant.compute_expected_sums(grads, 0.5))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_checkpoint_from_four_devices_resumes_on_two(variant, tmp_path):
    four_device_mesh, two_device_mesh = make_mesh(), make_mesh(shape=(2, 1))
    tx, grads = variant.make_adam(0.1, alpha=0.5), TWO_LEAF_GRADS
    step = jax.jit(tx.update)

    def run_updates(mesh, steps, state=None):
        state = state or tx.init(shard_tree(index_tree(grads, 0), mesh))
        return run_with_loop(
            lambda g, s: step(shard_tree(g, mesh), s), index_tree(grads, steps), state
        )

    _, state = run_updates(four_device_mesh, slice(15))
    save_with_orbax(tmp_path / "state", state)
    _, like = run_updates(two_device_mesh, slice(1))
    restored = restore_with_orbax(tmp_path / "state", like)
    assert_has_param_sharding(
        variant.get_stored(restored[0])["both"], two_device_mesh, SPECS["both"]
    )
    updates, _ = run_updates(two_device_mesh, slice(15, None), restored)
    expected = variant.compute_expected_adam(grads, 0.5, 0.1)
    assert_close(updates, index_tree(expected, slice(15, None)))


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, EMA, MULTI_EMA)
@parametrize_jit
def test_restored_state_takes_sharding_of_gradients(variant, maybe_jit):
    mesh, tx = make_mesh("Explicit"), variant.make_adam(0.1)
    expected, state = (
        run_eagerly(tx, TWO_LEAF_GRADS)[0],
        run_eagerly(tx, index_tree(TWO_LEAF_GRADS, slice(15)))[1],
    )
    with jax.set_mesh(mesh):
        like = tx.init(shard_tree(index_tree(TWO_LEAF_GRADS, 0), mesh))
        state = flax.serialization.from_bytes(like, flax.serialization.to_bytes(state))
        step = maybe_jit(tx.update)
        updates, state = step(shard_tree(index_tree(TWO_LEAF_GRADS, 15), mesh), state)
    assert_close(updates, index_tree(expected, 15))
    for name in TWO_LEAF_GRADS:
        assert_has_param_sharding(variant.get_stored(state[0])[name], mesh, SPECS[name])


@parametrize_variants(EXACT, BFLOAT16, EMA, MULTI_EMA)
@parametrize_axis_types
def test_replicated_state_takes_sharding_of_gradients(variant, axis_type):
    mesh, tx = make_mesh(axis_type), variant.make_adam(0.1)
    grad = jax.device_put(KERNEL_GRADS[0], NamedSharding(mesh, P("x")))
    state = jax.device_get(tx.init(grad))
    if axis_type == "Explicit":
        state = jax.device_put(state, NamedSharding(mesh, P()))
    step = jax.jit(tx.update)
    _, new = step(grad, state)
    assert_has_param_sharding(
        variant.get_stored(new[0]), mesh, new[1][0].mu.sharding.spec
    )
    assert not COLLECTIVE.search(step.lower(grad, state).compile().as_text())


@parametrize_axis_types
@parametrize_jit
def test_float8_adds_only_scalar_collectives(axis_type, maybe_jit):
    mesh, tx = make_mesh(axis_type), fcadam(0.1, alpha=0.5, history_dtype="float8")
    params, expected = (
        shard_tree(index_tree(GRADS, 0), mesh),
        run_eagerly(tx, GRADS)[0],
    )
    with jax.set_mesh(mesh):
        step, state = jax.jit(tx.update), maybe_jit(tx.init)(params)
        updates, state = run_with_loop(
            lambda g, s: step(shard_tree(g, mesh), s), GRADS, state
        )
        program = step.lower(params, state).compile().as_text()
    results = re.findall(rf"= (.*?) (?:{COLLECTIVE.pattern})[a-z-]*\(", program)
    shapes = re.findall(r"\[(.*?)\]", "".join(results))
    assert set(shapes) == {""}
    assert len(shapes) <= 2 * len(SPECS)  # XLA may reduce one mesh axis at a time.
    assert_close(updates, expected)
    assert_has_param_sharding(state[0].history["both"], mesh, SPECS["both"])


def test_shards_share_a_scale_under_shard_map():
    mesh, tx = make_mesh(), scale_by_fcgd(0.5, history_dtype="float8")
    param = jax.device_put(KERNEL_GRADS[0], NamedSharding(mesh, P("x", "y")))
    specs = P("x", "y"), jax.tree.map(lambda s: s.spec, state_shardings(tx, param))
    step = jax.jit(jax.shard_map(tx.update, mesh=mesh, in_specs=specs, out_specs=specs))
    assert_close(
        run_with_loop(step, KERNEL_GRADS, tx.init(param)),
        run_eagerly(tx, KERNEL_GRADS),
    )


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, CHUNKED, EMA, MULTI_EMA)
def test_vmap_over_states_sharded_on_an_explicit_mesh(variant):
    tx, grads = variant.make_transform(0.5), KERNEL_GRADS
    states = stack_trees([run_eagerly(tx, grads[:t])[1] for t in (3, 17)])
    expected = run_eagerly(tx, grads)[0][np.array([3, 17])]
    with jax.set_mesh(make_mesh("Explicit")):
        batch = jax.device_put((grads[[3, 17]], states), P("x"))
        updates, states = jax.jit(jax.vmap(tx.update))(*batch)
    assert_close(updates, expected)
    assert variant.get_stored(states).sharding.spec[0] == "x"


@parametrize_variants(EXACT, BFLOAT16, EMA, MULTI_EMA)
@pytest.mark.parametrize("varies", ["gradient", "alpha"])
def test_replicated_state_under_shard_map(variant, varies):
    grads, alphas = sample_normal(STEP_COUNT, 4, 3), np.float32([0.2, 0.4, 0.6, 0.8])
    factory = variant.make_transform
    _, state = run_eagerly(factory(), grads[:-1, :1])

    def update(grad, alpha, state):
        return factory(alpha[0]).update(grad, state)[0]

    specs = (P("x"), P(), P()) if varies == "gradient" else (P(), P("x"), P())
    args = (grads[-1], alphas[:1]) if varies == "gradient" else (grads[-1, :1], alphas)
    mapped = jax.shard_map(
        update, mesh=make_mesh(shape=(4, 1)), in_specs=specs, out_specs=P("x")
    )
    expected = [update(*(x[i % len(x)][None] for x in args), state) for i in range(4)]
    assert_close(jax.jit(mapped)(*args, state), np.concatenate(expected))


@pytest.mark.platform_independent
@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_axis_types
def test_init_uses_memory_kind_of_params(variant, axis_type):
    host = NamedSharding(make_mesh(axis_type), P("x"), memory_kind="pinned_host")
    state = variant.make_transform().init(jax.device_put(KERNEL_GRADS[0], host))
    assert variant.get_stored(state).sharding.memory_kind == "pinned_host"


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, CHUNKED, EMA, MULTI_EMA)
@parametrize_axis_types
@parametrize_jit
def test_state_stays_in_host_memory(variant, axis_type, maybe_jit):
    mesh, tx = make_mesh(axis_type), variant.make_adam(0.1, alpha=0.5)
    grads = KERNEL_GRADS[:3]
    host = NamedSharding(mesh, P("x"), memory_kind="pinned_host")
    state = tx.init(jax.device_put(grads[0], host))
    step = maybe_jit(tx.update)
    updates, state = run_with_loop(
        lambda g, s: step(jax.device_put(g, host), s), grads, state
    )
    assert_close(updates, run_eagerly(tx, grads)[0])
    assert_has_param_sharding(
        variant.get_stored(state[0]), mesh, P("x"), memory_kind="pinned_host"
    )
    if not isinstance(variant, EmaVariant):
        converted = convert_state(state, state)[0].history
        assert_has_param_sharding(converted, mesh, P("x"), memory_kind="pinned_host")
        assert_close(past_gradients(state), past_gradients(run_eagerly(tx, grads)[1]))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_jit
def test_state_has_same_reduced_axes_as_momentum(variant, maybe_jit):
    tx, spec = (
        variant.make_sgd(0.1, alpha=0.5, momentum=0.0),
        P("x", None, reduced={"y"}),
    )
    with jax.set_mesh(make_mesh("Explicit")):
        state = maybe_jit(tx.init)(jax.device_put(KERNEL_GRADS[0], spec))
        assert (
            variant.get_stored(state[0]).sharding.spec.reduced
            == state[1][0].trace.sharding.spec.reduced
        )
        step = maybe_jit(tx.update)
        updates, state = run_with_loop(
            lambda g, s: step(jax.device_put(g, spec), s), KERNEL_GRADS, state
        )
    assert (
        variant.get_stored(state[0]).sharding.spec.reduced
        == state[1][0].trace.sharding.spec.reduced
    )
    assert_close(updates, -0.1 * variant.compute_expected_sums(KERNEL_GRADS, 0.5))


@pytest.mark.version_sensitive
@parametrize_variants(EXACT, BFLOAT16, FLOAT8, EMA, MULTI_EMA)
@parametrize_axis_types
@pytest.mark.parametrize("in_context", [False, True])
def test_zero_1_has_same_collectives_as_adam(variant, in_context, axis_type):
    mesh = make_mesh(axis_type, (4, 1))
    replicated, sharded = NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))
    param = jax.device_put(np.ones((512, 512), np.float32), replicated)

    def compile_step(tx):
        def run_step(param, state, grad):
            update, state = tx.update(grad, state)
            return optax.apply_updates(param, update), state

        sharded_param = jax.ShapeDtypeStruct(param.shape, param.dtype, sharding=sharded)
        shardings = state_shardings(tx, sharded_param)
        state = jax.jit(tx.init, out_shardings=shardings)(param)
        step = jax.jit(
            run_step, out_shardings=(replicated, shardings), donate_argnums=(0, 1)
        )
        with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
            return step.lower(param, state, param).compile()

    def get_collective_shapes(program):
        pattern = rf"= \w+\[(.*?)\]\S* (?:{COLLECTIVE.pattern})[a-z-]*\("
        return [shape for shape in re.findall(pattern, program.as_text()) if shape]

    candidate = compile_step(variant.make_adam(0.1))
    assert (
        get_collective_shapes(candidate)
        == get_collective_shapes(compile_step(optax.adam(0.1)))
        == ["512,512"]
    )


DELAY = scale_by_history([0, 1], history_dtype="float8")
WIDE_RANGE = np.float32([1, 1, 1, 2**40])


def update_twice(grad):
    _, state = DELAY.update(grad, DELAY.init(grad))
    return DELAY.update(grad, state)[0]


def shard_map_over_devices(function, **options):
    mesh = make_mesh(shape=(4, 1))
    return jax.shard_map(
        function, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **options
    )


def pmap_over_devices(function):
    return jax.pmap(function, devices=jax.devices("cpu"))


@pytest.mark.parametrize(
    "mapper", [jax.vmap, pmap_over_devices, shard_map_over_devices]
)
def test_independent_runs_keep_their_own_scales(mapper):
    np.testing.assert_array_equal(mapper(update_twice)(WIDE_RANGE), WIDE_RANGE)


def test_runs_from_replicated_state_keep_their_own_scales():
    def run_updates(grad):
        _, state = DELAY.update(grad, DELAY.init(jnp.zeros(1)))
        return DELAY.update(grad, state)[0]

    np.testing.assert_array_equal(
        shard_map_over_devices(run_updates)(WIDE_RANGE), WIDE_RANGE
    )


@pytest.mark.platform_independent
@parametrize_jit
def test_float8_is_rejected_in_shard_map_without_check_vma(maybe_jit):
    with raises_with_words("float8", "check_vma=True", "bfloat16"):
        shard_map_over_devices(maybe_jit(update_twice), check_vma=False)(WIDE_RANGE)


def test_none_gradient_under_shard_map():
    mesh, specs = make_mesh(), jax.tree.map(lambda _: P(), DELAY.init(WIDE_RANGE))
    specs = specs._replace(history=P(None, "x"))

    def update_without_gradient(state):
        return DELAY.update(None, state)[1]

    _, state = DELAY.update(WIDE_RANGE, DELAY.init(WIDE_RANGE))
    state = jax.shard_map(
        update_without_gradient, mesh=mesh, in_specs=(specs,), out_specs=specs
    )(state)
    assert not past_gradients(state).any()


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, CHUNKED, EMA, MULTI_EMA)
def test_grad_with_respect_to_alpha_through_shard_map(variant):
    grads = abs(sample_powers_of_two(4, STEP_COUNT))

    def compute_loss(alpha):
        def run_updates(grads):
            return run_with_scan(variant.make_transform(alpha), grads.T)[0].T

        return shard_map_over_devices(run_updates)(grads).sum()

    expected = reference.differentiate(
        lambda alpha: variant.compute_expected_sums(grads.T, alpha).sum(), 0.5
    )
    assert_close(jax.jit(jax.grad(compute_loss))(0.5), expected)


@pytest.mark.parametrize(
    ("variant", "masked_by"),
    [(x, "itself") for x in (EXACT, BFLOAT16, FLOAT8, CHUNKED, EMA, MULTI_EMA)]
    + [(EXACT, "lag_mask")],
    ids=str,
)
def test_grad_of_vmap_on_explicit_mesh(variant, masked_by):
    def compute_second_update(alpha, key, grad):
        tx = variant.make_transform(alpha, key=key)
        if masked_by == "lag_mask":
            tx = scale_by_history(gl_weights(alpha), lag_mask=drop_one_lag, key=key)
        return tx.update(grad, tx.update(grad, tx.init(grad))[1])[0]

    def compute_loss(alphas, keys, grads):
        updates = jax.vmap(compute_second_update, (0, 0, 1))(alphas, keys, grads)
        return jnp.sum(updates**2)

    def compute_expected_gain(alpha, key):
        return variant.compute_expected_sums(np.ones(2), alpha, key=int(key))[1]

    alphas, keys = np.float32([0.2, 0.6]), np.int32([1, 2])
    grads = sample_powers_of_two(4, 2, 8)
    # Float8 is differentiable only in alpha.
    argnums = [0] if variant is FLOAT8 else [0, 2]
    with jax.set_mesh(make_mesh("Explicit")):
        args = jax.device_put((alphas, keys, grads), (P("x"), P("x"), P("y", "x")))
        derivatives = jax.device_get(jax.jit(jax.grad(compute_loss, argnums))(*args))

    for run_index, (alpha, key) in enumerate(zip(alphas, keys, strict=True)):
        # The second update is `gain * grad`.
        compute_gain = functools.partial(compute_expected_gain, key=key)
        gain, grad = compute_gain(alpha), grads[:, run_index]
        assert gain > 1
        expected = 2 * gain * reference.differentiate(compute_gain, alpha)
        assert_close(derivatives[0][run_index], expected * np.sum(grad**2))
        if variant is not FLOAT8:
            # The derivative of the stored term has the precision of the history.
            stored_term = reference.round_to_history_dtype(
                2 * gain * (gain - 1) * grad, variant.options.get("history_dtype")
            )
            assert_close(derivatives[1][:, run_index], 2 * gain * grad + stored_term)
