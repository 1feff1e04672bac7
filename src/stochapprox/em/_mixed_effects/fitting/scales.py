"""Natural scales, which follow each parameter's own units: the moves that the data can see."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.fitting.derivatives import direct_inputs
from stochapprox.em._mixed_effects.population import Population

_CLIFF = 20  # times the change that is aimed at. One subject at a cliff must not set the scale
_CLOSE_ENOUGH = 1.6
_RESCALING_POWER = 0.6  # the change grows as the move (power 1) or as its square (power ½)
_RESCALING_LIMITS = (0.03, 30)  # in one attempt, since neither law holds far
_MAX_ATTEMPTS = 30


class Resolutions(NamedTuple):
    """The moves that change a subject's log p(y | φ) by ½, as one standard error would."""

    latent: Array  # of each variate
    direct: Array  # of each of the `direct_inputs`

    def times(self, factor: float) -> "Resolutions":
        return Resolutions(factor * self.latent, factor * self.direct)


def resolutions(
    population: Population,
    vector: Array,
    centres: Sequence[Array],
    guess: Resolutions,
    target: float = 0.5,
) -> Resolutions:
    """At these values of η, for each cohort. A `target` other than ½ gives other such moves."""
    structure, cohorts = population.structure, population.cohorts
    latents = [each.latent(vector, own) for each, own in zip(cohorts, centres, strict=True)]

    def log_likelihoods(moved: Array, variate: int = -1, moves: Sequence[float] = (0,)) -> Array:
        effects, _, errors = structure.split(moved)
        shifts = [np.outer(each.variates == variate, moves) for each in cohorts]
        parts = zip(cohorts, latents, shifts, strict=True)
        return np.vstack([each.log_likelihoods(effects, errors, at + by) for each, at, by in parts])

    here = log_likelihoods(vector)
    possible = np.isfinite(here[:, 0])

    def change(sides: Array) -> float:
        """On the side where it is larger, or where the model is defined."""
        sizes = np.where(sides > -np.inf, abs(sides - here), np.nan)[possible]
        larger = np.nan_to_num(np.fmax.reduce(sizes, axis=1), nan=np.inf)
        return float(np.minimum(larger / target, _CLIFF).mean())

    def of_variate(variate: int) -> Callable[[float], float]:
        return lambda move: change(log_likelihoods(vector, variate, (move, -move)))

    def of_entry(entry: int) -> Callable[[float], float]:
        axis = np.arange(len(vector)) == entry
        return lambda move: change(
            np.hstack([log_likelihoods(vector + each * axis) for each in (move, -move)])
        )

    pairs = zip(direct_inputs(cohorts[0]), guess.direct, strict=True)
    return Resolutions(
        np.array([_move_for(of_variate(index), each) for index, each in enumerate(guess.latent)]),
        np.array([_move_for(of_entry(entry), each) for entry, each in pairs]),
    )


def _move_for(change: Callable[[float], float], guess: float) -> float:
    """The move whose change is about 1."""
    move = guess
    for _ in range(_MAX_ATTEMPTS):
        measured = change(move)
        move *= np.clip(np.nan_to_num(measured) ** -_RESCALING_POWER, *_RESCALING_LIMITS)
        if 1 / _CLOSE_ENOUGH < measured < _CLOSE_ENOUGH:
            return move
    return min(move, guess)  # the parameter's effect levels off


def entry_scales(population: Population, vector: Array, seen: Resolutions) -> Array:
    """For each entry of the vector, a move beyond which a quadratic model says little."""
    structure = population.structure
    _, cholesky, _ = structure.split(vector)
    seen = seen.times(np.sqrt(population.rows / population.subjects))  # by a single row
    deviations = np.linalg.norm(cholesky, axis=1)
    of_variates = np.maximum(seen.latent, deviations)
    of_parameters, of_deviations = np.zeros((2, len(structure.links)))
    np.maximum.at(of_deviations, structure.varied, deviations)
    np.maximum.at(of_parameters, structure.varied, of_variates)
    rows = np.outer(of_variates, np.ones(len(of_variates)))
    scales = structure.join(of_parameters[structure.owners], rows, np.zeros(len(population.powers)))
    direct = direct_inputs(population.cohorts[0])
    scales[direct] = np.maximum(scales[direct], seen.direct)
    # A log or a logit has no units, and flattens out a few steps away.
    has_units = np.array([link == "identity" for link in structure.links.values()])
    limits = np.where(has_units, np.inf, np.maximum(1, of_deviations))[structure.owners]
    scales[: structure.effects] = np.minimum(scales[: structure.effects], limits)
    return scales
