"""The stages of one fit: mini-batch EM, SPIDER-EM and exact EM. Also the update for a stream.

The first two are stochastic approximation, and run on the solver's loop. `MiniBatchEM`, `SpiderEM`
and `ExactEM` give the formulas and their sources.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._progress import progress_bar
from stochapprox._solver.finite_sums import MiniBatchState
from stochapprox._solver.oracles import OracleState
from stochapprox._solver.schedules import Constant
from stochapprox.em._finite_sum_em import GuardedSpiderState
from stochapprox.em._gaussian_mixture.field import MixtureField
from stochapprox.em._gaussian_mixture.parameters import Components, free_parameters
from stochapprox.em._iterate import iterate
from stochapprox.em._overflow import OVERFLOW, check_overflow

# Mini-batch EM
_BATCHES_PER_ROUND = 12  # a round is one iteration, and must be long enough to show a gain
_MINI_BATCH_STEP_SIZE = 0.65  # near EM's own 1, but below it, so that the statistics stay valid
_VALIDATION_ROWS = 10_000  # every round is scored on the same rows, so that their noise cancels
_BATCH_GROWTH = 4  # which halves the noise
_ROWS_PER_FEATURE = 3  # of the smallest component in each batch, for a covariance of full rank
_STALL_IN_TOLERANCES = 3  # a round that gains less than this many tolerances has stalled,
_MIN_STALL_THRESHOLD = 1e-4  # or less than this, however tight the tolerance

# SPIDER-EM
_SPIDER_STEP_SIZE = 0.5  # at first: it halves after a restart, or a fall in the likelihood
_SHORTEST_EPOCH = 4  # steps, so that a full pass is followed by some batches
_LONGEST_EPOCH = 100  # steps, since the estimate's error grows until the next full pass
_EXACT_ITERATIONS_KEPT = 2  # convergence is judged by the change between two

# A stream
_MEMORY_POWER = 0.6  # as in online EM's step size k^−0.6
_MIN_MEMORY = 150  # rows that are remembered in full, so that a tiny batch cannot collapse a fit
_MEMORY_PER_MEAN = 5  # or this many for each of the K·d coordinates of the means
_MAX_REREADS = 20  # of a batch that outweighs the whole past


@dataclass(frozen=True)
class FitOptions:
    """The estimator's arguments, with nothing left to "auto"."""

    method: str
    batch_size: int
    tolerance: float  # a fit has converged once an exact iteration gains less than this
    goal: float  # and goes on until it gains less than this
    most_iterations: int


