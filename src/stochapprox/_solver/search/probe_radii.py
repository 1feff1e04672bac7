"""How far simultaneous perturbation probes, and the curvature that it finds there.

Wide probes drown the noise, but their slope is biased by the function's cubic term. Surveys measure
the noise, the curvature and that term, and the radii follow.
"""

from dataclasses import dataclass

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.search.scales import scales_of

_FIRST_RADIUS = 0.1  # as a share of a coordinate's scale
_USUAL_RADIUS = 0.5  # the same, if no bias shows
_WIDE_RADIUS = 0.8  # the same, while the curvature is not clear of the noise
_NARROWEST = 1e-7  # as a share of |x|, below which rounding spoils a difference
_CLEAR_CURVATURE = 1.5  # the rise along one radius, in the noise's standard deviations
_UNEVEN = 3  # coordinates whose rise is within this factor of the mean keep their radius
_PATIENCE = 16  # surveys that show nothing, before the radii outgrow the scale of x0
_SEARCH_GROWTH = 2.0  # in each survey after that
_FURTHEST = 1e8  # times the first radii
_CAUTION = 3  # at most, steps are shortened by 1 + this where the rise differs between directions
_CUBIC_SHARE = 0.06  # of the slopes' mean square
_BIAS_PRECISION = 3  # at which the bias is known to about 15%
_STANDS_OUT = 3  # standard errors
_MEMORY = 3  # the estimates average about this part of the surveys so far


@dataclass(frozen=True, kw_only=True)
class Survey:
    """For a probe p = radii × signs. Arrays have shape (replicates, 1), but for the first two.

    A rise is [f(x + p) + f(x − p)]/2 − f(x), and a slope is [f(x + p) − f(x − p)]/2.
    """

    signs: Array
    free: Array  # which coordinates were probed, and not held on a bound
    noise: Array  # an estimate of the variance of f(x)
    rise: Array
    far_rise: Array  # at 2p
    far_slope: Array
    cubic: Array  # the part of the slope that grows as p³
    axis: int
    axis_rise: Array  # along that coordinate alone, at twice its radius


