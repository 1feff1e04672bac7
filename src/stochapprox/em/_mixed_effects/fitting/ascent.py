"""A damped Newton step on a sampled log-likelihood."""

from collections.abc import Callable, Sequence

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.sampling.sampler import Draws
from stochapprox.em._mixed_effects.sampling.transport import Transport

FLAT = 1e-9  # an eigenvalue below this is zero, to the differences' precision
_DAMPINGS = (0, 1e-4, 1e-2, 0.1, 1, 10, 100)  # from Newton's step to a short gradient step
_LONGEST_MOVE = 3  # in an entry's scales
_UNSEEN = 1e-10  # in log-likelihood, over an entry's scale: less is rounding


class Quadratic:
    """An information matrix, in `units` that make its diagonal 1, by its eigenvectors."""

    def __init__(self, information: Array, scales: Array) -> None:
        self.scales = scales
        diagonal = abs(information.diagonal())
        curved = diagonal * scales**2 > _UNSEEN
        self.units = np.where(curved, 1 / np.sqrt(diagonal), scales)
        scaled = information * np.outer(self.units * curved, self.units * curved)
        self.eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
        self.directions = self.units[:, None] * vectors

    def step(self, gradient: Array, damping: Array | float = 0) -> Array:
        """(|I| + λ)⁻¹ gradient. With the absolute values of the eigenvalues, a saddle repels."""
        curvatures = abs(self.eigenvalues)
        along = np.where(curvatures > FLAT, gradient @ self.directions / (curvatures + damping), 0)
        move = self.directions @ along
        return move / max(1, abs(move / self.scales).max(initial=0) / _LONGEST_MOVE)

    def gains(self, gradients: Array) -> Array:
        """What Newton's step promises, for each row: half its squared length in standard errors."""
        curved = abs(self.eigenvalues) > FLAT
        squares = np.square(gradients @ self.directions[:, curved])
        return squares @ (0.5 / abs(self.eigenvalues[curved]))


def objective(sample: Sequence[Draws], transports: Sequence[Transport]) -> Callable[[Array], float]:
    """The gain in log-likelihood at other estimates, by the same random numbers."""

    def gain(vector: Array) -> float:
        total = 0.0
        try:
            for draws in sample:
                moved = draws.moved(transports[draws.batch.index], vector)
                possible = np.isfinite(draws.log_marginals)
                total += (moved.log_marginals - draws.log_marginals)[possible].sum()
        except np.linalg.LinAlgError:  # at a variance of 0, where the data pin the subjects
            return -np.inf
        return total if total < np.inf else -np.inf

    return gain


def ascended(
    gain: Callable[[Array], float], vector: Array, free: Array, model: Quadratic, gradient: Array
) -> tuple[Array, float]:
    """By the least Levenberg–Marquardt damping that gains; or else the same vector, and 0."""
    previous = None
    for damping in _DAMPINGS:
        move = model.step(gradient, damping)
        if previous is not None and np.allclose(move, previous, rtol=0.3, atol=0):
            continue
        trial, previous = vector.copy(), move
        trial[free] += move
        if (gained := gain(trial)) > 0:
            return trial, gained
    return vector, 0.0
