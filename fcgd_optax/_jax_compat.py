"""All access to JAX behaviour that is private or differs between supported versions.

Each definition states when it can be removed, and tests/test_jax_compat.py fails at
that point.
"""

from traceback import walk_stack

import jax
from jax.sharding import PartitionSpec

# Whether XLA on CPU scatters into a bfloat16 array without converting all of it to
# float32. Remove when the minimum JAX is 0.11.2.
XLA_SCATTERS_BFLOAT16_IN_PLACE = jax.__version_info__ >= (0, 11, 2)

# Whether XLA on CPU schedules an in-place write after a fused read of the same array,
# instead of copying the array. Remove when the minimum JAX is 0.12.2.
XLA_ORDERS_WRITE_AFTER_READS = jax.__version_info__ >= (0, 12, 2)


def get_varying_axes(*arrays: jax.Array) -> frozenset[str]:
    """Returns the `shard_map` axes along which at least one of `arrays` varies.

    Remove the `.vma` branch when the minimum JAX is 0.10.
    """
    axes: frozenset[str] = frozenset()
    for array_type in map(jax.typeof, arrays):
        if jax.__version_info__ >= (0, 10):
            axes |= array_type.manual_axis_type.varying
        else:
            axes |= array_type.vma
    return axes


def get_partitions(spec: PartitionSpec) -> tuple:
    """Returns the mesh axes that `spec` assigns to each array axis.

    Versions that have `.partitions` do not allow iteration over a `spec` with reduced
    axes. Replace this function with `spec.partitions` when the minimum JAX is 0.10.2.
    """
    return tuple(getattr(spec, "partitions", spec))


def is_inside_pmap() -> bool:
    """Returns whether `jax.pmap` is tracing the caller.

    From JAX 0.8, `pmap` is a `shard_map` with `check_vma=False`, and only the call
    stack distinguishes the two. Remove when `pmap` tracks varying axes in the minimum
    JAX; no release up to 0.12.2 does.
    """
    module_names = (frame.f_globals.get("__name__") for frame, _ in walk_stack(None))
    return "jax._src.pmap" in module_names
