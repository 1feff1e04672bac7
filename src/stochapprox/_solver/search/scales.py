"""The size of each unknown, as far as the start shows it."""

import numpy as np

from stochapprox._arguments import Array

_SAME_UNITS = 30  # coordinates within this factor of their median are taken to share a unit


def shows_scale(x0: Array) -> Array:
    """A start of zero, or zero but for rounding, tells nothing about the units."""
    return abs(x0) > 1e-14


def scales_of(x0: Array, lower: Array, upper: Array) -> Array:
    """For one start. Bounds can only make a scale smaller, so a wide one changes nothing."""
    sizes, known = abs(x0), shows_scale(x0)
    typical = np.exp(np.median(np.log(sizes[known]))) if known.any() else 1.0
    apart = known & ((sizes > _SAME_UNITS * typical) | (sizes < typical / _SAME_UNITS))
    return np.minimum(np.where(apart, sizes, typical), upper - lower)
