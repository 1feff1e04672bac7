"""Ending a run early: at the user's word, or at a tolerance."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.inference.finding import Finding
from stochapprox._solver.inference.verdict import find
from stochapprox._solver.loop import Loop
from stochapprox._solver.status import Status

Callback = Callable[[int, Any], object]

_FIRST_CHECK = 256  # the automatic step size is still searching before that
_CHECKS_PER_DOUBLING = 8
_TOLERANCE_LEVEL = 0.95  # of the interval that a tolerance limits


@dataclass
class EarlyStop:
    tolerance: Array | None
    callback: Callback | None
    by_callback: bool = False
    spreads: list[Array] = field(default_factory=list)  # times √steps, at the latest checks

    def __call__(self, loop: Loop) -> bool:
        if self.callback is not None:
            x = loop.settings.layout.to_user(loop.visible_x())
            self.by_callback = bool(self.callback(loop.step, x))
        return self.by_callback or self._within_tolerance(loop)

    def _within_tolerance(self, loop: Loop) -> bool:
        spacing = 2 ** loop.step.bit_length() // (2 * _CHECKS_PER_DOUBLING)
        if self.tolerance is None or loop.step < _FIRST_CHECK or loop.step % spacing:
            return False
        if loop.step <= (loop.settings.burn_in or 0):
            return False
        finding = find(loop, selects=True)
        self.spreads = [*self.spreads[-_CHECKS_PER_DOUBLING:], finding.spread * loop.step**0.5]
        done = self._held_to_tolerance(finding, loop.step).statuses == Status.CONVERGED
        return len(self.spreads) > _CHECKS_PER_DOUBLING and bool(
            (done | loop.failures.failed).all()
        )

    def finding(self, loop: Loop) -> Finding:
        if self.tolerance is None:
            return find(loop)
        return self._held_to_tolerance(find(loop, selects=True), loop.step)

    def _held_to_tolerance(self, finding: Finding, step: int) -> Finding:
        """The interval's width is noisy, and one that was chosen for being narrow would miss too
        often. So it takes the largest spread seen during the latest doubling."""
        spreads = [finding.spread, *(spread / step**0.5 for spread in self.spreads)]
        finding = replace(finding, spread=np.max(spreads, axis=0))
        met = (finding.half_width(_TOLERANCE_LEVEL) <= self.tolerance).all(axis=1)
        return finding.unless(~met, Status.IMPRECISE)
