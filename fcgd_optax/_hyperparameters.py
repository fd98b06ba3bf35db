"""Transfers the tuned hyperparameters of a base optimizer to its FCGD counterpart."""

from typing import Any

import jax
from jax.typing import ArrayLike

from fcgd_optax import _argument_validation
from fcgd_optax._types import ScalarOrSchedule
from fcgd_optax._weights import expected_gain


def adjust_hyperparameters(
    alpha: ArrayLike,
    *,
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike | None = None,
    momentum: ArrayLike | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    memory_size: int | None = None,
) -> dict[str, Any]:
    """Converts hyperparameters that were tuned for Adam, AdamW or SGD to a given alpha.

    A gradient history acts as additional momentum, so values that were tuned without
    it overshoot. With `gain = expected_gain(alpha, memory_size)`, the results are:

        b1, momentum    divided by gain
        learning_rate   divided by gain; with momentum, also multiplied by
                        (1 - momentum / gain) / (1 - momentum)
        weight_decay    multiplied by gain, which preserves the decay per step

    This is a starting point for tuning. It was evaluated only with the exact history
    and `memory_size=10`, and is an extrapolation for any other `memory_size`.

    For `fcgd`, use it only at a small batch size. At a large batch size, keep the
    learning rate of SGD, because dividing it by the gain cancels the speedup.

    Args:
        alpha: The fractional order to use, in (0, 1]. It may be traced.
        learning_rate: The base optimizer's learning rate, as a scalar or a schedule.
        b1: For Adam or AdamW, the decay rate of the first moment. Pass it even if it is
            the default of 0.9, because only the arguments passed are adjusted.
        momentum: For SGD, the decay rate of the momentum, if it has any.
        weight_decay: For AdamW, the weight decay, as a scalar or a schedule.
        memory_size: The number of past gradients to use. `None` means 10.

    Returns:
        Keyword arguments for `fcadam`, `fcadamw`, `fcsgd` or `fcgd`: `alpha`, and each
        other argument that is not `None`. They apply to `history="exact"` and to
        `history="ema"`.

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
    if momentum is not None and (b1 is not None or weight_decay is not None):
        raise ValueError(
            "Expected either momentum, for fcsgd, or b1 and weight_decay, for fcadam "
            f"and fcadamw; got momentum={momentum}, b1={b1} and "
            f"weight_decay={weight_decay}. Pass the arguments of one base optimizer."
        )
    lag_count = _argument_validation.parse_memory_size(memory_size)
    # For a concrete alpha, a Python float does not promote low-precision states.
    with jax.ensure_compile_time_eval():
        gain: Any = expected_gain(alpha, lag_count)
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
    return options


def _scale_option(name: str, value: ScalarOrSchedule, factor: Any) -> ScalarOrSchedule:
    """Returns the scalar or the schedule `value`, multiplied by `factor`."""
    if callable(value):
        return lambda step: value(step) * factor
    _argument_validation.check_nonnegative(name, value)
    return value * factor
