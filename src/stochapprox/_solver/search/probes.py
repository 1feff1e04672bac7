"""The function's values around the search's centre, as rows for a regression.

A probe is four points: a pair at the full radius and a pair further in, each on both sides of the
centre. Under common random numbers they share a seed. The regression takes their four orthogonal
contrasts, since a shared seed cancels noise in three of them and not in the fourth.
"""

from dataclasses import dataclass

import numpy as np

from stochapprox._arguments import Array

OUTER, INNER, BEND, LEVEL = range(4)
CONTRASTS = np.array([[1, -1, 0, 0], [0, 0, 1, -1], [1, 1, -1, -1], [1, 1, 1, 1]], float)
CONTRASTS /= np.linalg.norm(CONTRASTS, axis=1, keepdims=True)
_CUT_OFF = 3  # times the window, beyond which even a huge value must have no say


@dataclass(frozen=True)
class Probes:
    points: Array  # (replicates, probes, 4, size)
    means: Array  # (replicates, probes, 4), of the values at each point
    counts: Array  # (probes,), of those values

    @staticmethod
    def none(replicates: int, size: int) -> "Probes":
        return Probes(np.zeros((replicates, 0, 4, size)), np.zeros((replicates, 0, 4)), np.zeros(0))

    def extended(self, points: Array, means: Array, count: int, most: int) -> "Probes":
        """With these added, and only the latest `most` kept."""
        return Probes(
            np.concatenate([self.points, points], axis=1)[:, -most:],
            np.concatenate([self.means, means], axis=1)[:, -most:],
            np.append(self.counts, [count] * points.shape[1])[-most:],
        )


def nearness(offsets: Array, window: float) -> Array:
    """From 1 to 0 for each contrast, by the furthest of its points. Shape (replicates, 4, probes).

    `offsets` are the points' from the centre, in radii. One at `window` radii counts an eighth.
    """
    squares = np.einsum("rpki,rpki->krp", offsets, offsets) / window**2
    outer, inner = np.maximum(squares[::2], squares[1::2])
    both = np.maximum(outer, inner)
    furthest = np.stack([outer, inner, both, both], axis=1)
    return np.where(furthest < _CUT_OFF**2, (1 + furthest * furthest) ** -3, 0)
