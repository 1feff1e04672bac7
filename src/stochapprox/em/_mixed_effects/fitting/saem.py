"""SAEM, from a rough start to near a maximum.

Each iteration simulates the latent values φ from their posteriors, by resampling the sampler's
draws. It then takes a step θ ← θ + γₖ (M(φ) − θ) towards the estimates M(φ) that those values would
give as data. See Delyon, Lavielle and Moulines (1999), "Convergence of a stochastic approximation
version of the EM algorithm", The Annals of Statistics 27. For the fixed effects and the errors, M
is one Newton step, as in Lange (1995), "A gradient algorithm locally equivalent to the EM
algorithm", Journal of the Royal Statistical Society B 57.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._solver.oracles import OracleState
from stochapprox._solver.schedules import Constant, Polynomial
from stochapprox.em._iterate import iterate
from stochapprox.em._mixed_effects.fitting.ascent import Quadratic, ascended, objective
from stochapprox.em._mixed_effects.fitting.derivatives import derivatives
from stochapprox.em._mixed_effects.fitting.scales import Resolutions, entry_scales, resolutions
from stochapprox.em._mixed_effects.fitting.start import OUT_OF_REACH
from stochapprox.em._mixed_effects.sampling import search
from stochapprox.em._mixed_effects.sampling.draws import Draws
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler
from stochapprox.em._mixed_effects.sampling.transport import Transport

_DRAWS = 16  # of each subject, from which
_SIMULATED_IN_ALL = 200  # so many over all subjects are kept, and at least two of each
_JUMPS = 2  # draws from the prior at each step, which free a subject from a false peak
_STEP = 0.03  # of the finite differences, in resolutions

# Simulated annealing: while the spreads stay wide, subjects can find their way from a poor start.
_VARIANCE_COOLING = 0.75  # the least part of a variance that an iteration keeps
_ERROR_CHANGES = (0.7, 1.5)  # the limits on the factor by which it changes an error

_ROUND = 4  # iterations
_MAX_ROUNDS = 40  # after these, Newton's method takes over anyway
_MIN_RISE = 2  # in log-likelihood over a round, for another one,
_MIN_RISE_PER_SUBJECT = 0.1  # and this much more, as the log-likelihood is a sum over subjects
_AVERAGED = 2  # iterations at the end
_CORRELATION_SHRINKAGE = 1e-3  # keeps Ω positive definite


class Saem(OracleState):
    """The iterate is the vector that `Structure` lays out."""

    def __init__(
        self, sampler: PosteriorSampler, seen: Resolutions, note_iteration: Callable[[Array], None]
    ) -> None:
        self.sampler, self.seen, self.note_iteration = sampler, seen, note_iteration
        self.population = sampler.population
        self.structure = self.population.structure
        self.log_likelihoods: list[float] = []
        self._transports = self._holding_latent()

    def run(self, rng: Generator) -> None:
        """Steps of size 1 until the log-likelihood stops rising, then a few that average."""
        sampler, x = self.sampler, self.sampler.vector
        # A first climb must not look further than the data can see.
        for cohort, proposals in zip(sampler.cohorts, sampler.proposals, strict=True):
            deviations = cohort.prior(x)[1].diagonal()
            proposals.factors *= np.minimum(self.seen.latent[cohort.variates] / deviations, 1)
        search.approach(sampler, _JUMPS)
        least_rise = _MIN_RISE + _MIN_RISE_PER_SUBJECT * self.population.subjects
        freed, reached = True, -math.inf
        for _ in range(_MAX_ROUNDS):
            self.seen = resolutions(self.population, sampler.vector, sampler.centres, self.seen)
            x = iterate(self, x, _ROUND, Constant(1.0), rng, OUT_OF_REACH)
            previous, reached = reached, float(np.mean(self.log_likelihoods[-2:]))
            if reached - previous < least_rise:
                break
            freed = freed and search.restart(sampler)
        x = iterate(self, x, _AVERAGED, Polynomial(1.0), rng, OUT_OF_REACH)
        sampler.move(self._transports, x)

    def _holding_latent(self) -> list[Transport]:
        return [
            Transport(
                each, self.sampler.vector, np.eye(each.dimension), self.seen.latent[each.variates]
            )
            for each in self.sampler.cohorts
        ]

    def draw(self, x: Array, rng: Generator) -> Array:
        """M(φ) − θ."""
        sampler, subjects = self.sampler, self.population.subjects
        sampler.move(self._transports, x[0].copy())
        search.climb(sampler, _JUMPS)
        self._transports = self._holding_latent()
        kept = int(np.clip(math.ceil(_SIMULATED_IN_ALL / subjects), 2, _DRAWS))
        simulated, total = [], 0.0
        for draws in sampler.sample(np.maximum(sampler.frames_for(_DRAWS), 2)):
            total += (draws.log_marginals - draws.log_control).sum()
            simulated.append(draws.resampled(kept, rng))
        self.log_likelihoods.append(total)
        self.note_iteration(sampler.vector)

        improved = self._with_improved_effects_and_errors(simulated)
        effects, _, errors = self.structure.split(improved)
        improved = self.structure.join(effects, self._cholesky(simulated, improved), errors)
        return np.where(self.structure.free, improved - x, 0.0)

    def _with_improved_effects_and_errors(self, simulated: Sequence[Draws]) -> Array:
        structure, vector = self.structure, self.sampler.vector
        parts = [
            derivatives(each, self._transports[each.batch.number], _STEP * self.seen.direct, _STEP)
            for each in simulated
        ]
        gradient = np.vstack([each.scores for each in parts]).sum(axis=0)
        information = np.sum([each.complete for each in parts], axis=0)
        places = np.arange(len(vector))
        effects = structure.free & (places < structure.effects)
        errors = structure.free & (places >= len(vector) - len(structure.error_names))

        scales = entry_scales(self.population, vector, self.seen)
        model = Quadratic(information[np.ix_(effects, effects)], scales[effects])
        improved = vector.copy()
        if self.population.is_direct[effects[: structure.effects]].any():
            gain = objective(simulated, self._transports)
            improved = ascended(gain, vector, effects, model, gradient[effects])[0].copy()
        else:  # least squares, which the step solves
            improved[effects] += model.step(gradient[effects])

        # On the log scale, where Newton's step from a large error does not pass zero.
        sizes, powers = vector[errors], self.population.powers[structure.split(errors)[2]]
        slopes = sizes * gradient[errors]
        bends = information[np.ix_(errors, errors)] * np.outer(sizes, sizes) - np.diag(slopes)
        moves = Quadratic(bends, np.ones(len(sizes))).step(slopes, damping=0.1)
        improved[errors] *= np.exp(np.clip(powers * moves, *np.log(_ERROR_CHANGES)) / powers)
        return improved

    def _cholesky(self, simulated: Sequence[Draws], improved: Array) -> Array:
        """Of the mean outer product of φ − μ, over each level's units."""
        structure = self.structure
        sums, counts = np.zeros((2, *structure.correlated.shape))
        for draws in simulated:
            cohort = draws.batch.cohort
            deviations = draws.latent - cohort.prior(improved)[0]
            products = np.tensordot(deviations, deviations, ([0, 2], [0, 2])) / deviations.shape[2]
            same_unit = np.equal.outer(cohort.occasions, cohort.occasions)
            pairs = np.ix_(cohort.variates, cohort.variates)
            np.add.at(sums, pairs, products * same_unit)
            np.add.at(counts, pairs, len(deviations) * same_unit)
        covariance = sums / counts * structure.correlated
        _, present, _ = structure.split(self.sampler.vector)
        variances = np.maximum(covariance.diagonal(), _VARIANCE_COOLING * (present**2).sum(axis=1))
        np.fill_diagonal(covariance, (1 + _CORRELATION_SHRINKAGE) * variances)
        return np.linalg.cholesky(covariance)
