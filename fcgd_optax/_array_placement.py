"""Gives state arrays the sharding and the memory space of their parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding, reshard

from fcgd_optax import _xla_devices


def add_buffer_axis(placement: Any) -> Any:
    """Prepends an unsharded axis to a sharding, spec, format or tuple of axis names."""
    if isinstance(placement, NamedSharding):
        return placement.update(spec=add_buffer_axis(placement.spec))
    if isinstance(placement, Sharding):
        return placement
    if isinstance(placement, PartitionSpec):
        return placement.update(partitions=(None, *placement.partitions))
    if hasattr(placement, "layout"):  # A jax.experimental.layout.Format.
        layout = placement.layout
        if hasattr(layout, "major_to_minor"):
            axis_order = (0, *(axis + 1 for axis in layout.major_to_minor))
            layout = layout.update(major_to_minor=axis_order)
        return type(placement)(layout, add_buffer_axis(placement.sharding))
    return (None, *placement)


def remove_buffer_axis(sharding: NamedSharding) -> NamedSharding:
    """Returns the sharding of one entry of a ring buffer that has `sharding`."""
    spec = sharding.spec
    return sharding.update(spec=spec.update(partitions=spec.partitions[1:]))


def get_committed_sharding(array: Any) -> NamedSharding | None:
    """Returns the sharding of a concrete array that is committed to a mesh."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "committed", False):
        return None
    return array.sharding if isinstance(array.sharding, NamedSharding) else None


def get_varying_axes(*arrays: jax.Array) -> frozenset[str]:
    """Returns the `shard_map` axes along which at least one of `arrays` varies."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def allocate_zeros(
    param: jax.Array, dtype: np.dtype, buffer_length: int | None = None
) -> jax.Array:
    """Returns zeros placed like `param`, with a leading axis of `buffer_length`."""
    leading_shape = () if buffer_length is None else (buffer_length,)
    sharding = get_committed_sharding(param)
    if sharding is None:
        return _allocate_traced_zeros(param, dtype, leading_shape)
    if leading_shape:
        sharding = add_buffer_axis(sharding)
    return jnp.zeros((*leading_shape, *param.shape), dtype, device=sharding)


@functools.partial(jax.jit, static_argnames=("dtype", "leading_shape"))
def _allocate_traced_zeros(
    param: jax.Array, dtype: np.dtype, leading_shape: tuple[int, ...]
) -> jax.Array:
    zeros = _xla_devices.make_sharded_zeros(move_to_device(param), dtype)
    return restore_placement(lax.broadcast(zeros, leading_shape), like=param)


def move_to_device(array: jax.Array) -> jax.Array:
    """Returns `array` in device memory with no reduced axes, as arithmetic requires."""
    return _set_placement(jnp.asarray(array), jax.memory.Space.Device, frozenset())


def restore_placement(array: jax.Array, like: jax.Array) -> jax.Array:
    """Inverts `move_to_device`: applies the memory space and reduced axes of `like`."""
    like_type = jax.typeof(like)
    return _set_placement(
        array, like_type.memory_space, like_type.sharding.spec.reduced
    )


def _set_placement(
    array: jax.Array, memory_space: Any, reduced_axes: frozenset[str]
) -> jax.Array:
    array_type = jax.typeof(array)
    if array_type.sharding.spec.reduced != reduced_axes:
        spec = array_type.sharding.spec.update(reduced=reduced_axes)
        array = reshard(array, array_type.sharding.update(spec=spec))
    if array_type.memory_space != memory_space:
        array = jax.device_put(array, memory_space)
    return array


def align_shardings(stack: jax.Array, entry: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Shards `stack` and a new `entry` for it over the Explicit axes of either."""
    if not _xla_devices.get_explicit_mesh(stack, entry):
        return stack, entry
    # The type of a sum has the combined sharding. `zeros_like` can drop a sharding.
    sharding = jax.typeof(stack[0].astype(entry.dtype) + entry).sharding
    return reshard(stack, add_buffer_axis(sharding)), reshard(entry, sharding)
