"""Two processes on loopback. Run as a module, this file is one of them."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fcgd_optax import fcadam
from tests.support.arrays import STEP_COUNT, sample_normal
from tests.support.assertions import assert_close
from tests.support.process import run_python
from tests.support.runners import run_with_scan
from tests.support.variants import EXACT

GRADS = sample_normal(STEP_COUNT, 4, 3)
TX = fcadam(0.1, alpha=0.5)


def run_worker(address, rank, path):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        initialization_timeout=120,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
    grads = [
        jax.make_array_from_callback(g.shape, sharding, g.__getitem__) for g in GRADS
    ]
    step, runs = jax.jit(TX.update, donate_argnums=1), []
    for init in (TX.init, jax.jit(TX.init)):
        state, updates = init(grads[0]), []
        assert state[0].history.addressable_data(0).shape == (11, 2, 3)
        for grad in grads:
            update, state = step(grad, state)
            updates.append(update.addressable_data(0))
        runs.append(updates)
    np.save(path, runs)
    jax.distributed.shutdown()


def test_two_processes_match_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    paths = [tmp_path / f"{rank}.npy" for rank in range(2)]
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda i: run_python("-m", __name__, address, i, paths[i]), range(2)
            )
        )
    for updates in np.concatenate([np.load(path) for path in paths], axis=2):
        assert_close(updates, run_with_scan(TX, GRADS)[0], 1e-6)
        assert_close(updates, EXACT.compute_expected_adam(GRADS, 0.5, 0.1))


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
