"""Means and covariances of (x, H) pairs, which can be pooled and discounted."""

from dataclasses import dataclass

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit


@dataclass
class Moments:
    """For each replicate, and each group of p coordinates: first p of x, and then p of H."""

    weight: Array  # (replicates,)
    mean: Array  # (replicates, groups, 2p)
    scatter: Array  # (replicates, groups, 2p, 2p): the weight times the covariance

    @staticmethod
    def empty(replicates: int, groups: int, group_size: int) -> "Moments":
        shape = replicates, groups, 2 * group_size
        return Moments(np.zeros(replicates), np.zeros(shape), np.zeros((*shape, 2 * group_size)))

    def add_samples(self, samples: Array) -> None:
        """They have shape (steps, 2, replicates × size): each step's x, and then its H."""
        jit(_add_samples)(self.weight, self.mean, self.scatter, samples)

    def absorb(self, newer: "Moments", discount: Array) -> None:
        """Multiply each replicate's weight by its discount, then add `newer` and empty it."""
        jit(_absorb)(
            self.weight, self.mean, self.scatter, newer.weight, newer.mean, newer.scatter, discount
        )
        newer.weight[:] = 0
        newer.mean[:] = 0
        newer.scatter[:] = 0

    @property
    def means(self) -> tuple[Array, Array]:
        """Of x and of H, each of shape (replicates, size)."""
        return _split(self.mean)

    @property
    def variances(self) -> tuple[Array, Array]:
        return _split(np.diagonal(self.scatter, axis1=2, axis2=3) / self.weight[:, None, None])


def _split(pairs: Array) -> tuple[Array, Array]:
    replicates, _, width = pairs.shape
    x = pairs[:, :, : width // 2]
    value = pairs[:, :, width // 2 :]
    return x.reshape(replicates, -1), value.reshape(replicates, -1)


def _add_samples(weight: Array, mean: Array, scatter: Array, samples: Array) -> None:
    """For Numba. Each group's samples are centred in a tile that stays in the cache."""
    steps = len(samples)
    replicates, groups, width = mean.shape
    half = width // 2
    tile = np.empty((steps, width))
    centre = np.empty(width)
    gap = np.empty(width)
    products = np.empty((width, width))
    for row in range(replicates):
        share = steps / (weight[row] + steps)
        for group in range(groups):
            first = (row * groups + group) * half
            centre[:] = 0
            # About the first sample, so that samples that are all equal have no scatter.
            for step in range(steps):
                for i in range(half):
                    tile[step, i] = samples[step, 0, first + i] - samples[0, 0, first + i]
                    tile[step, half + i] = samples[step, 1, first + i] - samples[0, 1, first + i]
                for i in range(width):
                    centre[i] += tile[step, i]
            np.dot(tile.T, tile, products)
            for i in range(width):
                centre[i] /= steps
                gap[i] = samples[0, i // half, first + i % half] + centre[i] - mean[row, group, i]
                mean[row, group, i] += share * gap[i]
            for i in range(width):
                for j in range(width):
                    within = products[i, j] - steps * centre[i] * centre[j]
                    scatter[row, group, i, j] += within + weight[row] * share * gap[i] * gap[j]
        weight[row] += steps


def _absorb(
    weight: Array,
    mean: Array,
    scatter: Array,
    new_weight: Array,
    new_mean: Array,
    new_scatter: Array,
    discount: Array,
) -> None:
    """For Numba."""
    replicates, groups, width = mean.shape
    gap = np.empty(width)
    for row in range(replicates):
        kept = weight[row] * discount[row]
        weight[row] = kept + new_weight[row]
        between = kept * new_weight[row] / weight[row]
        for group in range(groups):
            for i in range(width):
                gap[i] = mean[row, group, i] - new_mean[row, group, i]
                mean[row, group, i] = new_mean[row, group, i] + gap[i] * kept / weight[row]
            for i in range(width):
                for j in range(width):
                    old = scatter[row, group, i, j] * discount[row] + between * gap[i] * gap[j]
                    scatter[row, group, i, j] = new_scatter[row, group, i, j] + old
