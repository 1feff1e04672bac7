"""The estimators' overflow error, and a check for loops that do not run on the solver's."""

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.records.running_sums import LARGEST

OVERFLOW = "the sufficient statistics overflowed: look for extreme values in the data"


def check_overflow(*iterates: Array) -> None:
    """NaN counts as an overflow."""
    if not all(np.all(abs(iterate) < LARGEST) for iterate in iterates):
        raise ValueError(OVERFLOW)
