"""Standard errors from the observed information, and the checks that they must pass."""

from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.fitting.ascent import FLAT, RIDGE_EIGENVALUE, Quadratic
from stochapprox.em._mixed_effects.fitting.newton import Measurement, Newton

# The largest gap between the standard errors of two samples. Those of both together are reported,
# and are within about half of it.
_WANTED_GAP, _NEEDED_GAP, _TOLERABLE_GAP = 0.02, 0.12, 0.15
_MAX_ROUNDS = 4
_WIDER = 3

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
    sampler, informations, frames = newton.sampler, [], []  # of each round
    while True:
        informations.append(newton.latest.informations)
        frames.append(sampler.frames.sum())
        halves = np.average(informations, axis=0, weights=frames)
        checks, is_noisy = _from_two_samples(newton, halves, wanted)
        half = newton.latest.losses.sum() / 2
        more = is_noisy and newton.converged and len(frames) < _MAX_ROUNDS
        if not (more and sampler.refine(newton.latest.losses, half, half)):
            break
        newton.latest = newton.measure()

    # At a kink, the curvature depends on the steps. A random effect smooths a kink away.
    population = newton.population
    if (population.is_direct & newton.free[: population.structure.effects]).any():
        wide = newton.measure(_WIDER).informations.mean(axis=0)
        by_steps, _ = _from_two_samples(newton, np.array([halves.mean(axis=0), wide]), wanted)
        return checks._replace(
            undetermined=checks.undetermined | by_steps.undetermined,
            unreliable=(checks.unreliable | by_steps.unreliable) & ~by_steps.undetermined,
        )
    return checks


def _from_two_samples(newton: Newton, halves: Array, wanted: Array) -> tuple[Uncertainty, bool]:
    """From their information matrices; and whether more draws are called for.

    The covariance is the inverse of the information, in the directions that the data determine.
    """
    latest = newton.latest
    model = Quadratic(halves.mean(axis=0), latest.model.scales, halves[0] - halves[1])
    flat, jacobian = _flat(newton, latest, model), _jacobian(newton, latest.vector, model.units)
    determined = model.directions[:, ~flat]

    def by_delta_method(slopes: Array, information: Array) -> Array:
        along = slopes @ determined
        covariance = np.linalg.inv(determined.T @ information @ determined)
        return np.sqrt(((along @ covariance) * along).sum(axis=1))

    along_all = np.linalg.norm(jacobian * model.units, axis=1)
    along_flat = np.linalg.norm(jacobian @ model.directions[:, flat], axis=1)
    undetermined = along_flat > _UNIDENTIFIED_FRACTION * along_all
    of_entries = by_delta_method(np.eye(len(flat)), halves.mean(axis=0))
    undetermined[newton.free] |= _unbounded(newton, latest, of_entries)

    first, second, both = (by_delta_method(jacobian, each) for each in (*halves, halves.mean(0)))
    gaps = np.nan_to_num(np.where(wanted & ~undetermined, abs(second - first) / both, 0), nan=1)
    is_noisy = gaps.max() ** 2 > newton.sampler.target(_NEEDED_GAP**2, _WANTED_GAP**2)
    flat_by_noise = flat & (model.noise > _DOUBTFUL_EIGENVALUE)
    at_saddle = bool((model.eigenvalues < -RIDGE_EIGENVALUE - model.noise).any())
    checks = Uncertainty(both, undetermined & wanted, gaps > _TOLERABLE_GAP, at_saddle)
    return checks, bool(is_noisy or flat_by_noise.any())


def _jacobian(newton: Newton, vector: Array, units: Array) -> Array:
    """Of the reported quantities, by the free entries."""
    population = newton.population

    def reported(move: Array) -> Array:
        return population.structure.reported(population.stored(vector + move))

    steps = units / _JACOBIAN_STEPS_PER_UNIT
    moves = np.eye(len(vector))[newton.free] * steps[:, None]
    differences = [reported(move) - reported(-move) for move in moves]
    return np.reshape(differences, moves.shape).T / (2 * steps)


def _cost(newton: Newton, latest: Measurement, move: Array) -> float:
    vector = latest.vector.copy()
    vector[newton.free] += move
    return -latest.far_gain(vector)


def _flat(newton: Newton, latest: Measurement, model: Quadratic) -> Array:
    """Which eigenvectors the data leave open."""
    eigenvalues = model.eigenvalues
    flat = eigenvalues < FLAT
    least_cost, most_cost = _PLAUSIBLE_COSTS
    for index in np.flatnonzero(~flat & (eigenvalues < _DOUBTFUL_EIGENVALUE + model.noise)):
        # One standard error costs ½. Along a curved ridge, a straight step costs far more.
        move = model.directions[:, index] / np.sqrt(eigenvalues[index])
        cost = (_cost(newton, latest, move) + _cost(newton, latest, -move)) / 2
        flat[index] = not least_cost < cost < most_cost
    return flat


def _unbounded(newton: Newton, latest: Measurement, standard_errors: Array) -> Array:
    """Which free entries could move a standard error on at no cost."""
    point = latest.vector[newton.free]
    is_effect = np.flatnonzero(newton.free) < newton.population.structure.effects
    unbounded = np.zeros(len(point), bool)
    for index in np.flatnonzero(standard_errors > latest.model.scales / 2):
        move = np.zeros(len(point))
        move[index] = np.copysign(standard_errors[index], point[index])
        # A spread has the same likelihood on the other side of zero, so it only moves outwards.
        moves = [move, -move] if is_effect[index] else [move]
        unbounded[index] = min(_cost(newton, latest, each) for each in moves) < _NEGLIGIBLE_COST
    return unbounded
