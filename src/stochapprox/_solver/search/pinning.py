"""Coordinates that simultaneous perturbation has pushed against a bound.

A wide probe cannot tell a minimum on the bound from one just inside it. So such a coordinate is
pinned to the bound, and some steps compare f there with f a gap further in. The gap shrinks each
time that the bound proves lower, until noise hides the difference. If the bound proves higher, the
coordinate is released, with probes as narrow as the gap.
"""

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.box import Flags

_CHECK_EVERY = 3  # steps, while other coordinates are free
# Every third check spans this share of the gap, whose ends may be level on either side of a dip.
_INNER = 1 / 3
_FEWEST = 5  # slopes, for a test
_TO_PIN = 2.5  # standard errors. A pin proves nothing yet, so it may come early
_TO_RELEASE = 3
_TO_SHRINK = 4
_FASTEST_SHRINKING = 8
_HIDDEN = 16  # slopes. A gap that needs more to show its rise is as narrow as the noise allows
_NARROWEST = 1e-7  # as a share of the bound's size, below which rounding spoils a difference
_NARROWEST_AT_ZERO = 1e-10  # as a share of the first gap
_WIDEST = 100  # times the first gap


class _Slopes:
    """Sums for a t-test of each coordinate."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.total, self.squares = (np.zeros(shape) for _ in range(3))

    def add(self, where: Flags, slopes: Array) -> None:
        slopes = np.where(where, slopes, 0)
        self.count += where
        self.total += slopes
        self.squares += slopes**2

    def forget(self, where: Flags) -> None:
        self.count[where] = self.total[where] = self.squares[where] = 0

    @property
    def score(self) -> Array:
        """The t-statistic, reduced to about a normal one."""
        scatter = np.maximum(self.squares - self.total**2 / self.count, 0)
        score = self.total / np.sqrt(scatter) / (1 + _FEWEST / self.count)
        return np.where((self.count >= _FEWEST) & ~np.isnan(score), score, 0)


class Pins:
    """Arrays have shape (replicates, size).

    Attributes
    ----------
    inward : ndarray
        1 for a coordinate that is pinned to its lower bound, −1 for the upper, and otherwise 0.
    proven : ndarray
        The narrowest gap across which f rose from the bound. The minimum lies within it.
    """

    def __init__(self, shape: tuple[int, ...], lower: Array, upper: Array) -> None:
        self.lower, self.upper = lower, upper
        self.inward = np.zeros(shape)
        self.gap = np.zeros(shape)
        self.first_gap = np.zeros(shape)
        self.proven = np.zeros(shape)
        self.resolved = np.zeros(shape, bool)  # whether the gap has stopped shrinking fast
        self.approach, self.outer, self.inner = (_Slopes(shape) for _ in range(3))

    @property
    def pinned(self) -> Flags:
        return np.asarray(self.inward != 0)

    @property
    def approaching(self) -> Flags:
        """Whether a free coordinate seems to be pushed against a bound."""
        return self.approach.score > 1

    @property
    def none_free(self) -> Flags:
        """Of shape (replicates, 1)."""
        return np.asarray((self.pinned | (self.lower == self.upper)).all(axis=1, keepdims=True))

    @property
    def bound(self) -> Array:
        return np.where(self.inward > 0, self.lower, self.upper)

    @property
    def vouched_for(self) -> Flags:
        """Whether the minimum is on the bound, as far as the noise lets anyone see."""
        doubted = np.minimum(self.outer.score, self.inner.score) < -_TO_RELEASE / 2
        # Across most of the range, f can rise from a plateau on the far side of the true minimum.
        narrow = self.proven < (self.upper - self.lower) / 2
        resolved = narrow & (self.resolved | (self.outer.count > _HIDDEN))
        return np.asarray(self.pinned & resolved & ~doubted)

    def release(self, rows: Flags) -> None:
        self.inward = np.where(rows, 0, self.inward)
        for slopes in (self.approach, self.outer, self.inner):
            slopes.forget(np.broadcast_to(rows, self.inward.shape))

    def checks_in(self, step: int) -> Flags:
        """The replicates that spend this step on their pinned coordinates."""
        due = self.none_free | (step % _CHECK_EVERY == 0)
        return np.asarray(due & self.pinned.any(axis=1, keepdims=True))

    def radii_in(self, step: int) -> Array:
        return np.where(self.pinned, self.gap / 2 * (_INNER if self._is_inner(step) else 1), 0)

    def _is_inner(self, step: int) -> bool:
        return step // _CHECK_EVERY % 3 == 0

    def learn(
        self, step: int, slopes: Array, shift: Array, radii: Array, checks: Flags
    ) -> tuple[Flags, Flags]:
        """Return the coordinates that this step pinned, and those that it released.

        `slopes` is f's rise along each coordinate's radius, and `shift` how far the bounds moved
        the probes' centre from x.
        """
        checked = self.pinned & checks
        (self.inner if self._is_inner(step) else self.outer).add(checked, slopes * self.inward)
        outer = self.outer.score
        released = np.minimum(outer, self.inner.score) < -_TO_RELEASE
        rose = (outer > _TO_SHRINK) & ~released
        slow = self.outer.count > _HIDDEN

        near = (shift != 0) & ~self.pinned & ~checks
        self.approach.add(near, slopes * np.sign(shift))
        approach = self.approach.score
        caught = near & (approach > _TO_PIN)
        self.approach.forget(caught | (approach < -1))
        # A first gap that shows nothing is too narrow for this noise.
        blind = np.isinf(self.proven) & (self.outer.count > _HIDDEN) & (abs(outer) < _TO_PIN / 2)
        blind &= 2 * self.gap <= self.upper - self.lower
        blind &= self.gap < _WIDEST * self.first_gap
        if not (caught | rose | released | blind).any():
            return caught, released

        self.inward = np.where(caught, np.sign(shift), np.where(released, 0, self.inward))
        self.gap = np.where(caught, 2 * radii, np.where(blind, 2 * self.gap, self.gap))
        self.first_gap = np.where(caught, self.gap, self.first_gap)
        narrowest = np.maximum(_NARROWEST * abs(self.bound), _NARROWEST_AT_ZERO * self.first_gap)
        narrowest = np.minimum(narrowest, self.gap)
        # The radii changed during an approach, so its gap has still to be proven.
        self.proven = np.where(caught, np.inf, np.where(rose, self.gap, self.proven))
        self.resolved = np.where(rose, slow | (self.gap <= narrowest), self.resolved & ~caught)
        shrinking = np.clip(outer / _TO_SHRINK, 2, _FASTEST_SHRINKING)
        self.gap = np.where(rose, np.maximum(self.gap / shrinking, narrowest), self.gap)
        self.outer.forget(rose | released | blind)
        self.inner.forget(rose | released | blind)
        return caught, released
