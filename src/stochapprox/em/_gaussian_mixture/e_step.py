"""The E-step, a block of rows at a time, so that its intermediate values stay in cache.

Component k's responsibility for row i is rᵢₖ = πₖ N(xᵢ; μₖ, Σₖ) / Σₗ πₗ N(xᵢ; μₗ, Σₗ).

`tiles` has the matrix products, and `missing` what a row with NaN needs.
"""

import math
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.em._gaussian_mixture.missing import (
    LOG_ROOT_2PI,
    add_conditional_covariances,
    add_moments_of_scores,
    add_observed_log_density,
    add_scores,
    by_missing_count,
    centre_rows,
    find_part,
    gather,
    shift_by_observed,
    sweep,
    well_conditioned,
)
from stochapprox.em._gaussian_mixture.tiles import (
    BLOCK,
    TILE,
    add_mahalanobis,
    add_outer_products,
    aligned_zeros,
    transpose,
)

_NEGLIGIBLE = -37.0  # a responsibility below exp of this is lost in the rounding of 1
_SQUARINGS = 6  # these bring exp's argument within 0.6 of zero, where 16 terms are enough
_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(15, -1, -1)])

# What `e_step` finds beside the log-likelihood.
NOTHING, MOMENTS, POSTERIOR, IMPUTED = range(4)


class Gaussians(NamedTuple):
    """K components in d dimensions. Diagonal ones have no matrices, and tied ones a single one."""

    log_weights: Array  # (K,)
    means: Array  # (K, d)
    inverse_scales: Array  # (K, d): the diagonal of each whitener
    log_normalisers: Array  # (K, d): its logarithm, less log √2π
    whiteners: Array  # W, the inverse of each Cholesky factor, padded with zeros to whole tiles
    covariances: Array
    precisions: Array  # WᵀW. With no matrices, no value may be missing


@jit
def _exp(x: float) -> float:
    """For x ≤ 0, to 14 digits, by scaling and squaring. Unlike the C library's, it vectorises."""
    scaled = max(x, _NEGLIGIBLE) / (1 << _SQUARINGS)
    value = 0.0
    for coefficient in _EXP_SERIES:
        value = value * scaled + coefficient
    for _ in range(_SQUARINGS):
        value *= value
    return 0.0 if x < _NEGLIGIBLE else value


@jit
def _add_diagonal_log_density(
    columns: Array, mean: Array, inverse_scales: Array, log_normalisers: Array, log_joint: Array
) -> None:
    """A missing entry just drops out of the sum."""
    for j in range(len(mean)):
        centre, inverse_scale, log_normaliser = mean[j], inverse_scales[j], log_normalisers[j]
        for i in range(BLOCK):
            z = (columns[j, i] - centre) * inverse_scale
            log_joint[i] += 0.0 if math.isnan(z) else log_normaliser - 0.5 * z * z


@jit
def _softmax(log_joint: Array, log_densities: Array, totals: Array) -> None:
    """Replace log πₖ N(xᵢ; μₖ, Σₖ) by rᵢₖ, and find each row's log density."""
    for i in range(BLOCK):
        log_densities[i] = -np.inf
        totals[i] = 0.0
    for k in range(len(log_joint)):
        for i in range(BLOCK):
            log_densities[i] = max(log_densities[i], log_joint[k, i])
    for k in range(len(log_joint)):
        for i in range(BLOCK):
            log_joint[k, i] = _exp(log_joint[k, i] - log_densities[i])
            totals[i] += log_joint[k, i]
    for i in range(BLOCK):
        log_densities[i] += math.log(totals[i])
        totals[i] = 1 / totals[i]
    for k in range(len(log_joint)):
        for i in range(BLOCK):
            log_joint[k, i] *= totals[i]


@jit
def _add_diagonal_moments(
    columns: Array, shares: Array, mean: Array, inverse_scales: Array, firsts: Array, seconds: Array
) -> None:
    """Add Σᵢ shareᵢ E[xᵢ − μ] to `firsts`, and Σᵢ shareᵢ E[(xᵢ − μ)²] to `seconds`."""
    for j in range(len(mean)):
        centre, variance = mean[j], 1 / inverse_scales[j] ** 2
        first = second = 0.0
        for i in range(BLOCK):
            deviation = columns[j, i] - centre
            is_missing = math.isnan(deviation)
            first += shares[i] * (0.0 if is_missing else deviation)
            second += shares[i] * (variance if is_missing else deviation * deviation)
        firsts[j] += first
        seconds[j] += second


@jit
def _weigh(deviations: Array, shares: Array, roots: Array, firsts: Array) -> None:
    """Add Σᵢ shareᵢ vᵢ to `firsts`, and scale each vᵢ so that its outer product has its share."""
    for i in range(BLOCK):
        roots[i] = math.sqrt(shares[i])
    for j in range(len(firsts)):
        first = 0.0
        for i in range(BLOCK):
            first += shares[i] * deviations[j, i]
            deviations[j, i] *= roots[i]
        firsts[j] += first


