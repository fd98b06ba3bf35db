"""The registry of all benchmarked optimizers. `study/example.py` defines another."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax
from jax.typing import ArrayLike

import fcgd_optax
from benchmarks import baselines
from benchmarks.naive import scale_by_naive_fcgd
from benchmarks.ranges import Range

# The values are floats or their tracers, and may also be schedules or static options.
type Hyperparameters = Mapping[str, Any]
type Factory = Callable[..., optax.GradientTransformation]
type SearchSpace = Mapping[str, Range]

LONG_MEMORY_SIZE = 1000
FIXED_ALPHAS = (0.9, 0.5, 0.1)


class Optimizer(NamedTuple):
    """The specification of an optimizer and of its hyperparameter search.

    Attributes:
        make: Takes a seed, and then `learning_rate` and the other hyperparameters as
            keyword arguments. Returns an Optax transformation.
        space: The range of each hyperparameter, except the learning rate and the weight
            decay.
        base: The name of the base optimizer, which may be this optimizer. The range of
            learning rates is centered on the best effective learning rate of the base.
        gain: Maps hyperparameters to the size of the update for a constant gradient and
            a learning rate of 1. The effective learning rate is `learning_rate * gain`.
        decays_weights: Whether `make` takes `weight_decay`. It is searched if the
            workload has a range for it, and is 0 otherwise.
        takes_step_count: Whether `make` takes `step_count`, the length of the run.
        label: The name in tables and figures, if it differs from the registry's key.
    """

    make: Factory
    space: SearchSpace
    base: str
    gain: Callable[[Hyperparameters], ArrayLike] = lambda hyperparameters: 1.0
    decays_weights: bool = False
    takes_step_count: bool = False
    label: str | None = None


ALPHA = {"alpha": Range(0, 1, "linear")}
MOMENTUM = {"momentum": Range(0, 0.99, "decay", default=0.9)}
BETAS = {
    "b1": Range(0, 0.99, "decay", default=0.9),
    "b2": Range(0.8, 0.9999, "decay", default=0.999),
}


def _ignore_seed(factory: Factory) -> Factory:
    return lambda seed, **hyperparameters: factory(**hyperparameters)


def _pass_seed(factory: Factory, **options: object) -> Factory:
    return lambda seed, **hyperparameters: factory(
        key=seed, **options, **hyperparameters
    )


def _decay_weights_if_requested(plain: Factory, decaying: Factory) -> Factory:
    """Returns a factory that calls `decaying` only if it is given `weight_decay`."""

    def make_optimizer(**arguments: object) -> optax.GradientTransformation:
        return (decaying if "weight_decay" in arguments else plain)(**arguments)

    return make_optimizer


_make_adam = _decay_weights_if_requested(optax.adam, optax.adamw)
_make_fcadam = _decay_weights_if_requested(fcgd_optax.fcadam, fcgd_optax.fcadamw)


def _chain(make_history: Factory, make_base: Factory) -> Factory:
    return lambda seed, alpha, **hyperparameters: optax.chain(
        make_history(alpha, seed), make_base(**hyperparameters)
    )


def _make_scheduled_fcadam(
    seed: ArrayLike,
    step_count: int,
    alpha: ArrayLike,
    final_alpha: ArrayLike,
    **hyperparameters: object,
) -> optax.GradientTransformation:
    return _make_fcadam(
        key=seed,
        alpha=optax.linear_schedule(alpha, final_alpha, step_count),
        history="ema",
        memory_size=LONG_MEMORY_SIZE,
        **hyperparameters,
    )


def _make_falling_alpha(step_count: int) -> optax.Schedule:
    return optax.linear_schedule(0.15, -0.5, step_count)


def _make_falling_alpha_fcadam(
    seed: ArrayLike, step_count: int, learning_rate: optax.Schedule
) -> optax.GradientTransformation:
    return fcgd_optax.fcadam(
        learning_rate,
        alpha=_make_falling_alpha(step_count),
        b1=0.0,
        history="ema",
        memory_size=LONG_MEMORY_SIZE,
    )


def _make_history_after_adam(
    seed: ArrayLike, step_count: int, learning_rate: optax.Schedule
) -> optax.GradientTransformation:
    alpha = _make_falling_alpha(step_count)
    return optax.chain(
        optax.scale_by_adam(b1=0.0, b2=0.99),
        fcgd_optax.scale_by_fcgd_ema(alpha, memory_size=LONG_MEMORY_SIZE),
        optax.scale_by_learning_rate(learning_rate),
    )


def _specify_long_run_candidate(make: Factory, label: str) -> Optimizer:
    """Returns an optimizer that searches only a learning rate, near Adam's / 5."""
    return Optimizer(
        make, {}, "Adam", gain=lambda _: 5.0, takes_step_count=True, label=label
    )


def _compute_sgd_gain(
    hyperparameters: Hyperparameters, alpha: float = 1.0, memory_size: int = 10
) -> ArrayLike:
    history_gain = fcgd_optax.expected_gain(
        hyperparameters.get("alpha", alpha),
        memory_size,
        hyperparameters.get("perturb", True),
    )
    return history_gain / (1 - hyperparameters.get("momentum", 0.0))


def _specify_fcgd(label: str | None = None, **options: Any) -> Optimizer:
    """Returns `fcgd` with fixed `options`. Unless `alpha` is one, it is searched."""
    gain_options = {
        key: options[key] for key in options.keys() & {"alpha", "memory_size"}
    }
    return Optimizer(
        _pass_seed(fcgd_optax.fcgd, **options),
        space={} if "alpha" in options else ALPHA,
        base="SGD",
        gain=functools.partial(_compute_sgd_gain, **gain_options),
        label=label,
    )


