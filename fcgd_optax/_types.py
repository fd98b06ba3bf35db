"""Type aliases of the public interface."""

from collections.abc import Sequence
from typing import Any

import optax
from jax.typing import ArrayLike

# `optax.Params` is a union that cannot be indexed, so callers could not use a result
# of that type without a cast.
type PyTree = Any
type VectorLike = ArrayLike | Sequence[ArrayLike]
type ScalarOrSchedule = ArrayLike | optax.Schedule