@jit
def e_step(
    rows: Array, weights: Array, gaussians: Gaussians, task: int
) -> tuple[float, Array, Array, Array, Array]:
    """The weighted sum of the rows' log densities, and what `task` asks for.

    MOMENTS are the next three results: the weighted sums of rᵢₖ, of rᵢₖ E[xᵢ − μₖ] and of
    rᵢₖ E[(xᵢ − μₖ)(xᵢ − μₖ)ᵀ]. The third is a padded lower triangle, or the diagonal as one row.
    The last result has a column for each row: its responsibilities and then its log density for
    POSTERIOR, and E[x | xₒ] for IMPUTED.
    """
    log_weights, means, inverse_scales, log_normalisers, whiteners, covariances, precisions = (
        gaussians
    )
    components, features = means.shape
    matrices, padded, _ = whiteners.shape
    order, mostly_observed, stride = np.empty(0, np.int64), len(rows), BLOCK
    if len(precisions):
        most_missing = features // 2 if well_conditioned(covariances, precisions) else features
        order, mostly_observed, stride = by_missing_count(rows, components, most_missing)

    log_likelihood = 0.0
    totals, score_totals = np.zeros(components), np.zeros(components)
    firsts = np.zeros((components, features))
    summed = components if task == MOMENTS else 0
    seconds = np.zeros((summed, padded if matrices else 1, padded))
    scores = np.zeros((summed if mostly_observed < len(rows) else 0, features + 1, features))
    results = components + 1 if task == POSTERIOR else features if task == IMPUTED else 0
    by_row = np.zeros((results, len(rows)))

    columns = aligned_zeros(features * BLOCK).reshape((features, BLOCK))
    deviations = aligned_zeros(padded * BLOCK).reshape((padded, BLOCK))
    tiles = deviations.reshape((padded // TILE, TILE * BLOCK))
    posterior = aligned_zeros((components + 1) * BLOCK).reshape((components + 1, BLOCK))
    log_densities = posterior[components]
    scratch, block_weights, shares = (
        aligned_zeros(TILE * BLOCK),
        aligned_zeros(BLOCK),
        aligned_zeros(BLOCK),
    )
    reordered = np.empty((BLOCK if len(order) else 0, features))
    part = np.empty((len(reordered), features), np.uint32)
    counts, places = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.uint64)

    start = 0
    while start < len(rows):
        by_observed = start >= mostly_observed
        count = min(stride, (len(rows) if by_observed else mostly_observed) - start)
        for i in range(count):
            places[i] = order[start + i] if len(order) else start + i
        block, most = rows[start : start + count], 0
        if len(order):
            block = reordered[:count]
            for i in range(count):
                for j in range(features):
                    block[i, j] = rows[places[i], j]
            most = find_part(block, by_observed, part, counts)
        start += count
        for i in range(BLOCK):
            block_weights[i] = weights[places[i]] if i < count else 0.0
        if not by_observed:
            transpose(block, columns)
        sweeps = np.empty((components, most + 1, most, count))

        for k in range(components):
            log_joint, mean, swept = posterior[k], means[k], sweeps[k]
            constant = log_weights[k]
            for j in range(features if matrices and not by_observed else 0):
                constant += log_normalisers[k, j]
            for i in range(BLOCK):
                log_joint[i] = constant
            if not matrices:
                _add_diagonal_log_density(
                    columns, mean, inverse_scales[k], log_normalisers[k], log_joint
                )
                continue
            if most:
                matrix = (covariances if by_observed else precisions)[k % matrices]
                gather(block, by_observed, part, counts, mean, matrix, swept)
                sweep(swept, log_joint)
            if by_observed:
                add_observed_log_density(block, part, counts, mean, swept, log_joint)
                continue
            for i in range(count if most else 0):  # p(xₒ) = p(x) / p(xₘ | xₒ), at xₘ's mean
                log_joint[i] += counts[i] * LOG_ROOT_2PI
            centre_rows(columns, mean, part, counts, swept, deviations)
            add_mahalanobis(tiles, whiteners[k % matrices], scratch, log_joint)
        _softmax(posterior[:components], log_densities, scratch)
        for i in range(count):
            log_likelihood += block_weights[i] * log_densities[i]

        for k in range(components + 1 if task == POSTERIOR else 0):
            for i in range(count):
                by_row[k, places[i]] = posterior[k, i]
        for k in range(components if task in (MOMENTS, IMPUTED) else 0):
            mean, swept = means[k], sweeps[k]
            total = 0.0
            for i in range(BLOCK):
                shares[i] = posterior[k, i] * block_weights[i]
                total += shares[i]
            totals[k] += total
            if total == 0:
                continue
            if task == IMPUTED:
                if by_observed:
                    shift_by_observed(part, counts, swept, covariances[k % matrices], deviations)
                else:
                    centre_rows(columns, mean, part, counts, swept, deviations)
                for j in range(features):
                    for i in range(count):
                        shift = 0.0 if math.isnan(deviations[j, i]) else deviations[j, i]
                        by_row[j, places[i]] += posterior[k, i] * (mean[j] + shift)
            elif by_observed:
                score_totals[k] += total
                add_scores(shares, part, counts, swept, scores[k])
            elif matrices:
                centre_rows(columns, mean, part, counts, swept, deviations)
                _weigh(deviations, shares, scratch, firsts[k])
                add_outer_products(tiles, seconds[k])
                if most:
                    add_conditional_covariances(shares, part, counts, swept, seconds[k])
            else:
                _add_diagonal_moments(
                    columns, shares, mean, inverse_scales[k], firsts[k], seconds[k, 0]
                )
    for k in range(len(scores)):
        covariance = covariances[k % matrices]
        add_moments_of_scores(score_totals[k], scores[k], covariance, firsts[k], seconds[k])
    return log_likelihood, totals, firsts, seconds, by_row
