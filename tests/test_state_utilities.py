"""`past_gradients`, `convert_state` and `state_shardings`."""

import functools
import itertools
from collections import OrderedDict
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import (
    convert_state,
    fcadam,
    fcgd,
    past_gradients,
    scale_by_fcgd,
    state_shardings,
)
from tests import reference
from tests.support.arrays import (
    STEP_COUNT,
    index_tree,
    make_abstract_array,
    sample_normal,
)
from tests.support.assertions import assert_close, raises_with_words
from tests.support.runners import (
    parametrize_jit,
    parametrize_wrappers,
    run_eagerly,
    run_with_scan,
)
from tests.support.sharding import (
    assert_has_param_sharding,
    make_mesh,
    parametrize_axis_types,
)
from tests.support.variants import (
    CHUNKED,
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    compute_expected_sums,
    parametrize_variants,
)

GRADS = {
    "w": sample_normal(STEP_COUNT, 4, 8),
    "inner": {"w": sample_normal(STEP_COUNT, 4, 8, seed=1)},
}
PARAMS = index_tree(GRADS, 0)


def get_newest_first(grads, step_count, size, stored_count=STEP_COUNT):
    def select_lags(g):
        past = g[:step_count][::-1][: min(size, stored_count)]
        return np.concatenate([past, np.zeros((size - len(past), *g.shape[1:]))])

    return jax.tree.map(select_lags, grads)


@parametrize_wrappers
def test_past_gradients_inside_any_wrapper(wrapper):
    _, state = run_with_scan(wrapper(fcadam(0.1)), GRADS)
    assert_close(past_gradients(state), get_newest_first(GRADS, STEP_COUNT, 10), 0)


@pytest.mark.usefixtures("strict_promotion")
@parametrize_jit
@pytest.mark.parametrize("step_count", [1, 4, 5, 7])
def test_past_gradients_are_in_time_order(step_count, maybe_jit):
    _, state = run_eagerly(
        scale_by_fcgd(memory_size=4), index_tree(GRADS, slice(step_count))
    )
    assert_close(
        maybe_jit(past_gradients)(state), get_newest_first(GRADS, step_count, 4), 0
    )


@pytest.mark.pairwise
@pytest.mark.parametrize(("old", "new"), [(10, 3), (3, 10), (4, 5), (5, 5)])
@pytest.mark.parametrize("step_count", [2, 14])
@parametrize_jit
def test_conversion_to_another_memory_size_continues_the_run(
    old, new, step_count, maybe_jit
):
    tx = scale_by_fcgd(0.5, key=99, memory_size=new)
    _, state = run_eagerly(
        scale_by_fcgd(key=7, memory_size=old), index_tree(GRADS, slice(step_count))
    )
    state = maybe_jit(convert_state)(state, tx.init(PARAMS))
    assert state.step == step_count
    assert_close(
        past_gradients(state), get_newest_first(GRADS, step_count, new, old + 1), 0
    )
    stored_grads = jax.tree.map(np.copy, GRADS)
    for leaf in jax.tree.leaves(stored_grads):
        leaf[: max(0, step_count - old - 1)] = 0
    expected = compute_expected_sums(stored_grads, 0.5, key=7, memory_size=new)
    rest = slice(step_count, None)
    assert_close(
        run_eagerly(tx, index_tree(GRADS, rest), state)[0], index_tree(expected, rest)
    )


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize(
    ("old", "new"), list(itertools.product([None, "bfloat16", "float8"], repeat=2))
)
def test_dtype_conversion_equals_storing_in_new_dtype(old, new):
    _, state = run_eagerly(scale_by_fcgd(history_dtype=old), GRADS)
    tx = scale_by_fcgd(history_dtype=new)
    like = jax.eval_shape(tx.init, PARAMS)
    converted = convert_state(state, like)
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, like)
    _, expected = run_eagerly(
        tx, index_tree(past_gradients(state), slice(None, None, -1))
    )
    assert_close(past_gradients(converted), past_gradients(expected), 0)


@parametrize_wrappers
def test_conversion_preserves_other_state_fields(wrapper):
    _, state = run_with_scan(wrapper(fcadam(0.1)), GRADS)
    like = wrapper(fcadam(0.1, memory_size=3, history_dtype="float8")).init(PARAMS)
    converted = convert_state(state, like)
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, like)
    for name in ("mu", "nu", "key", "step"):
        assert_close(optax.tree.get(converted, name), optax.tree.get(state, name), 0)


