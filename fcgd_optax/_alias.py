"""The optimizers, each of which chains a gradient history with an Optax optimizer."""

from collections.abc import Callable
from typing import Any, Literal

import optax
from jax.typing import ArrayLike, DTypeLike

from fcgd_optax import _argument_validation
from fcgd_optax._state_validation import check_chain_state
from fcgd_optax._transform import scale_by_fcgd, scale_by_fcgd_ema
from fcgd_optax._types import PyTree, ScalarOrSchedule


def fcgd(
    learning_rate: optax.ScalarOrSchedule,
    alpha: ScalarOrSchedule | None = 0.9,
    *,
    history: Literal["exact", "ema"] = "exact",
    key: ArrayLike = 0,
    memory_size: int | None = None,
    perturb: bool = True,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent on a fractionally weighted sum of recent gradients (FCGD_G-L).

    By default, this is `optax.chain(scale_by_fcgd(...), optax.sgd(learning_rate))`:

        D_t = g_t + sum_{j=1..memory_size} c_j * w_j * g_{t-j}
        theta_t = theta_{t-1} - learning_rate * D_t

    Here `g_t` is the gradient at step `t`, `w` is `gl_weights(alpha)`, and `c` is a
    random mask that is 0 for one past gradient and 1 for the others.

    The state stores `memory_size + 1` gradients: 44 bytes per float32 parameter by
    default. Donate it to the jitted training step, or every step copies it.

    Warning:
        The past gradients act as momentum, and multiply the step by
        `expected_gain(alpha)`. At a small batch size, divide SGD's learning rate by
        that factor. At a large batch size, where curvature limits the learning rate,
        keep SGD's learning rate.

    Args:
        learning_rate: A scalar or a schedule.
        alpha: Fractional order in (0, 1], or a schedule. Smaller values give past
            gradients more weight. `alpha=1` is equivalent to `optax.sgd`.
            With `None`, every update must pass it, as in
            `update(updates, state, params, alpha=a)`.
        history: `"exact"` stores every past gradient, with `scale_by_fcgd`. `"ema"`
            approximates them with `scale_by_fcgd_ema`, whose moving averages take 4
            bytes per float32 parameter for 10 past gradients and 16 bytes for 1,000.
        key: Integer seed or PRNG key for the masks. `history="ema"` does not use it.
        memory_size: Number of past gradients in the sum. `None` means 10.
        perturb: Whether to drop one random past gradient on each update.
            `history="ema"` multiplies the past terms by the mean of that mask instead.
        history_dtype: Storage dtype of past gradients, such as `"bfloat16"` or
            `"float8"`. `None` uses each parameter's dtype, or float32 for float16.
            With `history="ema"`, it is the `accumulator_dtype` of `scale_by_fcgd_ema`.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from fcgd_optax import fcgd
        >>> optimizer = fcgd(0.1, alpha=0.5)
        >>> params = jnp.array([1.0, 2.0, 3.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(3):
        ...     grads = jax.grad(lambda x: jnp.sum(x**2))(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(f"{jnp.sum(params**2):.2f}")
        8.96
        4.87
        2.32

    References:
        Zhou, Zhao and Huang, "A Deep Learning Optimizer Based on Grünwald–Letnikov
        Fractional Order Definition", Mathematics 11(2), 316, 2023.
    """
    transform = _make_transform(
        alpha, history, key, memory_size, perturb, history_dtype
    )
    return _chain_with_base(transform, optax.sgd(learning_rate))


def fcsgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    alpha: ScalarOrSchedule | None = 0.9,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    history: Literal["exact", "ema"] = "exact",
    key: ArrayLike = 0,
    memory_size: int | None = None,
    perturb: bool = True,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SGD with momentum on a fractionally weighted sum of gradients (FCSGD_G-L).

    By default, this is `optax.chain(scale_by_fcgd(...), optax.sgd(...))`:

        D_t = g_t + sum_{j=1..memory_size} c_j * w_j * g_{t-j}
        m_t = momentum * m_{t-1} + D_t
        theta_t = theta_{t-1} - learning_rate * m_t

    Here `g_t` is the gradient at step `t`, `w` is `gl_weights(alpha)`, and `c` is a
    random mask that is 0 for one past gradient and 1 for the others.

    The state stores `memory_size + 1` gradients and any momentum: 48 bytes per float32
    parameter with momentum, and 44 without. Donate it to the jitted training step, or
    every step copies it.

    Warning:
        A smaller `alpha` needs a smaller `momentum` than that tuned for `optax.sgd`.
        `adjust_hyperparameters` computes it, and the learning rate that then preserves
        the step on a constant gradient.

    Args:
        learning_rate: A scalar or a schedule.
        alpha: Fractional order in (0, 1], or a schedule. Smaller values give past
            gradients more weight. `alpha=1` is equivalent to `optax.sgd`.
            With `None`, every update must pass it, as in
            `update(updates, state, params, alpha=a)`.
        momentum: Decay rate of the momentum. `None` disables momentum.
        nesterov: Whether to use Nesterov momentum.
        accumulator_dtype: Storage dtype of the momentum. `None` uses each parameter's
            dtype.
        history: `"exact"` stores every past gradient, with `scale_by_fcgd`. `"ema"`
            approximates them with `scale_by_fcgd_ema`, whose moving averages take 4
            bytes per float32 parameter for 10 past gradients and 16 bytes for 1,000.
        key: Integer seed or PRNG key for the masks. `history="ema"` does not use it.
        memory_size: Number of past gradients in the sum. `None` means 10.
        perturb: Whether to drop one random past gradient on each update.
            `history="ema"` multiplies the past terms by the mean of that mask instead.
        history_dtype: Storage dtype of past gradients, such as `"bfloat16"` or
            `"float8"`. `None` uses each parameter's dtype, or float32 for float16.
            With `history="ema"`, it is the `accumulator_dtype` of `scale_by_fcgd_ema`.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from fcgd_optax import fcsgd
        >>> optimizer = fcsgd(0.05, alpha=0.5, momentum=0.56)
        >>> params = jnp.array([1.0, 2.0, 3.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(3):
        ...     grads = jax.grad(lambda x: jnp.sum(x**2))(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(f"{jnp.sum(params**2):.2f}")
        11.34
        7.44
        3.86

    References:
        Zhou, Zhao and Huang, "A Deep Learning Optimizer Based on Grünwald–Letnikov
        Fractional Order Definition", Mathematics 11(2), 316, 2023.
    """
    transform = _make_transform(
        alpha, history, key, memory_size, perturb, history_dtype
    )
    sgd = optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype)
    return _chain_with_base(transform, sgd)


def fcadam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    alpha: ScalarOrSchedule | None = 0.9,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    history: Literal["exact", "ema"] = "exact",
    key: ArrayLike = 0,
    memory_size: int | None = None,
    perturb: bool = True,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam applied to a fractionally weighted sum of recent gradients (FCAdam_G-L).

    By default, this is `optax.chain(scale_by_fcgd(...), optax.adam(...))`:

        D_t = g_t + sum_{j=1..memory_size} c_j * w_j * g_{t-j}
        m_t = b1 * m_{t-1} + (1 - b1) * D_t
        v_t = b2 * v_{t-1} + (1 - b2) * D_t**2
        u_t = (m_t / (1 - b1**t)) / (sqrt(v_t / (1 - b2**t) + eps_root) + eps)
        theta_t = theta_{t-1} - learning_rate * u_t

    Here `g_t` is the gradient at step `t`, `w` is `gl_weights(alpha)`, and `c` is a
    random mask that is 0 for one past gradient and 1 for the others.

    The state stores `memory_size + 1` gradients and two moments: 52 bytes per float32
    parameter by default, where Adam stores 8. Donate it to the jitted training step,
    or every step copies it.

    Warning:
        A smaller `alpha` needs a smaller learning rate and `b1` than those tuned for
        `optax.adam`. `adjust_hyperparameters` computes a starting point.

    Args:
        learning_rate: A scalar or a schedule.
        alpha: Fractional order in (0, 1], or a schedule. Smaller values give past
            gradients more weight. `alpha=1` is equivalent to `optax.adam`.
            With `None`, every update must pass it, as in
            `update(updates, state, params, alpha=a)`.
        b1: Decay rate of the first moment.
        b2: Decay rate of the second moment.
        eps: Constant added to the denominator outside the square root. The default is
            zero in float16, so float16 parameters need a larger one, such as 1e-4.
        eps_root: Constant added to the denominator inside the square root. Set it
            above 0 to differentiate through the optimizer.
        mu_dtype: Storage dtype of the first moment. `None` uses each parameter's dtype.
        nesterov: Whether to use Nesterov momentum.
        history: `"exact"` stores every past gradient, with `scale_by_fcgd`. `"ema"`
            approximates them with `scale_by_fcgd_ema`, whose moving averages take 4
            bytes per float32 parameter for 10 past gradients and 16 bytes for 1,000.
        key: Integer seed or PRNG key for the masks. `history="ema"` does not use it.
        memory_size: Number of past gradients in the sum. `None` means 10.
        perturb: Whether to drop one random past gradient on each update.
            `history="ema"` multiplies the past terms by the mean of that mask instead.
        history_dtype: Storage dtype of past gradients, such as `"bfloat16"` or
            `"float8"`. `None` uses each parameter's dtype, or float32 for float16.
            With `history="ema"`, it is the `accumulator_dtype` of `scale_by_fcgd_ema`.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from fcgd_optax import fcadam
        >>> optimizer = fcadam(0.1, alpha=0.5, b1=0.56)
        >>> params = jnp.array([1.0, 2.0, 3.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(3):
        ...     grads = jax.grad(lambda x: jnp.sum(x**2))(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(f"{jnp.sum(params**2):.2f}")
        12.83
        11.70
        10.61

    References:
        Zhou, Zhao and Huang, "A Deep Learning Optimizer Based on Grünwald–Letnikov
        Fractional Order Definition", Mathematics 11(2), 316, 2023.
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.
    """
    transform = _make_transform(
        alpha, history, key, memory_size, perturb, history_dtype
    )
    adam = optax.adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return _chain_with_base(transform, adam)


def fcadamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    alpha: ScalarOrSchedule | None = 0.9,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PyTree | Callable[[PyTree], PyTree] | None = None,
    nesterov: bool = False,
    history: Literal["exact", "ema"] = "exact",
    key: ArrayLike = 0,
    memory_size: int | None = None,
    perturb: bool = True,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`fcadam` with decoupled weight decay, which does not enter the gradient history.

    By default, this is `optax.chain(scale_by_fcgd(...), optax.adamw(...))`:

        D_t = g_t + sum_{j=1..memory_size} c_j * w_j * g_{t-j}
        m_t = b1 * m_{t-1} + (1 - b1) * D_t
        v_t = b2 * v_{t-1} + (1 - b2) * D_t**2
        u_t = (m_t / (1 - b1**t)) / (sqrt(v_t / (1 - b2**t) + eps_root) + eps)
        theta_t = theta_{t-1} - learning_rate * (u_t + weight_decay * theta_{t-1})

    Here `g_t` is the gradient at step `t`, `w` is `gl_weights(alpha)`, and `c` is a
    random mask that is 0 for one past gradient and 1 for the others.

    The state stores `memory_size + 1` gradients and two moments: 52 bytes per float32
    parameter by default, where Adam stores 8. Donate it to the jitted training step,
    or every step copies it.

    Warning:
        A smaller `alpha` needs a smaller learning rate and `b1` than those tuned for
        `optax.adamw`. `adjust_hyperparameters` computes a starting point, and raises
        `weight_decay` to preserve the decay per step.

    Args:
        learning_rate: A scalar or a schedule.
        alpha: Fractional order in (0, 1], or a schedule. Smaller values give past
            gradients more weight. `alpha=1` is equivalent to `optax.adamw`.
            With `None`, every update must pass it, as in
            `update(updates, state, params, alpha=a)`.
        b1: Decay rate of the first moment.
        b2: Decay rate of the second moment.
        eps: Constant added to the denominator outside the square root. The default is
            zero in float16, so float16 parameters need a larger one, such as 1e-4.
        eps_root: Constant added to the denominator inside the square root. Set it
            above 0 to differentiate through the optimizer.
        mu_dtype: Storage dtype of the first moment. `None` uses each parameter's dtype.
        weight_decay: Strength of the weight decay, as a scalar or a schedule. It is
            multiplied by the learning rate.
        mask: Selects the parameters to which weight decay applies: a pytree of
            Booleans, or a function that returns one for the parameters. `None` selects
            all. It is unrelated to the random mask `c`.
        nesterov: Whether to use Nesterov momentum.
        history: `"exact"` stores every past gradient, with `scale_by_fcgd`. `"ema"`
            approximates them with `scale_by_fcgd_ema`, whose moving averages take 4
            bytes per float32 parameter for 10 past gradients and 16 bytes for 1,000.
        key: Integer seed or PRNG key for the masks. `history="ema"` does not use it.
        memory_size: Number of past gradients in the sum. `None` means 10.
        perturb: Whether to drop one random past gradient on each update.
            `history="ema"` multiplies the past terms by the mean of that mask instead.
        history_dtype: Storage dtype of past gradients, such as `"bfloat16"` or
            `"float8"`. `None` uses each parameter's dtype, or float32 for float16.
            With `history="ema"`, it is the `accumulator_dtype` of `scale_by_fcgd_ema`.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from fcgd_optax import fcadamw
        >>> optimizer = fcadamw(0.1, alpha=0.5, b1=0.56, weight_decay=0.1)
        >>> params = jnp.array([1.0, 2.0, 3.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(3):
        ...     grads = jax.grad(lambda x: jnp.sum(x**2))(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(f"{jnp.sum(params**2):.2f}")
        12.56
        11.20
        9.94

    References:
        Zhou, Zhao and Huang, "A Deep Learning Optimizer Based on Grünwald–Letnikov
        Fractional Order Definition", Mathematics 11(2), 316, 2023.
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
    """
    transform = _make_transform(
        alpha, history, key, memory_size, perturb, history_dtype
    )
    adamw = optax.adamw(
        learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        eps_root=eps_root,
        mu_dtype=mu_dtype,
        weight_decay=weight_decay,
        mask=mask,
        nesterov=nesterov,
    )
    return _chain_with_base(transform, adamw)


def _make_transform(
    alpha: ScalarOrSchedule | None,
    history: str,
    key: ArrayLike,
    memory_size: int | None,
    perturb: bool,
    history_dtype: DTypeLike | None,
) -> optax.GradientTransformationExtraArgs:
    """Returns the transformation that `history` selects."""
    if history == "exact":
        return scale_by_fcgd(
            alpha,
            key=key,
            memory_size=memory_size,
            perturb=perturb,
            history_dtype=history_dtype,
        )
    if history == "ema":
        _argument_validation.check_key(key)
        # Validated here, so that an error names the argument that the caller passed.
        dtype = _argument_validation.parse_ema_dtype(
            "history_dtype",
            history_dtype,
            _argument_validation.parse_memory_size(memory_size),
        )
        return scale_by_fcgd_ema(
            alpha, memory_size=memory_size, perturb=perturb, accumulator_dtype=dtype
        )
    raise ValueError(
        f"history must be 'exact' or 'ema'; got {history!r}. Pass 'exact' to store "
        "every past gradient, or 'ema' to approximate them with moving averages. The "
        "number of past gradients is memory_size."
    )


def _chain_with_base(
    transform: optax.GradientTransformationExtraArgs,
    base_optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Returns `optax.chain` of the two, with an error for another optimizer's state."""
    chain = optax.chain(transform, base_optimizer)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        check_chain_state(updates, state, params)
        return chain.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(chain.init, update_fn)
