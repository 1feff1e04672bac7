"""Observations that are known only to lie in an interval, such as below a limit of quantification.

Each enters the likelihood by the probability of its interval: method M3 of Beal (2001), "Ways to
fit a PK model with some data below the quantification limit", Journal of Pharmacokinetics and
Pharmacodynamics 28.
"""

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import stats
from scipy.special import log_ndtr

from stochapprox._arguments import Array
from stochapprox._tables.cells import optional_numbers, refuse_in
from stochapprox.em._mixed_effects.outcomes import Normal, Parameters


def intervals_in(frame: pd.DataFrame, y: Array) -> Array:
    """Each row's low and high end, or NaN if it is not censored; shape (2, rows).

    CENS is 1 where the truth is below y, and −1 where above. LIMIT is then the other end.
    """
    codes = optional_numbers(frame, "CENS")
    refuse_in(frame, "CENS", ~np.isin(codes, (-1, 0, 1)), "but CENS must be 0, 1 or -1")
    if not codes.any():
        return np.full((2, len(y)), np.nan)
    limits = optional_numbers(frame, "LIMIT", missing=np.copysign(np.inf, -codes))
    for code, side in ((1, "below"), (-1, "above")):
        reason = f"but with CENS {code}, LIMIT must be {side} the response"
        refuse_in(frame, "LIMIT", (codes == code) & (code * limits >= code * y), reason)
    return np.where(codes == 0, np.nan, np.sort([limits, y], axis=0))


def _standardised(outcome: Normal, ends: Array, prediction: Array, p: Parameters) -> list[Array]:
    """An open end stays open, even where the prediction is 0."""
    return [
        np.where(np.isinf(scaled), scaled, outcome.residual(end, prediction, p))
        for end, scaled in zip(ends, outcome.scaled(ends), strict=True)
    ]


def log_probabilities(outcome: Normal, ends: Array, prediction: Array, p: Parameters) -> Array:
    low, high = _standardised(outcome, ends, prediction, p)
    # Mirrored into the lower tail, where `log_ndtr` keeps its digits.
    mirrored = low > -high
    low, high = np.where(mirrored, -high, low), np.where(mirrored, -low, high)
    below_high = log_ndtr(high)
    if (low == -np.inf).all():
        return below_high
    return below_high + np.log(-np.expm1(log_ndtr(low) - below_high))


def draw_within(
    outcome: Normal, ends: Array, prediction: Array, p: Parameters, rng: Generator
) -> Array:
    noise = stats.truncnorm.rvs(*_standardised(outcome, ends, prediction, p), random_state=rng)
    return outcome.unscaled(outcome.scaled(prediction) + outcome.deviation(prediction, p) * noise)
