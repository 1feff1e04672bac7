"""Standard test functions, each with a minimum of 0. They act on the last axis of x."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import expit

from benchmarks.noisy_problems import with_eigenvalues


@dataclass(frozen=True)
class Objective:
    mean: Callable
    start: np.ndarray
    noise: float  # its standard deviation

    def __call__(self, x, rng):
        return self.mean(x) + self.noise * rng.standard_normal(np.shape(x)[:-1])


def sphere(x):
    return np.square(x).sum(axis=-1)


@cache
def _hessian(size):
    return with_eigenvalues(np.geomspace(1, 30, size))


def rotated_ellipsoid(x):
    return (x @ _hessian(x.shape[-1]) * x).sum(axis=-1)


def axis_ellipsoid(x):
    return np.square(x) @ np.arange(1.0, x.shape[-1] + 1)


def skewed_quartic(x):
    """Spall's."""
    y = np.cumsum(x[..., ::-1], axis=-1) / x.shape[-1]
    return (y * y * (1 + 0.1 * y + 0.01 * y * y)).sum(axis=-1)


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(axis=-1)


def quartic(x):
    return np.square(x * x).sum(axis=-1)


def exponential(x):
    return (np.exp(x) - x - 1).sum(axis=-1)


def log_cosh(x):
    return (np.logaddexp(x, -x) - np.log(2)).sum(axis=-1)


def absolute(x):
    return abs(x).sum(axis=-1)


def ackley(x):
    ripples = np.exp(np.cos(2 * np.pi * x).mean(axis=-1))
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.square(x).mean(axis=-1))) - ripples


def griewank(x):
    waves = np.cos(x / np.sqrt(np.arange(1, x.shape[-1] + 1))).prod(axis=-1)
    return 1 + np.square(x).sum(axis=-1) / 4000 - waves


def zakharov(x):
    weighted = x @ np.arange(1, x.shape[-1] + 1) / 2
    return np.square(x).sum(axis=-1) + weighted**2 + weighted**4


def _start(size):
    return np.random.default_rng(size).uniform(0.5, 2, size) * np.resize([1, -1, 1], size)


# Every third function is held aside from design.
FUNCTIONS = [
    *(sphere, rotated_ellipsoid, axis_ellipsoid),
    *(skewed_quartic, rosenbrock, quartic),
    *(exponential, absolute, log_cosh),
    *(ackley, griewank, zakharov),
]
RIPPLED = ackley, griewank  # which have other local minima
# Unknowns, evaluations, and the noise's standard deviation.
CONDITIONS = [
    (2, 200, 0.1),
    (2, 2000, 1.0),
    (5, 20_000, 0.1),
    (10, 200, 1.0),
    (10, 2000, 0.1),
    (30, 2000, 1.0),
    (30, 20_000, 0.01),
    (100, 2000, 0.1),
    (100, 20_000, 1.0),
]


def problems(held_aside: bool):
    """(name, objective, evaluations) for each."""
    for number, function in enumerate(FUNCTIONS):
        if (number % 3 == 2) == held_aside:
            for size, evaluations, noise in CONDITIONS:
                name = f"{function.__name__}, {size}, {evaluations}, {noise}"
                yield name, Objective(function, _start(size), noise), evaluations


def order_cost(x):
    """Steep on one side of its minimum at 10, and nearly straight on the other."""
    return (100 / x + x).sum(axis=-1)


class SquaredMiss(Objective):
    """The noise is in a response, before its miss is squared. `noise` is that at the minimum."""

    def __call__(self, x, rng):
        error = np.sqrt(self.noise / np.sqrt(2)) * rng.standard_normal(np.shape(x)[:-1])
        return np.square(np.sqrt(self.mean(x)) + error)


def logistic_miss(x):
    """Of a response that saturates just past its target, so that a plateau lies on one side."""
    return np.square(0.9 - expit(x - 5)).sum(axis=-1)


def _saturating(evaluations):
    objective = SquaredMiss(logistic_miss, np.array([3.0]), np.sqrt(2) * 0.05**2)
    return objective, evaluations, (0, 50), np.array([5 + np.log(9)])


def _bounded(mean, start, noise, evaluations, bounds, best):
    return Objective(mean, np.array(start, float), noise), evaluations, bounds, np.array(best)


# (objective, evaluations, bounds, the minimum's place), to test the verdict within bounds.
BOUNDED = {
    "100/x + x in 1 to 10⁴": _bounded(order_cost, [500], 1, 3000, (1, 1e4), [10]),
    "the same, 300 evaluations": _bounded(order_cost, [500], 1, 300, (1, 1e4), [10]),
    "the same in 1 to 10³": _bounded(order_cost, [50], 1, 3000, (1, 1e3), [10]),
    "the same with no upper bound": _bounded(order_cost, [5000], 1, 3000, (1, None), [10]),
    "a parabola 0.3 inside 0 to 100": _bounded(
        lambda x: sphere(x - 0.3), [50], 0.1, 8000, (0, 100), [0.3]
    ),
    "one of two on a bound": _bounded(
        lambda x: sphere(x - 1), [3, 3], 1, 3000, ([2, 0], [5, np.inf]), [2, 1]
    ),
    "two in a corner": _bounded(lambda x: sphere(x - 1), [3, 3], 1, 3000, (2, 5), [2, 2]),
    "the squared miss of a logistic response, 8000 evaluations": _saturating(8000),
    "the same, 2000 evaluations": _saturating(2000),
}


def _kinked(mean, start, noise, evaluations, best):
    return _bounded(mean, start, noise, evaluations, None, best)


def _v(x, steep):
    return np.maximum(steep * x, -x).sum(axis=-1)


_TURN = np.linalg.qr(np.random.default_rng(1).normal(size=(3, 3)))[0]

# Minima at a lopsided kink, in the same form.
KINKED = {
    "a hinge on a parabola": _kinked(
        lambda x: np.maximum(4 * (3 - x), 0).sum(axis=-1) + 0.2 * sphere(x), [5], 0.2, 1500, [3]
    ),
    "the larger of a line and an exponential": _kinked(
        lambda x: np.maximum(np.exp(x - 2), 1.6 - 0.3 * x).sum(axis=-1), [1], 0.05, 1000, [2]
    ),
    "three, rotated": _kinked(lambda x: _v((x - 1) @ _TURN, 2), [2, 2, 0.5], 0.1, 3000, [1] * 3),
    "slopes of 1.2 to 1": _kinked(lambda x: _v(x - 1, 1.2), [2], 1, 1000, [1]),
    "2 to 1, in loud noise": _kinked(lambda x: _v(x - 1, 2), [2], 2, 1000, [1]),
    "5 to 1": _kinked(lambda x: _v(x - 1, 5), [2], 1, 8000, [1]),
    "30 to 1": _kinked(lambda x: _v(x - 1, 30), [2], 0.3, 1000, [1]),
    "2 to 1, 20 unknowns": _kinked(lambda x: _v(x - 1, 2), [2] * 20, 0.5, 12_000, [1] * 20),
}
