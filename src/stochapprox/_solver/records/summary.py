"""What the steps after the burn-in come to."""

from dataclasses import dataclass

import numpy as np

from stochapprox._arguments import Array

_CHANCE_SKEWNESS = 10  # ÷ √count: four standard errors of a normal sample's skewness
_FEWEST_FOR_SKEWNESS = 100
_SETTLING = 10  # relaxation times


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Arrays have shape (replicates, size). H is the oracle's value."""

    burn_in: int
    count: int
    average: Array
    mean_x: Array  # of the iterates
    mean_aim: Array  # of the points z aimed at. With a given step size, z is the iterate itself
    variance: Array  # of the iterates
    scaling: Array  # random scaling's V, for z
    lag: Array | float = 0.0  # added to the half-width, where `average` is not the mean of z
    bias: Array | float = 0.0  # of `average`, estimated
    early_square_move: Array  # its mean over the oldest segment
    late_square_move: Array  # and over a recent one
    relaxations: Array  # how many times the iterates forgot their past
    mean_value: Array
    mean_square_value: Array
    mean_cubed_value: Array
    first_value: Array  # the largest |H| of the first steps, or the first that was not zero
    recent_value: Array  # and of the last few steps
    last_nonzero: Array  # the latest |H| that was not zero, after the first step
    slope_score: Array  # in standard errors, of H's regression on its own coordinate
    curvature_score: Array
    exact: Array | bool = False  # where `average` is known on other grounds than these statistics
    undecided: Array | bool = False  # where it is a bound, which may or may not be the minimum

    @property
    def has_mixed(self) -> Array:
        """Whether the iterates wander around the root, and no longer only approach it."""
        return self.relaxations > _SETTLING

    @property
    def skew(self) -> Array:
        """|ΣH³| ÷ (ΣH²)^1.5, less what chance gives. It is near 1 if one value outweighs all."""
        skewness = np.nan_to_num(abs(self.mean_cubed_value) / self.mean_square_value**1.5, posinf=0)
        beyond_chance = skewness / np.sqrt(self.count) - _CHANCE_SKEWNESS / self.count
        return np.maximum(beyond_chance, 0) * (self.count >= _FEWEST_FOR_SKEWNESS)

    @property
    def mean_score(self) -> Array:
        """The mean of H, in the standard errors that independent values would give it."""
        return self.mean_value * np.sqrt(self.count / self.mean_square_value)

    @property
    def score_at_average(self) -> Array:
        """The same for the line of H on x, at `average`."""
        distance = np.nan_to_num(
            (self.average - self.mean_x) / np.sqrt(self.variance), posinf=0, neginf=0
        )
        along = np.nan_to_num(np.minimum(self.slope_score, 0), neginf=0) * distance
        return np.asarray((self.mean_score + along) / np.hypot(1, distance))
