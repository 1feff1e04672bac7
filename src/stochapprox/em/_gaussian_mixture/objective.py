"""What every stage of a fit maximises. For n rows it is n times

    J = meanᵢ log Σₖ πₖ N(xᵢ; μₖ, Σₖ) exp(−½ tr Σₖ⁻¹R)  −  (ν / n) Σₖ KL(N(0, Ψ) ‖ N(0, Σₖ))

The first term is the rounded likelihood. A value that was recorded in steps of δ lies anywhere in
an interval of that width, which has the variance R = δ² / 12. A component's log density, averaged
over a row's intervals, is its value at the row less ½ tr Σₖ⁻¹R. So by Jensen's inequality the term
bounds the log probability of the recorded values, less log δ, and no spike can raise it further.

The second is the conjugate prior of Fraley and Raftery (2007), "Bayesian regularization for normal
mixture estimation and model-based clustering", Journal of Classification 24: each component also
sees ν rows with the covariance Ψ. It keeps a component from shrinking onto a few rows.

A number as `reg_covar` drops both, and leaves scikit-learn's EM.
"""

import math
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture.parameters import (
    MATRIX_TYPES,
    diagonal,
    diagonals,
)

PRIOR_ROWS = 0.005  # ν: so few that a sound component is all but the likelihood's own


class MixtureObjective(NamedTuple):
    floor: Array  # (d,), added to every variance: R, or `reg_covar`
    rounding: Array  # (d,): R, or zeros
    prior_weight: float  # ν / n
    prior_scale: Array  # Ψ, shape (d, d) or (1, d)
    prior_log_determinant: float
    tied: bool
    spherical: bool

    @staticmethod
    def rounded(
        covariance_type: str, floor: Array, prior_scale: Array, rows: float
    ) -> "MixtureObjective":
        if covariance_type not in MATRIX_TYPES:
            prior_scale = diagonals(prior_scale)[None].copy()
        if len(prior_scale) > 1:
            log_determinant = np.linalg.slogdet(prior_scale).logabsdet
        else:
            log_determinant = np.log(prior_scale).sum()
        forms = covariance_type == "tied", covariance_type == "spherical"
        return MixtureObjective(
            floor, floor, PRIOR_ROWS / rows, prior_scale, float(log_determinant), *forms
        )

    @staticmethod
    def plain(covariance_type: str, floor: Array, variances: Array) -> "MixtureObjective":
        """The likelihood. `variances` are only for a component that has lost all its rows."""
        scale = diagonal(variances, covariance_type in MATRIX_TYPES)
        forms = covariance_type == "tied", covariance_type == "spherical"
        return MixtureObjective(floor, np.zeros_like(floor), 0.0, scale, 0.0, *forms)

    @property
    def has_matrices(self) -> bool:
        return len(self.prior_scale) > 1

    @property
    def covariance_type(self) -> str:
        if self.tied or self.spherical:
            return "tied" if self.tied else "spherical"
        return "full" if self.has_matrices else "diag"

    def without_prior(self) -> "MixtureObjective":
        return self._replace(prior_weight=0.0)


def bic(log_likelihood: float, parameters: int, rows: float) -> float:
    """From the mean rounded log-likelihood. As in Fraley and Raftery, without the prior."""
    return parameters * math.log(rows) - 2 * rows * log_likelihood
