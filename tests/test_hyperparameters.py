"""`adjust_hyperparameters`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fcgd_optax import adjust_hyperparameters, fcadam, fcadamw, fcgd, fcsgd
from tests import reference
from tests.support.assertions import assert_close, raises_with_words
from tests.support.runners import run_with_scan

SCHEDULE = optax.linear_schedule(0.1, 0.01, 5)


@pytest.mark.parametrize("memory_size", [None, 1000])
def test_adam_hyperparameters_follow_documented_rule(memory_size):
    lag_count = memory_size or 10
    gain = 1 + (1 - 1 / lag_count) * reference.compute_weights(0.1, lag_count)[1:].sum()
    expected = {"alpha": 0.1, "learning_rate": 0.01 / gain, "b1": 0.9 / gain}
    expected |= {"weight_decay": 0.1 * gain}
    if memory_size:
        expected["memory_size"] = memory_size
    options = adjust_hyperparameters(
        0.1, learning_rate=0.01, b1=0.9, weight_decay=0.1, memory_size=memory_size
    )
    assert options == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("learning_rate", "weight_decay"), [(0.1, 0.3), (SCHEDULE, SCHEDULE)]
)
def test_weight_decay_per_step_is_preserved(learning_rate, weight_decay):
    def compute_decay_updates(tx):
        def run_step(state, _):
            return tx.update(jnp.zeros(2), state, jnp.ones(2))[::-1]

        return jax.lax.scan(run_step, tx.init(jnp.ones(2)), length=8)[1]

    tuned = {"learning_rate": learning_rate, "b1": 0.9, "weight_decay": weight_decay}
    assert_close(
        compute_decay_updates(fcadamw(**adjust_hyperparameters(0.1, **tuned))),
        compute_decay_updates(optax.adamw(**tuned)),
    )


@pytest.mark.parametrize("memory_size", [None, 100])
@pytest.mark.parametrize(("factory", "momentum"), [(fcgd, None), (fcsgd, 0.9)])
def test_sgd_step_on_constant_gradient_is_preserved(factory, momentum, memory_size):
    options = adjust_hyperparameters(
        0.2, learning_rate=0.1, momentum=momentum, memory_size=memory_size
    )
    updates, _ = run_with_scan(factory(**options, history="ema"), np.ones(1000))
    assert updates[-1] == pytest.approx(-0.1 / (1 - (momentum or 0)), 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"b2": 0.95},
        {"eps": 1e-6},
        {"eps_root": 1e-9},
        {"weight_decay": 0.1},
        {"mask": True},
    ],
    ids=str,
)
def test_default_b1_is_converted_if_an_argument_implies_adam(options):
    gain = 1 + 0.9 * reference.compute_weights(0.5)[1:].sum()
    expected = options | {"alpha": 0.5, "learning_rate": 1e-3 / gain, "b1": 0.9 / gain}
    if options.keys() & {"weight_decay", "mask"}:
        expected["weight_decay"] = gain * options.get("weight_decay", 1e-4)
    actual = adjust_hyperparameters(0.5, learning_rate=1e-3, **options)
    assert actual == pytest.approx(expected, 1e-5)
    assert fcadamw(**actual).init(1.0)[0].step == 0


def test_other_options_pass_through_and_perturb_affects_the_gain():
    others = {"nesterov": True, "history": "ema", "perturb": False}
    options = adjust_hyperparameters(0.2, learning_rate=0.1, momentum=0.9, **others)
    assert options.items() > others.items()
    updates, _ = run_with_scan(fcsgd(**options), np.ones(1000))
    assert updates[-1] == pytest.approx(-1, 1e-4)


def test_alpha_one_changes_nothing():
    tuned = {"learning_rate": 0.1, "momentum": 0.9}
    assert adjust_hyperparameters(1, **tuned) == {"alpha": 1, **tuned}


def test_arguments_may_be_traced():
    def adjust(alpha, learning_rate, b1):
        return adjust_hyperparameters(alpha, learning_rate=learning_rate, b1=b1)

    assert_close(jax.jit(adjust)(0.5, 0.1, 0.9), adjust(0.5, 0.1, 0.9))


def test_concrete_arguments_under_jit_do_not_promote_bfloat16_state():
    def update_once(params):
        tx = fcadam(**adjust_hyperparameters(0.5, learning_rate=0.1, b1=0.9))
        return tx.update(params, tx.init(params))[1]

    state = jax.eval_shape(update_once, jnp.ones(2, jnp.bfloat16))
    assert optax.tree.get(state, "mu").dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"alpha": 0}, ["alpha", "(0, 1]", "got 0"]),
        ({"alpha": None}, ["alpha", "got None"]),
        ({"alpha": SCHEDULE}, ["alpha", "schedule", "representative value"]),
        ({"learning_rate": "1e-3"}, ["learning_rate", "got '1e-3'", "float"]),
        ({"learning_rate": -1.0}, ["learning_rate", "got -1.0"]),
        ({"b1": 1.0}, ["b1", "[0, 1)", "got 1.0"]),
        ({"momentum": np.nan}, ["momentum", "got nan"]),
        ({"weight_decay": [0.1]}, ["weight_decay", "got [0.1]"]),
        ({"memory_size": 0}, ["memory_size", "got 0"]),
        ({"momentum": 0.9, "b1": 0.8}, ["momentum=0.9", "b1=0.8", "one base"]),
        ({"momentum": 0.9, "b2": 0.8}, ["momentum=0.9", "b2=0.8", "one base"]),
        ({"momentum": 0.9, "weight_decay": 0.1}, ["weight_decay=0.1", "one base"]),
    ],
)
def test_invalid_arguments_are_rejected(options, words):
    with raises_with_words(*words):
        adjust_hyperparameters(**{"alpha": 0.5, "learning_rate": 0.1} | options)
