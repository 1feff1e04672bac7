"""Look for the objective's highest maximum on the sample, at each of several sizes.

1. It grows a mixture from one component by its best splits, as in Verbeek, Vlassis and Kröse
   (2003), "Efficient greedy learning of Gaussian mixture models", Neural Computation 15.
2. A start from k-means replaces that, unless it fits worse by more than chance. On few rows,
   splits find small groups that are accidents. If both reach one maximum, the search ends.
3. While its budget lasts, it splits some components and merges as many pairs, as Fritzke (2020),
   "Breathing k-means", does for k-means. It keeps what gains more than chance.

Only k-means draws random numbers.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stochapprox.em._gaussian_mixture import merges, splits, start
from stochapprox.em._gaussian_mixture.collapse import charged_parameters
from stochapprox.em._gaussian_mixture.objective import MixtureObjective
from stochapprox.em._gaussian_mixture.parameters import Components, diagonals, free_parameters
from stochapprox.em._gaussian_mixture.trials import TOLERANCE, Trial, Trials

# The budget for step 3 at K components, in iterations of EM at that size. Growth has already
# tried each way to make two, so the second part is nothing there.
_PASSES = 7  # over the rows that the sample left out: about what EM on large data costs afterwards
_SAMPLE_PASSES = 4  # over the sample, times K − 2. Diagonal covariances get half as many

# The most iterations of a trial
_AFTER_A_SPLIT = 3  # so that the halves take their places
_TO_COMPARE = 10
_TO_SETTLE = 30
_WORTH_SETTLING = 0.02  # a trial this close to the best, per row, may yet overtake it

_DEVIATIONS = 3  # by which one fit must beat another
_GROWTH = 1.5  # the most by which a round of splits multiplies the size
_SAME_WEIGHT = 0.15  # a component keeps its split until its weight changes by this part,
_SAME_MEAN = 0.3  # or its mean by this many standard deviations
_ROWS_PER_COLUMN = 5  # for each component. From fewer, covariance matrices fit any partition


class SearchPlan(NamedTuple):
    sizes: Sequence[int]  # increasing
    sampling: float  # rows of the data for each that was drawn
    observations: float  # in the whole data
    init_params: str
    grows: bool  # only the first of `n_init` searches does, since the others would repeat it
    seed: int


def best_starts(trials: Trials, plan: SearchPlan) -> list[Components]:
    """Sizes that have too few rows for covariance matrices are searched with diagonal ones."""
    objective, sample = trials.objective, trials.sample
    passes = _SAMPLE_PASSES if objective.has_matrices else _SAMPLE_PASSES / 2
    most = math.inf
    if objective.covariance_type == "full":
        values, weights = sample.rows
        known = (weights @ ~np.isnan(values)).mean() if sample.any_missing else 1.0
        pairs = sample.size * known**2  # the rows that bear on one covariance
        most = max(pairs / (_ROWS_PER_COLUMN * (len(objective.floor) + 2)), 1)
    ample = [size for size in plan.sizes if size <= most]
    found = Search(trials, plan._replace(sizes=ample), passes).run() if ample else []
    if scarce := plan.sizes[len(ample) :]:
        simpler = MixtureObjective.rounded(
            "diag", objective.floor, objective.prior_scale, plan.observations
        )
        search = Search(Trials(sample, simpler, trials.report), plan._replace(sizes=scarce), passes)
        for each in search.run():
            found.append(trials.run(each._replace(covariances=each.matrices()), 1).components)
    return found


class Search:
    def __init__(self, trials: Trials, plan: SearchPlan, sample_passes: float) -> None:
        self.trials = trials
        self.plan = plan
        self.best: dict[int, Trial] = {}  # by size
        self.known: list[splits.Split] = []  # of the mixture that was last split
        self.sample_passes = sample_passes
        self.rng = np.random.default_rng(plan.seed)
        # A needless component of p parameters gains about χ²ₚ / 2 nats. AIC charges it p, and two
        # fits of one size that each have such a component differ with a deviation of √p.
        added = self._parameters(2) - self._parameters(1)
        self.needless = added / trials.sample.size
        self.by_chance = _DEVIATIONS * math.sqrt(added) / trials.sample.size

    def run(self) -> list[Components]:
        plan, components = self.plan, self.trials.single()
        for size in plan.sizes:
            self._offer(self._grown(components, size) if plan.grows else self._partition(size))
            components = self.best[size].components
        waiting = set(plan.sizes) - {1}
        while contenders := waiting & set(self._leaders()):
            size = min(contenders)
            waiting.remove(size)
            if not (plan.grows and self._k_means_confirms(size)):
                self._improve(size)
            self._offer_levels(size)
            self._pass_on(size)
        return [self.best[size].components for size in plan.sizes]

    def _parameters(self, size: int) -> int:
        objective = self.trials.objective
        return free_parameters(objective.covariance_type, size, len(objective.floor))

    def _leaders(self) -> Sequence[int]:
        """The best size by BIC, and the next, which may trail only by a misplaced component."""
        sizes, whole = self.plan.sizes, self.plan.observations
        if len(sizes) == 1:
            return sizes
        charged = partial(charged_parameters, self.best[sizes[0]].components, self.trials.objective)
        optimism = 1 / self.trials.sample.size - 1 / whole  # the sample is easier to fit
        charge = (optimism + math.log(whole) / whole) / 2
        scores = [self.best[size].value - charge * charged(size) for size in sizes]
        leader = scores.index(max(scores))
        return sizes[leader : leader + 2]

    def _partition(self, size: int) -> Components:
        return start.partition(self.trials, size, self.plan.init_params, self.rng)

    def _k_means_confirms(self, size: int) -> bool:
        """Offer its start, and say whether that reached the very maximum that growth did."""
        grown = self.best[size].value
        replaced = self._offer(self._partition(size), margin=-self.by_chance)
        return replaced and abs(self.best[size].value - grown) < TOLERANCE

    def _offer_levels(self, size: int) -> None:
        """Evenly spaced levels gain nothing, so no split leads to them. But where there is one for
        each component, they are a better answer than a fit that leads only by chance."""
        for column in np.flatnonzero(self.trials.sample.scales.levels == size)[:1]:
            self._offer(start.by_levels(self.trials, column), margin=-self.by_chance)

    def _offer(self, components: Components, margin: float | None = None) -> bool:
        """Run EM from there, and keep the result if it beats the best of its size by the margin."""
        trial = self.trials.run(components, _TO_COMPARE)
        size = len(components.weights)
        if holder := self.best.get(size):
            needed = holder.value + (max(self.by_chance, TOLERANCE) if margin is None else margin)
            if trial.value > needed - _WORTH_SETTLING:
                trial = self.trials.run(trial.components, _TO_SETTLE)
            if not trial.value > needed:
                return False
        self.best[size] = trial
        return True

    def _ranked_splits(self, components: Components) -> list[tuple[int, splits.Split]]:
        """Each component's index and its split, the best first."""
        found, responsibilities = [], None
        for k in range(len(components.weights)):
            parent = components.take(slice(k, k + 1))
            split = next((each for each in self.known if _alike(each.parent, parent)), None)
            if split is None:
                if responsibilities is None:
                    responsibilities = self.trials.responsibilities(components)
                split = splits.best_split(self.trials, parent, responsibilities[k])
            found.append(split)
        self.known = found
        return sorted(enumerate(found), key=lambda each: -each[1].gain)

    def _forget(self, made: dict[int, splits.Split]) -> None:
        """The larger half of a split may be much like its parent."""
        self.known = [split for k, split in enumerate(self.known) if k not in made]

    def _real(self, ranked: list[tuple[int, splits.Split]]) -> list[tuple[int, splits.Split]]:
        return [(k, split) for k, split in ranked if split.gain > self.needless]

    def _grown(self, components: Components, goal: int) -> Components:
        while (size := len(components.weights)) < goal:
            ranked = self._ranked_splits(components)
            chosen = (self._real(ranked) or ranked)[: min(math.ceil(_GROWTH * size), goal) - size]
            components = splits.applied(components, dict(chosen))
            self._forget(dict(chosen))
            if size + len(chosen) < goal:
                components = self.trials.run(components, _AFTER_A_SPLIT).components
        return components

    def _improve(self, size: int) -> None:
        """Split a third of the components at a time, then fewer, then each one in turn."""
        trials = self.trials
        passes = _PASSES * (self.plan.sampling - 1) + self.sample_passes * (size - 2)
        if not passes:
            return
        self.best[size] = trials.run(self.best[size].components, _TO_SETTLE)
        limit = trials.spent + passes * size * len(trials.sample.rows.weights)
        depth, untried = max(size // 3, 1), None
        while trials.spent < limit:
            components = self.best[size].components
            if untried is None:
                untried = self._real(self._ranked_splits(components))
            if not untried:
                break
            chosen = dict(untried[:depth])
            larger = trials.run(splits.applied(components, chosen), _AFTER_A_SPLIT).components
            halves = [(first, second) for second, first in enumerate(chosen, size)]
            if self._offer(merges.merged(trials, larger, size, apart=halves)):
                self._forget(chosen)
                untried = None
            elif len(chosen) > 1:
                depth = len(chosen) // 2
            else:
                del untried[0]

    def _pass_on(self, improved: int) -> None:
        """Merge down from that size, and split up from it, for as long as the others gain."""
        sizes, index = self.plan.sizes, self.plan.sizes.index(improved)
        for larger, size in pairwise(sizes[index::-1]):
            if not self._offer(merges.merged(self.trials, self.best[larger].components, size, [])):
                break
        for smaller, size in pairwise(sizes[index:]):
            if not self._offer(self._grown(self.best[smaller].components, size)):
                break


def _alike(earlier: Components, now: Components) -> bool:
    if abs(earlier.weights[0] / now.weights[0] - 1) > _SAME_WEIGHT:
        return False
    return bool(
        ((earlier.means - now.means) ** 2 < _SAME_MEAN**2 * diagonals(now.covariances)).all()
    )
