"""A restored run continues bit for bit, and states of released versions resume."""

import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from fcgd_optax import convert_state, fcadam, past_gradients, scale_by_fcgd
from tests.support.arrays import index_tree, sample_normal
from tests.support.assertions import assert_close, raises_with_words
from tests.support.checkpoints import SERIALIZERS, save_with_orbax
from tests.support.process import ROOT, run_python
from tests.support.runners import run_eagerly, run_with_loop
from tests.support.variants import (
    BFLOAT16,
    EMA,
    EXACT,
    FLOAT8,
    MULTI_EMA,
    compute_expected_sums,
    parametrize_variants,
)

GRADS = {"w": sample_normal(40, 4, 8), "b": sample_normal(40, seed=1)}
GRADS_BEFORE_SAVE = index_tree(GRADS, slice(15))
GRADS_AFTER_SAVE = index_tree(GRADS, slice(15, None))


def start_run(key, variant=EXACT):
    tx = variant.make_adam(0.1, alpha=0.5, key=key)
    return jax.jit(tx.update), tx.init(index_tree(GRADS, 0))


def resume_run(serializer, path, variant=EXACT):
    # A different key, so that the masks can only come from the checkpoint.
    update, like = start_run(99, variant)
    return run_with_loop(
        update, GRADS_AFTER_SAVE, SERIALIZERS[serializer].restore(path, like)
    )


@parametrize_variants(EXACT, BFLOAT16, FLOAT8, EMA, MULTI_EMA)
@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_restored_run_is_bit_identical(variant, serializer, tmp_path):
    update, state = start_run(jax.random.key(3), variant)
    _, state = run_with_loop(update, GRADS_BEFORE_SAVE, state)
    SERIALIZERS[serializer].save(tmp_path / "state.bin", state)
    resumed = resume_run(serializer, tmp_path / "state.bin", variant)
    chex.assert_trees_all_equal(resumed, run_with_loop(update, GRADS_AFTER_SAVE, state))


@pytest.mark.optimized  # As the new process is.
def test_run_restored_in_new_process_is_bit_identical(tmp_path):
    update, state = start_run(3)
    _, state = run_with_loop(update, GRADS_BEFORE_SAVE, state)
    for serializer, (save, _) in SERIALIZERS.items():
        save(tmp_path / f"{serializer}.bin", state)
    code = """
import pathlib, pickle, sys
from tests.test_checkpoints import SERIALIZERS, resume_run
directory = pathlib.Path(sys.argv[1])
results = [resume_run(name, directory / f"{name}.bin")[0] for name in SERIALIZERS]
(directory / "results").write_bytes(pickle.dumps(results))
"""
    run_python("-c", code, tmp_path)
    results = pickle.loads((tmp_path / "results").read_bytes())
    chex.assert_trees_all_equal(
        results, [run_with_loop(update, GRADS_AFTER_SAVE, state)[0]] * len(SERIALIZERS)
    )


@pytest.mark.parametrize("serializer", ["flax", "pickle"])
def test_released_format_1_state_resumes(serializer):
    """The files hold `scale_by_fcgd(0.5, key=7)` after 15 of the saved gradients.

    They are never written again. They also pin the masks on every version of JAX.
    """
    directory, tx = ROOT / "tests/data/format-1", scale_by_fcgd(0.5)
    saved = flax.serialization.msgpack_restore((directory / "run.msgpack").read_bytes())
    like = tx.init(index_tree(saved["grads"], 0))
    state = SERIALIZERS[serializer].restore(directory / f"state.{serializer}", like)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, like)
    updates, _ = run_with_loop(
        tx.update, index_tree(saved["grads"], slice(15, None)), state
    )
    assert_close(updates, saved["next_updates"], 1e-6)
    reference_updates = index_tree(
        compute_expected_sums(saved["grads"], 0.5, key=7), slice(15, None)
    )
    assert_close(reference_updates, saved["next_updates"], 1e-12)


def test_ring_buffer_has_documented_layout():
    tx, grads = scale_by_fcgd(), sample_normal(15, 2)
    _, state = run_with_loop(tx.update, grads, tx.init(grads[0]))
    assert (state.step, state.newest) == (15, 15 % 11)
    for t in range(5, 16):
        np.testing.assert_array_equal(state.history[t % 11], grads[t - 1])


RELEASED_CASES = {
    "bfloat16-history": ("float32", {"history_dtype": "bfloat16"}),
    "bfloat16-parameters": ("bfloat16", {}),
    "float16-parameters": ("float16", {}),
    "memory_size-4": ("float32", {"memory_size": 4}),
    "unmasked": ("float32", {"perturb": False}),
}


def load_released_state(directory, serializer, tx, dtype="float32"):
    """Returns a saved state, the gradients that follow, and its release's updates."""

    def read_msgpack(path):
        return flax.serialization.msgpack_restore(path.read_bytes())

    grads = read_msgpack(ROOT / "tests/data/format-1/run.msgpack")["grads"]
    grads = jax.tree.map(lambda g: g[15:].astype(jnp.dtype(dtype)), grads)
    directory = ROOT / "tests/data" / directory
    state = SERIALIZERS[serializer].restore(
        directory / f"state.{serializer}", tx.init(index_tree(grads, 0))
    )
    return state, grads, read_msgpack(directory / "next_updates.msgpack")


