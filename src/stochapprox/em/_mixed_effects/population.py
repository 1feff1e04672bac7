"""The model on one study, for many draws of many subjects' parameters at once.

A subject's latent values are φ = μ + Λη, with η standard normal. There is one for each parameter
that varies between subjects, and one for each occasion of a parameter that varies between those. A
parameter is the sum of its latent values and its direct effects, on its link scale.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox._tables.table import rows_of
from stochapprox.em._mixed_effects import censoring
from stochapprox.em._mixed_effects.outcomes import Outcome, Parameters
from stochapprox.em._mixed_effects.protocol import RowParameters, Values
from stochapprox.em._mixed_effects.structure import FROM_LINK, Structure
from stochapprox.em._mixed_effects.study import Study

_NUMBERS_AT_A_TIME = 12_000  # the model's temporary arrays then stay in cache
_ROUNDING = 1e-12  # of a covariate's size: what remains of it below this is nothing


class Population:
    """Attributes
    ----------
    cohorts
        Subjects with the same numbers of occasions, and so of latent values.
    unit_designs
        For each level, what multiplies each fixed effect in the means μ; shape (effects, units).
    direct_design
        What remains of each effect's design at each row, and acts on the model directly.
    shear, origin
        Typical values gain shear @ (values − origin). That takes nearly collinear parameters
        apart while they are fitted, as centring does for a covariate; see `fitting.start`.
    """

    def __init__(self, study: Study, structure: Structure, outcomes: Sequence[Outcome]) -> None:
        self.study, self.structure, self.outcomes = study, structure, outcomes
        self.subjects = len(study.table.labels)
        self.rows = int(study.wanted.sum())
        self.powers = np.array([each._power for each in outcomes for _ in each._errors])
        count = len(structure.links)
        self.shear, self.origin = np.zeros((count, count)), np.zeros(count)

        # Whatever part of a covariate can go into a latent value's mean does, level by level.
        design = structure.design(study.table)
        sizes = abs(design).max(axis=1, keepdims=True)
        self.unit_designs = []
        for level, units in enumerate(study.units):
            counts = np.bincount(units.of_rows)
            means = np.array([np.bincount(units.of_rows, each) / counts for each in design])
            varies = np.isin(structure.owners, structure.varied[structure.levels == level])
            means[~varies] = 0
            design = design - means[:, units.of_rows]
            design[abs(design) < _ROUNDING * sizes] = 0
            self.unit_designs.append(means)
        self.direct_design = design
        self.is_direct = np.array(design.any(axis=1))
        at_firsts = design[:, study.table.firsts]
        self.by_row = (design != at_firsts[:, study.table.subjects]).any(axis=1)

    @cached_property
    def cohorts(self) -> list["Cohort"]:
        counts = np.transpose([np.bincount(units.subjects) for units in self.study.units])
        kinds, of_subjects = np.unique(counts, axis=0, return_inverse=True)
        return [
            Cohort(self, np.flatnonzero(of_subjects.ravel() == index), kind)
            for index, kind in enumerate(kinds)
        ]

    def stored(self, vector: Array) -> Array:
        """The vector that `Structure` reports, for one that is being fitted."""
        effects, cholesky, errors = self.structure.split(vector.copy())
        effects[: len(self.origin)] += self.offsets(effects)
        return self.structure.join(effects, cholesky, abs(errors) ** self.powers)

    def working(self, stored: Array) -> Array:
        """The reverse, while there is no shear."""
        effects, cholesky, errors = self.structure.split(stored)
        return self.structure.join(effects, cholesky, abs(errors) ** (1 / self.powers))

    def offsets(self, effects: Array) -> Array:
        return self.shear @ (effects[: len(self.origin)] - self.origin)


class OutputRows(NamedTuple):
    """One output, among the predicted rows of a cohort."""

    outcome: Outcome
    columns: Any  # its positions among them, as a slice if it has them all
    errors: slice
    y: Array
    trials: Array
    censored: Array  # positions among its own rows
    intervals: Array


class Cohort:
    """`latent` has shape (subjects, dimension, draws), on the link scale.

    Attributes
    ----------
    subjects, rows
        Their indices in the study. `rows` are those that are predicted.
    variates, occasions
        For each latent value, its row of the structure's Λ, and which of the subject's units it is.
    """

    def __init__(self, population: Population, subjects: Array, unit_counts: Array) -> None:
        self.population, self.subjects, self.unit_counts = population, subjects, unit_counts
        self.structure = structure = population.structure
        study, table = population.study, population.study.table
        self._read = rows_of(subjects, table.firsts, table.counts)
        self._owners = np.arange(len(subjects)).repeat(table.counts[subjects])
        self._predicted = np.flatnonzero(study.wanted[self._read])
        self.rows = self._read[self._predicted]
        self.owners = self._owners[self._predicted]
        self.firsts = np.searchsorted(self.owners, np.arange(len(subjects)))

        pairs = [
            (variate, occasion)
            for level, count in enumerate(unit_counts)
            for occasion in range(count)
            for variate in np.flatnonzero(structure.levels == level)
        ]
        self.variates, self.occasions = np.array(pairs).T
        self.dimension = len(pairs)
        self.levels = structure.levels[self.variates]
        first_units = np.array([np.searchsorted(each.subjects, subjects) for each in study.units])
        self.units = first_units[self.levels].T + self.occasions  # shape (subjects, dimension)
        self._occasions_of_rows = [
            each.of_rows[self._read] - firsts[self._owners]
            for each, firsts in zip(study.units, first_units, strict=True)
        ]
        # Each pair is a latent value and a fixed effect in its mean.
        acts_on = np.equal.outer(structure.varied[self.variates], structure.owners)
        designs = population.unit_designs
        self.mean_pairs = np.nonzero(acts_on & [designs[each].any(axis=1) for each in self.levels])
        self.mean_design = np.reshape(
            [
                designs[self.levels[a]][e, self.units[:, a]]
                for a, e in np.transpose(self.mean_pairs)
            ],
            (-1, len(subjects)),
        ).T
        self._predict = study.design.predictor(subjects, study.outputs[self._read], study.names)

    def of(self, members: Array) -> "Cohort":
        return Cohort(self.population, self.subjects[members], self.unit_counts)

    def prior(self, vector: Array) -> tuple[Array, Array]:
        """μ, shape (subjects, dimension, 1); and Λ, with a block for each unit."""
        effects, cholesky, _ = self.structure.split(vector)
        latents, acting = self.mean_pairs
        means = (self.mean_design * effects[acting]) @ np.eye(self.dimension)[latents]
        same_unit = np.equal.outer(self.occasions, self.occasions)
        return means[..., None], cholesky[self.variates][:, self.variates] * same_unit

    def latent(self, vector: Array, standardised: Array) -> Array:
        means, root = self.prior(vector)
        return means + root @ standardised

    @cached_property
    def _recipes(self) -> list[tuple[list[Array], Array, Array, Array, Array]]:
        """For each parameter: its latent values by level; and its direct effects with their
        designs, first those that are constant within subjects."""
        population, structure, recipes = self.population, self.structure, []
        design, firsts = population.direct_design, population.study.table.firsts[self.subjects]
        for index in range(len(structure.links)):
            own = structure.varied[self.variates] == index
            latents = [
                np.flatnonzero(own & (self.levels == each)) for each in set(self.levels[own])
            ]
            direct = (structure.owners == index) & population.is_direct
            steady, changing = (
                np.flatnonzero(direct & (population.by_row == each)) for each in (False, True)
            )
            by_subject, by_row = (
                design[np.ix_(steady, firsts)],
                design[np.ix_(changing, self._read)],
            )
            recipes.append((latents, steady, by_subject, changing, by_row))
        return recipes

    def parameter_values(self, effects: Array, latent: Array) -> tuple[Values, Values]:
        """Those of shape (draws, subjects), and those that change from row to row."""
        by_subject, by_row = {}, {}
        parts = zip(self.structure.links.items(), self.population.offsets(effects), strict=True)
        for ((name, link), offset), recipe in zip(parts, self._recipes, strict=True):
            latents, steady, steady_design, changing, changing_design = recipe
            values = effects[None, steady] @ steady_design + offset if len(steady) else offset
            within = [effects[changing] @ changing_design] if len(changing) else []
            for own in latents:
                if len(own) == 1:
                    values = values + latent[:, own[0]].T
                else:
                    occasions = self._occasions_of_rows[self.levels[own[0]]]
                    within.append(latent[self._owners, own[occasions]].T)
            if within:
                values = values[:, self._owners] if np.ndim(values) else values
                by_row[name] = FROM_LINK[link](np.atleast_2d(sum(within, values)))
            else:
                by_subject[name] = FROM_LINK[link](values)
        return by_subject, by_row

    @cached_property
    def outputs(self) -> list[OutputRows]:
        study, outputs, first = self.population.study, [], 0
        for code, outcome in enumerate(self.population.outcomes):
            errors, first = slice(first, first + len(outcome._errors)), first + len(outcome._errors)
            columns = np.flatnonzero(study.outputs[self.rows] == code)
            if len(rows := self.rows[columns]):
                censored = np.flatnonzero(~np.isnan(study.intervals[0, rows]))
                where = slice(None) if len(rows) == len(self.rows) else columns
                data = study.y[rows], study.trials[rows], censored
                outputs.append(
                    OutputRows(outcome, where, errors, *data, study.intervals[:, rows[censored]])
                )
        return outputs

    def predicted(self, effects: Array, latent: Array) -> "Prediction":
        values = self.parameter_values(effects, latent)
        return Prediction(self, values, self._predict(*values))

    def own_parameters(self, output: OutputRows, values: tuple[Values, Values]) -> RowParameters:
        return RowParameters(*values, self.owners[output.columns], self._predicted[output.columns])

    def log_likelihoods(self, effects: Array, errors: Array, latent: Array) -> Array:
        """log p(y | φ), shape (subjects, draws); −∞ wherever the model is undefined.

        Several sets of errors, along a first axis, share the predictions.
        """
        sets = np.atleast_2d(errors)
        sums = np.empty((len(sets), len(latent), latent.shape[2]))
        for part in self._parts(latent.shape[2]):
            prediction = self.predicted(effects, latent[..., part])
            for total, each in zip(sums, sets, strict=True):
                total[:, part] = np.add.reduceat(prediction.log_densities(each), self.firsts, 1).T
        sums[~(sums < np.inf)] = -np.inf
        return sums if errors.ndim == 2 else sums[0]

    def _parts(self, draws: int) -> Iterator[slice]:
        length = max(_NUMBERS_AT_A_TIME // len(self.rows), 1)
        return (slice(first, first + length) for first in range(0, draws, length))


class Prediction(NamedTuple):
    """Its methods give arrays of the same shape as `values`: (draws, predicted rows)."""

    cohort: Cohort
    parameters: tuple[Values, Values]
    values: Array

    def by_output(
        self, errors: Array, method: Callable[[OutputRows, Array, Parameters], Array]
    ) -> Array:
        """`method` gets an output's rows, their predictions and its outcome's `p`."""
        cohort, errors = self.cohort, abs(errors) ** self.cohort.population.powers
        result = np.empty(self.values.shape)
        for output in cohort.outputs:
            p: Parameters = dict(
                zip(output.outcome._errors, errors[output.errors], strict=True),
                trials=output.trials,
            )
            if output.outcome._name == "own":
                p = cohort.own_parameters(output, self.parameters)
            prediction = self.values[:, output.columns]
            own = np.asarray(method(output, prediction, p), float)
            if own.shape != prediction.shape:
                raise ValueError(
                    f"the outcome returned shape {own.shape}: it must give one value for each "
                    f"prediction, shape {prediction.shape}"
                )
            if isinstance(output.columns, slice):
                return own
            result[:, output.columns] = own
        return result

    def log_densities(self, errors: Array) -> Array:
        return self.by_output(errors, _log_densities)


def _log_densities(output: OutputRows, prediction: Array, p: Parameters) -> Array:
    outcome: Any = output.outcome
    result = outcome.log_likelihood(output.y, prediction, p)
    if len(rows := output.censored):
        within = prediction[:, rows]
        result[:, rows] = censoring.log_probabilities(outcome, output.intervals, within, p)
    return result
