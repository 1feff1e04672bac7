"""The peaks of subjects' posteriors, by Newton's method from one start or from several.

A `Peaks` has a Laplace approximation for each subject and start: a point η, and a factor of the
inverse of the curvature there.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.differences import gradient_and_hessian, stencil
from stochapprox.em._mixed_effects.population import Cohort
from stochapprox.em._mixed_effects.sampling.nodes import log_normal_density

_STEP = 0.5  # of a posterior's deviation: wide enough to see past a kink, or a solver's noise
_FRACTIONS = np.array([3, 1, 0.3, 0.05])  # of Newton's step, which are all tried
_LONGEST_MOVE = 2  # in the prior's deviations
_CLIMBS = 8  # from a new start
_SPREAD = 1.5  # of the starts, in deviations of the prior
_FIRST_WIDTH = 0.25  # of the prior
_CLIFF = 1e4  # times the expected curvature. Beyond this, differences say only that it is steep


class Peaks(NamedTuple):
    points: Array  # shape (subjects, starts, dimension, 1)
    factors: Array  # shape (subjects, starts, dimension, dimension)
    heights: Array  # log p(y | η) N(η), shape (subjects, starts)

    @property
    def log_masses(self) -> Array:
        volumes = np.linalg.slogdet(self.factors).logabsdet
        return self.heights + volumes + self.points.shape[2] * np.log(2 * np.pi) / 2


def log_joint(cohort: Cohort, vector: Array, points: Array) -> Array:
    """log p(y | η) N(η), at points of shape (subjects, starts, dimension, k)."""
    return _log_likelihoods(cohort, vector, points) + log_normal_density(points)


def _log_likelihoods(cohort: Cohort, vector: Array, points: Array) -> Array:
    subjects, starts, dimension, count = points.shape
    effects, _, errors = cohort.structure.split(vector)
    latent = cohort.latent(vector, points.swapaxes(1, 2).reshape(subjects, dimension, -1))
    return cohort.log_likelihoods(effects, errors, latent).reshape(subjects, starts, count)


def from_prior(cohort: Cohort, vector: Array, starts: int, rng: Generator) -> Peaks:
    """The first start is the prior's mean."""
    points = _SPREAD * rng.standard_normal((len(cohort.subjects), starts, cohort.dimension, 1))
    points[:, 0] = 0
    factors = np.tile(_FIRST_WIDTH * np.eye(cohort.dimension), (*points.shape[:2], 1, 1))
    for _ in range(_CLIMBS):
        points, factors, heights = climbed(cohort, vector, points, factors, 0, rng)
    return Peaks(points, factors, heights)


def climbed(
    cohort: Cohort, vector: Array, points: Array, factors: Array, jumps: int, rng: Generator
) -> Peaks:
    """One Newton step, or a jump to one of so many draws from the prior if that is higher."""
    dimension = cohort.dimension
    values = _log_likelihoods(cohort, vector, points + factors @ (_STEP * stencil(dimension).T))
    gradient, hessian = gradient_and_hessian(np.moveaxis(values, -1, 0) / _STEP**2, dimension)
    steepness = np.maximum(abs(hessian).max(axis=(0, 1)) / _CLIFF, 1)
    gradient = np.moveaxis(_STEP * gradient / steepness, 0, -1)[..., None]
    information = np.moveaxis(-hessian / steepness, (0, 1), (-2, -1))
    # Where the model is undefined nearby, look closer.
    information[~np.isfinite(values).all(axis=-1) & np.isfinite(values[..., 0])] = np.eye(dimension)

    inverse = np.linalg.inv(factors)
    curvatures, axes = np.linalg.eigh(inverse.mT @ information @ inverse)
    # Where the log-likelihood is convex, the step still leads up, and the prior sets the width.
    along = axes.mT @ (inverse.mT @ gradient - points) / (1 + abs(curvatures))[..., None]
    moves = axes @ along
    moves /= np.maximum(np.linalg.norm(moves, axis=-2, keepdims=True) / _LONGEST_MOVE, 1)

    from_prior = rng.standard_normal((*points.shape[:-1], jumps))
    trials = np.concatenate([points + moves * _FRACTIONS, from_prior], axis=-1)
    here = values[..., :1] + log_normal_density(points)
    heights = np.concatenate([here, log_joint(cohort, vector, trials)], axis=-1)
    best = heights.argmax(axis=-1)[..., None, None]
    points = np.take_along_axis(np.concatenate([points, trials], axis=-1), best, axis=-1)
    factors = axes / np.sqrt(1 + np.maximum(curvatures, 0))[..., None, :]
    return Peaks(points, factors, heights.max(axis=-1))
