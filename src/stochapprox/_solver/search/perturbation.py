"""Simultaneous perturbation (SPSA), as an oracle that finds its own gains.

For radii c and random signs Δ, two evaluations give the slope δ = [f(x + cΔ) − f(x − cΔ)]/2. With
the mean rise D of f over such a probe, −cΔ·δ/(2D) is Newton's step along it, and that is the
oracle's value. It is damped once the iterates only follow the noise.

References
----------
J. C. Spall (1992), "Multivariate Stochastic Approximation Using a Simultaneous Perturbation
Gradient Approximation", IEEE Transactions on Automatic Control 37(3).
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._solver.box import Flags
from stochapprox._solver.objective import Objective, ValuesState
from stochapprox._solver.records.summary import Summary
from stochapprox._solver.search.incumbent import Incumbent
from stochapprox._solver.search.pinning import Pins
from stochapprox._solver.search.probe_radii import ProbeRadii, Survey
from stochapprox._solver.search.tail_averages import TailAverages

STEP_COST = 2
SURVEY_COST = 6  # further evaluations: two at x, two at twice the probe, and two along one axis
_CLIMB = 0.5  # of the rise over a probe
_TRIAL_COST = 2  # with each survey but the first
_CLEARLY_WORSE = 5  # standard errors. Trials are many, and going back upsets the path's evidence
_SURVEY_EVERY = 16  # steps, after surveys in steps 1, 2, 4 and 8
_LONGEST_MOVE = 2.0  # radii
_WANTED_RELAXATIONS = 50  # within the longest of the tail averages
_NOISY_SLOPE = 2  # times the noise's variance, of which noise alone gives a slope's square half
_BOUNCING_SLOPE = 25  # the same
_EXACT = 1e-10  # without noise, a Newton step of this share of the scale has arrived
_WITHIN = 1e-3  # if it is also this share of the radius, and so not short for want of one
_BIAS_MARGIN = 2  # the radii grow until a bias shows, so the true one is rarely the smaller
_SPREAD_BIAS = 3  # of a variance beside a square radius: f‴·σ²/2 against f‴·c²/6
_CLEAR_BIAS = 2  # times what chance gives, in the square
_MOST_BIAS = 10  # standard deviations of the iterates
_ROUNDING = 16  # in the last place
_WIDENED = 20  # times the first radii, which they pass only in a search
_MIXED = 15  # relaxation times, from which the run's own average is the best


def steps_within(evaluations: int) -> int:
    """The most steps that so many evaluations pay for."""
    steps = 0
    while steps < _SURVEY_EVERY and evaluations >= _cost(steps + 1):
        steps += 1
        evaluations -= _cost(steps)
    if steps < _SURVEY_EVERY:
        return steps
    cycles, rest = divmod(evaluations, _SURVEY_EVERY * STEP_COST + SURVEY_COST + _TRIAL_COST)
    return (cycles + 1) * _SURVEY_EVERY + min(rest // STEP_COST, _SURVEY_EVERY - 1)


def _surveys_in(step: int) -> bool:
    return step % _SURVEY_EVERY == 0 or _SURVEY_EVERY % step == 0


def _tries_in(step: int) -> bool:
    return step > 1 and _surveys_in(step)


def _cost(step: int) -> int:
    return STEP_COST + SURVEY_COST * _surveys_in(step) + _TRIAL_COST * _tries_in(step)


class PerturbationState(ValuesState):
    def __init__(
        self, objective: Objective, x0: Array, bounds: tuple[Array, Array], common_numbers: bool
    ) -> None:
        super().__init__(objective, bounds, common_numbers)
        self.probes = ProbeRadii(x0, self.lower, self.upper)
        self.averages = TailAverages(x0)
        self.step = 0
        self.damping = np.ones((len(x0), 1))
        self.square_slope = np.zeros_like(self.damping)  # its recent mean
        self.cuts = np.zeros_like(self.damping)  # the recent share of moves that were too long
        self.shift = np.zeros_like(x0)  # of the probes' centre away from the bounds, of late
        self.pins = Pins(x0.shape, *bounds) if np.isfinite(bounds).any() else None
        self.start_trials(x0)

    def start_trials(self, x: Array) -> None:
        self.incumbent = Incumbent(x, _CLEARLY_WORSE)
        self.safe_radii, self.safe_rise = self.probes.radii.copy(), self.probes.rise  # at its point
        self.went_back_at = np.zeros((len(x), 1), np.int64)

    def draw(self, x: Array, rng: Generator) -> Array:
        """Nothing is learned from a step until all its evaluations have succeeded."""
        step = self.step + 1
        self.new_seed(rng)
        signs = np.where(rng.random(x.shape) < 0.5, -1.0, 1.0)
        centre, probe, checks = self._fit_within_bounds(x, step)
        probe = probe * signs
        above, below = self.evaluate(centre + probe, rng), self.evaluate(centre - probe, rng)
        slope = (above - below) / 2
        survey = None
        if _surveys_in(step):
            survey = self._survey(rng, centre, probe, signs, above, below)
            slope = slope + 0 * (survey.noise + survey.cubic + survey.axis_rise)  # their NaN
        trial = self._trial(rng) if _tries_in(step) else None
        if trial is not None:
            slope = slope + 0 * trial[1].sum(axis=1, keepdims=True)
        if self.redrawn(slope):
            return slope * signs

        self.step = step
        move = self._move_within_bounds(x, centre, slope, signs, survey, checks)
        return move if trial is None else self._go_back_if_worse(*trial, x, move)

    def _move_within_bounds(
        self,
        x: Array,
        centre: Array,
        slope: Array,
        signs: Array,
        survey: Survey | None,
        checks: Flags,
    ) -> Array:
        step = self.step
        if self.pins is None:
            return self._move(x, slope, signs, survey, checks)
        shift = np.where(self.pins.pinned | checks, 0, np.clip(x, *self._inside(1)) - x)
        self.shift += min(4 / step, 1) * (abs(shift) - self.shift)
        # A survey needs more room than a step, and if it had to move, its slope is another point's.
        aside = checks | (centre != np.where(shift != 0, centre, x)).any(axis=1, keepdims=True)
        aside |= (shift != 0).any(axis=1, keepdims=True) & (survey is not None)
        move = self._move(x, slope, signs, survey, aside)
        if survey is None:
            self._revise_pins(self.pins, slope * signs, shift, checks)
        return np.where(self.pins.pinned, self.pins.bound - x, move)

    def _revise_pins(self, pins: Pins, slopes: Array, shift: Array, checks: Flags) -> None:
        alone = pins.none_free
        caught, released = pins.learn(self.step, slopes, shift, self.probes.radii, checks)
        changed = np.asarray((caught | released).any(axis=1, keepdims=True))
        if not changed.any():
            return
        # Where others moved, they may have turned the slope, and the gap says little of the scale.
        radii = np.where(alone, pins.gap / 2, np.maximum(pins.gap / 2, self.probes.radii / 8))
        self.probes.keep_narrow(released, radii)
        self.shift = np.where(caught | released, 0, self.shift)
        self.square_slope = np.where(changed, 0, self.square_slope)

    def _move(
        self, x: Array, slope: Array, signs: Array, survey: Survey | None, unused: Flags
    ) -> Array:
        """The slope is `unused` in the replicates that measured it for another purpose."""
        step, radii = self.step, self.probes.radii.copy()
        weight = min(8 / step, 1) * (~unused | (step == 1))
        self.square_slope += weight * (slope**2 - self.square_slope)
        slope = np.where(unused, 0, slope)
        if survey is not None:
            self._learn(survey, x)
            # The rise has been brought to the new radii, and this step's slope is at the old.
            slope = slope * np.sqrt(np.nanmean((self.probes.radii / radii) ** 2, 1, keepdims=True))
            radii = self.probes.radii
        length = np.where(slope == 0, 0, self.damping * slope / (2 * self.probes.safe_rise))
        self.cuts += (1.0 * (abs(length) > _LONGEST_MOVE) - self.cuts) / min(step, 4)
        if step == 1:  # a start on a summit or a saddle has no slope to leave by
            length = np.where(length == 0, 0.1, length)
        return -radii * signs * np.clip(length, -_LONGEST_MOVE, _LONGEST_MOVE)

    def _trial(self, rng: Generator) -> tuple[Array, Array]:
        """The answer so far, and f at it and at the incumbent."""
        answer = self._tail_average()
        if self.pins is not None:
            answer = np.where(self.pins.pinned, self.pins.bound, answer)
        self.new_seed(rng)
        return answer, np.hstack([self.evaluate(x, rng) for x in (answer, self.incumbent.point)])

    def _go_back_if_worse(self, answer: Array, values: Array, x: Array, move: Array) -> Array:
        """Where f grows much faster than a parabola, one long move makes the next one longer."""
        incumbent, probes = self.incumbent, self.probes
        worse = incumbent.challenge(answer, values, 0 * values, 1, np.full((len(x), 1), np.inf))
        # A sound step along a random direction can climb a little.
        worse &= values[:, :1] - values[:, 1:] > _CLIMB * self.safe_rise
        promoted = (incumbent.point == answer).all(axis=1, keepdims=True)
        self.safe_radii = np.where(promoted, probes.radii, self.safe_radii)
        self.safe_rise = np.where(promoted | (self.safe_rise == 0), probes.rise, self.safe_rise)
        if worse.any():
            probes.narrow(worse, self.safe_radii, self.safe_rise)
            self.safe_radii = np.where(worse, probes.radii, self.safe_radii)
            self.safe_rise = np.where(worse, probes.rise, self.safe_rise)
            self.averages.restart(worse, incumbent.point)
            self.cuts = np.where(worse, 0, self.cuts)
            self.square_slope = np.where(worse, 0, self.square_slope)
            self.went_back_at = np.where(worse, self.step, self.went_back_at)
            if self.pins is not None:
                self.pins.release(worse)
        return np.where(worse, incumbent.point - x, move)

    def _tail_average(self) -> Array:
        only_noise = self.square_slope < _NOISY_SLOPE * self.probes.noise
        return self.averages.best(self._units, only_noise)

    def adjust(self, x: Array, proposed: Array, rng: Generator) -> Array:
        self.averages.add(self.step, np.clip(proposed, self.lower, self.upper))
        return proposed

    def latest_failure(self) -> str | None:
        if self.failure and (self.probes.radii > _WIDENED * self.probes.first_radii).any():
            return f"{self.failure}, after the probes had widened in search of a minimum"
        return self.failure

    def _fit_within_bounds(self, x: Array, step: int) -> tuple[Array, Array, Flags]:
        """A centre and radii that stay inside, and the replicates that check their pins."""
        radii, pins = self.probes.radii, self.pins
        if pins is None:
            return x, radii, np.zeros((len(x), 1), bool)
        checks = pins.checks_in(step) & (not _surveys_in(step))
        centre = np.clip(x, *self._inside(2 if _surveys_in(step) else 1))
        centre, radii = np.where(pins.pinned, x, centre), np.where(pins.pinned, 0, radii)
        gaps = pins.radii_in(step)
        centre = np.where(checks, x + pins.inward * gaps, centre)
        return centre, np.where(checks, gaps, radii), checks

    def _room(self, x: Array) -> Array:
        return np.asarray(np.minimum(x - self.lower, self.upper - x) / 2)

    def _inside(self, multiple: int) -> tuple[Array, Array]:
        margin = multiple * self.probes.radii
        return self.lower + margin, self.upper - margin

    def _survey(
        self,
        rng: Generator,
        centre: Array,
        probe: Array,
        signs: Array,
        above: Array,
        below: Array,
    ) -> Survey:
        evaluate = partial(self.evaluate, rng=rng)
        first = evaluate(centre)
        far_above, far_below = evaluate(centre + 2 * probe), evaluate(centre - 2 * probe)
        axis = self.probes.surveys % centre.shape[1]
        along = np.zeros_like(probe)
        along[:, axis] = 2 * probe[:, axis]
        on_the_axis = (evaluate(centre + along) + evaluate(centre - along)) / 2
        # A shared seed would hide the noise by which the steps differ, and leave them undamped.
        self.new_seed(rng)
        second = evaluate(centre)
        level = first if self.common_numbers else (first + second) / 2
        return Survey(
            signs=signs,
            free=probe != 0,
            noise=(first - second) ** 2 / 2,
            rise=(above + below) / 2 - level,
            far_rise=(far_above + far_below) / 2 - level,
            far_slope=(far_above - far_below) / 2,
            cubic=((far_above - far_below) - 2 * (above - below)) / 12,
            axis=axis,
            axis_rise=on_the_axis - level,
        )

    def _learn(self, survey: Survey, x: Array) -> None:
        lately = self.averages.means[-1]
        room = np.maximum(self._room(x), self._room(lately))
        if self.pins is not None:
            room = np.where(self.pins.pinned | self.pins.approaching, np.inf, room)
        self.probes.learn(survey, x, self.square_slope, self.step, self.cuts > 0.5, room)
        relaxations = self.averages.fewest_relaxations(self._pinned)
        change = np.clip(_WANTED_RELAXATIONS / relaxations, 0.25, 4) ** min(12 / self.step, 1)
        self.damping = np.minimum(self.damping * change, 1)

    @property
    def _pinned(self) -> Flags:
        return np.zeros(self.shift.shape, bool) if self.pins is None else self.pins.pinned

    @property
    def _units(self) -> Array:
        return np.where((self.probes.radii > 0) & ~self._pinned, self.probes.radii, np.inf)

    def refine(self, summary: Summary) -> Summary:
        """An average that does not lag, and an interval that allows for the probes' bias."""
        probes, pinned = self.probes, self._pinned
        newton_step = summary.recent_value / self.damping
        negligible = np.minimum(_EXACT * probes.scales, _WITHIN * probes.radii)
        arrived = ((newton_step <= negligible) | pinned).all(axis=1, keepdims=True)
        exact = arrived & ((probes.noise == 0) | self.common_numbers) & probes.saw_a_parabola
        relaxations = np.where(pinned, np.nan, summary.relaxations)
        mixed = np.fmin.reduce(relaxations, axis=1, keepdims=True) > _MIXED
        average = np.where(mixed, summary.average, self._tail_average())
        average = np.where(exact, self.averages.latest, average)

        # The slope's bias, with what chance may hide, is the same multiple of its standard error
        # as the average's.
        square_bias, chance = probes.square_bias()
        slope_variance = average.shape[1] * self.square_slope / summary.count
        variance = 2 * summary.variance / np.fmax(summary.relaxations, 1)
        bias = np.nan_to_num(np.sqrt(variance * (square_bias + chance) / slope_variance), posinf=0)
        # The cubic term bends the slope across the iterates' spread, as it does across a probe.
        spread = (summary.variance / self._units**2).mean(axis=1, keepdims=True)
        bias *= 1 + _SPREAD_BIAS * spread
        # The radii have yet to shrink to suit such a bias, and their cubic term understates it.
        most = np.minimum(probes.radii, _MOST_BIAS * np.sqrt(summary.variance))
        too_wide = (_BIAS_MARGIN * bias > most) & (square_bias > _CLEAR_BIAS * chance)
        # Slopes far above the noise mean that x is bouncing between walls, and not settling.
        too_wide |= self.square_slope > _BOUNCING_SLOPE * probes.noise
        bias = np.maximum(bias, probes.kink_offset() * probes.radii)
        bias = np.minimum(_BIAS_MARGIN * bias, probes.radii)
        bias = np.where(exact, _ROUNDING * np.spacing(abs(average)), bias)
        shifted = np.linalg.norm(self.shift / self._units, axis=1, keepdims=True) * probes.radii
        summary = replace(
            summary,
            average=average,
            lag=abs(average - summary.average) + bias + shifted,
            # Steps shrink with the damping, so their size proves nothing.
            first_value=np.full_like(average, np.nan),
            exact=np.broadcast_to(exact, average.shape),
            curvature_score=np.where(too_wide, np.inf, summary.curvature_score),
            # Moves grow with the radii, so a flat function is told by its rise instead.
            early_square_move=summary.late_square_move,
            relaxations=np.where(probes.curves_upward, summary.relaxations, 0),
        )
        if self.pins is None:
            return summary
        gap = np.where(np.isfinite(self.pins.proven), self.pins.proven, self.pins.gap)
        return replace(
            summary,
            average=np.where(pinned, self.pins.bound, summary.average),
            scaling=np.where(pinned, 0, summary.scaling),
            lag=np.where(pinned, gap, summary.lag),
            exact=np.where(pinned, self.pins.vouched_for, summary.exact),
            undecided=pinned & ~self.pins.vouched_for,
        )
