"""The battery of noisy equations. Every third problem of each family is held aside from design."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import stochapprox as sa
from benchmarks import noisy_problems as known


@dataclass(frozen=True)
class Case:
    """`make_oracle()` gives a fresh oracle, for x of shape (replicates, size)."""

    make_oracle: Callable
    start: np.ndarray
    root: np.ndarray | None  # None if there is none
    settings: dict = field(default_factory=dict)
    well_posed: bool = True  # False if a run may rightly decline to converge

    def in_units(self, of_x, of_value) -> "Case":
        def make_oracle():
            oracle = self.make_oracle()
            return lambda x, rng: of_value * oracle(x / of_x, rng)

        root = None if self.root is None else self.root * of_x
        return replace(self, make_oracle=make_oracle, start=self.start * of_x, root=root)


def normal(rng, shape):
    return rng.standard_normal(shape)


def additive(mean, start, root, noise=normal, well_posed=True, **settings) -> Case:
    start = np.atleast_1d(np.asarray(start, float))
    root = None if root is None else np.broadcast_to(np.asarray(root, float), start.shape)

    def oracle(x, rng):
        return mean(x) + noise(rng, x.shape)

    return Case(lambda: oracle, start, root, settings, well_posed and root is not None)


def of(problem: known.Problem, offset, **settings) -> Case:
    return Case(lambda: problem.oracle, problem.root + offset, problem.root, settings)


def line(start=0.0, root=1.0, noise=normal, **settings) -> Case:
    return additive(lambda x: root - x, start, root, noise, **settings)


def markov(correlation, mean, start, root) -> Case:
    """The noise is autoregressive, with variance 1."""

    def make_oracle():
        noise = 0.0

        def oracle(x, rng):
            nonlocal noise
            noise = correlation * noise + np.sqrt(1 - correlation**2) * normal(rng, x.shape)
            return mean(x) + noise

        return oracle

    return Case(make_oracle, np.array(start, float), np.array(root, float))


def log_normal(sigma):
    return lambda rng, shape: rng.lognormal(0, sigma, shape) - np.exp(sigma**2 / 2)


def pareto(index):
    return lambda rng, shape: rng.pareto(index, shape) - 1 / (index - 1)


def student(degrees):
    return lambda rng, shape: rng.standard_t(degrees, shape)


def scaled(size):
    return lambda rng, shape: size * normal(rng, shape)


def spectrum(size, condition) -> known.Problem:
    return known.linear(known.with_eigenvalues(np.geomspace(1, condition, size)))


def turning(speed, pairs=1) -> known.Problem:
    return known.linear(np.kron(np.eye(pairs), [[1, speed], [-speed, 1]]))


def least_squares(size) -> Case:
    """One row at a time, so the noise grows with the error."""

    def oracle(x, rng):
        rows = normal(rng, x.shape)
        errors = (rows * (1 - x)).sum(axis=-1) + normal(rng, x.shape[:-1])
        return errors[..., None] * rows

    return Case(lambda: oracle, np.zeros(size), np.ones(size))


def redundant(size, condition, **settings) -> Case:
    """One direction has little slope and, as in a likelihood, little noise."""
    slopes = np.array([1 / condition, *np.ones(size - 1)])
    slope, mixing = known.with_eigenvalues(slopes), known.with_eigenvalues(np.sqrt(slopes))

    def noise(rng, shape):
        return normal(rng, shape) @ mixing

    return additive(lambda x: (1 - x) @ slope, np.zeros(size), 1, noise, False, **settings)


def collinear_least_squares(size, apart) -> Case:
    """The second feature is the first, plus `apart` times one of its own."""
    mixing, root = np.eye(size), np.array([3.0, -1, *np.ones(size - 2)])
    mixing[:2, 1] = 1, apart

    def oracle(x, rng):
        rows = normal(rng, x.shape) @ mixing
        errors = (rows * (root - x)).sum(axis=-1) + normal(rng, x.shape[:-1])
        return errors[..., None] * rows

    return Case(lambda: oracle, np.zeros(size), root, well_posed=False)


def queue(steps) -> Case:
    """The mean wait is 2 at a service rate of 1.5, which the bounds do not allow."""

    def oracle(rate, rng):
        return rng.exponential(1 / (rate - 1)) - 2

    settings = {"bounds": (1.001, 1.4), "steps": steps}
    return Case(lambda: oracle, np.array([1.2]), None, settings, well_posed=False)


def saturating(population) -> Case:
    """How many escape an exposure of x. The mean tends to the target of none."""

    def oracle(x, rng):
        return rng.binomial(population, np.exp(-x))

    settings = {"bounds": (0, None), "steps": 2000}
    return Case(lambda: oracle, np.ones(1), None, settings, well_posed=False)


def _units(size, decades):
    return np.geomspace(10.0**-decades, 10.0**decades, size)


_LOGISTIC = known.logistic_regression([-0.5, 1.0, -1.0, 0.5])
_GIVEN = {"step_size": sa.Polynomial(1.0)}

FAMILIES = {
    "scales": {
        "values of 1e-9": line().in_units(1, 1e-9),
        "values of 1e9": line().in_units(1, 1e9),
        "x of 1e-9, values of 1e9": line(3).in_units(1e-9, 1e9),
        "x of 1e-9, from 0": line().in_units(1e-9, 1),
        "x of 1e9, from 0": line().in_units(1e9, 1),
        "median of 1e9, from 0": of(known.quantile(0.5), 0).in_units(1e9, 1),
        "90% quantile of 1e-9, from 0": of(known.quantile(0.9), -1.2815515655446).in_units(1e-9, 1),
        "logistic regression, x of 1e6": of(_LOGISTIC, 1).in_units(1e6, 1e-6),
        "3 means of 1e-6, from 0": line(np.zeros(3)).in_units(1e-6, 1e3),
    },
    "mixed units": {
        "values of 1 and 1e-9": line(np.zeros(2), 3).in_units(1, np.array([1, 1e-9])),
        "logistic regression in mixed units": of(known.PROBLEMS["mixed units"], [1e-3, 1, 1e3]),
        "5 means over 12 decades": line(np.full(5, 3)).in_units(_units(5, 6), _units(5, -3)),
        "50 means over 12 decades": line(np.full(50, 3)).in_units(_units(50, 6), 1),
        "3 means over 6 decades, from 0": line(np.zeros(3)).in_units(_units(3, 3), 1),
        "coupled, over 8 decades": of(spectrum(4, 10), 2).in_units(_units(4, 4), _units(4, 2)),
    },
    "starts": {
        "at the root": line(1),
        "1e6 away": line(1e6),
        "1e9 away, from 0": line(0, 1e9),
        "90% quantile, 1000 away": of(known.quantile(0.9), 1000),
        "logistic regression, 10 away": of(_LOGISTIC, 10),
        "tanh, 100 away": additive(lambda x: np.tanh(2 - x), -98, 2),
        "near a root at 1e6": line(1e6 + 1, 1e6),
        "6 coupled, 1e4 away": of(spectrum(6, 10), 1e4),
        "TD(0), 100 away": of(known.temporal_differences(), 100),
    },
    "flat and steep": {
        "up an exponential": additive(lambda x: 5 - np.exp(x), 22, np.log(5)),
        "below an exponential": of(known.exponential(), -10),
        "sinh": additive(lambda x: -np.sinh(x - 1), 12, 1),
        "cubic with a slope": additive(lambda x: 8 - x**3, 30, 2),
        "a weak slope": additive(lambda x: 1e-3 * (5 - x), 1, 5),
        "a steep sigmoid": additive(lambda x: np.tanh(50 * (1 - x)), 0, 1),
        "a fading pull": additive(lambda x: -x / (1 + x**2), 3, 0, scaled(0.3)),
        "a triple root": additive(lambda x: (1 - x) ** 3, 3, 1, well_posed=False),
        "arctangent off centre": additive(lambda x: 1 - np.arctan(x), -5, np.tan(1)),
        "condition number 1000": of(known.PROBLEMS["condition number 1000"], np.array([3, -1])),
        "no noise": additive(lambda x: [2, 8] - x**3, [1, 1], [2 ** (1 / 3), 2], scaled(0)),
        "5 unknowns, condition number 300": of(spectrum(5, 300), 1),
    },
    "rotating": {
        "turning 5 times as fast": of(turning(5), 3),
        "turning 30 times as fast": of(turning(30), 3),
        "3 pairs turning 10 times as fast": of(turning(10, 3), 1),
        "15 pairs turning twice as fast": of(turning(2, 15), 1),
        "TD(0)": of(known.temporal_differences(), 1),
        "triangular": of(known.linear([[1, 8, 0], [0, 1, 8], [0, 0, 1]]), 1),
    },
    "no root": {
        "exp(−x)": additive(lambda x: np.exp(-x), 0, None),
        "pure noise": additive(lambda x: 0 * x, 0, None),
        "1/(1 + x²)": additive(lambda x: 1 / (1 + x**2), 0, None),
        "a push of 0.02": additive(lambda x: 0.02 + 0 * x, 0, None),
        "1.02 − tanh x": additive(lambda x: 1.02 - np.tanh(x), 0, None),
        "0.05 + x²": additive(lambda x: 0.05 + x**2, -3, None),
        "one of two has none": additive(lambda x: [1, 0] * (1 - x) + [0, 0.01], [0, 0], None),
        "exp(−x) without noise": additive(lambda x: np.exp(-x), 0, None, scaled(0)),
        "1.1 + sin x": additive(lambda x: 1.1 + np.sin(x), 0, None),
        "beyond a bound": additive(lambda x: 1.2 - x, 0, None, bounds=(None, 1)),
        "two parallel equations": additive(lambda x: [1, 1.1] - x @ np.ones((2, 2)), [0, 0], None),
        "a push of 0.1 between bounds": additive(lambda x: 0.1 + 0 * x, 0, None, bounds=(-1, 1)),
    },
    "bounds": {
        "on a bound": line(3, 0, bounds=(0, None)),
        "just inside a bound": line(3, 0.03, bounds=(0, None)),
        "a median on a bound": of(known.quantile(0.5), -2, bounds=(-5, 0)),
        "well inside bounds": additive(lambda x: 2 - np.sqrt(x), 50, 4, bounds=(0, 100)),
        "one of two on a bound": of(spectrum(2, 4), -1, bounds=(None, [1, 9])),
        "from a corner": of(spectrum(3, 10), -1, bounds=(0, 5)),
    },
    "out of reach": {
        "a queue's target beyond a bound": queue(2000),
        "beyond a bound, 500 steps": additive(
            lambda x: 1.25 - x, 0.5, None, bounds=(0, 1), steps=500
        ),
        "a queue's target beyond a bound, 500 steps": queue(500),
        "a dose beyond a bound, 40 steps": additive(
            lambda x: 60 - 100 * x / (20 + x), 10, None, scaled(3), bounds=(0, 25), steps=40
        ),
        "yes or no, with a target of 100%": saturating(1),
        "a count whose target is everyone": saturating(1000),
    },
    "skewed and heavy-tailed": {
        "log-normal, σ = 1": line(noise=log_normal(1)),
        "log-normal, σ = 2": line(noise=log_normal(2)),
        "log-normal, σ = 1.5": line(noise=log_normal(1.5)),
        "log-normal, σ = 2, 3000 steps": line(noise=log_normal(2), steps=3000),
        "Student, 3 degrees": line(noise=student(3)),
        "Student, 2.2 degrees": line(noise=student(2.2)),
        "Pareto, index 2.5": line(noise=pareto(2.5)),
        "Pareto, index 1.5": line(noise=pareto(1.5), well_posed=False),
        "4 log-normal means": line(np.zeros(4), noise=log_normal(1)),
        "90% quantile": of(known.quantile(0.9), -1),
        "99% quantile": of(known.quantile(0.99), -2),
        "2% quantile": of(known.quantile(0.02), 2),
    },
    "Markov noise": {
        "correlation 0.9": markov(0.9, lambda x: 1 - x, [0], [1]),
        "correlation −0.7": markov(-0.7, lambda x: 1 - x, [0], [1]),
        "correlation 0.97": markov(0.97, lambda x: 1 - x, [0], [1]),
        "correlation 0.8, 3 unknowns": markov(0.8, lambda x: 1 - x, [0, 0, 0], [1, 1, 1]),
        "correlation 0.5, exponential": markov(0.5, lambda x: 2 - np.exp(x), [0], np.log([2])),
        "correlation 0.8, tanh": markov(0.8, lambda x: 2 * np.tanh(1 - x), [5], [1]),
    },
    "many unknowns": {
        "12 unknowns, condition number 100": of(spectrum(12, 100), 1),
        "100 means": line(np.zeros(100)),
        "20 unknowns, condition number 30": of(spectrum(20, 30), 1),
        "40 unknowns, condition number 10": of(spectrum(40, 10), 1),
        "least squares, 10 unknowns": least_squares(10),
        "least squares, 30 unknowns": least_squares(30),
        "least squares, 60 unknowns": least_squares(60),
        "logistic regression, 8 unknowns": of(known.logistic_regression([0.5, -0.5] * 4), 0.5),
        "100 unknowns, condition number 5": of(spectrum(100, 5), 1),
    },
    "nearly redundant unknowns": {
        "30 unknowns, one direction 1e4 times as flat": redundant(30, 1e4),
        "10 unknowns, one 1e4 times as flat, given": redundant(10, 1e4, **_GIVEN),
        "collinear least squares": collinear_least_squares(5, 0.014),
        "two features 0.001 apart": collinear_least_squares(2, 0.001),
        "101 unknowns, one direction 1000 times as flat": redundant(101, 1e3),
        "three features, two 0.00001 apart": collinear_least_squares(3, 1e-5),
    },
    "a given step size": {
        "thrown off an exponential": additive(
            lambda x: 5 - np.exp(x), 22, np.log(5), well_posed=False, step_size=sa.Polynomial(0.1)
        ),
        "one coordinate barely moves": additive(
            lambda x: [1, 1e-9] * (3 - x), [0, 0], 3, scaled(0), well_posed=False, **_GIVEN
        ),
        "exp(−x), given": additive(lambda x: np.exp(-x), 0, None, **_GIVEN),
        "a constant step on a curve": additive(
            lambda x: 1 - np.exp(x), 0, 0, scaled(2), well_posed=False, step_size=0.2
        ),
        "a line, given": line(**_GIVEN),
        "log-normal, σ = 1.5, given": line(noise=log_normal(1.5), **_GIVEN),
    },
}

CASES = {name: case for family in FAMILIES.values() for name, case in family.items()}
HELD_ASIDE = {name for family in FAMILIES.values() for name in list(family)[2::3]}
