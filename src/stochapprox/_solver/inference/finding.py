"""What every kind of evidence comes to, and the one level that all its tests follow from."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from stochapprox._arguments import Array
from stochapprox._solver.inference.random_scaling import critical_value
from stochapprox._solver.status import Status, Statuses

CHANCE = 1e-3  # that noise alone passes a test, or that a right answer fails one


def standard_errors(tests: int = 1) -> float:
    """What the largest of so many normal scores exceeds with that chance."""
    return -NormalDist().inv_cdf(CHANCE / tests)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Arrays have a row for each replicate, and but for `statuses` a column for each unknown.

    The interval reaches quantile × `spread` + `margin` from the `average`. The quantile is
    Student's with those `degrees` of freedom, or where they are 0, that of random scaling.
    """

    burn_in: int
    average: Array
    spread: Array
    margin: Array
    degrees: Array
    statuses: Statuses

    def half_width(self, level: float) -> Array:
        from scipy.special import stdtrit

        quantile = stdtrit(self.degrees, (1 + level) / 2)
        if not self.degrees.all():
            quantile = np.where(self.degrees == 0, critical_value(level), quantile)
        return quantile * self.spread + self.margin

    def unless(self, rows: ArrayLike, status: Status) -> "Finding":
        """With `status` in those of these replicates that had converged."""
        fails = np.logical_and(rows, self.statuses == Status.CONVERGED)
        return replace(self, statuses=np.where(fails, status.value, self.statuses))


def sandwich(influences: Array) -> tuple[Array, Array]:
    """The standard error of a sum of independent parts, along axis 1, and its degrees of freedom.

    Those are Satterthwaite's, so they are few if a few parts outweigh the rest.
    """
    largest = abs(influences).max(axis=1) + np.finfo(float).tiny
    squares = np.square(influences / largest[:, None])
    total = squares.sum(axis=1)
    degrees = np.fmin(3 * total**2 / np.square(squares).sum(axis=1), influences.shape[1])
    return largest * np.sqrt(total), np.maximum(degrees, 1)
