"""The trust region: an ellipsoid that holds the probes and limits the step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.box import BoxStep, Flags, newton_in_box, times


def length(vectors: Array) -> Array:
    return np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class Region:
    """The points centre + axes·u with |u| ≤ 1. The first two have a row for each replicate."""

    centre: Array
    axes: Array
    scales: Array
    finest: Array  # stands in for |x| near zero, in judging what rounding hides
    lower: Array
    upper: Array

    @cached_property
    def extents(self) -> Array:
        """Along each coordinate."""
        return length(self.axes)[..., 0]

    @cached_property
    def extents_to_radii(self) -> Array:
        """Bounds are along the coordinates, so steps are solved in multiples of the extents."""
        return np.linalg.inv(self.axes / self.extents[..., None])

    @property
    def to_radii(self) -> Array:
        return self.extents_to_radii / self.extents[:, None]

    @property
    def sizes(self) -> Array:
        return np.maximum(self.scales, abs(self.centre))

    @property
    def long_axis(self) -> Array:
        """As a unit vector in radii."""
        relative = self.axes / self.sizes[..., None]
        return np.linalg.eigh(relative.mT @ relative)[1][..., -1]

    @property
    def shrinking(self) -> float:
        """The most in one round. A model of more unknowns takes more rounds to learn again."""
        return 0.6 ** min(1, (2 / len(self.scales)) ** 0.7)

    def newton(self, gradient: Array, hessian: Array, held: Flags | bool = False) -> BoxStep:
        """To the minimum within the bounds, in extents, of a quadratic that is given in radii."""
        change = self.extents_to_radii
        lower, upper = (
            np.where(held, 0, (side - self.centre) / self.extents)
            for side in (self.lower, self.upper)
        )
        return newton_in_box(
            -times(change.mT, gradient), change.mT @ hessian @ change, lower, upper
        )

    def radii_of(self, step: BoxStep) -> Array:
        return length(times(self.extents_to_radii, step.move))

    def after(self, step: BoxStep) -> Array:
        """Where it ends, which is exactly on a bound that it is pressed to."""
        inside = np.clip(self.centre + step.move * self.extents, self.lower, self.upper)
        return np.where(step.force == 0, inside, np.where(step.force < 0, self.lower, self.upper))
