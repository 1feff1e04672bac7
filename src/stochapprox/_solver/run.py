"""`Run`: a loop's answers, and the way to take it further."""

from __future__ import annotations

import copy
import pickle
import textwrap
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stochapprox._arguments import Array, function, number, whole_number
from stochapprox._solver import report, status
from stochapprox._solver.inference.finding import Finding
from stochapprox._solver.loop import Loop
from stochapprox._solver.schedules import Listed
from stochapprox._solver.status import Status
from stochapprox._solver.stopping import Callback, EarlyStop
from stochapprox._solver.stored import plain, release_2


class ConvergenceWarning(UserWarning):
    """A run or a fit ended without converging."""


@dataclass(frozen=True)
class Trace:
    """The iterates that a run kept, from x0 on.

    Attributes
    ----------
    steps, evaluations, bits : ndarray, shape (kept,)
        The run's counts on reaching each iterate.
    x : ndarray, shape (kept, *run.x.shape)
    """

    steps: NDArray[np.int64]
    evaluations: NDArray[np.int64]
    bits: NDArray[np.int64]
    x: Array


class Run:
    """What `solve` returns. With replicates, each array and flag has a leading axis for them.

    Attributes
    ----------
    average : ndarray
        The estimate. For a root, that is the mean iterate after the burn-in, moved by a Newton
        step if the step size is automatic.
    x : ndarray
        The last iterate.
    weighted_average, random_iterate : ndarray
        The weighted mean of all iterates before the last, x0 included, and one of them drawn in
        proportion to the same weights.
    status : Status or ndarray of str
        How the run ended.
    converged : bool or ndarray
        Whether `average` passed its check, and the interval is within the tolerance if there was
        one.
    diverged : bool or ndarray
        Whether they ran away, or in one of several replicates met NaN. Its answers are then NaN.
    message : str
        What happened, and what to try.
    steps, burn_in : int
    evaluations : int
        For each replicate: the oracle's calls, or a finite sum's terms.
    skipped : int or ndarray
        How many draws failed, and were drawn again under `skip_failures`.
    bits : int
        For each replicate, the size of all that `stochapprox.compression` compressed.
    diagnostics : dict
        What the oracle reports of itself, such as an effective sample size.
    replicates : int or None
    trace : Trace or None
    """

    def __init__(self, loop: Loop, finding: Finding) -> None:
        layout = loop.settings.layout
        history = loop.history
        statuses = finding.statuses
        self._loop = loop
        self._finding = finding
        self._failed = status.diverged(statuses)

        self.replicates = layout.replicates
        self.average = self._answer(finding.average)
        self.x = self._answer(loop.x)
        self.weighted_average = self._answer(history.weighted_average())
        self.random_iterate = self._answer(history.random_stop.chosen)
        self.converged = self._flags(statuses == Status.CONVERGED)
        self.diverged = self._flags(self._failed)
        self.message = status.describe(
            statuses,
            loop.failures.steps,
            self.replicates is not None,
            loop.settings.minimises,
            automatic=loop.tuner is not None,
        )
        self.skipped = int(loop.skipped[0]) if self.replicates is None else loop.skipped.copy()
        if loop.skipped.any():
            self.message += (
                f" {loop.skipped.sum():,} failed draws were skipped, so the answer is about those "
                "that succeed."
            )
        bounds = loop.settings.bounds
        if bounds is not None and np.all(self.converged):
            on_a_bound = (finding.average == bounds[0]) | (finding.average == bounds[1])
            if (on_a_bound & (bounds[0] < bounds[1])).any():
                self.message += " The answer is on a bound."
        self.steps = loop.step
        self.burn_in = finding.burn_in
        self.evaluations = loop.oracle.evaluations
        self.bits = loop.oracle.bits
        self.diagnostics = loop.oracle.diagnostics()
        self.trace: Trace | None = None
        if history.trace:
            steps, evaluations, bits, x = map(np.array, zip(*history.trace, strict=True))
            self.trace = Trace(steps, evaluations, bits, x.reshape(-1, *layout.shape))

    @property
    def status(self) -> Any:
        statuses = self._finding.statuses
        return Status(statuses[0]) if self.replicates is None else statuses.copy()

    def __getstate__(self) -> dict[str, Any]:
        return plain.flatten(vars(self))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        versioned = "version" in stored
        vars(self).update(plain.rebuild(stored) if versioned else release_2.upgrade_run(stored))

    def _answer(self, rows: Array) -> Any:
        return self._loop.settings.layout.to_user(np.where(self._failed[:, None], np.nan, rows))

    def _flags(self, rows: NDArray[np.bool_]) -> Any:
        return bool(rows[0]) if self.replicates is None else rows.copy()

    def confidence_interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """Return (low, high) for each coordinate of the answer, centred on `average`.

        It holds for a run that converged. For a root it comes from the path of the iterates, by
        random scaling, and needs an unbiased oracle and the default step size, or one that falls
        as k^−a with ½ < a < 1. For a minimum of few unknowns it comes from a regression.

        References
        ----------
        S. Lee, Y. Liao, M. H. Seo and Y. Shin (2022), "Fast and Robust Online Inference with
        Stochastic Gradient Descent via Random Scaling", AAAI.
        """
        half_width = self._finding.half_width(number("level", level, "(0, 1)"))
        average = self._finding.average
        return self._answer(average - half_width), self._answer(average + half_width)

    def resume(
        self,
        steps: int,
        *,
        tolerance: ArrayLike | None = None,
        callback: Callback | None = None,
        skip_failures: bool | None = None,
    ) -> Run:
        """Take `steps` more, and return exactly the run that never stopped. This one is unchanged.

        `tolerance` and `callback` are as in `solve`, and apply to these steps alone.
        `skip_failures` stays as it was, unless it is given.
        """
        loop = copy.deepcopy(self._loop)
        if skip_failures is not None:
            loop.settings = replace(loop.settings, skips_failures=bool(skip_failures))
        return run_for(loop, steps, tolerance, callback)

    def __repr__(self) -> str:
        lines = textwrap.wrap(self.message, 88)
        lines.append(
            f"{self.steps:,} steps, the first {self.burn_in:,} as burn-in; "
            f"{self.evaluations:,} evaluations"
        )
        if not np.all(self.diverged):
            low, high = self.confidence_interval(0.95)
            if self.replicates is None:
                lines += report.single_run(self.average, low, high, self.x)
            else:
                sound = ~self.diverged
                lines += report.replicates(self.average[sound], low[sound], high[sound])
        return "\n".join(lines)


