"""The conditional normal of each row's missing values, for a block of rows.

NaN marks a missing value. Split a row into its missing entries m and its observed ones o. The
density is then the marginal of xₒ, and the moments take the missing entries from their conditional
normal. There are two ways to it, and each row takes the one with the smaller matrix to invert:

    by the missing part, with P = Σ⁻¹     E[xₘ − μₘ] = −Pₘₘ⁻¹ Pₘₒ (xₒ − μₒ)    Cov[xₘ] = Pₘₘ⁻¹
    by the observed, with A = Σₒₒ⁻¹       E[x − μ] = Σ.ₒ A (xₒ − μₒ)          Cov[x] = Σ − Σ.ₒ A Σₒ.

This is the E-step of Ghahramani and Jordan (1994), "Supervised learning from incomplete data via an
EM approach", Advances in Neural Information Processing Systems 6.
"""

import math

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.em._gaussian_mixture.tiles import BLOCK, TILE, dot

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_LONGEST_STRIDE = BLOCK - 8  # a power of two would put a row's entries in one cache set
_SWEPT_NUMBERS = 1 << 23  # 64 MB, for the inverses of a block's rows
_MAX_INFLATION = 1e8  # of a variance over its conditional one: this costs half of float64's digits
_SAFE_PRODUCT = 1e100  # a product of pivots within this factor of 1 can take one more


@jit
def well_conditioned(covariances: Array, precisions: Array) -> bool:
    """The way by the observed part subtracts, and so could make a nearly singular Σ indefinite."""
    for k in range(len(precisions)):
        for j in range(precisions.shape[1]):
            if covariances[k, j, j] * precisions[k, j, j] > _MAX_INFLATION:
                return False
    return True


@jit
def by_missing_count(rows: Array, components: int, most_missing: int) -> tuple[Array, int, int]:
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
def find_part(rows: Array, observed: bool, part: Array, counts: Array) -> int:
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
def gather(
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
                    swept[a, b, i] -= dot(u, v)
            else:
                for q in range(pivots):
                    for i in range(count):
                        swept[a, b, i] -= columns[q, a, i] * scaled[q, b, i]


@jit
def sweep(swept: Array, log_joint: Array) -> None:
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
def centre_rows(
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
def add_conditional_covariances(
    shares: Array, missing: Array, counts: Array, swept: Array, seconds: Array
) -> None:
    for i in range(swept.shape[2]):
        if shares[i] > 0:
            for a in range(counts[i]):
                for b in range(a + 1):
                    seconds[missing[i, a], missing[i, b]] -= shares[i] * swept[a, b, i]


@jit
def add_observed_log_density(
    rows: Array, observed: Array, counts: Array, mean: Array, swept: Array, log_joint: Array
) -> None:
    """But for the determinant, which the sweep has added."""
    for i in range(len(rows)):
        for a in range(counts[i]):
            j = observed[i, a]
            log_joint[i] -= LOG_ROOT_2PI + (rows[i, j] - mean[j]) * swept[-1, a, i] / 2


@jit
def add_scores(shares: Array, observed: Array, counts: Array, swept: Array, scores: Array) -> None:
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
def add_moments_of_scores(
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
def shift_by_observed(
    observed: Array, counts: Array, swept: Array, covariance: Array, out: Array
) -> None:
    """Put E[x | xₒ] − μ in `out`, column by column."""
    for i in range(swept.shape[2]):
        for j in range(len(covariance)):
            shift = 0.0
            for a in range(counts[i]):
                shift += covariance[j, observed[i, a]] * swept[-1, a, i]
            out[j, i] = shift