def make_partitioned_tx(**options):
    parts = {"a": fcgd(1, memory_size=2), "b": fcgd(1, **options)}
    return optax.partition(parts, {"w": "a", "inner": "b"})


def test_state_with_several_histories():
    _, state = run_eagerly(make_partitioned_tx(), GRADS)
    with raises_with_words("opt_state", "2 histories", "['a']", "['b']", "Pass one"):
        past_gradients(state)
    state = convert_state(state, make_partitioned_tx(memory_size=5).init(PARAMS))
    assert_close(past_gradients(state.inner_states["a"])["w"], GRADS["w"][:-3:-1], 0)
    assert past_gradients(state.inner_states["b"])["inner"]["w"].shape == (5, 4, 8)


def test_incompatible_states_are_rejected():
    fcgd_state, adam = fcadam(0.1).init(PARAMS), optax.adam(0.1).init(PARAMS)
    with raises_with_words("opt_state", "no history", "tuple"):
        past_gradients(adam)
    with raises_with_words("opt_state[1][0]", "ScaleByAdamState", "PartitionState"):
        convert_state(fcgd_state, make_partitioned_tx().init(PARAMS))
    with raises_with_words("like", "['w']", "(3,)", "(4, 8)", "new_tx.init(params)"):
        convert_state(fcgd_state, fcadam(0.1).init(PARAMS | {"w": np.ones(3)}))
    with raises_with_words("like", "['v']", "opt_state has", "['w']"):
        convert_state(fcgd_state, fcadam(0.1).init(PARAMS | {"v": np.ones(3)}))
    with raises_with_words("complex64", "imaginary"):
        convert_state(fcgd(1).init(1j), fcgd(1).init(1.0))


def make_sharded_params(mesh):
    specs = {"w": P("x"), "inner": {"w": P(None, "y")}}
    return specs, jax.device_put(
        PARAMS, jax.tree.map(lambda s: NamedSharding(mesh, s), specs)
    )


@parametrize_axis_types
@pytest.mark.parametrize("history_dtype", [None, "float8"])
def test_conversion_keeps_the_sharding(axis_type, history_dtype):
    mesh, tx = (
        make_mesh(axis_type),
        fcadam(0.1, memory_size=3, history_dtype=history_dtype),
    )
    _, params = make_sharded_params(mesh)
    _, state = fcadam(0.1).update(params, fcadam(0.1).init(params))
    state = convert_state(state, tx.init(PARAMS))
    assert_has_param_sharding(state[0].history["inner"]["w"], mesh, P(None, "y"))
    assert_has_param_sharding(
        past_gradients(tx.update(params, state)[1])["w"], mesh, P("x")
    )


def make_abstract(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


@pytest.mark.pairwise
@parametrize_axis_types
@parametrize_wrappers
@pytest.mark.parametrize("case", ["arrays", "abstract", "boxed", "ema", "multi_ema"])
def test_state_shardings_inside_wrapper(case, wrapper, axis_type):
    mesh = make_mesh(axis_type)
    tx = wrapper(fcadam(0.1, history_dtype="float8" if case == "boxed" else None))
    if case == "ema":
        tx = wrapper(EMA.make_adam(0.1))
    if case == "multi_ema":
        tx = wrapper(MULTI_EMA.make_adam(0.1))
    specs, params = make_sharded_params(mesh)
    if case == "boxed":
        params = jax.tree.map(lambda p, s: nn.Partitioned(p, tuple(s)), params, specs)
    argument = params if case == "arrays" else jax.tree.map(make_abstract, params)
    state = jax.jit(tx.init, out_shardings=state_shardings(tx, argument))(params)
    for path, leaf in jax.tree_util.tree_leaves_with_path(state):
        spec = (
            specs["inner"]["w"] if "['inner']" in jax.tree_util.keystr(path) else P("x")
        )
        expected = {3: P(None, *spec), 2: spec}.get(leaf.ndim, P())
        assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, expected), leaf.ndim)


