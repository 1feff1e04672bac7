"""From the user's start to near a maximum, by one run of SAEM or several."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.integral import Integral
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.saem import Saem
from stochapprox.em._mixed_effects.start import second_start, starting_point
from stochapprox.em._mixed_effects.structure import TO_LINK, Structure
from stochapprox.em._mixed_effects.study import EventModel

_MAX_STARTS = 3
_FAR_START = 1e3  # times the fitted error: scales that were measured there would mislead
_MIN_ERROR_SCALE = 0.01  # of its first one, so that an error near zero can still move
_DECISIVE = 5  # in log-likelihood, for the flip-flop solution to win against the start's side


class Approach(NamedTuple):
    vector: Array
    scales: Array
    integral: Integral  # with a population of its own, whose shear is this run's
    history: list[Array]
    flipped: bool = False  # whether absorption and elimination have changed places

    def merit(self, vector: Array) -> float:
        return self.integral(vector) - _DECISIVE * self.flipped


def approach(
    population: Population, start: dict[str, float], tick: Callable[[], object], rng: Generator
) -> list[Approach]:
    """The runs that are worth finishing.

    If another set of parameters gives the same typical curve, SAEM also starts from that.
    """
    first = _from(population, *starting_point(population, start), tick, rng)
    model, structure = population.study.model, population.structure
    if not isinstance(model, EventModel):
        return [first]
    mirror = model._flip_flop(_typical_values(first))
    if not mirror or any(name in structure.held for name in mirror):
        return [first]

    mirrored = population.unsheared(first.vector)
    for index, (name, link) in enumerate(structure.links.items()):
        if name in mirror:
            mirrored[index] = TO_LINK[link](mirror[name])
    other = copy(population)
    runs = []
    for run in (first, _from(other, *second_start(other, mirrored), tick, rng)):
        run.integral.fit_proposals(run.vector, most_refits=2)
        flipped = model._absorbs_faster(_typical_values(run)) != model._absorbs_faster(start)
        runs.append(run._replace(flipped=flipped))
    worse, better = sorted(runs, key=lambda run: run.merit(run.vector))
    # One subject in a false mode can cost more than the margin, and only the finish frees it.
    return [worse, better] if better.flipped and not worse.flipped else [better]


def _typical_values(run: Approach) -> dict[str, float]:
    population = run.integral.population
    values = population.structure.natural(population.unsheared(run.vector))
    return dict(zip(population.structure.links, values, strict=False))


def _from(
    population: Population, first: Array, scales: Array, tick: Callable[[], object], rng: Generator
) -> Approach:
    """After a far start, SAEM starts again."""
    structure = population.structure
    history = []

    def note_iteration(vector: Array) -> None:
        history.append(population.unsheared(vector))
        tick()

    for starts in range(1, _MAX_STARTS + 1):
        saem = Saem(population, first, scales, note_iteration)
        vector = saem.run(rng)
        rough, fitted = (structure.split(each)[2] for each in (scales, vector))
        if starts == _MAX_STARTS or not (len(rough) and np.all(rough > _FAR_START * fitted)):
            break
        first, scales = second_start(population, population.unsheared(vector))
    chains = saem.chains
    integral = Integral(population, chains.latent.mean(axis=1), chains.proposal_scales / 2, rng)
    scales = _with_fitted_error_scales(structure, scales, vector)
    return Approach(vector, scales, integral, history)


def _with_fitted_error_scales(structure: Structure, scales: Array, vector: Array) -> Array:
    """The errors at a rough start are far too large to serve as their own scales."""
    effect_scales, cholesky_scales, error_scales = structure.split(scales)
    _, _, errors = structure.split(vector)
    error_scales = np.maximum(errors, _MIN_ERROR_SCALE * error_scales)
    return structure.join(effect_scales, cholesky_scales, error_scales)
