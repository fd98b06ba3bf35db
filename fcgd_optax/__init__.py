"""Gradient descent with a Grünwald–Letnikov weighted gradient history, for Optax."""

from fcgd_optax._alias import fcadam, fcadamw, fcgd, fcsgd
from fcgd_optax._hyperparameters import adjust_hyperparameters
from fcgd_optax._mask import drop_one_lag, fcgd_masks
from fcgd_optax._past_gradients import past_gradients
from fcgd_optax._state import (
    ScaleByFcgdEmaState,
    ScaleByFcgdFloat8State,
    ScaleByFcgdMultiEmaState,
    ScaleByFcgdState,
)
from fcgd_optax._state_conversion import convert_state
from fcgd_optax._state_sharding import state_shardings
from fcgd_optax._transform import scale_by_fcgd, scale_by_fcgd_ema, scale_by_history
from fcgd_optax._weights import expected_gain, gl_weights

__version__ = "0.5.0"
__all__ = [
    "ScaleByFcgdEmaState",
    "ScaleByFcgdFloat8State",
    "ScaleByFcgdMultiEmaState",
    "ScaleByFcgdState",
    "adjust_hyperparameters",
    "convert_state",
    "drop_one_lag",
    "expected_gain",
    "fcadam",
    "fcadamw",
    "fcgd",
    "fcgd_masks",
    "fcsgd",
    "gl_weights",
    "past_gradients",
    "scale_by_fcgd",
    "scale_by_fcgd_ema",
    "scale_by_history",
    "state_shardings",
]