def test_state_shardings_distinguishes_fields_of_equal_shape():
    mesh = make_mesh()
    specs = {"key": P("x"), "stack": P(None, "y"), "row": P("x"), "uncommitted": None}
    shapes = {"key": (2,), "stack": (11, 4), "row": (4,), "uncommitted": (4,)}
    params = {
        k: jax.device_put(np.ones(shapes[k]), s and NamedSharding(mesh, s))
        for k, s in specs.items()
    }
    fcgd_state, _ = state_shardings(fcadam(0.1), params)
    assert fcgd_state.key.is_fully_replicated
    assert fcgd_state.history["row"].spec == P(None, "x")
    assert fcgd_state.history["uncommitted"] == NamedSharding(mesh, P(None))


def test_state_shardings_for_a_wrapper_that_nests_a_subtree():
    specs, params = make_sharded_params(make_mesh())
    tx = optax.lookahead(fcadam(0.1), 2, 0.5)
    shardings = state_shardings(tx, optax.LookaheadParams.init_synced(params))
    assert shardings.fast_state[0].history["w"].spec == P(None, "x")
    assert shardings.fast_state[0].history["inner"]["w"].spec == P(None, None, "y")


def test_state_shardings_rejects_params_without_sharding():
    with raises_with_words("params['w']", "no sharding", "sharding=..."):
        state_shardings(fcadam(0.1), {"w": make_abstract_array(3)})


def make_state_with_gradient(values, **options):
    tx = scale_by_fcgd(**options)
    return tx.update(values, tx.init(np.zeros(len(values), np.float32)))[1]


@parametrize_jit
@pytest.mark.parametrize(
    ("values", "requested"),
    [(np.float32([x, 1]), "float16") for x in (1e5, 1e-9)]
    + [(np.float64([x, 1]), d) for x in (1e300, 1e-300) for d in (None, "bfloat16")]
    + [(np.float64([1e300, 1]), "float8")],
    ids=str,
)
def test_conversion_rejects_out_of_range_values(
    values, requested, maybe_jit, configure_jax
):
    configure_jax(jax_enable_x64=True)
    like = scale_by_fcgd(history_dtype=requested).init(np.zeros(2, np.float32))
    with raises_with_words(
        "like", "overflow or flush", values.dtype.name, "history_dtype"
    ):
        maybe_jit(convert_state)(make_state_with_gradient(values), like)


def test_conversion_to_smaller_range_preserves_values_in_range():
    values = np.float16([6e4, 1e-7, 0, np.inf])
    like = scale_by_fcgd(history_dtype="float16").init(values)
    converted = convert_state(make_state_with_gradient(values), like)
    np.testing.assert_array_equal(past_gradients(converted)[0], values)


def test_conversion_rejects_reordered_leaves():
    params, tx = OrderedDict(b=np.ones(2), a=np.ones(2)), scale_by_fcgd()
    with raises_with_words("like", "['a']", "['b']", "same params"):
        convert_state(tx.init(params), tx.init(dict(params)))


def test_conversion_preserves_injected_hyperparameters():
    factory = optax.inject_hyperparams(fcgd, "memory_size")
    like = factory(0.5, memory_size=3).init(PARAMS)
    converted = convert_state(factory(0.25).init(PARAMS), like)
    assert converted.hyperparams["learning_rate"] == 0.25


@pytest.mark.parametrize("history_dtype", [None, "float8"])
@pytest.mark.parametrize(
    "tree",
    [{}, 2.0, [None, np.zeros((0, 3)), np.arange(3), {1: np.float16(4)}]],
    ids=["empty", "number", "odd leaves"],
)
def test_state_utilities_support_any_pytree(tree, history_dtype):
    tx, new_tx = fcgd(0.1), fcgd(0.1, memory_size=2, history_dtype=history_dtype)
    params, grads = (tree, jax.random.key(0)), (tree, None)
    state = jax.jit(tx.init, out_shardings=state_shardings(tx, params))(params)
    state = jax.device_get(tx.update(grads, state)[1])
    converted = convert_state(state, new_tx.init(params))
    assert_close(index_tree(past_gradients(converted), 0), grads, 0)


@pytest.mark.parametrize("utility", [past_gradients, lambda s: convert_state(s, s)])
def test_state_utilities_reject_invalid_state(utility):
    state = scale_by_fcgd().init(np.ones(2))
    with raises_with_words("state.history", "int32"):
        utility(state._replace(history=state.history.astype(int)))
    with raises_with_words("state.step", "(2,)", "stacked for vmap"):
        utility(jax.tree.map(lambda x: np.stack([x, x]), state))


