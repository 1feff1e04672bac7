"""The check of a minimum: one regression on the probes close around it, with nothing shrunk.

Each round fixes its probes before it draws them, so least squares holds, however the search chose
them. The remainder's terms take the bias out of the slope and the curvature, as a second radius
would. A probe is the unit of the sandwich covariance, since its points may share a seed.

References
----------
S. Calonico, M. D. Cattaneo and M. H. Farrell (2018), "On the Effect of Bias Estimation on Coverage
Accuracy in Nonparametric Inference", Journal of the American Statistical Association 113.
"""

from dataclasses import replace

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.box import Flags, times
from stochapprox._solver.inference.finding import Finding, sandwich, standard_errors
from stochapprox._solver.search.local_model import LocalModel
from stochapprox._solver.search.region import Region, length
from stochapprox._solver.search.trust_region import WINDOW, TrustRegionState
from stochapprox._solver.status import Status, first_that_applies

_WINDOW = 1.4  # radii, which is narrower than the search's
_INSIDE = 0.6  # radii: among the inner pairs
_SIDES = 0.9  # radii
_FLAT_PRIOR = 1e16  # times the values' square, for terms that no probe tells apart
_UNSEEN_BIAS = 0.75  # of the bias that was removed, as a standard error of the orders above it
_HIDDEN_DIP = 0.2  # of the distance from a bound within which noise hides the slope


def check_minimum(state: TrustRegionState) -> Finding:
    assert state.search is not None
    search = state.search.so_far()
    if not len(search.probes.counts):
        return _whole(state, _unchecked(search.incumbent.answer))

    # The estimate is the search's own, whose shrinkage gives it the smaller error.
    region, model = search.region, search.model(search.region, WINDOW)
    change, size = region.extents_to_radii, len(region.scales)
    step = region.newton(model.gradient, model.hessian)
    estimate, inside = region.after(step), region.radii_of(step) < _INSIDE
    slope_error = np.sqrt((change * (model.covariance[:, :size, :size] @ change)).sum(axis=1))
    pressed = abs(step.force) > standard_errors() * slope_error
    least_push = np.where(pressed, abs(step.force) * model.regression.unit, np.inf).min(axis=1)
    hidden = np.where(pressed, _HIDDEN_DIP * slope_error / abs(step.force), 0)

    # In a valley that bends, the curvature at the answer is not that beside it, so fit it twice.
    corrected = estimate
    for _ in range(2):
        region = replace(region, centre=np.where(inside, corrected, region.centre))
        model = search.model(region, _WINDOW)
        coefficients, influences = _least_squares(model)
        terms = model.regression.terms
        hessian = terms.hessian(coefficients)
        step = region.newton(coefficients[:, :size], hessian, held=pressed)
        corrected = np.where(pressed, estimate, region.after(step))
        inside &= region.radii_of(step) < _INSIDE

    hessians = terms.hessian(influences)
    curvatures, directions = _principal_curvatures(region, hessian, pressed)
    along = (hessians @ directions[:, None] * directions[:, None]).sum(axis=2)
    rounding = np.sqrt(model.regression.rounding)
    score = np.min(curvatures / (sandwich(along)[0] + rounding), axis=1)
    # A wall on one side would pass for curvature, so each side must rise by itself.
    sides = _sides(region, directions)
    rises = terms.at(sides, region.long_axis)
    clear = times(rises, coefficients) > standard_errors() * sandwich(influences @ rises.mT)[0]
    walled = (clear | ~sides.any(axis=2)).all(axis=1)
    least_rise = np.minimum(curvatures[:, 0] / 2, least_push / model.regression.unit[:, 0])
    remainder = np.square(model.coefficients) - model.variances
    bent = remainder[:, terms.remainder].sum(axis=1) > np.square(least_rise)

    to_move = region.newton(np.zeros_like(estimate), hessian, held=pressed).inverse @ change.mT
    slopes = influences[..., :size] + times(hessians, times(change, step.move)[:, None])
    error, degrees = sandwich(slopes @ to_move.mT)
    error /= np.sqrt(1 - np.minimum(4 / score[:, None] ** 2, 0.9))  # Fieller's allowance, at 95%
    cubic = model.coefficients[:, terms.cubic]
    if size > 1:
        cubic = cubic + model.coefficients[:, terms.valley_cubic] / 2
    spread = np.hypot(error, _UNSEEN_BIAS * times(to_move, cubic)) * region.extents
    gap = abs(corrected - estimate)

    statuses = first_that_applies(
        {
            Status.TOO_SHORT: model.regression.near.sum(axis=1) < 1.5 * len(terms) + 8,
            Status.FLAT: ~(score > standard_errors()) | ~walled,
            Status.MOVING: ~inside[:, 0],
            Status.CURVED: bent,
        }
    )
    # A point that has passed no check must at least have been tried.
    incumbent = search.incumbent
    trusted = (statuses == Status.CONVERGED)[:, None] & ~incumbent.start_is_best
    average = np.where(trusted, estimate, incumbent.answer)
    margin = (
        abs(average - estimate) + gap / 4 + hidden * region.extents + 4 * np.spacing(abs(average))
    )
    # Without a bowl there is no interval, and the region is the only guide.
    seen = (inside[:, 0] & (score > 2))[:, None]
    finding = Finding(
        burn_in=search.evaluations // 2 - 2 * int(search.probes.counts.sum()),
        average=average,
        spread=np.where(seen, np.hypot(spread, gap / 2), 0),
        margin=np.where(seen, margin, region.extents),
        degrees=degrees,
        statuses=statuses,
    )
    return _whole(state, finding)


