"""The way back for simultaneous perturbation, when its moves have led far uphill.

Where f grows much faster than a parabola, one long move makes the next one longer. This is the
"blocking" of such steps, at the points where a survey has evaluated f anyway.
"""

import numpy as np
from numpy.typing import NDArray

from stochapprox._arguments import Array
from stochapprox._solver.search.probe_radii import ProbeRadii

_NOISE_MARGIN = 5  # standard deviations
_RISE_MARGIN = 4  # rises over a probe. Iterates that have settled stay within about one


class Retreat:
    """For each replicate, the lowest point surveyed, and the probes that were in use there."""

    def __init__(self, x0: Array) -> None:
        self.point = x0
        self.level = np.full((len(x0), 1), np.inf)
        self.rise = np.zeros_like(self.level)
        self.radii = np.zeros_like(x0)
        self.used = np.zeros(self.level.shape, bool)  # whether the search has returned to it
        self.first_level = self.level
        self.latest = self.level  # the mean of f at the latest pair of probes

    def needed(
        self, x: Array, values: tuple[Array, Array], probes: ProbeRadii
    ) -> NDArray[np.bool_]:
        """Take two `values` of f at x. Both must agree, so that one wild value decides nothing."""
        low, high = np.minimum(*values), np.maximum(*values)
        margin = _NOISE_MARGIN * np.sqrt(probes.noise) + _RISE_MARGIN * self.rise
        climbed: NDArray[np.bool_] = low > self.level + margin
        lowest = high < self.level
        self.first_level = np.where(np.isinf(self.level), high, self.first_level)
        self.point = np.where(lowest, x, self.point)
        self.rise = np.where(lowest, probes.rise, self.rise)
        self.radii = np.where(lowest, probes.radii, self.radii)
        self.level = np.where(lowest, high, self.level)
        # Each retreat to one point narrows the probes again, and allows for a luckier draw there.
        self.radii = np.where(climbed & self.used, self.radii / 2, self.radii)
        self.rise = np.where(climbed & self.used, self.rise / 4, self.rise)
        self.level = self.level + climbed * np.sqrt(probes.noise)
        self.used = (self.used | climbed) & ~lowest
        return climbed

    def is_safe(self, probes: ProbeRadii) -> NDArray[np.bool_]:
        """Whether even the latest probes were not clearly above the start."""
        return self.latest <= self.first_level + _NOISE_MARGIN * np.sqrt(probes.noise)