def test_state_restored_without_target_is_rejected_with_remedy():
    saved = flax.serialization.to_bytes(fcadam(0.1).init(PARAMS))
    with raises_with_words("opt_state", "dict", "without a target", "tx.init(params)"):
        past_gradients(flax.serialization.msgpack_restore(saved))


class Layer(NamedTuple):
    w: Any


class ParamsWithStateFieldNames(NamedTuple):
    w: Any
    mu: Layer
    nu: Layer
    average: Layer


def make_dict_state_tx():
    def init_fn(params):
        return {"mu": optax.tree.zeros_like(params)}

    return optax.GradientTransformation(init_fn, optax.identity().update)


@pytest.mark.parametrize(
    "tx",
    [
        fcadam(0.1),
        EMA.make_adam(0.1),
        make_dict_state_tx(),
        optax.masked(
            optax.adam(0.1), lambda params: jax.tree.map(lambda _: True, params)
        ),
        optax.lookahead(fcadam(0.1), 2, 0.5),
    ],
    ids=["fcadam", "ema", "dict state", "masked", "lookahead"],
)
@pytest.mark.parametrize("container", ["NamedTuple", "dict"])
def test_state_shardings_when_params_are_named_like_state_fields(
    container, tx, request
):
    mesh = make_mesh()
    specs = [P("x"), P("y"), P(None, "x"), P(None, "y")]
    w, mu, nu, average = (
        jax.ShapeDtypeStruct((4, 8), np.float32, sharding=NamedSharding(mesh, spec))
        for spec in specs
    )
    params = ParamsWithStateFieldNames(w, Layer(mu), Layer(nu), Layer(average))
    if container == "dict":
        params = {"w": w, "mu": {"w": mu}, "nu": {"w": nu}, "average": {"w": average}}
    argument = params
    if "lookahead" in request.node.name:
        argument = optax.LookaheadParams.init_synced(params)
    shardings = state_shardings(tx, argument)

    def assert_leaf_sharding(sharding, param):
        assert sharding.spec in (param.sharding.spec, P(None, *param.sharding.spec))

    optax.tree.map_params(tx, assert_leaf_sharding, shardings, params)


@pytest.mark.parametrize("history_dtype", [None, "float8"])
def test_explicit_sharding_of_buffer_axis_is_rejected(history_dtype):
    mesh, tx = (
        make_mesh("Explicit"),
        fcgd(1, memory_size=7, history_dtype=history_dtype),
    )
    params = jax.device_put(np.ones(12, np.float32), NamedSharding(mesh, P("x")))
    state, sgd_state = tx.init(params)
    for field in {"history", "key", "scales"} & set(state._fields):
        sharded = jax.device_put(getattr(state, field), NamedSharding(mesh, P("x")))
        invalid = state._replace(**{field: sharded}), sgd_state
        for function in (
            functools.partial(tx.update, params),
            functools.partial(tx.update, None),
            past_gradients,
            functools.partial(convert_state, like=tx.init(params)),
        ):
            with raises_with_words(
                f"state.{field}", "axis 0", "'x'", "state_shardings"
            ):
                function(invalid)
        valid = jax.device_put(invalid, state_shardings(tx, params))
        assert_close(tx.update(params, valid)[0], -params)


def test_buffer_axis_may_name_a_mesh_axis_of_size_one():
    mesh, tx = make_mesh("Explicit", (1, 4)), scale_by_fcgd(memory_size=7)
    state = tx.init(np.ones(12, np.float32))
    history = jax.device_put(state.history, NamedSharding(mesh, P("x")))
    assert tx.update(np.ones(12, np.float32), state._replace(history=history))[0].all()


@pytest.mark.pairwise
@parametrize_jit
@parametrize_variants(EXACT, FLOAT8, CHUNKED)
@pytest.mark.parametrize("target", [EMA, MULTI_EMA], ids=repr)
@pytest.mark.parametrize("step_count", [5, STEP_COUNT])
def test_conversion_to_emas_equals_running_them_on_stored_gradients(
    step_count, target, variant, maybe_jit
):
    grads = GRADS["w"][:step_count]
    _, state = run_eagerly(variant.make_adam(0.1), grads)
    tx = target.make_adam(0.1, 0.5)
    like = jax.eval_shape(tx.init, grads[0])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        converted = maybe_jit(convert_state)(state, tx.init(grads[0]))
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, like)
    chex.assert_trees_all_equal(converted[1], state[1])
    assert converted[0].step == step_count

    history_dtype = variant.options.get("history_dtype")
    stored = reference.round_to_history_dtype(grads, history_dtype)
    stored = stored[-variant.memory_size - 1 :]
    expected = target.compute_expected_sums(np.concatenate([stored, grads]), 0.5)
    updates, _ = run_eagerly(target.make_transform(0.5), grads, converted[0])
    assert_close(updates, expected[len(stored) :])


