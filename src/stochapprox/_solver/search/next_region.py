"""How a model moves and reshapes its trust region.

The shape follows the curvature, so that f rises alike all around it. The size is the largest at
which the model's remainder does no more harm to the slope than the noise does.
"""

from dataclasses import replace

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.box import Flags, times
from stochapprox._solver.search.local_model import LocalModel
from stochapprox._solver.search.probes import BEND, INNER, LEVEL, OUTER
from stochapprox._solver.search.region import Region, length

_LONGEST_STEP = 1.2  # radii
_CAUTION = 1.5  # the step takes the curvature to be at least this many of its standard errors
_GROWTH, _GROWTH_ON_THE_WAY = 1.2, 1.5  # of the size, at most, in one round
_RESHAPING = 0.4  # the power of the curvature by which an axis shrinks, and its largest logarithm
_ALLOWED_BIAS = 10  # standard errors of a plain slope. The fit removes it, and can just see it
_ALLOWED_SHARE = 0.1  # of a slope that is far above the noise
_MISFIT = 4  # times the pure noise, in variance
_FLATTENING, _STEEPENING = 0.1, 1  # the most that the quartic term may be, beside the rise
_CLEAR_RISE = 120  # standard errors of a mean, at which the check can vouch for the curvature
_WIDEST = 0.7  # of a coordinate's scale
_IF_NEEDED = 3  # times that, on the way to a distant minimum or around a faint one
_ROOM = 0.8  # of the distance to a bound, where f is often steep
_PRECISION = 1e-13  # of x
_MOST_ELONGATED = 1e7


class Reading:
    """What a model says of its region, in radii. Columns have shape (replicates, 1).

    Attributes
    ----------
    held_slope : ndarray
        The rise over one extent, of each coordinate that the slope holds against a bound.
    gradient : ndarray
        Without those coordinates' part.
    rise : ndarray
        The mean that the curvature gives over one radius.
    """

    def __init__(self, region: Region, model: LocalModel) -> None:
        terms, variances = model.regression.terms, model.variances
        slopes = times(region.extents_to_radii.mT, model.gradient)
        held = np.where(slopes > 0, region.centre <= region.lower, region.centre >= region.upper)
        self.held_slope = np.where(held, abs(slopes), 0)
        self.gradient = times(region.axes.mT, np.where(held, 0, slopes) / region.extents)
        cornered = held.all(axis=1, keepdims=True)
        self.slope = length(np.where(cornered, model.gradient, self.gradient))
        self.curvatures, self.directions = np.linalg.eigh(model.hessian)
        self.rise = abs(self.curvatures).mean(axis=1, keepdims=True) / 2
        # Standard errors: of the mean curvature, and of any one.
        self.mean_error = 2 * np.sqrt(abs(variances[:, terms.size, None]) / terms.size)
        self.error = 2 * np.sqrt(
            abs(variances[:, terms.curvature]).sum(1, keepdims=True) / terms.size
        )
        self.sees_slope = self.slope**2 > 4 * variances[:, : terms.size].sum(axis=1, keepdims=True)
        self.sees_rise = self.rise > 3 * self.mean_error

    def with_curvatures(self, curvatures: Array) -> Array:
        return self.directions * curvatures[:, None] @ self.directions.mT


def next_region(
    region: Region, model: LocalModel, pure_noise: Array, retreated: Flags, blind_growth: Array
) -> Region:
    """Where nothing but noise shows, the region may outgrow the scales by `blind_growth`."""
    reading = Reading(region, model)
    centre, cut_short = _step(region, model, reading)
    on_the_way = cut_short & reading.sees_slope
    growth = np.where(retreated, 1, np.where(on_the_way, _GROWTH_ON_THE_WAY, _GROWTH))
    size = np.clip(_wanted_size(region, model, reading, pure_noise), region.shrinking, growth)
    axes = region.axes @ _reshaping(region, reading) * size[..., None]

    limit = _widest_extents(region, centre, model, reading, on_the_way, blind_growth)
    extents = length(axes)[..., 0]
    least = 100 * _PRECISION * np.maximum(abs(centre), region.finest / 1000)
    axes *= (np.maximum(np.minimum(extents, limit), least) / extents)[..., None]
    usable = np.isfinite(axes).all(axis=(1, 2)) & np.isfinite(centre).all(axis=1)
    centre = np.where(usable[:, None], centre, region.centre)
    axes = np.where(usable[:, None, None], axes, region.axes)
    return replace(region, centre=centre, axes=axes)


