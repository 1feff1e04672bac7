"""The M-step, and the factors of its covariances that the E-step needs.

They are compiled, because on small data NumPy's calls would cost more than the E-step.
"""

import math

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.em._gaussian_mixture.e_step import Gaussians
from stochapprox.em._gaussian_mixture.missing import LOG_ROOT_2PI
from stochapprox.em._gaussian_mixture.objective import MixtureObjective
from stochapprox.em._gaussian_mixture.parameters import Components
from stochapprox.em._gaussian_mixture.tiles import TILE

_EMPTY_WEIGHT = 1e-10  # below this, a component's statistics are mostly rounding error
_MIN_WEIGHT = 1e-15  # an empty component keeps this, so that it can take rows again
_MIN_LOG_ARGUMENT = 1e-300  # keeps the logarithm of a weight finite
_MIN_PIVOT = 1e-14  # of a column's variance: a conditional variance below this is rounding error
ROUNDING_MARGIN = 1e-12  # of a second moment, added with the floor, which it may have rounded away


class CollapseError(ValueError):
    def __init__(self, component: int) -> None:
        super().__init__(component)

    def __str__(self) -> str:
        return (
            f"the covariance of component {self.args[0]} is singular: it has collapsed onto too "
            "few distinct rows, or a column is constant or a combination of others. Use "
            'reg_covar="auto" or a larger one, or fewer components'
        )


@jit
def m_step(
    totals: Array, firsts: Array, seconds: Array, origins: Array, objective: MixtureObjective
) -> Components:
    """The maximum of the objective, given mean moments s⁰, s¹ and s² about the origins.

        πₖ = s⁰ₖ        μₖ = originₖ + s¹ₖ / s⁰ₖ        Sₖ = s²ₖ / s⁰ₖ − s¹ₖ s¹ₖᵀ / s⁰ₖ²
        Σₖ = (s⁰ₖ (Sₖ + floor) + ωΨ) / (s⁰ₖ + ω),  with the prior's weight ω = ν / n

    A tied covariance pools them by s⁰ₖ + ω, and a spherical variance is the mean of a diagonal. An
    empty component goes back to its origin, with the covariance Ψ.
    """
    components, features = origins.shape
    floor, prior, scale = objective.floor, objective.prior_weight, objective.prior_scale
    height = len(scale)
    weights = np.empty(components)
    means = np.empty((components, features))
    covariances = np.empty((components, height, features))
    total = 0.0
    for k in range(components):
        empty = totals[k] < _EMPTY_WEIGHT
        inverse = 0.0 if empty else 1 / totals[k]
        own = 0.0 if empty else totals[k] / (totals[k] + prior)
        borrowed = 1.0 if empty else prior / (totals[k] + prior)
        weights[k] = max(totals[k], _MIN_WEIGHT)
        total += weights[k]
        for a in range(features):
            shift = firsts[k, a] * inverse
            means[k, a] = origins[k, a] + shift
            row = a % height
            for j in range(row):
                scatter = (seconds[k, a, j] - shift * firsts[k, j]) * inverse
                covariances[k, a, j] = covariances[k, j, a] = own * scatter + borrowed * scale[a, j]
            square = seconds[k, row, a] * inverse
            margin = ROUNDING_MARGIN * square if floor[a] else 0.0
            variance = square - shift * shift + (floor[a] + margin)
            covariances[k, row, a] = own * variance + borrowed * scale[row, a]

    if objective.tied:
        for a in range(height):
            for j in range(features):
                pooled = 0.0
                for k in range(components):
                    pooled += (weights[k] + prior) * covariances[k, a, j]
                for k in range(components):
                    covariances[k, a, j] = pooled / (total + components * prior)
    if objective.spherical:
        for k in range(components):
            variance = 0.0
            for j in range(features):
                variance += covariances[k, 0, j] / features
            for j in range(features):
                covariances[k, 0, j] = variance
    for k in range(components):
        weights[k] /= total
    return Components(weights, means, covariances)


@jit
def _invert_cholesky(covariance: Array, whitener: Array) -> bool:
    """Fill a zero matrix with W, the inverse of the Cholesky factor L. False if there is none."""
    factor = np.empty_like(covariance)
    for a in range(len(covariance)):
        pivot, row = covariance[a, a], whitener[a]
        for b in range(a):
            entry = covariance[a, b]
            for j in range(b):
                entry -= factor[a, j] * factor[b, j]
            factor[a, b] = entry = entry * whitener[b, b]
            pivot -= entry * entry
            for j in range(b + 1):
                row[j] -= entry * whitener[b, j]
        if not pivot > _MIN_PIVOT * abs(covariance[a, a]):
            return False
        row[a] = 1.0
        inverse_scale = 1 / math.sqrt(pivot)
        for j in range(a + 1):
            row[j] *= inverse_scale
    return True