def _specify_adam_variant(
    make: Factory,
    space: SearchSpace,
    label: str | None = None,
    takes_step_count: bool = False,
) -> Optimizer:
    """Returns an optimizer that searches Adam's hyperparameters and `space`."""
    return Optimizer(
        make,
        space={**BETAS, **space},
        base="Adam",
        decays_weights=True,
        takes_step_count=takes_step_count,
        label=label,
    )


def _specify_fcadam(label: str | None = None, **options: object) -> Optimizer:
    """Returns `fcadam` with fixed `options`."""
    return _specify_adam_variant(_pass_seed(_make_fcadam, **options), ALPHA, label)


OPTIMIZERS: Mapping[str, Optimizer] = {
    "SGD": Optimizer(_ignore_seed(optax.sgd), {}, "SGD"),
    "Momentum": Optimizer(
        _ignore_seed(optax.sgd), MOMENTUM, "Momentum", _compute_sgd_gain
    ),
    "Nesterov": Optimizer(
        _ignore_seed(functools.partial(optax.sgd, nesterov=True)),
        MOMENTUM,
        "Momentum",
        _compute_sgd_gain,
    ),
    "Adam": _specify_adam_variant(_ignore_seed(_make_adam), {}),
    "NAdam": _specify_adam_variant(_ignore_seed(optax.nadamw), {}),
    "AdEMAMix": _specify_adam_variant(
        baselines.make_ademamix,
        {"b3": Range(0.9, 0.9999, "decay"), "slow_ema_weight": Range(0.2, 20)},
        takes_step_count=True,
    ),
    "Muon": _specify_adam_variant(
        baselines.make_muon, {"adam_learning_rate_ratio": Range(0.1, 10)}
    ),
    # The baselines and the candidates of the comparison on long runs.
    "Adam default betas": Optimizer(
        _ignore_seed(optax.adam),
        {},
        "Adam default betas",
        label="Adam, default b1 and b2",
    ),
    "NAdam shaped": _specify_adam_variant(
        _ignore_seed(optax.nadamw),
        {"warmup_fraction": Range(0.002, 0.5), "decay_exponent": Range(0.25, 4)},
        label="NAdam, tuned schedule",
    ),
    "AdEMAMix paper": _specify_adam_variant(
        baselines.make_paper_ademamix,
        {"b3": Range(0.99, 0.9999, "decay"), "slow_ema_weight": Range(1, 100)},
        label="AdEMAMix, paper's warmup",
        takes_step_count=True,
    )._replace(gain=lambda values: (1 + values["slow_ema_weight"]) ** 0.5),
    "Muon hidden": _specify_adam_variant(
        functools.partial(baselines.make_muon, is_hidden_only=True),
        {"adam_learning_rate_ratio": Range(0.1, 10)},
        label="Muon, hidden layers only",
    ),
    "FCAdam falling alpha": _specify_long_run_candidate(
        _make_falling_alpha_fcadam, "FCAdam, 1,000 lags, falling alpha"
    ),
    "History after Adam": _specify_long_run_candidate(
        _make_history_after_adam, "Recipe (1,000 lags after Adam)"
    ),
    # The library's optimizers, with each variant of the gradient history.
    "FCGD": _specify_fcgd(),
    "FCGD bfloat16": _specify_fcgd("FCGD, bfloat16", history_dtype="bfloat16"),
    "FCGD float8": _specify_fcgd("FCGD, float8", history_dtype="float8"),
    "FCGD EMA": _specify_fcgd("FCGD, 10-lag EMA", history="ema"),
    "FCGD long EMA": _specify_fcgd(
        "FCGD, 1,000-lag EMA", history="ema", memory_size=LONG_MEMORY_SIZE
    ),
    **{
        f"FCGD {alpha}": _specify_fcgd(f"FCGD, alpha {alpha}", alpha=alpha)
        for alpha in FIXED_ALPHAS
    },
    "Moving average 0.1": _specify_fcgd(
        "FCGD, 10-lag EMA, alpha 0.1", history="ema", alpha=0.1
    ),
    "FCSGD": Optimizer(
        _pass_seed(fcgd_optax.fcsgd), MOMENTUM | ALPHA, "Momentum", _compute_sgd_gain
    ),
    "FCAdam": _specify_fcadam(),
    "FCAdam bfloat16": _specify_fcadam("FCAdam, bfloat16", history_dtype="bfloat16"),
    "FCAdam float8": _specify_fcadam("FCAdam, float8", history_dtype="float8"),
    "Moving average": _specify_fcadam("FCAdam, 10-lag EMA", history="ema"),
    "FCAdam long EMA": _specify_fcadam(
        "FCAdam, 1,000-lag EMA", history="ema", memory_size=LONG_MEMORY_SIZE
    ),
    "FCAdam scheduled": _specify_adam_variant(
        _make_scheduled_fcadam,
        ALPHA | {"final_alpha": Range(-0.5, 1, "linear")},
        label="FCAdam, 1,000-lag EMA, scheduled alpha",
        takes_step_count=True,
    ),
    # Other implementations of a gradient history.
    "Textbook weights": _specify_adam_variant(
        _chain(baselines.scale_by_textbook_weights, _make_adam),
        ALPHA,
        "Adam, textbook weights",
    ),
    "Naive FCGD": Optimizer(
        _chain(scale_by_naive_fcgd, optax.sgd), ALPHA, "SGD", _compute_sgd_gain
    ),
    "Naive FCAdam": _specify_adam_variant(
        _chain(scale_by_naive_fcgd, _make_adam), ALPHA
    ),
}


def get_label(name: str, optimizers: Mapping[str, Optimizer] = OPTIMIZERS) -> str:
    """Returns the name of an optimizer as tables and figures show it."""
    return optimizers[name].label or name
