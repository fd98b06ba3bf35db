"""Search spaces, and the quasi-random points that become trials."""

import itertools

import numpy as np
from scipy.stats import qmc

from benchmarks.optimizers import Hyperparameters, Optimizer, SearchSpace

EFFECTIVE_LEARNING_RATE = "effective_learning_rate"
# A hyperparameter has the same Sobol coordinate for all optimizers, so a trial differs
# from the same trial of the base optimizer only in the additional hyperparameters.
SHARED_COORDINATES = {
    EFFECTIVE_LEARNING_RATE: 0,
    "momentum": 1,
    "b1": 1,
    "b2": 2,
    "weight_decay": 3,
    "alpha": 4,
}
SHARED_DIMENSION_COUNT = max(SHARED_COORDINATES.values()) + 1


def get_search_space(optimizer: Optimizer, overrides: SearchSpace) -> SearchSpace:
    """Returns the range of each searched hyperparameter except the learning rate."""
    names = list(optimizer.space)
    if optimizer.decays_weights and "weight_decay" in overrides:
        names.append("weight_decay")
    ranges = {**optimizer.space, **overrides}
    return {name: ranges[name] for name in names}


def get_defaults(optimizer: Optimizer, overrides: SearchSpace) -> Hyperparameters:
    """Returns the default of each searched hyperparameter except the learning rate."""
    space = get_search_space(optimizer, overrides)
    return {name: search_range.get_default() for name, search_range in space.items()}


def set_effective_learning_rate(
    optimizer: Optimizer, hyperparameters: Hyperparameters, effective_rate: float
) -> Hyperparameters:
    """Returns the complete hyperparameters of a trial with this effective rate."""
    defaults = {"weight_decay": 0.0} if optimizer.decays_weights else {}
    learning_rate = effective_rate / np.asarray(optimizer.gain(hyperparameters)).item()
    return {**defaults, **hyperparameters, "learning_rate": learning_rate}


def assign_coordinates(space: SearchSpace) -> dict[str, int]:
    """Returns a distinct coordinate of the unit cube for each hyperparameter."""
    coordinates: dict[str, int] = {}
    unshared_coordinates = itertools.count(SHARED_DIMENSION_COUNT)
    for name in space:
        coordinate = SHARED_COORDINATES.get(name)
        if coordinate is None or coordinate in coordinates.values():
            coordinate = next(unshared_coordinates)
        coordinates[name] = coordinate
    return coordinates


def convert_point(
    optimizer: Optimizer, space: SearchSpace, point: np.ndarray
) -> Hyperparameters:
    """Maps a point of the unit cube to hyperparameters."""
    values = {
        name: space[name].interpolate(point[coordinate])
        for name, coordinate in assign_coordinates(space).items()
    }
    effective_rate = values.pop(EFFECTIVE_LEARNING_RATE)
    return set_effective_learning_rate(optimizer, values, effective_rate)


def sample_sobol_points(space: SearchSpace, point_count: int, seed: int) -> np.ndarray:
    """Returns Sobol points whose shared coordinates do not depend on `space`."""
    last_coordinate = max(assign_coordinates(space).values())
    dimension_count = max(SHARED_DIMENSION_COUNT, last_coordinate + 1)
    exponent = (point_count - 1).bit_length()  # SciPy warns unless it is a power of 2.
    points = qmc.Sobol(dimension_count, rng=seed).random_base2(exponent)
    shared_points = qmc.Sobol(SHARED_DIMENSION_COUNT, rng=seed).random_base2(exponent)
    points[:, :SHARED_DIMENSION_COUNT] = shared_points
    return points[:point_count]


def sample_refined_points(elite: np.ndarray, point_count: int, seed: int) -> np.ndarray:
    """Samples a Gaussian fitted to the `elite` points, reflected into the unit cube."""
    gaussian = qmc.MultivariateNormalQMC(elite.mean(axis=0), np.cov(elite.T), rng=seed)
    return abs((gaussian.random(point_count) + 1) % 2 - 1)
