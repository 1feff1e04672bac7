"""The automatic step size: a damped Newton step, x ← x + rate·G·H, whose gain G is learned.

The iterates' own movement reveals the field's slope, as in adaptive stochastic approximation. A
gain that is too small lets them wander without meeting the force that it assumes. The regression
then rules that slope out, and so the gain grows until a force appears, whatever the units.

References
----------
T. L. Lai and H. Robbins (1979), "Adaptive Design and Stochastic Approximation", Annals of
Statistics 7(6).

C. Z. Wei (1987), "Multivariate Adaptive Stochastic Approximation", Annals of Statistics 15(3).
"""

import math

import numpy as np
from numpy.typing import NDArray

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox._solver.search.gain_regression import MAX_GROWTH, coupled_gain, own_response
from stochapprox._solver.search.local_fit import LocalFit
from stochapprox._solver.search.moments import Moments
from stochapprox._solver.search.newton_step import newton_step
from stochapprox._solver.search.noise_memory import NoiseMemory
from stochapprox._solver.search.scales import shows_scale
from stochapprox._solver.settings import RunSettings

MAX_MATRIX_UNKNOWNS = 20  # a larger matrix takes more than the default steps to learn

_FIRST_MOVE = 0.01  # as a share of x0
_SHORTEST_WINDOW = 8  # steps between revisions
_WINDOW_SHARE = 12  # later windows are this part of the steps so far
_MAX_CUT = 16.0  # of a gain in one revision, so that one wild value is soon forgotten
_CAUTIOUS_GROWTH = 1.1  # the most that a gain grows just after it proved unstable
_CONFINED = 16  # relaxation times in one window, where about four are intended
_BUFFERED_NUMBERS = 1 << 19  # samples wait in a buffer that fits the cache
_BUFFERED_STEPS = 64


def target_rate(step: int, size: int, group_size: int) -> float:
    """The share of its error that the iterate should lose in this step.

    Evidence of a root needs many relaxation times, and so a high rate. A curved field biases the
    average in proportion to the rate. In the end it falls as step^−0.6, as averaging asks.
    """
    # A matrix takes more to learn. Without one, the slowest direction must still be seen to settle.
    relaxations = max(44, 7 * size) if group_size == size else 36 * math.log(size) + 44
    wanted = relaxations * max(1 / step, float(step) ** -0.6 / 40)
    # A matrix evens out the directions, so that all can settle soon without overshooting.
    early = (1.5 if group_size == 1 else 3) / math.sqrt(step)
    # Least squares on one row at a time is stable below 2/(size + 2).
    return min(wanted, early, 1 / (group_size + 2))


