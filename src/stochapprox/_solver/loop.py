"""The one loop of stochastic approximation: x ← project(x + step size × direction)."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array, number
from stochapprox._progress import progress_bar
from stochapprox._solver.constraints import constrain_step, nearest_allowed
from stochapprox._solver.failures import Failures, refuse_undefined
from stochapprox._solver.history import History
from stochapprox._solver.oracles import BadReturnError, OracleState
from stochapprox._solver.records.running_sums import LARGEST
from stochapprox._solver.rules import apply_rule
from stochapprox._solver.search.tuning import Tuner
from stochapprox._solver.settings import RunSettings
from stochapprox._solver.skipping import draw_until_finite


class Loop:
    """All of a run's state. No iterate is changed in place, so other parts may keep one."""

    between_steps = True  # False while a step has changed only part of the state

    def __init__(
        self, oracle: OracleState, x0: Array, settings: RunSettings, rng: Generator
    ) -> None:
        layout = settings.layout
        self.oracle = oracle
        self.settings = settings
        self.rng = rng
        self.step = 0
        self.x0 = nearest_allowed(np.tile(x0.ravel(), (layout.rows[0], 1)), settings)
        if (abs(self.x0) >= LARGEST).any():
            raise ValueError(f"x0 must be smaller than {LARGEST:g}: give it in larger units")
        self.x = self.x0
        self.rule_state = settings.rule.start(self.x0.copy(), layout.point, layout.replicates)
        self.tuner = Tuner(self.x0, settings) if settings.schedule is None else None
        self.failures = Failures.none(len(self.x0))
        self.skipped = np.zeros(len(self.x0), np.int64)
        self.history = History.starting_at(self.x0, settings, rng)
        if settings.trace_every:
            self._add_to_trace()

    def advance(self, steps: int, stop: Callable[["Loop"], object] | None = None) -> None:
        """Take `steps` more steps, or fewer if `stop` says so or every replicate has failed."""
        replicates = len(self.x)
        if self.failures.count == replicates:
            return
        self.oracle.skips_failures = self.settings.skips_failures
        with (
            progress_bar("steps", range(steps), total=steps) as progress,
            np.errstate(all="ignore"),  # an overflow ends as a flag or an error
        ):
            for _ in progress:
                try:
                    self.take_step(self._draw())
                except BadReturnError as error:
                    raise ValueError(f"at step {self.step + 1}, {error}") from None
                if self.failures.count == replicates or (stop and stop(self)):
                    return

    def _draw(self) -> Array:
        """The oracle's value. If it fails, the run is as it was, and can go on."""
        if self.settings.skips_failures:
            failed = self.failures.failed
            value = draw_until_finite(self.oracle, self.x, self.rng, self.skipped, failed)
        else:
            value = self.oracle.draw(self.x, self.rng)
        if len(value) == 1 and math.isnan(value[0].dot(value[0])):
            self.oracle.forget_draw()
            refuse_undefined(
                self.step, self.x0, self.x, self.settings, self.oracle.latest_failure()
            )
        return value

    def take_step(self, value: Array) -> None:
        """Let the rule make a direction of the oracle's value, move, and keep the record."""
        self.between_steps = False
        settings = self.settings
        step = self.step + 1
        x = self.x
        direction, self.rule_state = apply_rule(settings.rule, x, value, self.rule_state)

        # The path of the points aimed at gives the interval's width. None means the iterates.
        aim = None
        if self.tuner is None:
            step_size = self.step_size(step)
            new = step_size * direction
            new += x  # in place, which spares an array
            weight = step_size
        else:
            unaveraged = settings.rule._without_momentum(x, value, direction, self.rule_state)
            new, aim = self.tuner.propose(step, x, unaveraged, direction)
            weight = float(step)
        if settings.weights is not None:
            weight = _checked("weight", settings.weights(step), step)

        new = self.oracle.adjust(x, new, self.rng)
        if settings.constrained:
            new = self._constrain(step, new)
        if aim is None:
            aim = new

        self.x = self._record(step, new, aim, self.oracle.unbiased_value(value), weight)
        self.step = step
        path = self.history.thinned_path
        if path is not None and (step - path.first) % path.spacing == 0:
            path.add(self.x, None if self.tuner is None else self.tuner.separate_gains)
        if self.tuner is not None:
            self.tuner.finish_step(step)
        if settings.trace_every and step % settings.trace_every == 0:
            self._add_to_trace()
        self.between_steps = True

    def step_size(self, step: int) -> float:
        assert self.settings.schedule is not None
        return _checked("step size", self.settings.schedule(step), step)

    def _constrain(self, step: int, proposed: Array) -> Array:
        new = constrain_step(self.x, proposed, self.settings)
        held = new != proposed
        self.history.constrained_at[held.any(axis=1)] = step
        if self.tuner is not None:
            self.tuner.held |= held
        return new

    def _record(self, step: int, new: Array, aim: Array, value: Array, weight: float) -> Array:
        """Add the step to the history, and return the next iterate.

        A failed replicate waits at the start, where the oracle is defined.
        """
        failures = self.failures
        if not failures.count:
            all_in_range = self.history.add_if_in_range(step, self.x, new, aim, value, weight)
            if all_in_range:
                return new
        failures.flag(step, self.x0, self.x, value, new)
        new = failures.replace_rows(new, self.x0)
        aim = failures.replace_rows(aim, self.x0)
        value = failures.replace_rows(value, 0.0)
        self.history.add_if_in_range(step, self.x, new, aim, value, weight)
        return new

    def visible_x(self) -> Array:
        """The iterate, with NaN for the replicates that have failed."""
        return self.failures.replace_rows(self.x, np.nan)

    def _add_to_trace(self) -> None:
        entry = self.step, self.oracle.evaluations, self.oracle.bits, self.visible_x()
        self.history.trace.append(entry)


def _checked(name: str, value: float, step: int) -> float:
    if type(value) is float and 0 <= value < math.inf:
        return value
    return number(f"the {name} at step {step}", value, "[0, inf)")
