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
from stochapprox._solver.box import Flags, free_inverse, times
from stochapprox._solver.inference.finding import Finding, sandwich, standard_errors
from stochapprox._solver.search.local_model import LocalModel
from stochapprox._solver.search.next_region import Reading
from stochapprox._solver.search.region import Region, length
from stochapprox._solver.search.trust_region import WINDOW, TrustRegionState
from stochapprox._solver.status import Status, first_that_applies

_WINDOW = 1.4  # radii, which is narrower than the search's
_INSIDE = 0.6  # radii: among the inner pairs
_SIDES = 0.9  # radii
_FLATTENING = 0.25  # of the least rise
_FLAT_PRIOR = 1e16  # times the values' square, for terms that no probe tells apart
# At a lopsided kink, the bias that is left is this many times what the cubic term removed: twice
# where f does not flatten, and five times across a whole V, whose flattening is 0.2.
_KINK, _KINK_BY_FLATTENING = 2, 15
_WITHIN_A_TIP = 0.25  # radii, times the flattening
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
    hidden = np.where(pressed, _HIDDEN_DIP * slope_error / abs(step.force), 0) * region.extents
    least_push = np.where(pressed, abs(step.force) * model.regression.unit, np.inf).min(axis=1)

    # In a valley that bends, the curvature at the answer is not that beside it, so fit it twice.
    corrected = estimate
    for _ in range(2):
        region = replace(region, centre=np.where(inside, corrected, region.centre))
        bowl = _Bowl(region, search.model(region, _WINDOW), pressed)
        corrected = np.where(pressed, estimate, region.after(bowl.step))
        inside &= region.radii_of(bowl.step) < _INSIDE

    regression = bowl.model.regression
    statuses = first_that_applies(
        {
            Status.MOVING: (~inside & Reading(search.region, model).sees_slope)[:, 0],
            Status.TOO_SHORT: regression.near.sum(axis=1) < 1.5 * len(regression.terms) + 8,
            Status.FLAT: ~(
                inside[:, 0] & (bowl.score > standard_errors()) & bowl.rises_on_every_side()
            ),
            Status.CURVED: bowl.is_bent(least_push),
        }
    )
    # A point that has passed no check must at least have been tried.
    trusted = (statuses == Status.CONVERGED)[:, None] & ~search.incumbent.start_is_best
    average = np.where(trusted, estimate, search.incumbent.answer)
    error, degrees = bowl.error()
    gap = abs(corrected - estimate)
    margin = abs(average - estimate) + gap / 2 + bowl.unseen_bias() + hidden
    margin += 4 * np.spacing(abs(average))
    # Without a bowl there is no interval, and the region is the only guide.
    seen = inside & (bowl.score > 2)[:, None]
    finding = Finding(
        burn_in=search.evaluations // 2 - 2 * int(search.probes.counts.sum()),
        average=average,
        spread=np.where(seen, np.hypot(error, gap), 0),
        margin=np.where(seen, margin, region.extents),
        degrees=degrees,
        statuses=statuses,
    )
    return _whole(state, finding)


class _Bowl:
    """Least squares around a region's centre, among the coordinates that are not pressed.

    Attributes
    ----------
    influences : ndarray, shape (replicates, probes, terms)
        Each probe's part of the coefficients' error.
    score : ndarray, shape (replicates,)
        The weakest principal curvature, in standard errors.
    """

    def __init__(self, region: Region, model: LocalModel, pressed: Flags) -> None:
        self.region, self.model = region, model
        regression = model.regression
        self.terms = terms = regression.terms
        flat = _FLAT_PRIOR * model.noise.min(axis=1, keepdims=True)
        self.coefficients, covariance = regression.solve(model.noise, flat)
        pulls = regression.rows @ covariance[:, None] / model.noise[..., None, None]
        leverages = np.clip((pulls * regression.rows).sum(axis=3), 0, 0.99)
        residuals = regression.residuals(self.coefficients) / np.sqrt(1 - leverages)
        self.influences = (pulls * residuals[..., None]).sum(axis=1)

        hessian, self.hessians = terms.hessian(self.coefficients), terms.hessian(self.influences)
        self.step = region.newton(self.coefficients[:, : terms.size], hessian, held=pressed)
        change = region.extents_to_radii
        self.to_move = free_inverse(change.mT @ hessian @ change, pressed) @ change.mT
        self.curvatures, self.directions = _principal_curvatures(region, hessian, pressed)
        along = (self.hessians @ self.directions[:, None] * self.directions[:, None]).sum(axis=2)
        errors = sandwich(along)[0] + np.sqrt(regression.rounding)
        self.score = np.min(self.curvatures / errors, axis=1)

    def rises_on_every_side(self) -> Flags:
        """A wall on one side would pass for curvature. A side that a bound cuts off is left out."""
        region = self.region
        sides = _SIDES * np.concatenate([self.directions.mT, -self.directions.mT], axis=1)
        points = np.clip(
            region.centre[:, None] + sides @ region.axes.mT, region.lower, region.upper
        )
        sides = (points - region.centre[:, None]) @ region.to_radii.mT
        rises = self.terms.at(sides, region.long_axis)
        errors = sandwich(self.influences @ rises.mT)[0]
        clear = times(rises, self.coefficients) > standard_errors() * errors
        return np.asarray((clear | (length(sides)[..., 0] < _SIDES / 2)).all(axis=1))

    def is_bent(self, least_push: Array) -> Flags:
        """Whether the remainder exceeds the least rise, so that terms beyond it may matter too."""
        model = self.model
        least_rise = np.minimum(self.curvatures[:, 0] / 2, least_push / model.regression.unit[:, 0])
        squares = np.square(model.coefficients) - model.variances
        bent = squares[:, self.terms.remainder].sum(axis=1) > np.square(least_rise)
        # Probes that are wider than the basin see a V or a plain, and miss its floor.
        flattens = (model.quartic < 0) & (model.clear_quartic > _FLATTENING * least_rise[:, None])
        return np.asarray(bent | flattens[:, 0])

    def error(self) -> tuple[Array, Array]:
        """The standard error of the minimum, and its degrees of freedom."""
        move = times(self.region.extents_to_radii, self.step.move)[:, None]
        slopes = self.influences[..., : self.terms.size] + times(self.hessians, move)
        error, degrees = sandwich(slopes @ self.to_move.mT)
        error /= np.sqrt(1 - np.minimum(4 / self.score[:, None] ** 2, 0.9))  # Fieller's, at 95%
        # Across a V, the terms cannot tell where within its tip the minimum lies.
        tip = _WITHIN_A_TIP * self._flattening() * self.to_move.any(axis=2)
        return np.hypot(error, tip) * self.region.extents, degrees

    def unseen_bias(self) -> Array:
        """A lopsided kink fits the terms as well as a smooth bend, but has its minimum elsewhere.

        The cubic terms are the unshrunk ones, since noise and rare large values shrink real ones.
        """
        cubic = self.coefficients[:, self.terms.cubic]
        if self.terms.size > 1:
            cubic = cubic + self.coefficients[:, self.terms.valley_cubic] / 2
        factor = _KINK + _KINK_BY_FLATTENING * self._flattening()
        return factor * abs(times(self.to_move, cubic)) * self.region.extents

    def _flattening(self) -> Array:
        """The share of the least rise that the quartic term takes back."""
        return np.maximum(-self.model.quartic, 0) / (self.curvatures[:, :1] / 2)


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
    return replace(
        finding,
        average=state.whole(finding.average),
        spread=state.whole(finding.spread, 0),
        margin=state.whole(finding.margin, 0),
        degrees=state.whole(finding.degrees, 1),
    )
