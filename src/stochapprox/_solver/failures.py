"""Replicates whose numbers overflow or turn NaN. The others go on without them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stochapprox._arguments import Array
from stochapprox._solver.oracles import BadReturnError
from stochapprox._solver.records.running_sums import LARGEST, in_range
from stochapprox._solver.settings import RunSettings
from stochapprox._solver.skipping import MAX_ATTEMPTS
from stochapprox._solver.status import Status, Statuses

_FAR = 1e6  # times the start: an iterate this far out that stops the oracle has diverged
_AT_THE_START = "the oracle returned NaN or infinity at x0 itself"


@dataclass
class Failures:
    """For each replicate, at which step it failed, or 0, and why."""

    causes: Statuses
    steps: NDArray[np.int64]
    count: int = 0

    @staticmethod
    def none(replicates: int) -> "Failures":
        return Failures(np.full(replicates, Status.UNDEFINED.value), np.zeros(replicates, np.int64))

    @property
    def failed(self) -> NDArray[np.bool_]:
        return self.steps > 0

    def replace_rows(self, rows: Array, substitute: Array | float) -> Array:
        """`substitute` in the rows of failed replicates."""
        return np.where(self.failed[:, None], substitute, rows)

    def flag(self, step: int, x0: Array, x: Array, value: Array, new: Array) -> None:
        """Note those that fail in this step from x to `new`. Raise if the cause is the user's."""
        failing = ~in_range(new, value) & ~self.failed
        if not failing.any():
            return
        if step == 1 and not np.isfinite(value).all(axis=1).any():
            raise BadReturnError(_AT_THE_START)
        undefined = failing & ~_far(x0, x) & np.isnan(value).any(axis=1)
        causes = np.where(undefined, Status.UNDEFINED.value, cause_of_divergence(x - x0, value))
        self.causes[failing] = causes[failing]
        self.steps[failing] = step
        self.count = int(self.failed.sum())


def refuse_undefined(
    steps: int, x0: Array, x: Array, settings: RunSettings, cause: str | None
) -> None:
    """Raise for a single run whose oracle gave NaN at x, unless x has diverged."""
    if _far(x0, x).any():
        return
    if settings.skips_failures:
        advice = f", {MAX_ATTEMPTS} times in a row: keep x where it is defined, with bounds="
    else:
        advice = (
            ": keep x where it is defined, with bounds=, or if it fails by chance, pass "
            "skip_failures=True"
        )
    if cause:
        raise BadReturnError(cause + advice)
    if not steps:
        raise BadReturnError(_AT_THE_START + advice)
    raise BadReturnError(f"the oracle returned NaN for x = {settings.layout.to_user(x)}{advice}")


def _far(x0: Array, x: Array) -> NDArray[np.bool_]:
    return abs(x).max(axis=1) > _FAR * max(abs(x0).max(), 1)


def cause_of_divergence(travelled: Array, value: Array) -> Statuses:
    """Far out, the oracle either pushes further or pulls back too hard."""
    finite_value = np.clip(np.nan_to_num(value), -LARGEST, LARGEST)
    outward = (finite_value * travelled).sum(axis=1) >= 0
    return np.where(outward, Status.REPELLED.value, Status.OVERSHOT.value)
