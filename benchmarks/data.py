"""The datasets, each divided into training, validation and test splits."""

import hashlib
import io
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import pooch
from sklearn import datasets
from sklearn.model_selection import train_test_split
from statsmodels.datasets import co2

WINDOW_LENGTH = 24
CONTEXT_LENGTH = 16
type Array = np.ndarray | jax.Array


class Split(NamedTuple):
    """Inputs and targets, with one example per row."""

    x: Array
    y: Array


class Data(NamedTuple):
    """Three disjoint splits. `scale` converts forecast targets to the series' units."""

    train: Split
    validation: Split
    test: Split
    scale: np.ndarray | None = None


class DataError(Exception):
    """A data file is missing or altered, or a dataset is not a `Data`."""


class Download(NamedTuple):
    """A text file to download, and the command-line option that names a local copy."""

    option: str
    url: str
    sha256: str

    def read_text(self, path: Path | None) -> str:
        """Returns the verified text of `path`, or of a cached download if `None`."""
        remedy = f"Download {self.url} and pass --{self.option} PATH."
        try:
            path = path or Path(pooch.retrieve(self.url, f"sha256:{self.sha256}"))
            # Converts CRLF line endings, and removes a byte-order mark.
            text = path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise DataError(
                f"Cannot read {path or self.url}: {error}\n{remedy}"
            ) from None
        actual_sha256 = hashlib.sha256(text.encode()).hexdigest()
        if actual_sha256 != self.sha256:
            raise DataError(
                f"{path} is altered or is another file. Expected SHA-256 "
                f"{self.sha256}; got {actual_sha256}.\n{remedy}"
            )
        return text


ETTH1 = Download(
    "etth1",
    "https://raw.githubusercontent.com/zhouhaoyi/ETDataset/"
    "1d16c8f4f943005d613b5bc962e9eeb06058cf07/ETT-small/ETTh1.csv",
    "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066",
)
SHAKESPEARE = Download(
    "shakespeare",
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


def make_forecasting_data(series: pd.DataFrame, horizon: int) -> Data:
    """Splits a series 60/20/20 in time into windows that predict `horizon` rows ahead.

    Inputs and targets are differences from the window's last row, so the last-value
    forecast is zero. Missing values in a window are forward-filled. Windows whose last
    row or target is missing are dropped.
    """
    raw, filled = series.to_numpy(float), series.ffill().to_numpy(float)
    bounds = [WINDOW_LENGTH - 1, int(0.6 * len(raw)), int(0.8 * len(raw)), len(raw)]
    splits = []
    for start, stop in zip(bounds, bounds[1:], strict=False):
        last_rows = np.arange(start, stop - horizon)
        x = (
            filled[last_rows[:, None] + np.arange(1 - WINDOW_LENGTH, 1)]
            - raw[last_rows, None]
        )
        y = raw[last_rows + horizon] - raw[last_rows]
        is_complete = np.isfinite(x).all((1, 2)) & np.isfinite(y).all(1)
        splits.append((x[is_complete], y[is_complete]))
    scale = np.sqrt(np.mean(splits[0][1] ** 2, axis=0))
    train, validation, test = (
        Split(np.float32(x / scale), np.float32(y / scale)) for x, y in splits
    )
    return Data(train, validation, test, scale)


def load_co2() -> Data:
    """Weekly Mauna Loa CO2 (Keeling and Whorf; public domain), eight weeks ahead."""
    return make_forecasting_data(co2.load_pandas().data, horizon=8)


def parse_etth1(text: str) -> Data:
    """All seven hourly series of ETTh1 (Zhou et al.; CC BY-ND 4.0), six hours ahead."""
    return make_forecasting_data(
        pd.read_csv(io.StringIO(text), index_col="date"), horizon=6
    )


def load_digits() -> Data:
    """8x8 handwritten digits (Alpaydin and Kaynak), each class split 60/20/20."""
    pixels, labels = datasets.load_digits(return_X_y=True)
    images = np.float32(pixels.reshape(-1, 8, 8, 1) / 16)
    x, x_rest, y, y_rest = train_test_split(
        images, labels.astype(np.int32), test_size=0.4, stratify=labels, random_state=0
    )
    x_validation, x_test, y_validation, y_test = train_test_split(
        x_rest, y_rest, test_size=0.5, stratify=y_rest, random_state=0
    )
    return Data(Split(x, y), Split(x_validation, y_validation), Split(x_test, y_test))


def make_addition_data(modulus: int) -> Data:
    """All sums modulo `modulus`, split 50/25/25. A pair is two one-hot rows."""
    permutation = np.random.RandomState(0).permutation(modulus**2)
    pairs = np.stack(np.divmod(permutation, modulus), axis=1)
    x = np.eye(modulus, dtype=np.float32)[pairs].reshape(len(pairs), -1)
    return split_in_order(x, np.int32(pairs.sum(axis=1) % modulus), 0.5, 0.75)


def make_character_data(text: str) -> Data:
    """Disjoint passages, split 90/5/5 in order. A target is the next character."""
    _, tokens = np.unique(list(text), return_inverse=True)
    passages = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT_LENGTH + 1)
    passages = passages[:: CONTEXT_LENGTH + 1].astype(np.int32)
    return split_in_order(passages[:, :-1], passages[:, 1:], 0.9, 0.95)


def make_burgers_data() -> Data:
    """Uniform points (t, x) in [0, 1] by [-1, 1], with the initial value at each x."""
    points = np.random.RandomState(0).uniform([0, -1], [1, 1], (20_000, 2))
    return split_in_order(
        np.float32(points), np.float32(-np.sin(np.pi * points[:, 1])), 0.6, 0.8
    )


def canonicalize_data(data: Data) -> Data:
    """Returns `data` with each split, which may be any pair, as a `Split` of arrays."""
    if not isinstance(data, Data):
        raise DataError(
            f"dataset must return a benchmarks.data.Data; got {type(data)}."
        )
    splits: dict[str, Any] = {}
    for name, split in zip(Data._fields, data[:3], strict=False):
        if not isinstance(split, tuple | list) or len(split) != 2:
            raise DataError(
                f"The {name} split must be a pair of inputs and targets; got "
                f"{type(split)}. Pass benchmarks.data.Split(x, y)."
            )
        splits[name] = Split(*map(np.asarray, split))
    return data._replace(**splits)


def split_in_order(x: Array, y: Array, *fractions: float) -> Data:
    """Divides the rows into three splits, at two `fractions` of the row count."""
    bounds = [int(fraction * len(x)) for fraction in fractions]
    train, validation, test = map(Split, np.split(x, bounds), np.split(y, bounds))
    return Data(train, validation, test)
