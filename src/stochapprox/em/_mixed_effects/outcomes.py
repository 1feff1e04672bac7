"""How an observation scatters around its prediction."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import gammaln, xlog1py, xlogy

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.censoring import Intervals, intervals_in
from stochapprox.em._mixed_effects.study import EventModel, Study
from stochapprox.em._mixed_effects.table import Table, named_like

NAMES = ("additive", "proportional", "combined", "binomial", "poisson")
LogLikelihood = Callable[[Array, Array, Mapping[str, Array]], Any]
_UNKNOWN = "a log-likelihood of your own gives no way to simulate, or to scale residuals"
_LARGEST_POISSON_MEAN = 1e18  # NumPy refuses one whose draws might overflow int64


class Outcome:
    """`errors` are the standard deviations that `error_names` lists."""

    error_names: tuple[str, ...] = ()
    needs = ""  # of a prediction, for the error when the start makes a response impossible
    reads_parameters = False
    censored: Intervals | None = None

    def observe(self, y: Array, table: Table) -> None:
        self.y = y

    def log_density(self, prediction: Array, errors: Array, parameters: Any) -> Array:
        raise NotImplementedError

    def error_variances(self, prediction: Array, errors: Array | None) -> Array:
        """An EM step for the squares of `errors`, or without them a first guess."""
        return np.zeros(0)

    def moments(self, prediction: Array, errors: Array) -> tuple[Array, Array]:
        """The response's mean and variance."""
        raise ValueError(_UNKNOWN)

    def mean(self, prediction: Array) -> Array:
        return prediction

    def at_censored(self, prediction: Array, errors: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of each censored response."""
        assert self.censored
        mean, variance = self.moments(prediction[..., self.censored.rows], errors)
        return mean, np.sqrt(variance)

    def draw(self, prediction: Array, errors: Array, rng: Generator) -> Array:
        mean, variance = self.moments(prediction, errors)
        return mean + np.sqrt(variance) * rng.standard_normal(mean.shape)


class _Normal(Outcome):
    """The variance is additive² + (proportional × prediction)²."""

    def __init__(self, name: str) -> None:
        self.error_names = error_names(name)
        self.needs = (
            "a prediction other than 0: start nearer, drop a row before any dose, or use "
            'outcome="combined"'
        )

    def _variance_functions(self, prediction: Array) -> list[Any]:
        """What multiplies each error's square."""
        return [1.0 if name == "additive" else prediction**2 for name in self.error_names]

    def _variance(self, prediction: Array, errors: Array) -> Any:
        pairs = zip(errors, self._variance_functions(prediction), strict=True)
        return sum(error**2 * function for error, function in pairs)

    def moments(self, prediction: Array, errors: Array) -> tuple[Array, Array]:
        return prediction, self._variance(prediction, errors)

    def log_density(self, prediction: Array, errors: Array, parameters: Any) -> Array:
        variance = self._variance(prediction, errors)
        # In place, since a fit evaluates this for every draw and row.
        result = self.y - prediction
        result *= result
        result *= -0.5 / variance
        result -= np.log(2 * np.pi * variance) / 2
        if self.censored:
            normal = self.at_censored(prediction, errors)
            result[..., self.censored.rows] = self.censored.log_probabilities(*normal)
        return result

    def error_variances(self, prediction: Array, errors: Array | None) -> Array:
        """Each is multiplied by the mean of residual² / variance, weighted by its part in that."""
        squares = (self.y - prediction) ** 2
        functions = self._variance_functions(prediction)
        if errors is None:
            return np.array([squares.mean() / (np.mean(function) or 1) for function in functions])
        variance = self._variance(prediction, errors)
        if self.censored:
            normal = self.at_censored(prediction, errors)
            squares[..., self.censored.rows] = self.censored.mean_squares(*normal)
        ratios = []
        for function in functions:
            weights = function / variance
            ratios.append(np.mean(weights * squares / variance) / np.mean(weights))
        return errors**2 * np.nan_to_num(ratios, nan=1)


def _check_counts(name: str, values: Array, most: Any, table: Table) -> None:
    invalid = (values < 0) | (values > most) | (values != values.round())
    if invalid.any():
        row = invalid.argmax()
        limit = np.broadcast_to(most, values.shape)[row]
        raise ValueError(
            f"{name} must be a whole number from 0 to {limit:g}, "
            f"but is {values[row]:g} for {table.where(row)}"
        )


class _Binomial(Outcome):
    needs = "a probability, above 0 if there are successes and below 1 if there are failures"

    def __init__(self, table: Table, trials: str | None) -> None:
        self.trials = np.ones(len(table.frame)) if trials is None else table.numbers(trials)
        _check_counts(f"column {trials!r}", self.trials, np.inf, table)

    def observe(self, y: Array, table: Table) -> None:
        _check_counts("the response, a count of successes out of trials=,", y, self.trials, table)
        self.y = y
        self.failures = self.trials - y
        self.constant = gammaln(self.trials + 1) - gammaln(y + 1) - gammaln(self.failures + 1)

    def log_density(self, prediction: Array, errors: Array, parameters: Any) -> Array:
        probability = np.where((prediction >= 0) & (prediction <= 1), prediction, np.nan)
        return self.constant + xlogy(self.y, probability) + xlog1py(self.failures, -probability)

    def mean(self, prediction: Array) -> Array:
        return self.trials * prediction

    def moments(self, prediction: Array, errors: Array) -> tuple[Array, Array]:
        return self.mean(prediction), self.mean(prediction) * (1 - prediction)

    def draw(self, prediction: Array, errors: Array, rng: Generator) -> Array:
        defined = (prediction >= 0) & (prediction <= 1)
        counts = rng.binomial(self.trials.astype(int), np.where(defined, prediction, 0))
        return np.where(defined, counts, np.nan)


class _Poisson(Outcome):
    needs = "a positive mean"

    def observe(self, y: Array, table: Table) -> None:
        _check_counts("the response", y, np.inf, table)
        self.y = y
        self.constant = -gammaln(y + 1)

    def log_density(self, prediction: Array, errors: Array, parameters: Any) -> Array:
        mean = np.where(prediction >= 0, prediction, np.nan)
        return self.constant + xlogy(self.y, mean) - prediction

    def moments(self, prediction: Array, errors: Array) -> tuple[Array, Array]:
        return prediction, prediction

    def draw(self, prediction: Array, errors: Array, rng: Generator) -> Array:
        defined = (prediction >= 0) & (prediction < _LARGEST_POISSON_MEAN)
        return np.where(defined, rng.poisson(np.where(defined, prediction, 0)), np.nan)


class _UserLikelihood(Outcome):
    needs = "your log-likelihood to be finite"
    reads_parameters = True

    def __init__(self, log_likelihood: LogLikelihood) -> None:
        self.log_likelihood = log_likelihood

    def log_density(self, prediction: Array, errors: Array, parameters: Any) -> Array:
        values = np.asarray(self.log_likelihood(self.y, prediction, parameters), float)
        if values.shape != prediction.shape:
            raise ValueError(
                f"the log-likelihood returned shape {values.shape}: it must give one value for "
                f"each prediction, shape {prediction.shape}"
            )
        return values


def error_names(choice: str | LogLikelihood) -> tuple[str, ...]:
    normal = {"combined": ("additive", "proportional")} | {name: (name,) for name in NAMES[:2]}
    return normal.get(choice, ()) if isinstance(choice, str) else ()


def observed_outcome(
    choice: str | LogLikelihood, study: Study, y: str, trials: str | None
) -> Outcome:
    """With the study's responses."""
    table = study.predicted
    outcome = outcome_for(choice, table, trials)
    outcome.observe(table.numbers(y), table)
    if isinstance(study.model, EventModel):
        outcome.censored = intervals_in(table, outcome.y)
        if outcome.censored and not outcome.error_names:
            raise ValueError("CENS needs a normal outcome: additive, proportional or combined")
        if outcome.censored and (at_zero := outcome.censored.high == 0).any():
            raise ValueError(
                f"with CENS 1, column {y!r} must hold the limit of quantification, but it is 0 "
                f"for {table.where(outcome.censored.rows[at_zero.argmax()])}"
            )
    elif outcome.error_names and _follows_nonmem(table):
        outcome.censored = intervals_in(table, outcome.y)
    return outcome


def _follows_nonmem(table: Table) -> bool:
    """In another table, a column "cens" may have another field's codes."""
    has_records = any(named_like(table.frame, name) for name in ("EVID", "MDV"))
    return has_records or "CENS" in table.frame.columns


def outcome_for(choice: str | LogLikelihood, table: Table, trials: str | None) -> Outcome:
    if not isinstance(choice, str):
        return _UserLikelihood(choice)
    if choice == "binomial":
        return _Binomial(table, trials)
    return _Poisson() if choice == "poisson" else _Normal(choice)
