"""How a response scatters around its prediction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, gammaln, log_expit, logit, xlog1py, xlogy

from stochapprox._arguments import Array, one_of
from stochapprox._tables.cells import refuse
from stochapprox._tables.labels import label

Parameters = Mapping[str, Any]
LogLikelihood = Callable[[Array, Array, Parameters], Any]
_LARGEST_POISSON_MEAN = 1e18  # NumPy refuses one whose draws might overflow int64
_MAX_CATEGORIES = 30
_LEAST_FIRST_ERROR = 0.01  # of the misfit at the start


class Outcome:
    """How a response scatters around its prediction. Subclass it for an outcome of your own.

    A fit needs only `log_likelihood`. `draw` adds `simulate`, NPDE and the predictive check. In
    each method `y` has shape (rows,), `prediction` has shape (draws, rows), and `p` maps the names
    in `start` to arrays that broadcast to that.

    Examples
    --------
    >>> from scipy import stats
    >>> class Student(Outcome):
    ...     def log_likelihood(self, y, prediction, p):
    ...         return stats.t.logpdf(y, 4, prediction, p["width"])
    ...
    ...     def draw(self, prediction, p, rng):
    ...         return prediction + p["width"] * rng.standard_t(4, prediction.shape)
    ...
    ...     def residual(self, y, prediction, p):
    ...         return (y - prediction) / p["width"]
    """

    # The library's own outcomes have parameters that `start` need not give, called errors. They
    # are positive, and are all that such an outcome finds in `p`, with the rows' "trials".
    _errors: Sequence[str] = ()
    _power = 1  # what is fitted is this root of an error, so that the likelihood is smooth at 0
    _name = "own"
    _needs = "your log-likelihood to be finite"  # for the error at an impossible start

    def log_likelihood(self, y: Array, prediction: Array, p: Parameters) -> Array:
        """Of each row and draw."""
        raise NotImplementedError("an Outcome of your own needs a method log_likelihood")

    def draw(self, prediction: Array, p: Parameters, rng: Generator) -> Array:
        """A random response for each prediction."""
        raise ValueError(
            "a log-likelihood alone gives no way to simulate: pass an instance of a subclass of "
            "stochapprox.em.Outcome that also has a method draw(prediction, p, rng)"
        )

    def mean(self, prediction: Array, p: Parameters) -> Array:
        """What the responses are compared with, by default the prediction itself."""
        return prediction

    def residual(self, y: Array, prediction: Array, p: Parameters) -> Array:
        """By default the plain difference from `mean`."""
        return y - self.mean(prediction, p)

    def _check(self, y: Array, column: pd.Series, trials: Array) -> None:
        """Refuse the responses that are impossible under any parameters."""

    def _first_errors(self, y: Array, prediction: Array) -> list[float]:
        return []


class _FromFunction(Outcome):
    def __init__(self, log_likelihood: LogLikelihood) -> None:
        self._function = log_likelihood

    def log_likelihood(self, y: Array, prediction: Array, p: Parameters) -> Array:
        return self._function(y, prediction, p)


class Normal(Outcome):
    """Normal on some scale of the response, and so open to censoring.

    With f the prediction, the standard deviation is a under "additive", b·|f| under
    "proportional", and √(a² + b²f²) under "combined".
    """

    _needs = (
        "a prediction other than 0: start nearer, drop a row before any dose, or use "
        'outcome="combined"'
    )

    def __init__(self, name: str) -> None:
        self._name = name
        self._errors = ("additive", "proportional") if name.startswith("combined") else (name,)

    def scaled(self, values: Array) -> Array:
        return values

    def unscaled(self, values: Array) -> Array:
        return values

    def deviation(self, prediction: Array, p: Parameters) -> Any:
        if "proportional" not in p:
            return p[self._errors[0]]
        if "additive" not in p:
            return p["proportional"] * abs(prediction)
        return np.sqrt(p["additive"] ** 2 + np.square(p["proportional"] * prediction))

    def log_likelihood(self, y: Array, prediction: Array, p: Parameters) -> Array:
        deviation = self.deviation(prediction, p)
        # In place, since a fit evaluates this for every draw and row.
        result = self.scaled(y) - self.scaled(prediction)
        result /= deviation
        result *= result
        result *= -0.5
        result -= np.log(np.sqrt(2 * np.pi) * deviation)
        return result

    def draw(self, prediction: Array, p: Parameters, rng: Generator) -> Array:
        noise = self.deviation(prediction, p) * rng.standard_normal(prediction.shape)
        return self.unscaled(self.scaled(prediction) + noise)

    def residual(self, y: Array, prediction: Array, p: Parameters) -> Array:
        return (self.scaled(y) - self.scaled(prediction)) / self.deviation(prediction, p)

    def _first_errors(self, y: Array, prediction: Array) -> list[float]:
        """Predictions that are far too small would pass for noise under errors as large as their
        misfit, and nothing would pull them up."""
        misfit, size, of_prediction = (
            np.sqrt(np.mean(each**2))
            for each in (self.scaled(y) - self.scaled(prediction), y, prediction)
        )
        firsts = {
            "additive": misfit * np.clip(of_prediction / size, _LEAST_FIRST_ERROR, 1),
            "proportional": misfit / max(size, of_prediction),
            "lognormal": misfit,
        }
        return [firsts[name] for name in self._errors]


class _Combined1(Normal):
    """The standard deviation is a + b·|f|."""

    _power = 2

    def deviation(self, prediction: Array, p: Parameters) -> Any:
        return p["additive"] + p["proportional"] * abs(prediction)


class _LogNormal(Normal):
    """log y is normal about log f. The density is that of y, so AIC compares it with others."""

    _needs = "a positive prediction: start nearer, or drop a row before any dose"

    def scaled(self, values: Array) -> Array:
        return np.log(np.maximum(values, 0))

    def unscaled(self, values: Array) -> Array:
        return np.exp(values)

    def log_likelihood(self, y: Array, prediction: Array, p: Parameters) -> Array:
        return super().log_likelihood(y, prediction, p) - np.log(y)

    def _check(self, y: Array, column: pd.Series, trials: Array) -> None:
        reason = "but a lognormal response must be positive: drop that row, or mark it as censored"
        refuse(y <= 0, column, f"{reason} at its limit")


def refuse_other_than_counts(values: Array, column: pd.Series, most: Any, what: str = "") -> None:
    faulty = (values < 0) | (values > most) | (values != values.round())
    refuse(faulty, column, f"but it must be a whole number from 0{what}")


class _Binomial(Outcome):
    _name = "binomial"
    _needs = "a probability, above 0 if there are successes and below 1 if there are failures"

    def log_likelihood(self, y: Array, prediction: Array, p: Parameters) -> Array:
        probability = np.where((prediction >= 0) & (prediction <= 1), prediction, np.nan)
        failures = p["trials"] - y
        constant = gammaln(p["trials"] + 1) - gammaln(y + 1) - gammaln(failures + 1)
        return constant + xlogy(y, probability) + xlog1py(failures, -probability)

    def draw(self, prediction: Array, p: Parameters, rng: Generator) -> Array:
        defined = (prediction >= 0) & (prediction <= 1)
        counts = rng.binomial(p["trials"].astype(int), np.where(defined, prediction, 0))
        return np.where(defined, counts, np.nan)

    def mean(self, prediction: Array, p: Parameters) -> Array:
        return p["trials"] * prediction

    def residual(self, y: Array, prediction: Array, p: Parameters) -> Array:
        mean = self.mean(prediction, p)
        return (y - mean) / np.sqrt(mean * (1 - prediction))

    def _check(self, y: Array, column: pd.Series, trials: Array) -> None:
        refuse_other_than_counts(
            y, column, trials, " up to its trials, which are 1 without trials="
        )


class _Poisson(Outcome):
    _name = "poisson"
    _needs = "a positive mean"

    def log_likelihood(self, y: Array, prediction: Array, p: Parameters) -> Array:
        mean = np.where(prediction >= 0, prediction, np.nan)
        return xlogy(y, mean) - prediction - gammaln(y + 1)

    def draw(self, prediction: Array, p: Parameters, rng: Generator) -> Array:
        defined = (prediction >= 0) & (prediction < _LARGEST_POISSON_MEAN)
        return np.where(defined, rng.poisson(np.where(defined, prediction, 0)), np.nan)

    def residual(self, y: Array, prediction: Array, p: Parameters) -> Array:
        return (y - prediction) / np.sqrt(prediction)

    def _check(self, y: Array, column: pd.Series, trials: Array) -> None:
        refuse_other_than_counts(y, column, np.inf)


class _Ordinal(Outcome):
    """Proportional odds: P(y > level k) = expit(f − cₖ), for cuts 0 = c₁ < c₂ < ⋯.

    Its errors are the widths cₖ − cₖ₋₁ of the inner levels. See McCullagh (1980), "Regression
    models for ordinal data", Journal of the Royal Statistical Society B 42.
    """

    _name = "ordinal"
    _power = 2
    _needs = "a finite logit"

    def __init__(self, levels: Sequence[float]) -> None:
        if len(levels) > _MAX_CATEGORIES:
            raise ValueError(
                f"an ordinal response takes {_MAX_CATEGORIES} values at most, not {len(levels)}"
            )
        self._levels = np.array(levels, float)
        self._errors = [f"width({label(level)})" for level in levels[1:-1]]

    def _cuts(self, p: Parameters) -> Array:
        return np.cumsum([0.0, *(p[name] for name in self._errors)])

    def log_likelihood(self, y: Array, prediction: Array, p: Parameters) -> Array:
        cuts, places = np.r_[-np.inf, self._cuts(p), np.inf], np.searchsorted(self._levels, y)
        low, high = cuts[places], cuts[places + 1]
        # The difference of two logistic functions, as a product that keeps its digits.
        width = np.log(-np.expm1(low - high))
        return log_expit(prediction - low) + log_expit(high - prediction) + width

    def draw(self, prediction: Array, p: Parameters, rng: Generator) -> Array:
        places = np.searchsorted(self._cuts(p), prediction + rng.logistic(size=prediction.shape))
        return np.where(np.isnan(prediction), np.nan, self._levels[places])

    def _expected(self, scores: Array, prediction: Array, p: Parameters) -> Array:
        return scores[0] + expit(prediction[..., None] - self._cuts(p)) @ np.diff(scores)

    def mean(self, prediction: Array, p: Parameters) -> Array:
        return self._expected(self._levels, prediction, p)

    def residual(self, y: Array, prediction: Array, p: Parameters) -> Array:
        mean = self.mean(prediction, p)
        return (y - mean) / np.sqrt(self._expected(self._levels**2, prediction, p) - mean**2)

    def _check(self, y: Array, column: pd.Series, trials: Array) -> None:
        levels = list(map(label, self._levels))
        refuse(~np.isin(y, self._levels), column, f"but the fitted levels are {levels}")

    def _first_errors(self, y: Array, prediction: Array) -> list[float]:
        return list(np.diff([logit(np.mean(y <= level)) for level in self._levels[:-1]]))


Choice = str | Outcome | LogLikelihood
_BY_NAME: dict[str, Callable[[Sequence[float]], Outcome]] = {
    "additive": lambda _: Normal("additive"),
    "proportional": lambda _: Normal("proportional"),
    "combined": lambda _: Normal("combined"),
    "combined1": lambda _: _Combined1("combined1"),
    "lognormal": lambda _: _LogNormal("lognormal"),
    "binomial": lambda _: _Binomial(),
    "poisson": lambda _: _Poisson(),
    "ordinal": _Ordinal,
}


def as_outcome(choice: Choice, levels: Sequence[float] = ()) -> Outcome:
    """`levels` are the values that an ordinal response takes."""
    if isinstance(choice, Outcome):
        return choice
    if isinstance(choice, type):
        raise TypeError(f"outcome must be an instance, such as {choice.__name__}(), not a class")
    if callable(choice):
        return _FromFunction(choice)
    one_of("outcome", choice, tuple(_BY_NAME))
    return _BY_NAME[choice](levels)
