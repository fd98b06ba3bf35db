"""Meshes of CPU devices, and assertions on shardings."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-|reduce-scatter")

parametrize_axis_types = pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])


def make_mesh(axis_type="Auto", shape=(2, 2)):
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(devices, ("x", "y"), axis_types=(AxisType[axis_type],) * 2)


def assert_has_param_sharding(stored, mesh, spec, **options):
    """Asserts that a matrix's ring buffer or EMA has `spec` on its last two axes."""
    leading_axes = [None] * (stored.ndim - 2)
    expected = NamedSharding(mesh, P(*leading_axes, *spec), **options)
    assert stored.sharding.is_equivalent_to(expected, stored.ndim), stored.sharding
