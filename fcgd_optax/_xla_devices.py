"""Compiler workarounds for GPUs, and for programs that are sharded across devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def prevent_recomputation(array: jax.Array) -> jax.Array:
    """Returns `array` unchanged, behind an optimization barrier on GPUs.

    Without it, JAX 0.12.1 recomputes the mask in the kernel of every leaf.
    """
    barrier = lax.optimization_barrier
    return lax.platform_dependent(
        array, cuda=barrier, rocm=barrier, default=lambda array: array
    )


def get_static_size(array: jax.Array) -> float:
    """Returns `array.size`, or infinity if it is symbolic, as under `jax.export`."""
    return array.size if isinstance(array.size, int) else math.inf


def make_sharded_zeros(param: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns zeros with a data dependency on `param`, which propagates its sharding.

    A jitted `init` that used `zeros_like` would replicate the whole history on each
    device of an Auto mesh (jax-ml/jax#16080).
    """
    return jnp.where(False, param.astype(dtype), 0)


def gather_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `array[indices]`, also under `vmap` and `grad` on an Explicit mesh.

    That case requires `out_sharding`.
    """
    mesh = get_explicit_mesh(array, indices)
    sharding = None
    if mesh:
        sharding = jax.NamedSharding(mesh, jax.typeof(array).sharding.spec)
    return array.at[indices].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding
    )


def get_explicit_mesh(*arrays: jax.Array) -> jax.sharding.AbstractMesh | None:
    """Returns the first mesh of `arrays` that has an Explicit axis."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


@jax.custom_jvp
def cumprod(factors: jax.Array) -> jax.Array:
    """Returns `jnp.cumprod(factors)`, but differentiates it as a `lax.scan`.

    The derivative of `jnp.cumprod` crashes JAX 0.11.2's compiler under `shard_map`.
    """
    return jnp.cumprod(factors)


def _compute_cumprod_tangent(
    tangent: jax.Array, products: jax.Array, factors: jax.Array
) -> jax.Array:
    def multiply_factor(
        product: jax.Array, factor: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        product = product * factor
        return product, product

    def scan_products(factors: jax.Array) -> jax.Array:
        one = factors[0] ** 0  # Has the varying axes of `factors`, as a carry must.
        return lax.scan(multiply_factor, one, factors)[1]

    if not len(factors):
        return tangent
    return jax.jvp(scan_products, (factors,), (tangent,))[1]


cumprod.defjvps(_compute_cumprod_tangent)
