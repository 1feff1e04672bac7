"""A mixture's weights, means and covariances, and scikit-learn's shapes for them."""

from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
MATRIX_TYPES = ("full", "tied")


class Components(NamedTuple):
    """Every covariance type has one covariance for each component: a matrix, or a diagonal."""

    weights: Array  # (K,)
    means: Array  # (K, d)
    covariances: Array  # (K, d, d), or (K, 1, d)

    @property
    def has_matrices(self) -> bool:
        return self.covariances.shape[1] > 1

    def take(self, indices: Array | list[int] | slice) -> "Components":
        return Components(self.weights[indices], self.means[indices], self.covariances[indices])

    def matrices(self) -> Array:
        """Shape (K, d, d), whatever the covariance type."""
        stack = self.covariances
        return stack if self.has_matrices else stack * np.eye(stack.shape[-1])

    def pooled_variances(self) -> Array:
        """Each column's, within the components."""
        return self.weights @ diagonals(self.covariances)

    def total_covariance(self) -> Array:
        shifts = self.means - self.weights @ self.means
        return np.tensordot(self.weights, self.covariances + outer(shifts, self.has_matrices), 1)


def outer(vectors: Array, matrices: bool) -> Array:
    """vvᵀ for each vector, or its diagonal as one row."""
    rows = vectors[..., None, :]
    return rows * (rows.mT if matrices else rows)


def diagonal(variances: Array, matrices: bool) -> Array:
    """The covariance that has these variances and no correlation."""
    return np.diag(variances) if matrices else variances[None].copy()


def diagonals(covariances: Array) -> Array:
    is_matrix = covariances.shape[-2] > 1
    return covariances.diagonal(axis1=-2, axis2=-1) if is_matrix else covariances[..., 0, :]


def free_parameters(covariance_type: str, components: int, features: int) -> int:
    in_matrix = features * (features + 1) // 2
    in_covariances = {
        "full": components * in_matrix,
        "tied": in_matrix,
        "diag": components * features,
        "spherical": components,
    }
    return (components - 1) + components * features + in_covariances[covariance_type]


def covariance_shape(covariance_type: str, components: int, features: int) -> tuple[int, ...]:
    """In scikit-learn."""
    return {
        "full": (components, features, features),
        "tied": (features, features),
        "diag": (components, features),
        "spherical": (components,),
    }[covariance_type]


def stacked(covariance_type: str, values: Array, components: int, features: int) -> Array:
    """From scikit-learn's shape to that of `Components`."""
    if covariance_type in MATRIX_TYPES:
        return np.broadcast_to(values, (components, features, features)).copy()
    return np.broadcast_to(values.reshape(components, 1, -1), (components, 1, features)).copy()


def unstacked(covariance_type: str, stack: Array) -> Array:
    """From the shape of `Components` to scikit-learn's."""
    forms = {"full": stack, "tied": stack[0], "diag": stack[:, 0], "spherical": stack[:, 0, 0]}
    return forms[covariance_type].copy()
