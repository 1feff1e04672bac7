"""Finding where subjects' posteriors are, so that their proposals can be fitted there."""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtri, expit

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.sampling import modes
from stochapprox.em._mixed_effects.sampling.draws import SubjectBatch
from stochapprox.em._mixed_effects.sampling.modes import Peaks
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler

_MAX_CLIMBS = 40
_RESTARTED = 0.2  # of the subjects
_MAX_STARTS = 16  # for each subject, if that is cheap or the subject is an outlier; otherwise one
_PREDICTIONS_IN_ALL = 3000  # over the starts of all the subjects
_OUTLYING = 0.01  # the prior's probability beyond such a subject
_MAX_SEARCHES = 3
# In log probability
_NEAR_PEAK = 0.1  # the mean rise in a climb
_HIGHER = 1  # a peak's mass over another's, beyond the error of Laplace's approximation
_NEGLIGIBLE = 6  # below the known mass, a peak need not be integrated
_LARGEST_WEIGHT = 3  # at a peak that the proposal reaches
_VALLEY = 2  # two peaks have one between them, and a long ridge has none


def _batches(
    sampler: PosteriorSampler, starts: Array | int = 1, among: Array | None = None
) -> Iterator[SubjectBatch]:
    """Of subjects with as many starts. A stencil has about as many points as so many frames."""
    frames = starts * (sampler.dimensions // 2 + 2)
    return (batch for batch, _ in list(sampler.batches(frames, among)))


def _distances(sampler: PosteriorSampler) -> Array:
    """Of each subject from the prior's mean: |η|²."""
    distances = np.empty(len(sampler.frames))
    for cohort, centres in zip(sampler.cohorts, sampler.centres, strict=True):
        distances[cohort.subjects] = np.square(centres).sum(axis=(1, 2))
    return distances


def climb(sampler: PosteriorSampler, jumps: int = 0) -> float:
    """Move each single piece a step towards its Laplace approximation.

    Returns the mean height of the log posteriors there, with 0 for a subject that has none.
    """
    total = 0.0
    for batch in _batches(sampler):
        proposals, single = sampler.proposals[batch.number], (batch.members, slice(0, 1))
        start = proposals.means[single], proposals.factors[single]
        peaks = modes.climbed(batch.cohort, sampler.vector, *start, jumps, sampler.rng)
        proposals.means[single], proposals.factors[single] = peaks.points, peaks.factors
        total += peaks.heights[np.isfinite(peaks.heights)].sum()
    return total / len(sampler.frames)


def approach(sampler: PosteriorSampler, jumps: int = 0) -> None:
    """Climb until the subjects are near their peaks."""
    height = climb(sampler, jumps)
    for _ in range(_MAX_CLIMBS):
        previous, height = height, climb(sampler, jumps)
        if abs(height - previous) < _NEAR_PEAK:
            break


def restart(sampler: PosteriorSampler) -> bool:
    """Climb afresh for the subjects that are furthest out. Returns whether any found more mass."""
    distances, changed = _distances(sampler) / sampler.dimensions, False
    for batch in _batches(sampler, among=distances > np.quantile(distances, 1 - _RESTARTED)):
        proposals, single = sampler.proposals[batch.number], (batch.members, slice(0, 1))
        points, factors = proposals.means[single], proposals.factors[single]
        known = Peaks(
            points, factors, modes.log_joint(batch.cohort, sampler.vector, points)[..., 0]
        )
        fresh = modes.from_prior(batch.cohort, sampler.vector, 1, sampler.rng)
        better = (fresh.log_masses > known.log_masses + _HIGHER)[:, 0]
        proposals.replace(batch.members[better], fresh.points[better, 0], fresh.factors[better, 0])
        changed |= bool(better.any())
    return changed


def locate(sampler: PosteriorSampler) -> Array:
    """Find and fit each posterior. Returns each subject's probability in a second peak."""
    approach(sampler)
    sampler.unsettle()
    return take_in_other_peaks(sampler)[1]


def take_in_other_peaks(sampler: PosteriorSampler) -> tuple[bool, Array]:
    """Climb from the prior's mean and from draws of it, and cover each peak that a proposal misses.

    Returns whether there was any, and each subject's probability in a second peak.
    """
    affordable = np.clip(_PREDICTIONS_IN_ALL // sampler.costs.sum(), 1, _MAX_STARTS)
    outlying = _distances(sampler) > chdtri(sampler.dimensions, _OUTLYING)
    starts = np.where(outlying, _MAX_STARTS, affordable)
    known, shares = np.zeros((2, len(starts)))
    among, changed = np.ones(len(starts), bool), False
    for _ in range(_MAX_SEARCHES):
        for draws in sampler.sample(among=among):
            known[draws.batch.cohort.subjects] = draws.log_marginals
            sampler.learn(draws)
        sampler.settle()
        for batch in _batches(sampler, starts, among):
            subjects = batch.cohort.subjects
            peaks = modes.from_prior(batch.cohort, sampler.vector, starts[subjects[0]], sampler.rng)
            shares[subjects] = np.fmax(shares[subjects], _lesser_shares(sampler, batch, peaks))
            among[subjects] = _cover(sampler, batch, peaks, known[subjects, None])
        changed |= bool(among.any())
        starts[among] = _MAX_STARTS
    sampler.settle()
    return changed, shares


def _lesser_shares(sampler: PosteriorSampler, batch: SubjectBatch, peaks: Peaks) -> Array:
    masses = np.nan_to_num(peaks.log_masses, nan=-np.inf)
    highest = np.arange(len(masses)), masses.argmax(axis=1)
    midpoints = (peaks.points + peaks.points[highest][:, None]) / 2
    between = modes.log_joint(batch.cohort, sampler.vector, midpoints)[..., 0]
    apart = between < np.minimum(peaks.heights, peaks.heights[highest][:, None]) - _VALLEY
    return expit(np.where(apart, masses, -np.inf).max(axis=1) - masses[highest])


def _cover(sampler: PosteriorSampler, batch: SubjectBatch, peaks: Peaks, known: Array) -> Array:
    """Each subject's greatest peak among those missed. Returns which subjects had one."""
    proposals, gains = sampler.proposals[batch.number], peaks.log_masses - known
    reach = proposals.log_density(batch.members, peaks.points[..., 0].mT)
    missed = (gains > -_NEGLIGIBLE) & (peaks.heights - known - reach > _LARGEST_WEIGHT)
    found = np.flatnonzero(missed.any(axis=1))
    best = found, np.where(missed, gains, -np.inf).argmax(axis=1)[found]
    members, means, factors = batch.members[found], peaks.points[best], peaks.factors[best]
    alone = gains[best] > _NEGLIGIBLE
    proposals.replace(members[alone], means[alone], factors[alone])
    sampler.split(batch.number, members[~alone])
    proposals.cover(members[~alone], means[~alone], factors[~alone])
    sampler.unsettle(batch.cohort.subjects[found])
    return missed.any(axis=1)
