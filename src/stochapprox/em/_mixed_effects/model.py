"""`MixedEffects`: what the user declares."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import POSITIVE, function, number, one_of, whole_number
from stochapprox._limits import check_limit
from stochapprox._solver.run import ConvergenceWarning
from stochapprox.em._mixed_effects import advice, comparison, outcomes, saving
from stochapprox.em._mixed_effects.covariates import Covariate, Term, terms_for
from stochapprox.em._mixed_effects.estimation import estimate
from stochapprox.em._mixed_effects.outcomes import LogLikelihood, observed_outcome
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.result import MixedEffectsFit
from stochapprox.em._mixed_effects.saving import Record
from stochapprox.em._mixed_effects.structure import Structure
from stochapprox.em._mixed_effects.study import (
    EventModel,
    Model,
    Study,
    in_our_letter_case,
    observed_study,
)
from stochapprox.em._mixed_effects.table import as_frame, column_of

_RANGES = {"identity": "(-inf, inf)", "log": "(0, inf)", "logit": "(0, 1)"}
_MAX_ROWS, _MAX_SUBJECTS = 10_000_000, 1_000_000  # a fit takes about 1 kB a row and 40 kB a subject
_MAX_ESTIMATES = 1000  # a Hessian costs the square of their number in likelihoods
_SPREADS = ("var(", "sd(")  # how the names of variances and errors begin
Names = str | Iterable[str]


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str | Covariate) else list(dict.fromkeys(names))


def _blocks(covariance: Any, random: list[str]) -> list[list[str]]:
    if isinstance(covariance, str) or not isinstance(covariance, Iterable):
        one_of("covariance", covariance, ("diagonal", "full"))
        return []
    blocks = list(covariance)
    if any(isinstance(block, str) for block in blocks):
        raise TypeError(f"covariance must be a list of blocks, such as {[blocks]}")
    blocks = list(map(_listed, blocks))
    names = [name for block in blocks for name in block]
    for name in names:
        if name not in random:
            raise ValueError(f"covariance names {name!r}, but the random effects are {random}")
        if names.count(name) > 1:
            raise ValueError(f"covariance has {name!r} in two blocks: join them")
    return blocks


class MixedEffects:
    """A curve for each subject, with parameters that vary between subjects.

    On its link scale, a parameter is a fixed effect, plus covariates times their coefficients, plus
    a normal random effect. For subject i with covariates Cᵢ, and its rows j ::

        φᵢ ~ N(Cᵢβ, Ω)
        yᵢⱼ ~ outcome(model(link⁻¹(φᵢ), rowᵢⱼ))

    MCMC-SAEM comes near the maximum of the likelihood ∏ᵢ ∫ p(yᵢ | φ) N(φ; Cᵢβ, Ω) dφ. Newton's
    method then finishes on an importance-sampling estimate of it.

    Parameters
    ----------
    model : callable, or a model of `stochapprox.pk`
        ``model(p, d)`` returns a prediction for each row. `p` maps parameter names, and `d` column
        names, to arrays that broadcast to (draws, rows). Rows must not depend on each other. A
        model of `stochapprox.pk` reads the doses of an event table instead.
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
    fix : list of str
        The names in `start` that are held at their values there.
    outcome : {"additive", "proportional", "combined", "binomial", "poisson"} or callable
        The first three are normal errors. For "binomial" the model predicts a probability, and
        for "poisson" a mean. ``outcome(y, prediction, p)`` returns each row's log-likelihood.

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

    def __init__(
        self,
        model: Model,
        start: Mapping[str, float],
        *,
        random: Names | None = None,
        positive: Names = (),
        proportions: Names = (),
        covariates: Mapping[str, str | Covariate | Iterable[str | Covariate]] | None = None,
        covariance: str | Iterable[Iterable[str]] = "diagonal",
        fix: Names = (),
        outcome: str | LogLikelihood = "additive",
    ) -> None:
        if not callable(outcome):
            one_of("outcome", outcome, outcomes.NAMES)
        if not hasattr(start, "keys") or not all(isinstance(name, str) for name in dict(start)):
            raise TypeError(f"start must map each parameter's name to a number, not {start!r}")
        spreads = {name: value for name, value in dict(start).items() if name.startswith(_SPREADS)}
        start = {name: value for name, value in dict(start).items() if name not in spreads}
        _check_estimates(len(start))
        if named := [
            name for name in start if name.partition(":")[0] in (covariates or ()) and ":" in name
        ]:
            raise ValueError(f"start cannot give {named[0]!r}: hold it by Covariate(coefficient=)")
        if isinstance(model, EventModel):
            model._check_parameters(list(start))
        else:
            function("model", model, "(parameters, columns)")
        self._fix = _listed(fix)
        fitted = [name for name in start if name not in self._fix]
        chosen = {
            "fix": [name for name in self._fix if name not in spreads],
            "random": _listed(fitted if random is None else random),
            "positive": _listed(positive),
            "proportions": _listed(proportions),
            "covariates": list(covariates or ()),
        }
        for argument, names in chosen.items():
            for name in names:
                if name not in start:
                    raise ValueError(f"{argument} names {name!r}, but start has only {list(start)}")
        both = set(chosen["positive"]) & set(chosen["proportions"])
        if both:
            raise ValueError(f"{sorted(both)} cannot be in both positive and proportions")
        if not chosen["random"]:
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
        self._model = model
        self._blocks = _blocks(covariance, self._random)
        self._full = isinstance(covariance, str) and covariance == "full"
        self._outcome = outcome
        self._check_declarations(list(spreads))

    def _check_declarations(self, spreads: list[str]) -> None:
        structure = self._structure([])
        _check_estimates(len(self._links) + len(structure.entries[0]))
        for name in spreads:
            if name not in structure.names:
                known = [each for each in structure.names if each.startswith(_SPREADS)]
                raise ValueError(
                    f"start names {name!r}, but this model has only {known}. A parameter in fix "
                    "has a variance only if random lists it"
                )
        for name, partners in zip(self._random, structure.correlated, strict=True):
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
        if trials is not None and self._outcome != "binomial":
            raise ValueError('trials is only for outcome="binomial"')
        max_iterations = whole_number("max_iterations", max_iterations)
        columns = [covariate.column for _, covariate in self._declared_covariates()]
        frame = in_our_letter_case(self._model, as_frame(data), [y, group, *columns])
        _check_size(frame, group)
        study, dropped = observed_study(self._model, frame, y, group, columns)
        population, start = self._population(study, y, trials)
        with np.errstate(all="ignore"):  # a proposal where the model is undefined is rejected
            result = estimate(population, start, max_iterations, np.random.default_rng(seed))
        result.notes.extend(advice.on_rows(frame, population, start, result.converged))
        record = Record(
            structure=population.structure,
            estimate=result,
            outcome=self._outcome_name,
            y=y,
            group=group,
            trials=trials,
            labels=population.table.labels,
            observations=population.rows,
            dropped=dropped,
            model=self._model_name,
            checksum=comparison.checksum(population),
        )
        fit = MixedEffectsFit(record, self._model, self._outcome)
        if not result.converged:
            warnings.warn(fit.message, ConvergenceWarning, stacklevel=2)
        return fit

    def _population(
        self, study: Study, y: str, trials: str | None
    ) -> tuple[Population, dict[str, float]]:
        """With the start of its estimates; or an error if these rows cannot be fitted."""
        if len(study.table.labels) < 2:
            raise ValueError(
                f"column {study.table.group!r} has one subject, and random effects need several"
            )
        outcome = observed_outcome(self._outcome, study, y, trials)
        # A count can be constant and still inform, through its exposure or its trials.
        if outcome.error_names and np.ptp(outcome.y) == 0:
            raise ValueError(f"column {y!r} has the same value in every row, so no error to fit")
        terms = []
        for parameter, covariate in self._declared_covariates():
            centred = parameter not in self._fix
            terms += terms_for(parameter, covariate, study.table, study.wanted, centred)
        structure = self._structure(terms)
        _check_estimates(len(structure.names))
        return Population(study, structure, outcome), self._start | self._held_coefficients(terms)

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

    def _structure(self, terms: list[Term]) -> Structure:
        errors = [*outcomes.error_names(self._outcome)]
        held = [*self._fix, *self._held_coefficients(terms)]
        return Structure(
            self._links, self._random, self._full, terms, errors, [*self._blocks], held
        )

    @property
    def _outcome_name(self) -> str:
        return self._outcome if isinstance(self._outcome, str) else "own"

    @property
    def _model_name(self) -> str | None:
        return self._model._description if isinstance(self._model, EventModel) else None

    def load(self, path: str | os.PathLike[str]) -> MixedEffectsFit:
        """Read a fit of this model that `MixedEffectsFit.save` wrote. The file holds no code."""
        record = saving.load(path)
        saved = record.structure
        ours = self._structure(saved.terms)
        features = {
            "model": (record.model or "a function", self._model_name or "a function"),
            "parameters and links": (saved.links, ours.links),
            "outcome": (record.outcome, self._outcome_name),
            "random effects and their correlations": (saved.partners, ours.partners),
            "held estimates": (sorted(saved.held), sorted(ours.held)),
        }
        for name, (theirs, own) in features.items():
            if theirs != own:
                raise ValueError(f"{path} is a fit of another model, in its {name}: {theirs}")
        if not self._declares(saved.terms):
            names = [term.name for term in saved.terms]
            raise ValueError(f"{path} is a fit of another model, in its covariates: {names}")
        values = saved.natural(saved.reported(record.estimate.vector))
        fitted = dict(zip(saved.names, values, strict=True))
        declared = self._start | self._held_coefficients(saved.terms)
        for name in saved.held:
            if not np.isclose(fitted[name], declared[name], rtol=1e-6, atol=1e-12):
                raise ValueError(
                    f"{path} is a fit of another model, which holds {name} at {fitted[name]:g}"
                )
        return MixedEffectsFit(record, self._model, self._outcome)

    def _declares(self, terms: list[Term]) -> bool:
        declared = {(name, each.column): each for name, each in self._declared_covariates()}
        if declared.keys() != {(term.parameter, term.column) for term in terms}:
            return False
        return all(term.follows(declared[term.parameter, term.column]) for term in terms)


def _check_estimates(count: int) -> None:
    remedy = "use fewer parameters, covariates or correlations"
    check_limit("the number of estimates", count, _MAX_ESTIMATES, remedy)


def _check_size(frame: pd.DataFrame, group: str) -> None:
    remedy = "fit a random sample of the subjects"
    check_limit("the number of rows", len(frame), _MAX_ROWS, remedy)
    if len(frame) > _MAX_SUBJECTS:
        subjects = column_of(frame, group).nunique()
        check_limit("the number of subjects", subjects, _MAX_SUBJECTS, remedy)