class Tuner:
    """Each replicate learns from its own steps alone.

    Attributes
    ----------
    gain : ndarray, shape (replicates, groups, p, p)
        One group of all the coordinates for a matrix, or else a group for each.
    shared : bool
        Whether all coordinates have one gain.
    reach : ndarray, shape (replicates, size)
        The trust region: no coordinate moves further in one step.
    window, pool : Moments
        Of the steps since the last revision, and of the earlier ones that still count.
    """

    def __init__(self, x0: Array, settings: RunSettings) -> None:
        replicates, self.size = x0.shape
        # Separate gains would undo the rule's own scaling, and move a projection's fixed point.
        self.shared = not settings.rule._is_linear() or settings.project is not None
        matrix = not self.shared and self.size <= MAX_MATRIX_UNKNOWNS
        self.group_size = self.size if matrix else 1
        groups = self.size // self.group_size
        self.rule_memory = settings.rule.correlation_time

        self.gain = np.zeros((replicates, groups, self.group_size, self.group_size))
        self.coupled = np.zeros(0, np.int64)  # the replicates whose gain has left the diagonal
        self._gain_changed()
        self.growth_limit = np.full_like(x0, MAX_GROWTH)
        self.reach = self._common(_FIRST_MOVE * np.where(shows_scale(x0), abs(x0), 1.0))
        self.local_fit = LocalFit(x0, settings.bounds) if self.size == 1 else None

        self.window = Moments.empty(replicates, groups, self.group_size)
        self.pool = Moments.empty(replicates, groups, self.group_size)
        length = min(max(_BUFFERED_NUMBERS // x0.size, 1), _BUFFERED_STEPS)
        self.buffer = np.zeros((length, 2, x0.size))
        self.buffered = 0
        self.moves = np.zeros((3, x0.size))  # see `newton_step`
        self.memory = NoiseMemory(x0.shape)
        self.held = np.zeros(x0.shape, bool)  # which coordinates met a constraint in the window
        self.revised = 0
        self.due = _SHORTEST_WINDOW
        self.matrix_due = 12 * self.size

    def adopt(self, step: int, gain: Array, reach: Array) -> None:
        """Take over a run after `step` steps, from a tuner that kept other records."""
        self.gain = np.ascontiguousarray(gain)
        self.coupled = np.arange(len(gain) if self.group_size > 1 else 0)
        self._gain_changed()
        self.reach = self._common(reach)
        self.local_fit = None
        self.revised = step
        self.due = step + max(_SHORTEST_WINDOW, step // _WINDOW_SHARE)

    def rate(self, step: int) -> float:
        # Under momentum, a higher rate would overshoot.
        return min(target_rate(step, self.size, self.group_size), 1 / self.rule_memory)

    @property
    def separate_gains(self) -> Array | None:
        """Of shape (replicates, size), if each coordinate has a gain of its own and no matrix."""
        return None if self.shared or self.group_size > 1 else self.gain[:, :, 0, 0]

    def propose(self, step: int, x: Array, value: Array, direction: Array) -> tuple[Array, Array]:
        """The next iterate, and the root that the step aims at: x + G·value.

        `value` is the oracle's, and `direction` what the rule made of it.
        """
        rate = self.rate(step)
        if self.local_fit is not None and step <= LocalFit.STEPS:
            self.local_fit.add(x, value)
        if self.local_fit is not None and step <= LocalFit.SEARCH_STEPS:
            self.gain[:, 0, 0], self.reach, rate = self.local_fit.search(rate)
            self._gain_changed()
        elif step <= _SHORTEST_WINDOW and not self.revised:
            self._guess_gain(rate, value)
        reach = self.reach
        if self.local_fit is not None and step <= LocalFit.STEPS:
            reach = self.local_fit.wary(reach)
        records = self.moves, self.memory.sums, self.buffer[self.buffered]
        self.buffered += 1
        new, aim = jit(newton_step)(
            x, value, direction, self.gains, rate, reach, self.shared, step, records
        )
        if step == 1 and self.size == 1:  # only a step aside tells a root from a flat field
            new = np.where(value == 0, x + _FIRST_MOVE * self.reach, new)
        return new, aim

    def finish_step(self, step: int) -> None:
        if step == self.memory.block_end:
            self.memory.close_block(step)
        if step == self.due or self.buffered == len(self.buffer):
            self.window.add_samples(self.buffer[: self.buffered])
            self.buffered = 0
        if step == self.due:
            self._revise(step)
            self.revised = step
            self.due = step + max(_SHORTEST_WINDOW, step // _WINDOW_SHARE)

    def _gain_changed(self) -> None:
        diagonal = np.einsum("rgii->rgi", self.gain).flatten()
        self.gains = diagonal, self.gain, self.coupled

    def _common(self, sizes: Array) -> Array:
        """With one gain the coordinates have one unit."""
        return np.ones_like(sizes) * sizes.max(axis=1, keepdims=True) if self.shared else sizes

    def _guess_gain(self, rate: float, value: Array) -> None:
        """The gain at which the largest value so far would just use the reach."""
        diagonal = np.einsum("rgii->rgi", self.gain)  # a view
        guess = (self.reach / (rate * self._common(abs(value)))).reshape(diagonal.shape)
        usable = (guess > 0) & (guess < np.inf)
        diagonal[:] = np.where(usable & ((diagonal == 0) | (guess < diagonal)), guess, diagonal)
        self._gain_changed()

    def _revise(self, step: int) -> None:
        count = step - self.revised
        square_moves, clipped = self.moves[:2].reshape(2, -1, self.size) / count
        slack = self.moves[2].reshape(-1, self.size)
        self.memory.close_window(step, count, self.rate(step))
        surge = self._pool_the_window(step, square_moves)
        self._wake_silent_coordinates(step)
        if self.group_size > 1 and step >= self.matrix_due:
            self._revise_matrix()
            self.matrix_due = step + max(4 * self.size, step // 3)

        memory = self.memory.correlation_time()
        if self.size > 1:
            # A stiff direction looks like antithetic noise, and must not raise a gain.
            memory = np.maximum(memory, 1)
        response = own_response(self.pool, self.gain, self.rate(step), memory, self.shared)
        pulls_back = response.fitted > 2 * response.error
        # The values grow if a direction overshoots or spirals outward, or noise feeds on the error.
        unstable = surge & pulls_back & (self.size > 1)
        self.growth_limit = np.where(
            unstable, _CAUTIOUS_GROWTH, np.minimum(self.growth_limit**1.5, MAX_GROWTH)
        )
        # A gain that the reach or a constraint holds back has nothing to win by growing.
        held = self.held.all(axis=1, keepdims=True) if self.shared else self.held
        # But one unknown may converge on a bound, and a small gain would hide the slope there.
        idle = held & ~pulls_back & (self.size > 1)
        limit = np.where(idle | (self._common(clipped) > 0.5), 1.0, self.growth_limit)
        limit = np.where(unstable, 0.5, limit)
        factor = np.clip(1 / response.believed, 1 / _MAX_CUT, limit)
        # If every move was cut, the gain is far beyond what the reach can use.
        slack = self._common(slack)
        factor = np.where(slack > 0, np.minimum(factor, _MAX_CUT * slack), factor)
        self.gain *= factor.reshape(*self.gain.shape[:3], 1)
        self._gain_changed()

        # A long run trusts longer moves, so that in the end no skewed noise is cut off.
        spread = self._common(np.sqrt(self.pool.variances[0]))
        reach = np.maximum(max(2, math.sqrt(step) / 8) * spread, self.reach / 10)
        if self.size == 1:
            self.reach = np.where(held, np.maximum(reach, self.reach), self.reach)
        self.reach = np.where((spread > 0) & ~held, reach, self.reach)
        self.moves[:] = 0
        self.held[:] = False

    def _pool_the_window(self, step: int, square_moves: Array) -> NDArray[np.bool_]:
        """Returns whether a typical coordinate's values vary twice as much as they did.

        Old steps fade. Those from further away than today's moves would roam describe another
        slope, and fade at once.
        """
        recent, recent_values = self.window.variances
        earlier, earlier_values = self.pool.variances
        distance = earlier + (self.pool.means[0] - self.window.means[0]) ** 2
        # A free walk spreads by this much in each step.
        diffusion = square_moves * self.rule_memory * self.memory.correlation_time()
        roaming = diffusion * np.maximum(self.pool.weight[:, None], 4 / self.rate(step))
        # Moves that are far too long stay within a few of their own lengths.
        confined = diffusion * (step - self.revised) > 2 * _CONFINED * self.rule_memory * recent
        roaming = np.where((confined & ~self.held).all(axis=1, keepdims=True), 4 * recent, roaming)
        excess = np.where(roaming > 0, distance / roaming, 0).mean(axis=1)
        discount = (self.revised / step) / np.maximum(excess, 1) ** 2
        self.pool.absorb(self.window, np.nan_to_num(discount))

        shares = np.nan_to_num(recent_values / (recent_values + earlier_values), nan=0.5)
        return shares.mean(axis=1, keepdims=True) > 2 / 3

    def _wake_silent_coordinates(self, step: int) -> None:
        """One whose values were all zero at first has had no gain to revise."""
        diagonal = np.einsum("rgii->rgi", self.gain)
        if not diagonal.all():
            sizes = np.sqrt(self.pool.variances[1] + self.pool.means[1] ** 2)
            silent = (diagonal == 0).reshape(sizes.shape)
            self._guess_gain(self.rate(step), np.where(silent, sizes, 0))

    def _revise_matrix(self) -> None:
        gain = coupled_gain(self.pool, self.gain[:, 0])
        identity = np.eye(self.size, dtype=bool)
        # A coordinate that leans on a bound must stay out of the others' steps.
        rows = np.flatnonzero(self.held.any(axis=1))
        held = self.held[rows]
        apart = held[:, :, None] | held[:, None, :]
        gain[rows] = np.where(apart, abs(self.gain[rows, 0]) * identity, gain[rows])
        self.gain[:, 0] = gain
        self.coupled = np.flatnonzero(gain[:, ~identity].any(axis=1))
