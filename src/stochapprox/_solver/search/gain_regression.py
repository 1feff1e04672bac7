"""How far the gain G is from the inverse slope, by regressing the Newton steps u = G·H on x.

With the right gain, u = −(x − root) + noise. So the fitted response M in u ≈ −M·(x − root) should
be the identity, and G ← M⁻¹·G makes it so.
"""

from dataclasses import dataclass

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox._solver.box import Flags
from stochapprox._solver.search.moments import Moments

MAX_GROWTH = 4.0  # of a gain in one revision, as a fit says little beyond the ground that it covers
_PRIOR_ERROR = 0.5  # how far from 1 the response is expected to be, before the fit
_SAMPLES = 40  # for each unknown, before a matrix is fitted
_ROUNDING = 1e-12  # a variance below this share of the total is taken for rounding


@dataclass(frozen=True)
class OwnResponse:
    """Of each coordinate's Newton step to that coordinate. Shape (replicates, size or 1)."""

    fitted: Array
    error: Array  # its standard error

    @property
    def believed(self) -> Array:
        """The fit and the prior of 1, weighted by their precisions. Without a fit it is 1.

        The size alone counts. A field that repels must go on doing so, for the run to report it.
        """
        weight = _PRIOR_ERROR**2 / (_PRIOR_ERROR**2 + self.error**2)
        response = 1 + weight * (abs(self.fitted) - 1)
        # A fit that is far above the prior, and clear of its own error, overrules it.
        response = np.maximum(response, abs(self.fitted) - 3 * self.error)
        return np.where(np.isfinite(response), response, 1.0)


def own_response(
    pool: Moments, gain: Array, rate: float, correlation_time: Array, shared: bool
) -> OwnResponse:
    """One regression for each coordinate, or if the gain is `shared`, one through them all."""
    xx, ux, uu = sums = jit(_own_scatter)(pool.scatter, gain)
    count = pool.weight[:, None]
    if shared:
        count = count * xx.shape[1]
        # The coordinates that spread furthest are the slowest, and so weigh most.
        xx, ux, uu = (sums * (xx / xx.mean(axis=1, keepdims=True))).sum(axis=2, keepdims=True)
        correlation_time = correlation_time.mean(axis=1, keepdims=True)
    fitted = -ux / xx
    noise = np.maximum(uu + fitted * ux, 0)
    # Where the line explains most of the values, or x returns at once, the memory is the field's.
    of_noise = (noise > uu / 2) & (rate * fitted < 1 / 4)
    correlation_time = np.where(of_noise, correlation_time, 1.0)
    # A little is left uncorrected: the test of convergence sees fewer returns under such noise.
    correlation_time = np.minimum(correlation_time, correlation_time**0.85)
    return OwnResponse(correlation_time * fitted, np.sqrt(correlation_time * noise / count / xx))


def _own_scatter(scatter: Array, gain: Array) -> Array:
    """For Numba: the scatter of (x, x), (u, x) and (u, u), of shape (3, replicates, size)."""
    replicates, groups, size, _ = gain.shape
    sums = np.zeros((3, replicates, groups * size))
    for row in range(replicates):
        for group in range(groups):
            for i in range(size):
                ux = uu = 0.0
                for j in range(size):
                    entry = gain[row, group, i, j]
                    if entry != 0:
                        ux += entry * scatter[row, group, size + j, i]
                        for k in range(size):
                            hh = scatter[row, group, size + j, size + k]
                            uu += entry * hh * gain[row, group, i, k]
                sums[0, row, group * size + i] = scatter[row, group, i, i]
                sums[1, row, group * size + i] = ux
                sums[2, row, group * size + i] = uu
    return sums


def coupled_gain(pool: Moments, gain: Array) -> Array:
    """The matrices `gain`, corrected for the coupling between coordinates that the pool shows.

    The part of the response that the coordinates' own regressions leave is put in units of its
    standard errors, and its singular values are shrunk by what noise gives. Believing no more than
    is certain would leave some directions slow, and those could neither settle nor be judged.
    """
    size = gain.shape[1]
    scatter = pool.scatter[:, 0]
    # In units of each coordinate's spread, the matrices are well scaled.
    spread = np.sqrt(np.diagonal(scatter, axis1=1, axis2=2)[:, :size, None])
    spread = np.where(spread > 0, spread, 1.0)
    scaled_gain = gain / spread
    xx = _finite(scatter[:, :size, :size] / spread / spread.mT)
    ux = _finite(scaled_gain @ scatter[:, size:, :size] / spread.mT)
    uu = _finite(scaled_gain @ scatter[:, size:, size:] @ scaled_gain.mT)

    identity = np.eye(size)
    x_root, whiten_x = _cholesky_and_inverse(xx + _ROUNDING * identity)
    explained = ux @ whiten_x.mT
    residual = uu - explained @ explained.mT
    floor = (100 * _ROUNDING * uu + np.finfo(float).tiny ** 0.5) * identity
    noise_root, whiten_noise = _cholesky_and_inverse(
        (residual + floor) / pool.weight[:, None, None]
    )
    own = -np.diagonal(ux, axis1=1, axis2=2)[:, :, None]
    coupling = _finite(whiten_noise @ (-explained - own * x_root))

    rows = np.flatnonzero(pool.weight >= _SAMPLES * size)
    left, strengths, right = np.linalg.svd(coupling[rows])
    # Noise gives singular values of about √size, and a short random walk three times that.
    chance = np.sqrt(size) * (1 + 2 * _SAMPLES * size / pool.weight[rows, None])
    believed = np.sqrt(np.maximum(strengths**2 - chance**2, 0))
    change = noise_root[rows] @ (left * believed[:, None]) @ right @ whiten_x[rows]
    response = _finite(own[rows] * identity + change)
    corrected = gain.copy()
    shows = believed[:, 0] > 0
    corrected[rows] = spread[rows] * _inverted(response, shows, scaled_gain[rows], scatter[rows])
    return np.where(np.isfinite(corrected).all(axis=(1, 2), keepdims=True), corrected, gain)


