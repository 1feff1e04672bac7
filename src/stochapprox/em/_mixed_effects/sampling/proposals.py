"""Each subject's proposal for η: one piece, or a mixture if its posterior is far from normal.

A piece is the law of `nodes`, moved and stretched. A mixture gives an equal share of
the draws to the prior, to the single piece, and to pieces that EM on the weighted draws moves. See
Cappé, Douc, Guillin, Marin and Robert (2008), "Adaptive importance sampling in general mixture
classes", Statistics and Computing 18. The prior bounds the weights: see Hesterberg (1995),
"Weighted average importance sampling and defensive mixture distributions", Technometrics 37.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.sampling import nodes

LOCAL_PIECES = 6
PIECES = LOCAL_PIECES + 2
_FIRST_WIDTH = 0.7  # of a local piece, in units of the single one
_EM_STEPS = 2
_POWER = 0.6  # of the posterior, to which the local pieces are fitted


class Proposals:
    """Of one cohort. Along the second axis, piece 0 is the single one and the rest are local."""

    def __init__(self, subjects: int, dimension: int) -> None:
        self.dimension = dimension
        self.means = np.zeros((subjects, 1 + LOCAL_PIECES, dimension, 1))
        self.factors = np.tile(np.eye(dimension), (subjects, 1 + LOCAL_PIECES, 1, 1))
        self.is_mixture = np.zeros(subjects, bool)

    def draw(self, members: Array, frames: int, rng: Generator) -> tuple[Array, Array, Array]:
        """η, and each point's log weight in an integral over it, for members of one kind.

        Also the same rule's estimate of a normal's integral, which is truly 1, as a control.
        """
        log_count = np.log(2 * self.dimension * frames)
        if self.is_mixture[members[0]]:
            means, factors = self._pieces(members)
            unit, _ = nodes.drawn(means.shape[:2], self.dimension, frames // PIECES, rng)
            points = np.concatenate((means + factors @ unit).swapaxes(0, 1), axis=-1)
            log_rule = -self._mixture_density(members, points) - log_count
            return points, log_rule, np.zeros(len(members))
        unit, densities = nodes.drawn(members.shape, self.dimension, frames, rng)
        control = nodes.log_sum_exp(nodes.log_normal_density(unit) - densities) - log_count
        means, factors = self.means[members, 0], self.factors[members, 0]
        log_volumes = np.linalg.slogdet(factors).logabsdet[:, None]
        return means + factors @ unit, log_volumes - densities - log_count, control

    def log_density(self, members: Array, points: Array) -> Array:
        densities = _log_densities(self.means[members, :1], self.factors[members, :1], points)[:, 0]
        if (mixed := self.is_mixture[members]).any():
            densities[mixed] = self._mixture_density(members[mixed], points[mixed])
        return densities

    def _pieces(self, members: Array) -> tuple[Array, Array]:
        """With the prior as the last."""
        means, factors = self.means[members], self.factors[members]
        prior = np.broadcast_to(np.eye(self.dimension), factors[:, :1].shape)
        return np.concatenate([means, 0 * means[:, :1]], 1), np.concatenate([factors, prior], 1)

    def _mixture_density(self, members: Array, points: Array) -> Array:
        return nodes.log_sum_exp(_log_densities(*self._pieces(members), points), 1) - np.log(PIECES)

    @property
    def precision(self) -> Array:
        """The mean over the subjects of η's posterior precision, whose prior one is I."""
        whiteners = np.linalg.inv(self.factors[:, 0])
        return (whiteners.mT @ whiteners).mean(axis=0)

    def replace(self, members: Array, means: Array, factors: Array) -> None:
        """By single pieces."""
        self.means[members, 0], self.factors[members, 0] = means, factors
        self.is_mixture[members] = False

    def split(self, members: Array, rng: Generator) -> None:
        """Scatter local pieces over the single one."""
        means, factors = self.means[members, :1], self.factors[members, :1]
        offsets = rng.standard_normal(self.means[members, 1:].shape) / np.sqrt(self.dimension)
        self.means[members, 1:] = means + factors @ offsets
        self.factors[members, 1:] = _FIRST_WIDTH * factors
        self.is_mixture[members] = True

    def cover(self, members: Array, means: Array, factors: Array) -> None:
        """Put two local pieces on another peak. Those on earlier peaks move up, and so are kept."""
        for own, given in ((self.means, means), (self.factors, factors)):
            own[members, 1:] = np.roll(own[members, 1:], -2, axis=1)
            own[members, -2:] = given[:, None]

    def move(self, matrix: Array, shifts: Array) -> None:
        """By the map η → matrix @ η + the subject's shift."""
        self.means = matrix @ self.means + shifts[:, None]
        self.factors = matrix @ self.factors

    def reweight(self, matrix: Array, shifts: Array) -> None:
        """The same, for the part of each piece that is the data's. The prior's part stays."""
        pieces = np.nonzero((np.arange(1 + LOCAL_PIECES) == 0) | self.is_mixture[:, None])
        means, factors, back = self.means[pieces], self.factors[pieces], np.linalg.inv(matrix)
        whiteners = np.linalg.inv(factors)
        precision = whiteners.mT @ whiteners
        sizes, axes = np.linalg.eigh(precision)
        of_data = (axes * np.maximum(sizes - 1, 0)[:, None]) @ axes.mT
        pull = back.T @ (precision @ means + of_data @ back @ shifts[pieces[0]])
        sizes, axes = np.linalg.eigh(back.T @ of_data @ back + precision - of_data)
        self.factors[pieces] = factors = axes / np.sqrt(abs(sizes))[:, None]
        self.means[pieces] = factors @ (factors.mT @ pull)

    def refit(self, members: Array, points: Array, log_weights: Array, log_joints: Array) -> None:
        """To the posteriors that these draws and their normalised weights stand for.

        The local pieces are fitted to a power of the posterior, which takes them into its tails.
        """
        single = members, slice(0, 1)
        self.means[single], self.factors[single] = _matched(
            self.means[single], self.factors[single], points, np.exp(log_weights)[:, None]
        )
        if self.is_mixture[members[0]]:
            local = members, slice(1, None)
            flattened = np.where(
                log_joints > -np.inf, log_weights + (_POWER - 1) * log_joints, -np.inf
            )
            weights = np.exp(flattened - flattened.max(axis=1, keepdims=True))
            for _ in range(_EM_STEPS):
                means, factors = self.means[local], self.factors[local]
                logs = _log_densities(means, factors, points, nodes.log_normal_density)
                shares = np.exp(logs - nodes.log_sum_exp(logs, 1)[:, None]) * weights[:, None]
                self.means[local], self.factors[local] = _matched(means, factors, points, shares)


