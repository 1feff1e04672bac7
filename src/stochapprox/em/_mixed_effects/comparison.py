"""The likelihood-ratio test of two nested fits."""

import math
import zlib
from typing import NamedTuple

import numpy as np
from scipy import stats

from stochapprox._tables.cells import optional_numbers
from stochapprox.em._mixed_effects.saving import Record
from stochapprox.em._mixed_effects.study import Study

_SLACK = 0.05  # in log-likelihood, beyond its noise, by which the larger model may fit worse
_NOISE_MULTIPLE = 4
_NORMAL_ERRORS = {"additive", "proportional", "combined", "combined1"}


class LikelihoodRatioTest(NamedTuple):
    statistic: float
    degrees_of_freedom: int
    p_value: float


def checksum(study: Study) -> int:
    """Of the responses, and of an event table's doses, in any order and to single precision."""
    values = [study.y[study.wanted]]
    if study.model._reads_history:
        amounts, times = (optional_numbers(study.table.frame, name) for name in ("AMT", "TIME"))
        values += [amounts[amounts > 0], times[(amounts > 0) | study.wanted]]
    return zlib.crc32(b"".join(np.sort(each).astype("<f4").tobytes() for each in values))


def likelihood_ratio_test(first: Record, second: Record) -> LikelihoodRatioTest:
    smaller, larger = sorted((first, second), key=lambda record: len(_fitted(record)))
    _check_comparable(smaller, larger)
    added = _fitted(larger) - _fitted(smaller)
    gain = larger.estimate.log_likelihood - smaller.estimate.log_likelihood
    noise = math.hypot(*(each.estimate.log_likelihood_error for each in (smaller, larger)))
    if gain < -_SLACK - _NOISE_MULTIPLE * noise:
        raise ValueError(
            f"the larger model fits worse, by {-gain:.2f} in log-likelihood, so it is at a lesser "
            "maximum or does not contain the smaller: start it from the smaller one's estimates"
        )
    statistic = max(2 * gain, 0.0)
    p_value = stats.chi2.sf(statistic, len(added))
    spreads = [name for name in added if name.startswith(("var(", "sd("))]
    if len(spreads) == 1 and spreads[0] not in smaller.structure.held:  # it was zero, at an edge
        without = stats.chi2.sf(statistic, len(added) - 1) if len(added) > 1 else statistic == 0
        p_value = (p_value + without) / 2
    return LikelihoodRatioTest(statistic, len(added), float(p_value))


def _fitted(record: Record) -> set[str]:
    """A covariance has one name, whichever of its effects comes first."""
    names = np.array(record.structure.names)[record.structure.free].tolist()
    return {
        f"cov({', '.join(sorted(name[4:-1].split(', ')))})" if name.startswith("cov(") else name
        for name in names
    }


def _check_comparable(smaller: Record, larger: Record) -> None:
    checksums = {smaller.checksum, larger.checksum} - {None}
    if smaller.observations != larger.observations or len(checksums) > 1:
        raise ValueError("the two fits are of different responses or doses, so they do not compare")
    if not (smaller.estimate.converged and larger.estimate.converged):
        raise ValueError("both fits must have converged: see their messages")
    kinds = [np.atleast_1d(each.outcome).tolist() for each in (smaller, larger)]
    same_laws = all(
        a == b or "own" in (a, b) or {a, b} <= _NORMAL_ERRORS for a, b in zip(*kinds, strict=False)
    )
    if smaller.model != larger.model or not same_laws or not _fitted(smaller) < _fitted(larger):
        raise ValueError(
            "the test needs one model to be the other with fewer estimates: compare these by "
            "their aic or bic"
        )
