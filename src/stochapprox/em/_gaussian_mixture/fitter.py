"""One call of `fit`: find starts on a sample, run EM on all the rows, and choose the size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture import sample, search, settings, start
from stochapprox.em._gaussian_mixture.collapse import charged_parameters, collapsed
from stochapprox.em._gaussian_mixture.columns import ColumnRanges
from stochapprox.em._gaussian_mixture.field import MixtureField
from stochapprox.em._gaussian_mixture.fitting import MixtureRun
from stochapprox.em._gaussian_mixture.objective import MixtureObjective, bic
from stochapprox.em._gaussian_mixture.parameters import Components
from stochapprox.em._gaussian_mixture.sources import LocalSource, Source
from stochapprox.em._gaussian_mixture.trials import Report, Trials, objective_of

_MARGIN = 1e-9  # per row: rounding must not choose between starts that reach the same optimum
_FIRST_ITERATIONS = 3  # on all the rows, which undo most of a start's fit to its sample's noise
_LEAST_MEAN_WEIGHT = 0.1  # below this the weights are probably proportions, not counts
Find = Callable[[Trials, search.SearchPlan], list[Components]]


class Fitter:
    """`mixture` is the estimator, whose arguments have been checked."""

    def __init__(self, mixture: Any, source: Source, rng: Generator, progress: Any) -> None:
        self.mixture = mixture
        self.source = source
        self.rng = rng
        self.progress = progress
        self.ranges = ColumnRanges.of(source)
        settings.check_columns(mixture, source, self.ranges)
        self.given_floor = settings.variance_floor(mixture, source.features)
        self.objective: MixtureObjective | None = None  # the first sample's, so that fits compare
        if self.given_floor is not None:
            variances = self.ranges.widths**2 / 12
            self.objective = MixtureObjective.plain(
                mixture.covariance_type, self.given_floor, variances
            )

    def of_size(self, size: int) -> MixtureRun:
        """The best of `n_init` fits."""
        given = settings.given_start(self.mixture, self.source.features)
        best = None
        for attempt in range(int(self.mixture.n_init)):
            if len(given) == len(Components._fields) and self.objective:
                first = Components(**given)
            elif given:
                find = partial(_partition, given.get("means"))
                first = self._on_sample(find, [size], grows=False)[0]._replace(**given)
            else:
                (first,) = self._on_sample(search.best_starts, [size], grows=attempt == 0)
            run = self._run(first)
            if best is None or run.value > best.value + _MARGIN:
                best = run
        assert best is not None
        return best

    def continued(self, first: Components, fitted: MixtureObjective, previous: float) -> MixtureRun:
        """A warm start. `previous` is as in `MixtureRun.run`.

        R and Ψ are those of these rows, but a fit of the plain likelihood goes on as one.
        """
        if not fitted.prior_weight:
            self.objective = self.objective or fitted
        elif self.objective is None:
            self._on_sample(_no_start, [len(first.weights)], grows=False)
        return self._run(first, previous=previous)

    def by_bic(self, sizes: Sequence[int]) -> tuple[MixtureRun, Any]:
        """The best fit, and the table of scores.

        Every size gets a first score on all the rows. Then the best size and those beside it are
        fitted to convergence, and so on, until the best one and its neighbours all have been.
        """
        sampled = sample.size_for(self.source, sizes[-1], self.mixture.covariance_type)
        rough = {"method": "exact", "most_iterations": _FIRST_ITERATIONS if sampled else 0}
        searches = [
            [
                self._scored(self._run(first, rough))
                for first in self._on_sample(search.best_starts, sizes, grows=attempt == 0)
            ]
            for attempt in range(int(self.mixture.n_init))
        ]
        rows = [min(rivals, key=lambda row: row["bic"]) for rivals in zip(*searches, strict=True)]
        waiting = set(range(len(sizes)))
        while True:
            leader = int(np.argmin([row["bic"] for row in rows]))
            near = [each for each in (leader, leader - 1, leader + 1) if each in waiting]
            if not near:
                break
            waiting.remove(near[0])
            run = self._run(rows[near[0]]["run"].components)
            rows[near[0]] = self._scored(run) | {"converged": run.converged}
        runs = [row.pop("run") for row in rows]
        return runs[leader], pd.DataFrame(rows, pd.Index(list(sizes), name="n_components"))

    def _scored(self, run: MixtureRun) -> dict[str, Any]:
        components, objective, rows = run.components, run.field.objective, self.source.total_weight
        log_likelihood = self._field(components, objective.without_prior()).evaluate(
            components, None
        )
        parameters = charged_parameters(components, objective, len(components.weights))
        return {
            "run": run,
            "bic": bic(log_likelihood, parameters, rows),
            "log_likelihood": rows * log_likelihood,
            "parameters": parameters,
            "converged": False,
            "collapsed": bool(collapsed(components, objective).any()),
        }

    def _on_sample(self, find: Find, sizes: Sequence[int], grows: bool) -> list[Components]:
        source, form = self.source, self.mixture.covariance_type
        drawn = sample.size_for(source, sizes[-1], form)
        rows = sample.draw(source, self.ranges, drawn, self.rng)
        method, seed = self.mixture.init_params, int(self.rng.integers(2**63))
        sampling = source.count / (drawn or source.count)
        plan = search.SearchPlan(sizes, sampling, source.observations, method, grows, seed)
        # A cluster's worker cannot reach the progress bar.
        report = self.progress.update if isinstance(source, LocalSource) else None
        task = source.defer(_find_starts, find, rows, plan, form, self.given_floor, report)
        found, objective = source.result(task)
        self.objective = self.objective or objective
        return found

    def _field(self, first: Components, objective: MixtureObjective) -> MixtureField:
        ranges = self.ranges
        return MixtureField(self.source, objective, first.means, ranges.widths, ranges.any_missing)

    def _run(
        self, first: Components, changes: dict[str, Any] | None = None, previous: float = -math.inf
    ) -> MixtureRun:
        assert self.objective is not None
        options = settings.fit_options(self.mixture, self.source, len(first.weights))
        options = replace(options, **changes or {})
        report = partial(self.mixture._report, self.progress)
        run = MixtureRun(self._field(first, self.objective), first, options, self.rng, report)
        run.run(previous)
        return run

    def cautions(self, best: MixtureRun, chose_size: bool) -> list[str]:
        """What the user should be told about the fit that the estimator has stored."""
        mixture, source, messages = self.mixture, self.source, []
        if mixture.collapsed_.any():
            share = mixture.weights_[mixture.collapsed_].sum()
            percent = np.format_float_positional(100 * share, 2, fractional=False, trim="-")
            messages.append(
                f"components {np.flatnonzero(mixture.collapsed_).tolist()}, with {percent}% of the "
                "rows, collapsed onto outliers or tied values. "
                + (
                    "Their density depends on reg_covar, and so do score, bic and aic. Check those "
                    'rows, or use reg_covar="auto"'
                    if not best.field.objective.prior_weight
                    else "If those are not groups of their own, drop the rows or the tied columns"
                )
            )
        if not chose_size:
            return messages
        if source.total_weight < _LEAST_MEAN_WEIGHT * source.observations:
            messages.append(
                f"BIC counts a weight of 1 as one row, and sample_weight adds up to only "
                f"{source.total_weight:.3g}. Scale it to add up to the number of observations"
            )
        elif isinstance(mixture.n_components, str) and mixture.n_components_ == settings.AUTO_LIMIT:
            messages.append(
                f'BIC is best at {settings.AUTO_LIMIT} components, the most that "auto" tries. To '
                "try more, give a range as n_components"
                + (
                    ". But BIC counts a weight of 1 as one row, so scale down weights that are "
                    "not counts"
                    if source.total_weight > source.count
                    else ""
                )
            )
        return messages


def _find_starts(
    find: Find,
    rows: sample.SearchSample,
    plan: search.SearchPlan,
    covariance_type: str,
    given_floor: Array | None,
    report: Report,
) -> tuple[list[Components], MixtureObjective]:
    """This runs where the sample is, and only its result travels.

    A search keeps the objective's safeguards under any `reg_covar`, so no trial becomes singular.
    """
    objective = objective_of(rows, covariance_type, plan.observations)
    if given_floor is not None:
        objective = objective._replace(floor=np.maximum(objective.floor, given_floor))
    return find(Trials(rows, objective, report), plan), objective


def _no_start(trials: Trials, plan: search.SearchPlan) -> list[Components]:
    return []


def _partition(centres: Array | None, trials: Trials, plan: search.SearchPlan) -> list[Components]:
    """No search, for a user who gave part of a start."""
    if centres is not None:
        return [start.from_centres(trials, centres)]
    rng = np.random.default_rng(plan.seed)
    return [start.partition(trials, plan.sizes[0], plan.init_params, rng)]
