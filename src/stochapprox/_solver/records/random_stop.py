"""The random iterate that convergence bounds are about, without storing the path."""

import math

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._jit import jit


class RandomStop:
    """For each replicate, one iterate drawn in proportion to the weights.

    This is weighted reservoir sampling with jumps: an iterate that is chosen at total weight W
    stays until the total passes W/U, for a uniform U.

    References
    ----------
    S. Ghadimi and G. Lan (2013), "Stochastic First- and Zeroth-order Methods for Nonconvex
    Stochastic Programming", arXiv:1309.5549, which answers with such an iterate.
    """

    def __init__(self, x0: Array, rng: Generator) -> None:
        self.chosen = x0.copy()
        self.rng = rng
        self.expiries = np.zeros(len(x0))
        self.next_expiry = 0.0

    def renew(self, x: Array, total_weight: float) -> None:
        """Choose x in each replicate whose choice has expired."""
        uniforms = self.rng.random(np.count_nonzero(self.expiries < total_weight))
        self.next_expiry = jit(_renew)(self.chosen, self.expiries, x, total_weight, uniforms)


def _renew(chosen: Array, expiries: Array, x: Array, total: float, uniforms: Array) -> float:
    """For Numba. Returns the next expiry."""
    used = 0
    soonest = math.inf
    for row in range(len(x)):
        if expiries[row] < total:
            for i in range(x.shape[1]):
                chosen[row, i] = x[row, i]
            expiries[row] = total / (1 - uniforms[used])
            used += 1
        soonest = min(soonest, expiries[row])
    return soonest