def weakest_slope(pool: Moments, judged: Flags) -> Array:
    """The least singular value of H's slope among the `judged` coordinates, in standard errors."""
    size = judged.shape[1]
    scatter = pool.scatter[:, 0]
    spread = np.sqrt(np.diagonal(scatter, axis1=1, axis2=2))
    spread = np.where(np.tile(judged, 2), spread, np.inf)
    scatter = _finite(scatter / spread[:, :, None] / spread[:, None])
    # A coordinate that is not judged gets a slope and no noise.
    scatter += np.tile(~judged[:, None] * np.eye(size), (2, 2)) + _ROUNDING * np.eye(2 * size)
    # The lower blocks of its Cholesky factor are what x explains of H, and the root of the rest.
    root, inverse = _cholesky_and_inverse(scatter)
    scores = _finite(inverse[:, size:, size:] @ root[:, size:, :size])
    return np.linalg.svd(scores, compute_uv=False)[:, -1] * np.sqrt(pool.weight)


def _inverted(response: Array, shows: Flags, gain: Array, scatter: Array) -> Array:
    """response⁻¹·gain, where the response `shows` coupling and that is safe."""
    size = gain.shape[1]
    identity = np.eye(size)
    eigenvalues = np.linalg.eigvals(response)
    # A direction that shows no force yet has its gain raised by a limited factor.
    flat = abs(eigenvalues) < 1 / MAX_GROWTH
    shift = np.where(flat.any(axis=1), 1.5 / MAX_GROWTH, 0.0)
    eigenvalues = eigenvalues + shift[:, None]
    # Inverting a field that repels would hide a wrong sign, and make maxima attract. One that
    # turns is inverted, so the line is drawn at 120°.
    attracts = np.all(eigenvalues.real > -abs(eigenvalues) / 2, axis=1)
    response = response + shift[:, None, None] * identity
    inverted = np.linalg.solve(
        np.where((attracts & shows)[:, None, None], response, identity), gain
    )
    # Otherwise start afresh, from the diagonal gain that moves each coordinate no further. So too
    # where no direction shows a force, since a matrix could only turn x away from the value.
    value_sizes = np.sqrt(np.diagonal(scatter, axis1=1, axis2=2)[:, None, size:])
    diagonal = abs(gain * value_sizes).max(axis=2, keepdims=True) / value_sizes * identity
    afresh = np.where(np.reshape(flat.all(axis=1), (-1, 1, 1)), diagonal, inverted)
    return np.where((shows & ~attracts)[:, None, None], diagonal / MAX_GROWTH, afresh)


def _cholesky_and_inverse(matrices: Array) -> tuple[Array, Array]:
    return jit(_factor)(np.ascontiguousarray(matrices))


def _factor(matrices: Array) -> tuple[Array, Array]:
    """For Numba. NumPy's is slower on small matrices, and one that fails would stop them all."""
    count, size, _ = matrices.shape
    roots = np.zeros_like(matrices)
    inverses = np.zeros_like(matrices)
    for n in range(count):
        for i in range(size):
            for j in range(i + 1):
                total = matrices[n, i, j]
                for k in range(j):
                    total -= roots[n, i, k] * roots[n, j, k]
                roots[n, i, j] = np.sqrt(total) if i == j else total / roots[n, j, j]
            for j in range(i + 1):
                total = 1.0 if i == j else 0.0
                for k in range(j, i):
                    total -= roots[n, i, k] * inverses[n, k, j]
                inverses[n, i, j] = total / roots[n, i, i]
    return roots, inverses


def _finite(matrices: Array) -> Array:
    """Replicates that have failed must not stop the linear algebra of the others."""
    return np.where(np.isfinite(matrices), matrices, 0.0)
