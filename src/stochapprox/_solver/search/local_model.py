"""A polynomial fitted to the probes near the centre: a quadratic, and a remainder that biases it.

With u the offset from the centre in radii, and v the region's longest axis,

    f ≈ c + gᵀu + ½uᵀHu + (γᵀu + δ|u|²)·|u|² + (ηᵀu + ζ(vᵀu)²)·(vᵀu)².

γ is how a wider probe bends the slope, and δ the curvature. η and ζ describe a valley that curves.
Each group of coefficients has a normal prior and each kind of contrast a noise, and the data
estimate both. So terms that are lost in the noise are shrunk away, and few probes suffice.

References
----------
D. J. C. MacKay (1992), "Bayesian Interpolation", Neural Computation 4(3).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.box import times
from stochapprox._solver.search.probes import CONTRASTS, LEVEL, Probes, nearness

# Each group's first prior variance, in mean squares of the contrasts: g; the mean of H's diagonal,
# its spread and the other entries; γ, δ, η and ζ.
_PRIORS = np.array([4, 4, 3, 3, 1, 1, 1, 1])
_LEAST_NOISE = 1e-3  # of that mean square, to start from
_LEAST_SIGNAL = 2e-3  # the same
_SLOPE_PRIOR = 3  # times its estimate, so that a slope near the noise still moves the search
_ROUNDING = 1e-15
_RIDGE = 1e-13  # of each diagonal entry
_FURTHEST = 1e3  # radii. Such points have no weight, and their powers must not overflow


class Monomials:
    """The polynomial's terms for a number of unknowns, and where each group lies among them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.above = np.triu_indices(size, 1)
        pairs = len(self.above[0])
        # Orthonormal mixes of the squares, of which the first is their mean.
        self.mixes = np.linalg.qr(np.triu(np.ones((size, size)))[:, ::-1])[0].T
        self.mixes *= np.sign(self.mixes[0, 0])
        valley = int(size > 1)
        self.counts = np.array([size, 1, size - 1, pairs, size, 1, size * valley, valley])
        self.group = np.repeat(np.arange(len(_PRIORS)), self.counts)
        self.members = 1.0 * (self.group[:, None] == np.arange(len(_PRIORS)))
        self.curvature = slice(size, 2 * size + pairs)
        self.remainder = slice(self.curvature.stop, None)
        self.cubic = slice(self.curvature.stop, self.curvature.stop + size)
        self.valley_cubic = slice(self.cubic.stop + 1, -1)

    def __len__(self) -> int:
        return len(self.group)

    def at(self, u: Array, long_axis: Array) -> Array:
        """For u of shape (replicates, points, size)."""
        squares = u * u
        radial = squares @ np.ones((self.size, 1))
        products = u.take(self.above[0], axis=2) * (2**0.5 * u).take(self.above[1], axis=2)
        terms = [u, squares @ self.mixes.T, products, u * radial, radial * radial]
        if self.size > 1:
            along = np.square(u @ long_axis[:, :, None])
            terms += [u * along, along * along]
        return np.concatenate(terms, axis=2)

    def hessian(self, coefficients: Array) -> Array:
        size, (rows, columns) = self.size, self.above
        hessian = np.empty((*coefficients.shape[:-1], size, size))
        np.einsum("...ii->...i", hessian)[:] = 2 * coefficients[..., size : 2 * size] @ self.mixes
        off_diagonal = 2**0.5 * coefficients[..., 2 * size : self.curvature.stop]
        hessian[..., rows, columns] = hessian[..., columns, rows] = off_diagonal
        return hessian


monomials_for = cache(Monomials)


class Regression:
    """The weighted contrasts of f and of the terms. Values are in multiples of `unit`.

    Attributes
    ----------
    rows : ndarray, shape (replicates, 4, probes, terms)
    values : ndarray, shape (replicates, 4, probes)
    near, draws : ndarray, shape (replicates, 4)
        How many contrasts of each kind count, and how many draws are behind them.
    """

    def __init__(
        self, probes: Probes, centre: Array, to_radii: Array, long_axis: Array, window: float
    ) -> None:
        replicates, count, _, size = probes.points.shape
        self.terms = monomials_for(size)
        u = (probes.points.reshape(replicates, -1, size) - centre[:, None]) @ to_radii.mT
        u = np.clip(u, -_FURTHEST, _FURTHEST).reshape(probes.points.shape)
        near = nearness(u, window)
        weights = near * probes.counts
        self.near, self.draws = near.sum(axis=2), weights.sum(axis=2)

        by_point = self.terms.at(u.swapaxes(1, 2).reshape(replicates, -1, size), long_axis)
        rows = (CONTRASTS @ by_point.reshape(replicates, 4, -1)).reshape(replicates, 4, count, -1)
        values = np.where(near > 0, CONTRASTS @ probes.means.mT, 0)
        self.unit = abs(values).max(axis=(1, 2))[:, None] + np.finfo(float).tiny
        values /= self.unit[:, None]
        # The constant term is fitted by centring the levels.
        shares = weights[:, LEVEL] / (self.draws[:, LEVEL, None] + _ROUNDING)
        level = (shares * values[:, LEVEL]).sum(axis=1, keepdims=True)
        rows[:, LEVEL] -= shares[:, None] @ rows[:, LEVEL]
        values[:, LEVEL] -= level
        roots = np.sqrt(weights)
        rows *= roots[..., None]
        self.rows, self.values = rows, values * roots
        self.gram = (rows.mT @ rows).reshape(replicates, 4, -1)
        self.products = times(rows.mT, self.values)
        self.rounding = _ROUNDING**2 * (level**2 + _ROUNDING**2) * probes.counts[-1]

    def solve(self, noise: Array, prior: Array) -> tuple[Array, Array]:
        """The posterior's mean and covariance, for those variances of each kind and each term."""
        precisions = 1 / noise[:, None]
        information = (precisions @ self.gram).reshape(len(noise), len(self.terms), -1)
        diagonal = np.einsum("rii->ri", information)
        diagonal += 1 / prior + _RIDGE * diagonal
        covariance = np.linalg.inv(information)
        return times(covariance, (precisions @ self.products)[:, 0]), covariance

    def residuals(self, coefficients: Array) -> Array:
        return self.values - times(self.rows, coefficients[:, None])


