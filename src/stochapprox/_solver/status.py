"""How a run can end, and what the user is told to try."""

from enum import StrEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Status(StrEnum):
    """How a run ended. Each member equals its name in lower case, such as ``"converged"``.

    Attributes
    ----------
    CONVERGED
        The estimate passed every test, and its interval can be trusted.
    IMPRECISE
        It did, but the interval does not meet the tolerance.
    HEAVY_TAILED
        Rare large values may be missing from the draws, and so from the interval.
    CURVED
        The function is too far from a line, or a minimum from a parabola, around the estimate.
    TOO_MANY_UNKNOWNS
        Each one settled, but there are too many to rule out a flat combination of them.
    TOO_SHORT
        There are too few draws for the tests.
    FLAT
        In some direction, nothing was seen to pull x back.
    MOVING
        The draws point to an answer elsewhere.
    AT_A_BOUND
        They point beyond the bounds, or in `minimize` too near one to tell.
    UNDEFINED, OVERSHOT, REPELLED
        It diverged: by meeting NaN, by steps that were too long, or by being pushed away.

    Examples
    --------
    >>> import stochapprox as sa
    >>> sa.solve(lambda x, rng: 3 - x + rng.normal(), 0, 2000, seed=0).status == sa.Status.CONVERGED
    True
    """

    # In order of severity.
    CONVERGED = auto()
    IMPRECISE = auto()
    HEAVY_TAILED = auto()
    CURVED = auto()
    TOO_MANY_UNKNOWNS = auto()
    TOO_SHORT = auto()
    FLAT = auto()
    MOVING = auto()
    AT_A_BOUND = auto()
    UNDEFINED = auto()
    OVERSHOT = auto()
    REPELLED = auto()


Statuses = NDArray[np.str_]  # one for each replicate

_FLIP = "flip the oracle's sign or reorder its values, since each unknown moves along its own"
_MESSAGES = {
    Status.CONVERGED: "converged",
    Status.IMPRECISE: "did not reach the tolerance: take more steps",
    Status.HEAVY_TAILED: (
        "met values too skewed to trust the interval, or to stop at a tolerance: take more steps. "
        "The noise may have no mean, or x may have strayed to where the oracle explodes"
    ),
    Status.CURVED: (
        "spread over a curved part of the field, so the oracle's mean may not be zero at the "
        "average: take more steps, or smaller ones"
    ),
    Status.TOO_MANY_UNKNOWNS: (
        "settled in every unknown, but has too many for its steps to show that no combination of "
        "them is flat: take more steps, or with over 1000 unknowns, compare runs from different "
        "starts"
    ),
    Status.TOO_SHORT: (
        "is too short to show that it has settled, which takes some hundreds of steps: until then "
        "the average is the best estimate so far, and its interval is only a guide"
    ),
    Status.FLAT: (
        "did not settle, in some unknown or along some combination of the unknowns, so the "
        "interval cannot be trusted: take more steps or larger ones. If that does not help, the "
        "oracle is flat there. Some unknowns may stand in for others, a response may saturate at "
        "its target, or a TD state may be never visited"
    ),
    Status.MOVING: (
        "ended where the oracle's mean is not zero: take more steps or larger ones. If that does "
        f"not help, {_FLIP}; or else there is no root, the rule is biased by this noise, "
        "or the noise is so skewed that each value should be a mean of several draws"
    ),
    Status.AT_A_BOUND: (
        "ended against the bounds or the projection, with no evidence of a root there: unless that "
        f"constrained point is the answer, widen them, take more steps, or {_FLIP}"
    ),
    Status.UNDEFINED: (
        "met NaN from the oracle: keep x where it is defined, with bounds=, or if it fails by "
        "chance, pass skip_failures=True"
    ),
    Status.OVERSHOT: "diverged, by steps that overshoot: give a lower step_size, or bounds",
    Status.REPELLED: f"diverged, pushed away by the oracle: {_FLIP}; or else there is no root",
}
_WHEN_MINIMISING = {
    Status.FLAT: (
        "did not show that the function rises in every direction, so the interval cannot be "
        "trusted: allow more evaluations, or start at the answer's rough size. If that does not "
        "help, it is flat along some direction"
    ),
    Status.TOO_SHORT: (
        "is too short to show that it has found a minimum: until then the average is the best "
        "estimate so far, and its interval is only a guide"
    ),
    Status.MOVING: (
        "was still going downhill: allow more evaluations. If that does not help, there may be no "
        "minimum. For a maximum, return minus the function"
    ),
    Status.CURVED: (
        "ended where the function is far from a parabola, as in a valley that bends, so the "
        "interval cannot be trusted: allow more evaluations"
    ),
    Status.AT_A_BOUND: (
        "ended too near a bound to tell whether the minimum is on it: allow more evaluations"
    ),
    Status.UNDEFINED: _MESSAGES[Status.UNDEFINED].replace("NaN from the oracle", "NaN or infinity"),
    Status.REPELLED: "diverged: there is no minimum that way, or the gradient's sign is wrong",
}


def first_that_applies(
    conditions: dict[Status, Any], otherwise: Any = Status.CONVERGED
) -> Statuses:
    """Each condition has a flag for each replicate."""
    names = [status.value for status in conditions]
    return np.select(np.broadcast_arrays(*conditions.values()), names, np.asarray(otherwise, str))


def diverged(statuses: Statuses) -> NDArray[np.bool_]:
    return np.isin(statuses, [Status.UNDEFINED, Status.OVERSHOT, Status.REPELLED])


def describe(
    statuses: Statuses,
    failed_at: NDArray[np.int64],
    replicated: bool,
    minimises: bool,
    automatic: bool,
) -> str:
    """A sentence for each status, the most severe first."""
    messages = _MESSAGES | _WHEN_MINIMISING if minimises else _MESSAGES
    sentences = []
    for status in reversed(Status):
        members = statuses == status
        if not members.any():
            continue
        who = f"{members.sum()} of {len(statuses)} replicates" if replicated else "The run"
        steps = failed_at[members & (failed_at > 0)]
        at_step = "first at step" if replicated else "at step"
        when = f" ({at_step} {steps.min()})" if len(steps) else ""
        what, colon, advice = messages[status].partition(":")
        if automatic:  # the user has no step size to change
            advice = advice.replace(" or larger ones", "").replace(", or smaller ones", "")
        sentences.append(f"{who} {what}{when}{colon}{advice}.")
    return " ".join(sentences)
