"""A random rule for integrals over a nearly normal density, with no bias.

Its points come in *frames*: ± each axis of a random rotation, at one radius. A frame is exact on
its sphere for polynomials up to degree 3, in any dimension. See Genz and Monahan (1998),
"Stochastic integration rules for infinite regions", SIAM Journal on Scientific Computing 19. The
radii are evenly spaced quantiles, shifted at random, of a law with a heavier tail than a normal's.

Arrays of points have shape (..., dimension, draws).
"""

import math
from functools import cache

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array

_KNEE = 0.5  # a radius is this times the softplus of a logistic variable
_EDGE = 1e-9  # keeps a logit finite


@cache
def _radial_law(dimension: int) -> tuple[float, float, float]:
    """That variable's centre and scale, and the logarithm of the unit sphere's area.

    A normal's radius has a median near √(d − ⅔), and a logistic scale near 0.4. These are wider on
    both sides, so that the weights fade at both ends, where even spacing is then very accurate.
    """
    centre = math.log(math.expm1(1.05 * math.sqrt(dimension - 0.6) / _KNEE))
    area = math.log(2) + dimension / 2 * math.log(math.pi) - math.lgamma(dimension / 2)
    return centre, (0.5 + 0.3 / dimension) / _KNEE, area


def _log_density(radii: Array, logits: Array, dimension: int) -> Array:
    _, scale, area = _radial_law(dimension)
    of_logits = -abs(logits) - 2 * np.log1p(np.exp(-abs(logits)))
    stretch = -_KNEE * scale * np.expm1(-radii / _KNEE)
    return of_logits - np.log(stretch) - (dimension - 1) * np.log(radii) - area


def log_density(points: Array) -> Array:
    dimension = points.shape[-2]
    centre, scale, _ = _radial_law(dimension)
    radii = np.sqrt(_squares(points)) + _EDGE
    logits = (radii / _KNEE + np.log(-np.expm1(-radii / _KNEE)) - centre) / scale
    return _log_density(radii, logits, dimension)


def drawn(
    sets: tuple[int, ...], dimension: int, frames: int, rng: Generator
) -> tuple[Array, Array]:
    """So many independent sets of points, and their log densities."""
    centre, scale, _ = _radial_law(dimension)
    shares = (np.arange(frames) + rng.uniform(_EDGE, 1 - _EDGE, (*sets, 1))) / frames
    logits = np.log(shares / (1 - shares))
    radii = _KNEE * np.logaddexp(0, centre + scale * logits)

    axes = rng.standard_normal((dimension, dimension, *radii.shape))
    for index, axis in enumerate(axes):  # Gram–Schmidt, which is faster than a QR of each
        axis /= np.sqrt(np.square(axis).sum(axis=0))
        axes[index + 1 :] -= (axes[index + 1 :] * axis).sum(axis=1, keepdims=True) * axis
    half = np.moveaxis(axes * radii, (1, 0), (-3, -2)).reshape(*sets, dimension, -1)
    densities = np.tile(_log_density(radii, logits, dimension), 2 * dimension)
    return np.concatenate([half, -half], axis=-1), densities


def _squares(points: Array) -> Array:
    return np.einsum("...ad,...ad->...d", points, points)


def log_normal_density(points: Array) -> Array:
    return -(_squares(points) + points.shape[-2] * np.log(2 * np.pi)) / 2


def log_sum_exp(logs: Array, axis: int = -1) -> Array:
    """SciPy's `logsumexp` takes 5 to 15 times as long."""
    maxima = np.maximum(logs.max(axis, keepdims=True), np.finfo(float).min)  # even if all are −∞
    return maxima.squeeze(axis) + np.log(np.exp(logs - maxima).sum(axis))
