"""A run's finding, from the best evidence that it has."""

from dataclasses import replace

import numpy as np

from stochapprox._solver.inference import path
from stochapprox._solver.inference.finding import Finding
from stochapprox._solver.inference.minimum import check_minimum
from stochapprox._solver.inference.path_estimate import summarise
from stochapprox._solver.loop import Loop
from stochapprox._solver.search.perturbation import PerturbationState
from stochapprox._solver.search.trust_region import TrustRegionState
from stochapprox._solver.status import Status

# A sample that lacks its share of rare large values has a low mean and looks too precise. Theory
# widens the interval by about lopsidedness², but for the true skewness, which such a sample
# understates. This factor is the one at which log-normal and Pareto noise are covered.
_SKEW_ALLOWANCE = 10
_MOST_SKEW = 0.9  # at 1, one value outweighs all the others
_MOST_SKEW_TO_SELECT = 0.1  # which asks for 100·skewness² values


def find(loop: Loop, selects: bool = False) -> Finding:
    """A tolerance `selects` the narrowest intervals, which under skewed noise miss most."""
    oracle = loop.oracle
    with np.errstate(all="ignore"):  # what a run has not seen has no statistics
        if isinstance(oracle, TrustRegionState):
            finding = check_minimum(oracle)
        else:
            finding = _check_path(loop, _MOST_SKEW_TO_SELECT if selects else _MOST_SKEW)
        if isinstance(oracle, PerturbationState):
            finding = _confirmed(finding, oracle)
    failures = loop.failures
    return replace(finding, statuses=np.where(failures.failed, failures.causes, finding.statuses))


def _check_path(loop: Loop, most_skew: float) -> Finding:
    summary = summarise(loop)
    noisy = ~(path.vanished(loop, summary) | summary.exact)
    finding = path.judge(loop, summary, noisy)
    skew = np.where(summary.has_mixed, summary.skew, 0)  # the approach itself skews the values
    finding = replace(finding, spread=finding.spread * (1 + _SKEW_ALLOWANCE * skew**2))
    return finding.unless((noisy & (skew > most_skew)).any(axis=1), Status.HEAVY_TAILED)


def _confirmed(finding: Finding, search: PerturbationState) -> Finding:
    """A point that has passed no check must at least have been tried."""
    went_back = search.went_back_at > (finding.burn_in + search.step) // 2
    finding = finding.unless((went_back | search.incumbent.start_is_best)[:, 0], Status.MOVING)
    converged = (finding.statuses == Status.CONVERGED)[:, None]
    average = np.where(converged, finding.average, search.incumbent.answer)
    return replace(finding, average=average, margin=finding.margin + abs(average - finding.average))
