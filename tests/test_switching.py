"""`convert_state` adds or removes a history, and rejects every other difference."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import (
    convert_state,
    fcadam,
    fcadamw,
    fcgd,
    fcsgd,
    past_gradients,
    scale_by_fcgd,
    scale_by_fcgd_ema,
    state_shardings,
)
from tests.support.arrays import KERNEL_GRADS, TREE_GRADS, index_tree
from tests.support.assertions import assert_close, raises_with_words
from tests.support.memory import count_bytes
from tests.support.runners import (
    parametrize_jit,
    parametrize_wrappers,
    run_eagerly,
    run_with_loop,
)
from tests.support.sharding import (
    assert_has_param_sharding,
    make_mesh,
    parametrize_axis_types,
)
from tests.support.variants import (
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    compute_expected_sums,
    parametrize_variants,
)

PARAMS = index_tree(TREE_GRADS, 0)
SCHEDULE = optax.cosine_decay_schedule(0.1, 20)
CLIP = optax.clip_by_global_norm(1.0)


def assert_switches_continue_the_run(base, tx):
    """Switches to `tx` after 7 updates, and back to `base` after 17."""
    updates = {
        optimizer: jax.jit(lambda g, state, tx=optimizer: tx.update(g, state, PARAMS))
        for optimizer in (base, tx)
    }
    expected, expected_state = run_with_loop(
        updates[base], TREE_GRADS, base.init(PARAMS)
    )
    state = base.init(PARAMS)
    for optimizer, steps in (
        (base, slice(7)),
        (tx, slice(7, 17)),
        (base, slice(17, None)),
    ):
        like = optimizer.init(PARAMS)
        state = convert_state(state, like)
        assert jax.tree.structure(state) == jax.tree.structure(like)
        actual, state = run_with_loop(
            updates[optimizer], index_tree(TREE_GRADS, steps), state
        )
        assert_close(actual, index_tree(expected, steps), 1e-6)
    assert_close(state, expected_state, 1e-6)


@parametrize_variants(EXACT, FLOAT8, EMA, MULTI_EMA)
def test_switch_at_alpha_one_is_exact_in_the_middle_of_an_accumulation(variant):
    options = {"alpha": 1, "history": variant.name} | variant.options
    base, tx = (
        optax.MultiSteps(optax.chain(optax.clip(1.0), adamw), 3)
        for adamw in (optax.adamw(SCHEDULE), fcadamw(SCHEDULE, **options))
    )
    expected, expected_state = run_eagerly(base, KERNEL_GRADS)
    _, state = run_eagerly(base, KERNEL_GRADS[:7])
    for optimizer, steps in (tx, range(7, 17)), (base, range(17, len(KERNEL_GRADS))):
        assert state.mini_step != 0
        state = convert_state(state, like=optimizer.init(KERNEL_GRADS[0]))
        for step in steps:
            update, state = optimizer.update(KERNEL_GRADS[step], state, KERNEL_GRADS[0])
            np.testing.assert_array_equal(update, expected[step])
    chex.assert_trees_all_equal(state, expected_state)


@parametrize_wrappers
def test_switch_inside_any_wrapper(wrapper):
    assert_switches_continue_the_run(
        wrapper(optax.sgd(SCHEDULE, 0.9)),
        wrapper(fcsgd(SCHEDULE, alpha=1, momentum=0.9, history="ema")),
    )


HISTORY, TRACE = scale_by_fcgd_ema(1), optax.trace(0.9)
LABELS = {"w": "history", "b": "none"}
PAIRS = {
    "no chain": (TRACE, optax.chain(HISTORY, TRACE)),
    "other nesting": (
        optax.chain(CLIP, optax.chain(TRACE, optax.scale(2))),
        optax.chain(optax.chain(CLIP, HISTORY, TRACE), optax.scale(2)),
    ),
    "history last": (TRACE, optax.chain(TRACE, HISTORY)),
    "named_chain": (
        optax.named_chain(("trace", TRACE)),
        optax.named_chain(("history", HISTORY), ("trace", TRACE)),
    ),
    "masked history": (
        TRACE,
        optax.chain(optax.masked(HISTORY, {"w": True, "b": False}), TRACE),
    ),
    "partitioned history": (
        TRACE,
        optax.chain(
            optax.partition({"history": HISTORY, "none": optax.identity()}, LABELS),
            TRACE,
        ),
    ),
    "injected history": (
        TRACE,
        optax.chain(optax.inject_hyperparams(scale_by_fcgd_ema)(alpha=1.0), TRACE),
    ),
    "injected optimizer": (
        optax.inject_hyperparams(optax.adam)(SCHEDULE),
        optax.inject_hyperparams(fcadam)(SCHEDULE, alpha=optax.constant_schedule(1.0)),
    ),
}


@pytest.mark.parametrize(("base", "tx"), PAIRS.values(), ids=PAIRS)
def test_switch_between_differently_built_chains(base, tx):
    assert_switches_continue_the_run(base, tx)


@parametrize_jit
@pytest.mark.parametrize("key", [1, 2])
@pytest.mark.parametrize("is_like_used", [False, True])
def test_added_history_is_empty_and_has_the_key_of_like(key, is_like_used, maybe_jit):
    tx = fcgd(1.0, 0.5, key=key)
    like = tx.init(KERNEL_GRADS[0])
    if is_like_used:
        used = run_eagerly(tx, KERNEL_GRADS)[1]
        like = used[0]._replace(key=like[0].key), used[1]
    state = maybe_jit(convert_state)(optax.sgd(1.0).init(KERNEL_GRADS[0]), like)
    assert state[0].step == 0
    assert_close(
        run_eagerly(tx, KERNEL_GRADS, state)[0],
        -compute_expected_sums(KERNEL_GRADS, 0.5, key=key),
    )


def test_history_at_another_position_starts_empty():
    _, state = run_eagerly(optax.chain(scale_by_fcgd(), TRACE), KERNEL_GRADS)
    like = optax.chain(TRACE, scale_by_fcgd()).init(KERNEL_GRADS[0])
    converted = convert_state(state, like)
    assert not past_gradients(converted).any()
    assert converted[0].trace is state[1].trace


@parametrize_variants(EMA, MULTI_EMA)
def test_abstract_like_can_add_emas(variant):
    tx = variant.make_adam(0.1)
    state = convert_state(optax.adam(0.1).init(PARAMS), jax.eval_shape(tx.init, PARAMS))
    chex.assert_trees_all_equal(state, tx.init(PARAMS), strict=True)


@pytest.mark.parametrize(
    ("base", "tx", "path"),
    [
        (optax.adam(0.1), fcadam(0.1), "like[0].key"),
        (*PAIRS["injected optimizer"], "['alpha']"),
    ],
)
def test_abstract_like_cannot_supply_a_value(base, tx, path):
    with raises_with_words(path, "abstract", "without jax.eval_shape"):
        convert_state(base.init(PARAMS), jax.eval_shape(tx.init, PARAMS))


@parametrize_variants(EXACT, FLOAT8, EMA, MULTI_EMA)
def test_switch_allocates_only_the_new_history(variant):
    def count_new_bytes(tree, existing):
        pointers = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(existing)}
        leaves = jax.tree.leaves(tree)
        return count_bytes(
            [x for x in leaves if x.unsafe_buffer_pointer() not in pointers]
        )

    param, tx, adam = jnp.ones((64, 64)), variant.make_adam(0.1), optax.adam(0.1)
    state, like = adam.init(param), tx.init(param)
    added = convert_state(state, like)
    assert count_new_bytes(added, state) == count_bytes(like[0])
    assert count_new_bytes(added, (state, like)) < 100  # Counters and scales.
    assert (
        count_new_bytes(convert_state(added, jax.eval_shape(adam.init, param)), state)
        == 0
    )


@parametrize_variants(EXACT, FLOAT8)
def test_jitted_switch_to_an_exact_history_allocates_no_second_moments(variant):
    """`like` cannot be abstract in this case, so the manual advises `jax.jit`."""
    param, tx = jnp.ones((64, 64)), variant.make_adam(0.1)
    state, like = optax.adam(0.1).init(param), jax.eval_shape(tx.init, param)

    def add_history(state, param):
        return convert_state(state, like=tx.init(param))

    memory = (
        jax.jit(add_history, donate_argnums=0)
        .lower(state, param)
        .compile()
        .memory_analysis()
    )
    allocated_bytes = memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert allocated_bytes - memory.alias_size_in_bytes < count_bytes(like[0]) + 1000


@pytest.mark.pairwise
@parametrize_axis_types
@parametrize_variants(EXACT, FLOAT8, EMA, MULTI_EMA)
@pytest.mark.parametrize("like_kind", ["sharded", "replicated", "traced", "abstract"])
def test_added_history_is_sharded_as_the_moments(like_kind, variant, axis_type):
    mesh, tx, adam = make_mesh(axis_type), variant.make_adam(0.1), optax.adam(0.1)
    specs = {"w": P("x"), "inner": {"w": P(None, "y")}}
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    params = jax.device_put(jax.tree.map(lambda _: KERNEL_GRADS[0], specs), shardings)
    state = jax.device_put(adam.init(params), state_shardings(adam, params))
    if like_kind == "traced":
        state = jax.jit(lambda state, p: convert_state(state, tx.init(p)))(
            state, params
        )
    elif like_kind == "abstract" and variant.name == "ema":
        state = convert_state(state, jax.eval_shape(tx.init, params))
    elif like_kind == "replicated":  # As under ZeRO-1.
        state = convert_state(
            state, tx.init(jax.device_put(params, NamedSharding(mesh, P())))
        )
    else:
        state = convert_state(state, tx.init(params))
    for tree in (variant.get_stored(state[0]), state[1][0].mu):
        jax.tree.map(
            lambda x, spec: assert_has_param_sharding(x, mesh, spec), tree, specs
        )
    assert jax.jit(tx.update)(params, state)[1][0].step == 1


def test_history_added_to_stateless_sgd_is_sharded_as_like():
    mesh = make_mesh()
    param = jax.device_put(KERNEL_GRADS[0], NamedSharding(mesh, P("x")))
    state = convert_state(optax.sgd(0.1).init(param), fcgd(0.1).init(param))
    assert_has_param_sharding(state[0].history, mesh, P("x"))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            fcsgd(0.1, momentum=0.9),
            optax.chain(scale_by_fcgd_ema(), optax.rmsprop(0.1)),
            ["opt_state[1][0]", "TraceState", "like[1][0]", "ScaleByRmsState"],
        ),
        (
            fcadam(0.1),
            fcadam(SCHEDULE),
            ["opt_state[1][1]", "EmptyState", "like[1][1]", "ScaleByScheduleState"],
        ),
        (optax.adam(0.1), fcadamw(0.1), ["opt_state", "nothing", "like[1][2]"]),
        (optax.adamw(0.1), fcadam(0.1), ["opt_state[2]", "like", "nothing"]),
        (
            optax.adam(0.1),
            optax.MultiSteps(fcadam(0.1), 2),
            ["Adam", "MultiStepsState"],
        ),
        (optax.chain(HISTORY, HISTORY), HISTORY, ["opt_state[1]", "like", "nothing"]),
        (
            optax.named_chain(("a", TRACE), ("b", TRACE)),
            optax.named_chain(("b", TRACE), ("a", TRACE)),
            ["opt_state['a']", "like['b']"],
        ),
        (
            optax.inject_hyperparams(optax.sgd)(0.1),
            optax.inject_hyperparams(fcsgd)(0.1, momentum=0.9),
            ["opt_state.hyperparams", "like.hyperparams['momentum']"],
        ),
    ],
    ids=[
        "class",
        "schedule",
        "longer",
        "shorter",
        "wrapper",
        "ambiguous",
        "name",
        "injected",
    ],
)
def test_any_other_difference_is_rejected(old, new, words):
    with pytest.raises(ValueError, match="may differ only in their gradient histories"):
        convert_state(old.init(PARAMS), new.init(PARAMS))
    with raises_with_words(*words):
        convert_state(old.init(PARAMS), new.init(PARAMS))


@pytest.mark.parametrize(
    ("params", "words"),
    [
        (PARAMS | {"w": np.ones(3)}, ["mu['w']", "(4, 8)", "mu['w']", "(3,)"]),
        ({"b": 1.0, "v": PARAMS["w"]}, ["mu['w']", "mu['v']"]),
        ({"b": 1.0}, ["mu['w']", "like[1][0].mu", "nothing"]),
    ],
)
def test_switch_rejects_other_params(params, words):
    with raises_with_words(*words, "same params"):
        convert_state(optax.adam(0.1).init(PARAMS), fcadam(0.1).init(params))


def test_parameter_named_like_a_state_field_is_supported():
    params = {"average": np.ones(2), "newest": np.ones(3)}
    state = convert_state(optax.adam(0.1).init(params), fcadam(0.1).init(params))
    assert past_gradients(state)["newest"].shape == (10, 3)


def make_train_state(tx, value=0.0):
    params = {"w": nn.Partitioned(jnp.full(2, value), ("x",))}
    return TrainState.create(apply_fn=None, params=params, tx=tx)


@pytest.mark.parametrize("old_tx", [optax.sgd(1.0), fcgd(1.0, 1)], ids=["sgd", "fcgd"])
def test_each_nested_train_state_takes_the_transformation_of_like(old_tx):
    grads = make_train_state(old_tx, 1.0).params
    old = {
        name: [make_train_state(old_tx).apply_gradients(grads=grads)] for name in "ab"
    }
    like = {
        name: [make_train_state(fcgd(rate, 1, history_dtype="bfloat16"), 5.0)]
        for name, rate in {"a": 0.1, "b": 0.01}.items()
    }
    converted = convert_state(old, like)
    assert jax.tree.structure(converted) == jax.tree.structure(like)
    for name, expected in {"a": -1.1, "b": -1.01}.items():
        state = converted[name][0].apply_gradients(grads=grads)
        assert state.step == 2
        assert_close(state.params["w"].value, np.full(2, expected))


class Trainer(nnx.Module):
    def __init__(self, tx, seed):
        self.model = nnx.Linear(4, 8, rngs=nnx.Rngs(seed))
        self.tied_kernel = self.model.kernel
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)

    def run_step(self):
        self.optimizer.update(self.model, nnx.Linear(4, 8, rngs=nnx.Rngs(9)))


def get_values(tree):
    return [np.array(leaf[...]) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    "kind", [{"ref": False}, {"ref": True}, {"hijax": True}], ids=str
)
def test_nested_nnx_optimizer_switches_in_both_directions(kind):
    base, tx = optax.adamw(SCHEDULE), fcadamw(SCHEDULE, alpha=1, history_dtype="float8")
    with nnx.var_defaults(**kind):
        expected, original = Trainer(base, seed=0), Trainer(base, seed=0)
        for _ in range(3):
            expected.run_step()
        original.run_step()
        values = get_values(original)
        actual = original
        for new_tx in (tx, base):
            actual = convert_state({"run": actual}, {"run": Trainer(new_tx, seed=1)})[
                "run"
            ]
            assert actual.optimizer.tx is new_tx
            assert actual.tied_kernel is actual.model.kernel
            actual.run_step()
        assert_close(get_values(actual), get_values(expected), 0)
        assert_close(get_values(original), values, 0)


@pytest.mark.parametrize(
    "make_like", [fcadam(0.1).init, lambda p: jax.eval_shape(fcadam(0.1).init, p)]
)
def test_like_must_be_the_same_kind_of_object(make_like):
    trainer = Trainer(fcadam(0.1, memory_size=3), seed=0)
    like = make_like(nnx.state(trainer.model))
    with raises_with_words("opt_state", "Optimizer", "with the new tx as like"):
        convert_state(trainer.optimizer, like)
    with raises_with_words("OptArray", "like", "same way"):
        convert_state(trainer.optimizer.opt_state, like)
    with raises_with_words("opt_state", "TrainState", "with the new tx as like"):
        convert_state(make_train_state(optax.adam(0.1)), like)