@jit
def _traces(whitener: Array, rounding: Array, scale: Array, has_prior: bool) -> tuple[float, float]:
    """tr Σ⁻¹R and tr Σ⁻¹Ψ, which are sums over the rows w of W of wᵀRw and wᵀΨw."""
    of_rounding = of_scale = 0.0
    for a in range(len(rounding)):
        row = whitener[a]
        for b in range(a + 1):
            of_rounding += row[b] * row[b] * rounding[b]
        for b in range(a + 1 if has_prior else 0):
            entry = row[b] * scale[b, b] / 2
            for j in range(b):
                entry += row[j] * scale[b, j]
            of_scale += 2 * row[b] * entry
    return of_rounding, of_scale


@jit
def _all_equal(covariances: Array) -> bool:
    """Tied ones are, but for those of a start that a split or a merge has just made."""
    entries = covariances.reshape((len(covariances), -1))
    for k in range(1, len(entries)):
        for j in range(entries.shape[1]):
            if entries[k, j] != entries[0, j]:
                return False
    return True


@jit
def try_to_factorise(
    components: Components, objective: MixtureObjective, any_missing: bool
) -> tuple[Gaussians, float, int]:
    """What the E-step needs, the prior's penalty, and the first singular component or −1.

    The log weights take the objective's term −½ tr Σₖ⁻¹R, so that the E-step need not know of it.
    """
    weights, means, covariances = components
    count, features = means.shape
    rounding, scale, prior = objective.rounding, objective.prior_scale, objective.prior_weight
    matrices = 0 if covariances.shape[1] == 1 else 1 if _all_equal(covariances) else count
    padded = (features + TILE - 1) // TILE * TILE
    log_weights = np.empty(count)
    inverse_scales = np.empty((count, features))
    log_normalisers = np.empty((count, features))
    whiteners = np.zeros((matrices, padded, padded))
    precisions = np.zeros((matrices if any_missing else 0, features, features))
    gaussians = Gaussians(
        log_weights, means, inverse_scales, log_normalisers, whiteners, covariances, precisions
    )

    penalty = of_rounding = of_scale = 0.0
    for k in range(count):
        if k < matrices:
            if not _invert_cholesky(covariances[k], whiteners[k]):
                return gaussians, math.inf, k
            of_rounding, of_scale = _traces(whiteners[k], rounding, scale, prior > 0)
            for a in range(features if any_missing else 0):
                for b in range(a + 1):
                    entry = whiteners[k, a, b]
                    for j in range(a + 1):
                        precisions[k, b, j] += entry * whiteners[k, a, j]
        elif not matrices:
            of_rounding = of_scale = 0.0
            for j in range(features):
                if not covariances[k, 0, j] > 0:
                    return gaussians, math.inf, k
                of_rounding += rounding[j] / covariances[k, 0, j]
                of_scale += scale[0, j] / covariances[k, 0, j]
        log_determinant = 0.0
        for j in range(features):
            if matrices:
                inverse_scales[k, j] = whiteners[k % matrices, j, j]
            else:
                inverse_scales[k, j] = 1 / math.sqrt(covariances[k, 0, j])
            log_inverse_scale = math.log(inverse_scales[k, j])
            log_normalisers[k, j] = log_inverse_scale - LOG_ROOT_2PI
            log_determinant -= 2 * log_inverse_scale
        log_weights[k] = math.log(max(weights[k], _MIN_LOG_ARGUMENT)) - of_rounding / 2
        if prior:
            log_ratio = log_determinant - objective.prior_log_determinant
            penalty += prior * (of_scale - features + log_ratio) / 2
    return gaussians, penalty, -1


def factorise(
    components: Components, objective: MixtureObjective, any_missing: bool
) -> tuple[Gaussians, float]:
    """Raises `CollapseError` if a covariance is singular."""
    gaussians, penalty, singular = try_to_factorise(components, objective, any_missing)
    if singular >= 0:
        raise CollapseError(singular)
    return gaussians, penalty
