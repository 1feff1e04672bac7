"""Split a component in two, by a few iterations of EM on its own rows alone.

This is the split of Ueda, Nakano, Ghahramani and Hinton (2000), "SMEM algorithm for mixture
models", Neural Computation 12. Four starts race, and the one that leads goes on.
"""

import math
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.em._gaussian_mixture.parameters import Components, diagonals, outer
from stochapprox.em._gaussian_mixture.sample import Rows
from stochapprox.em._gaussian_mixture.trials import Trials

_OWN = 0.2  # the least responsibility of a component for a row of its own
_RACE, _FINISH = 2, 4  # iterations, of each start and then of the leader
_MOST_BETWEEN = 0.99  # of the variance along a cut, so that each half keeps some
_CORE_AND_HALO = np.array([0.4, 1.6])  # their variances, as parts of the parent's
_SHAPE_ROWS = 1000  # enough to find a direction
_POWER_ITERATIONS = 5
_LEAST_EIGENVALUE = 1e-15  # of the largest: a smaller one is rounding error
_FLAT = 0.01  # of a whitened variance: such a direction is all floor
_MARGIN = 1e-6  # rounding must not choose between equals
_HALVES = np.array([0.5, 0.5])


class Split(NamedTuple):
    gain: float  # in the objective
    halves: Components  # whose weights add up to 1
    parent: Components


def best_split(trials: Trials, parent: Components, responsibilities: Array) -> Split:
    """Of one component, given its responsibilities for the sample's rows."""
    values, weights = trials.sample.rows
    (own,) = (responsibilities > _OWN).nonzero()
    if len(own) < 2:
        return Split(-math.inf, _core_and_halo(parent), parent)
    rows = Rows(values.take(own, axis=0), weights[own] * responsibilities[own])
    whole, before = trials.run(parent._replace(weights=np.ones(1)), 2, rows)
    leader = None
    for start in _starts(trials, whole, rows):
        trial = trials.run(start, _RACE, rows)
        if leader is None or trial.value > leader.value + _MARGIN:
            leader = trial
    assert leader is not None
    halves, after = trials.run(leader.components, _FINISH, rows)
    return Split(after - before, halves, parent)


def applied(components: Components, splits: dict[int, Split]) -> Components:
    """Each first half takes its parent's place, and the second halves follow at the end."""
    count = len(components.weights)
    weights, means, covariances = larger = components.take([*range(count), *splits])
    for second, (first, (_, halves, _)) in enumerate(splits.items(), count):
        pair = [first, second]
        weights[pair] *= halves.weights
        means[pair], covariances[pair] = halves.means, halves.covariances
    return larger


def _starts(trials: Trials, parent: Components, rows: Rows) -> list[Components]:
    return [
        *_cuts(trials, parent, rows),
        _core_and_halo(parent),
        *_pile_and_rest(trials, parent, rows),
    ]


def _cuts(trials: Trials, parent: Components, rows: Rows) -> list[Components]:
    """The halves on either side of a cut across the longest axis, and across the most bimodal.

    With matrices, the candidates for that are the principal axes, and the eigenvectors of
    E[‖z‖² zzᵀ] for whitened rows z: Peña, Prieto and Viladomat (2010), "Eigenvectors of a kurtosis
    matrix as interesting directions to reveal cluster structure", Journal of Multivariate Analysis
    101. Otherwise they are the columns.
    """
    units, covariance = trials.sample.scales.units, parent.covariances[0]
    every = len(rows.weights) // _SHAPE_ROWS + 1
    weights, z = (
        rows.weights[::every] / rows.weights[::every].sum(),
        rows.values[::every] - parent.means,
    )
    if trials.sample.any_missing:
        z[np.isnan(z)] = 0.0
    if parent.has_matrices:
        variances, axes = np.linalg.eigh(covariance / units / units[:, None])
        deviations = np.sqrt(np.maximum(variances, _LEAST_EIGENVALUE * variances[-1]))
        z, axes = z @ (axes / deviations / units[:, None]), axes * deviations * units[:, None]
        _, rotation = np.linalg.eigh((z.T * (weights * np.vecdot(z, z))) @ z)
        z = np.concatenate([z, z @ rotation], axis=1)
        axes = np.concatenate([axes, axes @ rotation], axis=1)
        cuts = [(axes[:, j], z[:, j]) for j in (len(units) - 1, _most_bimodal(z, weights))]
    else:
        deviations = np.sqrt(covariance[0])
        longest, along = _longest_axis(z / units, weights, np.argmax(deviations / units))
        z /= deviations
        j = _most_bimodal(z, weights)
        bimodal = deviations * (np.arange(len(units)) == j)
        cuts = [((units * longest).clip(-deviations, deviations), along), (bimodal, z[:, j])]
    return [_two_sides(parent, axis, along, weights, units) for axis, along in cuts]


