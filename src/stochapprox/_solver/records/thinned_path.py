"""A few hundred evenly spaced moves, which show the direction that is slowest to settle.

Where the unknowns are nearly redundant, every coordinate can be pulled back many times over while
some combination of them has hardly left its start. Sums for each coordinate cannot see that.
"""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stochapprox._arguments import Array

MAX_UNKNOWNS = 1000  # the moves' memory grows as their square, and a verdict's time as their cube
_NEGLIGIBLE = 1e-13  # of a coordinate's square moves. A direction with less has no noise of its own
_NUMBERS_AT_ONCE = 1 << 17  # which fit the cache


class ThinnedPath:
    def __init__(self, x0: Array, first: int = 0) -> None:
        self.first = first  # the steps before x0
        self.spacing = 1
        self.moves: list[Array] = []  # each over `spacing` steps
        self.latest = x0

    @staticmethod
    def serves(size: int) -> bool:
        return 1 < size <= MAX_UNKNOWNS

    @staticmethod
    def most_kept(size: int) -> int:
        """Moves, which are then joined in pairs. At least 3/8 of these follow the burn-in."""
        return max(512, 6 * size)

    def add(self, x: Array, gains: Array | None) -> None:
        """Take the iterate of every `spacing`-th step.

        Separate `gains` for the coordinates blur a slow direction as they change, so they are
        divided out.
        """
        move = x - self.latest
        if gains is not None:
            move = np.where(gains > 0, move / gains, 0.0)
        self.moves.append(move)
        self.latest = x
        if len(self.moves) >= self.most_kept(x.shape[1]):
            self.moves = list(map(np.add, self.moves[::2], self.moves[1::2]))
            self.spacing *= 2

    def fewest_relaxations(self, burn_in: int, judged: NDArray[np.bool_]) -> Array:
        """For each replicate, the least Σ(move)² ÷ (2·variance) of any mix of `judged` coordinates.

        It is NaN if there are too few moves to judge by.
        """
        replicates, size = judged.shape
        kept = self.moves[math.ceil(max(burn_in - self.first, 0) / self.spacing) :]
        fewest = np.full(replicates, np.nan)
        if len(kept) < 2 * size:
            return fewest
        at_once = max(_NUMBERS_AT_ONCE // (len(kept) * size), 1)
        for first in range(0, replicates, at_once):
            rows = slice(first, first + at_once)
            if judged[rows].any():
                moves = np.array([move[rows] for move in kept])
                moves[:, ~judged[rows]] = 0
                fewest[rows] = 1 / (2 * _largest_variance(moves))
        return fewest / (1 - size / len(kept))  # choosing the mix uses up degrees of freedom


def _largest_variance(moves: Array) -> Array:
    """Of the path, along any direction in which the moves' squares add up to 1.

    That is a generalised eigenvalue. `moves` has shape (count, replicates, size).
    """
    count, _, size = moves.shape
    path = moves.copy()
    for earlier, later in pairwise(path):  # several times as fast as `cumsum` on this axis
        later += earlier
    path -= path.mean(axis=0)
    square_moves, covariance = _scatter(moves), _scatter(path) / count
    lengths = np.sqrt(np.diagonal(square_moves, axis1=1, axis2=2))
    lengths = np.where(lengths > 0, lengths, np.inf)
    units = lengths[:, :, None] * lengths[:, None, :]
    whiten = np.linalg.inv(np.linalg.cholesky(square_moves / units + _NEGLIGIBLE * np.eye(size)))
    variances, mixes = np.linalg.eigh(whiten @ (covariance / units) @ whiten.mT)
    slowest = (mixes[:, None, :, -1] @ whiten)[:, 0] / lengths
    # A gain that is still growing leaves most of the path at rest, which would hide its wandering.
    squares = np.square((moves * slowest).sum(axis=2))
    growth = squares[-count // 4 :].mean(axis=0) / squares.mean(axis=0)
    return variances[:, -1] * np.fmax(growth, 1)


def _scatter(vectors: Array) -> Array:
    """Σ v·vᵀ over the first axis, for each replicate."""
    return vectors.transpose(1, 2, 0) @ vectors.transpose(1, 0, 2)
