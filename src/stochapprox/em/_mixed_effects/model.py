"""`MixedEffects`: what the user declares."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stochapprox._arguments import POSITIVE, number, one_of, whole_number
from stochapprox._limits import check_limit
from stochapprox._solver.run import ConvergenceWarning
from stochapprox._tables.cells import as_frame, named
from stochapprox._tables.labels import Label
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects import comparison, probe, review, saving
from stochapprox.em._mixed_effects.covariates import Covariate, Term, terms_for
from stochapprox.em._mixed_effects.estimation import estimate
from stochapprox.em._mixed_effects.fitting.start import first_effects
from stochapprox.em._mixed_effects.outcomes import Outcome
from stochapprox.em._mixed_effects.outputs import Choices, Outputs, error_names
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.protocol import Function, Model, as_model
from stochapprox.em._mixed_effects.result import MixedEffectsFit
from stochapprox.em._mixed_effects.saving import Record
from stochapprox.em._mixed_effects.structure import Structure
from stochapprox.em._mixed_effects.study import Columns, Study, ordered_words

_RANGES = {"identity": "(-inf, inf)", "log": "(0, inf)", "logit": "(0, 1)"}
_MAX_SUBJECTS = 1_000_000
_MAX_ESTIMATES = 1000  # a Hessian costs the square of their number
_SPREADS = ("var(", "sd(", "width(")  # how the names of variances and errors begin
Names = str | Iterable[str]


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str | Covariate) else list(dict.fromkeys(names))


def _blocks(covariance: Any, structure: Structure) -> list[list[str]]:
    if isinstance(covariance, str) or not isinstance(covariance, Iterable):
        one_of("covariance", covariance, ("diagonal", "full"))
        return []
    blocks = list(covariance)
    if any(isinstance(block, str) for block in blocks):
        raise TypeError(f"covariance must be a list of blocks, such as {[blocks]}")
    blocks = list(map(_listed, blocks))
    names, random = [name for block in blocks for name in block], structure.variates
    for name in names:
        if name not in random:
            raise ValueError(f"covariance names {name!r}, but the random effects are {random}")
        if names.count(name) > 1:
            raise ValueError(f"covariance has {name!r} in two blocks: join them")
    for block in blocks:
        if len({structure.levels[random.index(name)] for name in block}) > 1:
            raise ValueError(f"{block} cannot be correlated, as they vary at different levels")
    return blocks


class MixedEffects:
    """A curve for each subject, with parameters that vary between subjects.

    On its link scale, a parameter is a fixed effect, plus covariates times their coefficients, plus
    a normal random effect. For subject i with covariates Cᵢ, and its rows j ::

        φᵢ ~ N(Cᵢβ, Ω)
        yᵢⱼ ~ outcome(model(link⁻¹(φᵢ), rowᵢⱼ))

    SAEM comes near the maximum of the likelihood ∏ᵢ ∫ p(yᵢ | φ) N(φ; Cᵢβ, Ω) dφ. Newton's
    method then finishes on an importance-sampling estimate of it.

    Parameters
    ----------
    model : callable, or a model of `stochapprox.pk`
        ``model(p, d)`` returns a prediction for each row. `p` maps parameter names, and `d` column
        names, to arrays that broadcast to (draws, rows). Rows must not depend on each other. A
        model of `stochapprox.pk` reads the doses of an event table instead. For several outputs, a
        function returns a mapping from each one's name to such predictions.
    start : mapping
        Each parameter's name and rough typical value. It may also give a variance or an error by
        its name in the summary, such as "var(CL)" or "sd(additive error)".
    random : list of str, optional
        The parameters that vary between subjects, by default all that are not in `fix`.
    positive, proportions : list of str
        Parameters with a log link, and those in (0, 1) with a logit link.
    covariates : mapping, optional
        A parameter's name to a list of columns, each a name or a `Covariate`. Text and categorical
        columns are factors.
    covariance : {"diagonal", "full"}, or a list of lists of str
        Of the random effects. The effects in each list are correlated with each other alone.
        Those of occasions are named like "CL|OCC", and "full" correlates each level within itself.
    fix : list of str
        The names in `start` that are held at their values there.
    outcome : str, `Outcome` or callable; or a mapping from each output's name to one
        "additive", "proportional", "combined" and "combined1" are normal errors, and "lognormal" is
        normal on the logarithm. For "binomial" the model predicts a probability, for "poisson" a
        mean, and for "ordinal" the logit of a response above the lowest level. A function
        ``outcome(y, prediction, p)`` returns each row's log-likelihood.
    occasions : mapping, optional
        A column's name to the parameters that vary between a subject's values of that column.

    References
    ----------
    Kuhn and Lavielle (2005). Maximum likelihood estimation in nonlinear mixed effects models.
    Computational Statistics & Data Analysis 49. The SAEM stage.

    Pinheiro and Bates (1995). Approximations to the log-likelihood function in the nonlinear
    mixed-effects model. Journal of Computational and Graphical Statistics 4. The likelihood.

    Examples
    --------
    >>> data = {"plot": [1, 1, 2, 2, 3, 3], "yield": [1.0, 3, 5, 7, 9, 11]}
    >>> model = MixedEffects(lambda p, d: p["level"], start={"level": 1})
    >>> fit = model.fit(data, y="yield", group="plot", seed=0)
    >>> print(round(fit.fixed["level"], 1), round(fit.log_likelihood, 2))
    6.0 -14.14
    """

    # For models that were pickled without these.
    _blocks: Sequence[list[str]] = ()
    _fix: Sequence[str] = ()
    _occasions: Sequence[tuple[str, list[str]]] = ()

    def __init__(
        self,
        model: Model | Function,
        start: Mapping[str, float],
        *,
        random: Names | None = None,
        positive: Names = (),
        proportions: Names = (),
        covariates: Mapping[str, str | Covariate | Iterable[str | Covariate]] | None = None,
        covariance: str | Iterable[Iterable[str]] = "diagonal",
        fix: Names = (),
        outcome: Choices = "additive",
        occasions: Mapping[str, Names] | None = None,
    ) -> None:
        self._model, self._outcome = model, outcome
        outputs = self._outputs
        outcomes = outputs.outcomes(outputs.declared)
        if not isinstance(occasions, Mapping | None):
            raise TypeError(f"occasions must be a mapping such as {{'OCC': ['CL']}}: {occasions!r}")
        if not hasattr(start, "keys") or not all(isinstance(name, str) for name in dict(start)):
            raise TypeError(f"start must map each parameter's name to a number, not {start!r}")
        spreads = {name: value for name, value in dict(start).items() if name.startswith(_SPREADS)}
        start = {name: value for name, value in dict(start).items() if name not in spreads}
        _check_estimates(len(start))
        if given := [
            name for name in start if name.partition(":")[0] in (covariates or ()) and ":" in name
        ]:
            raise ValueError(f"start cannot give {given[0]!r}: hold it by Covariate(coefficient=)")
        has_own_outcome = any(each._name == "own" for each in outcomes)
        as_model(model)._check_parameters(list(start), allow_others=has_own_outcome)
        self._fix = _listed(fix)
        fitted = [name for name in start if name not in self._fix]
        chosen = {
            "fix": [name for name in self._fix if name not in spreads],
            "random": _listed(fitted if random is None else random),
            "positive": _listed(positive),
            "proportions": _listed(proportions),
            "covariates": list(covariates or ()),
            "occasions": [name for each in (occasions or {}).values() for name in _listed(each)],
        }
        for argument, names in chosen.items():
            for name in names:
                if name not in start:
                    raise ValueError(f"{argument} names {name!r}, but start has only {list(start)}")
        both = set(chosen["positive"]) & set(chosen["proportions"])
        if both:
            raise ValueError(f"{sorted(both)} cannot be in both positive and proportions")
        if not chosen["random"] + chosen["occasions"]:
            raise ValueError("at least one parameter must have a random effect")
        self._links = dict.fromkeys(start, "identity")
        self._links |= dict.fromkeys(chosen["positive"], "log")
        self._links |= dict.fromkeys(chosen["proportions"], "logit")
        self._start = {
            name: number(f"the start of {name}", start[name], _RANGES[link])
            for name, link in self._links.items()
        }
        for name, value in spreads.items():
            self._start[name] = number(f"the start of {name}", value, POSITIVE)
        self._random = [name for name in start if name in chosen["random"]]
        self._covariates = {name: _listed(each) for name, each in (covariates or {}).items()}
        self._occasions = [
            (column, [name for name in start if name in _listed(names)])
            for column, names in (occasions or {}).items()
            if _listed(names)
        ]
        self._full = isinstance(covariance, str) and covariance == "full"
        self._blocks = _blocks(covariance, self._structure([], []))
        errors = error_names(outcomes, outputs.declared)
        # An ordinal response's levels, which name its widths, are not known before the data are.
        self._check_declarations(self._structure([], errors), but="width(")

    @property
    def _outputs(self) -> Outputs:
        return Outputs(as_model(self._model), self._outcome)

    def _check_declarations(self, structure: Structure, but: str | tuple[()] = ()) -> None:
        _check_estimates(len(structure.names))
        for name in self._start:
            if name not in structure.names and not name.startswith(but):
                known = [each for each in structure.names if each.startswith(_SPREADS)]
                raise ValueError(
                    f"start names {name!r}, but this model has only {known}. A parameter in fix "
                    "has a variance only if random lists it"
                )
        for name, partners in zip(structure.variates, structure.correlated, strict=True):
            if f"var({name})" in self._fix and partners.sum() > 1:
                raise ValueError(f"var({name}) cannot be held, as {name} is correlated with others")
        for parameter, covariate in self._declared_covariates():
            if covariate.form == "power" and self._links[parameter] != "log":
                raise ValueError(f"a power of {covariate.column!r} needs {parameter!r} in positive")

    def fit(
        self,
        data: Any,
        y: str,
        group: str,
        *,
        output: str | None = None,
        trials: str | None = None,
        max_iterations: int = 30,
        seed: int | None = None,
    ) -> MixedEffectsFit:
        """Fit by maximum likelihood. Rows whose response is missing are dropped, and counted.

        Parameters
        ----------
        data : DataFrame
            Of pandas or polars. Rows where a column EVID or MDV is not 0 are no observations.
            Under a normal error, a column CENS marks responses that are censored: the truth is
            below where it is 1, and above where it is −1. LIMIT may give the other bound.
        y, group : str
            The columns of the response and of the subject's label.
        output : str, optional
            The column that says which output each row is: by its name, or by its position from 1.
        trials : str, optional
            For a binomial outcome, the column of trials. By default each row is one.
        max_iterations : int
            Of Newton's method. A fit that needs more says that it did not converge.
        seed : int, optional

        Warns
        -----
        ConvergenceWarning
            If the fit did not converge, or the data do not identify a parameter.
        """
        max_iterations = whole_number("max_iterations", max_iterations)
        frame = as_frame(data)
        if len(frame) > _MAX_SUBJECTS and (subjects := named(frame, group)) is not None:
            remedy = "fit a random sample of the subjects"
            check_limit("the number of subjects", subjects.nunique(), _MAX_SUBJECTS, remedy)
        if group is None:
            raise TypeError("group must name the column of the subjects, not be None")
        table = Table(frame, group)
        population, start, levels = self._population(table, y, output, trials)
        study, outcomes = population.study, population.outcomes
        with np.errstate(all="ignore"):  # a draw at which the model is undefined gets no weight
            result = estimate(population, start, max_iterations, np.random.default_rng(seed))
            own = [
                result.random_effects,
                *(np.array(each["values"]) for each in result.occasion_effects),
            ]
            answers = probe.taken(population, result.vector, own)
        result.notes.extend(review.notes_on(table, population, start, result.converged))
        record = Record(
            structure=population.structure,
            estimate=result,
            outcome=_names_of(outcomes),
            y=y,
            group=group,
            trials=trials,
            labels=study.table.labels,
            observations=population.rows,
            dropped=study.dropped,
            model=study.model._description,
            checksum=comparison.checksum(study),
            output=output,
            outputs=study.names,
            counts=np.bincount(study.outputs[study.wanted]).tolist(),
            levels=levels,
            words=study.columns.words,
            probe=answers,
        )
        fit = MixedEffectsFit(record, self._model, self._outcome)
        if not result.converged:
            warnings.warn(fit.message, ConvergenceWarning, stacklevel=2)
        return fit

    def _population(
        self, table: Table, y: str, output: str | None, trials: str | None
    ) -> tuple[Population, dict[str, float], list[list[float]]]:
        """With the start of its estimates, and each ordinal output's levels; or an error if these
        rows cannot be fitted."""
        outputs, declared = self._outputs, self._declared_covariates()
        covariates = [covariate.column for _, covariate in declared]
        names, model = outputs.names_in(table, y, output), as_model(self._model)
        are_ordinal = [each._name == "ordinal" for each in outputs.outcomes(names)]
        words = ordered_words(table.column(y)) if all(are_ordinal) else []
        occasions = [column for column, _ in self._occasions]
        columns = Columns(y, trials, output, covariates, occasions, words)
        for name in covariates:
            table.column(name)  # so that it is not taken for another role
        study = Study(model, table, columns, names, of_responses=True, numbered=outputs.numbered)
        levels: list[list[float]] = [
            np.unique(study.y[study.outputs == code]).tolist() if is_ordinal else []
            for code, is_ordinal in enumerate(are_ordinal)
        ]
        outcomes = outputs.outcomes(names, levels)
        if trials is not None and "binomial" not in [each._name for each in outcomes]:
            raise ValueError('trials is only for outcome="binomial"')
        review.check_variation(study, outcomes)
        study.read_trials(outcomes)

        terms = []
        for parameter, covariate in declared:
            centred = parameter not in self._fix
            terms += terms_for(parameter, covariate, study.table, study.wanted, centred)
        structure = self._structure(terms, error_names(outcomes, names))
        self._check_declarations(structure)
        review.check_dimension(study, structure)
        start = self._start | self._held_coefficients(terms)
        population = Population(study, structure, outcomes)
        effects = first_effects(structure, start)
        population = review.read_responses(population, effects)
        review.check_independence(population, effects)
        return population, start, levels

    def _declared_covariates(self) -> list[tuple[str, Covariate]]:
        declared = [
            (parameter, each if isinstance(each, Covariate) else Covariate(each))
            for parameter, listed in self._covariates.items()
            for each in listed
        ]
        if len({(parameter, each.column) for parameter, each in declared}) < len(declared):
            raise ValueError("covariates lists a column twice for one parameter")
        return declared

    def _held_coefficients(self, terms: list[Term]) -> dict[str, float]:
        return {
            term.name: covariate.coefficient
            for parameter, covariate in self._declared_covariates()
            for term in terms
            if (term.parameter, term.column) == (parameter, covariate.column)
            and covariate.coefficient is not None
        }

    def _structure(self, terms: list[Term], errors: list[str]) -> Structure:
        held = [*self._fix, *self._held_coefficients(terms)]
        blocks, occasions = [*self._blocks], [*self._occasions]
        return Structure(
            self._links, self._random, self._full, terms, errors, blocks, held, occasions
        )

    def load(self, path: str | os.PathLike[str]) -> MixedEffectsFit:
        """Read a fit of this model that `MixedEffectsFit.save` wrote. The file holds no code."""
        record = saving.from_json(Path(path).read_bytes(), path)
        saved, ours, outputs = record.structure, self._structure([], []), self._outputs
        names: Sequence[Label] = outputs.declared or record.outputs
        features = {
            "model": (
                record.model or "a function",
                as_model(self._model)._description or "a function",
            ),
            "parameters and links": (saved.links, ours.links),
            "outputs": (list(record.outputs), list(names)),
            "outcome": (record.outcome, _names_of(outputs.outcomes(names))),
            "random effects and their correlations": (saved.partners, ours.partners),
            "held estimates": (sorted(saved.held), sorted(self._structure(saved.terms, []).held)),
        }
        for name, (theirs, own) in features.items():
            if theirs != own:
                raise ValueError(f"{path} is a fit of another model, in its {name}: {theirs}")
        if not self._declares(saved.terms):
            terms = [term.name for term in saved.terms]
            raise ValueError(f"{path} is a fit of another model, in its covariates: {terms}")
        values = saved.natural(saved.reported(record.estimate.vector))
        fitted = dict(zip(saved.names, values, strict=True))
        declared = self._start | self._held_coefficients(saved.terms)
        for name in saved.held:
            if not np.isclose(fitted[name], declared[name], rtol=1e-6, atol=1e-12):
                raise ValueError(
                    f"{path} is a fit of another model, which holds {name} at {fitted[name]:g}"
                )
        fit = MixedEffectsFit(record, self._model, self._outcome)
        fit._outcomes  # noqa: B018, which tries the user's functions
        return fit

    def _declares(self, terms: list[Term]) -> bool:
        declared = {(name, each.column): each for name, each in self._declared_covariates()}
        if declared.keys() != {(term.parameter, term.column) for term in terms}:
            return False
        return all(term.follows(declared[term.parameter, term.column]) for term in terms)


def _check_estimates(count: int) -> None:
    remedy = "use fewer parameters, covariates or correlations"
    check_limit("the number of estimates", count, _MAX_ESTIMATES, remedy)


def _names_of(outcomes: Sequence[Outcome]) -> str | list[str]:
    return [each._name for each in outcomes] if len(outcomes) > 1 else outcomes[0]._name
