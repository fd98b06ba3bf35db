"""The random mask, which selects the past gradient that an update drops.

The state stores raw Threefry key data, which every checkpoint format can serialize.
Saved states depend on the sequence of masks, so that sequence must never change.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fcgd_optax import _argument_validation
from fcgd_optax._dtypes import is_typed_key
from fcgd_optax._types import VectorLike

# "FCGD" in ASCII. It separates these keys from those that the caller derives.
_KEY_STREAM_ID = 0x46434744


def drop_one_lag(key: ArrayLike, memory_size: int) -> jax.Array:
    """Returns a mask that drops one past gradient, chosen uniformly at random.

    As the `lag_mask` of `scale_by_history`, it produces the masks that `scale_by_fcgd`
    produces for the same `key`.

    Args:
        key: Integer seed in [0, 2**32), or PRNG key. With x64 enabled, a key made
            directly from a larger seed is not supported: only the seed's upper 32 bits
            would select the lag. Pass `jax.random.fold_in(key, 0)` for such a key.
        memory_size: Number of past gradients.

    Returns:
        A Boolean vector `c_1 .. c_memory_size` with exactly one `False`.

    Examples:
        >>> import jax
        >>> from fcgd_optax import drop_one_lag
        >>> drop_one_lag(jax.random.key(7), 4).tolist()
        [True, True, True, False]
    """
    _argument_validation.check_key(key)
    memory_size = _argument_validation.parse_memory_size(memory_size)
    key_data = get_key_data(key)
    # The mask reads the first word, which is uniform in a split or folded key, but is
    # 0 in a key made directly from a seed. Such a key has to be hashed first.
    key_data = jnp.where(key_data[0] == 0, advance_key(key_data), key_data)
    return compute_mask(key_data, memory_size)


def fcgd_masks(steps: int, *, key: ArrayLike = 0, memory_size: int = 10) -> jax.Array:
    """Returns the masks that `scale_by_fcgd` applies in its first updates.

    Args:
        steps: Number of updates.
        key: The `key` of the transformation: an integer seed or a PRNG key.
        memory_size: The `memory_size` of the transformation.

    Returns:
        A Boolean array of shape `(steps, memory_size)`. Row `t` is the mask
        `c_1 .. c_memory_size` of the update that starts at `state.step == t`. JAX
        clamps an out-of-range index, so `steps` must cover the whole run.

    Examples:
        >>> from fcgd_optax import fcgd_masks
        >>> dropped_lags = 1 + fcgd_masks(5, key=7).argmin(axis=1)
        >>> dropped_lags.tolist()
        [2, 8, 6, 3, 2]
    """
    _argument_validation.check_key(key)
    memory_size = _argument_validation.parse_memory_size(memory_size)
    steps = _argument_validation.parse_int("steps", steps, 0, 2**31 // memory_size - 1)

    def draw_mask(key_data: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        key_data = advance_key(key_data)
        return key_data, compute_mask(key_data, memory_size)

    return jax.lax.scan(draw_mask, get_key_data(key), length=steps)[1]


def evaluate_lag_mask(
    lag_mask: Callable[[jax.Array, int], VectorLike],
    key_data: jax.Array,
    memory_size: int,
) -> jax.Array:
    """Returns the validated mask of `lag_mask` for a result of `advance_key`."""
    if lag_mask is drop_one_lag:
        # `key_data` is already hashed, even on the one step in 2**32 on which its
        # first word is 0. Hashing it again would change the sequence of masks.
        return compute_mask(key_data, memory_size)
    mask = lag_mask(wrap_key_data(key_data), memory_size)
    return _argument_validation.parse_lag_mask(mask, memory_size)


def compute_mask(key_data: jax.Array, memory_size: int) -> jax.Array:
    """Returns the mask `c_1 .. c_memory_size` for a result of `advance_key`."""
    indices = jnp.arange(memory_size, dtype=jnp.uint32)
    return indices != _get_dropped_index(key_data, memory_size)


def get_kept_lags(key_data: jax.Array, memory_size: int) -> jax.Array:
    """Returns the lags at which `compute_mask` is true, so that no other is read."""
    indices = jnp.arange(memory_size - 1, dtype=jnp.uint32)
    is_before_dropped = indices < _get_dropped_index(key_data, memory_size)
    return jnp.where(is_before_dropped, indices + 1, indices + 2).astype(jnp.int32)


def _get_dropped_index(key_data: jax.Array, memory_size: int) -> jax.Array:
    return key_data[0] % memory_size


def get_key_data(key: ArrayLike) -> jax.Array:
    """Returns a seed, a typed key or a legacy key as a new `uint32[2]` array."""
    key_data = jnp.uint32(key) if isinstance(key, int) else jnp.asarray(key)
    if is_typed_key(key_data):
        key_data = jax.random.key_data(key_data)
    # A seed becomes the second word. An RBG key starts with the two Threefry words.
    selector = jnp.array([1, 1] if key_data.ndim else [0, 1], jnp.uint32)
    return selector * key_data.ravel()[:2].astype(jnp.uint32)


def wrap_key_data(key_data: jax.Array) -> jax.Array:
    """Returns `key_data` as a typed Threefry key, whatever the default generator is."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


@jax.jit
def advance_key(key_data: jax.Array) -> jax.Array:
    """Returns the key data of the next update."""
    # Unlike `split` and `randint`, `fold_in` gives the same bits under every JAX flag.
    key = jax.random.fold_in(wrap_key_data(key_data), _KEY_STREAM_ID)
    return jax.random.key_data(key)
