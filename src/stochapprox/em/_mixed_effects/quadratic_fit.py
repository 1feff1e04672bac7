"""A quadratic fit to each subject's log-likelihood, by finite differences."""

from collections.abc import Callable

import numpy as np

from stochapprox._arguments import Array

_CLIFF = 1e6  # a second difference, where a posterior's own is ¼. More would swamp the prior


class QuadraticFit:
    def __init__(self, dimension: int) -> None:
        self.identity = np.eye(dimension)
        # The centre, and a step each way along every axis and every sum of two axes.
        self.pairs = np.tril_indices(dimension, -1)
        first, second = self.pairs
        moves = np.concatenate([self.identity, self.identity[first] + self.identity[second]])
        self.stencil = np.concatenate([np.zeros((1, dimension)), moves, -moves]).T[..., None]

    def __call__(
        self, log_likelihoods: Callable[[Array], Array], centres: Array, steps: Array
    ) -> tuple[Array, Array]:
        """The gradient of each subject's log p(y | φ) at its centre, and minus its Hessian.

        Both are in units of the steps. The second has its negative eigenvalues set to zero.
        """
        dimension, subjects = centres.shape
        values = log_likelihoods(centres[:, None] + self.stencil * steps[:, None]).T
        differences = values[:, 1:] - values[:, :1]
        forward, backward = differences.reshape(subjects, 2, -1).swapaxes(0, 1)
        gradient = (forward - backward)[:, :dimension, None] / 2

        curvatures = -(forward + backward)
        on_axes = curvatures[:, :dimension]
        on_pairs = curvatures[:, dimension:]
        first, second = self.pairs
        information = on_axes[..., None] * self.identity
        # The lower triangle is all that `eigh` reads.
        information[:, first, second] = (on_pairs - on_axes[:, first] - on_axes[:, second]) / 2
        # By a cliff, or where the model is undefined, the step stands for the posterior's scale.
        undefined = ~(abs(curvatures) < _CLIFF).all(axis=1)
        information[undefined] = self.identity
        gradient[undefined] = 0
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        eigenvalues = np.maximum(eigenvalues, 0)
        return gradient, (eigenvectors * eigenvalues[:, None]) @ eigenvectors.mT
