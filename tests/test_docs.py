"""Every Python block of the manual runs, and each recipe does what its text says."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fcgd_optax
from tests.support.assertions import assert_close, raises_with_words
from tests.support.examples import (
    PAGES,
    SETUP_CODE,
    generate_scripts,
    read_code_blocks,
    read_example,
    read_section,
)
from tests.support.process import ROOT
from tests.support.runners import run_with_scan


@functools.cache
def run_code(code):
    """Executes `code` once, and returns its global variables. Do not modify them."""
    namespace = {"__name__": "example"}
    exec(code, namespace)
    return namespace


def run_example(page_name, heading, index=0):
    return run_code(SETUP_CODE + read_example(page_name, heading, index))


def make_nnx_model_and_optimizer(tx):
    model = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def get_arrays(tree):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=name) for name, code in generate_scripts()]
)
def test_documentation_example_runs(code):
    if "from benchmarks" in code:
        pytest.importorskip("pandas", reason="requires the benchmarks extra")
    run_code(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub("[?,]", "", x).replace(" ", "-") for x in headings]


def test_readme_example_converges():
    namespace = run_code(read_code_blocks(ROOT / "README.md")[1])
    assert namespace["loss"] < 1e-6
    assert namespace["params"].tolist() == pytest.approx([1, -2, 3], abs=1e-3)


def test_api_page_lists_every_public_signature():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    for name in fcgd_optax.__all__:
        item = getattr(fcgd_optax, name)
        parameters = [
            p.replace(annotation=p.empty)
            for p in inspect.signature(item).parameters.values()
        ]
        assert f"`{name}{inspect.Signature(parameters)}`" in page


def test_version_matches_citation_and_changelog():
    version = fcgd_optax.__version__
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def read_numeric_rows(page_name, heading):
    lines = re.findall(r"(?m)^\| ([\d. |]+) \|$", read_section(page_name, heading))
    assert len(lines) == 3
    return [[float(cell) for cell in line.split("|")] for line in lines]


def test_tables_of_weights_and_gains_match_the_library():
    for alpha, *weights, gain in read_numeric_rows("method.md", "The weights"):
        expected = np.asarray(fcgd_optax.gl_weights(alpha))[[1, 2, 3, 10]]
        assert weights == pytest.approx(expected, abs=5.1e-5)
        assert gain == round(float(fcgd_optax.expected_gain(alpha)), 2)
    heading = "Converting tuned hyperparameters"
    for alpha, gain, b1 in read_numeric_rows("tuning.md", heading):
        options = fcgd_optax.adjust_hyperparameters(alpha, learning_rate=1.0, b1=0.9)
        assert gain == round(1 / options["learning_rate"], 2)
        assert b1 == round(options["b1"], 2)


def test_tuning_example_preserves_weight_decay_per_step():
    example = run_example("tuning.md", "Converting tuned hyperparameters")
    tx, params = example["adamw_tx"], example["params"]
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert_close(updates, optax.tree.scale(-1e-3 * 0.1, params))


def test_apply_if_finite_must_enclose_the_history():
    def sum_updates_after_one_nan(tx):
        def update(state, grad):
            return tx.update(grad, state, 0.0)[::-1]

        grads = jnp.ones(15).at[1].set(jnp.nan)
        return jax.lax.scan(update, tx.init(jnp.zeros(())), grads)[1].sum()

    example = run_example("recipes.md", "Order of transformations")
    assert sum_updates_after_one_nan(example["tx"]) < 0
    guarded_adam = optax.apply_if_finite(optax.adam(0.1), 5)
    wrong_order = optax.chain(fcgd_optax.scale_by_fcgd(), guarded_adam)
    assert jnp.isnan(sum_updates_after_one_nan(wrong_order))


def test_accumulation_recipe_forwards_alpha_and_skips_a_nan():
    tx = run_example("recipes.md", "Gradient accumulation", index=1)["tx"]
    state, update = tx.init(jnp.zeros(())), jax.jit(tx.update)
    for grad in (5, 5, 5, np.nan, 5):
        _, state = update(jnp.float32(grad), state, alpha=0.1)
    # Both mean gradients are clipped to 1, so mu = 0.9 * 0.1 * 1 + 0.1 * D_t.
    weighted_sum = (optax.tree.get(state, "mu") - 0.09) / 0.1
    assert weighted_sum == pytest.approx(1.45, rel=1e-5)


def test_fine_tuning_example_continues_the_schedule_and_the_accumulation():
    state = run_example("checkpoints.md", "Adding or removing a history")["state"]
    _, (history, (adam, _, schedule)) = state.inner_opt_state
    assert (state.mini_step, state.gradient_step) == (0, 3)
    assert (history.step, adam.count, schedule.count) == (2, 3, 3)


def test_nnx_example_continues_the_moments():
    example = run_example("checkpoints.md", "Adding or removing a history", index=1)
    optimizer = example["optimizer"]
    _, (history, (adam, _)) = optimizer.opt_state
    assert get_arrays((history.step, adam.count, optimizer.step)) == [1, 2, 2]


def test_documented_update_sizes_after_a_switch():
    heading = "The size of the updates after a switch"
    rows = re.findall(
        r"(?m)^\| \w+ \| ([\d. |]+) \|$", read_section("checkpoints.md", heading)
    )
    adam, grads = optax.adam(1.0), np.ones(10_000, np.float32)
    _, state = run_with_scan(adam, grads)
    adjusted = fcgd_optax.adjust_hyperparameters(0.1, learning_rate=1.0, b1=0.9)
    for row, options in zip(
        rows, ({"learning_rate": 1.0, "alpha": 0.1}, adjusted), strict=True
    ):
        tx = fcgd_optax.fcadam(**options, history="ema")
        updates, _ = run_with_scan(
            tx, grads, fcgd_optax.convert_state(state, tx.init(grads[0]))
        )
        expected = [float(cell) for cell in row.split("|")]
        assert -np.asarray(updates)[[0, 49, 499, 4999]] == pytest.approx(
            expected, abs=0.005
        )


def test_nnx_checkpoint_restores_the_whole_state():
    example = run_example("checkpoints.md", "Saving and resuming", index=1)
    actual, expected = (get_arrays(example[n]) for n in ("restored", "optimizer"))
    assert all(array.any() for array in expected)
    assert_close(actual, expected, tolerance=0)


@pytest.mark.parametrize("use_nnx", [False, True])
def test_logged_lag_is_the_lag_that_was_dropped(use_nnx):
    example = run_example("research.md", "Logging")
    tx, get_metrics = example["tx"], example["get_metrics"]
    model, optimizer = make_nnx_model_and_optimizer(tx)
    grads = optax.tree.ones_like(nnx.state(model) if use_nnx else example["params"])
    state, update = tx.init(example["params"]), jax.jit(tx.update)
    update_nnx = nnx.jit(nnx.Optimizer.update)
    weights, logged_lags = np.asarray(fcgd_optax.gl_weights(0.5)), set()
    for step in range(40):
        if use_nnx:
            update_nnx(optimizer, model, grads)
            state = nnx.as_pure(optimizer.opt_state)
        else:
            _, state = update(grads, state)
        metrics = get_metrics(state)
        assert metrics["gradient_norm"] == pytest.approx(1)
        if step >= 10:
            # The gradient is constant, so the sum lacks exactly the dropped weight.
            expected = weights.sum() - weights[metrics["dropped_lag"]]
            assert metrics["weighted_sum_norm"] == pytest.approx(expected, abs=1e-5)
            logged_lags.add(int(metrics["dropped_lag"]))
    assert len(logged_lags) > 5


@pytest.mark.parametrize("index", [0, 1], ids=["plain", "nnx"])
def test_adaptive_alpha_follows_the_cosine(index):
    example = run_example("research.md", "Adaptive alpha", index)
    assert example["alpha"] == pytest.approx(1, abs=0.01)
    tx, grads = example["tx"], jnp.array([3.0, 4.0])
    _, state = tx.update(grads, tx.init(grads), alpha=1.0)
    assert example["compute_alpha"](-grads, state) == pytest.approx(0.1)


def test_learning_alpha_lowers_the_loss():
    example = run_example("research.md", "Sweeping and learning alpha")
    compute_final_loss, zero = jax.jit(example["compute_final_loss"]), jnp.float32(0)
    assert len(set(example["losses"].tolist())) == 3
    assert example["losses"][1] == pytest.approx(compute_final_loss(zero, 1))
    assert compute_final_loss(example["logit"], 0) < compute_final_loss(zero, 0)


@pytest.mark.parametrize("index", [1, 2], ids=["plain", "nnx"])
def test_injected_alpha_is_kept_after_an_update(index):
    heading = "Changing hyperparameters during training"
    example = run_example("recipes.md", heading, index)
    state = example["state"] if index == 1 else example["optimizer"].opt_state
    assert get_arrays(state[1].hyperparams["alpha"]) == [0.5]


@pytest.mark.parametrize("history_dtype", [None, "float8"])
def test_reset_row_zeroes_only_that_row(history_dtype):
    heading = "Resetting part of a parameter"
    setup_code = SETUP_CODE.replace("(1e-2)", f"(1e-2, {history_dtype=})")
    example = run_code(setup_code + read_example("checkpoints.md", heading))
    model, optimizer = make_nnx_model_and_optimizer(example["tx"])
    optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    (nnx_code,) = re.findall("`(nnx.*)`", read_section("checkpoints.md", heading))
    exec(nnx_code, example | {"nnx": nnx, "optimizer": optimizer})
    for state in (example["state"], optimizer.opt_state):
        past_bias, past_kernel = get_arrays(fcgd_optax.past_gradients(state))
        _, mu_kernel = get_arrays(state[1][1][0].mu)
        assert past_bias[0].all()
        for kernel in (past_kernel[0], mu_kernel):
            assert kernel.any(axis=1).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("page_name", "heading"),
    [
        ("recipes.md", "Weight decay"),
        ("recipes.md", "Order of transformations"),
        ("research.md", "Custom masks"),
        ("research.md", "Alpha per parameter group"),
    ],
)
def test_transformation_gives_the_same_result_in_nnx(page_name, heading):
    example = run_example(page_name, heading)
    tx, x = example["tx"], example["x"]
    model, optimizer = make_nnx_model_and_optimizer(tx)
    params = optax.tree.scale(1.0, nnx.to_pure_dict(nnx.state(model)))
    expected, _ = example["train"](tx, params, tx.init(params))

    @nnx.jit
    def train_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(x) ** 2))(model))

    for _ in range(3):
        train_step(model, optimizer)
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected)


@pytest.mark.parametrize(
    ("page_name", "heading", "result_name"),
    [
        ("recipes.md", "Gradient accumulation", "params"),
        ("devices.md", "State in host memory", "params"),
        ("research.md", "Sweeping and learning alpha", "losses"),
    ],
)
def test_recipe_gives_the_same_result_for_a_split_nnx_model(
    page_name, heading, result_name
):
    setup_code = SETUP_CODE + read_example("recipes.md", "Flax NNX", index=1)
    actual, expected = (
        run_code(setup_code + loss_code + read_example(page_name, heading))[result_name]
        for loss_code in ("compute_loss = compute_model_loss\n", "")
    )
    assert_close(actual, expected)


def test_conversion_to_float8_flushes_relatively_tiny_elements():
    grads = jnp.array([1, 1e-12])
    tx = fcgd_optax.scale_by_fcgd()
    _, state = tx.update(grads, tx.init(grads))
    like = fcgd_optax.scale_by_fcgd(history_dtype="float8").init(grads)
    converted = fcgd_optax.convert_state(state, like)
    assert fcgd_optax.past_gradients(converted)[0].tolist() == [1, 0]


@pytest.mark.parametrize("make_optimizer", [fcgd_optax.fcadam, fcgd_optax.fcadamw])
def test_float16_params_need_a_larger_eps(make_optimizer):
    def compute_update(**options):
        tx, zero = make_optimizer(0.1, **options), jnp.float16(0)
        return tx.update(zero, tx.init(zero), zero)[0]

    assert compute_update(eps=6.2e-5) == 0
    with raises_with_words("eps=1e-08", "float16"):
        compute_update()
