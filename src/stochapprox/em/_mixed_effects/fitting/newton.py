"""From SAEM's estimate to the maximum itself.

EM crawls where the data say little about each subject, and Newton's method does not. An iteration
takes two independent samples. Their mean gives the step, and their difference its Monte Carlo
error.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.fitting.ascent import (
    RIDGE_EIGENVALUE,
    Quadratic,
    ascended,
    objective,
)
from stochapprox.em._mixed_effects.fitting.derivatives import derivatives
from stochapprox.em._mixed_effects.fitting.scales import Resolutions, entry_scales, resolutions
from stochapprox.em._mixed_effects.sampling.draws import Draws
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler
from stochapprox.em._mixed_effects.sampling.transport import Transport

_MIN_INFORMATION = 0.3  # of a subject's data over the prior's, for its draws to keep their φ
# The finite differences' steps
_STEP = 0.05  # in standard errors for a direct input
_LOOSE_STEP = 0.03  # and in deviations for a direction of φ

# In log-likelihood, where a move of one standard error is worth ½.
_CONVERGED_GAIN = 1e-3  # a last step of about 0.05 standard errors
# From maximising a sampled likelihood, for each estimate: 0.045 and 0.01 standard errors.
_NEEDED_LOSS, _WANTED_LOSS = 1e-3, 5e-5
_READAPTING_GAIN = 0.1  # for each subject. After more, the proposals are fitted again
# Along a ridge, small gains add up, so the first iterations there have a tighter threshold.
_RIDGE_GAIN = 1e-6
_RIDGE_ITERATIONS = 10


class Measurement(NamedTuple):
    """At one vector, by its free entries."""

    vector: Array
    transports: list[Transport]
    gain: Callable[[Array], float]  # in log-likelihood, at another vector
    far_gain: Callable[[Array], float]  # the same, where the move may be long
    log_likelihood: float
    gradient: Array
    model: Quadratic
    informations: Array  # by each of the two samples
    losses: Array  # of log-likelihood, from each subject's Monte Carlo error in the gradient
    variances: Array  # of each subject's log-likelihood, from one sample


class Newton:
    def __init__(self, sampler: PosteriorSampler, seen: Resolutions) -> None:
        self.sampler, self.seen = sampler, seen
        self.population = sampler.population
        self.free = self.population.structure.free
        self.iterations = 0
        self.converged = self.stuck = False
        self._trusted_gain = 1.0

    def transports(self, least_information: float = _MIN_INFORMATION) -> list[Transport]:
        sampler, transports = self.sampler, []
        for cohort, proposals in zip(sampler.cohorts, sampler.proposals, strict=True):
            precisions, directions = np.linalg.eigh(proposals.precision)
            pinned = directions[:, precisions > 1 + least_information]
            seen = self.seen.latent[cohort.variates]
            transports.append(Transport(cohort, sampler.vector, pinned, seen))
        return transports

    def measure(self, widening: float = 1) -> Measurement:
        """`widening` multiplies the direct inputs' steps. The proposals learn from the draws."""
        sampler, population, free = self.sampler, self.population, self.free
        sampler.settle()
        self.seen = resolutions(population, sampler.vector, sampler.centres, self.seen)
        transports = self.transports()
        steps = widening * _STEP * self.seen.direct / np.sqrt(population.subjects)
        scores = np.empty((2, population.subjects, len(free)))
        informations = np.zeros((2, len(free), len(free)))
        sample: list[Draws] = []
        values = np.empty((2, population.subjects))
        for pair in zip(sampler.sample(), sampler.sample(), strict=True):
            for half, draws in enumerate(pair):
                transport = transports[draws.batch.number]
                own = derivatives(draws, transport, steps, _LOOSE_STEP)
                scores[half, draws.batch.cohort.subjects] = own.scores
                values[half, draws.batch.cohort.subjects] = draws.log_marginals - draws.log_control
                informations[half] += own.information
            sampler.learn(*pair)
            sample += pair
        scores, informations = scores[..., free], informations[:, free][..., free]
        scales = entry_scales(population, sampler.vector, self.seen)[free]
        model = Quadratic(
            informations.mean(axis=0), scales, (informations[0] - informations[1]) / 2
        )
        both = objective(sample, transports)
        # After a long move, few draws count, and the gain mostly comes out too low. If the move is
        # one that the data do not see, draws that keep their η still count, in both samples.
        loose = self.transports(least_information=np.inf)
        halves = [objective(sample[half::2], loose) for half in range(2)]
        return Measurement(
            vector=sampler.vector,
            transports=transports,
            gain=lambda vector: both(vector) / 2,
            far_gain=lambda vector: max(both(vector) / 2, min(each(vector) for each in halves)),
            log_likelihood=values.sum() / 2,
            gradient=scores.sum(axis=(0, 1)) / 2,
            model=model,
            informations=informations,
            losses=model.gains((scores[0] - scores[1]) / 2),
            variances=(values[0] - values[1]) ** 2 / 2,
        )

    def iterate(self) -> None:
        """It has converged when its step is short, and other draws would give much the same."""
        sampler = self.sampler
        self.latest = latest = self.measure()
        model, loss = latest.model, latest.losses.sum()
        self.iterations += 1
        promised = float(model.gains(latest.gradient))
        on_ridge = (model.eigenvalues < RIDGE_EIGENVALUE).any()
        careful = on_ridge and self.iterations < _RIDGE_ITERATIONS
        # This sample's noise and the last one's are both in the step.
        tolerance = (_RIDGE_GAIN if careful else _CONVERGED_GAIN) + 4 * loss

        vector, gained = latest.vector.copy(), promised
        # A short step needs no trial, as long as the steps keep shrinking as Newton's should.
        trusted, self._trusted_gain = max(self._trusted_gain, tolerance), min(promised / 4, 1)
        if promised < trusted and not on_ridge:
            vector[self.free] += model.step(latest.gradient)
        else:
            uphill = model.away_from_saddle(latest.gradient)
            vector, gained = ascended(latest.gain, vector, self.free, model, uphill)
        sampler.move(latest.transports, vector, reweight=True)
        if gained > _READAPTING_GAIN * self.population.subjects:
            sampler.unsettle()

        needed, wanted = _NEEDED_LOSS * self.free.sum(), _WANTED_LOSS * self.free.sum()
        in_noise = max(gained, promised / 10) < 3 * tolerance
        too_noisy = in_noise and loss > sampler.target(needed, wanted)
        refined = too_noisy and sampler.refine(latest.losses, needed / 2, wanted / 2)
        self.converged = max(gained, promised / 10) < tolerance and not refined
        self.stuck = not (self.converged or refined or gained > 0)