@pytest.mark.parametrize("serializer", ["flax", "pickle"])
@pytest.mark.parametrize("case", RELEASED_CASES)
def test_released_format_1_states_with_options_resume(case, serializer):
    dtype, options = RELEASED_CASES[case]
    tx = scale_by_fcgd(0.5, **options)
    state, grads, expected = load_released_state(
        f"format-1/{case}", serializer, tx, dtype
    )
    assert_close(
        run_eagerly(tx, grads, state)[0], expected, 2 * float(jnp.finfo(dtype).eps)
    )


@pytest.mark.parametrize("convert", [False, True])
def test_released_float16_history_is_promoted_for_float32_gradient(convert):
    tx = scale_by_fcgd(0.5, perturb=False)
    state, grads, _ = load_released_state(
        "format-1/float16-parameters", "flax", tx, "float16"
    )
    before = past_gradients(state)
    if convert:
        state = convert_state(state, tx.init(index_tree(grads, 0)))
        assert state.history["w"].dtype == jnp.float32
    large_grad = jax.tree.map(lambda g: np.full(g.shape[1:], 1e5, np.float32), grads)
    after = past_gradients(tx.update(large_grad, state)[1])
    chex.assert_trees_all_equal(index_tree(after, 0), large_grad)
    chex.assert_trees_all_equal(
        index_tree(after, slice(1, None)), index_tree(before, slice(9))
    )


@pytest.mark.parametrize("serializer", ["flax", "pickle"])
@pytest.mark.parametrize(
    ("saved", "requested"), [("float8_e4m3fn", None), ("float16", "float16")]
)
def test_released_history_with_insufficient_range_resumes_after_conversion(
    saved, requested, serializer
):
    tx = scale_by_fcgd(0.5)
    state, grads, expected = load_released_state(
        f"format-1/{saved}-history", serializer, tx
    )
    with raises_with_words(saved, "convert_state"):
        scale_by_fcgd(0.5, history_dtype=requested).update(index_tree(grads, 0), state)
    state = convert_state(state, tx.init(index_tree(grads, 0)))
    assert_close(
        tx.update(index_tree(grads, 0), state)[0], index_tree(expected, 0), 1e-6
    )


@pytest.mark.parametrize("serializer", ["flax", "pickle"])
@pytest.mark.parametrize(
    ("directory", "variant"),
    [("format-2", FLOAT8), ("format-3", EMA), ("format-4", MULTI_EMA)],
    ids=str,
)
def test_released_state_of_later_format_resumes(directory, variant, serializer):
    """The files hold the same run as format 1's, from `variant` at alpha 0.5."""
    tx = variant.make_transform(0.5)
    state, grads, expected = load_released_state(directory, serializer, tx)
    assert state.step == 15
    assert_close(run_eagerly(tx, grads, state)[0], expected, 1e-6)


@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_restored_state_converts_to_another_layout(serializer, tmp_path):
    update, state = start_run(3)
    _, state = run_with_loop(update, GRADS_BEFORE_SAVE, state)
    SERIALIZERS[serializer].save(tmp_path / "state.bin", state)
    restored = SERIALIZERS[serializer].restore(tmp_path / "state.bin", start_run(99)[1])
    tx = fcadam(0.1, alpha=0.5, memory_size=4, history_dtype="bfloat16")
    converted = convert_state(restored, tx.init(index_tree(GRADS, 0)))
    expected = jax.tree.map(lambda g: g[14:10:-1].astype(jnp.bfloat16), GRADS)
    assert_close(past_gradients(converted), expected, 0)
    chex.assert_trees_all_equal(converted[1], state[1])
    assert tx.update(index_tree(GRADS_AFTER_SAVE, 0), converted)[1][0].step == 16


@parametrize_variants(EXACT, FLOAT8, EMA, MULTI_EMA)
def test_pickle_names_no_private_module(variant):
    saved = pickle.dumps(variant.make_transform().init(1.0))
    assert b"fcgd_optax" in saved
    assert b"fcgd_optax._" not in saved


def test_partial_restore_onto_float8_gives_empty_history(tmp_path):
    grad = np.float32([1, 10, 126, 1000])
    tx, float8_tx = (scale_by_fcgd(history_dtype=d) for d in (None, "float8"))
    save_with_orbax(tmp_path / "state", tx.update(grad, tx.init(grad))[1])
    like = float8_tx.init(grad)
    args = ocp.checkpoint_utils.construct_restore_args(like)
    restore = ocp.args.PyTreeRestore(like, args, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        state = checkpointer.restore(tmp_path / "state", restore)
    assert state.history.any()
    np.testing.assert_array_equal(float8_tx.update(grad, state)[0], grad)
