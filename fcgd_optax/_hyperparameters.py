"""Transfers the tuned hyperparameters of a base optimizer to its FCGD counterpart."""

from typing import Any

import jax
from jax.typing import ArrayLike

from fcgd_optax import _argument_validation
from fcgd_optax._types import ScalarOrSchedule
from fcgd_optax._weights import expected_gain

# The arguments that only Adam or AdamW takes, and Optax's defaults for two of them.
_ADAM_ARGUMENTS = ("b1", "b2", "eps", "eps_root", "mu_dtype", "weight_decay", "mask")
_DEFAULT_B1, _DEFAULT_WEIGHT_DECAY = 0.9, 1e-4


def adjust_hyperparameters(
    alpha: ArrayLike,
    *,
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike | None = None,
    momentum: ArrayLike | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    memory_size: int | None = None,
    **other_options: Any,
) -> dict[str, Any]:
    """Converts hyperparameters that were tuned for Adam, AdamW or SGD to a given alpha.

    A gradient history acts as additional momentum, so values that were tuned without
    it can overshoot. With `gain = expected_gain(alpha, memory_size)`, the results are:

        b1, momentum    divided by gain
        learning_rate   divided by gain; with momentum, also multiplied by
                        (1 - momentum / gain) / (1 - momentum)
        weight_decay    multiplied by gain, which preserves the decay per step

    This is a heuristic starting point for tuning. It was evaluated only with the exact
    history and `memory_size=10`, and is an extrapolation for any other `memory_size`.

    For `fcgd`, use it only at a small batch size. At a large batch size, keep the
    learning rate of SGD, because dividing it by the gain cancels the speedup.

    Args:
        alpha: The fractional order to use, in (0, 1]. It may be traced.
        learning_rate: The base optimizer's learning rate, as a scalar or a schedule.
        b1: For Adam or AdamW, the decay rate of the first moment. `None` means 0.9 if
            another argument implies Adam, as `b2` and `weight_decay` do. Pass it if
            the learning rate is Adam's only other argument.
        momentum: For SGD, the decay rate of the momentum, if it has any.
        weight_decay: For AdamW, the weight decay, as a scalar or a schedule. `None`
            means 1e-4 if `mask` implies AdamW.
        memory_size: The number of past gradients to use. `None` means 10.
        **other_options: Any other arguments of the optimizer, such as `b2`, `nesterov`
            or `history`. They are returned unchanged. `perturb` also affects the gain.

    Returns:
        Keyword arguments for `fcadam`, `fcadamw`, `fcsgd` or `fcgd`. They apply to
        `history="exact"` and to `history="ema"`.

    Examples:
        >>> from fcgd_optax import adjust_hyperparameters, fcadamw
        >>> options = adjust_hyperparameters(
        ...     0.5, learning_rate=0.01, b1=0.9, weight_decay=0.1
        ... )
        >>> {name: round(value, 4) for name, value in options.items()}
        {'alpha': 0.5, 'learning_rate': 0.0063, 'b1': 0.5635, 'weight_decay': 0.1597}
        >>> optimizer = fcadamw(**options)
    """
    if callable(alpha):
        raise TypeError(
            f"alpha must be one number in (0, 1]; got the schedule {alpha!r}, which "
            "would require a schedule for b1 or momentum. Pass a representative value, "
            "then replace 'alpha' in the result with the schedule."
        )
    arguments = {"b1": b1, "weight_decay": weight_decay, **other_options}
    adam_arguments = [
        f"{name}={arguments[name]}"
        for name in _ADAM_ARGUMENTS
        if arguments.get(name) is not None
    ]
    if momentum is not None and adam_arguments:
        raise ValueError(
            "Expected either momentum, for fcsgd, or the arguments of fcadam and "
            f"fcadamw; got momentum={momentum} and {', '.join(adam_arguments)}. Pass "
            "the arguments of one base optimizer."
        )
    if b1 is None and adam_arguments:
        b1 = _DEFAULT_B1
    if weight_decay is None and other_options.get("mask") is not None:
        weight_decay = _DEFAULT_WEIGHT_DECAY
    lag_count = _argument_validation.parse_memory_size(memory_size)
    # For a concrete alpha, a Python float does not promote low-precision states.
    with jax.ensure_compile_time_eval():
        gain: Any = expected_gain(alpha, lag_count, other_options.get("perturb", True))
    if not isinstance(gain, jax.core.Tracer):
        gain = float(gain)

    options = {
        "alpha": alpha,
        "learning_rate": _scale_option("learning_rate", learning_rate, 1 / gain),
    }
    if b1 is not None:
        _argument_validation.check_decay_rate("b1", b1)
        options["b1"] = b1 / gain
    if momentum is not None:
        _argument_validation.check_decay_rate("momentum", momentum)
        options["momentum"] = momentum / gain
        # On a constant gradient, the step is gain * learning_rate / (1 - momentum).
        factor = (1 - momentum / gain) / (1 - momentum) / gain
        options["learning_rate"] = _scale_option("learning_rate", learning_rate, factor)
    if weight_decay is not None:
        options["weight_decay"] = _scale_option("weight_decay", weight_decay, gain)
    if memory_size is not None:
        options["memory_size"] = lag_count
    return options | other_options


def _scale_option(name: str, value: ScalarOrSchedule, factor: Any) -> ScalarOrSchedule:
    """Returns the scalar or the schedule `value`, multiplied by `factor`."""
    if callable(value):
        return lambda step: value(step) * factor
    _argument_validation.check_nonnegative(name, value)
    return value * factor
