"""Standard errors from the observed information, and the checks that they must pass."""

from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.curvature import FLAT, Curvature
from stochapprox.em._mixed_effects.finish import RIDGE_EIGENVALUE, Newton, of_free_entries
from stochapprox.em._mixed_effects.reweighting import Reweighted

# A second Hessian has other draws, which shows their noise, and wider steps, which shows a kink.
_WIDER = 3
_AGREEMENT = 0.06  # between the two standard errors. Their mean is reported
_FIRST_AGREEMENT = 0.03  # with no more draws. Two noisy ones would often meet the other by chance

_DOUBTFUL_EIGENVALUE = 1e-3  # below this, the standard error is checked by moving that far
_PLAUSIBLE_COSTS = (0.05, 20)  # of that move, which would be ½ if the objective were quadratic
_NEGLIGIBLE_COST = 0.02  # of a move of one standard error, for an estimate with no bound
_JACOBIAN_STEPS_PER_UNIT = 1e3  # any step is exact, as the reported quantities are quadratic
_UNIDENTIFIED_FRACTION = 0.05  # of a quantity's gradient along flat directions: more than noise


class Uncertainty(NamedTuple):
    """The arrays have an entry for each reported quantity."""

    standard_errors: Array
    undetermined: Array  # whether other values fit as well
    unreliable: Array  # whether two calculations of its standard error disagree
    at_saddle: bool


def uncertainty(newton: Newton, wanted: Array) -> Uncertainty:
    """With more draws, until the `wanted` standard errors are reliable or there can be no more."""
    integral = newton.integral
    curvature = newton.curvature
    narrow, wide, draws = [], [], []  # of each round
    while True:
        standard_errors, undetermined = _standard_errors(newton, curvature)
        integral.redraw()
        widened, open_when_wider = _standard_errors(newton, _measured(newton, _WIDER))
        narrow.append(standard_errors)
        wide.append(widened)
        draws.append(integral.draws)
        first, second = (np.average(each, axis=0, weights=draws) for each in (narrow, wide))
        judged, gaps = wanted & ~undetermined, abs(second - first)
        unreliable = judged & (open_when_wider | ~(gaps <= _AGREEMENT * first))
        by_chance = len(draws) == 1 and (judged & (gaps > _FIRST_AGREEMENT * first)).any()
        doubted = unreliable.any() or by_chance
        if not (doubted and newton.converged and integral.double_draws(newton.vector)):
            at_saddle = not (curvature.eigenvalues > -RIDGE_EIGENVALUE).all()
            return Uncertainty((first + second) / 2, undetermined & wanted, unreliable, at_saddle)
        if (undetermined | open_when_wider)[wanted].any():  # this round left out a direction
            narrow, wide, draws = [], [], []
        curvature = _measured(newton, 1)


def _measured(newton: Newton, widening: float) -> Curvature:
    curvature = newton.curvature.widened(widening)
    likelihood = Reweighted(newton.integral, newton.vector)
    objective = of_free_entries(likelihood, newton.vector, newton.free)
    point = newton.vector[newton.free]
    value = objective(point)
    curvature.gradient(objective, point, value)
    curvature.measure_hessian(objective, point, value, likelihood.cheapness[newton.free])
    return curvature


def _standard_errors(newton: Newton, curvature: Curvature) -> tuple[Array, Array]:
    """Of the reported quantities, by the delta method; and which the data do not determine."""
    covariance, flat_directions = _covariance(newton, curvature)
    jacobian = _jacobian(newton, curvature.units)
    standard_errors = np.sqrt(np.einsum("ai,ij,aj->a", jacobian, covariance, jacobian))
    along_all = np.linalg.norm(jacobian * curvature.units, axis=1)
    along_flat = np.linalg.norm(jacobian @ flat_directions, axis=1)
    undetermined = along_flat > _UNIDENTIFIED_FRACTION * along_all
    undetermined[newton.free] |= _unbounded(newton, np.sqrt(covariance.diagonal()))
    return standard_errors, undetermined


def _jacobian(newton: Newton, units: Array) -> Array:
    """Of the reported quantities, by the free entries."""
    population = newton.integral.population

    def reported(move: Array) -> Array:
        return population.structure.reported(population.unsheared(newton.vector + move))

    steps = units / _JACOBIAN_STEPS_PER_UNIT
    moves = np.eye(len(newton.vector))[newton.free] * steps[:, None]
    differences = [reported(move) - reported(-move) for move in moves]
    return np.reshape(differences, moves.shape).T / (2 * steps)


def _covariance(newton: Newton, curvature: Curvature) -> tuple[Array, Array]:
    """Of the free entries; and as columns the directions that the data leave open.

    The covariance is the inverse of the observed information, in the other directions.
    """
    objective = of_free_entries(newton.integral, newton.vector, newton.free)
    point = newton.vector[newton.free]
    eigenvalues = curvature.eigenvalues
    directions = curvature.units[:, None] * curvature.eigenvectors
    flat = eigenvalues < FLAT
    least_cost, most_cost = _PLAUSIBLE_COSTS
    for index in np.flatnonzero(~flat & (eigenvalues < _DOUBTFUL_EIGENVALUE)):
        # One standard error costs ½. Along a curved ridge, a straight step costs far more.
        move = directions[:, index] / np.sqrt(eigenvalues[index])
        cost = objective(point) - (objective(point + move) + objective(point - move)) / 2
        flat[index] = not least_cost < cost < most_cost
    covariance = directions[:, ~flat] / eigenvalues[~flat] @ directions[:, ~flat].T
    return covariance, directions[:, flat]


def _unbounded(newton: Newton, standard_errors: Array) -> Array:
    """Which free entries could move a standard error on at no cost."""
    objective = of_free_entries(newton.integral, newton.vector, newton.free)
    point = newton.vector[newton.free]
    is_effect = np.flatnonzero(newton.free) < newton.integral.population.structure.effects
    unbounded = np.zeros(len(point), bool)
    for index in np.flatnonzero(standard_errors > newton.curvature.scales):
        move = np.zeros(len(point))
        move[index] = np.copysign(standard_errors[index], point[index])
        # A spread has the same likelihood on the other side of zero, so it only moves outwards.
        trials = [point + move, point - move] if is_effect[index] else [point + move]
        unbounded[index] = max(map(objective, trials)) > objective(point) - _NEGLIGIBLE_COST
    return unbounded
