"""Running sums of the iterates, in memory that does not grow with the steps.

By default the burn-in is the largest power of two in a quarter of the steps so far. Sums are kept
for each doubling, so that the oldest can be dropped as the run goes on, and no result depends on
how many steps were planned.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import comb
from typing import Any

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox._solver.records.summary import Summary

# Larger iterates and values count as infinite. That leaves room for ΣS², which grows as n³.
LARGEST = 1e100

# Rows of a segment's sums, which pickled runs hold in this order. With y = x − centre,
# z = the point aimed at − centre, S the running sum of z after j steps, and H the oracle's value:
# the centre, Σy, Σy², Σz, ΣS, ΣS², ΣjS, Σ(move)², ΣH, ΣH², and the weighted sum of all x so far.
CENTRE, Y, YY, Z, S, SS, JS, MOVES, H, HH, WEIGHTED = range(11)
# Then Σy³, Σy⁴, ΣHy and ΣHy² for the y at which H was drawn, ΣH³, and the largest |H| at first and
# of late.
Y3, Y4, HY, HYY, HHH, FIRST, RECENT = range(11, 18)
# Then Σ(the move over a stride of steps)², x where the open stride began, and the latest |H| that
# was not zero, after the first step.
STRIDES, ANCHOR, NONZERO, ROWS = range(18, 22)
_STRIDES_PER_DOUBLING = 128  # of the steps
_EARLIER_DOUBLINGS = 3  # before the burn-in ends, whose wider spread shows the bias
_CARRIED = [WEIGHTED, FIRST, RECENT, ANCHOR, NONZERO]  # from one segment to the next
_TINY = np.finfo(float).tiny
_FIRST_STEPS = 16
_FADING = 0.5  # of the recent |H|, in each step


def in_range(new: Array, value: Array) -> Array:
    """For each replicate, whether its new iterate and its oracle's value are below `LARGEST`."""
    return np.asarray(((abs(new) < LARGEST) & (abs(value) < LARGEST)).all(axis=1))


