"""Directions in which rows agree: a component's, to tell the user, and all the data's, for BIC."""

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture.m_step import ROUNDING_MARGIN, m_step
from stochapprox.em._gaussian_mixture.objective import MixtureObjective
from stochapprox.em._gaussian_mixture.parameters import Components, diagonals, free_parameters

# Variances, over the least that the objective allows:
_TIED = 1.25  # a component's rows are tied in a direction where its variance is below this,
_SPIKE = 100  # and it has collapsed if the data's is above this
CONSTANT = 1.01  # the data does not vary where its own is below this


def flat_directions(covariance: Array, least: Array, ratio: float) -> Array:
    """Columns v with vᵀ least v = 1, along which the variance is below `ratio`."""
    try:  # the usual case needs no eigenvalues
        np.linalg.cholesky(covariance - ratio * least)
        return covariance[:, :0]
    except np.linalg.LinAlgError:
        whitener = np.linalg.inv(np.linalg.cholesky(least))
        variances, axes = np.linalg.eigh(whitener @ covariance @ whitener.T)
        return whitener.T @ axes[:, variances < ratio]


def collapsed(components: Components, objective: MixtureObjective) -> Array:
    """Whether each component's rows agree in a direction in which the data vary."""
    weights, means, covariances = components
    # The covariances that the M-step would give if each component's rows were all the same.
    least = m_step(weights, 0 * means, 0 * covariances, means, objective).covariances
    total = components.total_covariance()
    if not components.has_matrices:
        spikes = (covariances < _TIED * least) & (total > _SPIKE * least)
        return np.asarray(spikes.any(axis=(1, 2)))
    least += ROUNDING_MARGIN * (covariances * np.eye(len(total)))
    flats = [flat_directions(*pair, _TIED) for pair in zip(covariances, least, strict=True)]
    return np.array(
        [bool(v.size and np.linalg.eigvalsh(v.T @ total @ v)[-1] > _SPIKE) for v in flats]
    )


def charged_parameters(components: Components, objective: MixtureObjective, size: int) -> int:
    """Those of a mixture of that size, in the directions in which these components' data vary.

    A column that is constant, or follows from the others, leaves nothing to fit. The plain
    likelihood counts it all the same, as scikit-learn does.
    """
    features = components.means.shape[1]
    if objective.prior_weight:
        features = max(features - _constant_directions(components, objective), 1)
    return free_parameters(objective.covariance_type, size, features)


def _constant_directions(components: Components, objective: MixtureObjective) -> int:
    """How many there are in which the whole data does not vary."""
    total = components.total_covariance()
    floors = objective.floor + ROUNDING_MARGIN * diagonals(total)
    if not components.has_matrices:
        return int((total < CONSTANT * floors).sum())
    return flat_directions(total, np.diag(floors), CONSTANT).shape[1]
