import gc
import os

import hypothesis
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests.support import case_selection

# The imported packages make each full garbage collection slow.
gc.set_threshold(100_000)
# Several test processes run at once, and each would reserve most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=15
)
hypothesis.settings.load_profile("seeded")

# Part of the key of JAX's caches, so that one platform never reuses another's traces.
PLATFORM_CONTEXT = jax.make_user_context("native")


def pytest_addoption(parser):
    parser.addoption(
        "--samples",
        type=int,
        default=24,
        help="number of configurations in test_differential.py; default: %(default)s",
    )
    parser.addoption(
        "--combinations",
        choices=["all", "pairs", "values"],
        default="pairs",
        help="which combinations of parameters to run; see support/case_selection.py",
    )


@pytest.hookimpl(trylast=True)  # After -k and -m have deselected cases.
def pytest_collection_modifyitems(config, items):
    items[:] = case_selection.select_cases(items, config.getoption("combinations"))


@pytest.fixture
def platform(request, monkeypatch):
    """Selects this device's update (`native`) or the update for GPUs (`cuda`).

    TPUs use the same update as GPUs, apart from a barrier that changes no value.
    """

    def call_cuda_branch(*args, default, cuda=None, **other_branches):
        return (cuda or default)(*args)

    if request.param == "cuda":
        monkeypatch.setattr(jax.lax, "platform_dependent", call_cuda_branch)
    with PLATFORM_CONTEXT(request.param):
        yield


@pytest.fixture(autouse=True, scope="session")
def enable_compilation_cache(tmp_path_factory, worker_id):
    """Compiles identical programs once per run, whichever test traced them."""
    directory = tmp_path_factory.getbasetemp()
    if worker_id != "master":  # Each xdist worker has a subdirectory of the run's.
        directory = directory.parent
    jax.config.update("jax_compilation_cache_dir", str(directory / "compilation_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX has disabled the cache if anything was compiled during collection.
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def disable_llvm_optimizations(request):
    """Shortens compilation, unless a test is marked `optimized`."""
    is_optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture
def configure_jax():
    """Returns a function that sets JAX options until the end of the test."""
    original_values = {}

    def set_options(**options):
        for name, value in options.items():
            original_values.setdefault(name, jax.config.values[name])
            jax.config.update(name, value)

    yield set_options
    for name, value in original_values.items():
        jax.config.update(name, value)


@pytest.fixture
def strict_promotion(configure_jax):
    configure_jax(jax_numpy_rank_promotion="raise", jax_numpy_dtype_promotion="strict")
