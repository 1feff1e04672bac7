"""The first steps with one unknown, where every evaluation counts.

They are few enough to keep. A line through those near the root gives both the slope and the root,
so the steps of the search need not be thrown away as a burn-in.

References
----------
C. F. J. Wu (1985), "Efficient Sequential Designs with Binary Data", Journal of the American
Statistical Association 80, which takes each point from a curve fitted to all the earlier ones.
"""

from dataclasses import dataclass

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.search.scales import scales_of

_FIRST_MOVE = 0.1  # of the scale
_TOWARDS_ZERO = 0.7  # the most of the way there that one move goes,
_NEAR_ZERO = 0.03  # until x is this share of x0
_EXPANSION = 2.0  # of the moves, until the values have had both signs and show a slope


@dataclass(frozen=True)
class Line:
    """A weighted least-squares line for each replicate. Arrays have one row for each."""

    centre: Array
    height: Array  # at the centre
    slope: Array  # positive where the values fall
    slope_error: Array
    weights: Array  # of the points, adding up to 1
    residuals: Array

    @property
    def root(self) -> Array:
        """Nearer to the centre than the line's own, as far as the slope is in doubt."""
        slope = np.maximum(self.slope, 0)
        distance = self.height * slope / (slope**2 + self.slope_error**2)
        return self.centre + np.where(np.isfinite(distance), distance, 0)


class LocalFit:
    STEPS = 256  # by then the usual burn-in covers the search
    SEARCH_STEPS = 24

    def __init__(self, x0: Array, bounds: tuple[Array, Array] | None) -> None:
        self.x = np.zeros((len(x0), self.STEPS))
        self.values = np.zeros_like(self.x)
        self.count = 0
        self.slowed = np.zeros(x0.shape, bool)  # whether the search has lately been wary of zero
        lower, upper = bounds or (np.full(1, -np.inf), np.full(1, np.inf))
        self.reach = np.full_like(x0, _FIRST_MOVE * scales_of(x0[0], lower, upper)[0])
        self.wary_of_zero = bool(lower[0] < 0 < upper[0])

    def add(self, x: Array, value: Array) -> None:
        self.x[:, self.count] = x[:, 0]
        self.values[:, self.count] = value[:, 0]
        self.count += 1

    def line_near(self, point: Array) -> Line:
        """Points count less beyond twice the median distance from `point`."""
        x = self.x[:, : self.count]
        values = self.values[:, : self.count]
        distances = abs(x - point)
        middle = self.count // 2
        bandwidth = 2 * np.partition(distances, middle, axis=1)[:, middle, None]
        weights = np.where(distances > 0, 1 / (1 + (distances / bandwidth) ** 4) ** 2, 1.0)
        weights /= weights.sum(axis=1, keepdims=True)

        def mean(terms: Array) -> Array:
            return (weights * terms).sum(axis=1, keepdims=True)

        centre = point + mean(x - point)
        height = mean(values)
        variance = mean((x - centre) ** 2)
        slope = -mean((x - centre) * (values - height)) / variance
        residuals = values - height + slope * (x - centre)
        degrees = np.maximum(1 / mean(weights) - 2, 0.5)
        slope_error = np.sqrt(mean(residuals**2) / variance / degrees)
        return Line(centre, height, slope, slope_error, weights, residuals)

    def search(self, rate: float) -> tuple[Array, Array, float]:
        """The gain, the reach and the rate for the step from the latest point."""
        latest = self.count - 1
        values = self.values[:, : self.count]
        line = self.line_near(self.x[:, latest, None])
        if latest:
            moves = abs(np.diff(self.x[:, max(latest - 3, 0) : self.count])).max(axis=1)[:, None]
            self.reach = np.where((moves > 0) & ~self.slowed, _EXPANSION * moves, self.reach)
        size = np.sqrt((line.weights * values**2).sum(axis=1, keepdims=True))
        rate = min(0.7, 2 * rate)
        expanding = self.reach / (rate * size)
        fitted = 1 / (abs(line.slope) + 0.5 * line.slope_error)
        gain = np.fmin(fitted, expanding) if self.count > 2 else expanding
        return np.where(np.isfinite(gain), gain, 0.0), self.reach, rate

    def wary(self, reach: Array) -> Array:
        """Many simulators fail at a change of sign, so the search creeps up on zero first."""
        x, value = self.x[:, self.count - 1, None], self.values[:, self.count - 1, None]
        first = self.x[:, :1]
        nearing = (x * value < 0) & (x * first > 0) & (abs(x) > _NEAR_ZERO * abs(first))
        limit = _TOWARDS_ZERO * abs(x)
        self.slowed = nearing & (limit < reach) & self.wary_of_zero
        return np.where(self.slowed, limit, reach)

    def root(self, start: Array) -> tuple[Array, Array]:
        """The root of the line near itself, and its variance by the sandwich formula."""
        root = start
        for _ in range(3):
            line = self.line_near(root)
            root = line.root
        count = 1 / np.sum(line.weights**2, axis=1, keepdims=True)
        of_height = np.sum((line.weights * line.residuals) ** 2, axis=1, keepdims=True)
        of_slope = ((root - line.centre) * line.slope_error) ** 2
        variance = (of_height * count / (count - 2) + of_slope) / line.slope**2
        return root, np.where((count > 2) & (line.slope > 0), variance, np.inf)
