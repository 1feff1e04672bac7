"""Step rules: how the oracle's value H becomes a direction d in x ← x + step size × d."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, function, number, real_array
from stochapprox._solver.oracles import BadReturnError, Configuration, Layout
from stochapprox._solver.records.running_sums import in_range


class Rule(Configuration, ABC):
    """Turns the oracle's value H into the direction d of x ← x + step size × d.

    For one of your own, subclass this and write `direction`. On average d must point the way that
    H does. Keep whatever changes during a run in the state, and not in the rule, which runs share.
    `Run.resume` makes a deep copy of that state.

    The automatic step size finds one gain for all coordinates, and takes d for the oracle's value.
    So give a `step_size` if the coordinates have different units, or the rule has a long memory.

    Attributes
    ----------
    correlation_time : float
        The sum of a direction's correlations with all others, if the values are independent: 1
        without memory, and (1 + β)/(1 − β) for a moving average. The test of convergence needs
        more steps if it is too low.
    seeks_root : bool
        False if the rule aims elsewhere on purpose, as under weight decay. A run that settles is
        then called converged, whatever the oracle's mean. Leave it True if only skewed noise can
        bias the rule.

    Examples
    --------
    AdaGrad, which divides by the root of the sum of squares so far:

    >>> import numpy as np, stochapprox as sa
    >>> class AdaGrad(sa.Rule):
    ...     def start(self, x0, shape, replicates):
    ...         return np.full_like(x0, 1e-12)
    ...
    ...     def direction(self, x, value, state):
    ...         squares = state + value**2
    ...         return value / np.sqrt(squares), squares
    >>> oracle = lambda x, rng: 3 - x + rng.normal()
    >>> round(sa.solve(oracle, 0, 5000, step_size=1, rule=AdaGrad(), seed=0).average)
    3
    """

    # Plain attributes, so that a subclass may assign to them or make them properties.
    correlation_time: Any = 1.0
    seeks_root: Any = True

    def start(self, x0: Array, shape: tuple[int, ...], replicates: int | None) -> Any:
        """The state that a run's first step gets, by default None.

        `x0` has rows, as in `direction`. `shape` is the one that the user gave it, and
        `replicates` is as in `solve`: None for a single run.
        """
        return None

    @abstractmethod
    def direction(self, x: Array, value: Array, state: Any) -> tuple[Array, Any]:
        """Return d, and the state for the next step.

        The iterate `x`, the oracle's `value` there and d all have shape (replicates, size): one
        flattened row for each replicate, or a single row. Rows must not affect each other.
        """

    # What the automatic step size can use, if a rule knows it.

    def _default_step_size(self) -> float | None:
        """For a rule that sets its own length."""
        return None

    def _is_linear(self) -> bool:
        """Whether d is linear in the values, so that a matrix of gains keeps its meaning."""
        return False

    def _without_momentum(self, x: Array, value: Array, direction: Array, state: Any) -> Array:
        """The latest direction as it would be without momentum, whose lag would mislead tuning."""
        return direction


def apply_rule(rule: Rule, x: Array, value: Array, state: Any) -> tuple[Array, Any]:
    """`rule.direction`, on copies that it may keep or change, and with its result checked."""
    if type(rule) is Plain:
        return value, state
    result = rule.direction(x.copy(), value.copy(), state)
    if not isinstance(result, tuple) or len(result) != 2:
        raise BadReturnError(f"the rule returned {result!r:.80}, not a tuple (direction, state)")
    direction, state = result
    if type(direction) is not np.ndarray or direction.dtype != x.dtype:
        direction = real_array("the rule's direction", direction)
    if direction.shape != x.shape:
        raise BadReturnError(
            f"the rule returned a direction of shape {direction.shape}, for x of shape {x.shape}"
        )
    if not type(rule).__module__.startswith("stochapprox."):
        _check_defined(direction, x, value)
    return direction, state


def _check_defined(direction: Array, x: Array, value: Array) -> None:
    """Or the loop would take a user's 0/0 for divergence, and blame the oracle."""
    undefined = np.isnan(direction).any(axis=1) & in_range(x, value)
    if undefined.any():
        raise BadReturnError(f"the rule returned NaN for the value {value[undefined.argmax()]}")


