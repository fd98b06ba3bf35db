"""The ring buffer update, restructured for XLA on CPU. No other backend compiles it.

The workarounds change only the order of additions. Each is required on every JAX from
0.11.1 to 0.12.2 unless its docstring names other versions, and each has a test in
tests/test_workarounds.py that fails once it can be removed.
"""

import jax
import jax.numpy as jnp
from jax import lax

from fcgd_optax import _dtypes, _jax_compat, _ring_buffer
from fcgd_optax._array_placement import get_varying_axes
from fcgd_optax._ring_buffer import RingBuffer, SumTerms
from fcgd_optax._xla_devices import get_static_size

# The largest number of terms that LLVM unrolls, and therefore sums with SIMD.
_MAX_CHUNK_SIZE = 10
# Leaves with fewer elements stay in cache, so the order of their kernels is irrelevant.
_LARGE_LEAF_SIZE = 2**15


def write_and_sum_leaves(
    leaves: list[tuple[RingBuffer, jax.Array]], newest: jax.Array, terms: SumTerms
) -> list[tuple[RingBuffer, jax.Array]]:
    """Computes `_ring_buffer.write_and_sum` for each buffer-gradient pair."""
    # The token is always 1, but XLA cannot fold it into a constant.
    token = (newest >= 0).astype(terms.past_weights.dtype)
    results = []
    for buffer, gradient in leaves:
        leaf_terms = terms
        if _is_large_leaf(gradient):
            leaf_terms, token = serialize_leaf_kernels(terms, token)
        results.append(_write_and_sum_on_cpu(buffer, gradient, newest, leaf_terms))
    return results


@jax.jit
def _write_and_sum_on_cpu(
    buffer: RingBuffer, gradient: jax.Array, newest: jax.Array, terms: SumTerms
) -> tuple[RingBuffer, jax.Array]:
    entry = _ring_buffer.encode_gradient(buffer, gradient, reduce_max_fused)
    if not should_sum_before_write(buffer, gradient, newest, terms):
        buffer = _write_to_buffer(buffer, entry, newest)
        return buffer, sum_in_chunks(buffer, gradient, terms)
    weighted_sum = sum_in_chunks(buffer, gradient, terms)
    if not _xla_orders_write_after_reads(terms):
        values = add_dependency_on_sum(entry.values, weighted_sum, newest)
        entry = entry._replace(values=values)
    return _write_to_buffer(buffer, entry, newest), weighted_sum


def _write_to_buffer(
    buffer: RingBuffer, entry: RingBuffer, index: jax.Array
) -> RingBuffer:
    is_bfloat16 = buffer.values.dtype == jnp.bfloat16
    if is_bfloat16 and not _jax_compat.XLA_SCATTERS_BFLOAT16_IN_PLACE:
        write_entry = write_entry_by_select
    else:
        write_entry = _ring_buffer.write_entry
    return jax.tree.map(
        lambda stack, new: write_entry(stack, new, index), buffer, entry
    )


def should_sum_before_write(
    buffer: RingBuffer, gradient: jax.Array, newest: jax.Array, terms: SumTerms
) -> bool:
    """Returns whether to compute the sum from the buffer as it is before the write.

    That avoids a copy. To sum the written buffer, XLA stores it separately whenever it
    is not the step's output: under `optax.MultiSteps`, or when it is converted from
    bfloat16.
    """
    is_low_precision = buffer.values.itemsize < 4
    if _xla_orders_write_after_reads(terms):
        return is_low_precision or _is_large_leaf(gradient)
    # The data dependency on the sum is profitable only for dtypes under 32 bits. Under
    # shard_map it adds the varying axes of `terms` to `buffer.values`, so skip it when
    # that would give the buffer a different type than the default branch returns.
    buffer_axes = get_varying_axes(buffer.values, gradient, newest)
    return is_low_precision and get_varying_axes(*terms) <= buffer_axes


def add_dependency_on_sum(
    entry: jax.Array, weighted_sum: jax.Array, newest: jax.Array
) -> jax.Array:
    """Returns `entry` unchanged, with a data dependency on `weighted_sum`.

    The write then runs after the sum. Before JAX 0.12.2, or with more than one chunk,
    XLA would otherwise copy the buffer for the sum to read (openxla/xla#20440).
    """
    always_true = newest >= 0
    return jnp.where(always_true, entry, weighted_sum.astype(entry.dtype))


