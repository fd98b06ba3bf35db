"""Training of models that use random numbers, mutable state and a mode flag."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from benchmarks import training
from benchmarks.data import Data, Split
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.workloads import Workload
from tests.support.arrays import sample_normal
from tests.support.assertions import raises_with_words
from tests.support.examples import read_example

INPUTS = 3 + sample_normal(16, 2)
SPLIT = Split(INPUTS, np.zeros_like(INPUTS))
DATA = Data(SPLIT, SPLIT, SPLIT)
STEP_COUNT = 5


class Recorder(nn.Module):
    """Records its mode and its random numbers, one row per step."""

    @nn.compact
    def __call__(self, x, train=False):
        log = self.variable("log", "rows", jnp.zeros, (STEP_COUNT, 3))
        samples = [jax.random.uniform(self.make_rng(x)) for x in ("dropout", "noise")]
        log.value = jnp.vstack([log.value[1:], jnp.array([train, *samples])])
        return nn.Dense(2)(x)


class Normalizer(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.BatchNorm(not train, momentum=0.5, epsilon=0)(x)


def train_model(model, seed=0, name="SGD", **hyperparameters):
    workload = Workload("Test", None, model, STEP_COUNT, batch_size=None)
    _, variables = training.train_with_cosine_decay(
        workload, OPTIMIZERS[name], DATA, hyperparameters, seed
    )
    return workload, variables


def test_each_step_and_seed_has_its_own_random_numbers():
    def get_log(seed, name):
        _, variables = train_model(Recorder(), seed, name, learning_rate=0.1)
        return np.asarray(variables.state["log"]["rows"])

    first, other_seed = get_log(0, "SGD"), get_log(1, "SGD")
    assert (first[:, 0] == 1).all()
    assert len(np.unique([first[:, 1:], other_seed[:, 1:]])) == 4 * STEP_COUNT
    np.testing.assert_array_equal(get_log(0, "Adam"), first)


def test_batch_statistics_are_updated_by_model_and_used_in_evaluation():
    workload, variables = train_model(Normalizer(), learning_rate=0.0)
    fraction = 1 - 0.5**STEP_COUNT
    mean, variance = fraction * INPUTS.mean(0), 1 + fraction * (INPUTS.var(0) - 1)
    statistics = variables.state["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose(statistics["mean"], mean, rtol=1e-5)
    np.testing.assert_allclose(statistics["var"], variance, rtol=1e-4)
    actual_loss = training.compute_evaluation_loss(workload, variables, SPLIT)
    assert actual_loss == pytest.approx(np.mean((INPUTS - mean) ** 2 / variance), 1e-4)


def test_weight_decay_does_not_change_batch_statistics():
    _, variables = train_model(
        Normalizer(), name="Adam", learning_rate=0.1, weight_decay=5.0
    )
    mean = variables.state["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(mean, (1 - 0.5**STEP_COUNT) * INPUTS.mean(0), rtol=1e-5)
    assert (variables.params["params"]["BatchNorm_0"]["scale"] < 0.5).all()


class Offset(nn.Module):
    """Adds 1 in training mode. Subclasses name the flag in different ways."""

    def add_offset(self, x, is_training):
        return x * self.param("scale", nn.initializers.zeros, ()) + is_training


class RequiredArgument(Offset):
    @nn.compact
    def __call__(self, x, *, is_training):
        return self.add_offset(x, is_training)


class InvertedArgument(Offset):
    @nn.compact
    def __call__(self, x, deterministic=True):
        return self.add_offset(x, not deterministic)


class Attribute(Offset):
    training: bool = False

    @nn.compact
    def __call__(self, x):
        return self.add_offset(x, self.training)


@pytest.mark.parametrize(
    "model",
    [RequiredArgument(), InvertedArgument(), Attribute(), Attribute(True)],
    ids=lambda model: type(model).__name__,
)
def test_mode_flag_is_set_in_training_and_in_evaluation(model):
    workload, key = Workload("Test", None, model, 1), jax.random.key(0)
    variables = training.init_model(workload, DATA, 0)
    assert training.compute_training_loss(workload, variables, SPLIT, key)[0] == 1
    assert training.compute_evaluation_loss(workload, variables, SPLIT) == 0


def test_loss_that_calls_network_twice_advances_state_and_key():
    def compute_loss(network, split):
        return (network(split.x) + network(split.x)).sum()

    workload = Workload("Test", None, Recorder(), 1, loss=compute_loss)
    variables = training.init_model(workload, DATA, 0)
    _, mutable = training.compute_training_loss(
        workload, variables, SPLIT, jax.random.key(1)
    )
    # The initialization wrote the third row from the end.
    assert len(np.unique(mutable["log"]["rows"][-3:, 1])) == 3
    assert (mutable["log"]["rows"][-3:, 0] == 1).all()


class Bridged(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nnx.bridge.to_linen(nnx.BatchNorm, 2, name="nnx_model")(x)


class Forwarding(nn.Module):
    @nn.compact
    def __call__(self, x, **kwargs):
        return Normalizer()(x, **kwargs)


class Forgetting(nn.Module):
    block: nn.Module

    def __call__(self, x, train):
        return self.block(x)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Bridged(), ["bridged NNX"]),
        (nn.Sequential([Normalizer()]), ["Normalizer", "training mode", "train=False"]),
        (Forwarding(), ["Normalizer", "training mode", "train=False"]),
        (Forgetting(Normalizer()), ["Normalizer", "train=False"]),
        (Forgetting(Attribute()), ["Attribute", "training=False"]),
        (
            nn.Sequential([nn.Dense(2), nn.Dropout(0.5, deterministic=False)]),
            ["Dropout", "evaluation mode", "deterministic=False"],
        ),
    ],
    ids=["bridge", "Sequential", "kwargs", "argument", "attribute", "always training"],
)
def test_module_whose_mode_cannot_be_set_is_rejected(model, words):
    def train_and_evaluate():
        workload, variables = train_model(model, learning_rate=0.1)
        return training.compute_evaluation_loss(workload, variables, SPLIT)

    with raises_with_words(*words, "Model(init, apply)"):
        jax.eval_shape(train_and_evaluate)


def test_model_with_a_flag_may_freeze_a_submodule():
    model = Forgetting(nn.BatchNorm(use_running_average=True))
    _, variables = train_model(model, learning_rate=0.1)
    assert not variables.state["batch_stats"]["block"]["mean"].any()


class NoisyScan(nn.Module):
    @nn.compact
    def __call__(self, x):
        def draw_noise(module, carry, _):
            return carry, jax.random.uniform(module.make_rng("noise"))

        split_rngs = {"params": False, "noise": True}
        _, noise = nn.scan(draw_noise, split_rngs=split_rngs, length=4)(self, 0, None)
        return noise + self.param("bias", nn.initializers.zeros, ())


def test_each_iteration_of_a_lifted_scan_draws_its_own_noise():
    workload = Workload("Test", None, NoisyScan(), 1)
    variables = training.init_model(workload, DATA, 0)
    noise, _ = workload.get_model().apply(*variables, jax.random.key(0), INPUTS, True)
    assert len(np.unique(noise)) == 4


@pytest.mark.parametrize("index", [0, 1], ids=["NNX", "Haiku"])
def test_manual_models_use_dropout_and_batch_statistics_only_in_training(index):
    namespace = {}
    exec(
        read_example("measuring.md", "NNX, Haiku and other libraries", index), namespace
    )
    model, inputs = namespace["model"], 3 + sample_normal(16, 10)
    split = Split(inputs, sample_normal(16, 1))
    workload = Workload("Test", None, model, STEP_COUNT, batch_size=None)
    initial, final = training.train_with_cosine_decay(
        workload,
        OPTIMIZERS["SGD"],
        Data(split, split, split),
        {"learning_rate": 0.1},
        0,
    )
    for before, after in zip(initial, final, strict=True):
        assert optax.tree.norm(optax.tree.sub(after, before)) > 0.01

    def apply_model(seed, is_training, row_count=16):
        key = jax.random.key(seed)
        return model.apply(*final, key, inputs[:row_count], is_training)[0][:4]

    assert not np.allclose(apply_model(0, True), apply_model(1, True))
    np.testing.assert_allclose(apply_model(0, True), apply_model(0, True))
    # In evaluation, an output depends neither on the key nor on the other rows.
    np.testing.assert_allclose(apply_model(0, False), apply_model(1, False, 4), 1e-4)
