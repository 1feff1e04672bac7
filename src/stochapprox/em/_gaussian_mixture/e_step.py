"""The E-step, a block of rows at a time, so that its intermediate values stay in cache.

Component k's responsibility for row i is rᵢₖ = πₖ N(xᵢ; μₖ, Σₖ) / Σₗ πₗ N(xᵢ; μₗ, Σₗ).

NaN marks a missing value. Split a row into its missing entries m and its observed ones o. The
density is then the marginal of xₒ, and the moments take the missing entries from their conditional
normal. There are two ways to it, and each row takes the one with the smaller matrix to invert:

    by the missing part, with P = Σ⁻¹     E[xₘ − μₘ] = −Pₘₘ⁻¹ Pₘₒ (xₒ − μₒ)    Cov[xₘ] = Pₘₘ⁻¹
    by the observed, with A = Σₒₒ⁻¹       E[x − μ] = Σ.ₒ A (xₒ − μₒ)          Cov[x] = Σ − Σ.ₒ A Σₒ.

This is the E-step of Ghahramani and Jordan (1994), "Supervised learning from incomplete data via an
EM approach", Advances in Neural Information Processing Systems 6.

A block is stored column by column, so that every inner loop runs over its rows and vectorises.
Matrix products take four columns, a tile, at a time, which is several times faster than BLAS on
such thin and triangular matrices.
"""

import math
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit

BLOCK = 128  # rows: few enough to stay in cache, and enough to repay the start of a loop
TILE = 4  # columns: the 16 numbers of a product of two tiles fit in registers
LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_LONGEST_STRIDE = BLOCK - 8  # a power of two would put a row's entries in one cache set
_SWEPT_NUMBERS = 1 << 23  # 64 MB, for the inverses of a block's rows
_CACHE_LINE = 8  # numbers
_NEGLIGIBLE = -37.0  # a responsibility below exp of this is lost in the rounding of 1
_SQUARINGS = 6  # these bring exp's argument within 0.6 of zero, where 16 terms are enough
_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(15, -1, -1)])
_MAX_INFLATION = 1e8  # of a variance over its conditional one: this costs half of float64's digits
_SAFE_PRODUCT = 1e100  # a product of pivots within this factor of 1 can take one more

# What `e_step` finds beside the log-likelihood.
NOTHING, MOMENTS, POSTERIOR, IMPUTED = range(4)
Four = tuple[float, float, float, float]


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
def _zeros(count: int) -> Array:
    """Aligned to a cache line: a vector that straddles two is read at half the speed."""
    buffer = np.zeros(count + _CACHE_LINE)
    first = -np.int64(buffer.ctypes.data // buffer.itemsize) % _CACHE_LINE
    return buffer[first : first + count]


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
def _transpose(rows: Array, columns: Array) -> None:
    """A short block repeats its last row."""
    last = len(rows) - 1
    for i in range(0, BLOCK, TILE):
        a, b = rows[min(i, last)], rows[min(i + 1, last)]
        c, d = rows[min(i + 2, last)], rows[min(i + 3, last)]
        for j in range(len(columns)):
            out = columns[j, i : i + TILE]
            out[0], out[1], out[2], out[3] = a[j], b[j], c[j], d[j]


@jit
def _row_of_tile(tile: Array, i: int) -> Four:
    """A tile is flat, so that the compiler can see that its columns do not overlap."""
    return tile[i], tile[BLOCK + i], tile[2 * BLOCK + i], tile[3 * BLOCK + i]


@jit
def _four_entries(matrix: Array, a: int, j: int) -> Four:
    return matrix[a, j], matrix[a, j + 1], matrix[a, j + 2], matrix[a, j + 3]


@jit
def _dot(u: Four, v: Four) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2] + u[3] * v[3]


@jit
def _plus_multiple(u: Four, factor: float, v: Four) -> Four:
    return u[0] + factor * v[0], u[1] + factor * v[1], u[2] + factor * v[2], u[3] + factor * v[3]