def serialize_leaf_kernels(
    terms: SumTerms, token: jax.Array
) -> tuple[SumTerms, jax.Array]:
    """Returns `terms` and `token` unchanged, but dependent on two more scalar kernels.

    XLA schedules breadth first, so the sums of all leaves would be live at once. Two
    scalar kernels between large leaves let the base optimizer consume each sum while it
    is in cache, and free it. Only scalars are chained, so no collective is added.
    """
    # XLA neither duplicates nor folds a square root, and rounding keeps it exactly 1.
    first_token = jnp.round(jnp.sqrt(token))
    second_token = jnp.round(jnp.sqrt(first_token))
    terms = terms._replace(
        current_weight=terms.current_weight * second_token,
        past_weights=terms.past_weights * first_token,
    )
    return terms, second_token


def sum_in_chunks(
    buffer: RingBuffer, gradient: jax.Array, terms: SumTerms
) -> jax.Array:
    """Returns the weighted sum, accumulated over chunks of at most ten past gradients.

    For a longer reduction, XLA stores the terms in temporary memory
    (openxla/xla#16792).
    """
    weighted_sum = _ring_buffer.scale_current_gradient(buffer, gradient, terms)
    indices, weights = terms.buffer_indices, terms.past_weights
    dtype, term_count = weighted_sum.dtype, len(indices)

    chunk_size = _MAX_CHUNK_SIZE
    if term_count == _MAX_CHUNK_SIZE + 1:
        # Before JAX 0.12.2, chunks of 1 and 10 terms copy a low-precision buffer.
        chunk_size -= 1
    first_size = term_count % chunk_size or chunk_size

    def add_chunk(
        partial_sum: jax.Array, chunk: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        stack = _ring_buffer.scale_past_gradients(buffer, *chunk, dtype)
        return partial_sum + reduce_sum_fused(stack), None

    if term_count > 0:
        stack = _ring_buffer.scale_past_gradients(
            buffer, indices[:first_size], weights[:first_size], dtype
        )
        # The current gradient is added inside the reduction. If it were added last,
        # XLA would compute and store the past terms of every leaf first.
        is_first = jnp.expand_dims(jnp.arange(first_size) == 0, range(1, stack.ndim))
        stack = jnp.where(is_first, weighted_sum[None] + stack, stack)
        weighted_sum = reduce_sum_fused(stack)
    if term_count > first_size:
        chunks = (
            indices[first_size:].reshape(-1, chunk_size),
            weights[first_size:].reshape(-1, chunk_size),
        )
        weighted_sum, _ = lax.scan(add_chunk, weighted_sum, chunks)
    return _dtypes.cast_to_update_dtype(weighted_sum, gradient)


@jax.custom_jvp
def reduce_sum_fused(stack: jax.Array) -> jax.Array:
    """Returns `stack.sum(axis=0)` without materializing `stack`.

    A plain sum on CPU allocates `stack` in temporary memory (openxla/xla#49131).
    Writing the reducer as `a - (-b)` keeps the reduction fused.
    """
    return lax.reduce(stack, stack.dtype.type(0), lambda a, b: a - (-b), (0,))


reduce_sum_fused.defjvps(lambda tangent, *_: tangent.sum(0))


def reduce_max_fused(magnitudes: jax.Array) -> jax.Array:
    """Returns the maximum of finite, non-negative floats without materializing them.

    XLA rewrites a plain maximum into a form that stores its operand. It does not
    rewrite a reduction with two operands, and it vectorizes one over integers.
    Non-negative floats have the same order as their bit patterns.
    """
    if not jax.typeof(magnitudes).sharding.mesh.empty:
        return magnitudes.max()  # XLA partitions a plain maximum more efficiently.
    bits = magnitudes.view(f"int{8 * magnitudes.itemsize}")
    zero = bits.dtype.type(0)
    maxima = lax.reduce(
        (bits, bits >> 1),
        (zero, zero),
        lambda a, b: tuple(map(lax.max, a, b)),
        range(bits.ndim),
    )
    return lax.max(*maxima).view(magnitudes.dtype)


def write_entry_by_select(
    stack: jax.Array, entry: jax.Array, index: jax.Array
) -> jax.Array:
    """Returns `_ring_buffer.write_entry`'s result, computed element-wise.

    Under `vmap` the write is a scatter, for which XLA before JAX 0.11.2 converts a
    whole bfloat16 buffer to float32. A select stays in place.
    """
    is_unchanged = _ring_buffer.mask_other_entries(len(stack), index)
    return _ring_buffer.select_entry(stack, entry, is_unchanged)


def _xla_orders_write_after_reads(terms: SumTerms) -> bool:
    is_one_chunk = len(terms.buffer_indices) <= _MAX_CHUNK_SIZE
    return _jax_compat.XLA_ORDERS_WRITE_AFTER_READS and is_one_chunk


def _is_large_leaf(gradient: jax.Array) -> bool:
    return get_static_size(gradient) >= _LARGE_LEAF_SIZE
