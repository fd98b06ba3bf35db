"""The registry of training workloads. `study/example.py` defines another."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from benchmarks import data, linen, models
from benchmarks.data import Data, Download, Split
from benchmarks.model_interface import Model
from benchmarks.models import MLP, ConvNet, Forecaster, Transformer
from benchmarks.ranges import Range


class Workload(NamedTuple):
    """A training problem, evaluated by the final loss on its test split.

    Attributes:
        title: The name in tables and figures.
        dataset: Returns the data. It takes the text of `download`, if there is one.
        model: A `Model`, or a Linen module that maps a batch of inputs to outputs.
        steps: The number of optimizer steps in every run.
        batch_size: The number of rows sampled per step. `None` uses all rows.
        loss: Takes a function from inputs to the model's outputs, and a split. Returns
            a positive scalar.
        margin: The largest relative change in test loss that counts as equivalent.
        bases: The base optimizers that the published study runs on this workload.
        ranges: Search ranges that replace the optimizers' own, by hyperparameter name.
            The weight decay is searched only if it has a range here.
        refined: Whether to double the number of trials, for a loss that is sensitive
            to the hyperparameters.
        resized: The fields that define a second model size, on which the published
            study confirms an improvement.
        download: A file that `dataset` requires.
        warmup_steps: The number of steps over which the learning rate rises linearly.
    """

    title: str
    dataset: Callable[..., Data]
    model: Model | nn.Module
    steps: int
    batch_size: int | None = 32
    loss: Callable[[models.Network, Split], jax.Array] = models.compute_supervised_loss
    margin: float = 0.05
    bases: tuple[str, ...] = ("Adam",)
    ranges: Mapping[str, Range] = {}
    refined: bool = False
    resized: Mapping[str, Any] = {}
    download: Download | None = None
    warmup_steps: int = 0

    def get_model(self) -> Model:
        """Returns `model` in its explicit form."""
        if isinstance(self.model, nn.Module):
            return linen.adapt_module(self.model)
        return self.model

    def load_data(self, path: Path | None = None) -> Data:
        """Returns the data. `path` is a local copy of `download`."""
        arguments = [self.download.read_text(path)] if self.download else []
        return data.canonicalize_data(self.dataset(*arguments))


ALL_BASES = ("SGD", "Momentum", "Adam")
WORKLOADS: Mapping[str, Workload] = {
    "etth1": Workload(
        "ETTh1",
        data.parse_etth1,
        Forecaster(),
        steps=1000,
        bases=ALL_BASES,
        resized={"model": Forecaster(32)},
        download=data.ETTH1,
    ),
    "co2": Workload(
        "CO2",
        data.load_co2,
        Forecaster(),
        steps=1000,
        bases=ALL_BASES,
        resized={"model": Forecaster(32)},
    ),
    "digits": Workload(
        "Digits",
        data.load_digits,
        ConvNet(),
        steps=1000,
        bases=ALL_BASES,
        resized={"model": ConvNet((16, 32))},
    ),
    "addition": Workload(
        "Addition",
        lambda: data.make_addition_data(31),
        MLP((128, 31)),
        steps=2000,
        batch_size=None,
        ranges={  # From searches for Adam, whose best b2 here is far below 0.8.
            "weight_decay": Range(0.1, 3.0),
            "b2": Range(0, 0.9999, "decay", default=0.999),
        },
        refined=True,
        resized={
            "dataset": lambda: data.make_addition_data(41),
            "model": MLP((160, 41)),
        },
    ),
    "shakespeare": Workload(
        "Shakespeare",
        data.make_character_data,
        Transformer(layers=1, width=32, vocabulary=65, heads=2, embed_positions=True),
        steps=1500,
        batch_size=16,
        margin=0.01,
        refined=True,
        resized={"model": Transformer(2, 48, 65, heads=3, embed_positions=True)},
        download=data.SHAKESPEARE,
    ),
    "burgers": Workload(
        "Burgers",
        data.make_burgers_data,
        MLP((20, 20, 20, 1), nn.tanh),
        steps=3000,
        batch_size=128,
        loss=models.compute_burgers_loss,
        margin=0.2,
        refined=True,
        resized={"model": MLP((32, 32, 32, 32, 1), nn.tanh)},
    ),
}
