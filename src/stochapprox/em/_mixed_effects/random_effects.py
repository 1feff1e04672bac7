"""Random effects by level, as they are reported, and by cohort, as the model takes them.

A level has an array of shape (its variates, its units), with units as in `Study.units`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stochapprox._arguments import Array
from stochapprox._tables.labels import Label, positions
from stochapprox.em._mixed_effects.population import Cohort, Population
from stochapprox.em._mixed_effects.study import Study

# Subjects' labels, their effects, and those of their occasions as `stored_occasions` gives them.
Source = tuple[Sequence[Label], Array, Sequence[dict[str, Any]]]


def _places(cohort: Cohort) -> list[tuple[int, int]]:
    """Each latent value's level, and its row in that level's array."""
    firsts = np.searchsorted(cohort.structure.levels, cohort.levels)
    return list(zip(cohort.levels, cohort.variates - firsts, strict=True))


def zeros(population: Population) -> list[Array]:
    levels, units = population.structure.levels, population.study.units
    return [np.zeros(((levels == k).sum(), len(each.subjects))) for k, each in enumerate(units)]


def by_level(population: Population, vector: Array, standardised: Sequence[Array]) -> list[Array]:
    """From each cohort's η, of shape (subjects, dimension, 1)."""
    levels = zeros(population)
    for cohort, own in zip(population.cohorts, standardised, strict=True):
        effects = cohort.prior(vector)[1] @ own
        for index, (level, row) in enumerate(_places(cohort)):
            levels[level][row, cohort.units[:, index]] = effects[:, index, 0]
    return levels


def of_cohort(cohort: Cohort, levels: Sequence[Array]) -> Array:
    """Shape (subjects, dimension, 1)."""
    places = enumerate(_places(cohort))
    own = [levels[level][row, cohort.units[:, index]] for index, (level, row) in places]
    return np.transpose(own)[..., None]


def stored_occasions(study: Study, levels: Sequence[Array]) -> list[dict[str, Any]]:
    """For each column of occasions, plain lists: a subject's index and a label for each unit."""
    return [
        {"subjects": units.subjects.tolist(), "labels": units.labels, "values": values.tolist()}
        for units, values in zip(study.units[1:], levels, strict=True)
    ]


def fill_in_subjects(
    values: Array, labels: Sequence[Label], known: Sequence[Label], effects: Array
) -> list[int | None]:
    """Set the effects of the subjects that are `known`, and return where they are among those."""
    places = positions(labels, known)
    found = [index for index, place in enumerate(places) if place is not None]
    values[:, found] = effects[:, [place for place in places if place is not None]]
    return places


def fill_in(levels: list[Array], study: Study, source: Source) -> None:
    """Set the effects of the study's subjects that the source has, and of their occasions."""
    labels, between_subjects, occasions = source
    places = fill_in_subjects(levels[0], study.table.labels, labels, between_subjects)
    for values, units, stored in zip(levels[1:], study.units[1:], occasions, strict=True):
        distinct, effects = list(dict.fromkeys(stored["labels"])), np.array(stored["values"])
        keys = zip(stored["subjects"], positions(stored["labels"], distinct), strict=True)
        known = {key: index for index, key in enumerate(keys)}
        own = zip(units.subjects, positions(units.labels, distinct), strict=True)
        for unit, (subject, occasion) in enumerate(own):
            if places[subject] is not None:
                index = known.get((places[subject], occasion))
                values[:, unit] = 0 if index is None else effects[:, index]
