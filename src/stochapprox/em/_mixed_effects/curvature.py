"""Newton's method by finite differences, with steps that each coordinate's own curvature sets."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from stochapprox._arguments import Array

Objective = Callable[[Array], float]  # a log-likelihood, or −∞ where it is undefined

# The finite differences' steps
_SECOND_DIFFERENCE = 1e-3  # aimed at: a step of about 0.03 standard errors
_SCALE_PER_FIRST_STEP = 100  # a guess, until the curvature is known
_SCALE_PER_LONGEST_STEP = 10  # along a flat coordinate, the step would grow without end
_RESCALING_LIMITS = (0.03, 30)  # in one attempt, since a poor step measures the curvature poorly
_CLOSE_ENOUGH = 3  # a step within this factor of the ideal one is not worth another attempt
_MAX_ATTEMPTS = 12
_TINY = 1e-300  # keeps a division finite
# A second difference below these is the objective's rounding error.
_RELATIVE_ROUNDING = 1e-13
_ABSOLUTE_ROUNDING = 1e-11

# Newton's step
FLAT = 1e-9  # an eigenvalue below this is zero, to the differences' precision
_DAMPINGS = (1e-10, 1e-4, 1e-2, 0.1, 1, 10, 100)  # from Newton's step to a short gradient step
_LONGEST_MOVE = 5  # in a coordinate's scales: the quadratic model says little that far away


class Curvature:
    """Minus the Hessian, in `units` that make its diagonal 1, as eigenvalues and eigenvectors.

    `value` is always the objective at x.
    """

    def __init__(self, scales: Array) -> None:
        self.scales = scales
        self.steps = scales / _SCALE_PER_FIRST_STEP
        self.widening = 1.0

    def widened(self, factor: float) -> "Curvature":
        """A new one, whose steps are so many times as long."""
        other = Curvature(self.scales)
        other.steps, other.widening = factor * self.steps, factor
        return other

    def _differences(self, objective: Objective, x: Array, value: float) -> tuple[Array, Array]:
        """f(x + step) − f(x) and f(x − step) − f(x) along each axis. It adapts the steps."""
        above = np.empty(len(x))
        below = np.empty(len(x))
        for index, axis in enumerate(np.eye(len(x))):
            longest = self.widening * self.scales[index] / _SCALE_PER_LONGEST_STEP
            for attempt in range(1, _MAX_ATTEMPTS + 1):
                step = self.steps[index]
                above[index] = objective(x + step * axis)
                below[index] = objective(x - step * axis)
                second_difference = abs(above[index] + below[index] - 2 * value) + _TINY
                factor = self.widening * np.sqrt(_SECOND_DIFFERENCE / second_difference)
                ideal = min(step * np.clip(factor, *_RESCALING_LIMITS), longest)
                if step / _CLOSE_ENOUGH < ideal < _CLOSE_ENOUGH * step or attempt == _MAX_ATTEMPTS:
                    break
                self.steps[index] = ideal
        return above - value, below - value

    def gradient(self, objective: Objective, x: Array, value: float) -> Array:
        """By central differences, and 0 along an axis where the objective is undefined."""
        self.forward, self.backward = self._differences(objective, x, value)
        gradient = (self.forward - self.backward) / (2 * self.steps)
        return np.nan_to_num(gradient, posinf=0, neginf=0)

    def measure_hessian(
        self, objective: Objective, x: Array, value: float, cheapness: Array | None = None
    ) -> None:
        """At the point of the latest `gradient`, whose differences give the diagonal.

        The less cheap a coordinate is to change, the more seldom it changes between calls.
        """
        order = range(len(x)) if cheapness is None else np.argsort(cheapness, kind="stable")
        second_differences = self.forward + self.backward
        moves = np.diag(self.steps)
        information = np.diag(-second_differences)
        for i, j in combinations(order, 2):
            both = objective(x + moves[i] + moves[j]) + objective(x - moves[i] - moves[j])
            mixed = (second_differences[i] + second_differences[j] + 2 * value - both) / 2
            information[i, j] = information[j, i] = mixed
        self.defined = bool(np.isfinite(information).all())

        rounding = _RELATIVE_ROUNDING * abs(value) + _ABSOLUTE_ROUNDING
        curved = np.isfinite(second_differences) & (abs(second_differences) > rounding)
        norms = np.sqrt(np.where(curved, abs(second_differences), 1))
        scaling = np.where(curved, 1 / norms, 0)
        information = np.nan_to_num(information, posinf=0, neginf=0) * np.outer(scaling, scaling)
        self.units = self.steps / norms
        self.eigenvalues, self.eigenvectors = np.linalg.eigh(information)

    def promised_gain(self, gradient: Array) -> float:
        """Of Newton's step, by the quadratic model: half its squared length in standard errors."""
        projections = (gradient * self.units) @ self.eigenvectors
        curved = self.eigenvalues > FLAT
        return float((projections[curved] ** 2 / self.eigenvalues[curved]).sum() / 2)

    def promised_cost(self, move: Array) -> float:
        """Of a move from the maximum, by the quadratic model."""
        return float(((move / self.units) @ self.eigenvectors) ** 2 @ self.eigenvalues / 2)

    def newton_step(
        self, objective: Objective, x: Array, value: float, gradient: Array
    ) -> tuple[Array, float]:
        """A better point and its value, or failing that the same.

        The step is (|H| + λI)⁻¹ gradient, with the least Levenberg–Marquardt damping λ that gains.
        |H| has the absolute values of the Hessian's eigenvalues, so that a saddle repels.
        """
        projections = (gradient * self.units) @ self.eigenvectors
        curvatures = abs(self.eigenvalues)
        for damping in _DAMPINGS:
            coefficients = np.where(curvatures > FLAT, projections / (curvatures + damping), 0)
            move = self.units * (self.eigenvectors @ coefficients)
            excess = abs(move / self.scales).max(initial=0) / _LONGEST_MOVE
            trial = x + move / max(1, excess)
            trial_value = objective(trial)
            if trial_value > value:
                return trial, trial_value
        return x, value
