"""The best point that fresh values have confirmed, which every new centre must stand up to."""

import math

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.box import Flags

_NOISE_MEMORY = 0.92
_ROUNDING = 4  # of a value, in its last place


class Incumbent:
    """Arrays have a row for each replicate.

    Attributes
    ----------
    point : ndarray
    answer : ndarray
        The latest centre, unless it seemed worse than `point`. It has had more draws to learn from.
    start_is_best : ndarray
        Whether the start has never been beaten, and the latest centre was clearly worse.
    noise : ndarray
        The variance of repeated values at one point, which no misfit of a model inflates.
    """

    def __init__(self, x0: Array, clearly: float) -> None:
        """A centre is worse if it is higher by `clearly` standard errors."""
        self.point = self.answer = x0
        self.clearly = clearly
        self.promoted = self.start_is_best = np.zeros((len(x0), 1), bool)
        zeros = np.zeros((len(x0), 1))
        self.trials, self.age = 0, zeros
        self.mean, self.count = zeros, zeros  # of its values
        self.scatter, self.degrees = zeros, zeros
        self.excess, self.excess_variance = zeros, zeros  # of the centres' values over its own

    @property
    def noise(self) -> Array:
        return self.scatter / np.maximum(self.degrees, 1)

    def challenge(
        self, centre: Array, means: Array, scatters: Array, count: int, paired_noise: Array
    ) -> Flags:
        """Take `count` values at the centre and at the point. Return where the centre is worse.

        `means` and `scatters` have a column for each. The variance of a difference is at most
        `paired_noise`, which common random numbers can make far less than the noise.
        """
        theirs, own = means[:, :1], means[:, 1:]
        same = (centre == self.point).all(axis=1, keepdims=True)
        between = (own - self.mean) ** 2 * count * self.count / (count + self.count)
        between += same * (theirs - own) ** 2 * count / 2
        self.scatter = _NOISE_MEMORY * self.scatter + scatters.sum(axis=1, keepdims=True) + between
        self.degrees = _NOISE_MEMORY * self.degrees + 2 * (count - 1) + (self.count > 0) + same
        self.mean = self.mean + (own - self.mean) * count / (self.count + count)
        self.count = self.count + count

        # Student's tails, roughly, while the noise is known from few values.
        variance = np.fmin(2 * self.noise, paired_noise) * (1 + 2 / self.degrees) * count
        # Or, without noise, a point that was rounded luckily would beat every centre for ever.
        variance += np.square(_ROUNDING * np.spacing(own) * count)
        excess = np.where(same, 0, theirs - own) * count
        self.trials += 1
        self.age = self.age + 1
        memory = 1 - 2 / (self.age + 9)  # about the later half of the trials against this point
        self.excess = memory * self.excess + excess
        self.excess_variance = memory**2 * self.excess_variance + variance
        latest, lately = excess / np.sqrt(variance), self.excess / np.sqrt(self.excess_variance)
        worse: Flags = np.fmax(latest, lately) > self.clearly
        # The least of so many normal scores, so that the point does not drift by luck.
        better = ~worse & (np.fmin(latest, lately) < -math.sqrt(2 * math.log(2 + self.trials)))

        self.answer = np.where(better | ((latest < 2) & (lately < 1)), centre, self.point)
        self.promoted = self.promoted | better
        self.start_is_best = worse & ~self.promoted
        self.point = np.where(better, centre, self.point)
        self.mean = np.where(better, theirs, self.mean)
        self.count = np.where(better, count, self.count)
        self.age = np.where(worse | better, 0, self.age)
        self.excess = np.where(worse | better, 0, self.excess)
        self.excess_variance = np.where(worse | better, 0, self.excess_variance)
        return worse