def _least_squares(model: LocalModel) -> tuple[Array, Array]:
    """The coefficients, and each probe's part of their error: (replicates, probes, terms)."""
    regression = model.regression
    flat = _FLAT_PRIOR * model.noise.min(axis=1, keepdims=True)
    coefficients, covariance = regression.solve(model.noise, flat)
    pulls = regression.rows @ covariance[:, None] / model.noise[..., None, None]
    leverages = np.clip((pulls * regression.rows).sum(axis=3), 0, 0.99)
    residuals = regression.residuals(coefficients) / np.sqrt(1 - leverages)
    return coefficients, (pulls * residuals[..., None]).sum(axis=1)


def _principal_curvatures(region: Region, hessian: Array, pressed: Flags) -> tuple[Array, Array]:
    """Ascending, among the moves that leave the pressed coordinates, with their directions.

    Each pressed coordinate adds an infinite curvature, whose direction is zero.
    """
    moves = region.extents_to_radii * ~pressed[:, None]
    basis, sizes, _ = np.linalg.svd(moves)
    spare = np.arange(sizes.shape[1]) >= (~pressed).sum(axis=1, keepdims=True)
    basis = basis * ~spare[:, None]
    within = basis.mT @ hessian @ basis
    above_all = 2 * abs(within).sum(axis=(1, 2), keepdims=True) + np.finfo(float).tiny
    curvatures, turn = np.linalg.eigh(within + above_all * spare[:, None] * np.eye(sizes.shape[1]))
    return np.where(spare, np.inf, curvatures), basis @ turn


def _sides(region: Region, directions: Array) -> Array:
    """A point to each side along each direction, in radii, or zero if a bound is in the way."""
    sides = _SIDES * np.concatenate([directions.mT, -directions.mT], axis=1)
    points = region.centre[:, None] + sides @ region.axes.mT
    allowed = np.clip(points, region.lower, region.upper) - region.centre[:, None]
    sides = allowed @ region.to_radii.mT
    return np.where(length(sides) > _SIDES / 2, sides, 0)


def _unchecked(x: Array) -> Finding:
    return Finding(
        burn_in=0,
        average=x,
        spread=np.full_like(x, np.inf),
        margin=np.zeros_like(x),
        degrees=np.ones_like(x),
        statuses=np.full(len(x), Status.TOO_SHORT.value),
    )


def _whole(state: TrustRegionState, finding: Finding) -> Finding:
    """With the coordinates that equal bounds fix."""
    spread, margin, degrees = (
        np.zeros_like(state.x0),
        np.zeros_like(state.x0),
        np.ones_like(state.x0),
    )
    for whole, part in (
        (spread, finding.spread),
        (margin, finding.margin),
        (degrees, finding.degrees),
    ):
        whole[:, state.free] = part
    average = state.whole(finding.average)
    return replace(finding, average=average, spread=spread, margin=margin, degrees=degrees)
