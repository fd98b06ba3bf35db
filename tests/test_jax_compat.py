"""Each version-dependent definition is still required by a supported JAX."""

import re
import tomllib

import jax
import numpy as np

from fcgd_optax import _jax_compat
from tests.support.process import ROOT


def parse_version(text):
    return tuple(map(int, text.split(".")))


def test_no_definition_is_past_its_removal_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    minimum = re.search(r"\bjax>=([\d.]+)", " ".join(project["dependencies"]))[1]
    source = (ROOT / "fcgd_optax/_jax_compat.py").read_text("utf-8")
    removal_versions = re.findall(r"minimum JAX is (\d+(?:\.\d+)+)", source)
    assert parse_version(minimum) < min(map(parse_version, removal_versions))


def test_pmap_is_a_shard_map_that_does_not_track_varying_axes():
    def assert_untracked(array):
        assert jax.sharding.get_abstract_mesh().manual_axes
        assert not jax.typeof(array).manual_axis_type.varying
        assert _jax_compat.is_inside_pmap()
        return array

    jax.pmap(assert_untracked, devices=jax.devices("cpu"))(np.ones(4))
    assert not _jax_compat.is_inside_pmap()