def _step(region: Region, model: LocalModel, reading: Reading) -> tuple[Array, Flags]:
    """Newton's, with each curvature raised until its direction's move stays in the region."""
    slopes = times(reading.directions.mT, reading.gradient)
    # A summit or a saddle has no slope to leave by, so its downward curvature stands in for one.
    downward = np.maximum(-reading.curvatures - 2 * reading.error, 0)
    extra = np.where(slopes < 0, -downward, downward)
    curvatures = np.maximum(reading.curvatures, abs(slopes + extra) / _LONGEST_STEP)
    curvatures = np.maximum(curvatures, _CAUTION * reading.mean_error)
    gradient = model.gradient + times(reading.directions, extra)
    step = region.newton(gradient, reading.with_curvatures(curvatures))
    share = _LONGEST_STEP / region.radii_of(step)
    whole = region.after(step)
    centre = np.where(share < 1, region.centre + share * (whole - region.centre), whole)
    return centre, 0.9 * share < 1


def _wanted_size(region: Region, model: LocalModel, reading: Reading, pure_noise: Array) -> Array:
    """As a multiple of today's."""
    regression, unknowns = model.regression, len(region.scales)
    outer, inner = model.noise[:, OUTER, None], model.noise[:, INNER, None]
    information = (
        regression.draws[:, OUTER, None] / outer + regression.draws[:, INNER, None] / inner / 4
    )
    slope_error = unknowns / np.sqrt(2 * information)
    place = np.maximum(abs(region.centre), region.finest) / region.extents
    rounding = _PRECISION * 2 * reading.rise * place.max(axis=1, keepdims=True)
    harmless = np.maximum(_ALLOWED_SHARE * reading.slope, rounding)

    bias = length(model.coefficients[:, regression.terms.cubic])
    by_bias = np.maximum(_ALLOWED_BIAS * slope_error / unknowns**0.25, harmless) / bias
    # What the terms leave out shows as noise that repeated values lack.
    explained = pure_noise / regression.unit / regression.unit + regression.rounding
    noisiest = model.noise[:, :LEVEL].max(axis=1, keepdims=True)
    misfit = np.maximum(noisiest - _MISFIT * explained, 0) / outer
    by_misfit = harmless / (slope_error * np.sqrt(misfit))
    # Probes that reach past the rim of a basin, or far up its walls, say little of its floor.
    allowed = np.where(model.quartic < 0, _FLATTENING, _STEEPENING) * (reading.rise + reading.slope)
    by_bend = allowed / model.clear_quartic
    # The powers go half of the way, since the same probes will be read again in the next round.
    return np.fmin(by_bias ** (1 / 6), np.fmin(by_misfit, by_bend) ** (1 / 4))


def _widest_extents(
    region: Region,
    centre: Array,
    model: LocalModel,
    reading: Reading,
    on_the_way: Flags,
    blind_growth: Array,
) -> Array:
    """Probes stay within the scale of x, and clear of the bounds, unless they see too little."""
    unknowns = len(region.scales)
    widest = _WIDEST * unknowns**0.5 * region.sizes
    square_error = model.noise[:, BEND, None] / 4 / model.regression.draws[:, BEND, None]
    faint = reading.rise < _CLEAR_RISE * np.sqrt(unknowns * square_error)
    faint &= model.quartic > -_FLATTENING * reading.rise  # or wider probes would rise no further
    room = _ROOM * np.minimum(centre - region.lower, region.upper - centre)
    # A bowl that one draw shows would show a steep wall too, and a bound leaves one way to look.
    clear_bowl = reading.sees_rise & (reading.rise**2 > model.noise[:, OUTER, None])
    room = np.where(clear_bowl | (room < region.extents / 20), np.inf, room)
    # Around a faint minimum, the fewer the unknowns, the sooner the remainder would show one.
    room *= np.where(
        faint & ~reading.sees_slope, np.minimum(blind_growth, 1 + 4 / max(unknowns, 2)), 1
    )
    sighted = model.shows_anything
    needed = np.where(reading.sees_rise, _IF_NEEDED, np.minimum(blind_growth, _IF_NEEDED))
    limit = np.where(
        faint, np.maximum(widest, needed * widest * region.scales / region.sizes), widest
    )
    limit = np.minimum(np.where(on_the_way, _IF_NEEDED * widest, limit), room)
    limit = np.where(sighted, limit, np.minimum(widest, room) * blind_growth)
    # One that is too wide comes back slowly, once there is something to see.
    kept = region.extents * np.where(sighted, np.where(room < widest, 0.9, 0.97), 1)
    return np.minimum(np.maximum(limit, kept), (region.upper - region.lower) / 2)


def _reshaping(region: Region, reading: Reading) -> Array:
    """A matrix that keeps the volume. The slope against a bound counts as curvature."""
    shape = region.axes / region.extents[..., None]
    steepness = reading.with_curvatures(abs(reading.curvatures))
    steepness += shape.mT * reading.held_slope[:, None] @ shape
    sizes, directions = np.linalg.eigh(steepness)
    logarithms = np.log(np.hypot(sizes, reading.error))
    change = _RESHAPING * (logarithms.mean(axis=1, keepdims=True) - logarithms)
    change *= abs(region.extents_to_radii).max(axis=(1, 2))[:, None] < _MOST_ELONGATED
    return directions * np.exp(np.clip(change, -_RESHAPING, _RESHAPING))[:, None] @ directions.mT