def run_for(
    loop: Loop,
    steps: int,
    tolerance: ArrayLike | None,
    callback: Callback | None,
    planned: bool = False,
) -> Run:
    """Advance the loop, and warn the caller of `solve` or `resume` if that was not enough."""
    settings = loop.settings
    steps = whole_number("steps", steps)
    for name, schedule in [("step_size", settings.schedule), ("weights", settings.weights)]:
        if isinstance(schedule, Listed) and len(schedule.step_sizes) < loop.step + steps:
            raise ValueError(
                f"{name} lists {len(schedule.step_sizes)} sizes, for {loop.step + steps} steps"
            )
    if callback is not None:
        function("callback", callback, "(step, x)")
    limit = None
    if tolerance is not None:
        limit = settings.layout.each_coordinate("tolerance", tolerance)
        if not (limit > 0).all():
            raise ValueError(f"tolerance must be positive, not {tolerance!r}")
    stop = EarlyStop(limit, callback)
    try:
        loop.advance(steps, None if limit is None and callback is None else stop)
    except (Exception, KeyboardInterrupt) as error:
        _attach_run(error, loop, stop)
        raise
    loop.rng = copy.deepcopy(loop.rng)  # the user may draw from a generator that they passed
    run = Run(loop, stop.finding(loop))
    # A plan aims at its own precision, and not at convergence.
    fell_short = np.any(run.diverged) if planned else not np.all(run.converged)
    if fell_short and not stop.by_callback:
        warnings.warn(run.message, ConvergenceWarning, stacklevel=3)
    return run


class _RunSoFar(Run):
    """It travels with an exception, which a worker process must still be able to pickle."""

    def __reduce__(self) -> Any:
        state = self.__getstate__()
        try:
            pickle.dumps(state)
        except Exception:  # its oracle may be a lambda. The exception then arrives without it
            return type(None), ()
        return object.__new__, (Run,), state

    def __deepcopy__(self, _memo: object) -> Run:
        return self  # a run never changes


def _attach_run(error: BaseException, loop: Loop, stop: EarlyStop) -> None:
    """The exception keeps its own type, for the handlers that the user's program has."""
    loop.rng = copy.deepcopy(loop.rng)
    whole = loop.step > 0 and loop.between_steps
    vars(error)["run"] = _RunSoFar(loop, stop.finding(loop)) if whole else None
    if whole:
        error.add_note(
            f"This exception's `run` attribute holds the {loop.step:,} steps so far, and its "
            "`resume` goes on from them."
        )
