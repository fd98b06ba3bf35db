"""Optimizers of the registry, with the options that only the speed benchmarks vary."""

import functools
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from benchmarks.common.paths import ROOT
from benchmarks.optimizers import OPTIMIZERS, Optimizer, get_label
from fcgd_optax import gl_weights, scale_by_history

type Flattening = Literal["all", "small"]

LEARNING_RATE, ALPHA = 1e-4, 0.9
# With `flatten="small"`, leaves with fewer elements are concatenated.
SMALL_LEAF_SIZE = 4096


class OptimizerConfig(NamedTuple):
    """An optimizer to measure.

    Attributes:
        name: A key of `OPTIMIZERS`.
        memory_size: The number of lags, if it is not the optimizer's default.
        weight_decay: If given, selects the AdamW form.
        custom_mask: Whether `scale_by_history` with a Bernoulli mask precedes the
            optimizer.
        flatten: Which leaves `optax.flatten` concatenates into one vector.
        is_donated: Whether a jitted step donates the parameters and the state.
        revision: The git revision of the library, if it is not the working tree.
    """

    name: str
    memory_size: int | None = None
    weight_decay: float | None = None
    custom_mask: bool = False
    flatten: Flattening | None = None
    is_donated: bool = True
    revision: str | None = None

    def make(
        self,
        learning_rate: ArrayLike = LEARNING_RATE,
        alpha: ArrayLike | None = ALPHA,
        seed: ArrayLike = 0,
    ) -> optax.GradientTransformation:
        """Returns the transformation. Each argument may be traced."""
        registry = load_registry(self.revision) if self.revision else OPTIMIZERS
        optimizer = registry[self.name]
        options = {"memory_size": self.memory_size, "weight_decay": self.weight_decay}
        options = {name: value for name, value in options.items() if value is not None}
        tx = optimizer.make(
            seed,
            learning_rate=learning_rate,
            **({"alpha": alpha} if "alpha" in optimizer.space else {}),
            **options,
        )
        if self.custom_mask:
            history = scale_by_history(gl_weights(ALPHA), lag_mask=_draw_mask, key=seed)
            tx = optax.chain(history, tx)
        if self.flatten == "all":
            return optax.flatten(tx)
        if self.flatten == "small":
            transforms = {"small": optax.flatten(tx), "large": tx}
            return optax.partition(transforms, _label_leaves_by_size)
        return tx

    @property
    def label(self) -> str:
        """The name of the optimizer and its options, as tables show them."""
        parts = [get_label(self.name)]
        if self.memory_size:
            parts.append(f"{self.memory_size:,} lags")
        if self.weight_decay:
            parts.append("weight decay")
        if self.custom_mask:
            parts.append("after `scale_by_history`")
        if self.flatten:
            parts.append(f"{self.flatten} leaves flattened")
        if not self.is_donated:
            parts.append("not donated")
        if self.revision:
            parts.append(f"at {self.revision}")
        return ", ".join(parts)


ADAM = OptimizerConfig("Adam")
FCGD = OptimizerConfig("FCGD")
FCGD_BFLOAT16 = OptimizerConfig("FCGD bfloat16")
FCGD_FLOAT8 = OptimizerConfig("FCGD float8")
FCGD_EMA = OptimizerConfig("FCGD EMA")
FCGD_LONG_EMA = OptimizerConfig("FCGD long EMA")
FCADAM = OptimizerConfig("FCAdam")
FCADAM_BFLOAT16 = OptimizerConfig("FCAdam bfloat16")
FCADAM_FLOAT8 = OptimizerConfig("FCAdam float8")
FCADAM_EMA = OptimizerConfig("Moving average")
FCADAM_LONG_EMA = OptimizerConfig("FCAdam long EMA")
NAIVE_FCGD = OptimizerConfig("Naive FCGD")
NAIVE_FCADAM = OptimizerConfig("Naive FCAdam")

# Adam, and Adam after each variant of the gradient history.
ADAM_VARIANTS = (
    ADAM,
    FCADAM,
    FCADAM_BFLOAT16,
    FCADAM_FLOAT8,
    FCADAM_EMA,
    FCADAM_LONG_EMA,
)
# Under donation, the naive implementation's shift needs a temporary copy of the
# history, so it can be faster without. A speedup is relative to the faster of the two.
NAIVE_BASELINES = {
    config: (naive, naive._replace(is_donated=False))
    for config, naive in ((FCGD, NAIVE_FCGD), (FCADAM, NAIVE_FCADAM))
}


def _draw_mask(key: jax.Array, memory_size: int) -> jax.Array:
    return jax.random.bernoulli(key, 0.9, (memory_size,))


def _label_leaves_by_size(params: optax.Params) -> optax.Params:
    return jax.tree.map(
        lambda leaf: "small" if leaf.size < SMALL_LEAF_SIZE else "large", params
    )


@functools.cache
def load_registry(revision: str) -> Mapping[str, Optimizer]:
    """Returns `OPTIMIZERS`, built on the library as it is at a git revision.

    Raises:
        subprocess.CalledProcessError: If `revision` does not contain the library.
    """

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")

    tree = f"{revision}:fcgd_optax"
    file_names = run_git("ls-tree", "--name-only", tree).split()
    sources = {name: run_git("show", f"{tree}/{name}") for name in file_names}
    sources["registry.py"] = (ROOT / "benchmarks/optimizers.py").read_text("utf-8")
    package_name = f"fcgd_optax_{run_git('rev-parse', tree).strip()}"
    with tempfile.TemporaryDirectory() as directory:
        package = Path(directory, package_name)
        package.mkdir()
        for name, source in sources.items():
            renamed = source.replace("fcgd_optax", package_name)
            (package / name).write_text(renamed, "utf-8")
        sys.path.append(directory)
        try:
            return importlib.import_module(f"{package_name}.registry").OPTIMIZERS
        finally:
            sys.path.remove(directory)