class ProbeRadii:
    """Arrays have a row for each replicate.

    Attributes
    ----------
    radii : ndarray, shape (replicates, size)
    rise : ndarray
        The mean rise over a probe of those radii: half the trace of the Hessian in their units.
    """

    near_bounds: Array | float = np.inf  # the widest radii there, once a pin has been released
    # Plain means of the recent surveys, since a kink's terms do not scale as a polynomial's do.
    near_rise: Array | float = 0.0
    cubic: Array | float = 0.0  # along each coordinate
    cubic_variance: Array | float = 0.0  # of that mean

    def __init__(self, x0: Array, lower: Array, upper: Array) -> None:
        self.size = x0.shape[1]
        self.ceiling = (upper - lower) / 4  # a survey reaches two radii to each side
        self.scales = np.tile(scales_of(x0[0], lower, upper), (len(x0), 1))
        self.scales = np.where(self.scales > 0, self.scales, 1.0)
        self.radii = np.minimum(_FIRST_RADIUS * self.scales, self.ceiling)
        self.first_radii = self.radii.copy()
        self.surveys = 0
        self.blind_surveys = np.zeros((len(x0), 1), np.int64)  # in a row
        zeros = np.zeros((len(x0), 1))
        self.noise = zeros
        self.rise = zeros
        self.unevenness = zeros  # of the rise between directions: a mean square from 0 to 1
        self.square_cubic = zeros
        self.far_rise = zeros  # with its sign, so that noise averages out
        self.saw_a_parabola = np.zeros(zeros.shape, bool)  # in the latest survey, and of this rise
        self.far_slope = np.zeros_like(x0)  # along each coordinate
        self.flattening = zeros  # by how much the far rise falls short of twice the near one
        # Least squares for the cubic term's bias in the slope, at today's radii: Σ w·(cubic ×
        # signs), Σ w and Σ w²·cubic². A wider survey shows it better, and has more weight w.
        self.bias_sum = np.zeros_like(x0)
        self.bias_weight = zeros
        self.bias_noise = zeros

    @property
    def safe_rise(self) -> Array:
        """A curvature that the noise could hide must not be trusted to be smaller."""
        return np.maximum(
            self.rise * (1 + _CAUTION * self.unevenness), np.sqrt(self.noise * self.size)
        )

    @property
    def curves_upward(self) -> Array:
        """Whether the function is clearly higher on both sides, and not on one alone."""
        lower_side = self.far_rise - abs(self.far_slope).max(axis=1, keepdims=True)
        return lower_side > np.sqrt(self.noise * _MEMORY / (self.surveys + _MEMORY - 1))

    def square_bias(self) -> tuple[Array, Array]:
        """Summed over the coordinates, and how much of that chance alone would give."""
        bias = self.bias_sum / self.bias_weight
        chance = self.size * self.bias_noise / self.bias_weight**2
        return np.square(bias).sum(axis=1, keepdims=True), chance

    def kink_offset(self) -> Array:
        """In radii, how far from a lopsided kink the probes' slope would vanish.

        A V that rises by s over a radius makes the far rise fall 2s short of a parabola's. From
        an offset of u radii it gives a cubic term of s·u/6, and it cannot hold a minimum that is
        further off than its share of the rise.
        """
        share = np.clip(2 - self.far_rise / (2 * self.near_rise), 0, 1)
        squares = np.square(self.cubic + np.zeros_like(self.radii))

        def offset(square_cubic: Array, kinks: int) -> Array:
            cubic = np.sqrt(np.maximum(square_cubic, 0))
            most = np.minimum(share * self.size / kinks, 1)
            return np.nan_to_num(np.fmin(6 * cubic * kinks / (share * self.near_rise), most))

        # Every coordinate may have a kink, or only one whose cubic term stands out from the noise.
        in_all = offset(squares.mean(axis=1, keepdims=True) - self.cubic_variance, self.size)
        return np.maximum(in_all, offset(squares - _STANDS_OUT**2 * self.cubic_variance, 1))

    def learn(
        self, survey: Survey, x: Array, square_slope: Array, step: int, cut: Array, room: Array
    ) -> None:
        """`cut` tells which replicates have lately wanted longer moves than the radii allow.

        `room` is the widest radius whose survey would have fitted the bounds of late.
        """
        self.surveys += 1
        weight = min(1, _MEMORY / (self.surveys + _MEMORY - 1))
        self.noise = self.noise + max(weight / 2, 1 / self.surveys) * (survey.noise - self.noise)
        self._update_rise(survey, weight)
        misfit = abs(survey.far_rise - 4 * survey.rise) + self.rise / 100
        self.saw_a_parabola = misfit < survey.far_rise / 10
        self.far_rise = self.far_rise + weight * (survey.far_rise - self.far_rise)
        self.far_slope += weight * (survey.far_slope * survey.signs - self.far_slope)
        self.near_rise = self.near_rise + weight * (survey.rise - self.near_rise)
        self.cubic = self.cubic + weight * (survey.cubic * survey.signs - self.cubic)
        self.cubic_variance = (1 - weight) ** 2 * self.cubic_variance + (weight * survey.cubic) ** 2
        shortfall = 2 * survey.rise - survey.far_rise
        self.flattening = self.flattening + weight * (shortfall - self.flattening)
        self.square_cubic = self.square_cubic + weight * (survey.cubic**2 - self.square_cubic)
        self.bias_sum = (1 - weight) * self.bias_sum + survey.cubic * survey.signs
        self.bias_weight = (1 - weight) * self.bias_weight + 1
        self.bias_noise = (1 - weight) ** 2 * self.bias_noise + survey.cubic**2

        self._even_out(survey)
        factor = self._factor(square_slope, step, weight)
        # Where moves are cut short, or nothing but noise shows, x0 has misled about the scale.
        blind = abs(self.far_rise) <= 2 * np.sqrt(weight * self.noise)
        self.blind_surveys = np.where(blind, self.blind_surveys + 1, 0)
        lost = (self.blind_surveys > _PATIENCE) | (cut & (factor >= 1))
        can_grow = survey.free & (self.radii < _FURTHEST * self.first_radii)
        lost &= can_grow.any(axis=1, keepdims=True)
        rise = self.rise
        # By a bound the radii shrink to fit, so that in the end no probe is moved aside,
        # unless only noise shows.
        near_bounds = np.minimum(self.near_bounds, self.scales / (2 + np.sqrt(step)))
        near_bounds = np.where(blind, self.near_bounds, near_bounds)
        self._rescale(np.where(lost, _SEARCH_GROWTH, factor), x, np.maximum(near_bounds, room))
        self.rise = np.where(lost & blind, rise, self.rise)  # noise does not grow with the radii
        self.scales = np.where(
            lost, np.maximum(self.scales, self.radii / _USUAL_RADIUS), self.scales
        )

    def narrow(self, rows: Array, radii: Array, rise: Array) -> None:
        """In those rows, go back to half of earlier `radii`, and lower the scales to suit."""
        self.radii = np.where(rows, radii / 2, self.radii)
        self.rise = np.where(rows, rise / 2, self.rise)  # twice a parabola's, for shorter moves
        self.scales = np.where(
            rows, np.minimum(self.scales, self.radii / _USUAL_RADIUS), self.scales
        )
        self._forget(rows)

    def keep_narrow(self, where: Array, radii: Array) -> None:
        """From now on, those coordinates' probes near a bound are no wider than `radii`."""
        rows = np.asarray(where.any(axis=1, keepdims=True))
        before = self.radii
        self.near_bounds = np.where(where, radii, self.near_bounds)
        self.radii = np.where(where, np.minimum(radii, self.ceiling), before)
        change = np.nan_to_num(self.radii / before, nan=1)
        self.rise = self.rise * np.square(change).mean(axis=1, keepdims=True)
        self.bias_weight = np.where(rows, 1.0, self.bias_weight)
        self._forget(rows)

    def _forget(self, rows: Array) -> None:
        """What was learned so far describes another part of the function."""
        for name in (
            "square_cubic",
            "flattening",
            "near_rise",
            "cubic",
            "cubic_variance",
            "far_rise",
            "far_slope",
            "bias_sum",
            "bias_noise",
        ):
            setattr(self, name, np.where(rows, 0.0, getattr(self, name)))

    def _update_rise(self, survey: Survey, weight: float) -> None:
        """A probe of some coordinates is scaled up to all of them, and trusted less."""
        filled = survey.free.mean(axis=1, keepdims=True)
        # A parabola's far rise is 4 near ones.
        rise = np.nan_to_num(abs(survey.rise + survey.far_rise) / 5 / filled, posinf=0)
        if self.surveys == 1:
            self.rise = rise
            return
        gap = np.nan_to_num((rise - self.rise) / (rise + self.rise))
        self.unevenness = self.unevenness + weight * filled * (gap**2 - self.unevenness)
        self.rise = np.maximum(self.rise + weight * filled * (rise - self.rise), filled * rise / 2)

    def _even_out(self, survey: Survey) -> None:
        """Give the surveyed coordinate the rise of the others, whatever its units."""
        doubt = 3 * np.sqrt(self.noise)
        own = abs(survey.axis_rise)
        ratio = ((own + doubt) / (4 * self.rise / self.size + doubt))[:, 0]
        uneven = (ratio > _UNEVEN) | (ratio < 1 / _UNEVEN) | (ratio > 0.75 * self.size)
        uneven &= survey.free[:, survey.axis] & (self.size > 1)
        factor = np.where(uneven, np.clip(ratio**-0.5, 0.1, 10), 1.0)
        before = self.radii[:, survey.axis].copy()
        limit = np.minimum(
            self.ceiling[survey.axis], np.maximum(before, 10 * self.scales[:, survey.axis])
        )
        self.radii[:, survey.axis] = np.minimum(before * factor, limit)
        factor = np.nan_to_num(self.radii[:, survey.axis] / before, nan=1)[:, None]
        self.rise = np.maximum(
            self.rise + own / 4 * (factor**2 - 1), self.rise * np.minimum(factor, 1) ** 2
        )

    def _factor(self, square_slope: Array, step: int, weight: float) -> Array:
        """By which all the radii change."""
        pace = 1 + weight  # they settle as the estimates do
        square_bias, chance = self.square_bias()
        # Half the variance of the mean slope is the best balance.
        allowed_square_bias = square_slope * min(self.size / step, 0.2) / 2
        bias = (square_bias - chance * (1 + np.sqrt(2 / self.size))) / allowed_square_bias
        # The cubic term is noise too. A survey's own noise gives it 0.07 of the variance.
        scatter = (self.square_cubic - 0.2 * self.noise) / (_CUBIC_SHARE * square_slope)
        excess = np.fmax(bias if self.surveys > 3 else 0, scatter)
        by_bias = np.where(excess > 0, excess ** (-1 / 6), np.inf)

        hidden = self.rise <= _CLEAR_CURVATURE * self.size * np.sqrt(self.noise)
        share = np.median(self.radii / self.scales, axis=1, keepdims=True)
        wanted = np.clip(np.where(hidden, _WIDE_RADIUS, _USUAL_RADIUS) / share, 1, pace)
        # Probes that reach past the rim of a basin learn nothing.
        past_the_rim = self.flattening > 3 * np.sqrt(weight * self.noise) + self.rise / 100
        wanted = np.where(past_the_rim, 1 / pace, wanted)
        return np.clip(np.fmin(wanted, by_bias), 1 / pace**2, pace)

    def _rescale(self, factor: Array, x: Array, widest: Array) -> None:
        before = self.radii
        radii = np.minimum(factor * before, np.maximum(widest, before / 2))
        self.radii = np.minimum(np.maximum(radii, _NARROWEST * abs(x)), self.ceiling)
        change = np.nan_to_num(self.radii / before, nan=1)
        factor = np.sqrt(np.square(change).mean(axis=1, keepdims=True))
        self.rise = self.rise * factor**2
        self.flattening = self.flattening * np.minimum(factor, 1) ** 2
        self.square_cubic = self.square_cubic * np.minimum(factor, 1) ** 6
        self.bias_sum = self.bias_sum / factor**3
        self.bias_weight = self.bias_weight / factor**6
        self.bias_noise = self.bias_noise / factor**6
        # Far wider surveys may have outgrown the cubic law. They count no more than the noise asks.
        needed = _BIAS_PRECISION * self.size * self.noise / self.square_bias()[0]
        share = np.fmin(np.maximum(needed / self.bias_weight, factor**6), 1)
        self.bias_sum = self.bias_sum * share
        self.bias_weight = self.bias_weight * share
        self.bias_noise = self.bias_noise * share**2
