"""How draws follow a change of the estimates.

Where the data pin a subject's latent values φ, its posterior stays put as the prior moves, so draws
should keep their φ. Where the data say little, the posterior moves with the prior, and they should
keep their η. Either choice is exact, but the wrong one is very noisy. These are the centred and the
non-centred forms of Papaspiliopoulos, Roberts and Sköld (2007), "A general framework for the
parametrization of hierarchical models", Statistical Science 22, here chosen for each direction.
"""

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.population import Cohort


class Transport:
    """Any move v of φ is Λ @ `to_standardised` @ v + `loose` @ `to_loose` @ v.

    The first part is taken up by η, which leaves the predictions alone. The second lies along the
    `loose` directions, and does change them.
    """

    def __init__(self, cohort: Cohort, vector: Array, pinned: Array, resolutions: Array) -> None:
        """The columns of `pinned` are directions of η. `resolutions` are the least moves of each
        φ that a subject's data can see, and keep the split sound where a variance is 0."""
        self.vector, self._pinned = vector, pinned
        _, self._root = cohort.prior(vector)
        widths = np.linalg.cholesky(self._root @ self._root.T + np.diag(resolutions**2))
        whitener = np.linalg.inv(widths)
        basis, _ = np.linalg.qr(whitener @ self._root @ pinned, mode="complete")
        held, loose = np.split(basis, [pinned.shape[1]], axis=1)
        self._held = held.T @ whitener  # what a draw keeps of its φ
        self.loose, self.to_loose = widths @ loose, loose.T @ whitener
        self.to_standardised = self._uptake(self._root)

    def _uptake(self, root: Array) -> Array:
        return self._pinned @ np.linalg.solve(self._held @ root @ self._pinned, self._held)

    def to(self, cohort: Cohort, vector: Array) -> tuple[Array, Array]:
        """The map of η, for any part of the cohort: a matrix, and each subject's shift."""
        (old_means, _), (means, root) = cohort.prior(self.vector), cohort.prior(vector)
        uptake = self._uptake(root)
        return np.eye(len(root)) + uptake @ (self._root - root), uptake @ (old_means - means)
