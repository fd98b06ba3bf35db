"""The explicit form of a model, which is all that the training loop knows of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

type PyTree = Any


class Model(NamedTuple):
    """A model as two pure functions, for any neural network library.

    Attributes:
        init: `init(key, inputs)` returns `(params, state)`. The optimizer updates
            `params`. `state` is what the model updates itself, such as the statistics
            of BatchNorm, and may be `None`.
        apply: `apply(params, state, key, inputs, is_training)` returns
            `(outputs, state)`. `is_training` is a Python bool. In training, `key` is
            new on every call. In evaluation, the returned state is discarded.
    """

    init: Callable[[jax.Array, jax.Array], tuple[PyTree, PyTree]]
    apply: Callable[
        [PyTree, PyTree, jax.Array, jax.Array, bool], tuple[jax.Array, PyTree]
    ]


class Variables(NamedTuple):
    """The results of `Model.init`, or their values later in a run."""

    params: PyTree
    state: PyTree
