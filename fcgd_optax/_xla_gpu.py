"""The ring buffer update, restructured for XLA on GPUs. TPUs also compile it.

XLA merges kernels of the same shape if they share an operand that is not a scalar. The
workarounds use that rule to separate the kernels of large leaves, and to merge those of
small ones. They change no result. `python -m benchmarks.h100` fails without any one of
them, and also once one can be removed.
"""

import jax
import jax.numpy as jnp

from fcgd_optax import _ring_buffer
from fcgd_optax._ring_buffer import RingBuffer, SumTerms
from fcgd_optax._xla_devices import get_static_size, prevent_recomputation

# Both thresholds are estimates, and have not been timed on a GPU.
# The sum of a leaf of this size takes several times as long as a kernel launch.
LARGE_LEAF_SIZE = 2**19
# Rewriting all of a buffer of this size takes less time than a kernel launch.
_SMALL_BUFFER_SIZE = 2**16


def write_and_sum_leaves(
    leaves: list[tuple[RingBuffer, jax.Array]], newest: jax.Array, terms: SumTerms
) -> list[tuple[RingBuffer, jax.Array]]:
    """Computes `_ring_buffer.write_and_sum` for each buffer-gradient pair."""
    if not leaves:
        return []
    shared_terms = unshared_terms = jax.tree.map(prevent_recomputation, terms)
    buffer_length = len(leaves[0][0].values)
    is_unchanged = _ring_buffer.mask_other_entries(buffer_length, newest)
    shared_operands = jax.tree.map(prevent_recomputation, (is_unchanged, jnp.zeros(2)))
    results = []
    for buffer, gradient in leaves:
        terms = shared_terms
        if _should_prevent_merging(buffer, gradient):
            terms = unshared_terms = prevent_kernel_merging(unshared_terms)
        arguments = buffer, gradient, newest, terms
        if buffer.scales is None:
            results.append(_ring_buffer.write_and_sum(*arguments))
        else:
            results.append(_write_and_sum_float8(*arguments, *shared_operands))
    return results


@jax.jit
def _write_and_sum_float8(
    buffer: RingBuffer,
    gradient: jax.Array,
    newest: jax.Array,
    terms: SumTerms,
    is_unchanged: jax.Array,
    zeros: jax.Array,
) -> tuple[RingBuffer, jax.Array]:
    def reduce_max(magnitudes: jax.Array) -> jax.Array:
        if _is_small_buffer(buffer.values):
            return reduce_max_merged(magnitudes, zeros)
        return magnitudes.max()

    def write_entry(stack: jax.Array, entry: jax.Array) -> jax.Array:
        if should_write_by_select(stack):
            return _ring_buffer.select_entry(stack, entry, is_unchanged)
        return _ring_buffer.write_entry(stack, entry, newest)

    entry = _ring_buffer.encode_gradient(buffer, gradient, reduce_max)
    buffer = jax.tree.map(write_entry, buffer, entry)
    return buffer, _ring_buffer.compute_weighted_sum(buffer, gradient, terms)


@jax.jit
def prevent_kernel_merging(terms: SumTerms) -> SumTerms:
    """Returns `terms` unchanged, as operands that XLA treats as different ones.

    Leaves that share their terms are summed in one kernel, up to eleven at a time. Each
    such kernel is compiled separately and can spill registers, whereas the kernel of a
    single leaf is compiled once for all leaves of that shape.
    """
    return jax.tree.map(prevent_recomputation, terms)


def reduce_max_merged(magnitudes: jax.Array, zeros: jax.Array) -> jax.Array:
    """Returns the maximum of `magnitudes`, in one kernel with other leaves' maxima.

    The vector `zeros` is the operand that those reductions share.
    """
    return jnp.maximum(magnitudes, zeros[0].astype(magnitudes.dtype)).max()


def should_write_by_select(stack: jax.Array) -> bool:
    """Returns whether to rewrite all of `stack`, in one kernel with other writes.

    XLA merges selects that share a mask, but not dynamic slice updates. Only float8
    buffers are written this way. In a wider dtype, the extra memory traffic would
    outweigh the saved launches under a large `vmap`.
    """
    return _is_small_buffer(stack)


def _should_prevent_merging(buffer: RingBuffer, gradient: jax.Array) -> bool:
    # Separate kernels take more temporary memory under ZeRO-1. With float8, they make
    # XLA copy the buffers under `optax.MultiSteps`.
    is_multi_device = jax.typeof(buffer.values).sharding.mesh.size > 1
    if is_multi_device or buffer.scales is not None:
        return False
    return get_static_size(gradient) >= LARGE_LEAF_SIZE


def _is_small_buffer(stack: jax.Array) -> bool:
    return get_static_size(stack) <= _SMALL_BUFFER_SIZE
