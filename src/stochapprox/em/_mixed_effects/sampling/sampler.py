"""Importance sampling of every subject's posterior, with proposals that learn from their draws.

Each subject has its own number of draws, so that a few hard posteriors do not set the cost of all.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.population import Cohort, Population
from stochapprox.em._mixed_effects.sampling.draws import Draws, SubjectBatch
from stochapprox.em._mixed_effects.sampling.nodes import log_normal_density, log_sum_exp
from stochapprox.em._mixed_effects.sampling.proposals import PIECES, Proposals
from stochapprox.em._mixed_effects.sampling.transport import Transport

# The frames of a subject in one sample, each of twice as many draws as it has random effects
_FIRST_FRAMES = (8, 64)
_MIXTURE_FRAMES = 4 * PIECES  # at least
_MAX_FRAMES = 8192
_MAX_DOUBLINGS = 3  # at a time
_BATCH_DRAWS = 1 << 14  # over the subjects that are sampled together,
_BATCH_NUMBERS = 1 << 23  # or fewer, if the second derivatives at each would pass this
# The predictions in a sample of all the subjects, where an ODE's count as many
_FREE = 1 << 15  # so few cost next to nothing, so a small study starts with them
_CHEAP = 1 << 16
_MAX_PREDICTIONS = 1 << 24

_SETTLED_OFFSET = 0.25  # deviations from a proposal's mean to its posterior's
# A posterior's divergence from a normal, beyond which it gets a mixture: if it has draws enough for
# one, and in any case.
_BENT, _FAR_FROM_NORMAL = 0.15, 0.5
_HOLE = 5  # in log density. One that is deeper adds no more to the divergence
_MIXTURE_REFITS = 3  # of a new one
_MAX_REFITS = 7


class PosteriorSampler:
    """Arrays over subjects are in the study's order, and lists are by cohort.

    Attributes
    ----------
    frames
        Each subject's number of them in a sample, a power of two.
    costs
        Of one draw of each subject, in predictions.
    """

    def __init__(self, population: Population, vector: Array, rng: Generator) -> None:
        self.population, self.vector, self.rng = population, vector, rng
        self.cohorts, study = population.cohorts, population.study
        self.proposals = [Proposals(len(each.subjects), each.dimension) for each in self.cohorts]
        self.dimensions = np.empty(population.subjects, int)
        for cohort in self.cohorts:
            self.dimensions[cohort.subjects] = cohort.dimension
        self.costs = np.bincount(study.table.subjects[study.wanted]) * study.model._cost
        self.frames = np.ones(population.subjects, int)
        affordable = int(np.clip(_FREE // self._predictions, *_FIRST_FRAMES))
        self.frames <<= affordable.bit_length() - 1
        self._divergences = np.zeros(population.subjects)  # of each posterior from a normal
        # How many refits each proposal has had in its place, and how many more it needs.
        self._refits, self._owed = np.zeros((2, population.subjects), int)
        inputs = population.is_direct.sum() + self.dimensions.max()
        self._batch_draws = min(_BATCH_DRAWS, _BATCH_NUMBERS // inputs**2)
        self._parts: dict[tuple[int, bytes], Cohort] = {}

    @property
    def _predictions(self) -> int:
        return int(2 * (self.frames * self.dimensions) @ self.costs)

    def frames_for(self, draws: int) -> Array:
        """At least so many draws of each subject."""
        return -(-draws // (2 * self.dimensions))

    def batches(
        self, frames: Array, among: Array | None = None
    ) -> Iterator[tuple[SubjectBatch, int]]:
        """Each with its subjects' number of frames."""
        known, parts = self._parts, {}
        for index, cohort in enumerate(self.cohorts):
            kinds = 2 * frames[cohort.subjects] + self.proposals[index].is_mixture
            kinds = kinds if among is None else kinds * among[cohort.subjects]
            for kind in np.unique(kinds[kinds > 0]):
                alike = np.flatnonzero(kinds == kind)
                size = max(self._batch_draws // (kind * cohort.dimension), 1)
                for members in np.array_split(alike, -(-len(alike) // size)):
                    key, whole = (index, members.tobytes()), len(members) == len(kinds)
                    parts[key] = cohort if whole else known.get(key) or cohort.of(members)
                    yield SubjectBatch(index, members, parts[key]), int(kind // 2)
        if among is None:  # a few ways to divide the subjects come back again and again
            self._parts = parts | (known if len(known) < 4 * len(parts) else {})

    def sample(self, frames: Array | None = None, among: Array | None = None) -> Iterator[Draws]:
        """Fresh draws, by default so many as each subject has been given."""
        for batch, count in self.batches(self.frames if frames is None else frames, among):
            drawn = self.proposals[batch.number].draw(batch.members, count, self.rng)
            yield Draws(batch, self.vector, *drawn)

    def move(self, transports: Sequence[Transport], vector: Array, reweight: bool = False) -> None:
        """To other estimates. The proposals move as draws do, or by Bayes' rule as well."""
        for cohort, proposals, each in zip(self.cohorts, self.proposals, transports, strict=True):
            (proposals.reweight if reweight else proposals.move)(*each.to(cohort, vector))
        self.vector = vector

    @property
    def centres(self) -> list[Array]:
        """Each subject's η, roughly; shape (subjects, dimension, 1)."""
        return [each.means[:, 0] for each in self.proposals]

    def learn(self, *samples: Draws) -> None:
        """Match the proposals of one batch to the posteriors that its draws show."""
        batch = samples[0].batch
        proposals, members, subjects = (
            self.proposals[batch.number],
            batch.members,
            batch.cohort.subjects,
        )
        points = np.concatenate([each.points for each in samples], axis=2)
        log_rule = np.hstack([each.log_rule for each in samples])
        log_joints = np.hstack([each.log_likelihoods for each in samples]) + log_normal_density(
            points
        )
        log_weights = _normalised(log_joints + log_rule)
        means, whiteners = proposals.means[members, 0], np.linalg.inv(proposals.factors[members, 0])
        proposals.refit(members, points, log_weights, log_joints)

        # The Kullback–Leibler divergence sees a bend by the holes that it leaves near the mean, and
        # so long before any draw has found its tails.
        if_normal = _normalised(log_normal_density(whiteners @ (points - means)) + log_rule)
        log_ratios = np.minimum(if_normal - log_weights, _HOLE)
        self._divergences[subjects] = divergences = (np.exp(if_normal) * log_ratios).sum(axis=1)
        offsets = abs(whiteners @ (proposals.means[members, 0] - means)).max(axis=(1, 2))
        moved = offsets > _SETTLED_OFFSET
        misshapen = (divergences > _BENT) & (self._refits[subjects] == 0)
        self._owed[subjects] = np.maximum(self._owed[subjects] - 1, moved | misshapen)
        self._refits[subjects] = np.where(moved, 0, self._refits[subjects] + 1)

    def unsettle(self, subjects: Array | slice = slice(None), refits: int = 1) -> None:
        """Have the next `settle` refit these."""
        self._owed[subjects], self._refits[subjects] = np.maximum(self._owed[subjects], refits), 0

    def settle(self) -> None:
        """Refit the proposals that were far from their posteriors, until they are not."""
        for refit in range(_MAX_REFITS):
            limits = np.where(self.frames >= _MIXTURE_FRAMES, _BENT, _FAR_FROM_NORMAL)
            restless = (self._owed > 0) & (refit >= _MAX_REFITS - _MIXTURE_REFITS)
            chosen = ((self._refits > 1) | restless) & (self._divergences > limits)
            for index, cohort in enumerate(self.cohorts):
                self.split(index, np.flatnonzero(chosen[cohort.subjects]))
            if not self._owed.any():
                break
            for draws in list(self.sample(among=self._owed > 0)):
                self.learn(draws)

    def split(self, index: int, members: Array) -> None:
        """Give these members of a cohort a mixture, if they have none."""
        if len(new := members[~self.proposals[index].is_mixture[members]]):
            self.proposals[index].split(new, self.rng)
            subjects = self.cohorts[index].subjects[new]
            self.frames[subjects] = np.maximum(self.frames[subjects], _MIXTURE_FRAMES)
            self._owed[subjects] = _MIXTURE_REFITS

    def target(self, needed: float, wanted: float, price: float = 1) -> float:
        """A Monte Carlo variance to aim at: the wanted one if draws are cheap, up to the needed.

        `price` is that of a draw, beside one whose derivatives are taken.
        """
        return min(wanted * max(price * self._predictions / _CHEAP, 1) ** 2, needed)

    def refine(self, variances: Array, needed: float, wanted: float, price: float = 1) -> bool:
        """More draws, so that the subjects' Monte Carlo variances come to add up to the `target`.

        Those that gain most for their cost get twice as many, until that is expected to do; and
        then again. Returns whether any got more.
        """
        # Each is a noisy estimate, so none is trusted to be far below what is usual.
        measured = np.nan_to_num(variances, nan=np.inf).clip(max=1e6)
        variances = measured + np.median(measured * self.frames) / self.frames
        variances *= measured.sum() / (variances.sum() or 1)
        before = self.frames.sum()
        for _ in range(_MAX_DOUBLINGS):
            excess = variances.sum() - self.target(needed, wanted, price)
            if excess <= 0 or self._predictions >= _MAX_PREDICTIONS:
                break
            open_ones = np.flatnonzero(self.frames < _MAX_FRAMES)
            order = open_ones[np.argsort(-(variances / self.frames)[open_ones])]
            # A few wild subjects must not make all the others pay.
            enough = min(2 * excess, 0.9 * variances[order].sum())
            chosen = order[: np.searchsorted(np.cumsum(variances[order]), enough) + 1]
            self.frames[chosen] *= 2
            variances[chosen] /= 2
        return bool(self.frames.sum() > before)


def _normalised(log_weights: Array) -> Array:
    """If no draw of a subject is possible, its weights are equal."""
    normalised = log_weights - log_sum_exp(log_weights)[:, None]
    return np.where(np.isnan(normalised), -np.log(log_weights.shape[1]), normalised)