def stride_length(step: int) -> int:
    """Long enough to outlast the noise's own memory, and short beside a relaxation time."""
    return max(2 ** step.bit_length() // (2 * _STRIDES_PER_DOUBLING), 1)


@dataclass(frozen=True)
class Stretch:
    """What is kept of a segment that the burn-in has passed. Arrays are flat."""

    count: int
    mean: Array
    variance: Array
    mean_aim: Array

    @staticmethod
    def of(count: int, sums: Array) -> "Stretch":
        mean, square, aim = sums[[Y, YY, Z]] / count
        return Stretch(count, sums[CENTRE] + mean, square - mean**2, sums[CENTRE] + aim)


class RunningSums:
    def __init__(self, x0: Array, burn_in: int | None) -> None:
        self.shape = x0.shape
        self.fixed_burn_in = burn_in
        self.segments: dict[int, Array] = {}  # by the number of steps before each
        self.sums = np.zeros((ROWS, x0.size))  # of the latest segment
        self.sums[ANCHOR] = x0.ravel()
        self.stride_end = 1
        self.earlier: list[Stretch] = []
        self._open_segment(0, x0)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """A run that was pickled without the row `NONZERO` gets one that passes its test."""
        vars(self).update(stored)
        if len(stored.get("sums", ())) == NONZERO:
            for first, old in self.segments.items():
                self.segments[first] = np.pad(old, [(0, 1), (0, 0)], constant_values=_TINY)
            self.sums = self.segments[self.first]

    def adopt(self, step: int, x: Array, first_values: Array) -> None:
        """Add the rows that release 1 did not keep. NaN makes a test pass over its segments."""
        for first, old in self.segments.items():
            sums = np.pad(old, [(0, ROWS - len(old)), (0, 0)], constant_values=np.nan)
            sums[STRIDES] = sums[MOVES]
            self.segments[first] = sums
        self.sums = self.segments[self.first]
        self.sums[FIRST] = np.repeat(first_values, x.shape[1])
        self.sums[RECENT] = 0
        self.sums[NONZERO] = _TINY
        self.sums[ANCHOR] = x.ravel()
        self.stride_end = step + 1
        self.earlier = []

    def add_if_in_range(
        self, step: int, x: Array, new: Array, aim: Array, value: Array, weight: float
    ) -> bool:
        """Add the step from x to `new`, and return True. If a number is too large, add nothing."""
        if not jit(_add_step)(self.sums, x, new, aim, value, step, self.first, weight):
            return False
        if step == self.stride_end or step == self.end:
            self._end_stride(step, new)
        if step == self.end:
            self._open_segment(step, new)
        return True

    def _end_stride(self, step: int, x: Array) -> None:
        self.sums[STRIDES] += np.square(x.ravel() - self.sums[ANCHOR])
        self.sums[ANCHOR] = x.ravel()
        self.stride_end = step + stride_length(step)

    def _open_segment(self, step: int, x: Array) -> None:
        """Begin one after `step` steps. It lasts until step `end`, or for good."""
        carried = self.sums[_CARRIED]
        self.segments[step] = self.sums = np.zeros_like(self.sums)
        self.sums[CENTRE] = x.ravel()
        self.sums[_CARRIED] = carried
        self.first = step
        if self.fixed_burn_in is None:
            self.end: int | None = max(2 * step, 1)
        else:
            self.end = self.fixed_burn_in if step < self.fixed_burn_in else None
        oldest = self._burn_in(step)
        for first, end in pairwise(self.segments):
            if first < oldest and self.fixed_burn_in is None:
                dropped = Stretch.of(end - first, self.segments[first])
                self.earlier = [*self.earlier, dropped][-_EARLIER_DOUBLINGS:]
        self.segments = {first: sums for first, sums in self.segments.items() if first >= oldest}

    def _burn_in(self, step: int) -> int:
        if self.fixed_burn_in is not None:
            return self.fixed_burn_in if step > self.fixed_burn_in else 0
        quarter = step // 4
        return 2 ** (quarter.bit_length() - 1) if quarter else 0

    def weighted_sum(self) -> Array:
        return self.sums[WEIGHTED].reshape(self.shape)

    def summary(self, step: int) -> Summary:
        burn_in = self._burn_in(step)
        count = step - burn_in
        firsts = [first for first in self.segments if burn_in <= first < step]
        segments = [
            (float(end - first), self.segments[first])
            for first, end in zip(firsts, [*firsts[1:], step], strict=True)
        ]
        oldest_length, oldest = segments[0]
        origin = self.segments[firsts[-1]][CENTRE]  # near the iterates, so no digits are lost
        about_origin = [sums[[Y, Z]] + n * (sums[CENTRE] - origin) for n, sums in segments]
        mean, mean_aim = np.sum(about_origin, axis=0) / count
        values, square_values, cubed_values = np.sum(
            [sums[[H, HH, HHH]] for _, sums in segments], axis=0
        )
        latest_length, latest = max(segments[-2:], key=lambda segment: segment[0])
        slope_score, curvature_score = _scores(segments, origin, mean)
        by_coordinate = {
            "average": origin + mean,
            "mean_x": origin + mean,
            "variance": _square_deviations(segments, origin, mean) / count,
            "scaling": _square_partial_sums(segments, origin, mean_aim) / count**2,
            "mean_aim": origin + mean_aim,
            "early_square_move": oldest[MOVES] / oldest_length,
            "late_square_move": latest[MOVES] / latest_length,
            "relaxations": _relaxations(segments, origin, mean),
            "mean_value": values / count,
            "mean_square_value": square_values / count,
            "mean_cubed_value": cubed_values / count,
            "first_value": self.sums[FIRST].copy(),
            "recent_value": self.sums[RECENT].copy(),
            "last_nonzero": self.sums[NONZERO].copy(),
            "slope_score": slope_score,
            "curvature_score": curvature_score,
        }
        by_replicate = {name: each.reshape(self.shape) for name, each in by_coordinate.items()}
        return Summary(burn_in=burn_in, count=count, **by_replicate)


def _square_deviations(segments: list[tuple[float, Array]], origin: Array, mean: Array) -> Array:
    """Σ(x − x̄)², from each segment's length and sums."""
    total = np.zeros(len(origin))
    for n, sums in segments:
        shift = sums[CENTRE] - origin - mean
        total += sums[YY] + shift * (2 * sums[Y] + n * shift)
    return np.maximum(total, 0)


def _relaxations(segments: list[tuple[float, Array]], origin: Array, mean: Array) -> Array:
    """Σ(stride)² ÷ (2·variance), with each segment's distances in units of its own strides.

    Otherwise one spell of long moves could speak for a run that stood still elsewhere.
    """
    count = sum(n for n, _ in segments)
    total = np.zeros(len(origin))
    longest = 0.0
    for n, sums in segments:
        if n >= longest / 4:  # one that has only begun borrows the pace of the one before
            pace = sums[STRIDES] / n
        longest = max(longest, n)
        total += _square_deviations([(n, sums)], origin, mean) / pace
    return count**2 / (2 * total)


def _scores(segments: list[tuple[float, Array]], origin: Array, mean: Array) -> tuple[Array, Array]:
    """The t-statistics of the line and the square term, when each H is regressed on its own x."""
    powers = np.zeros((5, len(origin)))  # Σ(x − x̄)ᵖ
    products = np.zeros((3, len(origin)))  # ΣH·(x − x̄)ᵖ
    for n, sums in segments:
        shift = sums[CENTRE] - origin - mean
        powers += _shifted([np.full_like(shift, n), *sums[[Y, YY, Y3, Y4]]], shift)
        products += _shifted(list(sums[[H, HY, HYY]]), shift)
    count, _, squares, cubes, fourths = powers
    # The square term, less the line that fits it best.
    along = products[2] - products[0] * squares / count - products[1] * (cubes / squares)
    length = fourths - squares**2 / count - cubes * (cubes / squares)
    noise = sum(sums[HH] for _, sums in segments) / count
    return products[1] / np.sqrt(squares * noise), along / np.sqrt(length) / np.sqrt(noise)


def _shifted(sums: list[Array], shift: Array) -> list[Array]:
    """Sums of (y + shift)ᵖ from those of yᵖ, for p = 0, 1, ..., by the binomial theorem."""
    return [
        sum((comb(p, k) * sums[k] * shift ** (p - k) for k in range(p)), sums[p])
        for p in range(len(sums))
    ]


def _square_partial_sums(segments: list[tuple[float, Array]], origin: Array, mean: Array) -> Array:
    """Σⱼ(Σᵢ≤ⱼ(zᵢ − z̄))². Within a segment, the j-th partial sum is before + Sⱼ + j·shift."""
    total = np.zeros(len(origin))
    before = np.zeros(len(origin))
    for n, sums in segments:
        shift = sums[CENTRE] - origin - mean
        total += sums[SS] + before * (n * before + 2 * sums[S] + shift * n * (n + 1))
        total += shift * (2 * sums[JS] + shift * n * (n + 1) * (2 * n + 1) / 6)
        before += sums[Z] + n * shift
    return np.maximum(total, 0)


def _add_step(
    sums: Array,
    x: Array,
    new: Array,
    aim: Array,
    value: Array,
    step: int,
    first: int,
    weight: float,
) -> bool:
    """For Numba. In NumPy this, with `in_range`, would take longer than the step itself."""
    before = x.ravel()
    after = new.ravel()
    aimed = aim.ravel()
    h = value.ravel()
    accepted = True
    for i in range(h.size):
        accepted &= (abs(after[i]) < LARGEST) & (abs(h[i]) < LARGEST)
    if not accepted:
        return False
    # Short loops: the compiler vectorises one only if it has few arrays to tell apart.
    for i in range(h.size):
        y = after[i] - sums[CENTRE, i]
        sums[Y, i] += y
        sums[YY, i] += y * y
    for i in range(h.size):
        sums[Z, i] = total = sums[Z, i] + (aimed[i] - sums[CENTRE, i])
        sums[S, i] += total
        sums[SS, i] += total * total
        sums[JS, i] += (step - first) * total
    for i in range(h.size):
        sums[MOVES, i] += (after[i] - before[i]) ** 2
        sums[WEIGHTED, i] += weight * before[i]
    for i in range(h.size):
        sums[H, i] += h[i]
        sums[HH, i] += h[i] * h[i]
        sums[HHH, i] += h[i] * h[i] * h[i]
    for i in range(h.size):
        y = after[i] - sums[CENTRE, i]
        sums[Y3, i] += y * y * y
        sums[Y4, i] += y * y * y * y
    for i in range(h.size):
        y = before[i] - sums[CENTRE, i]
        sums[HY, i] += h[i] * y
        sums[HYY, i] += h[i] * y * y
    for i in range(h.size):
        if step <= _FIRST_STEPS or sums[FIRST, i] == 0:
            sums[FIRST, i] = max(sums[FIRST, i], abs(h[i]))
        sums[RECENT, i] = max(_FADING * sums[RECENT, i], abs(h[i]))
    if step > 1:
        for i in range(h.size):
            sums[NONZERO, i] = abs(h[i]) if h[i] != 0 else sums[NONZERO, i]
    return True
