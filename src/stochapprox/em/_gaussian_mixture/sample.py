"""The rows that a search reads: all of them, or a sample and the outliers that it missed.

They are sorted and merged, so that neither their order nor their repetition can change a start.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture.columns import ColumnRanges, ColumnScales
from stochapprox.em._gaussian_mixture.sources import Source

_MIN_SAMPLE = 10_000  # rows: with fewer, their noise chooses between optima that are close
_SAMPLE_PER_COMPONENT = 50  # rows,
_SAMPLE_PER_COLUMN = 10  # or this many for each column of its covariance matrix
_SAMPLE_FRACTION = 0.03  # of large data, so that the search stays a fixed part of the work,
_MAX_SAMPLE_NUMBERS = 200_000  # up to this many numbers
_TAIL = 0.01  # of a column's values at each end, which may be outliers
_FENCE = 2  # ranges of the other values: beyond 11 standard deviations, for a normal column
_MAX_OUTLIERS = 200  # where there are more, a sample represents them


class Rows(NamedTuple):
    values: Array  # (m, d)
    weights: Array  # (m,)


class SearchSample(NamedTuple):
    rows: Rows  # whose weights add up to 1
    scales: ColumnScales
    ends: Array  # (2, d): each column's least and greatest value
    size: float  # how many observations the rows stand for, which sets how well they can be fitted
    any_missing: bool

    def standardised(self, values: Array) -> Array:
        """In the columns' units, with the centre for a missing value."""
        points = (values - self.scales.centres) / self.scales.units
        return np.nan_to_num(points) if self.any_missing else points


def size_for(source: Source, components: int, covariance_type: str) -> int | None:
    """How many rows to draw, or None where a sample would save little."""
    size = min(_SAMPLE_FRACTION * source.count, _MAX_SAMPLE_NUMBERS / source.features)
    each = _SAMPLE_PER_COLUMN * source.features if covariance_type == "full" else 0
    size = int(max(size, _MIN_SAMPLE, components * max(each, _SAMPLE_PER_COMPONENT)))
    return size if source.count > 2 * size else None


def draw(source: Source, ranges: ColumnRanges, size: int | None, rng: Generator) -> Any:
    """The `SearchSample`, which stays on the cluster if the source is there."""
    defer = source.defer
    if size is None:
        rows = defer(_joined, source.deferred_map(Rows, None))
        return defer(_prepared, rows, ranges, source.observations)

    drawn = defer(_joined, source.deferred_map(Rows, source.draw(rng, size)))
    low, high = source.result(defer(_fences, drawn, ranges))
    if (ranges.minima < low).any() or (ranges.maxima > high).any():
        outliers = source.deferred_map(_outliers, None, low, high)
        drawn = defer(_with_outliers, drawn, outliers, low, high, source.total_weight)
    return defer(_prepared, drawn, ranges, min(size, source.observations))


def _joined(pieces: list[Rows]) -> Rows:
    values, weights = map(np.concatenate, zip(*pieces, strict=True))
    return (
        Rows(values, weights) if weights.all() else Rows(values[weights > 0], weights[weights > 0])
    )


def _fences(rows: Rows, ranges: ColumnRanges) -> tuple[Array, Array]:
    """Values below the first or above the second are outliers."""
    ordered = np.sort(rows.values, axis=0)  # NaN goes last
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=0) - 1, 0)
    tail, each = (_TAIL * last).astype(int), np.arange(len(last))
    low, high = ordered[tail, each], ordered[last - tail, each]
    margin = np.where(high > low, _FENCE * (high - low), _TAIL * ranges.widths)
    margin = np.fmax(margin, np.spacing(abs(high)))
    return np.nan_to_num(low) - margin, np.nan_to_num(high) + margin


def _remoteness(values: Array, low: Array, high: Array) -> Array:
    """How far each row is beyond the fences, in their widths. It is negative within them."""
    return np.fmax.reduce(np.maximum(low - values, values - high) / (high - low), 1, initial=-1)


def _outliers(values: Array, weights: Array, low: Array, high: Array) -> Rows:
    """The piece's remotest rows beyond the fences."""
    (entries,) = ((values < low) | (values > high)).ravel().nonzero()
    beyond = np.unique(entries // values.shape[1])
    beyond = beyond[weights[beyond] > 0]
    beyond = beyond[np.argsort(_remoteness(values[beyond], low, high))[-_MAX_OUTLIERS:]]
    return Rows(values[beyond], weights[beyond])


def _with_outliers(
    drawn: Rows, pieces: list[Rows], low: Array, high: Array, total_weight: float
) -> Rows:
    """A stratified sample: the remotest rows with their own weights, and the draw for the rest.

    A single row far enough away changes the best fit, so none may be left to chance.
    """
    outliers = _joined(pieces)
    remoteness = _remoteness(outliers.values, low, high)
    limit = np.sort(remoteness)[-_MAX_OUTLIERS] if len(remoteness) >= _MAX_OUTLIERS else 0.0
    taken = remoteness > limit
    rest = drawn.values[_remoteness(drawn.values, low, high) <= limit]
    weight = (total_weight - outliers.weights[taken].sum()) / len(rest)
    return _joined(
        [
            Rows(rest, np.full(len(rest), weight)),
            Rows(outliers.values[taken], outliers.weights[taken]),
        ]
    )


def _prepared(rows: Rows, ranges: ColumnRanges, size: float) -> SearchSample:
    """The distinct rows, in the order of a projection on which different ones almost never tie."""
    values, total = rows.values, rows.weights.sum()
    scales = ColumnScales.of(values, rows.weights * (size / total), ranges)
    points = (values - scales.centres) / scales.units
    if ranges.any_missing:
        points[np.isnan(points)] = math.pi
    order = np.argsort((points * np.sin(np.arange(1, values.shape[1] + 1))).sum(axis=1))
    points = points[order]
    firsts = np.flatnonzero(np.concatenate([[True], (points[1:] != points[:-1]).any(axis=1)]))
    distinct = Rows(values[order[firsts]], np.add.reduceat(rows.weights[order], firsts) / total)
    return SearchSample(distinct, scales, np.array(ranges[:2]), size, ranges.any_missing)
