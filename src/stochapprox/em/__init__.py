"""Expectation–maximisation as stochastic approximation on sufficient statistics."""

from stochapprox.em._finite_sum_em import ExactEM, MiniBatchEM, SpiderEM
from stochapprox.em._gaussian_mixture.estimator import GaussianMixture
from stochapprox.em._mixed_effects.covariates import Covariate
from stochapprox.em._mixed_effects.model import MixedEffects
from stochapprox.em._mixed_effects.outcomes import Outcome
from stochapprox.em._mixed_effects.result import MixedEffectsFit
from stochapprox.em._monte_carlo_em import ImportanceEM, MarkovChainEM, MonteCarloEM

__all__ = [
    "Covariate",
    "ExactEM",
    "GaussianMixture",
    "ImportanceEM",
    "MarkovChainEM",
    "MiniBatchEM",
    "MixedEffects",
    "MixedEffectsFit",
    "MonteCarloEM",
    "Outcome",
    "SpiderEM",
]
