"""A damped Newton step on a sampled log-likelihood."""

from collections.abc import Callable, Sequence

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.sampling.draws import Draws
from stochapprox.em._mixed_effects.sampling.transport import Transport

FLAT = 1e-9  # an eigenvalue below this is zero, to the differences' precision
RIDGE_EIGENVALUE = 0.02  # one within this of zero may belong to a ridge
_DAMPINGS = (0, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100)  # from Newton's step to a short gradient step
_LONGEST_MOVE = 1.5  # in an entry's scales
_FAIR_PART = 0.4
_UNSEEN = 1e-10  # in log-likelihood, over an entry's scale: less is rounding


class Quadratic:
    """An information matrix, by its eigenvectors in `units` that make its diagonal 1.

    No unit is longer than its entry's scale, so that an entry which the data hardly see has a small
    eigenvalue, and damping holds it back before the rest.
    """

    def __init__(self, information: Array, scales: Array, error: Array | None = None) -> None:
        """`error` is one sample of the matrix's Monte Carlo error. No curvature counts as less."""
        self.scales = scales
        diagonal = abs(information.diagonal())
        curved = diagonal * scales**2 > _UNSEEN
        self.units = np.fmin(1 / np.sqrt(diagonal), scales)
        scaled = information * np.outer(self.units * curved, self.units * curved)
        self.eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
        self.directions = self.units[:, None] * vectors
        self.noise = np.zeros(len(scales))
        if error is not None:
            self.noise = abs(np.einsum("ia,ij,ja->a", self.directions, error, self.directions))
        # With the absolute values of the eigenvalues, a saddle repels.
        sizes = abs(self.eigenvalues)
        self._curvatures = np.where(sizes > FLAT, np.maximum(sizes, 2 * self.noise), np.inf)

    def step(self, gradient: Array, damping: float = 0) -> Array:
        return self.directions @ (gradient @ self.directions / (self._curvatures + damping))

    def away_from_saddle(self, gradient: Array) -> Array:
        """The gradient, raised to gain at least ½ wherever the log-likelihood curves upwards.

        A variance near 0 has no gradient, however much better a larger one would be.
        """
        slopes = gradient @ self.directions
        is_convex = self.eigenvalues < -RIDGE_EIGENVALUE - 2 * self.noise
        lacking = np.maximum(np.sqrt(abs(self.eigenvalues)) - abs(slopes), 0) * is_convex
        return gradient + self.directions @ np.copysign(lacking, slopes) / self.units**2

    def gains(self, gradients: Array) -> Array:
        """What Newton's step promises, for each row: half its squared length in standard errors.

        Where the curvature is lost in its noise, there are no standard errors to measure by.
        """
        measured = abs(self.eigenvalues) > 2 * self.noise
        return np.square(gradients @ self.directions) @ (0.5 * measured / self._curvatures)


def objective(sample: Sequence[Draws], transports: Sequence[Transport]) -> Callable[[Array], float]:
    """The gain in log-likelihood at other estimates, by the same random numbers."""

    def gain(vector: Array) -> float:
        total = 0.0
        try:
            for draws in sample:
                moved = draws.moved(transports[draws.batch.number], vector)
                possible = np.isfinite(draws.log_marginals)
                total += (moved.log_marginals - draws.log_marginals)[possible].sum()
        except np.linalg.LinAlgError:  # at a variance of 0, where the data pin the subjects
            return -np.inf
        return total if total < np.inf else -np.inf

    return gain


def ascended(
    gain: Callable[[Array], float], vector: Array, free: Array, model: Quadratic, gradient: Array
) -> tuple[Array, float]:
    """A better vector and its gain, or else the same vector and 0.

    The Levenberg–Marquardt damping grows until a step gains a fair part of what it should.
    """
    best, previous = (vector, 0.0), np.inf
    for damping in _DAMPINGS:
        move = model.step(gradient, damping)
        excess = abs(move / model.scales).max(initial=0) / _LONGEST_MOVE
        promised = gradient @ move / 2
        if promised <= best[1]:
            break
        if promised > 0.9 * previous and excess <= 1:  # much the same step again
            continue
        trial, previous = vector.copy(), promised if excess <= 1 else np.inf
        trial[free] += move / max(excess, 1)
        best = max(best, (trial, gain(trial)), key=lambda pair: pair[1])
        if best[1] > _FAIR_PART * promised:
            break
    return best