def _longest_axis(z: Array, weights: Array, widest: np.intp) -> tuple[Array, Array]:
    """One standard deviation along it, and each row's place, by power iteration from a column."""
    axis = np.eye(1, z.shape[1], int(widest))[0]
    for _ in range(_POWER_ITERATIONS):
        along = z @ axis
        along /= math.sqrt(weights @ along**2) or 1.0
        axis = (weights * along) @ z
    return axis, along


@jit
def _most_bimodal(z: Array, weights: Array) -> int:
    """The column with the least kurtosis less squared skewness, which is 1 for two points."""
    count = z.shape[1]
    second, third, fourth = np.zeros(count), np.zeros(count), np.zeros(count)
    for i in range(len(z)):
        for j in range(count):
            square = weights[i] * z[i, j] * z[i, j]
            second[j] += square
            third[j] += square * z[i, j]
            fourth[j] += square * z[i, j] * z[i, j]
    best, least = 0, math.inf
    for j in range(count):
        shape = (fourth[j] - third[j] * third[j] / second[j]) / (second[j] * second[j])
        if second[j] > _FLAT and shape < least - _MARGIN:
            best, least = j, shape
    return best


def _two_sides(
    parent: Components, axis: Array, along: Array, weights: Array, units: Array
) -> Components:
    """`axis` is one standard deviation, and `along` is each row's place on it."""
    if (axis / units).sum() < -_MARGIN:  # an eigenvector's sign would order the components
        axis, along = -axis, -along
    order = along.argsort()
    below, between = _best_cut(along[order], weights[order])
    shift = math.sqrt(min(between, _MOST_BETWEEN)) * axis
    odds = math.sqrt(below / (1 - below))
    means = parent.means + np.array([shift * odds, shift / -odds])
    narrower = parent.covariances - outer(shift, parent.has_matrices)
    return Components(np.array([1 - below, below]), means, narrower.repeat(2, axis=0))


@jit
def _best_cut(places: Array, weights: Array) -> tuple[float, float]:
    """The weight below the cut that leaves the most variance between the sides, and that variance.

    This is the threshold of Otsu (1979), "A threshold selection method from gray-level histograms".
    A cut at the mean would halve the middle one of three clusters.
    """
    best, mean, below, moment = (0.5, 0.0), 0.0, 0.0, 0.0
    for i in range(len(places)):
        mean += weights[i] * places[i]
    for i in range(len(places) - 1):
        below += weights[i]
        moment += weights[i] * (places[i] - mean)
        if below < 1 and moment * moment > best[1] * (1 + _MARGIN) * below * (1 - below):
            best = below, moment * moment / (below * (1 - below))
    return best


def _core_and_halo(parent: Components) -> Components:
    """For heavy tails and outliers."""
    covariances = _CORE_AND_HALO[:, None, None] * parent.covariances
    return Components(_HALVES, parent.means.repeat(2, axis=0), covariances)


def _pile_and_rest(trials: Trials, parent: Components, rows: Rows) -> list[Components]:
    """The rows that are piled at an end of a column, such as those with no debt, and the rest."""
    if trials.objective.tied or trials.objective.spherical:  # no component can be flat alone
        return []
    ends, steps = trials.sample.ends, trials.sample.scales.steps
    variances = diagonals(parent.covariances[0]).copy()
    end, column, share = _likeliest_pile(*rows, ends, parent.means[0], variances, steps)
    if not share:
        return []
    own = rows.values[:, column] == ends[end, column]
    pile, _ = trials.run(parent, 1, Rows(rows.values[own], rows.weights[own]))
    _, means, covariances = map(np.concatenate, zip(pile, parent, strict=True))
    return [Components(np.array([share, 1 - share]), means, covariances)]


@jit
def _likeliest_pile(
    rows: Array, weights: Array, ends: Array, mean: Array, variances: Array, steps: Array
) -> tuple[int, int, float]:
    """Its end, its column, and its share p of the rows, which is 0 if no pile would gain.

    If the parent gives the value the probability q, it gains p log(p / q) + (1 − p) log(1 − p).
    """
    best, most, total = (0, 0, 0.0), 0.0, weights.sum()
    for end in range(2):
        shares, counts = np.zeros(len(mean)), np.zeros(len(mean))
        for i in range(len(rows)):
            for j in range(len(mean)):
                is_tied = 1.0 if rows[i, j] == ends[end, j] else 0.0
                shares[j] += is_tied * weights[i]
                counts[j] += is_tied
        for j in range(len(mean)):
            if 1 < counts[j] < len(rows):
                p, z = shares[j] / total, (ends[end, j] - mean[j]) / math.sqrt(variances[j])
                log_q = math.log(steps[j] / math.sqrt(2 * math.pi * variances[j])) - z * z / 2
                gain = p * (math.log(p) - log_q) + (1 - p) * math.log(1 - p)
                if gain > most + _MARGIN:
                    best, most = (end, j, p), gain
    return best
