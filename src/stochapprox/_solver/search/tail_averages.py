"""The longest average of recent iterates that does not lag behind them."""

import numpy as np

from stochapprox._arguments import Array

# Average j weights step k by about k to this power, and so spans 1/(power + 1) of the run.
_POWERS = np.array([2.0, 5.0, 11.0, 23.0, 47.0])[:, None, None]
_SETTLED = 2.5  # relaxation times within an average's span. A random walk has 1, and a drift fewer
_WANDERING = 0.6  # enough, where the moves are known to be mostly noise


class TailAverages:
    """Polynomial-decay averages.

    References
    ----------
    O. Shamir and T. Zhang (2013), "Stochastic Gradient Descent for Non-smooth Optimization:
    Convergence Results and Optimal Averaging Schemes", arXiv:1212.1824.
    """

    def __init__(self, x0: Array) -> None:
        self.latest = x0
        self.means = np.tile(x0, (len(_POWERS), 1, 1))
        self.variances = np.zeros_like(self.means)
        self.square_moves = np.zeros_like(self.means)
        self.weights = np.ones_like(_POWERS)  # of the latest iterate

    def add(self, step: int, x: Array) -> None:
        self.weights = (_POWERS + 1) / (step + _POWERS)
        gaps = x - self.means
        self.means += self.weights * gaps
        self.variances += self.weights * (gaps * gaps - self.variances)
        self.square_moves += self.weights * (np.square(x - self.latest) - self.square_moves)
        self.latest = x

    def restart(self, rows: Array, x: Array) -> None:
        self.latest = np.where(rows, x, self.latest)
        self.means = np.where(rows, x, self.means)
        self.variances = np.where(rows, 0, self.variances)
        self.square_moves = np.where(rows, 0, self.square_moves)

    def relaxations(self, units: Array) -> Array:
        """Within each average's span, with shape (averages, replicates, 1)."""
        moves = (self.square_moves / units**2).sum(axis=2, keepdims=True)
        variances = (self.variances / units**2).sum(axis=2, keepdims=True)
        return np.nan_to_num(moves / (2 * self.weights * variances))

    def fewest_relaxations(self, pinned: Array) -> Array:
        """Of any free coordinate that moves, within the longest span. Shape (replicates, 1)."""
        each = self.square_moves[0] / (2 * self.weights[0] * self.variances[0])
        return np.nan_to_num(np.fmin.reduce(np.where(pinned, np.nan, each), axis=1, keepdims=True))

    def best(self, units: Array, only_noise: Array) -> Array:
        """If none has settled, that is the latest iterate."""
        best = self.latest
        least = np.where(only_noise, _WANDERING, _SETTLED)
        for mean, relaxations in zip(self.means[::-1], self.relaxations(units)[::-1], strict=True):
            best = np.where(relaxations > least, mean, best)
        return best
