"""Runs and steppers that release 0.2 pickled, and those of 0.1 once `release_1` has read them."""

from typing import Any

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.inference.finding import Finding
from stochapprox._solver.loop import Loop
from stochapprox._solver.records.thinned_path import ThinnedPath
from stochapprox._solver.search.perturbation import PerturbationState
from stochapprox._solver.status import Status, first_that_applies


class StoredSummary:
    """What its interval came from. Release 0.1 kept none of these."""

    bias = lag = relaxations = mean_cubed_value = 0.0


def upgrade_loop(loop: Loop) -> None:
    failures, history, oracle = loop.failures, loop.history, loop.oracle
    failures.causes = first_that_applies(
        {Status.OVERSHOT: failures.causes == 7, Status.REPELLED: failures.causes == 8},
        Status.UNDEFINED,
    )
    if getattr(history, "thinned_path", None) is None:
        serves = ThinnedPath.serves(loop.x.shape[1])
        history.thinned_path = ThinnedPath(loop.x, loop.step) if serves else None
    else:
        vars(history.thinned_path)["first"] = 0
    if isinstance(oracle, PerturbationState):  # which goes on as such, however few its unknowns
        vars(oracle).setdefault("pins", None)
        del vars(oracle)["retreat"]
        oracle.probes.saw_a_parabola = vars(oracle.probes).pop("latest_far_rise") > 0
        oracle.start_trials(loop.x)


def upgrade_run(stored: dict[str, Any]) -> dict[str, Any]:
    """Its status is all that its flags tell, and its message keeps the rest."""
    loop, summary = stored["_loop"], stored.pop("_summary")
    upgrade_loop(loop)
    statuses = first_that_applies(
        {Status.CONVERGED: np.ravel(stored["converged"]), Status.FLAT: ~stored["_failed"]},
        np.where(loop.failures.failed, loop.failures.causes, Status.OVERSHOT.value),
    )
    finding = Finding(
        burn_in=summary.burn_in,
        average=summary.average,
        spread=_spread(summary),
        margin=summary.lag + np.zeros_like(summary.average),
        degrees=np.zeros_like(summary.average),
        statuses=statuses,
    )
    return {"skipped": 0, **stored, "_finding": finding}


def _spread(summary: Any) -> Array:
    """By that release's formula."""
    count = summary.count
    with np.errstate(all="ignore"):
        skewness = np.nan_to_num(
            abs(summary.mean_cubed_value) / summary.mean_square_value**1.5, posinf=0
        )
    skew = np.maximum(skewness / np.sqrt(count) - 10 / count, 0)
    widening = 1 + 10 * skew**2 * ((summary.relaxations > 10) & (count >= 100))
    spread = np.hypot(widening * np.sqrt(summary.scaling / count), summary.bias / 4)
    return spread if count > 1 else spread + np.inf
