"""All access to JAX behaviour that is private or differs between supported versions.

Each definition states when it can be removed, and tests/test_jax_compat.py fails at
that point.
"""

from traceback import walk_stack

import jax

# Whether XLA on CPU scatters into a bfloat16 array without converting all of it to
# float32. Remove when the minimum JAX is 0.11.2.
XLA_SCATTERS_BFLOAT16_IN_PLACE = jax.__version_info__ >= (0, 11, 2)

# Whether XLA on CPU schedules an in-place write after a fused read of the same array,
# instead of copying the array. Remove when the minimum JAX is 0.12.2.
XLA_ORDERS_WRITE_AFTER_READS = jax.__version_info__ >= (0, 12, 2)


def is_inside_pmap() -> bool:
    """Returns whether `jax.pmap` is tracing the caller.

    `pmap` is a `shard_map` with `check_vma=False`, and only the call stack
    distinguishes the two. Remove when `pmap` tracks varying axes in the minimum JAX; no
    release up to 0.12.2 does.
    """
    module_names = (frame.f_globals.get("__name__") for frame, _ in walk_stack(None))
    return "jax._src.pmap" in module_names
