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
_FINE_GAPS = 0.1  # of a column's gaps may be below its step
_SAME_GAP = 1e-4  # relative: lets through levels that were stored in float32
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
    levels: Array  # how many distinct values there are

    @staticmethod
    def of(values: Array, counts: Array, ranges: ColumnRanges) -> "ColumnScales":
        """`counts` says how many observations each row stands for."""
        columns = np.ascontiguousarray(values.T)
        centres, units, steps, ties, levels = _scales(columns, columns.argsort(), counts)
        varied = units > 0  # in the sample
        units = np.where(varied, units, ranges.widths)
        # Only a repeated value shows that a column was rounded.
        steps = np.maximum(np.where(ties > 0, steps, 0), _FINEST_STEP * units)
        steps[ranges.minima == ranges.maxima] = _CONSTANT_STEP
        widths = np.where(ties > min(_MANY, _DOMINANT * counts.sum()) * _EXCESS, steps, units)
        return ColumnScales(np.where(varied, centres, ranges.minima), units, steps, widths, levels)


def largest_steps(source: Source, deviations: Array) -> Array:
    """What these rows allow of each column's step, however few they are. ∞ for a constant one."""
    steps = np.min(list(source.map(_gaps_of_piece, None)), axis=0)
    return np.maximum(steps, _FINEST_STEP * deviations)


def _gaps_of_piece(rows: Array, weights: Array) -> Array:
    columns = np.ascontiguousarray(rows[weights > 0].T, float)
    steps = _scales(columns, columns.argsort(), np.ones(columns.shape[1]))[2]
    return np.where(steps > 0, steps, np.inf)


@jit
def _scales(columns: Array, order: Array, counts: Array) -> Array:
    """Each column's centre, unit, step, largest tie and levels, or zeros if it is constant."""
    found = np.zeros((5, len(columns)))
    levels, tallies = np.zeros(len(counts)), np.zeros(len(counts))
    for j, column in enumerate(columns):
        size = 0  # of the distinct `levels`, whose observations `tallies` counts
        for i in order[j]:
            if math.isnan(column[i]):  # NaN goes last
                break
            if not size or column[i] > levels[size - 1]:
                levels[size], tallies[size] = column[i], 0.0
                size += 1
            tallies[size - 1] += counts[i]
        if size > 1:
            found[0, j] = levels[size // 2]
            usual_gap = _gap(levels[:size], max((size - 1) // _WINDOWS, 1), 0.5)
            found[1, j] = usual_gap * max((size - 1) / _WIDTH_OF_NORMAL, _GAPS_IN_UNIT)
            found[4, j] = size
            size = _without_strays(levels[:size], tallies)
            mode, most = -1, 1.5
            for i in range(size):
                if tallies[i] > most * _EXCESS:
                    mode, most = i, tallies[i]
            found[2, j] = _step(levels[:size], mode, _FINEST_STEP * found[1, j])
            found[3, j] = most if mode >= 0 else 0.0
    return found


@jit
def _without_strays(levels: Array, tallies: Array) -> int:
    """Drop each level that lies off an even grid, as a mean that was filled in does.

    The grid is that of its two neighbours and theirs. A level exactly halfway may belong to a finer
    grid, so it stays unless it is rarer than both. Returns how many are left, at the front.
    """
    size, kept = len(levels), 0
    for i in range(size):
        if kept and i + 1 < size:
            step = levels[i + 1] - levels[kept - 1]
            before = levels[kept - 1] - levels[kept - 2] if kept > 1 else step
            after = levels[i + 2] - levels[i + 1] if i + 2 < size else step
            even = size > 3 and max(abs(before - step), abs(after - step)) < _SAME_GAP * step
            halfway = abs(2 * (levels[i + 1] - levels[i]) - step) < _SAME_GAP * step
            if even and (not halfway or tallies[i] < min(tallies[kept - 1], tallies[i + 1])):
                continue
        levels[kept], tallies[kept] = levels[i], tallies[i]
        kept += 1
    return kept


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
