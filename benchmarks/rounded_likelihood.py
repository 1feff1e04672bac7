"""Judge a Gaussian mixture by the probability that it gives to the values as they were recorded.

A density can be made as high as one likes at a tied value. A probability cannot exceed 1.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import log_ndtr, logsumexp, ndtri_exp
from scipy.stats import qmc

DRAWS = 32
SMOOTH = 3  # steps: a normal that is this wide in every direction is nearly linear across a cell
NEGLIGIBLE = 20  # nats below a row's likeliest component


def recording_steps(rows: np.ndarray) -> np.ndarray:
    """The least gap between a column's values, floating-point noise aside. 1 if it is constant."""
    gaps = np.diff(np.sort(rows, axis=0), axis=0)
    least = np.where(gaps > 1e-7 * rows.std(axis=0), gaps, np.inf).min(axis=0)
    return np.where(np.isfinite(least), least, 1.0)


def rounded_score(fit, rows: np.ndarray, steps: np.ndarray) -> float:
    """The mean of log(P(a row's cell) / the cell's volume). With tiny steps it is `fit.score`."""
    covariances = fit.covariances_
    if fit.covariance_type == "diag":
        covariances = covariances[:, None] * np.eye(len(steps))
    components = list(zip(np.log(fit.weights_), fit.means_, covariances, strict=True))
    blur = np.diag(steps**2 / 12)
    joint = np.array(
        [weight + _log_density(rows - mean, each + blur) for weight, mean, each in components]
    )
    matters = joint > joint.max(axis=0) - NEGLIGIBLE
    for k, (weight, mean, covariance) in enumerate(components):
        whitener = np.linalg.inv(np.linalg.cholesky(covariance))
        if (steps * np.linalg.norm(whitener, axis=0)).max() > 1 / SMOOTH:
            cells = _log_probability(rows[matters[k]] - mean, covariance, steps)
            joint[k] = -np.inf
            joint[k, matters[k]] = weight + cells - np.log(steps).sum()
    return logsumexp(joint, axis=0).mean()


def _log_density(deviations: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    root = np.linalg.cholesky(covariance)
    whitened = solve_triangular(root, deviations.T, lower=True)
    return -(whitened**2).sum(axis=0) / 2 - np.log(np.sqrt(2 * np.pi) * root.diagonal()).sum()


def _log_probability(centres: np.ndarray, covariance: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Of each cell under N(0, covariance), by the Geweke–Hajivassiliou–Keane simulator.

    It draws each coordinate within its interval, given those before, and multiplies the intervals'
    probabilities. For a diagonal covariance one draw is exact.
    """
    order = np.argsort(steps**2 / covariance.diagonal())  # narrow intervals first: less variance
    centres, steps = centres[:, order], steps[order]
    root = np.linalg.cholesky(covariance[np.ix_(order, order)])
    draws = DRAWS if np.tril(root, -1).any() else 1
    uniforms = qmc.Sobol(len(steps), seed=0).random(draws).T
    normals = np.zeros((len(steps), len(centres), draws))
    total = 0.0
    for j, step in enumerate(steps):
        middle = (centres[:, j, None] - np.tensordot(root[j, :j], normals[:j], 1)) / root[j, j]
        half = step / root[j, j] / 2
        # Mirrored into the lower tail, where the distribution function keeps its digits.
        low, high = log_ndtr(-abs(middle) - half), log_ndtr(-abs(middle) + half)
        inside = high + np.log(-np.expm1(low - high))
        drawn = ndtri_exp(np.logaddexp(low, inside + np.log(uniforms[j])))
        normals[j] = np.where(middle > 0, -drawn, drawn)
        total += inside
    return logsumexp(total, axis=1) - np.log(draws)
