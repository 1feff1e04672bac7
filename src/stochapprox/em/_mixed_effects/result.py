"""`MixedEffectsFit`: the estimates, and how far to trust them."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from stochapprox._arguments import Array, number
from stochapprox._files import replacing
from stochapprox._tables.cells import numbers
from stochapprox._tables.labels import Label
from stochapprox.em._mixed_effects import comparison, saving
from stochapprox.em._mixed_effects.curves import curves
from stochapprox.em._mixed_effects.outputs import Choices
from stochapprox.em._mixed_effects.predictions import Predictions
from stochapprox.em._mixed_effects.protocol import Function, Model


class _Text(str):
    """Shows as itself at a prompt."""

    __repr__ = str.__str__


class MixedEffectsFit(Predictions):
    """What `MixedEffects.fit` returns.

    Attributes
    ----------
    fixed : Series
        Each parameter's typical value, with covariates at their references. Then the
        coefficients, on the link scale, named like "CL:weight" and "CL:sex[male]".
    covariance : DataFrame
        Of the random effects between subjects, on the link scale. `estimates` has the rest.
    error : Series
        The residual standard deviations, "additive" and "proportional". With several outputs they
        are named like "cp additive".
    random_effects : DataFrame
        Each subject's posterior mean, on the link scale.
    occasion_effects : dict of DataFrame
        The same for each column of occasions, by subject and occasion.
    shrinkage : Series
        1 − sd(random_effects) / the fitted sd. Near 1, a subject's data say little about it.
    log_likelihood, log_likelihood_error : float
        With every constant; and its Monte Carlo standard error.
    aic, bic : float
        The penalty in `bic` counts subjects.
    converged : bool
    unidentified : list of str
        The estimates that the data leave open.
    message : str
    y, group : str
        The columns that were fitted.
    observations, dropped : int
        The rows used, and those without a response.
    outputs : dict
        With several outputs, how many observations each has.
    history : DataFrame
        The estimates at each iteration.
    """

    def __init__(self, record: saving.Record, model: Model | Function, outcome: Choices) -> None:
        structure = record.structure
        estimate = record.estimate
        self._record = record
        self._model = model
        self._outcome = outcome
        self._structure = structure
        self._estimate = estimate
        _, cholesky, errors = structure.split(estimate.vector)

        history = [structure.natural(structure.reported(vector)) for vector in estimate.history]
        self.history = pd.DataFrame(history, columns=structure.names).rename_axis("iteration")
        values = structure.natural(structure.reported(estimate.vector))
        self.fixed = pd.Series(values, structure.names).iloc[: structure.effects]
        covariance = pd.DataFrame(cholesky @ cholesky.T, structure.variates, structure.variates)
        self.covariance = covariance.loc[structure.random, structure.random]
        self.error = pd.Series(abs(errors), structure.error_names)
        subjects = pd.Index(record.labels, name=record.group)
        self.random_effects = pd.DataFrame(estimate.random_effects.T, subjects, structure.random)
        self.occasion_effects = {
            column: pd.DataFrame(
                np.transpose(stored["values"]),
                pd.MultiIndex.from_arrays(
                    [subjects[stored["subjects"]], stored["labels"]], names=[record.group, column]
                ),
                names,
            )
            for (column, names), stored in zip(
                structure.occasions, estimate.occasion_effects, strict=True
            )
        }
        levels = self.random_effects, *self.occasion_effects.values()
        spreads = np.concatenate([each.std(ddof=0) for each in levels])
        self.shrinkage = 1 - pd.Series(spreads, structure.variates) / np.sqrt(np.diag(covariance))

        self.log_likelihood = estimate.log_likelihood
        self.log_likelihood_error = estimate.log_likelihood_error
        fitted = int(structure.free.sum())
        self.aic = 2 * fitted - 2 * self.log_likelihood
        self.bic = math.log(len(subjects)) * fitted - 2 * self.log_likelihood
        self.converged = estimate.converged
        self.unidentified = list(estimate.unidentified)
        verdict = "The fit converged." if self.converged else "The fit did not converge."
        self.message = " ".join([verdict, *estimate.notes])
        self.y = record.y
        self.group = record.group
        self.observations = record.observations
        self.dropped = record.dropped
        several = len(record.outputs) > 1
        self.outputs = dict(zip(record.outputs, record.counts, strict=True)) if several else {}

    def __getstate__(self) -> dict[str, Any]:
        fit = saving.to_json(self._record)
        return {"fit": fit, "_model": self._model, "_outcome": self._outcome}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Releases up to 0.2 pickled the record itself."""
        record = state.get("_record") or saving.from_json(state["fit"], "the pickle")
        MixedEffectsFit.__init__(self, record, state["_model"], state["_outcome"])

    def estimates(self, level: float = 0.95) -> pd.DataFrame:
        """Each estimate with its standard error, from the observed information, and its interval.

        Intervals are symmetric on the link scale, and for a variance on the log scale. They use
        Student's t, with the degrees of freedom of the subjects. An estimate that is held, is at
        an edge, or is named in `message` has neither.
        """
        level = number("level", level, "(0, 1)")
        structure = self._structure
        reported = structure.reported(self._estimate.vector)
        values = structure.natural(reported)
        quantile = stats.t.ppf((1 + level) / 2, df=len(self.random_effects) - 1)
        half_widths = quantile * self._estimate.standard_errors

        derivatives = np.ones(len(values))  # of each inverse link, for the delta method
        for index, link in enumerate(structure.links.values()):
            if link == "log":
                derivatives[index] = values[index]
            elif link == "logit":
                derivatives[index] = values[index] * (1 - values[index])
        columns = {
            "estimate": values,
            "standard_error": derivatives * self._estimate.standard_errors,
            "low": self._interval_ends(reported, -half_widths),
            "high": self._interval_ends(reported, half_widths),
        }
        return pd.DataFrame(columns, pd.Index(structure.names, name="parameter"))

    @property
    def relative_standard_errors(self) -> pd.Series:
        """Each standard error over the size of its estimate: 0.1 is an RSE of 10%."""
        table = self.estimates()
        return (table["standard_error"] / table["estimate"].abs()).rename("relative_standard_error")

    def _interval_ends(self, reported: Array, offsets: Array) -> Array:
        structure = self._structure
        is_variance_or_error = structure.join(
            np.zeros(structure.effects, bool),
            np.eye(len(structure.variates), dtype=bool),
            np.ones(len(structure.error_names), bool),
        )
        with np.errstate(all="ignore"):
            on_log_scale = reported * np.exp(offsets / reported)
            on_link_scale = structure.natural(reported + offsets)
        return np.where(is_variance_or_error, on_log_scale, on_link_scale)

    def summary(self) -> str:
        shrinkages = ", ".join(
            f"{name} {shrinkage:.0%}" for name, shrinkage in self.shrinkage.dropna().items()
        )
        estimates = self.estimates().rename(columns={"low": "95% low", "high": "95% high"})
        if self._record.model:  # pharmacometricians read these first
            estimates.insert(2, "RSE %", (100 * self.relative_standard_errors).round(1))
        held = self._structure.held
        lines = [
            self.message,
            f"{self.observations} observations of {len(self.random_effects)} subjects; "
            f"{self.dropped} rows dropped for a missing response",
            *self._lines_by_output(),
            f"log-likelihood {self.log_likelihood:.3f} ± {self.log_likelihood_error:.3f}, "
            f"AIC {self.aic:.1f}, BIC {self.bic:.1f}",
            "",
            estimates.to_string(float_format="{:.4g}".format, index_names=False),
            "",
            f"shrinkage: {shrinkages or 'none'}",
            *([f"held: {', '.join(held)}"] if held else []),
        ]
        return _Text("\n".join(lines))

    def _lines_by_output(self) -> list[str]:
        return [
            f"  {name}: {count} observations, {outcome} outcome"
            for (name, count), outcome in zip(
                self.outputs.items(), self._record.outcome, strict=False
            )
        ]

    def __repr__(self) -> str:
        return str(self.summary())

    def _numbers(self, data: Any, column: str) -> Array:
        table = self._table(data)
        return table.unsorted(numbers(table.column(column)))

    def _curves(self, data: Any, x: str, subjects: Any, output: Label | None) -> dict[Label, Any]:
        return curves(self, data, x, subjects, output)

    def likelihood_ratio_test(self, other: "MixedEffectsFit") -> comparison.LikelihoodRatioTest:
        """Test the smaller of two nested fits of the same data against the larger.

        The statistic is twice the gain in log-likelihood, which is NONMEM's drop in the objective
        function. Its p-value is from χ², with a degree of freedom for each added estimate. If just
        one of those is a variance, whose null value is at an edge, it is from the even mixture of
        that χ² and the next smaller. With several variances it is too large.

        Returns
        -------
        named tuple
            `statistic`, `degrees_of_freedom` and `p_value`.

        References
        ----------
        Stram and Lee (1994). Variance components testing in the longitudinal mixed effects model.
        Biometrics 50.
        """
        if not isinstance(other, MixedEffectsFit):
            raise TypeError(f"the test needs another fit, not {type(other).__name__}")
        return comparison.likelihood_ratio_test(self._record, other._record)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as JSON, for `MixedEffects.load`. It holds labels, but no rows."""
        with replacing(Path(path)) as file:
            file.write(saving.to_json(self._record))
