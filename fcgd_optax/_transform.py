"""The gradient transformations: their arguments, and the weights of each update."""

from collections.abc import Callable
from types import UnionType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from fcgd_optax import _argument_validation, _mask
from fcgd_optax._ema_update import init_ema, update_ema
from fcgd_optax._history_update import init_history, update_history
from fcgd_optax._state import (
    MAX_SINGLE_EMA_MEMORY_SIZE,
    EmaState,
    HistoryState,
    ScaleByFcgdEmaState,
    ScaleByFcgdMultiEmaState,
)

# Pickles of state format 1 look this class up in this module.
from fcgd_optax._state import ScaleByFcgdState as ScaleByFcgdState
from fcgd_optax._state_validation import check_update_arguments
from fcgd_optax._types import PyTree, ScalarOrSchedule, VectorLike
from fcgd_optax._weights import compute_weights


def scale_by_fcgd(
    alpha: ScalarOrSchedule | None = 0.9,
    *,
    key: ArrayLike = 0,
    memory_size: int | None = None,
    perturb: bool = True,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adds a fractionally weighted sum of recent gradients to each gradient.

        D_t = g_t + sum_{j=1..memory_size} c_j * w_j * g_{t-j}

    Here `g_t` is the gradient at step `t`, and `w` is `gl_weights(alpha)`. The mask `c`
    is 0 for one past gradient, which is drawn uniformly on each update, and 1 for the
    others. Gradients before the first update are zero.

    A NaN or a spike affects the next `memory_size` updates. Put clipping before this
    transformation, and put `optax.apply_if_finite` around the whole chain.

    The state is a ring buffer of `memory_size + 1` gradients, or 44 bytes per float32
    parameter by default. Donate it to the jitted training step, or every step copies
    it.

    Args:
        alpha: Fractional order in (0, 1], or a schedule. Smaller values give past
            gradients more weight, and `alpha=1` returns the gradient unchanged.
            With `None`, every update must pass it, as in
            `update(updates, state, alpha=a)`. Otherwise that argument is an error.
        key: Integer seed or PRNG key for the masks.
        memory_size: Number of past gradients in the sum. `None` means 10. The default
            is not an integer because `optax.inject_hyperparams` would trace it.
        perturb: Whether to drop one random past gradient on each update.
        history_dtype: Storage dtype of past gradients, such as `"bfloat16"`, or
            `"float8"` for one scaled byte per element. `None` uses each parameter's
            dtype, or float32 for float16. The sum is computed in at least float32.

    Returns:
        An `optax.GradientTransformationExtraArgs` that maps `g_t` to `D_t`.

    Examples:
        >>> from fcgd_optax import scale_by_fcgd
        >>> tx = scale_by_fcgd(0.5, perturb=False)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> print(tx.update(0.0, state)[0])  # w_1 times the previous gradient.
        0.25
        >>> print(scale_by_fcgd(None, perturb=False).update(0.0, state, alpha=0.75)[0])
        0.125

    References:
        Zhou, Zhao and Huang, "A Deep Learning Optimizer Based on Grünwald–Letnikov
        Fractional Order Definition", Mathematics 11(2), 316, 2023.
    """
    _argument_validation.check_key(key)
    _argument_validation.check_perturb(perturb)
    lag_count = _argument_validation.parse_memory_size(memory_size)
    dtype = _argument_validation.parse_history_dtype(history_dtype)

    def init_state(params: PyTree) -> HistoryState:
        return init_history(params, lag_count, key, dtype)

    def update_state(
        updates: PyTree, state: HistoryState, alpha: ArrayLike
    ) -> tuple[PyTree, HistoryState]:
        weights = compute_weights(alpha, lag_count)
        return update_history(updates, state, weights, bool(perturb), dtype)

    return _wrap_with_alpha(alpha, init_state, update_state, HistoryState)


def scale_by_fcgd_ema(
    alpha: ScalarOrSchedule | None = 0.9,
    *,
    memory_size: int | None = None,
    perturb: bool = True,
    accumulator_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Approximates `scale_by_fcgd` with a few exponential moving averages (EMAs).

        D_t = g_t + sum_k coefficient_k * m_{k,t-1}
        m_{k,t} = (1 - rate_k) * m_{k,t-1} + rate_k * g_t

    A constant gradient is eventually multiplied by `expected_gain`, as it is by
    `scale_by_fcgd` with the same arguments. For a `memory_size` of up to 10, there is
    one EMA, whose weights have the same mean lag as the exact ones. Above 10, there are
    `1 + ceil(log10(memory_size))` EMAs, and the output for a constant gradient is
    within 3% of the exact one at every step, for any alpha in (0, 1].

    Each EMA has the shapes of the parameters and takes 4 bytes per float32 parameter.
    For `memory_size=1000` the state takes 16 bytes, whereas that of `scale_by_fcgd`
    takes 4,004.

    Args:
        alpha: Fractional order in (0, 1], a schedule or `None`, as in `scale_by_fcgd`.
            A schedule may continue below 0. The weights then decay more slowly than
            `1 / lag`, and their sum grows rapidly. For a `memory_size` above 10, the
            error bound grows to 20% at -0.5, and a smaller alpha is treated as -0.5.
        memory_size: Number of past gradients in the history that is approximated.
            `None` means 10.
        perturb: Whether to approximate the masked history. No mask is drawn: the past
            terms are multiplied by its mean, `1 - 1 / memory_size`.
        accumulator_dtype: Storage dtype of the EMAs. For a `memory_size` of up to 10,
            `None` uses each parameter's dtype, or float32 for float16. Above 10, the
            dtype must have at least 32 bits, and `None` uses float32 for 16-bit
            parameters.

    Returns:
        An `optax.GradientTransformationExtraArgs` that maps `g_t` to `D_t`.

    Examples:
        >>> from fcgd_optax import expected_gain, scale_by_fcgd_ema
        >>> tx = scale_by_fcgd_ema(0.1, memory_size=100)
        >>> state = tx.init(0.0)
        >>> for _ in range(300):
        ...     update, state = tx.update(1.0, state)
        >>> print(f"{update:.2f} {expected_gain(0.1, memory_size=100):.2f}")
        4.07 4.07
    """
    _argument_validation.check_perturb(perturb)
    lag_count = _argument_validation.parse_memory_size(memory_size)
    dtype = _argument_validation.parse_ema_dtype(
        "accumulator_dtype", accumulator_dtype, lag_count
    )

    def init_state(params: PyTree) -> EmaState:
        return init_ema(params, lag_count, dtype)

    def update_state(
        updates: PyTree, state: EmaState, alpha: ArrayLike
    ) -> tuple[PyTree, EmaState]:
        return update_ema(updates, state, alpha, lag_count, bool(perturb), dtype)

    is_single = lag_count <= MAX_SINGLE_EMA_MEMORY_SIZE
    state_type = ScaleByFcgdEmaState if is_single else ScaleByFcgdMultiEmaState
    return _wrap_with_alpha(alpha, init_state, update_state, state_type)


def _wrap_with_alpha[State](
    factory_alpha: ScalarOrSchedule | None,
    init_state: Callable[[PyTree], State],
    update_state: Callable[[PyTree, State, ArrayLike], tuple[PyTree, State]],
    state_type: type | UnionType,
) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that passes each update's alpha to `update_state`.

    That is the constant or the schedule `factory_alpha`, or if that is `None`, the
    `alpha` argument of `update`.
    """
    if factory_alpha is not None and not callable(factory_alpha):
        _argument_validation.check_alpha(factory_alpha)

    def init_fn(params: PyTree) -> PyTree:
        # Later values are traced under jit. They are not validated in an eager run
        # either, so that both runs agree.
        if callable(factory_alpha):
            first_alpha = factory_alpha(jnp.int32(0))
            _argument_validation.check_alpha(first_alpha, is_scheduled=True)
        return init_state(params)

    def update_fn(
        updates: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        alpha: ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, PyTree]:
        check_update_arguments(updates, state, params, state_type)
        source = _argument_validation.parse_alpha_source(factory_alpha, alpha)
        step_alpha = source(state.step) if callable(source) else source
        return update_state(updates, state, step_alpha)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def scale_by_history(
    weights: VectorLike | Callable[[jax.Array], VectorLike],
    *,
    lag_mask: Callable[[jax.Array, int], VectorLike] | None = None,
    key: ArrayLike = 0,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces each gradient with a custom weighted sum of recent gradients.

        D_t = weights[0] * g_t + sum_{j=1..memory_size} c_j * weights[j] * g_{t-j}

    This generalizes `scale_by_fcgd` and has the same state, with
    `memory_size = len(weights) - 1`.

    Args:
        weights: The real weight of the current gradient, followed by that of each lag.
            A list, an array (which may be traced), or a schedule that returns one.
        lag_mask: A function `lag_mask(key, memory_size)` that returns the Booleans or
            numbers `c_1 .. c_memory_size`. It receives a new typed key on each update.
            `None` keeps every past gradient.
        key: Integer seed or PRNG key from which the keys of `lag_mask` are derived.
        history_dtype: Storage dtype of past gradients, as in `scale_by_fcgd`.

    Returns:
        An `optax.GradientTransformationExtraArgs` that maps `g_t` to `D_t`.

    Examples:
        >>> from fcgd_optax import scale_by_history
        >>> tx = scale_by_history([2.0, -1.0])  # Optimistic gradient descent.
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> print(tx.update(3.0, state)[0])
        5.0
    """
    if not callable(weights):
        weights = _argument_validation.parse_weights(weights, check_values=True)
    _argument_validation.check_key(key)
    dtype = _argument_validation.parse_history_dtype(history_dtype)

    def get_weights(step: jax.Array, *, check_values: bool) -> Any:
        if not callable(weights):
            return weights
        return _argument_validation.parse_weights(
            weights(step), check_values=check_values
        )

    def init_fn(params: PyTree) -> PyTree:
        memory_size = len(get_weights(jnp.int32(0), check_values=True)) - 1
        return init_history(params, memory_size, key, dtype)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        check_update_arguments(updates, state, params, HistoryState)
        step_weights = get_weights(state.step, check_values=False)
        # `lag_mask` may close over tracers, so it runs outside the jitted update.
        if lag_mask is not None:
            state = state._replace(key=_mask.advance_key(state.key))
            mask = _mask.evaluate_lag_mask(lag_mask, state.key, len(step_weights) - 1)
            step_weights = _apply_mask(step_weights, mask)
        return update_history(
            updates, state, step_weights, perturb=False, history_dtype=dtype
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@jax.jit
def _apply_mask(weights: jax.Array, mask: jax.Array) -> jax.Array:
    return weights * jnp.pad(mask.astype(weights.dtype), (1, 0), constant_values=1)
