"""What a fitted mixture says about a piece of rows."""

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture.columns import check_range
from stochapprox.em._gaussian_mixture.e_step import IMPUTED, POSTERIOR, Gaussians, e_step
from stochapprox.em._gaussian_mixture.parameters import Components


def _by_row(gaussians: Gaussians, rows: Array, task: int) -> Array:
    check_range(rows)
    return e_step(rows, np.ones(len(rows)), gaussians, task)[-1]


def labels(gaussians: Gaussians, rows: Array) -> Array:
    return probabilities(gaussians, rows).argmax(axis=1)


def probabilities(gaussians: Gaussians, rows: Array) -> Array:
    return _by_row(gaussians, rows, POSTERIOR)[:-1].T


def log_densities(gaussians: Gaussians, rows: Array) -> Array:
    return _by_row(gaussians, rows, POSTERIOR)[-1]


def imputed(gaussians: Gaussians, rows: Array) -> Array:
    """The rows, with their missing entries replaced by Σₖ rᵢₖ E[xₘ | xₒ, k]."""
    return np.where(np.isnan(rows), _by_row(gaussians, rows, IMPUTED).T, rows)


def log_likelihood(rows: Array, weights: Array, gaussians: Gaussians) -> float:
    return float(np.einsum("i,i", weights, log_densities(gaussians, rows)))


def sample(components: Components, count: int, rng: Generator) -> tuple[Array, Array]:
    """Rows in order of component, and their components."""
    counts = rng.multinomial(count, components.weights)
    rows = []
    for size, mean, covariance in zip(counts, *components[1:], strict=True):
        noise = rng.standard_normal((size, len(mean)))
        if components.has_matrices:
            rows.append(mean + noise @ np.linalg.cholesky(covariance).T)
        else:
            rows.append(mean + noise * np.sqrt(covariance))
    return np.concatenate(rows), np.repeat(np.arange(len(counts)), counts)
