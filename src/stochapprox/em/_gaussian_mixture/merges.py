"""Merge the pairs of components that lose the least by it."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import entr

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture.m_step import ROUNDING_MARGIN
from stochapprox.em._gaussian_mixture.parameters import Components, outer
from stochapprox.em._gaussian_mixture.trials import Trials

_NEIGHBOURS = 4  # that a component may merge with


def merged(
    trials: Trials, components: Components, size: int, apart: list[tuple[int, int]]
) -> Components:
    """With pairs merged down to that `size`, other than those to be kept `apart`."""
    row_weights = trials.sample.rows.weights
    while (count := len(components.weights)) > size:  # a round can run out of disjoint pairs
        shares = trials.responsibilities(components)
        firsts, seconds = _neighbours(components, apart)
        unions = _unions(components.take(firsts), components.take(seconds))
        own = _bounds(components) + entr(shares) @ row_weights
        doubts = [
            entr(shares[j] + shares[k]) @ row_weights for j, k in zip(firsts, seconds, strict=True)
        ]
        costs = own[firsts] + own[seconds] - _bounds(unions) - doubts

        weights, means, covariances = (each.copy() for each in components)
        used, kept = np.zeros(count, bool), np.ones(count, bool)
        for pair in costs.argsort():
            j, k = firsts[pair], seconds[pair]
            if kept.sum() > size and not (used[j] or used[k]):
                weights[j], means[j], covariances[j] = (each[pair] for each in unions)
                used[j] = used[k] = True
                kept[k] = False
        components, apart = Components(weights, means, covariances).take(kept), []
    return components


def _neighbours(components: Components, apart: list[tuple[int, int]]) -> tuple[Array, ...]:
    """The first and the second of each pair whose means are near."""
    points = (components.means - components.means[0]) / np.sqrt(components.pooled_variances())
    distances = cdist(points, points)
    np.fill_diagonal(distances, np.inf)
    for j, k in apart:
        distances[j, k] = distances[k, j] = np.inf
    near = distances <= np.sort(distances, axis=1)[:, min(_NEIGHBOURS, len(points)) - 1, None]
    return np.triu((near | near.T) & np.isfinite(distances)).nonzero()


def _unions(firsts: Components, seconds: Components) -> Components:
    """For each pair, the normal with the same weight, mean and covariance."""
    totals, shifts = firsts.weights + seconds.weights, seconds.means - firsts.means
    part = (seconds.weights / totals)[:, None, None]
    between = part * (1 - part) * outer(shifts, firsts.has_matrices)
    covariances = (1 - part) * firsts.covariances + part * seconds.covariances + between
    if firsts.has_matrices:  # a distant pair would round its widths away
        covariances *= 1 + ROUNDING_MARGIN * np.eye(shifts.shape[1])
    return Components(totals, firsts.means + part[:, 0] * shifts, covariances)


def _bounds(components: Components) -> Array:
    """πₖ (log πₖ − ½ log |Σₖ|). With −meanᵢ rᵢₖ log rᵢₖ, it is k's part of EM's lower bound.

    A merge costs what it loses of that. By the term in Σ alone, it would be the cost of Runnalls
    (2007), "Kullback–Leibler approach to Gaussian mixture reduction", IEEE Transactions on
    Aerospace and Electronic Systems 43, which overcharges components that overlap.
    """
    weights, _, covariances = components
    if components.has_matrices:
        log_determinants = np.linalg.slogdet(covariances).logabsdet
    else:
        log_determinants = np.log(covariances).sum(axis=(1, 2))
    return -entr(weights) - weights * log_determinants / 2
