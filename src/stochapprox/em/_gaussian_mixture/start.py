"""A start as scikit-learn makes it: choose centres, and give each the rows nearest to it."""

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.em._gaussian_mixture.parameters import Components, diagonal
from stochapprox.em._gaussian_mixture.trials import Trials

METHODS = ("kmeans", "k-means++", "random", "random_from_data")
_LLOYD_ITERATIONS = 10  # EM goes on from there, so k-means need not converge
_SETTLED = 0.02  # nor go on once no more than this part of the rows change their centre
_NARROW = 1e-10  # of a squared unit: components so narrow have responsibilities 0 or 1


def from_centres(trials: Trials, centres: Array) -> Components:
    """The nearest-centre partition, which is an E-step with narrow components."""
    count, units = len(centres), trials.sample.scales.units
    narrow = diagonal(_NARROW * units**2, trials.objective.has_matrices)
    start = Components(np.full(count, 1 / count), centres, narrow[None].repeat(count, axis=0))
    return trials.run(start, 1).components


def by_levels(trials: Trials, column: int) -> Components:
    """A component for each distinct value of that column."""
    values = trials.sample.rows.values[:, column]
    levels = np.unique(values[~np.isnan(values)])
    centres = np.tile(trials.sample.scales.centres, (len(levels), 1))
    centres[:, column] = levels
    return from_centres(trials, centres)


def partition(trials: Trials, count: int, method: str, rng: Generator) -> Components:
    """A start from the centres that `method` chooses. "kmeans" is Lloyd's, after "k-means++"."""
    sample = trials.sample
    points, weights = sample.standardised(sample.rows.values), sample.rows.weights
    if len(points) <= count:
        centres = np.resize(points, (count, points.shape[1]))
    elif method == "random_from_data":
        centres = rng.choice(points, count, replace=False, p=weights)
    elif method == "random":
        shares = rng.random((count, len(points))) * weights
        centres = shares @ points / shares.sum(axis=1, keepdims=True)
    else:
        centres = points[_k_means_plus_plus(points, weights, count, rng)]
        if method == "kmeans":
            _lloyd(points, weights, centres)
    return from_centres(trials, sample.scales.centres + sample.scales.units * centres)


def _k_means_plus_plus(points: Array, weights: Array, count: int, rng: Generator) -> Array:
    """The rows to start from. Each is the best of a few, drawn in proportion to their squared
    distances from the nearest so far: Arthur and Vassilvitskii (2007).

    scikit-learn's own takes longer to check its arguments than a small fit does to run.
    """
    squares = np.einsum("ij,ij->i", points, points)
    tries = 2 + int(np.log(count))
    seeds = np.empty(count, int)
    odds, nearest = weights, np.inf
    for k in range(count):
        cumulative = odds.cumsum()
        drawn = cumulative[:-1].searchsorted(rng.random(tries if k else 1) * cumulative[-1])
        distances = squares - 2 * points[drawn] @ points.T + squares[drawn, None]
        distances = np.clip(distances, 0, nearest)
        best = np.argmin(distances @ weights)
        seeds[k], nearest = drawn[best], distances[best]
        odds = weights * nearest
    return seeds


@jit
def _lloyd(points: Array, weights: Array, centres: Array) -> None:
    """Move the centres. One that is nearest to no row stays where it is."""
    count, features = centres.shape
    labels = np.full(len(points), -1)
    for _ in range(_LLOYD_ITERATIONS):
        totals, sums, changes = np.zeros(count), np.zeros((count, features)), 0
        for i in range(len(points)):
            label, least = 0, np.inf
            for k in range(count):
                distance = 0.0
                for j in range(features):
                    gap = points[i, j] - centres[k, j]
                    distance += gap * gap
                if distance < least:
                    label, least = k, distance
            changes += label != labels[i]
            labels[i] = label
            totals[label] += weights[i]
            for j in range(features):
                sums[label, j] += weights[i] * points[i, j]
        for k in range(count):
            for j in range(features if totals[k] else 0):
                centres[k, j] = sums[k, j] / totals[k]
        if changes <= _SETTLED * len(points):
            break