@jit
def _add_mahalanobis(tiles: Array, whitener: Array, whitened: Array, log_joint: Array) -> None:
    """Add −‖Wv‖²/2 for each row v of the tiles. `whitened` has room for one tile of Wv."""
    for a in range(0, len(whitener), TILE):
        for i in range(TILE * BLOCK):
            whitened[i] = 0.0
        for j in range(0, a + 1, TILE):
            w0 = _four_entries(whitener, a, j)
            w1 = _four_entries(whitener, a + 1, j)
            w2 = _four_entries(whitener, a + 2, j)
            w3 = _four_entries(whitener, a + 3, j)
            tile = tiles[j // TILE]
            for i in range(BLOCK):
                v = _row_of_tile(tile, i)
                whitened[i] += _dot(w0, v)
                whitened[BLOCK + i] += _dot(w1, v)
                whitened[2 * BLOCK + i] += _dot(w2, v)
                whitened[3 * BLOCK + i] += _dot(w3, v)
        for i in range(BLOCK):
            z = _row_of_tile(whitened, i)
            log_joint[i] -= 0.5 * _dot(z, z)


@jit
def _add_outer_products(tiles: Array, seconds: Array) -> None:
    """Add vvᵀ for each row v of the tiles. Only the lower triangle is complete."""
    for a in range(0, len(seconds), TILE):
        left = tiles[a // TILE]
        for j in range(0, a + 1, TILE):
            right = tiles[j // TILE]
            s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0, 0.0)
            for i in range(BLOCK):
                u = _row_of_tile(left, i)
                v = _row_of_tile(right, i)
                s0 = _plus_multiple(s0, u[0], v)
                s1 = _plus_multiple(s1, u[1], v)
                s2 = _plus_multiple(s2, u[2], v)
                s3 = _plus_multiple(s3, u[3], v)
            for b in range(TILE):
                seconds[a, j + b] += s0[b]
                seconds[a + 1, j + b] += s1[b]
                seconds[a + 2, j + b] += s2[b]
                seconds[a + 3, j + b] += s3[b]


@jit
def _well_conditioned(covariances: Array, precisions: Array) -> bool:
    """The way by the observed part subtracts, and so could make a nearly singular Σ indefinite."""
    for k in range(len(precisions)):
        for j in range(precisions.shape[1]):
            if covariances[k, j, j] * precisions[k, j, j] > _MAX_INFLATION:
                return False
    return True


@jit
def _by_missing_count(rows: Array, components: int, most_missing: int) -> tuple[Array, int, int]:
    """The order in which to read the rows, since a block's rows all cost as much as its dearest.

    Also how many rows lack at most `most_missing` entries, and how many to take at a time. The
    order is empty if no row lacks any.
    """
    count, features = rows.shape
    lacking, ends = np.zeros(count, np.int64), np.zeros(features + 1, np.int64)
    largest = 1
    for i in range(count):
        for j in range(features):
            lacking[i] += math.isnan(rows[i, j])
        ends[lacking[i]] += 1
        largest = max(largest, lacking[i] if lacking[i] <= most_missing else features - lacking[i])
    if ends[0] == count:
        return lacking[:0], count, BLOCK
    for j in range(features):
        ends[j + 1] += ends[j]
    mostly_observed = ends[most_missing]
    order = np.empty(count, np.int64)
    for i in range(count - 1, -1, -1):
        ends[lacking[i]] -= 1
        order[ends[lacking[i]]] = i
    stride = _SWEPT_NUMBERS // (components * largest**2)
    return order, mostly_observed, min(max(stride, 1), _LONGEST_STRIDE)


@jit
def _find_part(rows: Array, observed: bool, part: Array, counts: Array) -> int:
    """Put row i's observed or missing columns in `part[i, :counts[i]]`. Returns the most."""
    most = 0
    for i in range(len(rows)):
        count = 0
        for j in range(rows.shape[1]):
            part[i, count] = j  # the next column overwrites it, unless this one belongs
            count += math.isnan(rows[i, j]) != observed
        counts[i] = count
        most = max(most, count)
    return most


@jit
def _gather(
    rows: Array, observed: bool, part: Array, counts: Array, mean: Array, matrix: Array, out: Array
) -> None:
    """Put row i's system in `out[:, :, i]`: a lower triangle M, and a last row v.

    They are Σₒₒ and xₒ − μₒ, or Pₘₘ and Pₘₒ (xₒ − μₒ). A smaller one is padded with the identity.
    """
    most = len(out) - 1
    deviation = np.empty(len(mean))
    for i in range(len(rows)):
        for j in range(len(mean)):
            deviation[j] = 0.0 if math.isnan(rows[i, j]) else rows[i, j] - mean[j]
        for a in range(counts[i]):
            entries = matrix[part[i, a]]
            value = deviation[part[i, a]]
            for j in range(0 if observed else len(mean)):
                value += entries[j] * deviation[j]
            out[most, a, i] = value
            for b in range(a + 1):
                out[a, b, i] = entries[part[i, b]]
        for a in range(counts[i], most):
            out[most, a, i] = 0.0
            for b in range(a + 1):
                out[a, b, i] = 1.0 if a == b else 0.0


@jit
def _subtract_products(swept: Array, columns: Array, scaled: Array, pivots: int) -> None:
    """The updates of up to four pivots at once, because the time goes into reading `swept`."""
    most, count = len(swept) - 1, swept.shape[2]
    for a in range(most + 1):
        for b in range(min(a + 1, most)):
            if pivots == TILE:
                for i in range(count):
                    u = columns[0, a, i], columns[1, a, i], columns[2, a, i], columns[3, a, i]
                    v = scaled[0, b, i], scaled[1, b, i], scaled[2, b, i], scaled[3, b, i]
                    swept[a, b, i] -= _dot(u, v)
            else:
                for q in range(pivots):
                    for i in range(count):
                        swept[a, b, i] -= columns[q, a, i] * scaled[q, b, i]


@jit
def _sweep(swept: Array, log_joint: Array) -> None:
    """Replace each row's M by −M⁻¹ and its v by M⁻¹v, and add −½ log |M| to `log_joint`.

    This is the sweep operator (Goodnight, 1979, "A tutorial on the SWEEP operator").
    """
    most, count = len(swept) - 1, swept.shape[2]
    columns = np.zeros((TILE, most + 1, count))  # of the pivots whose updates are still due,
    scaled = np.zeros((TILE, most + 1, count))  # and those over their pivots
    determinants = np.ones(count)
    for p in range(most):
        due = p % TILE
        for a in range(most + 1):
            entries, column = swept[max(a, p), min(a, p)], columns[due, a]
            for i in range(count):
                column[i], entries[i] = entries[i], 0.0
            for q in range(due):
                for i in range(count):
                    column[i] -= columns[q, a, i] * scaled[q, p, i]
        for q in range(due):
            for i in range(count):
                columns[q, p, i] = scaled[q, p, i] = 0.0
        pivots, inverses = columns[due, p], scaled[due, p]
        for i in range(count):
            inverses[i] = -1 / pivots[i]
            determinants[i] *= pivots[i]
            pivots[i] = -1.0  # with the zeros above, the update then suits row p too
            if not 1 / _SAFE_PRODUCT < determinants[i] < _SAFE_PRODUCT:
                log_joint[i] -= math.log(determinants[i]) / 2
                determinants[i] = 1.0
        for a in range(most + 1):
            for i in range(count if a != p else 0):
                scaled[due, a, i] = -columns[due, a, i] * inverses[i]
        if due == TILE - 1 or p == most - 1:
            _subtract_products(swept, columns, scaled, due + 1)
    for i in range(count):
        log_joint[i] -= math.log(determinants[i]) / 2


@jit
def _centre(
    columns: Array, mean: Array, missing: Array, counts: Array, swept: Array, out: Array
) -> None:
    """Put E[x | xₒ] − μ in `out`, column by column."""
    for j in range(len(mean)):
        centre = mean[j]
        for i in range(BLOCK):
            out[j, i] = columns[j, i] - centre
    most = len(swept) - 1
    if most:
        for i in range(BLOCK):
            row = min(i, swept.shape[2] - 1)
            for a in range(counts[row]):
                out[missing[row, a], i] = -swept[most, a, row]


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
def _add_conditional_covariances(
    shares: Array, missing: Array, counts: Array, swept: Array, seconds: Array
) -> None:
    for i in range(swept.shape[2]):
        if shares[i] > 0:
            for a in range(counts[i]):
                for b in range(a + 1):
                    seconds[missing[i, a], missing[i, b]] -= shares[i] * swept[a, b, i]


@jit
def _add_observed_log_density(
    rows: Array, observed: Array, counts: Array, mean: Array, swept: Array, log_joint: Array
) -> None:
    """But for the determinant, which the sweep has added."""
    for i in range(len(rows)):
        for a in range(counts[i]):
            j = observed[i, a]
            log_joint[i] -= LOG_ROOT_2PI + (rows[i, j] - mean[j]) * swept[-1, a, i] / 2


@jit
def _add_scores(shares: Array, observed: Array, counts: Array, swept: Array, scores: Array) -> None:
    """With u = A (xₒ − μₒ), add Σᵢ shareᵢ (uuᵀ − A) to a lower triangle, and Σᵢ shareᵢ u to a last
    row. They become moments once for all the rows, so that no row costs d²."""
    for i in range(swept.shape[2]):
        if shares[i] > 0:
            for a in range(counts[i]):
                u, j = swept[-1, a, i], observed[i, a]
                scores[-1, j] += shares[i] * u
                for b in range(a + 1):
                    scores[j, observed[i, b]] += shares[i] * (u * swept[-1, b, i] + swept[a, b, i])


@jit
def _add_moments_of_scores(
    total: float, scores: Array, covariance: Array, firsts: Array, seconds: Array
) -> None:
    """For the triangle G and the last row g, add Σg to `firsts` and total Σ + ΣGΣ to `seconds`."""
    features = len(covariance)
    product = np.zeros((features, features))  # GΣ
    for a in range(features):
        for b in range(features):
            firsts[a] += covariance[a, b] * scores[-1, b]
            entry = scores[max(a, b), min(a, b)]
            for j in range(features):
                product[a, j] += entry * covariance[b, j]
    whole = np.zeros((features, features))
    for a in range(features):
        for b in range(features):
            entry = covariance[a, b]
            for j in range(features):
                whole[a, j] += entry * product[b, j]
        # The mean of both triangles, whose rounding errors cancel where Σ is nearly singular.
        for j in range(a + 1):
            seconds[a, j] += total * covariance[a, j] + (whole[a, j] + whole[j, a]) / 2


@jit
def _shift_by_observed(
    observed: Array, counts: Array, swept: Array, covariance: Array, out: Array
) -> None:
    """Put E[x | xₒ] − μ in `out`, column by column."""
    for i in range(swept.shape[2]):
        for j in range(len(covariance)):
            shift = 0.0
            for a in range(counts[i]):
                shift += covariance[j, observed[i, a]] * swept[-1, a, i]
            out[j, i] = shift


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
        most_missing = features // 2 if _well_conditioned(covariances, precisions) else features
        order, mostly_observed, stride = _by_missing_count(rows, components, most_missing)

    log_likelihood = 0.0
    totals, score_totals = np.zeros(components), np.zeros(components)
    firsts = np.zeros((components, features))
    summed = components if task == MOMENTS else 0
    seconds = np.zeros((summed, padded if matrices else 1, padded))
    scores = np.zeros((summed if mostly_observed < len(rows) else 0, features + 1, features))
    results = components + 1 if task == POSTERIOR else features if task == IMPUTED else 0
    by_row = np.zeros((results, len(rows)))

    columns = _zeros(features * BLOCK).reshape((features, BLOCK))
    deviations = _zeros(padded * BLOCK).reshape((padded, BLOCK))
    tiles = deviations.reshape((padded // TILE, TILE * BLOCK))
    posterior = _zeros((components + 1) * BLOCK).reshape((components + 1, BLOCK))
    log_densities = posterior[components]
    scratch, block_weights, shares = _zeros(TILE * BLOCK), _zeros(BLOCK), _zeros(BLOCK)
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
            most = _find_part(block, by_observed, part, counts)
        start += count
        for i in range(BLOCK):
            block_weights[i] = weights[places[i]] if i < count else 0.0
        if not by_observed:
            _transpose(block, columns)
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
                _gather(block, by_observed, part, counts, mean, matrix, swept)
                _sweep(swept, log_joint)
            if by_observed:
                _add_observed_log_density(block, part, counts, mean, swept, log_joint)
                continue
            for i in range(count if most else 0):  # p(xₒ) = p(x) / p(xₘ | xₒ), at xₘ's mean
                log_joint[i] += counts[i] * LOG_ROOT_2PI
            _centre(columns, mean, part, counts, swept, deviations)
            _add_mahalanobis(tiles, whiteners[k % matrices], scratch, log_joint)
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
                    _shift_by_observed(part, counts, swept, covariances[k % matrices], deviations)
                else:
                    _centre(columns, mean, part, counts, swept, deviations)
                for j in range(features):
                    for i in range(count):
                        shift = 0.0 if math.isnan(deviations[j, i]) else deviations[j, i]
                        by_row[j, places[i]] += posterior[k, i] * (mean[j] + shift)
            elif by_observed:
                score_totals[k] += total
                _add_scores(shares, part, counts, swept, scores[k])
            elif matrices:
                _centre(columns, mean, part, counts, swept, deviations)
                _weigh(deviations, shares, scratch, firsts[k])
                _add_outer_products(tiles, seconds[k])
                if most:
                    _add_conditional_covariances(shares, part, counts, swept, seconds[k])
            else:
                _add_diagonal_moments(
                    columns, shares, mean, inverse_scales[k], firsts[k], seconds[k, 0]
                )
    for k in range(len(scores)):
        covariance = covariances[k % matrices]
        _add_moments_of_scores(score_totals[k], scores[k], covariance, firsts[k], seconds[k])
    return log_likelihood, totals, firsts, seconds, by_row