def _log_densities(
    means: Array, factors: Array, points: Array, law: Callable[[Array], Array] = nodes.log_density
) -> Array:
    """Shape (subjects, pieces, points)."""
    unit = np.linalg.inv(factors) @ (points[:, None] - means)
    return law(unit) - np.linalg.slogdet(factors).logabsdet[..., None]


def _matched(means: Array, factors: Array, points: Array, shares: Array) -> tuple[Array, Array]:
    """Pieces with their draws' moments. Few effective draws say little, and then change less.

    A piece that is far off sees only the edge of its posterior, and would narrow to a crawl. So its
    covariance is taken about the old mean.
    """
    shares = np.nan_to_num(shares / shares.sum(axis=2, keepdims=True))[:, :, None]
    effective = np.nan_to_num(1 / np.square(shares).sum(axis=3, keepdims=True), posinf=0)
    dimension = points.shape[1]
    trust = effective / (effective + dimension + 1)
    unit = np.linalg.inv(factors) @ (points[:, None] - means)  # in which thin pieces keep digits
    weighted = unit * shares
    covariance = trust * (weighted @ unit.mT) + (1 - trust) * np.eye(dimension)
    moves = weighted.sum(axis=3, keepdims=True)
    return means + factors @ moves, factors @ np.linalg.cholesky(covariance)
