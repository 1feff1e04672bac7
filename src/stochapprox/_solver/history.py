"""What a run remembers of its path, for its answers and its test of convergence."""

import copy
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from stochapprox._arguments import Array
from stochapprox._solver.records.random_stop import RandomStop
from stochapprox._solver.records.running_sums import RunningSums, in_range
from stochapprox._solver.records.thinned_path import ThinnedPath
from stochapprox._solver.settings import RunSettings

_EARLY_STEPS = 16  # these show the size of the oracle's values at the start


@dataclass(kw_only=True)
class History:
    running_sums: RunningSums | None  # None if the settings keep none
    thinned_path: ThinnedPath | None = None
    random_stop: RandomStop
    total_weight: float = 0.0
    # Where the oracle was last asked, and its answer.
    previous_x: Array
    latest_value: Array
    # For each replicate: the largest magnitude in each early value, and the latest step in which
    # the bounds or the projection acted.
    early_sizes: list[Array] = field(default_factory=list)
    constrained_at: NDArray[np.int64]
    # (step, evaluations, bits, x), if the user asked for them.
    trace: list[tuple[int, int, int, Array]] = field(default_factory=list)

    @staticmethod
    def starting_at(x0: Array, settings: RunSettings, rng: Generator) -> "History":
        # A stream of its own, so that the oracle sees just what `default_rng(seed)` gives.
        own_seed = copy.deepcopy(rng).integers(2**63, size=2)
        keeps_path = settings.keeps_sums and ThinnedPath.serves(x0.shape[1])
        return History(
            running_sums=RunningSums(x0, settings.burn_in) if settings.keeps_sums else None,
            thinned_path=ThinnedPath(x0) if keeps_path else None,
            random_stop=RandomStop(x0, np.random.default_rng(own_seed)),
            previous_x=x0,
            latest_value=np.zeros_like(x0),
            constrained_at=np.full(len(x0), -1),
        )

    @property
    def sums(self) -> RunningSums:
        assert self.running_sums is not None
        return self.running_sums

    def add_if_in_range(
        self, step: int, x: Array, new: Array, aim: Array, value: Array, weight: float
    ) -> bool:
        """Add the step from x to `new`, and return True. If a number is too large, add nothing."""
        if self.running_sums is None:
            accepted = bool(in_range(new, value).all())
        else:
            accepted = self.running_sums.add_if_in_range(step, x, new, aim, value, weight)
        if not accepted:
            return False
        self.previous_x = x
        self.latest_value = value
        self.total_weight += weight
        if self.total_weight > self.random_stop.next_expiry:
            self.random_stop.renew(x, self.total_weight)
        if step <= _EARLY_STEPS:
            self.early_sizes.append(abs(value).max(axis=1))
        return True

    def weighted_average(self) -> Array:
        return self.sums.weighted_sum() / (self.total_weight or np.nan)