@dataclass(frozen=True)
class Plain(Rule):
    """d = H: the Robbins–Monro step, and the default.

    Its average converges to the root whatever the shape of the noise.

    References
    ----------
    H. Robbins and S. Monro (1951), "A Stochastic Approximation Method", Annals of Mathematical
    Statistics 22.
    """

    def direction(self, x: Array, value: Array, state: Any) -> tuple[Array, Any]:
        return value, state

    def _is_linear(self) -> bool:
        return True


@dataclass(frozen=True)
class Momentum(Rule):
    """Polyak's heavy ball: d = m, where m ← beta·m + (1 − beta)·H starts at the first H.

    References
    ----------
    B. T. Polyak (1964), "Some methods of speeding up the convergence of iteration methods", USSR
    Computational Mathematics and Mathematical Physics 4(5).
    """

    beta: float = 0.9

    def __post_init__(self) -> None:
        number("beta", self.beta, "[0, 1)")

    def direction(self, x: Array, value: Array, state: Array | None) -> tuple[Array, Array]:
        momentum = moving_average(state, value, self.beta)
        return momentum, momentum

    def _is_linear(self) -> bool:
        return True

    @property
    def correlation_time(self) -> float:
        return correlation_time_of_average(self.beta)

    def _without_momentum(self, x: Array, value: Array, direction: Array, state: Any) -> Array:
        return value


@dataclass(frozen=True)
class Polyak(Rule):
    """Polyak's step: d = H·(f(x) − f*) / ‖H‖².

    It is for a convex f whose gradient is −H and whose minimum f* is known. It sets its own length,
    so `step_size` is a multiplier, by default 1. With a noisy gradient, give it a decreasing one.

    Parameters
    ----------
    objective : callable
        ``objective(x)`` returns f(x): a number, or with replicates shape (replicates,).
    minimum : float
        f*.

    References
    ----------
    B. T. Polyak (1969), "Minimization of unsmooth functionals", USSR Computational Mathematics and
    Mathematical Physics 9(3).

    Examples
    --------
    >>> import stochapprox as sa
    >>> rule = sa.Polyak(lambda x: abs(x - 3))
    >>> print(sa.solve(lambda x, rng: np.sign(3 - x), 10, steps=20, rule=rule).x)
    3.0
    """

    objective: Callable[[Any], ArrayLike]
    minimum: float = 0.0

    def __post_init__(self) -> None:
        function("objective", self.objective, "x")
        number("minimum", self.minimum)

    def start(self, x0: Array, shape: tuple[int, ...], replicates: int | None) -> Layout:
        return Layout(shape, replicates)

    def direction(self, x: Array, value: Array, state: Layout) -> tuple[Array, Layout]:
        objective = np.asarray(self.objective(state.to_user(x)), float)
        if objective.size != len(x):
            raise BadReturnError(f"the objective returned {objective.size} numbers, not {len(x)}")
        gap = np.maximum(objective.reshape(-1, 1) - self.minimum, 0)
        squared_norm = np.square(value).sum(axis=1, keepdims=True)
        return quotient(gap, squared_norm) * value, state

    def _default_step_size(self) -> float:
        return 1.0


def moving_average(average: Array | None, value: Array, beta: float) -> Array:
    """An exponential one, which the first value seeds."""
    previous = value if average is None else average
    return beta * previous + (1 - beta) * value


def correlation_time_of_average(beta: float) -> float:
    """Of a moving average of independent values: Σ beta^|k| over all lags k."""
    return (1 + beta) / (1 - beta)


def quotient(numerator: Array | float, denominator: Array) -> Array:
    """0 where the denominator is 0."""
    zeros = np.zeros_like(denominator)
    return np.divide(numerator, denominator, out=zeros, where=denominator != 0)
