"""Each column's range in the whole data, and its scales in a sample.

The scales follow the column's units, and ignore its outliers and the gaps between its clusters.
"""

import math
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.em._gaussian_mixture.sources import Source

_LARGEST_VALUE = 1e100  # sums of squares of such values are still finite
_WINDOWS = 64  # a window of this part of the distinct values seldom spans two clusters
_WIDTH_OF_NORMAL = 3.2  # standard deviations: its usual gap times its number of gaps
_GAPS_IN_UNIT = 3  # at least, or the levels of a binary column would pass for clusters
_FINE_GAPS = 0.1  # of a column's gaps may be below its step, as where a mean was filled in
_FINEST_STEP = 3e-5  # of a unit: a finer one's variance is lost in rounding a covariance
_CONSTANT_STEP = math.sqrt(12e-6)  # a constant column has no unit, and gets scikit-learn's floor
_EXCESS = 1 + 1e-9  # so that rounding does not choose between equal counts
_MANY, _DOMINANT = 100, 0.25  # rows, or a part of them: so many on one value are no accident


class ColumnRanges(NamedTuple):
    """Of the known values in rows that have weight. If there are none, it is from ∞ to −∞."""

    minima: Array
    maxima: Array
    any_missing: bool

    @staticmethod
    def of(source: Source) -> "ColumnRanges":
        minima, maxima, missing = zip(*source.map(_describe_piece, None), strict=True)
        return ColumnRanges(np.min(minima, axis=0), np.max(maxima, axis=0), any(missing))

    @property
    def widths(self) -> Array:
        """1 for a constant column."""
        return np.where(self.maxima > self.minima, self.maxima - self.minima, 1.0)


def check_range(rows: Array) -> bool:
    """Refuse infinity, and say whether a value is missing."""
    low = rows.min(initial=0)
    high = rows.max(initial=0)
    any_missing = math.isnan(low)
    if any_missing:
        low = np.nanmin(rows, initial=0)
        high = np.nanmax(rows, initial=0)
    if max(-low, high) > _LARGEST_VALUE:
        column = np.argwhere(abs(rows) > _LARGEST_VALUE)[0, 1]
        raise ValueError(
            f"column {column} of X contains infinity, or a value beyond {_LARGEST_VALUE:g}. "
            "Use NaN for a missing value"
        )
    return any_missing


def _describe_piece(rows: Array, weights: Array) -> tuple[Array, Array, bool]:
    return *_extremes(rows, weights), check_range(rows)


@jit
def _extremes(rows: Array, weights: Array) -> tuple[Array, Array]:
    minima, maxima = np.full(rows.shape[1], np.inf), np.full(rows.shape[1], -np.inf)
    for i in range(len(rows)):
        for j in range(rows.shape[1] if weights[i] > 0 else 0):
            minima[j] = rows[i, j] if rows[i, j] < minima[j] else minima[j]
            maxima[j] = rows[i, j] if rows[i, j] > maxima[j] else maxima[j]
    return minima, maxima


class ColumnScales(NamedTuple):
    centres: Array  # the middle one of the distinct values
    units: Array  # their spread, which ties do not shrink
    steps: Array  # δ, in which the values were recorded
    widths: Array  # of a narrow component: a unit, or a step where many rows have one value

    @staticmethod
    def of(values: Array, counts: Array, ranges: ColumnRanges) -> "ColumnScales":
        """`counts` says how many observations each row stands for."""
        columns = np.ascontiguousarray(values.T)
        centres, units, steps, ties = _scales(columns, columns.argsort(), counts)
        varied = units > 0  # in the sample
        units = np.where(varied, units, ranges.widths)
        steps = np.maximum(steps, _FINEST_STEP * units)
        steps[ranges.minima == ranges.maxima] = _CONSTANT_STEP
        widths = np.where(ties > min(_MANY, _DOMINANT * counts.sum()) * _EXCESS, steps, units)
        return ColumnScales(np.where(varied, centres, ranges.minima), units, steps, widths)


@jit
def _scales(columns: Array, order: Array, counts: Array) -> Array:
    """Each column's centre, unit, step and largest count of a value, or zeros if it is constant."""
    found = np.zeros((4, len(columns)))
    levels, below = np.zeros(len(counts)), np.zeros(len(counts) + 1)
    for j, column in enumerate(columns):
        size = 0  # of the distinct `levels`. `below` counts the observations below each
        for i in order[j]:
            if math.isnan(column[i]):  # NaN goes last
                break
            if not size or column[i] > levels[size - 1]:
                levels[size], below[size + 1] = column[i], below[size]
                size += 1
            below[size] += counts[i]
        if size > 1:
            found[0, j] = levels[size // 2]
            usual_gap = _gap(levels[:size], max((size - 1) // _WINDOWS, 1), 0.5)
            found[1, j] = usual_gap * max((size - 1) / _WIDTH_OF_NORMAL, _GAPS_IN_UNIT)
            mode, most = -1, 1.5  # only a repeated value shows that a column was rounded
            for i in range(size):
                if below[i + 1] - below[i] > most * _EXCESS:
                    mode, most = i, below[i + 1] - below[i]
            if mode >= 0:
                found[2, j] = _step(levels[:size], mode, _FINEST_STEP * found[1, j])
                found[3, j] = most
    return found


@jit
def _gap(levels: Array, window: int, quantile: float) -> float:
    """A quantile of the mean gap in each run of so many gaps.

    This is Hoare's selection: Numba's own takes seconds to compile.
    """
    gaps = np.empty(len(levels) - window)
    for i in range(len(gaps)):
        gaps[i] = (levels[i + window] - levels[i]) / window
    rank, size = int(quantile * (len(gaps) - 1)), len(gaps)
    while True:
        pivot, less, equal = gaps[size // 2], 0, 0
        for i in range(size):
            less += gaps[i] < pivot
            equal += gaps[i] == pivot
        if less <= rank < less + equal:
            return pivot
        lower, kept = rank < less, 0
        for i in range(size):
            gaps[kept] = gap = gaps[i]
            kept += gap < pivot if lower else gap > pivot
        rank, size = rank if lower else rank - less - equal, kept


@jit
def _step(levels: Array, mode: int, finest: float) -> float:
    """Nearly the least gap. The commonest value's interval cannot reach past its neighbours."""
    step = _gap(levels, 1, _FINE_GAPS)
    for i in range(max(mode, 1), min(mode + 2, len(levels))):
        if levels[i] - levels[i - 1] > finest:
            step = min(step, levels[i] - levels[i - 1])
    return step