@dataclass(frozen=True)
class LocalModel:
    """In the regression's units, with a leading axis for the replicates."""

    regression: Regression
    coefficients: Array
    covariance: Array
    noise: Array  # the variance of one draw of each kind of contrast, misfit included

    @property
    def gradient(self) -> Array:
        return self.coefficients[:, : self.regression.terms.size]

    @property
    def hessian(self) -> Array:
        return self.regression.terms.hessian(self.coefficients)

    @property
    def quartic(self) -> Array:
        return self.coefficients[:, self.regression.terms.cubic.stop, None]

    @property
    def quartic_error(self) -> Array:
        return np.sqrt(abs(self.variances[:, self.regression.terms.cubic.stop, None]))

    @property
    def clear_quartic(self) -> Array:
        """Its size, less two standard errors."""
        return np.maximum(abs(self.quartic) - 2 * self.quartic_error, 0)

    @property
    def shows_anything(self) -> Array:
        """Whether it explains far more of the values than a slope fitted to noise would."""
        products = (self.regression.products / self.noise[..., None]).sum(axis=1)
        explained = (self.coefficients * products).sum(axis=1, keepdims=True)
        return explained > 2 * self.regression.terms.size + 8

    @property
    def variances(self) -> Array:
        return np.diagonal(self.covariance, axis1=1, axis2=2)


def fit(regression: Regression, pure_noise: Array, paired_noise: Array) -> LocalModel:
    """One of MacKay's updates. It starts from the variance `pure_noise` of repeated values at one
    point, or where a shared seed helps, from `paired_noise` if that is less."""
    terms, near = regression.terms, regression.near
    squares = np.square(regression.values).sum(axis=2)

    def per(totals: Array, counts: Array) -> Array:
        """Over the contrasts that a shared seed helps."""
        return totals[:, :LEVEL].sum(1, keepdims=True) / (
            counts[:, :LEVEL].sum(1, keepdims=True) + _ROUNDING
        )

    signal = per(squares, regression.draws) + regression.rounding
    least = regression.rounding + _ROUNDING**1.5 * per(squares, near)
    whole = per(squares, near) + least
    pure_noise = pure_noise / regression.unit / regression.unit
    paired_noise = np.fmin(pure_noise, paired_noise / regression.unit / regression.unit)
    noise = np.clip(paired_noise, _LEAST_NOISE * whole + least, whole).repeat(4, axis=1)
    noise[:, LEVEL] = np.fmax(
        noise[:, 0], np.fmin(pure_noise[:, 0], squares[:, LEVEL] / near[:, LEVEL])
    )
    prior = signal * _PRIORS
    prior[:, 1] *= terms.size
    prior[:, 2:] *= np.maximum(1 - noise[:, :1] / whole, _LEAST_SIGNAL)
    coefficients, covariance = regression.solve(noise, prior[:, terms.group])

    used = times(regression.gram, covariance.reshape(len(noise), -1)) / noise
    degrees = np.maximum(near - used, near / 10)
    misses = np.square(regression.residuals(coefficients)).sum(axis=2)
    noise = (misses + 2 * per(misses, degrees)) / (degrees + 2) + least
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    determined = np.maximum(1 - variances / prior[:, terms.group], 0) @ terms.members
    # Half a coefficient of the posterior's own size keeps a group from vanishing.
    typical = np.maximum(variances @ terms.members / np.maximum(terms.counts, 1), least * _RIDGE)
    updated = (coefficients**2 @ terms.members + typical / 2) / (determined + 1 / 2)
    prior[:, 0], prior[:, 2:] = _SLOPE_PRIOR * updated[:, 0], updated[:, 2:]
    return LocalModel(regression, *regression.solve(noise, prior[:, terms.group]), noise)
