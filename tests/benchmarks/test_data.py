"""The benchmarks' datasets and losses."""

import hashlib
import os
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import linalg

from benchmarks import data, models, regression_data
from benchmarks.workloads import WORKLOADS
from tests.support.arrays import sample_normal


@pytest.mark.parametrize(
    ("start", "unaffected_splits"), [(300, ["train"]), (400, ["train", "validation"])]
)
def test_later_rows_do_not_affect_earlier_splits(start, unaffected_splits):
    series = pd.DataFrame(sample_normal(500, 2).cumsum(axis=0))
    series.iloc[[100, 101, 290, 299, 399]] = np.nan
    altered = series.copy()
    altered.iloc[start:] *= 10
    before, after = (
        data.make_forecasting_data(s, horizon=3) for s in (series, altered)
    )
    for split in unaffected_splits:
        np.testing.assert_equal(getattr(before, split), getattr(after, split))
    assert not np.allclose(before.test.y, after.test.y)


def test_missing_values_are_forward_filled_and_never_targets():
    series = pd.DataFrame(np.arange(200.0))
    series.iloc[50] = np.nan
    x, y = data.make_forecasting_data(series, horizon=1).train
    assert (y == 1).all()
    # A filled row repeats the one before it; interpolation would leave steps of 1.
    increments = np.diff(x[..., 0], axis=1)
    assert [0, 2] in [list(row[row != 1]) for row in increments]


def test_addition_labels_are_correct_and_splits_are_disjoint():
    splits = data.make_addition_data(7)[:3]
    x, y = (np.concatenate(arrays) for arrays in zip(*splits, strict=True))
    pairs = x.reshape(-1, 2, 7).argmax(axis=2)
    assert len(np.unique(pairs, axis=0)) == len(pairs) == 49
    np.testing.assert_array_equal(pairs.sum(axis=1) % 7, y)


def test_passages_are_disjoint_and_predict_the_next_character():
    splits = data.make_character_data("".join(map(chr, range(100, 800))))[:3]
    assert all((split.y == split.x + 1).all() for split in splits)
    assert all(a.y.max() < b.x.min() for a, b in zip(splits, splits[1:], strict=False))


def test_exact_solution_of_burgers_equation_has_zero_loss():
    def evaluate_solution(points, viscosity):
        # The Cole-Hopf transform of a decaying cosine.
        t, x = points.T
        wave = 0.9 * jnp.exp(-viscosity * np.pi**2 * t)
        u = jnp.sin(np.pi * x) * wave / (1 + wave * jnp.cos(np.pi * x))
        return 2 * viscosity * np.pi * u[:, None]

    def compute_loss(viscosity):
        def apply_network(points):
            return evaluate_solution(points, viscosity)

        points = data.make_burgers_data().test.x[:200]
        start = apply_network(points * np.float32([[0, 1]]))[:, 0]
        return models.compute_burgers_loss(apply_network, data.Split(points, start))

    assert compute_loss(0.1 / np.pi) < 1e-10 < 1e-4 < compute_loss(0.2 / np.pi)


def test_download_accepts_crlf_and_byte_order_mark(tmp_path):
    file = data.Download("text", "", hashlib.sha256(b"a\nb\n").hexdigest())
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    assert file.read_text(tmp_path / "text") == "a\nb\n"


@pytest.mark.skipif("DATA" not in os.environ, reason="DATA names no dataset directory")
@pytest.mark.parametrize(
    ("task", "file", "shape"),
    [("etth1", "ETTh1.csv", (24, 7)), ("shakespeare", "tinyshakespeare.txt", (16,))],
)
def test_downloaded_datasets_load(task, file, shape):
    loaded = WORKLOADS[task].load_data(Path(os.environ["DATA"], file))
    assert loaded.train.x.shape[1:] == shape


@pytest.mark.parametrize("download", [data.ETTH1, data.SHAKESPEARE])
def test_download_url_names_a_commit(download):
    assert re.search("/[0-9a-f]{40}/", download.url)


def test_oscillator_targets_solve_the_differential_equation():
    x, y = (values[:20] for values in regression_data.make_oscillator_data().test)
    expected = []
    for t, frequency, damping, x0, v0 in x * [1, 2, 0.225, 0.5, 2] + [
        1,
        4,
        0.275,
        1,
        0,
    ]:
        matrix = np.array([[0, 1], [-(frequency**2), -2 * damping * frequency]])
        expected.append((linalg.expm(t * matrix) @ [x0, v0])[0])
    assert np.corrcoef(expected, y[:, 0])[0, 1] == pytest.approx(1, abs=1e-9)


def test_field_splits_are_disjoint_and_pair_each_pixel_with_its_features():
    pixels = np.arange(60.0).reshape(6, 10)
    splits = regression_data.make_field_data(pixels)[:3]
    x, y = (np.concatenate(arrays) for arrays in zip(*splits, strict=True))
    indices = np.round(y[:, 0] * pixels.std() + pixels.mean()).astype(int)
    assert sorted(indices) == list(range(60))
    np.testing.assert_array_equal(x, regression_data.encode_pixels(6, 10)[indices])
