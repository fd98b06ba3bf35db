"""Runs a jitted program many times on all cores, and caches the results on disk."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax
import joblib
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.stages import Wrapped
from tqdm.contrib.concurrent import thread_map

from benchmarks.common import timing

PACKAGES = ("jax", "jaxlib", "optax", "flax")
type Arguments = tuple[object, ...]


class RunResult(NamedTuple):
    """The scalar outputs of one run and the machine that ran it."""

    outputs: dict[str, float]
    machine: str


class _Batch(NamedTuple):
    program: Wrapped
    shared_input: object
    runs: Sequence[Arguments]
    description: str


class Cache:
    """Reuses a batch of runs only for the same program, inputs and package versions.

    A program is identified by its lowered text, which covers the library, the model and
    the training loop, and by the arrays that it closes over.
    """

    def __init__(self, directory: Path) -> None:
        memory = joblib.Memory(directory, verbose=0)
        self._execute_batch = memory.cache(_execute_batch, ignore=["batch"])

    def run_batch(
        self,
        program: Wrapped,
        shared_input: object,
        runs: Sequence[Arguments],
        description: str,
    ) -> list[RunResult]:
        """Returns the result of `program(shared_input, *run)` for each of `runs`."""
        traced = program.trace(shared_input, *runs[0])
        constants = [_hash_array(array) for array in find_constants(traced.jaxpr)]
        text = traced.lower().as_text()
        # Only strings are hashed together, because the hash of other objects depends on
        # which of them are the same object.
        key = [
            joblib.hash([text, *constants, *map(version, PACKAGES)]),
            *map(joblib.hash, jax.tree.leaves(shared_input)),
            repr(runs),
        ]
        return self._execute_batch(
            key, _Batch(program, shared_input, runs, description)
        )


def find_constants(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[jax.Array]:
    """Yields the arrays that `jaxpr` or any function nested in it closes over.

    From JAX 0.12.2, the lowered text omits the values of those over 1,024 bytes.
    """
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if isinstance(parameter, Jaxpr | ClosedJaxpr):
                yield from find_constants(parameter)


def _hash_array(array: jax.Array) -> str:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return joblib.hash(np.asarray(array))


def _execute_batch(key: list[str], batch: _Batch) -> list[RunResult]:
    """Executes `batch`. Only joblib reads `key`."""
    shared_input = jax.device_put(batch.shared_input)
    machine = timing.format_machine()

    def execute_run(arguments: Arguments) -> RunResult:
        arrays = jax.device_get(batch.program(shared_input, *arguments))
        outputs = {name: float(array) for name, array in arrays.items()}
        return RunResult(outputs, machine)

    return thread_map(
        execute_run,
        batch.runs,
        max_workers=os.cpu_count(),
        desc=batch.description,
        leave=False,
    )