@parametrize_axis_types
def test_conversion_to_emas_keeps_the_sharding(axis_type):
    mesh = make_mesh(axis_type)
    _, params = make_sharded_params(mesh)
    _, state = fcadam(0.1).update(params, fcadam(0.1).init(params))
    like = jax.eval_shape(MULTI_EMA.make_adam(0.1).init, PARAMS)
    for average in convert_state(state, like)[0].averages["memory_size_1000"]:
        assert_has_param_sharding(average["inner"]["w"], mesh, P(None, "y"))


def test_conversion_to_emas_does_not_copy_the_history():
    param = make_abstract_array(128, 128)
    state = jax.eval_shape(scale_by_fcgd(memory_size=100).init, param)
    like = jax.eval_shape(MULTI_EMA.make_transform().init, param)
    compiled = jax.jit(convert_state).lower(state, like).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 4 * param.size


def test_train_state_converts_to_emas_with_new_tx_and_box_metadata():
    params = {"w": nn.Partitioned(np.ones((4, 8), np.float32), ("x", None))}
    old, new = (
        TrainState.create(apply_fn=None, params=params, tx=variant.make_adam(0.1))
        for variant in (EXACT, MULTI_EMA)
    )
    converted = convert_state(old.apply_gradients(grads=params), like=new)
    assert jax.tree.structure(converted) == jax.tree.structure(new)
    assert converted.apply_gradients(grads=params).opt_state[0].step == 2


@pytest.mark.parametrize(
    ("source", "target"),
    [(EMA, EXACT), (MULTI_EMA, FLOAT8), (EMA, MULTI_EMA), (MULTI_EMA, EMA)],
    ids=repr,
)
def test_conversion_from_emas_is_rejected(source, target):
    state, like = (variant.make_adam(0.1).init(1.0) for variant in (source, target))
    with raises_with_words("opt_state", "scale_by_fcgd_ema", "cannot be recovered"):
        convert_state(state, like)


def test_conversion_to_emas_rejects_other_params_and_ranges():
    state = make_state_with_gradient(np.float32([1e6, 1]))
    with raises_with_words("like", "(3,)", "(2,)", "same params"):
        convert_state(state, EMA.make_transform().init(np.ones(3)))
    like = EMA.with_storage_dtype("float16").make_transform().init(np.ones(2))
    with raises_with_words("like", "float16", "overflow"):
        convert_state(state, like)


@parametrize_variants(EMA, MULTI_EMA)
def test_conversion_between_emas_rejects_other_shapes(variant):
    state, like = (variant.make_transform().init(np.ones(size)) for size in (4, 7))
    with raises_with_words("like", "(7,)", "(4,)", "same params"):
        convert_state(state, like)


@parametrize_jit
@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "float32"), ("float32", "bfloat16")], ids=str
)
def test_conversion_between_emas_takes_the_dtype_of_like(dtypes, maybe_jit):
    tx, new_tx = (EMA.with_storage_dtype(dtype).make_transform() for dtype in dtypes)
    _, state = run_eagerly(tx, GRADS["w"])
    converted = maybe_jit(convert_state)(state, new_tx.init(PARAMS["w"]))
    expected = np.asarray(state.average).astype(dtypes[1])
    np.testing.assert_array_equal(converted.average, expected, strict=True)
    assert converted.step == STEP_COUNT


def test_conversion_preserves_emas_beside_a_history():
    def make_tx(**options):
        parts = {"w": fcgd(1, history="ema"), "inner": fcgd(1, **options)}
        return optax.partition(parts, {"w": "w", "inner": "inner"})

    _, state = run_eagerly(make_tx(), GRADS)
    converted = convert_state(state, make_tx(memory_size=3).init(PARAMS))
    assert_close(converted.inner_states["w"], state.inner_states["w"], 0)
    assert past_gradients(converted)["inner"]["w"].shape == (3, 4, 8)
