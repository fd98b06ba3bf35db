"""Invalid input raises an error that names the argument, the value and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fcgd_optax import (
    convert_state,
    expected_gain,
    fcadam,
    fcadamw,
    fcgd,
    fcgd_masks,
    fcsgd,
    gl_weights,
    scale_by_fcgd,
    scale_by_fcgd_ema,
    scale_by_history,
)
from tests.support.assertions import raises_with_words
from tests.support.runners import parametrize_jit
from tests.support.variants import EMA, EXACT, MULTI_EMA, parametrize_variants

INVALID_OPTIONS = {
    "alpha": [0, -0.5, 1.5, np.nan, np.inf, "0.9", True, 0.5j, [0.5]]
    + [np.array([0.5]), np.array(True), jnp.float32(2), jnp.complex64(0.5 + 1j)],
    "memory_size": [0, -1, 2.5, 10.0, "10", True, 2**20 + 1, 2**31],
    "history_dtype": ["int32", bool, "half a float", 16, "uint8"]
    + ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"],
    "key": [None, 1.5, "0", True, -1, 2**32, np.zeros(2), np.zeros(3, np.uint32)],
    "perturb": ["no", 0.5, None],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in INVALID_OPTIONS for value in INVALID_OPTIONS[name]],
    ids=repr,
)
def test_invalid_option_is_rejected(name, value):
    expected_text = repr(value) if isinstance(value, np.ndarray) else str(value)
    with raises_with_words(name, "got", expected_text):
        scale_by_fcgd(**{name: value})
    if name != "key":
        option = name.replace("history", "accumulator")
        with raises_with_words(option, "got", expected_text):
            scale_by_fcgd_ema(**{option: value})
    for factory in (fcgd, fcsgd, fcadam, fcadamw):
        with raises_with_words(name):
            factory(0.1, **{name: value})
        with raises_with_words(name):
            factory(0.1, history="ema", **{name: value})


@pytest.mark.parametrize("function", [gl_weights, expected_gain])
def test_weight_functions_validate_arguments(function):
    with raises_with_words("alpha", "1.5"):
        function(1.5)
    with raises_with_words("alpha", "None"):
        function(None)
    with raises_with_words("memory_size", "0"):
        function(0.5, 0)


def test_batch_of_keys_is_rejected():
    with raises_with_words("key", "vmap"):
        scale_by_fcgd(key=jax.random.split(jax.random.key(0)))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_traced_vector_alpha_is_rejected(variant):
    with raises_with_words("alpha", "(3,)", "vmap"):
        jax.eval_shape(variant.make_transform, jnp.ones(3))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_schedule_that_starts_out_of_range_is_rejected(variant):
    with raises_with_words("alpha", "2.0"):
        variant.make_transform(lambda step: step + 2.0).init(1.0)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_jit
@pytest.mark.parametrize(
    ("grads", "words"),
    [
        ({"w": [np.ones(3)]}, ["updates['w'][0]", "(3,)", "(2, 3)"]),
        ({"w": [np.ones((1, 3))]}, ["updates['w'][0]", "(1, 3)", "(2, 3)"]),
        ({"w": [1.0]}, ["updates['w'][0]", "()", "(2, 3)"]),
        ({"v": [np.ones((2, 3))]}, ["updates", "'v'", "'w'"]),
        ({"w": (np.ones((2, 3)),)}, ["updates", "(*,)", "[*]"]),
        ({"w": np.ones((2, 3))}, ["updates['w']", "[*]"]),
        ({}, ["updates", "{}", "'w'"]),
        ({"w": [np.ones((2, 3), complex)]}, ["updates['w'][0]", "complex64"]),
        ({"w": [np.zeros((2, 3), jax.dtypes.float0)]}, ["updates['w'][0]", "float0"]),
    ],
)
def test_mismatched_gradients_are_rejected(variant, grads, words, maybe_jit):
    tx = variant.make_transform()
    with raises_with_words(*words):
        maybe_jit(tx.update)(grads, tx.init({"w": [np.ones((2, 3))]}))


def test_state_with_another_memory_size_is_rejected():
    with raises_with_words("memory_size is 10", "memory_size=5", "convert_state"):
        scale_by_fcgd().update(1.0, scale_by_fcgd(memory_size=5).init(1.0))


@parametrize_variants(EXACT, EMA, MULTI_EMA)
def test_state_of_another_optimizer_is_rejected(variant):
    with raises_with_words("state", "ScaleByAdamState", "init"):
        variant.make_adam(0.1).update(1.0, optax.adam(0.1).init(1.0))


@pytest.mark.parametrize("history", ["exact", "ema"])
@pytest.mark.parametrize(
    ("factory", "base"),
    [(fcgd, optax.sgd), (fcadam, optax.adam), (fcadamw, optax.adamw)],
)
def test_error_for_state_of_base_optimizer_has_a_working_remedy(factory, base, history):
    tx, state = factory(0.1, history=history), base(0.1).init(1.0)
    with raises_with_words("convert_state(opt_state, like=tx.init(params))"):
        tx.update(1.0, state, 1.0)
    update, _ = tx.update(1.0, convert_state(state, like=tx.init(1.0)), 1.0)
    assert update == pytest.approx(base(0.1).update(1.0, state, 1.0)[0])


def test_error_for_state_of_emas_has_a_working_remedy():
    tx, ema_tx = fcadam(0.1), EMA.make_adam(0.1)
    _, state = ema_tx.update(1.0, ema_tx.init(1.0))
    with raises_with_words("cannot be recovered", "convert_state twice"):
        tx.update(1.0, state)
    state = convert_state(convert_state(state, optax.adam(0.1).init(1.0)), tx.init(1.0))
    assert optax.tree.get(tx.update(1.0, state)[1], "count") == 2


def test_error_for_injected_memory_size_names_a_wrapper_function():
    def init_as_a_trainer(factory, **options):
        return optax.inject_hyperparams(factory)(learning_rate=0.1, **options).init(1.0)

    options = {"history": "ema", "memory_size": 1000}
    with raises_with_words("static_args", "wrapper function", "lambda learning_rate"):
        init_as_a_trainer(fcadam, **options)
    state = init_as_a_trainer(lambda learning_rate: fcadam(learning_rate, **options))
    assert list(state.inner_state[0].averages) == ["memory_size_1000"]


def test_real_history_dtype_is_rejected_for_complex_params():
    with raises_with_words("complex64", "bfloat16", "imaginary", "history_dtype=None"):
        scale_by_fcgd(history_dtype="bfloat16").init(1j)


@parametrize_jit
@pytest.mark.parametrize(
    ("name", "value"), [("memory_size", 5), ("history_dtype", jnp.bfloat16)]
)
def test_injected_static_option_error_names_static_args(name, value, maybe_jit):
    with raises_with_words(name, f"static_args='{name}'"):
        maybe_jit(optax.inject_hyperparams(fcadam)(0.1, **{name: value}).init)(
            jnp.ones(2)
        )


@pytest.mark.parametrize("factory", [fcsgd, fcadam, fcadamw])
def test_positional_momentum_is_rejected(factory):
    with pytest.raises(TypeError, match="positional"):
        factory(0.01, 0.9)


@parametrize_jit
@pytest.mark.parametrize(
    ("corrupt", "field"),
    [
        (lambda s: optax.tree.cast(s, "float32"), "state.step"),
        (lambda s: s._replace(newest=s.newest / 1), "state.newest"),
        (lambda s: s._replace(key=s.key / 1), "state.key"),
        (lambda s: s._replace(key=s.history, history=s.key), "state.key"),
        (lambda s: s._replace(step=s.key, key=s.step), "state.step"),
        (lambda s: s._replace(history=s.step), "state.history"),
        (lambda s: s._replace(history=s.history.astype(int)), "state.history"),
    ],
)
@pytest.mark.parametrize("history_dtype", [None, "float8"])
def test_invalid_state_field_is_rejected(history_dtype, corrupt, field, maybe_jit):
    tx = scale_by_fcgd(history_dtype=history_dtype)
    with raises_with_words(
        field, "cast or averaged", "another order", "tx.init(params)"
    ):
        maybe_jit(tx.update)(jnp.ones(2), corrupt(tx.init(jnp.ones(2))))


def test_scales_of_wrong_shape_are_rejected():
    tx = scale_by_fcgd(history_dtype="float8")
    with raises_with_words("state.scales", "(11,)", "(3,)"):
        tx.update(1.0, tx.init(1.0)._replace(scales=jnp.ones(3)))


@pytest.mark.parametrize(
    ("stored_dtype", "requested"),
    [(None, "bfloat16"), ("bfloat16", "float32"), (None, "float8"), ("float8", None)],
)
def test_state_with_another_history_dtype_is_rejected(stored_dtype, requested):
    state = scale_by_fcgd(history_dtype=stored_dtype).init(1.0)
    with raises_with_words("history_dtype is", repr(requested), "convert_state"):
        scale_by_fcgd(history_dtype=requested).update(1.0, state)


def test_float8_rejects_complex_values():
    tx = scale_by_fcgd(history_dtype="float8")
    with raises_with_words("complex64", "float8", "imaginary", "history_dtype=None"):
        tx.init(1j)
    with raises_with_words("complex64", "float8"):
        tx.update(1j, tx.init(1.0))


@pytest.mark.parametrize("as_schedule", [False, True])
@pytest.mark.parametrize(
    ("weights", "expected_text"),
    [
        ([1.0], "[1.0]"),
        ([], "[]"),
        (0.5, "0.5"),
        (np.ones((2, 2)), "(2, 2)"),
        ([[1], [1, 2]], "[[1], [1, 2]]"),
        ("12", "'12'"),
        (None, "None"),
        (np.zeros(2**20 + 2), "(1048578,)"),
        ([1, np.nan], "nan at lag 1"),
        (jnp.array([np.inf, 1]), "inf at lag 0"),
        ([1, 1e300], "1e+300 at lag 1"),
        ([1, 1j], "1j at lag 1"),
    ],
)
def test_invalid_weights_are_rejected(weights, expected_text, as_schedule):
    with raises_with_words("weights", "got", expected_text):
        scale_by_history((lambda _: weights) if as_schedule else weights).init(1.0)


@parametrize_jit
@pytest.mark.parametrize("mask", [np.ones(3), np.ones((2, 1)), True, None, [1j, 1j]])
def test_invalid_lag_mask_result_is_rejected(mask, maybe_jit):
    tx = scale_by_history([1, 1, 1], lag_mask=lambda key, size: mask)
    with raises_with_words("lag_mask", "(2,)", "got", "one for each past gradient"):
        maybe_jit(tx.update)(1.0, tx.init(1.0))


@pytest.mark.parametrize("steps", [-1, 2.0, None, True, 2**31])
def test_fcgd_masks_rejects_invalid_steps(steps):
    with raises_with_words("steps", repr(steps)):
        fcgd_masks(steps)


@parametrize_jit
@pytest.mark.parametrize(
    "tx",
    [
        scale_by_fcgd(),
        scale_by_fcgd_ema(),
        scale_by_history([1, 1]),
        fcgd(0.1),
        fcadamw(0.1),
    ],
    ids=["scale_by_fcgd", "scale_by_fcgd_ema", "scale_by_history", "fcgd", "fcadamw"],
)
@pytest.mark.parametrize(
    "grads",
    [np.ones(3), {"w": 1.0, "b": 1.0}, {"w": 1.0}, (1.0, 1.0)],
    ids=["array", "two keys", "one key", "pair"],
)
def test_misordered_arguments_are_rejected(grads, tx, maybe_jit):
    state = jax.device_get(tx.init(grads))
    with raises_with_words("order", "update(updates, state, params)", "as updates"):
        maybe_jit(tx.update)(state, grads)
    with raises_with_words("order", "update(updates, state, params)", "as params"):
        maybe_jit(tx.update)(grads, grads, state)


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@pytest.mark.parametrize("value", [0.5, jnp.float32(0.5)], ids=["float", "array"])
def test_error_for_per_layer_alpha_names_partition(variant, value):
    alphas, tx = {"w": value, "b": value}, variant.make_transform(None)
    with raises_with_words("alpha", "'w'", "optax.partition") as from_factory:
        variant.make_transform(alphas)
    with raises_with_words("alpha", "'w'", "optax.partition") as from_update:
        tx.update(1.0, tx.init(1.0), alpha=alphas)
    assert "vmap" not in f"{from_factory.value} {from_update.value}"


@pytest.mark.parametrize(
    ("name", "value"),
    [("key", 1), ("memory_size", 3), ("perturb", True), ("history_dtype", "bfloat16")],
)
def test_error_for_other_per_layer_option_names_partition(name, value):
    with raises_with_words(name, "'w'", "optax.partition"):
        scale_by_fcgd(**{name: {"w": value}})


@pytest.mark.parametrize("factory", [fcgd, fcsgd, fcadam, fcadamw])
@pytest.mark.parametrize("history", ["EMA", None, 1000])
def test_invalid_history_is_rejected(history, factory):
    with raises_with_words("history", "'exact' or 'ema'", f"got {history!r}"):
        factory(0.1, history=history)
