"""Weighted draws of some subjects' random effects.

With draws ηₘ from a proposal q, a subject's likelihood is

    p(y) = ∫ p(y | η) N(η; 0, I) dη ≈ meanₘ p(y | ηₘ) N(ηₘ; 0, I) / q(ηₘ)

and the terms of that mean weight the draws. See Pinheiro and Bates (1995), "Approximations to the
log-likelihood function in the nonlinear mixed-effects model", Journal of Computational and
Graphical Statistics 4.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.population import Cohort
from stochapprox.em._mixed_effects.sampling.nodes import log_normal_density, log_sum_exp
from stochapprox.em._mixed_effects.sampling.transport import Transport


class SubjectBatch(NamedTuple):
    """Subjects of one cohort that have the same kind of proposal."""

    number: int  # of the cohort
    members: Array  # their positions in it
    cohort: Cohort  # of them alone


@dataclass
class Draws:
    """Shapes are (subjects, dimension, draws) for `points`, and (subjects, draws) for the rest."""

    batch: SubjectBatch
    vector: Array
    points: Array  # η
    log_rule: Array  # each point's weight in an integral over η
    log_control: Array  # that rule's estimate of log 1, for each subject

    @cached_property
    def latent(self) -> Array:
        return self.batch.cohort.latent(self.vector, self.points)

    @cached_property
    def log_likelihoods(self) -> Array:
        """log p(y | η). Whoever computes them anyway may set them."""
        effects, _, errors = self.batch.cohort.structure.split(self.vector)
        return self.batch.cohort.log_likelihoods(effects, errors, self.latent)

    @cached_property
    def _log_terms(self) -> Array:
        return self.log_likelihoods + log_normal_density(self.points) + self.log_rule

    @cached_property
    def log_marginals(self) -> Array:
        return log_sum_exp(self._log_terms)

    @cached_property
    def weights(self) -> Array:
        """They add up to 1. If no draw is possible, they are equal."""
        weights = np.exp(self._log_terms - self.log_marginals[:, None])
        return np.nan_to_num(weights, copy=False, nan=1 / weights.shape[1])

    def moved(self, transport: Transport, vector: Array) -> "Draws":
        """The same random numbers at other estimates, so that differences see no noise."""
        matrix, shifts = transport.to(self.batch.cohort, vector)
        log_rule = self.log_rule + np.linalg.slogdet(matrix).logabsdet
        return replace(self, vector=vector, points=matrix @ self.points + shifts, log_rule=log_rule)

    def resampled(self, count: int, rng: Generator) -> "Draws":
        """So many draws of equal weight, by systematic resampling."""
        marks = (np.arange(count) + rng.random((len(self.points), 1))) / count
        totals = self.weights.cumsum(axis=1)[:, :-1, None]
        chosen = (totals < marks[:, None]).sum(axis=1)
        points = np.take_along_axis(self.points, chosen[:, None], axis=2)
        own = np.take_along_axis(self.log_likelihoods, chosen, axis=1)
        log_rule = -np.where(own > -np.inf, own, 0) - log_normal_density(points) - np.log(count)
        fewer = replace(self, points=points, log_rule=log_rule)
        fewer.log_likelihoods = own
        return fewer
