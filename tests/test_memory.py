"""The compiler's memory analysis shows that the history is never copied."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fcgd_optax import fcadam, fcgd, scale_by_fcgd
from tests.support.arrays import make_abstract_array
from tests.support.memory import count_bytes, measure_temporary_bytes
from tests.support.sharding import COLLECTIVE, make_mesh, parametrize_axis_types
from tests.support.variants import EMA, EXACT, MULTI_EMA, parametrize_variants

pytestmark = pytest.mark.version_sensitive

TREES = {
    "one leaf": jax.ShapeDtypeStruct((512, 512), jnp.float32),
    "layers": [
        jax.ShapeDtypeStruct(shape, jnp.float32)
        for shape in [(256, 256), (256,), (3, 3, 64, 64), (), (50_000,)]
    ],
}


@pytest.mark.pairwise
@pytest.mark.parametrize("use_scan", [False, True], ids=["alone", "scan"])
@pytest.mark.parametrize("factory", [fcgd, fcadam])
@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"history_dtype": "bfloat16"},
        {"history_dtype": "float8"},
        {"memory_size": 40},
    ],
    ids=str,
)
def test_temporary_memory_is_at_most_twice_the_parameters(
    options, tree, factory, use_scan
):
    params = TREES[tree]
    assert measure_temporary_bytes(
        factory(0.1, **options), params, use_scan
    ) <= 2 * count_bytes(params)


@pytest.mark.parametrize(
    ("options", "buffer_count"),
    [({}, 11), ({"memory_size": 3}, 4), ({"history_dtype": "bfloat16"}, 5.5)],
)
def test_state_size(options, buffer_count):
    params = TREES["layers"]
    assert (
        count_bytes(scale_by_fcgd(**options).init(params))
        == buffer_count * count_bytes(params) + 16
    )


@pytest.mark.parametrize("history_dtype", [None, "bfloat16", "float8"])
@pytest.mark.parametrize("factory", [fcgd, fcadam])
def test_vmap_over_states_copies_no_history(factory, history_dtype):
    tx, params = factory(0.1, history_dtype=history_dtype), TREES["layers"]
    assert measure_temporary_bytes(tx, params, batch_size=4) <= 2 * count_bytes(params)


@pytest.mark.parametrize("factory", [fcgd, fcadam])
def test_float8_state_size_and_temporary_memory(factory):
    tx, params = (
        factory(0.1, history_dtype="float8"),
        [make_abstract_array(256, 256), make_abstract_array(256)] * 8,
    )
    assert (
        count_bytes(jax.eval_shape(tx.init, params)[0])
        <= 11.5 * count_bytes(params) / 4
    )
    assert measure_temporary_bytes(tx, params) <= count_bytes(params)
    assert measure_temporary_bytes(optax.MultiSteps(tx, 4), params) < 4 * count_bytes(
        params
    )


@parametrize_variants(EXACT, EMA, MULTI_EMA)
@parametrize_axis_types
def test_init_and_update_allocate_one_shard_per_device(variant, axis_type):
    sharding, tx = (
        NamedSharding(make_mesh(axis_type), P("x", "y")),
        variant.make_adam(0.1),
    )
    param = jax.device_put(np.ones((512, 512), np.float32), sharding)
    shard = param.nbytes / 4
    init_transform = variant.make_transform().init
    init = jax.jit(init_transform).lower(param).compile().memory_analysis()
    state_bytes = count_bytes(jax.eval_shape(init_transform, param))
    assert init.output_size_in_bytes + init.temp_size_in_bytes < state_bytes / 4 + shard
    step = (
        jax.jit(tx.update, donate_argnums=(0, 1)).lower(param, tx.init(param)).compile()
    )
    assert step.memory_analysis().temp_size_in_bytes <= 2 * shard
    assert not COLLECTIVE.search(step.as_text())
