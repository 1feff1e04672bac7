"""What a fit can say of a table: predictions, residuals, simulations and subjects' estimates."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from stochapprox._arguments import Array, number, whole_number
from stochapprox._limits import MAX_NUMBERS, check_limit
from stochapprox._tables import cells
from stochapprox._tables.labels import Label, positions
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects import individuals, probe, random_effects, review
from stochapprox.em._mixed_effects.npde import normalised_errors
from stochapprox.em._mixed_effects.outcomes import Outcome, Parameters
from stochapprox.em._mixed_effects.outputs import Choices, Outputs
from stochapprox.em._mixed_effects.population import OutputRows, Population
from stochapprox.em._mixed_effects.protocol import Function, Model, as_model
from stochapprox.em._mixed_effects.saving import Record
from stochapprox.em._mixed_effects.structure import FROM_LINK
from stochapprox.em._mixed_effects.study import Columns, Study

_NEW_OCCASION = "a new occasion"
Method = Callable[[OutputRows, Array, Parameters], Array]


class Predictions:
    """The methods of `MixedEffectsFit` that take a table.

    With several outputs, each row is of the one that its cell in the fit's column `output` names. A
    row that names none, or is commented out, gets NaN.
    """

    _record: Record
    _model: Model | Function
    _outcome: Choices

    def predict(self, data: Any, individual: bool = True, *, given: Any = None) -> pd.Series:
        """The model's prediction for each row, with the index of `data`.

        A fitted subject gets its own random effects, and so does a fitted occasion, unless
        `individual` is False. A new subject, or a table without the group's column, gets none. But
        a subject that has responses in the table `given` gets the posterior mean of its random
        effects from those.
        """
        frame = cells.as_frame(data)
        has_subjects = cells.named(frame, self._record.group) is not None
        if given is not None and not (individual and has_subjects):
            column = f"the column {self._record.group!r} in data"
            raise ValueError(f"given needs {column if individual else 'individual=True'}")
        population = self._on_all_rows(self._with_occasions(frame), has_subjects)
        levels = random_effects.zeros(population)
        if individual and has_subjects:
            levels = self._random_effects(population, given)
        values = self._at_rows(population, levels)
        return pd.Series(population.study.table.unsorted(values), frame.index, name="prediction")

    def individual_parameters(self, data: Any = None, *, given: Any = None) -> pd.DataFrame:
        """Each subject's parameters on their natural scale, without the effects of its occasions.

        A model with covariates needs `data`, and takes them from each subject's first row. As in
        `predict`, a subject that was not fitted gets the population's values, unless it has
        responses in the table `given`. `individual_estimates` adds intervals to those.
        """
        record = self._record
        if data is None and record.structure.terms:
            raise ValueError("the model has covariates, so pass the table that holds them")
        table = self._table({record.group: record.labels} if data is None else data)
        if as_model(self._model)._reads_history:
            table.fill_constants(self._columns.covariates)
        effects = np.zeros((len(record.structure.random), len(table.labels)))
        for labels, between_subjects, _ in self._sources(table.labels, given):
            random_effects.fill_in_subjects(effects, table.labels, labels, between_subjects)
        values = self._parameters(table, effects.T[..., None])
        subjects = pd.Index(table.labels, name=record.group)
        return pd.DataFrame({name: each[:, 0] for name, each in values.items()}, subjects)

    def individual_estimates(self, data: Any, level: float = 0.95) -> pd.DataFrame:
        """The parameters of each subject in `data`, from its rows there: a new patient's, say.

        The fitted population is the prior, and is taken as known. Covariates are those of the
        subject's first row, and its occasions' effects are left out. `predict` takes the same table
        as `given`.

        Returns
        -------
        DataFrame
            By subject and parameter: the `estimate`, which is the posterior mean on the link
            scale, and the ends `low` and `high` of its central posterior interval.
        """
        tail = (1 - number("level", level, "(0, 1)")) / 2
        population = self._on_responses(self._with_occasions(data))
        table = population.study.table
        summaries = individuals.summaries(population, self._vector(population), [tail, 1 - tail])
        values = self._parameters(table, summaries)
        index = pd.MultiIndex.from_product(
            [table.labels, values], names=[self._record.group, "parameter"]
        )
        rows = np.stack(list(values.values()), axis=1).reshape(len(index), -1)
        return pd.DataFrame(rows, index, ["estimate", "low", "high"])

    def residuals(self, data: Any) -> pd.DataFrame:
        """For each row: `observed`, its `population` and `individual` means, and the `residual`.

        The residual is from the individual mean, in standard deviations of the outcome. Under a
        log-likelihood of your own it is the plain difference. A dose or a censored row has none.
        With several outputs, the column `output` names each row's.
        """
        frame = cells.as_frame(data)
        table = self._means(frame)
        table.insert(0, "observed", np.nan)
        table["residual"] = np.nan
        if len(Study.responses_in(as_model(self._model), self._table(frame), self._record.y)):
            population = self._on_responses(frame)
            study, levels = population.study, self._random_effects(population)
            residuals = self._at_rows(
                population, levels, lambda rows, own, p: rows.outcome.residual(rows.y, own, p)
            )
            censored = ~np.isnan(study.intervals[0])
            for name, values in (("observed", study.y), ("residual", residuals)):
                table[name] = study.table.unsorted(np.where(censored, np.nan, values))
        return table

    def npde(self, data: Any, studies: int = 1000, seed: int | None = None) -> pd.Series:
        """Each observation's normalised prediction distribution error; NaN in other rows.

        A subject's observations of an output and their simulations are decorrelated, and each
        observation's rank among its simulations becomes a normal quantile. If the model is right,
        these are about independent and standard normal. Ties, as of counts, are broken at random.
        A censored observation is first drawn from its posterior.

        References
        ----------
        Brendel, Comets, Laffont, Laveille and Mentré (2006). Metrics for external model evaluation
        with an application to the population pharmacokinetics of gliclazide. Pharmaceutical
        Research 23.
        """
        rng = np.random.default_rng(seed)
        study, _, observed, simulated = self._beside_simulations(data, studies, rng)
        values = study.table.unsorted(normalised_errors(study, observed, simulated, rng))
        return pd.Series(values, study.table.index, name="npde")

    def simulate(self, data: Any, studies: int = 1, seed: int | None = None) -> pd.DataFrame:
        """Responses for the rows of `data`, with a column for each study. Subjects are drawn anew.

        A response is NaN where the model is undefined for the subject drawn.
        """
        population = self._on_all_rows(self._with_occasions(data))
        population.study.read_trials(population.outcomes)
        simulated = self._simulated(population, studies, np.random.default_rng(seed))
        table = population.study.table
        return pd.DataFrame(table.unsorted(simulated).T, table.index)

    @cached_property
    def _columns(self) -> Columns:
        record, structure = self._record, self._record.structure
        covariates = list(dict.fromkeys(term.column for term in structure.terms))
        occasions = [column for column, _ in structure.occasions]
        return Columns(record.y, record.trials, record.output, covariates, occasions, record.words)

    @cached_property
    def _outcomes(self) -> list[Outcome]:
        """Or an error, if the user's functions are not the ones that were fitted."""
        record, model = self._record, as_model(self._model)
        outcomes = Outputs(model, self._outcome).outcomes(record.outputs, record.levels)
        if record.probe and probe.differs(record.probe, model, outcomes, record.outputs):
            raise ValueError(
                "this is a fit of another model: its functions or equations gave other values than "
                "these do. Use the ones that were fitted, or fit again"
            )
        return outcomes

    def _with_occasions(self, data: Any) -> pd.DataFrame:
        """A table without a column of occasions is of one new occasion."""
        frame = cells.as_frame(data)
        absent = [each for each in self._columns.occasions if cells.named(frame, each) is None]
        return frame.assign(**dict.fromkeys(absent, _NEW_OCCASION))

    def _table(self, data: Any) -> Table:
        return Table(cells.as_frame(data), self._record.group)

    def _population(self, table: Table, of_responses: bool) -> Population:
        model, record = as_model(self._model), self._record
        columns, numbered = self._columns, Outputs(model, self._outcome).numbered
        study = Study(
            model, table, columns, record.outputs, of_responses=of_responses, numbered=numbered
        )
        return Population(study, record.structure, self._outcomes)

    def _on_all_rows(self, data: Any, has_subjects: bool = True) -> Population:
        table = self._table(data) if has_subjects else Table(cells.as_frame(data), None)
        return self._population(table, of_responses=False)

    def _on_responses(self, data: Any) -> Population:
        population = self._population(self._table(data), of_responses=True)
        population.study.read_trials(population.outcomes)
        effects, _, _ = population.structure.split(self._record.estimate.vector)
        return review.read_responses(population, effects)

    def _vector(self, population: Population) -> Array:
        return population.working(self._record.estimate.vector)

    def _sources(self, labels: list[Label], given: Any) -> list[random_effects.Source]:
        """Of random effects. A later one has the last word."""
        estimate = self._record.estimate
        sources: list[random_effects.Source] = [
            (self._record.labels, estimate.random_effects, estimate.occasion_effects)
        ]
        if given is not None:
            population = self._on_responses(self._with_occasions(given))
            study = population.study
            if set(positions(labels, study.table.labels)) == {None}:
                raise ValueError("none of the subjects to predict has a response in given")
            first, *others = individuals.means(population, self._vector(population))
            sources.append(
                (study.table.labels, first, random_effects.stored_occasions(study, others))
            )
        return sources

    def _random_effects(self, population: Population, given: Any = None) -> list[Array]:
        levels = random_effects.zeros(population)
        for source in self._sources(population.study.table.labels, given):
            random_effects.fill_in(levels, population.study, source)
        return levels

    def _parameters(self, table: Table, effects: Array) -> dict[str, Array]:
        """Shape (subjects, k) for each, from random effects of shape (subjects, dimension, k)."""
        structure = self._record.structure
        fixed, _, _ = structure.split(self._record.estimate.vector)
        own = dict(zip(structure.random, effects.swapaxes(0, 1), strict=True))
        design = structure.design(table)[:, table.firsts]
        values = {}
        for index, (name, link) in enumerate(structure.links.items()):
            mean = np.where(structure.owners == index, fixed, 0.0) @ design
            deviations = own.get(name, np.zeros((len(effects), effects.shape[2])))
            values[name] = FROM_LINK[link](mean[:, None] + deviations)
        return values

    def _at_rows(
        self, population: Population, levels: Sequence[Array], method: Method | None = None
    ) -> Array:
        """Each row's prediction with these random effects, or what `method` makes of it."""
        vector, result = self._vector(population), np.full(len(population.study.y), np.nan)
        effects, _, errors = population.structure.split(vector)
        for cohort in population.cohorts:
            latent = cohort.prior(vector)[0] + random_effects.of_cohort(cohort, levels)
            prediction = cohort.predicted(effects, latent)
            with np.errstate(divide="ignore", invalid="ignore"):
                own = prediction.by_output(errors, method) if method else prediction.values
            result[cohort.rows] = own[0]
        return result

    def _means(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Each row's `population` and `individual` mean, and with several outputs its own."""
        population = self._on_all_rows(frame)
        study, unsorted = population.study, population.study.table.unsorted
        study.read_trials(population.outcomes)
        effects = {
            "population": random_effects.zeros(population),
            "individual": self._random_effects(population),
        }
        means = {
            name: unsorted(self._at_rows(population, levels, _mean))
            for name, levels in effects.items()
        }
        table = pd.DataFrame(means, frame.index)
        if len(study.names) > 1:
            codes = np.nan_to_num(unsorted(study.outputs), nan=-1).astype(int)
            table["output"] = pd.Categorical.from_codes(codes, study.names)
        return table

    def _simulated(self, population: Population, studies: int, rng: Generator) -> Array:
        """Shape (studies, rows)."""
        studies, rows = whole_number("studies", studies), len(population.study.y)
        check_limit("studies × rows", studies * rows, MAX_NUMBERS, "take fewer studies")
        vector, result = self._vector(population), np.full((studies, rows), np.nan)
        effects, _, errors = population.structure.split(vector)
        for cohort in population.cohorts:
            noise = rng.standard_normal((cohort.dimension, studies, len(cohort.subjects)))
            with np.errstate(all="ignore"):
                prediction = cohort.predicted(
                    effects, cohort.latent(vector, noise.transpose(2, 0, 1))
                )
                result[:, cohort.rows] = prediction.by_output(
                    errors, lambda output, own, p: output.outcome.draw(own, p, rng)
                )
        return result

    def _beside_simulations(
        self, data: Any, studies: int, rng: Generator
    ) -> tuple[Study, Array, Array, Array]:
        """The study of the responses; and its rows' population means, responses and simulations."""
        population = self._on_responses(data)
        simulated = self._simulated(population, studies, rng)
        observed = individuals.imputed(population, self._vector(population), rng)
        typical = self._at_rows(population, random_effects.zeros(population), _mean)
        return population.study, typical, observed, simulated


def _mean(output: OutputRows, prediction: Array, p: Parameters) -> Array:
    return output.outcome.mean(prediction, p)
