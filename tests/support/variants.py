"""The variants of the transformation, each with its expected results."""

import jax
import pytest

from fcgd_optax import fcadam, fcsgd, scale_by_fcgd, scale_by_fcgd_ema
from tests import reference


def compute_expected_sums(grads, alpha, **mask_options):
    """Returns the reference's `D_t` for a pytree of stacked gradients."""

    def compute_leaf(leaf):
        masks = reference.compute_masks(len(leaf), **mask_options)
        return reference.compute_fractional_sums(leaf, alpha, masks)

    return jax.tree.map(compute_leaf, grads)


class Variant:
    """A transformation with fixed options, for the tests that all variants share."""

    def __init__(self, **options):
        self.options = options
        self.memory_size = options.get("memory_size", 10)
        self.is_low_precision = "history_dtype" in options

    def __repr__(self):
        return "-".join([self.name, *map(str, self.options.values())])

    def with_storage_dtype(self, dtype):
        return type(self)(**self.options, history_dtype=dtype)

    def make_adam(self, learning_rate, alpha=0.9, **options):
        options |= self.options
        return fcadam(learning_rate, alpha=alpha, history=self.name, **options)

    def make_sgd(self, learning_rate, alpha=0.9, momentum=None):
        options = self.options | {"momentum": momentum}
        return fcsgd(learning_rate, alpha=alpha, history=self.name, **options)

    def compute_expected_adam(self, grads, alpha, learning_rate, **options):
        sums = self.compute_expected_sums(grads, alpha, **options)
        return jax.tree.map(lambda d: reference.apply_adam(d, learning_rate), sums)


class ExactVariant(Variant):
    """`scale_by_fcgd`."""

    name = "exact"

    def make_transform(self, alpha=0.9, **options):
        return scale_by_fcgd(alpha, **self.options, **options)

    def get_stored(self, state):
        return state.history

    def compute_expected_sums(self, grads, alpha, **options):
        options = {"memory_size": self.memory_size} | options
        return compute_expected_sums(grads, alpha, **options)


class EmaVariant(Variant):
    """`scale_by_fcgd_ema`. It draws no mask, so it ignores `key`."""

    name = "ema"

    def make_transform(self, alpha=0.9, key=None, **options):
        options = self.options | options
        dtype = options.pop("history_dtype", None)
        return scale_by_fcgd_ema(alpha, accumulator_dtype=dtype, **options)

    def get_stored(self, state):
        """Returns the only EMA, or the slowest."""
        if "average" in state._fields:
            return state.average
        return state.averages[f"memory_size_{self.memory_size}"][-1]

    def compute_expected_sums(self, grads, alpha, key=None, perturb=True):
        return jax.tree.map(
            lambda g: reference.compute_ema_sums(g, alpha, self.memory_size, perturb),
            grads,
        )


EXACT = ExactVariant()
BFLOAT16 = ExactVariant(history_dtype="bfloat16")
FLOAT8 = ExactVariant(history_dtype="float8")
CHUNKED = ExactVariant(memory_size=22)  # The CPU sums more than ten lags in chunks.
EMA = EmaVariant()
MULTI_EMA = EmaVariant(memory_size=1000)


def parametrize_variants(*variants):
    return pytest.mark.parametrize("variant", variants, ids=repr)
