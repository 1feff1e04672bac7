"""Short runs of EM on the sample, and a count of their work."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.em._gaussian_mixture.e_step import MOMENTS, POSTERIOR, e_step
from stochapprox.em._gaussian_mixture.m_step import (
    ROUNDING_MARGIN,
    factorise,
    m_step,
    try_to_factorise,
)
from stochapprox.em._gaussian_mixture.objective import MixtureObjective
from stochapprox.em._gaussian_mixture.parameters import (
    MATRIX_TYPES,
    Components,
    diagonal,
)
from stochapprox.em._gaussian_mixture.sample import Rows, SearchSample

TOLERANCE = 1e-3  # per row: a run stops once an iteration gains less
Report = Callable[[], object] | None


class Trial(NamedTuple):
    components: Components
    value: float  # of the objective, before the last M-step


@jit
def _climb(
    rows: Rows, start: Components, objective: MixtureObjective, any_missing: bool, iterations: int
) -> tuple[Components, float, int]:
    """EM's loop. The rows' weights add up to their share of the sample."""
    components, value, done = start, -math.inf, 0
    task: Any = np.int64(MOMENTS)  # a literal would have the E-step compiled a second time
    while done < iterations:
        gaussians, penalty, singular = try_to_factorise(components, objective, any_missing)
        if singular >= 0:
            return components, -math.inf, done
        log_likelihood, totals, firsts, seconds, _ = e_step(rows[0], rows[1], gaussians, task)
        components = m_step(totals, firsts, seconds, components.means, objective)
        gain, value = log_likelihood - penalty - value, log_likelihood - penalty
        done += 1
        if abs(gain) < TOLERANCE * totals.sum():
            break
    return components, value, done


class Trials:
    """`spent` counts how often a row was scored under a component. No clock is read, so that a seed
    gives the same fit on every machine."""

    def __init__(
        self, sample: SearchSample, objective: MixtureObjective, report: Report = None
    ) -> None:
        self.sample = sample
        self.objective = objective
        self.report = report
        self.spent = 0

    def run(self, start: Components, iterations: int, rows: Rows | None = None) -> Trial:
        """At most so many iterations, on those rows or on the whole sample."""
        if rows is None and self.report:
            self.report()
        rows, missing = rows or self.sample.rows, self.sample.any_missing
        components, value, done = _climb(rows, start, self.objective, missing, iterations)
        self.spent += done * len(start.weights) * len(rows.weights)
        return Trial(components, value)

    def responsibilities(self, components: Components) -> Array:
        """Shape (K, m)."""
        gaussians, _ = factorise(components, self.objective, self.sample.any_missing)
        found = e_step(*self.sample.rows, gaussians, POSTERIOR)[-1][:-1]
        self.spent += found.size
        return found

    def single(self) -> Components:
        """The normal with the sample's mean and covariance."""
        values, weights = self.sample.rows
        centres, units = self.sample.scales[:2]
        mean = centres + units * (weights @ self.sample.standardised(values))
        covariance = diagonal(units**2, self.objective.has_matrices)
        return self.run(Components(np.ones(1), mean[None], covariance[None]), 1).components


def objective_of(
    sample: SearchSample, covariance_type: str, observations: float
) -> MixtureObjective:
    """R from the columns' steps, and Ψ = (T⁻¹ + D⁻¹)⁻¹, which is narrower than either part.

    T is the data's covariance, so the prior does not blur a relation between columns. D is
    diagonal, from the columns' own widths, so that no outlier or distant cluster widens it.
    """
    widths, floor = sample.scales.widths, sample.scales.steps**2 / 12
    if covariance_type == "spherical" and (varied := sample.scales.levels > 1).any():
        # Such a component is a spike in every column or in none, so the finest one sets its floor.
        floor = np.full_like(floor, floor[varied].min())
    plain = MixtureObjective.plain(
        "full" if covariance_type in MATRIX_TYPES else "diag", floor, floor
    )
    total = Trials(sample, plain).single().covariances[0]
    if plain.has_matrices:  # the floor keeps it positive definite
        variances, axes = np.linalg.eigh(total / np.outer(widths, widths))
        axes = widths[:, None] * axes
        variances = np.maximum(variances, ROUNDING_MARGIN * variances[-1])
        scale = (axes * (variances / (1 + variances))) @ axes.T
        scale += np.diag(floor)
    else:
        scale = 1 / (1 / total + 1 / widths**2) + floor
    return MixtureObjective.rounded(covariance_type, floor, scale, observations)
