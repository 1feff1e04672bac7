"""The one scheme of finite differences: central ones, on a stencil of n² + n + 1 points."""

from functools import cache

import numpy as np

from stochapprox._arguments import Array


@cache
def stencil(size: int) -> Array:
    """The centre, and a step each way along every axis and every sum of two; a row for each."""
    axes = np.eye(size)
    first, second = np.tril_indices(size, -1)
    moves = np.concatenate([axes, axes[first] + axes[second]])
    return np.concatenate([np.zeros((1, size)), moves, -moves])


def gradient_and_hessian(values: Array, size: int) -> tuple[Array, Array]:
    """In units of the steps, from values along a first axis that follows the `stencil`.

    Shapes are (size, ...) and (size, size, ...). Both are 0 where any value is not finite.
    """
    changes = values[1:] - values[0]
    changes[:, ~np.isfinite(changes.sum(axis=0))] = 0
    forward, backward = np.split(changes, 2)
    bends = forward + backward
    hessian = np.empty((size, size, *values.shape[1:]))
    axes = np.arange(size)
    first, second = _pairs(size)
    hessian[axes, axes] = bends[:size]
    hessian[first, second] = hessian[second, first] = (
        bends[size:] - bends[first] - bends[second]
    ) / 2
    return (forward[:size] - backward[:size]) / 2, hessian


@cache
def _pairs(size: int) -> tuple[Array, ...]:
    return np.tril_indices(size, -1)
