"""Importance sampling of every subject's posterior.

With draws ηₘ from a proposal q, a subject's likelihood is

    p(y) = ∫ p(y | η) N(η; 0, I) dη ≈ meanₘ p(y | ηₘ) N(ηₘ; 0, I) / q(ηₘ)

and the terms of that mean weight the draws. See Pinheiro and Bates (1995), "Approximations to the
log-likelihood function in the nonlinear mixed-effects model", Journal of Computational and
Graphical Statistics 4. Each subject has its own number of draws, so that a few hard posteriors do
not set the cost of all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import chdtri, expit

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.population import Cohort, Population
from stochapprox.em._mixed_effects.sampling import modes
from stochapprox.em._mixed_effects.sampling.nodes import log_normal_density, log_sum_exp
from stochapprox.em._mixed_effects.sampling.proposals import PIECES, Proposals
from stochapprox.em._mixed_effects.sampling.transport import Transport

# The frames of a subject in one sample, each of twice as many draws as it has random effects
_LEAST_FRAMES = 8
_MAX_FIRST_FRAMES = 64
_MAX_FRAMES = 1024
_MAX_DOUBLINGS = 3  # at a time
# The predictions in a sample of all the subjects, where an ODE's count as many
_FREE = 1 << 15  # so few cost next to nothing, so a small study starts with them
_CHEAP = 1 << 18  # below this, draws are added for more precision than is needed
_MAX_PREDICTIONS = 1 << 24
_BATCH_DRAWS = 1 << 14  # over the subjects that are sampled together

# The proposals
_SETTLED_OFFSET = 0.25  # deviations from a proposal's mean to its posterior's
# A posterior's divergence from a normal, beyond which it gets a mixture: if it has draws enough for
# one, and in any case.
_BENT, _FAR_FROM_NORMAL = 0.15, 0.5
_HOLE = 5  # in log density. One that is deeper adds no more to the divergence
_MIXTURE_FRAMES = 4 * PIECES
_MIXTURE_REFITS = 3  # of a new one
_MAX_REFITS = 7

# The search for peaks, in log probability
_MAX_STARTS = 16  # for each subject, if that is cheap or the subject is an outlier; otherwise one
_ROWS_IN_ALL = 4000  # over all starts
_OUTLYING = 0.01  # the prior's probability beyond such a subject
_MAX_SEARCHES = 3
_MAX_CLIMBS = 40
_NEAR_PEAK = 0.1  # the mean rise in a climb
_RESTARTED = 0.2  # of the subjects
_NEGLIGIBLE = 6  # below the known mass, a peak need not be integrated
_LARGEST_WEIGHT = 3  # at a peak that the proposal reaches
_VALLEY = 2  # two peaks have one between them, and a long ridge has none


class Batch(NamedTuple):
    """Subjects of one cohort that have the same kind of proposal."""

    index: int  # of the cohort
    members: Array  # their positions in it
    cohort: Cohort  # of them alone


@dataclass
class Draws:
    """Shapes are (subjects, dimension, draws) for `points`, and (subjects, draws) for the rest."""

    batch: Batch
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


class Sampler:
    """Arrays over subjects are in the study's order.

    Attributes
    ----------
    counts
        Each subject's frames in a sample, a power of two.
    lesser_shares
        Its probability in a second peak, as of the latest `search`.
    """

    def __init__(self, population: Population, vector: Array, rng: Generator) -> None:
        self.population, self.vector, self.rng = population, vector, rng
        self.cohorts = population.cohorts
        self.proposals = [Proposals(len(each.subjects), each.dimension) for each in self.cohorts]
        self._draws_per_frame = np.empty(population.subjects, int)
        for cohort in self.cohorts:
            self._draws_per_frame[cohort.subjects] = 2 * cohort.dimension
        rows = np.bincount(population.study.table.subjects[population.study.wanted])
        self._costs = rows * self._draws_per_frame * population.study.model._cost
        cheap = np.clip(_FREE // self._costs.sum(), _LEAST_FRAMES, _MAX_FIRST_FRAMES)
        self.counts = np.full(population.subjects, 1 << int(cheap).bit_length() - 1)
        self._divergences = np.zeros(population.subjects)  # of each posterior from a normal
        # How many refits each proposal has had in place, and how many more it needs.
        self._refits, self._owed = np.zeros((2, population.subjects), int)
        self.lesser_shares = np.zeros(population.subjects)
        self._parts: dict[tuple[int, bytes], Cohort] = {}

    def _batches(self, counts: Array, among: Array | None = None) -> Iterator[tuple[Batch, int]]:
        known, parts = self._parts, {}
        for index, cohort in enumerate(self.cohorts):
            kinds = 2 * counts[cohort.subjects] + self.proposals[index].is_mixture
            kinds = kinds if among is None else kinds * among[cohort.subjects]
            for kind in np.unique(kinds[kinds > 0]):
                alike, size = np.flatnonzero(kinds == kind), max(_BATCH_DRAWS // (kind * cohort.dimension), 1)
                for members in np.array_split(alike, -(-len(alike) // size)):
                    key = index, members.tobytes()
                    whole = len(members) == len(kinds)
                    parts[key] = cohort if whole else known.get(key) or cohort.of(members)
                    yield Batch(index, members, parts[key]), int(kind // 2)
        if among is None:
            self._parts = parts | (known if len(known) < 4 * len(parts) else {})

    def sample(self, frames: Array | None = None, among: Array | None = None) -> Iterator[Draws]:
        """Fresh draws, by default so many as each subject has been given."""
        for batch, count in self._batches(self.counts if frames is None else frames, among):
            drawn = self.proposals[batch.index].draw(batch.members, count, self.rng)
            yield Draws(batch, self.vector, *drawn)

    def frames_for(self, draws: int) -> Array:
        """At least so many draws of each subject."""
        return -(-draws // self._draws_per_frame)

    def move(self, transports: Sequence[Transport], vector: Array, reweight: bool = False) -> None:
        """To other estimates. The proposals move as draws do, or with Bayes' rule as well."""
        for cohort, proposals, each in zip(self.cohorts, self.proposals, transports, strict=True):
            (proposals.reweight if reweight else proposals.move)(*each.to(cohort, vector))
        self.vector = vector

    def centres(self, index: int) -> Array:
        return self.proposals[index].means[:, 0]

    def precision(self, index: int) -> Array:
        """The mean posterior precision of a cohort's η, whose prior one is I."""
        whiteners = np.linalg.inv(self.proposals[index].factors[:, 0])
        return (whiteners.mT @ whiteners).mean(axis=0)

    def narrow(self, resolutions: Array) -> None:
        """Make the proposals no wider than these moves of each variate, for a first `climb`."""
        for cohort, proposals in zip(self.cohorts, self.proposals, strict=True):
            deviations = cohort.prior(self.vector)[1].diagonal()
            proposals.factors *= np.minimum(resolutions[cohort.variates] / deviations, 1)

    def climb(self, jumps: int = 0) -> float:
        """Move each single piece a step towards its Laplace approximation.

        Returns the mean height of the log posteriors there, among the subjects that have one.
        """
        heights = []
        for batch, _ in self._batches(self._stencil_sizes()):
            proposals, single = self.proposals[batch.index], (batch.members, slice(0, 1))
            start = proposals.means[single], proposals.factors[single]
            peaks = modes.climbed(batch.cohort, self.vector, *start, jumps, self.rng)
            proposals.means[single], proposals.factors[single] = peaks.points, peaks.factors
            heights.append(peaks.heights[np.isfinite(peaks.heights)])
        return float(np.concatenate(heights).sum() / len(self.counts))

    def approach(self, jumps: int) -> None:
        """Climb until the subjects are near their peaks."""
        height = self.climb(jumps)
        for _ in range(_MAX_CLIMBS):
            previous, height = height, self.climb(jumps)
            if abs(height - previous) < _NEAR_PEAK:
                break

    def restart(self) -> None:
        """Climb afresh for the subjects that are furthest out, and keep the peak with more mass."""
        distances = np.empty(len(self.counts))
        for index, cohort in enumerate(self.cohorts):
            distances[cohort.subjects] = np.square(self.centres(index)).mean(axis=(1, 2))
        furthest = distances > np.quantile(distances, 1 - _RESTARTED)
        for batch, _ in self._batches(self._stencil_sizes(), furthest):
            proposals, single = self.proposals[batch.index], (batch.members, slice(0, 1))
            points, factors = proposals.means[single], proposals.factors[single]
            heights = modes.log_joint(batch.cohort, self.vector, points)[..., 0]
            fresh = modes.from_prior(batch.cohort, self.vector, 1, self.rng)
            better = (fresh.log_masses > modes.Peaks(points, factors, heights).log_masses)[:, 0]
            single = batch.members[better], slice(0, 1)
            proposals.means[single] = fresh.points[better]
            proposals.factors[single] = fresh.factors[better]

    def _stencil_sizes(self) -> Array:
        """In frames, roughly."""
        return self._draws_per_frame // 4 + 2

    def learn(self, *samples: Draws) -> None:
        """Match the proposals of one batch to the posteriors that its draws show."""
        batch, proposals = samples[0].batch, self.proposals[samples[0].batch.index]
        marginals = np.transpose([each.log_marginals for each in samples])
        parts = np.nan_to_num(np.exp(marginals - log_sum_exp(marginals)[:, None]), nan=1).T
        weights = np.hstack(
            [each.weights * p[:, None] for each, p in zip(samples, parts, strict=True)]
        )
        points = np.concatenate([each.points for each in samples], axis=2)
        members, subjects = batch.members, batch.cohort.subjects
        means, factors = proposals.means[members, 0], proposals.factors[members, 0]
        own = np.hstack([each.log_likelihoods for each in samples])
        proposals.refit(members, points, weights, own + log_normal_density(points))

        # The Kullback–Leibler divergence sees a bend by the holes that it leaves near the mean, and
        # so long before any draw has found its tails.
        whiteners = np.linalg.inv(factors)
        normal = log_normal_density(whiteners @ (points - means))
        normal += np.hstack([each.log_rule for each in samples])
        normal -= log_sum_exp(normal)[:, None]
        ratios = np.minimum(normal - np.log(weights), _HOLE)
        self._divergences[subjects] = np.nansum(np.exp(normal) * ratios, axis=1)
        offsets = abs(whiteners @ (proposals.means[members, 0] - means)).max(axis=(1, 2))
        misfit = (self._divergences[subjects] > _BENT) & ~proposals.is_mixture[members]
        is_first = self._refits[subjects] == 0
        self._refits[subjects] = np.where(offsets > _SETTLED_OFFSET, 0, self._refits[subjects] + 1)
        self._owed[subjects] = np.maximum(self._owed[subjects] - 1, (offsets > _SETTLED_OFFSET) | (misfit & is_first))

    def settle(self, everyone: bool = False) -> None:
        """Refit the proposals that were far from their posteriors, until they are not."""
        self._owed = np.maximum(self._owed, everyone)
        if everyone:
            self._refits[:] = 0
        for refit in range(_MAX_REFITS):
            limits = np.where(self.counts >= _MIXTURE_FRAMES, _BENT, _FAR_FROM_NORMAL)
            in_place = (self._refits > 1) | ((self._owed > 0) & (refit >= _MAX_REFITS - _MIXTURE_REFITS))
            self._split(in_place & (self._divergences > limits))
            for draws in list(self.sample(among=self._owed > 0)):
                self.learn(draws)

    def _split(self, chosen: Array) -> None:
        for cohort, proposals in zip(self.cohorts, self.proposals, strict=True):
            if len(new := np.flatnonzero(chosen[cohort.subjects] & ~proposals.is_mixture)):
                proposals.split(new, self.rng)
                self._owed[cohort.subjects[new]] = _MIXTURE_REFITS
        self.counts[chosen] = np.maximum(self.counts[chosen], _MIXTURE_FRAMES)

    def target(self, needed: float, wanted: float) -> float:
        """Of two targets for a Monte Carlo error, the one that more draws are worth."""
        return wanted if self.counts @ self._costs < _CHEAP else needed

    def refine(self, variances: Array, needed: float, wanted: float) -> bool:
        """More draws, so that the subjects' Monte Carlo variances come to add up to the `target`.

        Those that gain most for their cost get twice as many, until that is expected to do; and
        then again. Returns False if the limits allow no more.
        """
        # Each is a noisy estimate, so none is trusted to be far below what is usual.
        variances = np.nan_to_num(variances, nan=np.inf).clip(max=1e6)
        usual = np.median(variances * self.counts) / self.counts
        variances = (variances + usual) * variances.sum() / ((variances + usual).sum() or 1)
        before, counts = self.counts, self.counts.copy()
        self.counts = counts
        for _ in range(_MAX_DOUBLINGS):
            target = self.target(needed, wanted)
            open_ones = np.flatnonzero(counts < _MAX_FRAMES)
            order = open_ones[np.argsort(-(variances / counts)[open_ones])]
            enough = np.searchsorted(np.cumsum(variances[order]) / 2, variances.sum() - target)
            # A few wild subjects must not make all the others pay.
            most = np.searchsorted(np.cumsum(variances[order]), 0.9 * variances[order].sum())
            chosen = order[: min(enough, most) + 1]
            if variances.sum() > target and counts @ self._costs < _MAX_PREDICTIONS:
                counts[chosen] *= 2
                variances[chosen] /= 2
        return bool((counts > before).any())

    def search(self) -> bool:
        """Climb from the prior's mean and from draws of it, and take in each peak that a proposal
        misses. Returns whether any proposal changed."""
        affordable = _ROWS_IN_ALL * self._draws_per_frame.sum() // len(self.counts) // self._costs.sum()
        starts = np.full(len(self.counts), np.clip(affordable, 1, _MAX_STARTS))
        for index, cohort in enumerate(self.cohorts):
            distances = np.square(self.centres(index)).sum(axis=(1, 2))
            starts[cohort.subjects[distances > chdtri(cohort.dimension, _OUTLYING)]] = _MAX_STARTS
        known, changed = np.empty(len(starts)), np.zeros(len(starts), bool)
        among, self.lesser_shares = np.ones(len(starts), bool), np.zeros(len(starts))
        for _ in range(_MAX_SEARCHES):
            for draws in self.sample(among=among):
                known[draws.batch.cohort.subjects] = draws.log_marginals
                self.learn(draws)
            for batch, size in list(self._batches(starts * self._stencil_sizes(), among)):
                subjects = batch.cohort.subjects
                count = size // self._stencil_sizes()[subjects[0]]
                peaks = modes.from_prior(batch.cohort, self.vector, count, self.rng)
                among[subjects] = self._take_in(batch, peaks, known[subjects, None])
            self.settle()
            changed |= among
            starts[among] = _MAX_STARTS
        return bool(changed.any())

    def _take_in(self, batch: Batch, peaks: modes.Peaks, known: Array) -> Array:
        """Returns which of the batch's proposals changed."""
        proposals, members, subjects = (
            self.proposals[batch.index],
            batch.members,
            batch.cohort.subjects,
        )
        gains = peaks.log_masses - known
        reach = proposals.log_density(members, peaks.points[..., 0].mT)
        missed = (gains > -_NEGLIGIBLE) & (peaks.heights - known - reach > _LARGEST_WEIGHT)

        rows, highest = np.arange(len(members)), np.nan_to_num(gains, nan=-np.inf).argmax(axis=1)
        midpoints = (peaks.points + peaks.points[rows, highest, None]) / 2
        between = modes.log_joint(batch.cohort, self.vector, midpoints)[..., 0]
        apart = between < np.minimum(peaks.heights, peaks.heights[rows, highest, None]) - _VALLEY
        rivals = np.where(apart, gains, -np.inf).max(axis=1) - gains[rows, highest]
        self.lesser_shares[subjects] = np.fmax(self.lesser_shares[subjects], expit(rivals))

        found = np.flatnonzero(missed.any(axis=1))
        best = found, np.where(missed, gains, -np.inf).argmax(axis=1)[found]
        means, factors, alone = peaks.points[best], peaks.factors[best], gains[best] > _NEGLIGIBLE
        replaced = members[found[alone]]
        proposals.means[replaced, 0], proposals.factors[replaced, 0] = means[alone], factors[alone]
        proposals.is_mixture[replaced] = False
        proposals.cover(members[found[~alone]], means[~alone], factors[~alone], self.rng)
        joined = subjects[found[~alone]]
        self.counts[joined] = np.maximum(self.counts[joined], _MIXTURE_FRAMES)
        self._owed[subjects[found]], self._refits[subjects[found]] = _MIXTURE_REFITS, 0
        return missed.any(axis=1)

    def locate(self) -> None:
        """Find and fit each posterior, from wherever the proposals are."""
        self.approach(jumps=0)
        self.settle(everyone=True)
        self.search()