class MixtureRun:
    """EM from one start. It calls `report` after each iteration."""

    def __init__(
        self,
        field: MixtureField,
        start: Components,
        options: FitOptions,
        rng: Generator,
        report: Callable[["MixtureRun"], None],
    ) -> None:
        self.field = field
        self.components = start
        self.statistics = field.statistics(start)  # of the stochastic stages
        check_overflow(self.statistics)
        self.options = options
        self.rng = rng
        self.report = report
        self.values: list[float] = []  # of the objective, for each iteration
        self.passes: list[float] = []  # over the data, by the end of each iteration
        self.last_exact_gain = math.inf

    @property
    def value(self) -> float:
        return self.values[-1] if self.values else -math.inf

    @property
    def converged(self) -> bool:
        return abs(self.last_exact_gain) < self.options.tolerance

    @property
    def degrees_of_freedom(self) -> int:
        return free_parameters(self.field.objective.covariance_type, *self.components.means.shape)

    @property
    def _iterations_left(self) -> int:
        return self.options.most_iterations - len(self.values)

    def run(self, previous: float) -> None:
        """`previous` is the objective at the exact iteration before the start, or −∞."""
        if self.options.method != "exact":
            self._mini_batch_em()
            previous = -math.inf
        if self.options.method == "spider":
            self._spider_em()
        self._exact_em(previous)

    def _record(self, value: float) -> None:
        self.values.append(value)
        self.passes.append(self.field.rows_read / self.field.count)
        self.report(self)

    def _advance(self, oracle: OracleState, steps: int, step_size: float) -> None:
        self.statistics = iterate(oracle, self.statistics, steps, Constant(step_size), self.rng)
        self.components = self.field.m_step(self.statistics)

    def _mini_batch_em(self) -> None:
        """Long steps on batches, which grow whenever their noise hides the progress.

        Noise beyond this starves small components, and leaves the fit in a worse optimum.
        """
        field = self.field
        batch_size = self.options.batch_size
        least_gain = max(_STALL_IN_TOLERANCES * self.options.tolerance, _MIN_STALL_THRESHOLD)
        validation_size = max(min(_VALIDATION_ROWS, field.count), field.source.least_batch)
        validation = field.batch(self.rng, validation_size)
        previous = field.evaluate(self.components, validation)
        while self._iterations_left > 0:
            oracle = MiniBatchState(field, self._enlarged_for_smallest_component(batch_size))
            self._advance(oracle, _BATCHES_PER_ROUND, _MINI_BATCH_STEP_SIZE)
            self._record(field.evaluate(self.components, validation))
            if self.value - previous < least_gain:
                batch_size *= _BATCH_GROWTH
                if not self._is_worth_a_round(batch_size):
                    break
            previous = self.value

    def _enlarged_for_smallest_component(self, batch_size: int) -> int:
        needed = _ROWS_PER_FEATURE * self.field.source.features / self.components.weights.min()
        return int(min(max(batch_size, needed), _BATCH_GROWTH * batch_size))

    def _is_worth_a_round(self, batch_size: int) -> bool:
        """Not if the batch is a large part of the data, or its noise is within the tolerance."""
        if _BATCH_GROWTH * batch_size > self.field.count:
            return False
        # A batch's noise costs about parameters / (4·rows) of log-likelihood.
        return 4 * batch_size * self.options.tolerance <= self.degrees_of_freedom

    def _spider_em(self) -> None:
        """An iteration is an epoch: a full pass, and batches that cost about as much again."""
        batch_size = self.options.batch_size
        steps = self.field.count // (2 * batch_size)  # each batch is read at two iterates
        steps = max(min(steps, _LONGEST_EPOCH), _SHORTEST_EPOCH)
        step_size = _SPIDER_STEP_SIZE
        previous = -math.inf
        while self._iterations_left > _EXACT_ITERATIONS_KEPT:
            # If a component has already collapsed, the E-step's own error says so.
            oracle = GuardedSpiderState(self.field, batch_size, steps, checks_x0=False)
            self._advance(oracle, steps, step_size)
            self._record(self.field.value)
            gain = self.value - previous
            if abs(gain) < self.options.goal:
                break
            if oracle.restarts or gain < 0:
                step_size /= 2
            previous = self.value

    def _exact_em(self, previous: float) -> None:
        """Iterate on all the rows, until the objective settles."""
        while self._iterations_left > 0:
            self.components = self.field.iteration(self.components)
            if not math.isfinite(self.field.value):
                raise ValueError(OVERFLOW)
            self._record(self.field.value)
            self.last_exact_gain = self.value - previous
            if abs(self.last_exact_gain) < self.options.goal:
                break
            previous = self.value


def update_with_batch(field: MixtureField, past: Array, seen: float, row_weight: float) -> Array:
    """The statistics after the batch that `field` reads, from those of the `past`.

    The past's rows had total weight `seen` and mean weight `row_weight`. They are remembered as
    about seen^0.6 rows, whatever the batches' size, and γ is the batch's part of the weight. Then

        s ← (1 − γ) past + γ E-step(M-step(s))

    is iterated from s = past. The first iteration is a step of online EM. A batch that moves the
    fit far is worth reading again, so more follow, in proportion to γ.
    """
    least_rows = max(_MIN_MEMORY, _MEMORY_PER_MEAN * field.origins.size)
    remembered = (row_weight * least_rows) ** (1 - _MEMORY_POWER) * seen**_MEMORY_POWER
    remembered = min(seen, remembered)
    batch_weight = field.source.total_weight
    step_size = batch_weight / (batch_weight + remembered)
    iterations = 1 + int(_MAX_REREADS * step_size)

    statistics = past
    with progress_bar("iterations", total=iterations) as progress:
        for _ in range(iterations):
            with np.errstate(all="ignore"):  # an overflow ends as the error below
                expected = field.e_step(field.m_step(statistics), None)
                statistics = (1 - step_size) * past + step_size * expected
            check_overflow(statistics)
            progress.update()
    return statistics
