"""Noiseless regression datasets: two neural fields, and two synthetic functions.

Every target has zero mean and unit variance, so a loss is the fraction of the variance
that a model does not explain.
"""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import image
from scipy.spatial.transform import Rotation

from benchmarks.data import Data, split_in_order

SAMPLE_DIRECTORY = Path(matplotlib.get_data_path(), "sample_data")
FEATURE_COUNT = 32
POINT_COUNT = 40_000


def encode_coordinates(points: np.ndarray, frequency: float) -> np.ndarray:
    """Returns random Fourier features, with about `frequency` cycles per unit."""
    shape = points.shape[-1], FEATURE_COUNT // 2
    phases = 2 * np.pi * points @ np.random.RandomState(1).normal(0, frequency, shape)
    return np.concatenate([np.sin(phases), np.cos(phases)], axis=-1, dtype=np.float32)


def make_regression_data(x: np.ndarray, y: np.ndarray) -> Data:
    """Standardizes the targets, and splits the rows 80/10/10 at random."""
    rows = np.random.RandomState(0).permutation(len(x))
    x, y = x[rows], y[rows].reshape(len(y), -1)
    y = standardize(y)
    return split_in_order(x.astype(np.float32), y.astype(np.float32), 0.8, 0.9)


def standardize(values: np.ndarray) -> np.ndarray:
    """Returns `values` with zero mean and unit variance."""
    return (values - values.mean()) / values.std()


def encode_pixels(height: int, width: int) -> np.ndarray:
    """Returns the features of each pixel of an image, in row-major order."""
    points = np.indices((height, width)).reshape(2, -1).T / max(height, width)
    return encode_coordinates(points, frequency=3)


def make_field_data(pixels: np.ndarray) -> Data:
    """Returns the task of predicting each pixel's value from its coordinates."""
    height, width = pixels.shape[:2]
    values = pixels.reshape(height * width, -1).astype(float)
    return make_regression_data(encode_pixels(height, width), values)


def load_elevation() -> np.ndarray:
    """The Jacksboro fault in Tennessee, 344 by 403 points, which Matplotlib ships."""
    with np.load(SAMPLE_DIRECTORY / "jacksboro_fault_dem.npz") as arrays:
        return arrays["elevation"]


def load_photograph() -> np.ndarray:
    """The US Navy's portrait of Grace Hopper in Matplotlib, at every second pixel."""
    return image.imread(SAMPLE_DIRECTORY / "grace_hopper.jpg")[::2, ::2]


def make_distance_data() -> Data:
    """The signed distance to the nearest of six rotated tori, in the cube [-1, 1]³."""
    rng = np.random.RandomState(2)
    points = rng.uniform(-1, 1, (POINT_COUNT, 3))
    distances = []
    for _ in range(6):
        rotation = Rotation.from_quat(rng.normal(size=4))
        x, y, z = rotation.apply(points - rng.uniform(-0.5, 0.5, 3)).T
        major_radius, minor_radius = rng.uniform([0.25, 0.05], [0.45, 0.12])
        distances.append(np.hypot(np.hypot(x, y) - major_radius, z) - minor_radius)
    return make_regression_data(points, np.min(distances, axis=0))


def make_oscillator_data() -> Data:
    """The displacement of a damped oscillator, as a function of five parameters."""
    inputs = np.random.RandomState(3).uniform(-1, 1, (POINT_COUNT, 5))
    lows, highs = np.array([[0, 2, 0.05, 0.5, -2], [2, 6, 0.5, 1.5, 2]])
    t, frequency, damping, x0, v0 = (lows + (highs - lows) * (inputs + 1) / 2).T
    decay_rate = damping * frequency
    damped_frequency = frequency * np.sqrt(1 - damping**2)
    sine_amplitude = (v0 + decay_rate * x0) / damped_frequency
    phase = damped_frequency * t
    oscillation = x0 * np.cos(phase) + sine_amplitude * np.sin(phase)
    return make_regression_data(inputs, np.exp(-decay_rate * t) * oscillation)
